"""The histogram of gradient norms, and what is read from it afterwards at no further cost in privacy."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_persample.privacy._settings import check_positive

_OCTAVES = 14
BINS = 2 * _OCTAVES + 2

# The counts' deviation over the step's noise multiplier. At 7 the gradient's noise is 1% larger.
COUNT_NOISE_RATIO = 7.0
# A window is long enough to bring the deviation of any fraction read from it down to this.
_FRACTION_DEVIATION = 0.05
_LONGEST_WINDOW = 1000


def split_noise(noise_multiplier: float) -> tuple[float, float]:
    """Multipliers `(s_g, s_h)` for the gradient and the counts, with `s_g**-2 + s_h**-2 == noise_multiplier**-2`."""
    return noise_multiplier / math.sqrt(1 - COUNT_NOISE_RATIO**-2), noise_multiplier * COUNT_NOISE_RATIO


def count_norms(counts: Tensor, squared_norms: Tensor, center: float) -> None:
    """Add 1 to one of `counts` `[BINS]` for each row of `squared_norms`. A non-finite norm goes in the top bin."""
    octave = (squared_norms.sum(1).log2() / 2 - math.log2(center)).ceil() + _OCTAVES
    bins = octave.nan_to_num(nan=BINS).clamp(0, BINS - 1).long().to(counts.device)
    counts.index_add_(0, bins, torch.ones_like(bins, dtype=counts.dtype))


@dataclass(frozen=True)
class NormStatistics:
    """The distribution of per-sample gradient norms over the latest `steps` steps.

    `edges` `[K + 1]` are a factor of 2 apart, and the outer bins also hold everything beyond them. `counts` `[K]` are
    as released, so noise can make them negative. `shares` `[K]` are the distribution fitted to them.
    """

    edges: tuple[float, ...]
    counts: tuple[float, ...]
    shares: tuple[float, ...]
    clipped_fraction: float
    bound: float
    steps: int
    private: bool

    def quantile(self, q: float) -> float:
        """The norm below which the share `q` of samples lies, interpolated geometrically within its bin."""
        below = np.cumsum(self.shares)
        q = min(max(q, 1e-9), below[-1])
        index = int(np.searchsorted(below, q))
        return float(self.edges[index + 1] * 2 ** ((q - below[index]) / self.shares[index]))


class Window:
    """The counts of the latest steps. Its length follows from public values alone."""

    def __init__(self, center: float, *, private: bool) -> None:
        self.center = center
        self.private = private
        self.rows: deque[np.ndarray] = deque()  # each step's counts, then its expected size and the counts' variance

    def push(self, counts: Tensor, expected_size: float, deviation: float, noise_multiplier: float) -> None:
        """Add one step's `counts`, which carry noise of `deviation`."""
        self.rows.append(np.array([*counts.tolist(), expected_size, deviation**2]))
        # Exact counts get the window that private ones would, so that the two can be compared.
        one_step = COUNT_NOISE_RATIO * noise_multiplier * math.sqrt(BINS / 4) / expected_size
        length = math.ceil(min(max((one_step / _FRACTION_DEVIATION) ** 2, 1), _LONGEST_WINDOW))
        while len(self.rows) > length:
            self.rows.popleft()

    def state_dict(self) -> dict[str, Any]:
        return {"center": self.center, "window": [row.tolist() for row in self.rows]}

    @classmethod
    def from_state_dict(cls, state: Any) -> "Window":
        window = cls(check_positive("center", state["center"]), private=True)
        rows = np.array(state["window"], dtype=float).reshape(len(state["window"]), BINS + 2)
        if not np.isfinite(rows).all() or (rows[:, BINS] <= 0).any() or (rows[:, BINS + 1] < 0).any():
            raise ValueError("its window of noisy counts holds impossible values.")
        window.rows.extend(rows)
        return window

    def trust(self) -> float:
        """From 0 to 1: how near the window's noise is to that of a full one."""
        *_, expected, variance = np.sum(self.rows, 0)
        deviation = math.sqrt(variance * BINS / 4) / expected
        return float(_FRACTION_DEVIATION / max(deviation, _FRACTION_DEVIATION))

    def statistics(self, bound: float) -> NormStatistics:
        totals = np.sum(self.rows, 0)
        counts, (expected, variance) = totals[:BINS], totals[BINS:]
        shares = _fit_shares(counts, expected, variance)
        octaves = np.arange(BINS + 1) - _OCTAVES - 1
        below = np.interp(math.log2(bound / self.center), octaves[1:], np.cumsum(shares), left=0)
        return NormStatistics(
            edges=tuple((self.center * 2.0**octaves).tolist()),
            counts=tuple(counts.tolist()),
            shares=tuple(shares.tolist()),
            clipped_fraction=float(np.clip(1 - below, 0, 1)),
            bound=bound,
            steps=len(self.rows),
            private=self.private,
        )


def _fit_shares(counts: np.ndarray, expected: float, variance: float) -> np.ndarray:
    """The non-negative counts nearest to noisy `counts` that have the likeliest total, as shares of it.

    Clamping at zero alone would leave positive noise in every empty bin, and pull each fraction towards a half.
    """
    # The true total is near the expected size, with a variance of about that size, and near the noisy total.
    total = expected + (counts.sum() - expected) * expected / (expected + BINS * variance)
    if total <= 0:
        return np.full(BINS, 1 / BINS)
    largest = np.sort(counts)[::-1]
    level = ((np.cumsum(largest) - total) / np.arange(1, BINS + 1)).max()
    fitted = np.maximum(counts - level, 0)
    return fitted / fitted.sum()
