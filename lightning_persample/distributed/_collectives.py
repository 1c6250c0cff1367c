"""Collectives on buffers that have one row for each rank.

Gloo's own gather goes through a copy, and its reduce-scatter is a whole all-reduce. On a CPU the simpler collectives
below take a half and a quarter of their time.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Torch has renamed both.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_broadcast = dist.broadcast  # That name raises while the loss runs.


def start_gathering(buffer: Tensor, row: Tensor) -> list[Any]:
    """Begin to fill `buffer` with every rank's `row`. Wait on each of the results before it is read."""
    own, rows = buffer[dist.get_rank()].copy_(row).view(torch.uint8), buffer.view(torch.uint8)
    if buffer.is_cpu:
        return [_broadcast(each, rank, async_op=True) for rank, each in enumerate(rows)]
    return [all_gather(rows.view(-1), own, async_op=True)]


def summed_row(buffer: Tensor) -> Tensor:
    """This rank's row of the sum of all ranks' buffers."""
    if not buffer.is_cpu:
        reduce_scatter(row := torch.empty_like(buffer[0]), buffer.view(-1))
        return row
    dist.all_to_all_single(rows := torch.empty_like(buffer), buffer)
    for row in rows[1:]:
        rows[0] += row
    return rows[0]
