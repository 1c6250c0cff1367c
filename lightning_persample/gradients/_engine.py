"""Per-sample gradients in a plain torch loop."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.data import default_collate

from lightning_persample.data._micro_batches import MicroBatch, collate, group
from lightning_persample.data._samples import copied
from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients._open_runner import OpenRunner
from lightning_persample.gradients._result import SampleGradients
from lightning_persample.model._index import indexed
from lightning_persample.model._sharding import refuse_sharded


class PerSampleEngine:
    """Gives each sample's gradient of `loss_fn(collate_fn([sample]))`, for any model and with no Trainer.

    `loss_fn(batch)` returns a scalar, or one loss a sample. `method="graph"` records the loss on a made-up sample,
    and replays it for all samples at once. `"loop"` calls it on each sample. `"auto"` uses the graph method where the
    loss can be recorded, and otherwise warns and uses the loop. No parameter's `.grad` is changed.

    Call the engine with a list of uncollated samples, which may differ in size, to get their `SampleGradients`. If
    `loss_fn` has side effects, such as a metric's update, it is also called on the real samples, so that they happen.

    Examples:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> engine = PerSampleEngine(model, lambda x: model(x).sum())
        >>> engine([torch.tensor([3.0, 4.0]), torch.tensor([0.0, 1.0])]).norms()
        tensor([5., 1.])
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any], Tensor | None],
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        method: str = "auto",
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, found {type(model).__name__}.")
        if not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of a collated batch, found {type(loss_fn).__name__}.")
        refuse_sharded(model, "PerSampleEngine")
        self._objective = Objective(model, collate_fn or default_collate, loss_fn)
        self._runner = OpenRunner(method)

    def __call__(self, samples: Sequence[Any]) -> SampleGradients:
        """The gradients of a list of uncollated samples, of any sizes."""
        if isinstance(samples, Mapping):
            raise TypeError(
                "samples must be a list of uncollated samples, found a dict. Pass [dataset[i] for i in ...]."
            )
        samples = list(samples)
        if not samples:
            raise ValueError("There are no samples. Pass a list of at least one uncollated sample.")
        objective = self._objective
        refuse_sharded(objective.model, "PerSampleEngine")
        groups = group(samples, objective.collate_fn, None)
        micros = [MicroBatch(positions, [samples[i] for i in positions]) for positions in groups]
        with indexed(objective.model):
            gradients = self._runner.gradients(objective, micros)
        for micro in micros if self._runner.has_effects else ():  # such as a metric's update, or spectral norm's
            objective.loss(collate(objective.collate_fn, list(map(copied, micro.samples))))
        return gradients

    def explain(self) -> str:
        """A table of how each parameter is handled, and why. After a fall-back it names the cause and the fix."""
        return self._runner.explain(self._objective.model)
