"""Reusing freed memory. By default each large tensor gets new pages, which can cost more than the arithmetic on it."""

import ctypes
import platform
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory():
    if _libc:
        _libc.mallopt(_M_MMAP_MAX, 0)
        _libc.mallopt(_M_TRIM_THRESHOLD, -1)


def return_freed_memory(size=32 << 20):
    """Blocks of `size` bytes or more go back to the system. The default is where glibc's own threshold ends up."""
    if _libc:
        _libc.mallopt(_M_MMAP_MAX, 65536)
        _libc.mallopt(_M_MMAP_THRESHOLD, size)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 * size)
        _libc.malloc_trim(0)


@contextmanager
def reusing_memory():
    keep_freed_memory()
    try:
        yield
    finally:
        return_freed_memory()
