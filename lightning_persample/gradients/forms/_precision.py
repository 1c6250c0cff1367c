"""Keeping the arithmetic of norms and sums at full precision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
_RUN = 4096
_WIDENED_ELEMENTS = 2**20


def wide(tensor: Tensor) -> Tensor:
    """The tensor in float32 or wider."""
    return tensor.float() if tensor.dtype in HALVES else tensor


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def pieces_to_widen(tensor: Tensor, dim: int) -> list[slice]:
    """Slices along `dim`. On a CPU, a float32 copy of a large tensor is fastest in pieces that stay in the cache."""
    if tensor.dtype not in HALVES or not tensor.is_cpu or tensor.numel() <= 2 * _WIDENED_ELEMENTS:
        return [slice(None)]
    length = tensor.shape[dim]
    step = max(1, _WIDENED_ELEMENTS * length // tensor.numel())
    return [slice(start, start + step) for start in range(0, length, step)]


def squared_norms(rows: Tensor) -> Tensor:
    """`[B, ...]` to `[B]`. Summed in short runs, as one long float32 sum stops growing and so understates."""
    rows, dtype = rows.reshape(rows.shape[0], -1), wide_dtype(rows.dtype)
    if len(pieces := pieces_to_widen(rows, 0)) > 1:
        return torch.cat([squared_norms(wide(rows[piece])) for piece in pieces])
    whole = rows.shape[1] // _RUN * _RUN
    if whole < 4 * _RUN:
        return torch.linalg.vector_norm(rows, dim=1, dtype=dtype).square_()
    total = torch.linalg.vector_norm(rows[:, :whole].unflatten(1, (-1, _RUN)), dim=2, dtype=dtype).square_().sum(1)
    return total if whole == rows.shape[1] else total + squared_norms(rows[:, whole:])


# Each kind of operation has its own switch for the precision of float32 products. Torch's older, broader switches
# remain, and it raises when one is read while the two sets disagree. So both are always set together.
_backends: Any = torch.backends
_MATMUL_SWITCHES = [_backends.cuda.matmul, _backends.mkldnn.matmul]
_CUDNN_SWITCHES = [_backends.cudnn.conv, _backends.cudnn.rnn]
_MKLDNN_SWITCHES = [_backends.mkldnn.conv]


def _lowered(switches: list[Any]) -> bool:
    return any(switch.fp32_precision not in ("ieee", "none") for switch in switches)


def precision_switches() -> list[str]:
    return [switch.fp32_precision for switch in (*_MATMUL_SWITCHES, *_CUDNN_SWITCHES, *_MKLDNN_SWITCHES)]


def _restore_later(stack: ExitStack, switches: list[Any]) -> None:
    for switch in switches:
        stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)


@contextmanager
def matmul_precision(level: str | None) -> Iterator[None]:
    """`torch.set_float32_matmul_precision(level)` for this block, unless `level` is `None`."""
    with ExitStack() as stack:
        if level is not None:
            _restore_later(stack, _MATMUL_SWITCHES)
            before = "highest"
            with suppress(RuntimeError):  # The user has set only the newer switches.
                before = torch.get_float32_matmul_precision()
            stack.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision(level)
        yield


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """Make float32 products and convolutions use all of float32."""
    with ExitStack() as stack:
        if _lowered(_MATMUL_SWITCHES):
            stack.enter_context(matmul_precision("highest"))
        switches = _CUDNN_SWITCHES if device.type == "cuda" else _MKLDNN_SWITCHES
        if _lowered(switches):
            _restore_later(stack, switches)
            if device.type == "cuda":
                before = True
                with suppress(RuntimeError):
                    before = _backends.cudnn.allow_tf32
                stack.callback(setattr, _backends.cudnn, "allow_tf32", before)
                _backends.cudnn.allow_tf32 = False
            for switch in switches:
                switch.fp32_precision = "ieee"
        yield


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """No autocast, no TF32 and no graph."""
    switches = _MATMUL_SWITCHES + (_CUDNN_SWITCHES if device.type == "cuda" else _MKLDNN_SWITCHES)
    return (
        _raised_precision(device) if torch.is_autocast_enabled(device.type) or _lowered(switches) else torch.no_grad()
    )


@contextmanager
def _raised_precision(device: torch.device) -> Iterator[None]:
    with torch.no_grad(), without_autocast(device), without_tf32(device):
        yield
