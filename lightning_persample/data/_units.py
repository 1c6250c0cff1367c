"""Units, each collated by itself, and stacked with others of the same signature."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_persample.data._micro_batches import NOT_COLLATED, Collate, MicroBatch, collate
from lightning_persample.data._signature import Signature, taken_apart


@dataclass
class Units:
    """`B` units of one signature."""

    signature: Signature
    positions: list[int]
    tensors: list[Tensor]
    """`[B, *shape]` for each field of the signature."""
    batches: Sequence[Callable[[], Any]]
    """For each unit, what gives it as the collate function did, for the loop."""
    padded: frozenset[Any] = frozenset()
    """Those of `batches` whose units have been padded to the signature."""

    def __len__(self) -> int:
        return len(self.positions)

    def select(self, chosen: Sequence[int]) -> "Units":
        if len(chosen) == len(self):
            return self
        rows = slice(chosen.start, chosen.stop) if isinstance(chosen, range) else chosen
        tensors = [tensor[rows] for tensor in self.tensors]
        positions, batches = ([each[i] for i in chosen] for each in (self.positions, self.batches))
        return Units(self.signature, positions, tensors, batches, self.padded)  # type: ignore[arg-type]

    @classmethod
    def joined(cls, parts: Sequence["Units"]) -> "Units":
        if len(parts) == 1:
            return parts[0]
        tensors = [torch.cat(field) for field in zip(*(part.tensors for part in parts), strict=True)]
        if torch.cuda.is_initialized() and any(tensor.is_pinned() for tensor in parts[0].tensors):
            tensors = [tensor.pin_memory() if tensor.is_cpu else tensor for tensor in tensors]
        positions = [position for part in parts for position in part.positions]
        batches = [batch for part in parts for batch in part.batches]
        return cls(parts[0].signature, positions, tensors, batches, frozenset().union(*(part.padded for part in parts)))


def one_unit(position: int, batch: Any, rows: int) -> Units:
    signature, tensors = taken_apart(batch, rows)
    return Units(signature, [position], [tensor.detach()[None] for tensor in tensors], [lambda: batch])


def collated_alone(micro: MicroBatch, collate_alone: Collate) -> Iterator[Units]:
    """The samples of a micro-batch, for a collate function that must never get two at once."""
    for row, position in enumerate(micro.positions):
        yield one_unit(position, collate_alone(micro.samples[row : row + 1]), 1)


def cut_from_stack(micro: MicroBatch) -> Iterator[Units]:
    """The units of a micro-batch whose rows the default collate function has stacked, or will."""
    batch = collate(None, micro.samples) if micro.batch is NOT_COLLATED else micro.batch
    tensors, end = taken_apart(batch, len(micro.samples))[1], 0
    # The rows of a group are neighbours, and share a position. Each run of equally large units is one stack.
    for count, run in itertools.groupby(Counter(micro.positions).values()):
        rows = slice(end, end := end + count * len(list(run)))
        batches = _Uncollated(micro.samples[rows], count)
        stacks = [tensor.detach()[rows].unflatten(0, (-1, count)) for tensor in tensors]
        yield Units(taken_apart(batches[0](), count)[0], micro.positions[rows][::count], stacks, batches)


@dataclass
class _Uncollated(Sequence[Callable[[], Any]]):
    """The `batches` of units of equally many `rows`. Few are ever asked for, so none is made before."""

    samples: list[Any]
    rows: int

    def __len__(self) -> int:
        return len(self.samples) // self.rows

    def __getitem__(self, unit: Any) -> Any:
        start = range(0, len(self.samples), self.rows)[unit]
        return partial(collate, None, self.samples[start : start + self.rows])
