"""The observer's own pass over a batch, made just before the real one and leaving no trace for it to find."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.data._micro_batches import MicroBatch
from lightning_persample.data._samples import extents
from lightning_persample.data._signature import Field, Signature, taken_apart
from lightning_persample.data._units import Units
from lightning_persample.gradients._open_runner import OpenRunner
from lightning_persample.gradients._result import SampleGradients
from lightning_persample.model._generators import GeneratorStates
from lightning_persample.model._index import indexed
from lightning_persample.plugin import _patches
from lightning_persample.plugin.observer._manual_optimization import first_backward_loss
from lightning_persample.plugin.observer._sample_source import SampleTap


class ExtraPass:
    """Computes per-sample gradients in one fit. It starts from the random state that the real pass will start from."""

    def __init__(self, trainer: Trainer, tap: SampleTap, method: str) -> None:
        self._trainer, self._tap = trainer, tap
        self._module = trainer.lightning_module
        self._runner = OpenRunner(method, shares=True, by_parameter=True)
        self.has_run = False

    def explain(self) -> str:
        return self._runner.explain(self._module)

    def run(self, logical: LogicalBatch, batch: Any) -> SampleGradients | None:
        """The gradients of `logical`'s samples, or None if the step has no loss. `batch` is what the step will get."""
        micros = [MicroBatch(micro.positions, micro.samples) for micro in logical.micros]
        self.has_run = True
        with ExitStack() as stack:
            stack.enter_context(GeneratorStates([self._module.device]).put_back())
            stack.enter_context(indexed(self._module))
            stack.enter_context(_patches.as_one_rank(self._trainer))
            if getattr(self._trainer.precision_plugin, "scaler", None) is not None:
                # Our loss is not scaled, so small gradients would vanish in float16.
                stack.enter_context(_patches.without_autocast(self._trainer))
            units = _rows_of(micros[0], batch) if len(micros) == 1 else None
            objective = self._tap.objective(partial(self._loss, arrived=units is not None))
            gradients = self._runner.gradients(objective, micros, None if units is None else [units])
        return gradients if self._runner.has_loss else None

    def _loss(self, batch: Any, *, arrived: bool) -> Tensor | None:
        call = partial(self._tap.loss, batch, arrived=arrived)
        return call() if self._module.automatic_optimization else first_backward_loss(self._module, call)


def _rows_of(micro: MicroBatch, batch: Any) -> Units | None:
    """The real batch cut into its rows, if it is plain tensors with one row a sample and no padding.

    Collating and transferring each sample again would draw other augmentations than the real step gets.
    """
    count, fields = len(micro.samples), list[Any]()
    whole, tensors = taken_apart(batch, count)
    whole.build(lambda field, _: fields.append(field), fields.append)
    plain = all(type(each) is Field and not each.requires_grad for each in fields)
    if not plain or len(set(map(extents, micro.samples))) > 1 or any(t.shape[:1] != (count,) for t in tensors):
        return None
    signature = Signature(whole.structure, tuple((1, *shape[1:]) for shape in whole.shapes), 1)
    stacks = [tensor[:, None].clone() for tensor in tensors]
    return Units(signature, micro.positions, stacks, [partial(_row, signature, stacks, row) for row in range(count)])


def _row(signature: Signature, stacks: list[Tensor], row: int) -> Any:
    rows = (stack[row].clone() for stack in stacks)
    return signature.build(lambda field, _: next(rows).as_subclass(field.kind), lambda _: None)
