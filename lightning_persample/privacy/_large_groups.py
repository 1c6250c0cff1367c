"""A group is run as one batch, however large. This refuses one that would not fit, before the first step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_persample.gradients._memory import free_memory

_PEAK_OVER_SAVED = 2  # The backward pass holds gradients beside what the forward pass saved.


def group_size_problems(rows: int, device: torch.device, run_on: Callable[[int], Any]) -> list[str]:
    """For a largest group of `rows` rows. `run_on(count)` makes a forward pass over that many."""
    needed = _PEAK_OVER_SAVED * rows * (_saved_bytes(run_on, 2) - _saved_bytes(run_on, 1))
    if needed <= (free := free_memory(device)):
        return []
    return [
        f"The largest group in group_by has {rows:,} rows. They are run as one batch, which would take about "
        f"{needed / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB is free on {device}. Keep at most "
        f"{rows * free // needed:,} rows of each group, with a Subset: clipped, it counts as much as before."
    ]


def _saved_bytes(run_on: Callable[[int], Any], count: int) -> int:
    storages: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        run_on(count)
    return sum(storage.nbytes() for storage in storages.values())
