"""Sums of the values that a training step logs, in which one sample's effect is bounded."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# The sums' deviation over the step's noise multiplier. At 7.25 the gradient's noise is just under 1% larger.
SUM_NOISE_RATIO = 7.25

# A value's bin is by its sign and size, or a vector's by its norm. Bin `ZERO ± k` holds sizes up to `size_of(k)`.
OCTAVES = ZERO = 80
MISSING = 2 * OCTAVES + 1
SIZE_BINS = MISSING + 1


def size_of(octave: Any) -> Any:
    return 2.0 ** (octave - OCTAVES // 2)


# A power of two, such as an accuracy of 1, falls in the bin that it ends. The last bin takes infinity alone.
_SIZES = size_of(np.arange(OCTAVES)) * (1 + 2.0**-20)
_EDGES = np.concatenate([-_SIZES[::-1], _SIZES, [torch.finfo(torch.float32).max]])


class Range(NamedTuple):
    """How one key's values are clipped and counted. It is chosen from earlier noisy releases alone.

    A sample adds `signals[bin]` to its bin, and `(value - centre) / radius`, clipped to a norm of 1, times
    `sqrt(1 - signals[bin]²)` to the sum. Together that has a norm of at most 1, and is then scaled by `weight`.
    """

    size: int
    low: float
    high: float
    centre: float
    weight: float
    signals: np.ndarray

    @property
    def radius(self) -> float:
        return max(self.centre - self.low, self.high - self.centre)


class _Tables(NamedTuple):
    """The ranges on the device. A column is one element of one key's value."""

    keys: Tensor  # of each column
    first_columns: Tensor  # of each key
    first_bins: Tensor  # of each key
    edges: Tensor
    scales: Tensor  # of each column
    shifts: Tensor
    for_bins: Tensor  # what a sample in each bin adds to that bin
    for_sums: Tensor  # and the factor of its clipped value


@dataclass(frozen=True, eq=False)
class ClippedSums:
    """The part of a `Mechanism` that sums logged values. One sample moves the noisy part by a norm of at most 1.

    Its methods take a `block` `[size]`. The noisy part comes first: each key's clipped sum, then each key's
    `SIZE_BINS` bins. The exact part has each key's true sum, then how many samples had each key.
    """

    ranges: Mapping[Hashable, Range] = field(default_factory=dict)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    exact: bool = False

    @cached_property
    def columns(self) -> int:
        return sum(each.size for each in self.ranges.values())

    @property
    def noisy_size(self) -> int:
        return self.columns + SIZE_BINS * len(self.ranges)

    @property
    def size(self) -> int:
        return self.noisy_size + self.columns + len(self.ranges)

    @cached_property
    def weights(self) -> np.ndarray:
        """Each key's weight. Their squares add up to 1."""
        weights = np.array([each.weight for each in self.ranges.values()])
        return weights / np.linalg.norm(weights)

    @cached_property
    def _tables(self) -> _Tables:
        described = [(each.size, each.centre, each.radius, each.signals) for each in self.ranges.values()]
        sizes, centres, radii, signals = map(np.array, zip(*described, strict=True))
        indices = [np.arange(len(sizes)).repeat(sizes), sizes.cumsum() - sizes, SIZE_BINS * np.arange(len(sizes))]
        numbers = [_EDGES, (1 / radii).repeat(sizes), (-centres / radii).repeat(sizes)]
        numbers += [(self.weights[:, None] * each).ravel() for each in (signals, np.sqrt(1 - signals**2))]
        return _Tables(*self._sent(indices, torch.int64), *self._sent(numbers, torch.float32))

    def _sent(self, arrays: list[np.ndarray], dtype: torch.dtype) -> list[Tensor]:
        whole = torch.from_numpy(np.concatenate(arrays)).to(dtype)
        return list(whole.to(self.device, non_blocking=self.device.type == "cuda").split([len(a) for a in arrays]))

    def add(self, block: Tensor, values: Tensor, *, noisy: bool, scale: float) -> None:
        """Add the samples' `values` `[B, columns]`. A NaN anywhere in a key's value means that a sample has none.

        The noisy part is scaled by `scale`. Without noise only the exact part is filled.
        """
        tables, keys, exact = self._tables, len(self.ranges), self.exact or not noisy
        values = values.detach().to(self.device, block.dtype)
        sizes = values
        if vectors := self.columns > keys:
            norms = self._by_key(values.square()).sqrt_()
            is_scalar = self._by_key(torch.ones_like(values[:1])) == 1
            sizes = values[:, tables.first_columns].where(is_scalar, norms)
        if exact or vectors:
            present = ~sizes.isnan()
            values = values.where(present[:, tables.keys] if vectors else present, 0)
        if exact:
            block[self.noisy_size :].add_(torch.cat([values, present], 1).sum(0).to(block.device))
        if not noisy:
            return
        largest = float(_EDGES[-1])
        bins = torch.bucketize(sizes.float().nan_to_num(math.inf, largest), tables.edges).add_(tables.first_bins)
        clipped = torch.addcmul(tables.shifts, values.nan_to_num(0), tables.scales).clamp_(-1, 1)
        factors = tables.for_sums[bins]
        if vectors:
            factors = (factors / self._by_key(clipped.square()).sqrt_().clamp_(min=1))[:, tables.keys]
        block[: self.columns].add_(clipped.mul_(factors).sum(0).to(block.device), alpha=scale)
        bins = bins.flatten()
        counted = tables.for_bins[bins].to(block)
        block[self.columns : self.noisy_size].index_add_(0, bins.to(block.device), counted, alpha=scale)

    def _by_key(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(values), len(self.ranges)).index_add_(1, self._tables.keys, values)
