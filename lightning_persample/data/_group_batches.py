"""Micro-batches of rows in which no group is parted."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_persample.data._micro_batches import MicroBatch
from lightning_persample.data._samples import shapes


@dataclass
class RowByRow(MicroBatch):
    """One group whose rows cannot be one batch, and so are each one of its `pieces`."""

    pieces: list[MicroBatch] = field(default_factory=list)


def whole_groups(rows: Sequence[Any], sizes: Sequence[int], max_count: int) -> list[list[int]]:
    """The positions of each stack, for `rows` that come group after group, with these `sizes`.

    A stack has at most `max_count` rows, unless it is one group, and groups of one size are neighbours. The rows of a
    group that cannot be stacked come one by one.
    """
    kinds = list(map(shapes, rows))
    batches: list[list[int]] = []
    alike: dict[Hashable, list[range]] = {}
    for span in spans_of(sizes):
        if kinds[span.start : span.stop].count(kinds[span.start]) == len(span):
            alike.setdefault(kinds[span.start], []).append(span)
        else:
            batches += [[position] for position in span]
    for spans in alike.values():
        for together in _packed(sorted(spans, key=len, reverse=True), max_count):
            batches.append([position for span in together for position in span])
    return batches


def spans_of(sizes: Sequence[int]) -> list[range]:
    return [range(end - count, end) for count, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


def _packed(spans: list[range], max_count: int) -> list[list[range]]:
    """Put each group in the first micro-batch that has room for it."""
    if sum(map(len, spans)) <= max_count:
        return [spans]
    batches: list[list[range]] = []
    room: dict[int, int] = {}
    for span in spans:
        number = next((number for number, left in room.items() if left >= len(span)), len(batches))
        if number == len(batches):
            batches.append([])
        batches[number].append(span)
        room[number] = room.get(number, max_count) - len(span)
        if room[number] <= 0:
            del room[number]
    return batches


def by_group(micro_batches: Iterable[MicroBatch], sizes: Sequence[int]) -> Iterator[MicroBatch]:
    """What `whole_groups` cut, with each row's group as its position, and with the pieces of a group joined."""
    owners = [number for number, count in enumerate(sizes) for _ in range(count)]
    pieces: list[MicroBatch] = []
    for micro in micro_batches:
        micro.positions = [owners[position] for position in micro.positions]
        whole = sizes[micro.positions[0]]
        if len(micro.samples) >= whole:
            yield micro
            continue
        pieces.append(micro)
        if len(pieces) == whole:
            yield RowByRow(micro.positions * whole, [piece.samples[0] for piece in pieces], pieces=pieces)
            pieces = []
