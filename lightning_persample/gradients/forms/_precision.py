"""Keeping arithmetic at full precision: ours always, and the model's during a check."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

_HALVES = (torch.float16, torch.bfloat16)
_RUN = 4096


def wide(tensor: Tensor) -> Tensor:
    """The tensor in float32 or wider."""
    return tensor.float() if tensor.dtype in _HALVES else tensor


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in _HALVES else dtype


def squared_norms(rows: Tensor) -> Tensor:
    """`[B, ...]` to `[B]`. Summed in short runs, as one long float32 sum stops growing and so understates."""
    rows = wide(rows).reshape(len(rows), -1)
    whole = rows.shape[1] // _RUN * _RUN
    if whole < 4 * _RUN:
        return torch.linalg.vector_norm(rows, dim=1).square_()
    total = torch.linalg.vector_norm(rows[:, :whole].unflatten(1, (-1, _RUN)), dim=2).square_().sum(1)
    return total if whole == rows.shape[1] else total + squared_norms(rows[:, whole:])


def _switches(device_type: str) -> list[Any]:
    """From torch 2.9, each kind of operation has its own switch for the precision of float32 products."""
    backends: Any = torch.backends
    if not hasattr(backends.cudnn, "conv"):
        return []
    return (
        [backends.cuda.matmul, backends.cudnn.conv]
        if device_type == "cuda"
        else [backends.mkldnn.matmul, backends.mkldnn.conv]
    )


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """Make float32 products use all of float32."""
    switches = _switches(device.type)
    lowered = [switch for switch in switches if switch.fp32_precision not in ("ieee", "none")]
    if switches and not lowered:
        yield
        return
    with ExitStack() as stack:
        for switch in lowered:
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        with suppress(RuntimeError):  # The older switch cannot be read where the user set the newer ones.
            if (before := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("highest")
        for switch in lowered:
            switch.fp32_precision = "ieee"
        if not switches:
            stack.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
            torch.backends.cudnn.allow_tf32 = False
        yield


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No autocast, no TF32 and no graph."""
    autocast = torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()
    with torch.no_grad(), autocast, without_tf32(device):
        yield


def _narrower(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    return (*_HALVES, torch.float32) if dtype == torch.float64 else _HALVES


class Widened(TorchDispatchMode):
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
        if "half_to_float" in (argument.name for argument in func._schema.arguments[2:3]):
            args = (*args[:2], False)
        if not func._schema.is_mutable:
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
            for name, parameter in module._parameters.items():
                if parameter is None or parameter.dtype not in _narrower(dtype):
                    continue
                if parameter.requires_grad or parameter.ndim == 1 or isinstance(module, nn.RNNBase):
                    if id(parameter) not in copies:
                        copies[id(parameter)] = nn.Parameter(parameter.detach().to(dtype), parameter.requires_grad)
                    stack.callback(module._parameters.__setitem__, name, parameter)
                    module._parameters[name] = copies[id(parameter)]
        yield
