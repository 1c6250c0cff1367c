"""Keeping arithmetic at full precision: ours always, and the model's during a check."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_persample import _torch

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


# From torch 2.9, each kind of operation has its own switch for the precision of float32 products. The older, broader
# switches remain, and torch raises when one is read while the two sets disagree. So both are always set together.
_backends: Any = torch.backends
_HAS_SWITCHES = hasattr(_backends.cudnn, "conv")
_MATMUL_SWITCHES = [_backends.cuda.matmul, _backends.mkldnn.matmul] if _HAS_SWITCHES else []
_CUDNN_SWITCHES = [_backends.cudnn.conv, _backends.cudnn.rnn] if _HAS_SWITCHES else []
_MKLDNN_SWITCHES = [_backends.mkldnn.conv] if _HAS_SWITCHES else []


def _lowered(switches: list[Any]) -> bool:
    return not _HAS_SWITCHES or any(switch.fp32_precision not in ("ieee", "none") for switch in switches)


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


def _narrower(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    return (*HALVES, torch.float32) if dtype == torch.float64 else HALVES


class Widened(_torch.DispatchMode):
    """Runs every operation in at least `dtype`.

    It works below autograd and autocast, so the graph keeps the casts that it has in training.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.narrow = _narrower(dtype)
        self.changed = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        if kwargs.get("dtype") in self.narrow:
            kwargs = {**kwargs, "dtype": self.dtype}
            self.changed = True
        if "half_to_float" in (argument.name for argument in _torch.schema_of(func).arguments[2:3]):
            args = (*args[:2], False)
        if not _torch.schema_of(func).is_mutable:
            if func is not torch.ops.aten._to_copy.default:
                args = self._cast(args, self.dtype, self.narrow)
                kwargs = dict(zip(kwargs, self._cast(tuple(kwargs.values()), self.dtype, self.narrow), strict=True))
            result = func(*args, **kwargs)
            # Such as integers over 255. Convolutions and RNNs compare types before this mode sees their call.
            return self._cast(result, self.dtype, self.narrow) if isinstance(result, Tensor) else result
        if isinstance(target := kwargs.get("out", args[0]), Tensor) and target.is_floating_point():
            # What is changed in place keeps its type, so the other operands take that.
            args = self._cast(args, target.dtype, tuple({*self.narrow, self.dtype} - {target.dtype}))
        return func(*args, **kwargs)

    def _cast(self, value: Any, dtype: torch.dtype, others: tuple[torch.dtype, ...]) -> Any:
        if isinstance(value, Tensor) and value.dtype in others:
            self.changed = True
            return value.to(dtype)
        if isinstance(value, (tuple, list)):
            return [self._cast(item, dtype, others) for item in value]
        return value


@contextmanager
def widened_parameters(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Stand wider copies in for narrow parameters, whose gradients autograd would round.

    Frozen matrices, which may be most of a model, are left for each operation to cast, except where torch objects.
    """
    copies: dict[int, nn.Parameter] = {}
    with ExitStack() as stack:
        for module in model.modules():
            for name, parameter in _torch.parameters_of(module).items():
                if parameter is None or parameter.dtype not in _narrower(dtype):
                    continue
                if parameter.requires_grad or parameter.ndim == 1 or isinstance(module, nn.RNNBase):
                    if id(parameter) not in copies:
                        copies[id(parameter)] = nn.Parameter(parameter.detach().to(dtype), parameter.requires_grad)
                    stack.callback(_torch.parameters_of(module).__setitem__, name, parameter)
                    _torch.parameters_of(module)[name] = copies[id(parameter)]
        yield
