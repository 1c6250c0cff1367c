"""TorchMetrics in the step. A metric whose states are sums reports each sample's own, and no other needs recording."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torchmetrics import Metric, MetricCollection

from lightning_persample import _torch
from lightning_persample._patch import patch_attributes, patch_method
from lightning_persample.gradients._objective import report

METRIC = "metric"
"""A state is reported under `(METRIC, the metric's place in the list, the state's name)`."""


@contextmanager
def metrics_by_sample(metrics: Sequence[Metric], first: int, placeholder: Callable[[], Any] | None) -> Iterator[None]:
    """While a call is recorded, `placeholder()` is the value of a metric that keeps lists, such as AUROC."""
    with ExitStack() as stack:
        stack.enter_context(patch_method(MetricCollection, "update", _update_each))
        for number, metric in enumerate(metrics, first):
            patches: dict[str, Any] = {}
            if (defaults := _torch.summed_states(metric)) is not None:
                patches["update"] = partial(_update, number, metric, metric.update, defaults)
            elif placeholder is not None and not metric.is_differentiable and metric.metric_state:
                patches = {"update": lambda *_, **__: None, "forward": lambda *_, **__: placeholder()}
            if placeholder is not None and "validate_args" in vars(metric):
                patches["validate_args"] = False  # Its checks read the labels, and would need a program for each.
            stack.enter_context(patch_attributes(metric, **patches))
        yield


def _update_each(collection: MetricCollection, *args: Any, **kwargs: Any) -> None:
    """A collection would merge for good the metrics whose states happen to be equal on a made-up sample."""
    for metric in collection.values(copy_state=False):
        metric.update(*args, **_torch.keywords_for(metric, kwargs))


def _update(number: int, metric: Metric, update: Any, defaults: dict[str, Tensor], *args: Any, **kwargs: Any) -> None:
    before = {name: getattr(metric, name) for name in defaults}
    for name, default in defaults.items():
        setattr(metric, name, default.to(before[name].device, copy=True))
    update(*args, **kwargs)
    for name, earlier in before.items():
        report((METRIC, number, name), own := getattr(metric, name))
        setattr(metric, name, earlier + own)
