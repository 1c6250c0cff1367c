"""Units, each collated by itself, and stacked with others of the same signature."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_persample.data._group_batches import rows_by_group
from lightning_persample.data._micro_batches import NOT_COLLATED, Collate, MicroBatch, collate
from lightning_persample.data._signature import Signature, taken_apart


@dataclass
class Units:
    """`B` units of one signature."""

    signature: Signature
    positions: list[int]
    tensors: list[Tensor]
    """`[B, *shape]` for each field of the signature."""
    batches: list[Callable[[], Any]]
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
    yield from cut_from_batch(micro, taken_apart(batch, len(micro.samples))[1], partial(collate, None))


def cut_from_batch(micro: MicroBatch, tensors: Sequence[Tensor], collate_alone: Collate) -> Iterable[Units]:
    """Each run of units with equally many rows, given the fields of all their rows."""
    for count, run in itertools.groupby(rows_by_group(micro), len):
        starts = [rows[0] for rows in run]
        batches: list[Any] = [partial(collate_alone, micro.samples[start : start + count]) for start in starts]
        stacks = [tensor.detach()[starts[0] : starts[-1] + count].unflatten(0, (-1, count)) for tensor in tensors]
        yield Units(taken_apart(batches[0](), count)[0], [micro.positions[start] for start in starts], stacks, batches)
