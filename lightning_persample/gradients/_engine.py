"""Per-sample gradients in a plain torch loop."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.data import default_collate

from lightning_persample.data._micro_batches import MicroBatch, group
from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients._result import SampleGradients
from lightning_persample.gradients._runner import Runner
from lightning_persample.model._sharding import refuse_sharded


class PerSampleEngine:
    """Gives each sample's gradient of `loss_fn(collate_fn([sample]))`, for any model and with no Trainer.

    `loss_fn(batch)` returns a scalar, or one loss a sample. `method="graph"` takes one forward and one backward pass
    over a batch, and is checked against `"loop"`, which takes one for each sample. `"auto"` uses the graph method
    where it is right, and otherwise warns and uses the loop. No parameter's `.grad` is changed.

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
        objective = Objective(model, collate_fn or default_collate, lambda batch, count: loss_fn(batch))
        self._runner = Runner(objective, method=method)

    def __call__(self, samples: Sequence[Any]) -> SampleGradients:
        """The gradients of a list of uncollated samples, of any sizes."""
        if isinstance(samples, Mapping):
            raise TypeError(
                "samples must be a list of uncollated samples, found a dict. Pass [dataset[i] for i in ...]."
            )
        samples = list(samples)
        if not samples:
            raise ValueError("There are no samples. Pass a list of at least one uncollated sample.")
        refuse_sharded(self._runner.objective.model, "PerSampleEngine")
        groups = group(samples, self._runner.objective.collate_fn, None)
        return self._runner.gradients(MicroBatch(positions, [samples[i] for i in positions]) for positions in groups)

    def explain(self) -> str:
        """A table of how each parameter is handled, and why. After a fall-back it names the cause and the fix."""
        return self._runner.explain()
