"""Means, deviations and quantiles of each column. `values` is `[rows, columns]`, with NaN where one is missing."""

from typing import Any

import numpy as np

from lightning_persample.privacy.study._sums import Noise, noisy_histograms, noisy_means, weights

Bounds = tuple[Any, Any]
"""The low and the high end of the range, each one number or one for each column."""

# A quantile is found to 2 ** -12 of the range.
_HALVINGS = 12


def mean(values: np.ndarray, units: np.ndarray, bounds: Bounds, noise: Noise) -> np.ndarray:
    (found,), _ = noisy_means(_scaled(values, bounds)[None], weights(~np.isnan(values), units), noise)
    return _unscaled(found, bounds)


def std(values: np.ndarray, units: np.ndarray, bounds: Bounds, noise: Noise) -> np.ndarray:
    scaled = _scaled(values, bounds)
    terms = np.stack([scaled, 2 * scaled**2 - 1])
    (first, second), error = noisy_means(terms, weights(~np.isnan(values), units), noise)
    # A variance under the noise cannot be told from zero, and a caller is likely to divide by the result.
    variance = np.maximum((second + 1) / 2 - first**2, error / 2)
    return np.sqrt(np.minimum(variance, 1)) * (bounds[1] - bounds[0]) / 2


def quantiles(values: np.ndarray, units: np.ndarray, bounds: Bounds, noise: Noise, q: np.ndarray) -> np.ndarray:
    """`[len(q), columns]`, by bisection. Each round counts the values between the current guesses."""
    scaled, weight = _scaled(values, bounds), weights(~np.isnan(values), units)
    levels, places = np.unique(q, return_inverse=True)
    guesses = np.zeros((len(levels), values.shape[1]))
    for halving in range(1, _HALVINGS + 1):
        cells = np.stack([np.searchsorted(*column) for column in zip(guesses.T, scaled.T, strict=True)], axis=1)
        below = noisy_histograms(cells, len(levels) + 1, weight, noise.part(1 / _HALVINGS)).cumsum(1).T
        too_low = below[:-1] < levels[:, None] * below[-1]
        guesses = np.sort(guesses + np.where(too_low, 1, -1) * 0.5**halving, axis=0)
    return _unscaled(guesses[places], bounds)


def _scaled(values: np.ndarray, bounds: Bounds) -> np.ndarray:
    low, high = bounds
    return 2 * (np.clip(values, low, high) - low) / (high - low) - 1


def _unscaled(scaled: np.ndarray, bounds: Bounds) -> np.ndarray:
    low, high = bounds
    return low + (scaled + 1) / 2 * (high - low)
