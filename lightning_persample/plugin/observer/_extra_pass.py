"""The observer's own pass over a batch, made just before the real one and leaving no trace for it to find."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.data._micro_batches import MicroBatch, collate
from lightning_persample.data._samples import copied, leaves
from lightning_persample.gradients._objective import is_dry_run
from lightning_persample.gradients._result import SampleGradients
from lightning_persample.gradients._runner import Runner
from lightning_persample.model._held import HeldState
from lightning_persample.model._snapshot import untouched
from lightning_persample.plugin import _patches
from lightning_persample.plugin.observer._manual_optimization import first_backward_loss
from lightning_persample.plugin.observer._sample_source import SampleTap


class _Skipped(BaseException):
    """The step gave no loss for the whole batch. Not an Exception, which the engine would take for a failure."""


class ExtraPass:
    """Computes per-sample gradients in one fit. It starts from the random state that the real pass will start from."""

    def __init__(self, trainer: Trainer, tap: SampleTap, method: str) -> None:
        self._trainer, self._tap, self._method = trainer, tap, method
        self._module = trainer.lightning_module
        self.runner: Runner | None = None
        self._stand_in: tuple[Any, Any] | None = None
        self._without_loss = 0  # counts down the batch's samples that turn out to have no loss

    def run(self, logical: LogicalBatch, batch: Any) -> SampleGradients | None:
        """The gradients of `logical`'s samples, or None if the step has no loss. `batch` is what the step will get."""
        micros = [MicroBatch(micro.positions, micro.samples) for micro in logical.micros]
        self._without_loss = len(logical.samples)
        with suppress(_Skipped), ExitStack() as stack:
            stack.callback(HeldState(self._module).undo)  # a step may write to weights, as to a moving average
            stack.callback(setattr, self, "_stand_in", None)
            snapshot = stack.enter_context(untouched(self._module))
            if getattr(self._trainer.precision_plugin, "scaler", None) is not None:
                # Our loss is not scaled, so small gradients would vanish in float16.
                stack.enter_context(_patches.without_autocast(self._trainer))
            if not any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves(batch)):
                # Collating and transferring again draw other augmentations, so the real batch stands in for the result.
                micros[0].batch = collate(self._tap.objective.collate_fn, micros[0].samples)
                self._stand_in = micros[0].batch, copied(batch)
                snapshot.restore()
            return self._runner().gradients(micros)
        return None

    def _runner(self) -> Runner:
        objective = replace(self._tap.objective, loss=self._loss)  # a reloaded loader may collate differently
        if self.runner is None:
            self.runner = Runner(objective, method=self._method, mixing="share", by_parameter=True)
        self.runner.objective = objective
        return self.runner

    def _loss(self, batch: Any, count: int) -> Tensor | None:
        call = partial(self._tap.objective.loss, batch, count)
        if not is_dry_run() and self._stand_in is not None and batch is self._stand_in[0]:
            call = partial(self._tap.arrived_loss, self._stand_in[1], count)
        loss = call() if self._module.automatic_optimization else first_backward_loss(self._module, call)
        if loss is None and not is_dry_run():
            self._without_loss -= count
            if not self._without_loss:
                raise _Skipped
        return loss
