"""How much memory is free, giving freed memory back, and refusing a result that cannot fit."""

import ctypes
import gc
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import psutil
import torch
from torch import Tensor

from lightning_persample.gradients.forms._precision import wide_dtype


def free_memory(device: torch.device) -> int:
    """The bytes that can still be had on this device."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def return_freed_memory() -> None:
    """Glibc keeps what large CPU tensors have freed. After a check or a gather, it seldom uses that again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def without_collections() -> Iterator[None]:
    """A tape is many small objects, which would set off collections of the whole heap."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def require_room(parameters: Mapping[str, Tensor], count: int, purpose: str) -> None:
    """Raise `MemoryError` unless `count` gradients of all these parameters fit on their device."""
    needed = count * sum(p.numel() * wide_dtype(p.dtype).itemsize for p in parameters.values())
    device = next(iter(parameters.values())).device
    free = free_memory(device)
    if needed > free:
        raise MemoryError(
            f"{purpose} would take {needed / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB is free on {device}. "
            "Pass fewer samples at a time. On the graph method, norms(), gram() and weighted_sum() need far less."
        )
