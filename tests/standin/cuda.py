"""What `torch.cuda` has only in a CUDA build. Importing this fills it in."""

import re
from pathlib import Path

import torch

from tests.standin import library


def _nothing(*args, **kwargs):
    return None


def _exchange(index):
    before = library.select_device(-1)
    library.select_device(index)
    return before


def _resident(field):
    """The device's memory is the process's."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1])


def _storage_to(storage, *, device, non_blocking=False):
    return torch.empty(storage.nbytes(), dtype=torch.uint8, device=device).untyped_storage().copy_(storage)


vars(torch.cuda).update(
    _initialized=True,
    _lazy_init=_nothing,
    _exchange_device=_exchange,
    _maybe_exchange_device=_exchange,
    is_available=lambda: True,
    is_bf16_supported=lambda *args, **kwargs: True,
    is_current_stream_capturing=lambda: False,
    device_count=lambda: 1,  # nccl.py shows the second.
    current_device=lambda: library.select_device(-1),
    set_device=lambda device: library.select_device(torch.cuda._get_device_index(device, optional=True)),
    get_device_capability=lambda device=None: (9, 0),
    get_device_name=lambda device=None: "stand-in",
    mem_get_info=lambda device=None: (2**33, 2**33),
    memory_reserved=lambda device=None: _resident("VmRSS"),
    memory_allocated=lambda device=None: _resident("VmRSS"),
    max_memory_allocated=lambda device=None: _resident("VmHWM"),
    reset_peak_memory_stats=lambda device=None: Path("/proc/self/clear_refs").write_text("5"),
    empty_cache=_nothing,
    synchronize=_nothing,
)
torch.cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(2))
for _name in "_lazy_init", "current_device", "device_count":
    setattr(torch.cuda.random, _name, getattr(torch.cuda, _name))
torch.UntypedStorage.to = _storage_to  # Its constructor knows CUDA only in a CUDA build.
torch.UntypedStorage.clone = lambda storage: _storage_to(storage, device=storage.device)
