"""Calling the user's ``training_step`` on micro-batches, as the engine's objective."""

import numbers
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.core.hooks import DataHooks
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.memory import recursive_detach
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from lightning_persample._torch import version_of
from lightning_persample._twins import twins
from lightning_persample.gradients._objective import Objective, checked_loss
from lightning_persample.plugin import _lightning, _patches
from lightning_persample.plugin._accumulation import Accumulation
from lightning_persample.plugin._logs import LogBuffer, Shared
from lightning_persample.plugin._metric_states import ListStates, even_out, list_states
from lightning_persample.plugin._outputs import emptied, join
from lightning_persample.plugin._ranks import ranks_of

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_USUAL_TRANSFER = {getattr(kind, name) for kind in twins(DataHooks) for name in _TRANSFER_HOOKS}
_USUAL_TRANSFER |= {kind.batch_to_device for kind in twins(Strategy)}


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
        self._arrival: tuple[Any, list[Any]] | None = None
        self._own_transfer = False

    @cached_property
    def accumulation(self) -> Accumulation:
        return Accumulation(self._trainer, takes_index=self._takes_index)

    def objective(self, collate_fn: Callable[[list[Any]], Any], loss: Callable[[Any], Any], *roots: Any) -> Objective:
        """For a ``loss`` that calls :meth:`call`. Its state includes the data module's, which has transfer hooks."""
        return Objective(self._module, collate_fn, loss, (*roots, vars(self._trainer)["datamodule"]))

    def call(
        self, batch: Any, step: Callable[[Any], Any] | None = None, *, arrived: bool = False
    ) -> tuple[Tensor | None, dict[str, Any]]:
        """The loss and the other outputs of ``training_step``, or of ``step(batch)`` in its place.

        Unless the batch has ``arrived``, it first goes through the transfer hooks.
        """
        return _parse((step or self._training_step)(batch if arrived else self._on_device(batch)))

    def silent_loss(self, batch: Any, *, arrived: bool = False) -> Tensor | None:
        with self.logs.recording(0):
            return self.call(batch, arrived=arrived)[0]

    def real_loss(self, batch: Any, rows: int | None, *, arrived: bool) -> Tensor | None:
        """The one call on these samples whose logs and outputs are kept. An unknown number of rows counts as one."""
        count = rows or 1
        with self.logs.recording(count):
            loss, extras = self.call(batch, arrived=arrived)
        if extras and not self._blank:
            self._blank = emptied(extras, count)
        if (loss := loss if rows is None else checked_loss(loss, rows)) is not None:
            self._outputs.append((loss.detach(), recursive_detach(extras) if extras else extras, count))
        return loss

    def has_transfer_hooks(self) -> bool:
        owners = [each for each in (self._module, vars(self._trainer)["datamodule"]) if each is not None]
        hooks = {getattr(getattr(owner, name), "__func__", None) for owner in owners for name in _TRANSFER_HOOKS}
        return not hooks | {type(self._trainer.strategy).batch_to_device} <= _USUAL_TRANSFER

    def _on_device(self, batch: Any) -> Any:
        trainer = self._trainer
        if not self.has_transfer_hooks():  # Lightning's own way there takes longer than a small unit's forward pass.
            batch, device = trainer.precision_plugin.convert_input(batch), trainer.strategy.root_device
            there = type(batch) is tuple and all(type(each) is Tensor and each.device == device for each in batch)
            return batch if there else move_data_to_device(batch, device)
        self._own_transfer = True
        try:
            return _lightning.to_device(trainer, batch)
        finally:
            self._own_transfer = False

    def _training_step(self, batch: Any) -> Any:
        index = [max(_lightning.batches_begun(self._trainer) - 1, 0)] if self._takes_index else []
        if index and self.accumulation.index is not None:
            index = [self.accumulation.index]
        with self._trainer.precision_plugin.train_step_context():
            return self._module.training_step(batch, *index)

    def verify_arrival(self, batch: Any, seen: str) -> bool:
        """Refuse if a hook changed ``batch`` after Lightning transferred it. Returns whether that could be told.

        ``seen`` says what the hooks get, for the message.
        """
        noted, self._arrival = self._arrival, None
        arrival = noted[1] if noted is not None and noted[0] is batch else None
        if arrival is not None and arrival != _fingerprint(batch):
            raise self._error(
                f"on_train_batch_start changed the batch in place, but that hook sees only {seen}. "
                "Make the change in on_after_batch_transfer or training_step, which apply to every sample."
            )
        return arrival is not None and _OPAQUE not in arrival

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
        shared, states = zip(*together(alone), strict=True)
        even_out(self._module, states)
        self.logs.merge(shared, self.ranks)
        self.logs.flush()

    def isolated(self) -> AbstractContextManager[None]:
        """Keep calls from waiting for other ranks, which make a different number of them."""
        return _patches.without_collectives(self._trainer, self._error)

    def output(self, write: Callable[[], None]) -> dict[str, Any]:
        """What Lightning gets for the batch: the samples' mean loss and other outputs, as :func:`closing` has them."""
        outputs, self._outputs = self._outputs, []
        if outputs:
            losses, extras, counts = zip(*outputs, strict=True)
            loss, rest = join([loss.mean() for loss in losses], counts), join(extras, counts)
        else:
            loss, rest = torch.zeros((), device=self._module.device), self._blank
        return closing(loss, rest if isinstance(rest, dict) else {}, write)


def closing(loss: Tensor, extras: dict[str, Any], write: Callable[[], None]) -> dict[str, Any]:
    """A step's output, with a loss whose backward pass calls ``write``.

    Gradients that were set any earlier would fall to the ``zero_grad`` that follows ``training_step``.
    """
    loss = loss.detach().requires_grad_()
    waiting = [write]  # A hook may keep the loss, which must not keep the gradients.
    loss.register_hook(lambda _: waiting.pop()() if waiting else None)
    return {**extras, "loss": loss}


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
