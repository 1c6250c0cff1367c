"""Which elements of a collated batch are whose, shown by collating each sample alone."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from lightning_persample.data._micro_batches import Collate, collate, stacks
from lightning_persample.data._samples import extents, leaves
from lightning_persample.gradients.trace._labels import THIS_PASS, Words, along, owner_words

UNEXPLAINED = "unexplained"


@dataclass(frozen=True)
class Placement:
    """How the samples' own tensors lie in one of the batch's: one after another along `axis`, and padded elsewhere."""

    axis: int
    padded_first: bool = False
    shifted: bool = False  # Each sample's integers have an offset, as indices into concatenated rows do.

    def regions(self, batch: Tensor, alone: Sequence[Tensor]) -> list[Tensor] | None:
        """The view of `batch` in which each sample's tensor stands, if their shapes allow this placement."""
        lengths = [each.shape[self.axis] for each in alone]
        if sum(lengths) != batch.shape[self.axis]:
            return None
        regions = list(batch.split(lengths, self.axis))
        for position, (region, each) in enumerate(zip(regions, alone, strict=True)):
            if region.shape != each.shape:
                if any(own > room for own, room in zip(each.shape, region.shape, strict=True)):
                    return None
                spans = zip(each.shape, region.shape, strict=True)
                inside = [slice(room - own, None) if self.padded_first else slice(own) for own, room in spans]
                regions[position] = region[tuple(inside)]
        return regions

    def holds(self, batch: Tensor, alone: Sequence[Tensor]) -> bool:
        regions = self.regions(batch, alone)
        return regions is not None and all(map(_same, regions, alone))


@dataclass
class Collation:
    """A batch's tensors, with an account of each: a `Placement`, `None` for one alike for all, or `UNEXPLAINED`.

    `python_data` tells whether some of the data is not in tensors, and `unexplained` whether some of that is not what
    the samples give alone.
    """

    samples: Sequence[Any]
    tensors: list[Tensor]
    accounts: list[Placement | str | None]
    alone: list[list[Tensor]]  # For each tensor, the samples' own. Empty where they were simply stacked.
    python_data: bool = False
    unexplained: bool = False

    @classmethod
    def of(cls, collate_fn: Collate, samples: Sequence[Any], batch: Any) -> "Collation":
        found, count = list(leaves(batch)), len(samples)
        tensors = [leaf for leaf in found if isinstance(leaf, Tensor)]
        if stacks(collate_fn) or count == 1:
            collation = cls(samples, tensors, [Placement(0)] * len(tensors), [[]] * len(tensors))
        else:
            collation = cls(samples, [], [], [])
            collation._explain(batch, [collate(collate_fn, [sample]) for sample in samples])
        others = (leaf for leaf in found if leaf is not None and not isinstance(leaf, Tensor))
        collation.python_data = not all(map(collation._is_a_size, others))
        return collation

    @classmethod
    def of_one(cls, rows: Sequence[Any], batch: Any) -> "Collation":
        """For a batch that is all one sample's, or one group's."""
        return cls.of(default_collate, rows, batch)

    @property
    def count(self) -> int:
        return len(self.samples)

    @cached_property
    def longest(self) -> dict[tuple[int, int], int]:
        """The greatest length, for each tensor and axis along which the samples' own tensors differ."""
        return {
            (position, axis): max(lengths)
            for position, alone in enumerate(self.alone)
            for axis, lengths in enumerate(zip(*{each.shape for each in alone}, strict=True))
            if len(set(lengths)) > 1
        }

    @property
    def ragged(self) -> bool:
        """Whether the samples' own tensors differ in shape, so that some were padded or concatenated."""
        return bool(self.longest)

    @property
    def key(self) -> Hashable:
        """The same for batches whose labels are of one kind."""
        return (
            frozenset(enumerate(getattr(each, "axis", each) for each in self.accounts)),
            self.unexplained,
            frozenset(self.longest),
        )

    @property
    def shapes(self) -> Hashable:
        """The shapes of the batch, and of the samples in it."""
        return hash((*(tensor.shape for tensor in self.tensors), *(own.shape for alone in self.alone for own in alone)))

    @property
    def extents(self) -> frozenset[int]:
        """The lengths to which the samples may have been padded."""
        return frozenset(length for tensor in self.tensors if tensor.ndim > 1 for length in tensor.shape)

    def labels(self, position: int) -> Words:
        """The owners of one tensor's elements."""
        tensor, account, alone = self.tensors[position], self.accounts[position], self.alone[position]
        if isinstance(account, _Whole):
            return owner_words(account.sample).reshape((1,) * tensor.ndim)
        if not isinstance(account, Placement):
            return np.zeros((1,) * tensor.ndim, np.int64)
        lengths = [each.shape[account.axis] for each in alone] or 1
        words = along(owner_words(np.arange(self.count).repeat(lengths)), account.axis, tensor.ndim)
        return words | (THIS_PASS if account.shifted else 0)

    def rewrite(self, placements: Sequence[Placement | str | None]) -> None:
        """Overwrite what is unexplained with the samples' own tensors, where they fit as `placements` say.

        A collate function that augments at random gives other values each time, so its rows cannot be compared.
        """
        for position, placement in enumerate(placements[: len(self.tensors)]):
            tensor, alone = self.tensors[position], self.alone[position]
            if not isinstance(placement, Placement) or placement.shifted:
                continue
            if self.accounts[position] is not UNEXPLAINED or not alone:
                continue
            if placement.axis < tensor.ndim and (regions := placement.regions(tensor, alone)) is not None:
                for region, own in zip(regions, alone, strict=True):
                    region.copy_(own)
                self.accounts[position] = placement

    def _explain(self, batch: Any, alone: list[Any]) -> None:
        """Match one part of the batch with the same part of each sample's own."""
        if isinstance(batch, Tensor):
            alike = all(
                isinstance(each, Tensor) and (each.ndim, each.dtype) == (batch.ndim, batch.dtype) for each in alone
            )
            self._add(batch, self._account(batch, alone) if alike else UNEXPLAINED, alone if alike else [])
        elif isinstance(batch, (list, tuple)) and self._lists_samples(batch, alone):
            for sample, (item, (own,)) in enumerate(zip(batch, alone, strict=True)):
                for leaf, twin in zip(leaves(item), leaves(own), strict=True):
                    if isinstance(leaf, Tensor):
                        self._add(leaf, _Whole(0, sample=sample) if _same(leaf, twin) else UNEXPLAINED, [])
                    else:
                        self.unexplained |= not np.array_equal(leaf, twin)
        elif (parts := _parts(batch)) is not None:
            own = [_parts(each) or {} for each in alone]
            for key, part in parts.items():
                self._explain(part, [each.get(key) for each in own])
        elif (
            isinstance(batch, np.ndarray)
            and batch.dtype.kind in "biuf"
            and all(isinstance(each, np.ndarray) for each in alone)
        ):
            self.unexplained |= (
                self._account(torch.tensor(batch), [torch.tensor(each) for each in alone]) == UNEXPLAINED
            )
        elif isinstance(batch, (int, float, str, bytes, np.generic, np.ndarray)):
            self.unexplained |= not (self._is_a_size(batch) or all(np.array_equal(batch, each) for each in alone))

    def _is_a_size(self, value: Any) -> bool:
        """Whether it is the number of samples, a padded length, or each sample's own length."""
        if isinstance(value, list) and len(value) == self.count:
            return all(
                any(n in extent for extent in extents(each)) for n, each in zip(value, self.samples, strict=True)
            )
        return type(value) is int and (value == self.count or value in self.extents)

    def _account(self, batch: Tensor, alone: Sequence[Tensor]) -> Placement | str | None:
        axes = range(batch.ndim if batch.layout == torch.strided else 0)
        for placement in (Placement(axis, first) for axis in axes for first in (False, True)):
            if placement.holds(batch, alone):
                return placement
        if all(_same(batch, each) for each in alone):
            return None
        # Indices into concatenated rows are shifted by the rows, or by the number, of the samples before.
        lengths = zip(
            *([1, *(length for extent in extents(sample) for length in extent)] for sample in self.samples),
            strict=False,
        )
        for each in set(lengths) if batch.dtype in (torch.int32, torch.int64) else ():
            shifted = [own + offset for own, offset in zip(alone, accumulate(each, initial=0), strict=False)]
            for placement in (Placement(axis, shifted=True) for axis in axes):
                if placement.holds(batch, shifted):
                    return placement
        return UNEXPLAINED

    def _lists_samples(self, batch: Sequence[Any], alone: list[Any]) -> bool:
        return len(batch) == self.count and all(
            isinstance(each, (list, tuple)) and len(each) == 1 and len([*leaves(item)]) == len([*leaves(each[0])])
            for item, each in zip(batch, alone, strict=True)
        )

    def _add(self, tensor: Tensor, account: Placement | str | None, alone: list[Tensor]) -> None:
        self.tensors.append(tensor)
        self.accounts.append(account)
        self.alone.append(alone)


@dataclass(frozen=True)
class _Whole(Placement):
    """A tensor that is all one sample's."""

    sample: int = 0


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if hasattr(value, "items") and not isinstance(value, Tensor):
        return dict(value.items())
    plain = isinstance(value, (Tensor, np.ndarray, np.generic)) or callable(value)
    return None if plain else getattr(value, "__dict__", None)


def _same(one: Tensor, other: Any) -> bool:
    if not isinstance(other, Tensor) or one.shape != other.shape or one.layout != torch.strided:
        return False
    if torch.equal(one, other):
        return True
    # Vectorised arithmetic rounds a row differently in a longer batch.
    if not one.is_floating_point():
        return False
    scale = float(other.detach().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(one, other, rtol=1e-5, atol=min(1e-7, 1e-6 * scale), equal_nan=True)
