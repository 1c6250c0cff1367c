"""Calling the user's ``training_step`` on micro-batches, as the engine's objective."""

import numbers
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.memory import recursive_detach
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from lightning_persample._torch import version_of
from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.data._micro_batches import NOT_COLLATED
from lightning_persample.gradients._objective import Objective, is_dry_run
from lightning_persample.plugin import _lightning, _patches
from lightning_persample.plugin._logs import LogBuffer, Shared
from lightning_persample.plugin._metric_states import ListStates, even_out, list_states
from lightning_persample.plugin._outputs import emptied, join
from lightning_persample.plugin._ranks import ranks_of


class StepCalls:
    """Runs ``training_step`` any number of times within one Lightning batch, and makes that look like one call."""

    def __init__(self, trainer: Trainer, error: type[Exception] = RuntimeError) -> None:
        self._trainer, self._error = trainer, error
        self._module = trainer.lightning_module
        self._takes_index = is_param_in_hook_signature(self._module.training_step, "batch_idx", min_args=2)
        self.ranks = ranks_of(trainer)
        self.logs = LogBuffer(self._module)
        self._outputs: list[tuple[Tensor, dict[str, Any], int]] = []
        self._blank: dict[str, Any] = {}
        self._transferred: tuple[Any, Any] | None = None
        self._arrival: tuple[Any, list[Any]] | None = None
        self._own_transfer = False

    def objective(self, collate_fn: Callable[[list[Any]], Any], step: Callable[[Any], Any] | None = None) -> Objective:
        """The module's ``training_step``, or ``step(batch)`` in its place, behind the transfer hooks."""
        return Objective(self._module, collate_fn, partial(self.loss, step=step))

    def loss(self, batch: Any, count: int, step: Callable[[Any], Any] | None = None) -> Tensor | None:
        """The loss of a collated batch of ``count`` samples. A dry run leaves no logs or outputs."""
        with self.logs.recording(0 if is_dry_run() else count):
            output = (step or self._training_step)(self._on_device(batch))
        loss, extras = _parse(output)
        if extras and not self._blank:
            self._blank = emptied(extras, count)
        if loss is not None and not is_dry_run():
            self._outputs.append((loss.detach(), recursive_detach(extras) if extras else extras, count))
        return loss

    def _on_device(self, batch: Any) -> Any:
        if self._transferred is not None and batch is self._transferred[0]:
            (_, batch), self._transferred = self._transferred, None
            return batch
        self._own_transfer = True
        try:
            return _lightning.to_device(self._trainer, batch)
        finally:
            self._own_transfer = False

    def _training_step(self, batch: Any) -> Any:
        index = [max(_lightning.batches_begun(self._trainer) - 1, 0)] if self._takes_index else []
        with self._trainer.precision_plugin.train_step_context():
            return self._module.training_step(batch, *index)

    def verify_arrival(self, logical: LogicalBatch, batch: Any) -> bool:
        """Refuse if a hook changed ``batch``, which is the first micro-batch as Lightning has transferred it.

        Returns whether that could be seen. If not, that micro-batch is collated again.
        """
        noted, self._arrival = self._arrival, None
        arrival = noted[1] if noted is not None and noted[0] is batch else None
        if not logical.micros:
            return False
        if arrival is not None and arrival != _fingerprint(batch):
            raise self._error(
                "on_train_batch_start changed the batch in place, but that hook sees only the first micro-batch. "
                "Make the change in on_after_batch_transfer or training_step, which see them all."
            )
        if arrival is None or _OPAQUE in arrival:
            logical.micros[0].batch = NOT_COLLATED
            return False
        return True

    def adopt(self, logical: LogicalBatch, batch: Any) -> None:
        """Use Lightning's ``batch`` for the first micro-batch, and do not transfer that again."""
        if self.verify_arrival(logical, batch):
            self._transferred = logical.micros[0].batch, batch

    def adopt_whole(self, batch: Any) -> None:
        """Take over a batch that is not split."""
        self._transferred = batch, batch

    def watching_arrivals(self, guard: Callable[[], Any] = nullcontext) -> AbstractContextManager[None]:
        """Note how each training batch looks before the batch hooks get it. Lightning transfers it in ``guard()``."""

        def transfer(to_device: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._own_transfer or not self._trainer.training:
                return to_device(*args, **kwargs)
            with guard():
                batch = to_device(*args, **kwargs)
            self._arrival = batch, _fingerprint(batch)
            return batch

        return _patches.take_over_transfer(self._trainer, transfer)

    def run(self, work: Callable[[], None], together: Callable[[Callable[[], Any]], list[Any]]) -> None:
        """Run ``work``, which makes this batch's calls, and log for them all.

        ``together`` runs a function and gives every rank's result, as :meth:`Ranks.run` does.
        """

        def alone() -> tuple[Shared, ListStates]:
            with self.isolated():
                work()
            return (self.logs.shared(), list_states(self._module)) if self.ranks.world_size > 1 else ({}, {})

        self._outputs = []
        try:
            shared, states = zip(*together(alone), strict=True)
            even_out(self._module, states)
            self.logs.merge(shared, self.ranks)
            self.logs.flush()
        finally:
            self._transferred = None

    def isolated(self) -> AbstractContextManager[None]:
        """Keep calls from waiting for other ranks, which make a different number of them."""
        return _patches.without_collectives(self._trainer, self._error)

    def output(self, write: Callable[[], None]) -> dict[str, Any]:
        """What Lightning gets for the batch: the samples' mean loss, whose backward pass calls ``write``.

        Gradients that were set any earlier would fall to the ``zero_grad`` that follows ``training_step``.
        """
        outputs, self._outputs = self._outputs, []
        if outputs:
            losses, extras, counts = zip(*outputs, strict=True)
            loss, rest = join([loss.mean() for loss in losses], counts), join(extras, counts)
        else:
            loss, rest = torch.zeros((), device=self._module.device), self._blank
        loss = loss.detach().requires_grad_()
        waiting = [write]  # A hook may keep the loss, which must not keep the gradients.
        loss.register_hook(lambda _: waiting.pop()() if waiting else None)
        return {**(rest if isinstance(rest, dict) else {}), "loss": loss}


def _parse(output: Any) -> tuple[Tensor | None, dict[str, Any]]:
    if output is None or isinstance(output, Tensor):
        return output, {}
    if isinstance(output, Mapping) and "loss" in output:
        return output["loss"], {key: value for key, value in output.items() if key != "loss"}
    found = f"a dict with keys {list(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
    raise TypeError(f'training_step must return a loss, a dict with a "loss" or None, but returned {found}.')


_OPAQUE = object()


def _fingerprint(value: Any) -> list[Any]:
    """Changes if the batch is changed in place, unless it holds ``_OPAQUE``."""
    if isinstance(value, Tensor):
        return [id(value), version_of(value)]
    if isinstance(value, Mapping):
        return [mark for item in value.items() for mark in _fingerprint(item)]
    if isinstance(value, (list, tuple)):
        return [mark for item in value for mark in _fingerprint(item)]
    return [id(value)] if value is None or isinstance(value, (str, bytes, numbers.Number)) else [_OPAQUE]
