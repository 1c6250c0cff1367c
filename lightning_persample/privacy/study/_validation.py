"""The noisy values of one validation, from what each unit has given to each metric."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torchmetrics import Metric

from lightning_persample.privacy.study import _metrics
from lightning_persample.privacy.study._sums import Noise, noisy_histograms, weights

# The part of a value's noise that goes to finding its range, in powers of two up to this one.
_FOR_THE_RANGE, _OCTAVES = 0.3, 24
_UNKNOWN_RANGE = (-4.0, 4.0)


@dataclass
class Observed:
    """A metric's `inputs` over all units, as rows that belong to `units`. A logged number has a `MeanMetric`."""

    metric: Metric
    inputs: list[np.ndarray]
    units: np.ndarray


class NoisyValues:
    """A value with no natural bounds is cut to the `given` ones, or else to a range that is found privately."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        self._found: dict[str, np.ndarray] = {}

    def release(self, observed: Mapping[str, Observed], noise: Noise) -> dict[str, Any]:
        return {name: self._value(name, each, noise.part(1 / len(observed))) for name, each in observed.items()}

    def _value(self, name: str, observed: Observed, noise: Noise) -> Any:
        metric, inputs, bounds = observed.metric, observed.inputs, self._given.get(name)
        if bounds is None and _metrics.needs_bounds(metric):
            with np.errstate(invalid="ignore"):
                values = inputs[0] if len(inputs) == 1 else np.abs(inputs[0] - inputs[1])
            owners = observed.units.repeat(values[:1].size)
            bounds = self._range(name, values.reshape(-1, 1), owners, noise.part(_FOR_THE_RANGE))
            noise = noise.part(1 - _FOR_THE_RANGE)
        return _metrics.prepare(metric, inputs, observed.units, bounds)(noise)

    def _range(self, name: str, values: np.ndarray, units: np.ndarray, noise: Noise) -> tuple[float, float]:
        """On each side of 0, twice the largest power of two that many units reach.

        It never shrinks, so that a later validation is not cut more than the earlier ones that it is compared with.
        """
        with np.errstate(divide="ignore"):
            octaves = np.clip(np.ceil(np.log2(np.abs(values))), -_OCTAVES, _OCTAVES) + _OCTAVES
        size = 2 * _OCTAVES + 1
        counts = noisy_histograms(octaves + size * (values > 0), 2 * size, weights(np.abs(values) > 0, units), noise)
        filled = counts.reshape(2, size) > 5.5 * noise.multiplier
        reach = (filled * 2.0 ** (np.arange(size) - _OCTAVES + 1)).max(1)
        below, above = self._found[name] = np.maximum(reach, self._found.get(name, 0))
        if below or above:
            return -below, above
        warnings.warn(
            f"The validation data is too small for its share to show the range of {name!r}, which is cut to "
            f"{_UNKNOWN_RANGE}. Give validation_bounds, raise validation_share, or validate less often.",
            stacklevel=2,
        )
        return _UNKNOWN_RANGE
