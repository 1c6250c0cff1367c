"""How tensors that are cut into one piece for each rank lie in the buffers of collectives."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_persample._torch import copy_each
from lightning_persample.model._sharding import is_distributed

_LARGE = 1 << 18  # From this many elements, a collective of its own costs less than copying a tensor into a shared one.


def piece_size(tensor: Tensor, world_size: int) -> int:
    """The elements in each rank's piece, padding included. FSDP2 cuts between rows, and other tensors are cut flat."""
    rows, *row = tensor.shape if is_distributed(tensor) else [tensor.numel()]
    return -(-rows // world_size) * math.prod(row)


@dataclass
class Bucket:
    """Tensors that travel in one collective. Row `r` of its buffer holds rank `r`'s piece of each, side by side."""

    unit: int
    dtype: torch.dtype
    shapes: dict[str, torch.Size]
    columns: dict[str, slice]
    width: int

    def packed(self, pieces: Mapping[str, Tensor]) -> Tensor:
        """One rank's row, from its pieces. The last ranks' may be short or empty."""
        first = pieces[next(iter(self.shapes))]
        if len(self.shapes) == 1 and first.numel() == self.width:
            return first.reshape(-1).to(self.dtype)
        row = first.new_zeros(self.width, dtype=self.dtype)
        own = [pieces[name].reshape(-1) for name in self.shapes]
        places = [row[at][: len(piece)] for at, piece in zip(self.columns.values(), own, strict=True)]
        copy_each(places, own)
        return row

    def whole(self, buffer: Tensor, name: str) -> Tensor:
        """One tensor of a full buffer. It is a view if it has the bucket to itself."""
        shape = self.shapes[name]
        return buffer[:, self.columns[name]].contiguous().view(-1)[: shape.numel()].view(shape)


def buckets_of(unit: int, tensors: Mapping[str, tuple[Tensor, torch.dtype]], world_size: int) -> Sequence[Bucket]:
    """For tensors that each travel in the given dtype: one bucket for the small ones, then one for each large one."""
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for name, (tensor, dtype) in sorted(tensors.items(), key=lambda item: item[1][0].numel() >= _LARGE):
        groups[name if tensor.numel() >= _LARGE else dtype].append(name)
    buckets = []
    for names in groups.values():
        columns, width = {}, 0
        for name in names:
            columns[name] = slice(width, width := width + piece_size(tensors[name][0], world_size))
        shapes = {name: tensors[name][0].shape for name in names}
        buckets.append(Bucket(unit, tensors[names[0]][1], shapes, columns, width))
    return buckets
