"""Giving the step's metrics noisy states, so that they compute and log as they always do."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_persample import _torch
from lightning_persample._patch import patch_attributes
from lightning_persample.gradients._metrics import METRIC

Keys = list[Any]


def states_by_metric(layout: Iterable[Any]) -> dict[int, Keys]:
    """The keys of each metric's states, by the metric's number."""
    groups: dict[int, Keys] = {}
    for key in layout:
        if key[0] == METRIC:
            groups.setdefault(key[1], []).append(key)
    return groups


def add_to_metrics(
    metrics: Sequence[Metric], groups: dict[int, Keys], means: Mapping[Hashable, Tensor], size: float
) -> None:
    """Update each metric as if with `size` samples that have the noisy means as their states."""
    for number, keys in groups.items():
        for name, state in _states(metrics[number], keys, means, size).items():
            setattr(metrics[number], name, getattr(metrics[number], name) + state)
        _torch.forget_result(metrics[number])


def value_of(metric: Metric, keys: Keys, means: Mapping[Hashable, Tensor], size: float) -> Any:
    """The metric's value on the means alone, or None while they are not known."""
    if not (states := _states(metric, keys, means, size)):
        return None
    with patch_attributes(metric, **states):
        return type(metric).compute(metric)


def is_empty(metric: Metric) -> bool:
    """Whether nothing has been added to the metric since it was reset."""
    lists = [state for state in metric.metric_state.values() if isinstance(state, list)]
    return not metric.update_called or (bool(lists) and not any(lists))


def _states(metric: Metric, keys: Keys, means: Mapping[Hashable, Tensor], size: float) -> dict[str, Tensor]:
    states, defaults = {}, _torch.summed_states(metric) or {}
    for key in keys if all(key in means for key in keys) else ():
        default, device = defaults[key[2]], getattr(metric, key[2]).device
        state = (means[key] * size).to(device, torch.promote_types(default.dtype, torch.float32))
        state = state.view(default.shape) if state.numel() == default.numel() else state
        states[key[2]] = state if default.is_floating_point() else state.clamp(min=0)  # A count is never negative.
    return states
