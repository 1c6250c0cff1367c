"""Noisy sums in which every unit weighs 1. All of a study's statistics and metrics are made from these two.

A unit's weight is spread evenly over its rows that have a value, column by column. So a patient with 500 rows moves
a sum no further than one with a single row, and the bound holds whatever the values are.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from lightning_persample.privacy._noise import add_noise
from lightning_persample.privacy._random import Randomness


@dataclass(frozen=True)
class Noise:
    """The Gaussian noise that a share has paid for. Use it once, or use parts of it whose fractions add up to 1."""

    multiplier: float

    def part(self, fraction: float) -> "Noise":
        return Noise(self.multiplier / math.sqrt(fraction))

    def added_to(self, sums: np.ndarray, sensitivity: float) -> np.ndarray:
        """`sensitivity` bounds the L2 norm of what one unit adds to `sums`."""
        values = torch.tensor(np.ravel(sums), dtype=torch.float64, device="cpu")
        add_noise(values, self.multiplier * sensitivity, Randomness(seed=None, rank=0).stream("study", 0))
        return values.numpy().reshape(sums.shape)


def weights(present: np.ndarray, units: np.ndarray) -> np.ndarray:
    """The weight of each value, `[rows, columns]`. `units` numbers each row's unit, from 0."""
    counts = np.zeros((units.max(initial=0) + 1, present.shape[1]))
    np.add.at(counts, units, present)
    return present / np.maximum(counts, 1)[units]


def noisy_histograms(cells: np.ndarray, size: int, weight: np.ndarray, noise: Noise) -> np.ndarray:
    """For each column of `cells`, the weight in each of the cells 0 to `size - 1`, as `[columns, size]`."""
    columns = cells.shape[1]
    places = np.where(weight > 0, cells, 0).astype(np.int64) + size * np.arange(columns)
    counts = np.bincount(places.ravel(), weight.ravel(), minlength=columns * size)
    return noise.added_to(counts.reshape(columns, size), math.sqrt(columns))


def noisy_means(terms: np.ndarray, weight: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
    """The means over the rows of `terms`, `[kinds, rows, columns]` cut to -1..1, and the deviation of their noise.

    The divisor is noisy too, since the number of units that have a value is private.
    """
    kinds, _, columns = terms.shape
    sums = (np.clip(np.nan_to_num(terms), -1, 1) * weight).sum(1)
    sensitivity = math.sqrt((kinds + 1) * columns)
    noisy = noise.added_to(np.vstack([sums, weight.sum(0)]), sensitivity)
    count = np.maximum(noisy[-1], 1)
    return np.clip(noisy[:-1] / count, -1, 1), noise.multiplier * sensitivity / count
