"""The noisy value of a torchmetrics metric.

The metric's own `update` never sees private data: on a batch, one score of 1.01 makes it take the sigmoid of all.
Its states are made here from noisy sums, and its own `compute` turns them into the value.
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torchmetrics import MeanAbsoluteError, MeanMetric, MeanSquaredError, Metric, classification

from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy.study import _classification, _statistics
from lightning_persample.privacy.study._sums import Noise
from lightning_persample.privacy.study._tables import numbers, read_bounds

States = Callable[[Noise], dict[str, Any]]
"""Makes a metric's states, from inputs that have been read and checked already."""


def prepare(metric: Any, inputs: Sequence[Any], units: np.ndarray, bounds: Any) -> Callable[[Noise], Any]:
    """Check the metric and its inputs, whose rows belong to `units`. The result makes the release."""
    arrays = [numbers("Each input of a metric", each) for each in inputs]
    family, wanted = _family(metric), 1 if isinstance(metric, MeanMetric) else 2
    if len(arrays) != wanted or any(array.shape[:1] != units.shape for array in arrays):
        raise ValueError(
            f"{type(metric).__name__} takes {'the values' if wanted == 1 else 'predictions and targets'}, with one "
            f"row for each record. Found inputs of the shapes {[list(array.shape) for array in arrays]}."
        )
    return partial(_computed, metric, family(metric, units, bounds, *arrays))


def _computed(metric: Metric, states: States, noise: Noise) -> Any:
    noisy = copy.copy(metric)
    for name, state in states(noise).items():
        setattr(noisy, name, torch.tensor(np.array(state), dtype=torch.get_default_dtype(), device="cpu"))
    # The class's own method, as the instance's would use a cached value, or add up the ranks' states.
    value = type(metric).compute(noisy)
    return value.squeeze() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def _error(metric: Any, units: np.ndarray, bounds: Any, predictions: np.ndarray, targets: np.ndarray) -> States:
    """No error counts as more than the width of the bounds."""
    outputs, width = getattr(metric, "num_outputs", 1), np.subtract(*_needed(metric, bounds)[::-1])
    state, power = ("sum_squared_error", 2) if isinstance(metric, MeanSquaredError) else ("sum_abs_error", 1)
    if predictions.shape != targets.shape:
        raise ValueError(
            f"Predictions of shape {list(predictions.shape)} need targets of it, not {list(targets.shape)}."
        )
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.abs(predictions - targets).reshape(-1, outputs) ** power
    owners = units.repeat(math.prod(targets.shape[1:]) // outputs)
    return lambda noise: {state: _statistics.mean(errors, owners, (0, width**power), noise), "total": 1}


def _mean(metric: Any, units: np.ndarray, bounds: Any, values: np.ndarray) -> States:
    ends, owners = _needed(metric, bounds), units.repeat(math.prod(values.shape[1:]))
    return lambda noise: {"mean_value": _statistics.mean(values.reshape(-1, 1), owners, ends, noise)[0], "weight": 1}


def _needed(metric: Metric, bounds: Any) -> tuple[np.ndarray, np.ndarray]:
    if bounds is None:
        raise ValueError(
            f"{type(metric).__name__} needs bounds=(low, high), the range that the values are known to lie in, "
            "since one outlier could otherwise move it without limit."
        )
    return read_bounds(bounds)


_FAMILIES: dict[type[Metric], Callable[..., States]] = {
    MeanAbsoluteError: _error,
    MeanSquaredError: _error,
    MeanMetric: _mean,
    **{
        getattr(classification, task + base): partial(states, task)
        for task in ("Binary", "Multiclass", "Multilabel")
        for base, states in _classification.STATES.items()
    },
}


def _family(metric: Any) -> Callable[..., States]:
    # By `update`, since a subclass that has its own would fill the states in another way.
    found = next((states for base, states in _FAMILIES.items() if _update_of(metric) is base.update), None)
    if found is None or getattr(metric, "multidim_average", "global") != "global":
        raise PrivacyError(
            f"{type(metric).__name__} cannot be released privately. These torchmetrics can, with their default "
            "multidim_average: accuracy, precision, recall, F1 and the others that count hits and misses; confusion "
            "matrices; AUROC, average precision and their curves; MeanAbsoluteError, MeanSquaredError and MeanMetric. "
            "For another, take the mean of a value for each row."
        )
    return found


def _update_of(metric: Any) -> Any:
    return getattr(type(metric), "update", None)


def needs_bounds(metric: Metric) -> bool:
    return _family(metric) in (_error, _mean)


def as_rows(metric: Metric, inputs: Sequence[Any]) -> list[torch.Tensor]:
    """A copy of one update's inputs, in shapes that can be joined to those of any other update."""
    _family(metric)
    tensors = [torch.as_tensor(each).detach().clone() for each in inputs[: 1 if isinstance(metric, MeanMetric) else 2]]
    if hasattr(metric, "num_labels"):
        return [each.movedim(1, -1).flatten(0, -2) for each in tensors]
    if hasattr(metric, "num_classes") and tensors[0].ndim == tensors[1].ndim + 1 > 1:
        return [tensors[0].movedim(1, -1).flatten(0, -2), tensors[1].flatten()]
    if len({each.numel() for each in tensors}) > 1:
        raise ValueError(f"{type(metric).__name__} got inputs of the shapes {[list(each.shape) for each in tensors]}.")
    outputs = getattr(metric, "num_outputs", 1)
    return [each.flatten() if outputs == 1 else each.reshape(-1, outputs) for each in tensors]
