"""Padding a ragged unit to a bucket, so that units of similar lengths share a signature.

The bucket depends on the unit's own lengths alone. How to pad is learned from the collate function, on made-up samples.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_persample.data._made_up import Fill, made_up_sample
from lightning_persample.data._samples import extents, size
from lightning_persample.data._signature import Signature, taken_apart

_SHORTEST = 16
_INTEGERS, _FEW_IDS = (torch.int32, torch.int64), 3
_SHORT = 256  # Up to this length, a longer made-up unit than any that is known takes little memory.
_LARGE_POSITION = 4096  # From this many elements in each position, a short unit is not worth padding far.


def bucket(length: int, shortest: int = _SHORTEST) -> int:
    """The next of 16, 32, 48, 64, 96, 128, 192 and so on.

    >>> [bucket(length) for length in (3, 17, 33, 64, 100)]
    [16, 32, 48, 64, 128]
    """
    power = max(shortest, 1 << (length - 1).bit_length())
    return 3 * power // 4 if power > 2 * shortest and 4 * length <= 3 * power else power


class _Axis(NamedTuple):
    field: int
    axis: int
    at_end: bool
    group: int
    """Axes that the collate function lengthened alike, such as those of the ids and their mask, are padded alike."""


@dataclass(frozen=True)
class Padding:
    """Which axes the collate function pads, on which side, and with what."""

    structure: Any
    axes: tuple[_Axis, ...]
    values: dict[int, Any]
    short: Any
    """A made-up sample that the collate function would pad."""
    target: Signature
    """Its signature beside a longer sample."""
    ids: frozenset[int]
    """The padded fields that hold ids, and not only the zeros and ones of a mask."""

    @classmethod
    def learn(cls, collate: Callable[[list[Any]], Any], samples: Sequence[Any]) -> "Padding | None":
        """From two made-up samples with the shapes of the smallest and the largest of these. None if it pads not."""
        pair = [made_up_sample(each(samples, key=size), Fill.VARIED) for each in (min, max)]
        if extents(pair[0]) == extents(pair[1]):
            return None
        try:
            (alone, own), (_, both) = taken_apart(collate(pair[:1]), 1), taken_apart(collate(pair), 2)
        except RuntimeError:  # It only stacks, or takes no made-up data.
            return None
        if len(own) != len(both):
            return None
        axes, values, shapes = [], {}, []
        for field, (one, two) in enumerate(zip(own, both, strict=True)):
            if (row := _first_row(one, two)) is None:
                return None
            shapes.append(tuple(row.shape))
            if row.shape != one.shape:
                if (found := _side_and_value(one, row)) is None:
                    return None
                values[field] = found[1]
                growth = [after - before for before, after in zip(one.shape, row.shape, strict=True)]
                axes += [_Axis(field, axis, found[0], more) for axis, more in enumerate(growth) if more]
        target = alone._replace(shapes=tuple(shapes))
        real = taken_apart(collate([max(samples, key=size)]), 1)[1] if axes else []
        ids = (f for f, each in enumerate(real) if f in values and each.dtype in _INTEGERS and (each > _FEW_IDS).any())
        return cls(alone.structure, tuple(axes), values, pair[0], target, frozenset(ids)) if axes else None

    def bucket_of(self, signature: Signature) -> Signature | None:
        """The signature that this one is padded to, unless it is of another kind."""
        if [*map(len, signature.shapes)] != [*map(len, self.target.shapes)]:
            return None
        shapes, added = list(map(list, signature.shapes)), dict[int, int]()
        for field, axis, _, group in self.axes:
            if not (length := signature.shapes[field][axis]):
                return None
            large = torch.Size(signature.shapes[field]).numel() // length >= _LARGE_POSITION
            shapes[field][axis] += added.setdefault(group, bucket(length, 1 if large else _SHORTEST) - length)
        return signature._replace(shapes=tuple(map(tuple, shapes)))

    def ladder(self, signatures: Sequence[Signature]) -> list[Signature]:
        """Buckets from that of the shortest of these to that of the longest, and for short ones one more."""
        buckets = [found for found in map(self.bucket_of, signatures) if found is not None]
        if not buckets:
            return []
        shortest, longest = (_by_axis(each, buckets) for each in (min, max))
        if all(longest.shapes[field][axis] <= _SHORT for field, axis, _, _ in self.axes):
            longest = self._next(longest)
        rungs = [shortest]
        while (above := _by_axis(min, [self._next(rungs[-1]), longest])) != rungs[-1]:
            rungs.append(above)
        return rungs

    def _next(self, signature: Signature) -> Signature:
        shapes = list(map(list, signature.shapes))
        for field, axis, _, _ in self.axes:
            shapes[field][axis] += 1
        return self.bucket_of(signature._replace(shapes=tuple(map(tuple, shapes)))) or signature

    def fits(self, bucket: Signature, into: Signature) -> bool:
        """Whether no padded axis is longer than the other's."""
        return all(bucket.shapes[field][axis] <= into.shapes[field][axis] for field, axis, _, _ in self.axes)

    def stretched(
        self, signature: Signature, tensors: list[Tensor], target: Signature
    ) -> tuple[Signature, list[Tensor]]:
        """A made-up unit, repeated or cut to the least lengths that are padded as far as `target`."""
        tensors, missing = list(tensors), dict[int, int]()
        for field, axis, _, group in self.axes:
            length, own = target.shapes[field][axis], tensors[field].shape[axis]
            shortest = next(
                (n for n in range(_SHORTEST + 1, length) if bucket(n) >= length), max(min(own, length - 1), 1)
            )
            length = max(length - missing.setdefault(group, length - shortest), 1)
            tensors[field] = tensors[field].index_select(axis, torch.arange(length, device=tensors[field].device) % own)
        return signature._replace(shapes=tuple(tuple(tensor.shape) for tensor in tensors)), tensors

    def with_several_ids(self, tensors: list[Tensor]) -> list[Tensor]:
        """A made-up unit whose ids rise from start to end, so that it shows when some are cut off."""

        def rising(like: Tensor) -> Tensor:
            return (
                (1 + torch.arange(like.numel(), device=like.device) * _FEW_IDS // like.numel()).to(like).view_as(like)
            )

        return [rising(each) if field in self.ids else each for field, each in enumerate(tensors)]

    def padded(self, tensors: Sequence[Tensor], to: Signature, values: dict[int, Any] | None = None) -> list[Tensor]:
        """The fields of a unit, or of a stack of units, padded to this signature."""
        tensors, values = list(tensors), self.values | (values or {})
        for field, axis, at_end, _ in self.axes:
            from_end = len(to.shapes[field]) - axis
            if more := to.shapes[field][axis] - tensors[field].shape[-from_end]:
                widths = [0, 0] * (from_end - 1) + ([0, more] if at_end else [more, 0])
                tensors[field] = F.pad(tensors[field], widths, value=values[field])
        return tensors


def _by_axis(choose: Callable[..., int], signatures: Sequence[Signature]) -> Signature:
    fields = zip(*(each.shapes for each in signatures), strict=True)
    return signatures[0]._replace(shapes=tuple(tuple(map(choose, zip(*each, strict=True))) for each in fields))


def _first_row(one: Tensor, two: Tensor) -> Tensor | None:
    """The first sample's part of a field that was collated from two."""
    if one.ndim != two.ndim or one.dtype != two.dtype:
        return None
    axis = next((axis for axis in range(one.ndim) if (one.shape[axis], two.shape[axis]) == (1, 2)), None)
    if axis is None and one.ndim > 1 and len(two) == 2 * len(one):
        # A sample has several rows, such as a chosen and a rejected text. They come kind by kind, or sample by sample.
        rows = [row for row in (two[::2], two[: len(one)]) if all(map(int.__le__, one.shape, row.shape))]
        return next((row for row in rows if row.numel() and _side_and_value(one, row)), None)
    row = two if axis is None else two.narrow(axis, 0, 1)
    fits = row.shape == one.shape or (axis is not None and all(map(int.__le__, one.shape, row.shape)))
    return row if fits else None


def _side_and_value(one: Tensor, row: Tensor) -> tuple[bool, Any] | None:
    """Whether the padding is at the end, and its value, if `row` is `one` padded with a constant."""
    for at_end in True, False:
        inner = tuple(slice(0, n) if at_end else slice(m - n, m) for n, m in zip(one.shape, row.shape, strict=True))
        expected = row.flatten()[-1 if at_end else 0].expand(row.shape).clone()
        value, expected[inner] = expected.flatten()[0].item(), one
        if torch.equal(expected, row):
            return at_end, value
    return None
