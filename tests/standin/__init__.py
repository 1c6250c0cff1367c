"""A stand-in for a CUDA device, on a CPU build of torch. Call `install` before torch is imported.

Its tensors report `cuda:0`, so the CUDA branches of torch, Lightning and this package run, backward runs on a device
thread, and mixing devices raises. It counts launches and waits. The arithmetic is the CPU's, with TF32's rounding
on request, so it shows nothing about streams, cuDNN's own kernels or speed.

`device.cpp` registers the device, `cuda.py` fills in `torch.cuda`, `kernels.py` has the operations that only CUDA has,
and `nccl.py` imitates a second rank.
"""

import contextlib
import ctypes
import hashlib
import importlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

TORCH = "2.13"  # device.cpp is written against this version's internals.

library = None


class Unavailable(Exception):
    """The stand-in cannot run here. The message says why."""


def install():
    """Register the device in this process. The first call on a machine compiles one file."""
    global library
    if library is not None:
        return
    if "torch" in sys.modules:
        raise RuntimeError("Install the stand-in before importing torch, which looks for CUDA only once.")
    library = ctypes.CDLL(str(_built()))
    importlib.import_module("torch")
    library.install()
    importlib.import_module(f"{__name__}.cuda")
    importlib.import_module(f"{__name__}.kernels")


def _built():
    torch, version = Path(importlib.util.find_spec("torch").origin).parent, importlib.metadata.version("torch")
    if sys.platform != "linux" or not shutil.which("g++"):
        raise Unavailable("the stand-in device needs Linux and g++")
    if not version.startswith(f"{TORCH}.") or any((torch / "lib").glob("libtorch_cuda*")):
        raise Unavailable(f"the stand-in device needs a CPU build of torch {TORCH}, and this is not one ({version})")
    source = Path(__file__).with_name("device.cpp")
    digest = hashlib.sha256(source.read_bytes() + bytes(torch) + version.encode()).hexdigest()[:16]
    built = source.parent / "__pycache__" / f"device-{digest}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        partial = built.with_suffix(f".{os.getpid()}")  # Several test processes may build at once.
        flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", f"-I{torch}/include", f"-L{torch}/lib"]
        command = ["g++", source, *flags, f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu", "-o", partial]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise Unavailable(f"g++ could not build the stand-in device: {result.stderr[-500:]}")
        partial.replace(built)
    return built


def variable(name):
    """The counters `launches`, `waits` and `uploads`, or the switches `no_float64` and `tf32`. Use its `.value`."""
    return ctypes.c_int64.in_dll(library, name)


@contextlib.contextmanager
def watching(callback):
    """Call `callback(kind, operation)` at each launch, where `kind` is "launch" or "wait"."""
    signature = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
    hook = signature(lambda kind, operation: callback(kind.decode(), operation.decode()))
    slot = ctypes.c_void_p.in_dll(library, "on_event")
    slot.value = ctypes.cast(hook, ctypes.c_void_p).value
    try:
        yield
    finally:
        slot.value = None
