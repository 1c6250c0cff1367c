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


@dataclass(frozen=True)
class NormCounter:
    """Counts each sample's norm in one of `BINS` public bins around `center`: with noise, exactly, both or neither.

    Its methods take `counts`, whose first `SIZE` elements are the exact counts and then the noisy ones.
    """

    center: float
    noisy: bool
    exact: bool

    SIZE = 2 * BINS

    def split(self, noise_multiplier: float) -> tuple[float, float]:
        """The multipliers for the gradient and for the counts."""
        return split_noise(noise_multiplier) if self.noisy else (noise_multiplier, 0.0)

    def halves(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        """The noisy counts and the exact ones."""
        return counts[BINS : self.SIZE], counts[:BINS]

    def add(self, counts: Tensor, squared_norms: list[Tensor]) -> None:
        """Add 1 to one bin for each row of `squared_norms`. A norm that is not finite goes in the top bin."""
        halves = [half for half, kept in zip(self.halves(counts), (self.noisy, self.exact), strict=True) if kept]
        if not (halves and squared_norms):
            return
        totals = torch.cat([rows.sum(1) for rows in squared_norms])
        octave = (totals.log2() / 2 - math.log2(self.center)).ceil() + _OCTAVES
        bins = octave.nan_to_num(nan=BINS).clamp(0, BINS - 1).long().to(counts.device)
        for half in halves:
            half.index_add_(0, bins, torch.ones_like(bins, dtype=counts.dtype))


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
        # Each step's counts, expected size and variance. Counts stay on their device until they are first read.
        self._steps: deque[tuple[Tensor | np.ndarray, float, float]] = deque()

    def __len__(self) -> int:
        return len(self._steps)

    def __getstate__(self) -> dict[str, Any]:
        self._fetch()
        return self.__dict__

    def _fetch(self) -> None:
        waiting = []
        while self._steps and isinstance(self._steps[-1][0], Tensor):
            waiting.append(self._steps.pop())
        if waiting:
            counts: list[Any] = [counts for counts, _, _ in reversed(waiting)]
            fetched = torch.stack([row.to(counts[-1].device) for row in counts]).cpu().double().numpy()
            self._steps.extend((row, *step[1:]) for row, step in zip(fetched, reversed(waiting), strict=True))

    def _rows(self) -> np.ndarray:
        """`[steps, BINS + 2]`: the counts, then the expected size and the counts' variance."""
        self._fetch()
        counts = np.array([step[0] for step in self._steps]).reshape(len(self), BINS)
        return np.hstack([counts, np.array([step[1:] for step in self._steps]).reshape(len(self), 2)])

    def push(self, counts: Tensor, expected_size: float, deviation: float, noise_multiplier: float) -> None:
        """Add one step's `counts`, which carry noise of `deviation`."""
        self._steps.append((counts.clone(), expected_size, deviation**2))
        # Exact counts get the window that private ones would, so that the two can be compared.
        one_step = COUNT_NOISE_RATIO * noise_multiplier * math.sqrt(BINS / 4) / expected_size
        length = math.ceil(min(max((one_step / _FRACTION_DEVIATION) ** 2, 1), _LONGEST_WINDOW))
        while len(self) > length:
            self._steps.popleft()

    def state_dict(self) -> dict[str, Any]:
        return {"center": self.center, "window": self._rows().tolist()}

    @classmethod
    def from_state_dict(cls, state: Any) -> "Window":
        window = cls(check_positive("center", state["center"]), private=True)
        rows = np.array(state["window"], dtype=float).reshape(len(state["window"]), BINS + 2)
        if not np.isfinite(rows).all() or (rows[:, BINS] <= 0).any() or (rows[:, BINS + 1] < 0).any():
            raise ValueError("its window of noisy counts holds impossible values.")
        window._steps.extend((row[:BINS], row[BINS], row[BINS + 1]) for row in rows)
        return window

    def trust(self) -> float:
        """From 0 to 1: how near the window's noise is to that of a full one."""
        *_, expected, variance = self._rows().sum(0)
        deviation = math.sqrt(variance * BINS / 4) / expected
        return float(_FRACTION_DEVIATION / max(deviation, _FRACTION_DEVIATION))

    def statistics(self, bound: float) -> NormStatistics:
        totals = self._rows().sum(0)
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
            steps=len(self),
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
