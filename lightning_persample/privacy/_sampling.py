"""Poisson sampling: each item is drawn independently, at the rate that is accounted."""

import math
from dataclasses import dataclass

import numpy as np

from lightning_persample.privacy._random import Randomness


def sample_rate(expected_batch_size: float, dataset_size: int) -> float:
    return min(1.0, expected_batch_size / dataset_size)


@dataclass(frozen=True)
class PoissonSampler:
    """Draws each of `dataset_size` items independently, `expected_size` of them on average over all ranks."""

    dataset_size: int
    expected_size: float

    @classmethod
    def of(cls, dataset_size: int, expected_size: float) -> "PoissonSampler":
        return cls(dataset_size, float(min(expected_size, dataset_size)))

    @property
    def rate(self) -> float:
        """The largest chance that any item has of being in a draw, which is what the ledger accounts."""
        return sample_rate(self.expected_size, self.dataset_size)

    def draw(self, randomness: Randomness, step: int, world_size: int) -> list[int]:
        """This rank's part of the draw for `step`."""
        size = self.dataset_size
        return poisson_draw(randomness, step, dataset_size=size, sample_rate=self.rate, world_size=world_size)


def poisson_draw(
    randomness: Randomness, step: int, *, dataset_size: int, sample_rate: float, world_size: int
) -> list[int]:
    """This rank's share of one draw, ascending. Item `i` belongs to rank `i % world_size`.

    The gaps between drawn items are geometric, so the cost follows the draw and not the dataset.
    """
    owned = len(range(randomness.rank, dataset_size, world_size))
    if sample_rate >= 1:
        return list(range(randomness.rank, dataset_size, world_size))
    stream = randomness.stream("sampling", step)
    drawn, last = [], -1
    while last < owned:
        uniform = (stream.integers(int((owned - last) * sample_rate) + 32) + 0.5) * 2.0**-64
        skipped = np.minimum(np.log(uniform) / math.log1p(-sample_rate), owned).astype(np.int64)
        positions = last + np.cumsum(skipped + 1)
        drawn.append(positions[positions < owned])
        last = int(positions[-1])
    return (np.concatenate(drawn) * world_size + randomness.rank).tolist()


def split_draw(randomness: Randomness, step: int, drawn: list[int], parts: int) -> list[list[int]]:
    """Spread a draw over `parts` batches, each item by itself.

    Even shares would let one added item move others into another batch, whose loss may be another.
    """
    if parts == 1:
        return [drawn]
    places = randomness.stream("dealing", step).integers(len(drawn)) % np.uint64(parts)
    items = np.array(drawn, dtype=np.int64)
    return [items[places == part].tolist() for part in range(parts)]
