"""Poisson sampling: each item is drawn independently, at the rate that is accounted."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lightning_persample.privacy._random import Randomness, Stream


def sample_rate(expected_batch_size: float, dataset_size: float) -> float:
    return min(1.0, expected_batch_size / dataset_size)


class RelativeRates:
    """Each item's rate as a share of the largest, in tiers that lie within a factor of two.

    A tier is drawn at its top rate and then thinned, so the cost follows the draw however uneven the rates are.
    A public `largest` rate and `total` of the shares can stand in for the true ones.
    """

    def __init__(self, rates: np.ndarray, *, largest: float | None = None, total: float | None = None) -> None:
        self._shares = rates / (largest or rates.max())
        self.total = total or float(self._shares.sum())
        items = np.flatnonzero(self._shares)
        halvings = np.minimum(-np.log2(self._shares[items]), len(rates).bit_length()).astype(np.uint8)
        tiers = np.split(items[halvings.argsort(kind="stable")], np.bincount(halvings).cumsum())
        self._tiers = [(tier, float(self._shares[tier].max())) for tier in tiers if len(tier)]

    def draw(self, stream: Stream, largest_rate: float) -> np.ndarray:
        """The drawn items, ascending."""
        drawn = []
        for tier, top in self._tiers:
            candidates = tier[_successes(stream, len(tier), largest_rate * top)]
            drawn.append(candidates[_uniform(stream, len(candidates)) <= self._shares[candidates] / top])
        return np.sort(np.concatenate(drawn))


@dataclass(frozen=True)
class PoissonSampler:
    """Draws each of `dataset_size` items independently, `expected_size` of them on average over all ranks.

    Under `group_by` its items are the groups. Without `relative`, all have the same rate.
    """

    dataset_size: int
    expected_size: float
    relative: RelativeRates | None = None

    @classmethod
    def of(cls, dataset_size: int, expected_size: float, weights: np.ndarray | None = None) -> "PoissonSampler":
        """With `weights`, item `i` has the rate `min(1, expected_size * weights[i] / sum(weights))`."""
        if weights is None:
            return cls(dataset_size, float(min(expected_size, dataset_size)))
        rates = weights * (expected_size / weights.sum())
        relative = RelativeRates(np.minimum(rates, 1.0))
        return cls(dataset_size, relative.total if rates.max() >= 1 else float(expected_size), relative)

    @property
    def rate(self) -> float:
        """The largest chance that any item has of being in a draw, which is what the ledger accounts."""
        return sample_rate(self.expected_size, self.dataset_size if self.relative is None else self.relative.total)

    def scaled(self, factor: float) -> "PoissonSampler":
        """With every rate multiplied by `factor`, which must not take the largest past 1."""
        return replace(self, expected_size=factor * self.expected_size)

    def draw(self, randomness: Randomness, step: int, world_size: int) -> list[int]:
        """This rank's part of the draw for `step`."""
        if self.relative is not None:
            drawn = self.relative.draw(randomness.stream("sampling", step), self.rate)
            return drawn[drawn % world_size == randomness.rank].tolist()
        size = self.dataset_size
        return poisson_draw(randomness, step, dataset_size=size, sample_rate=self.rate, world_size=world_size)


def poisson_draw(
    randomness: Randomness, step: int, *, dataset_size: int, sample_rate: float, world_size: int
) -> list[int]:
    """This rank's share of one draw, ascending. Item `i` belongs to rank `i % world_size`."""
    owned = len(range(randomness.rank, dataset_size, world_size))
    drawn = _successes(randomness.stream("sampling", step), owned, sample_rate)
    return (drawn * world_size + randomness.rank).tolist()


def _successes(stream: Stream, trials: int, rate: float) -> np.ndarray:
    """Which of these independent trials succeed. The gaps are geometric, so the cost follows the successes."""
    if not 0 < rate < 1:
        return np.arange(trials if rate else 0)
    found, last = [], -1
    while last < trials:
        uniform = _uniform(stream, int((trials - last) * rate) + 32)
        with np.errstate(over="ignore"):
            skipped = np.minimum(np.log(uniform) / math.log1p(-rate), trials).astype(np.int64)
        positions = last + np.cumsum(skipped + 1)
        found.append(positions[positions < trials])
        last = int(positions[-1])
    return np.concatenate(found)


def _uniform(stream: Stream, count: int) -> np.ndarray:
    return (stream.integers(count) + 0.5) * 2.0**-64


def split_draw(randomness: Randomness, step: int, drawn: list[int], parts: int) -> list[list[int]]:
    """Spread a draw over `parts` batches, each item by itself.

    Even shares would let one added item move others into another batch, whose loss may be another.
    """
    if parts == 1:
        return [drawn]
    places = randomness.stream("dealing", step).integers(len(drawn)) % np.uint64(parts)
    items = np.array(drawn, dtype=np.int64)
    return [items[places == part].tolist() for part in range(parts)]
