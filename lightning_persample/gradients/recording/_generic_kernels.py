"""Recording the inside of another package's operator, which whole would be replayed one sample at a time.

Such an operator may have a generic kernel, written with other operators, beside those for single devices. For a product
with a quantized weight, that kernel unpacks the weight and multiplies. Once it is recorded, a replay unpacks the weight
once for all samples.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

from lightning_persample import _torch
from lightning_persample.gradients.forms._precision import HALVES, without_autocast

_TOLERANCE, _HALF_TOLERANCE = 2e-3, 2e-2  # Either kernel may use TF32, and they may round in different places.


def kernel_to_record(
    op: Any, args: Any, kwargs: dict[str, Any], is_own: Callable[[Any], bool]
) -> Callable[..., Any] | None:
    """The generic kernel, if this call gets a sample's tensor and that kernel computes what the device's does."""
    own = [each for each in (*args, *kwargs.values()) if is_own(each)]
    if not own or (kernel := _torch.generic_kernel(op)) is None:
        return None
    if not _torch.has_own_kernel(op, own[0].device):
        return kernel
    generator = torch.Generator().manual_seed(0)

    def varied(value: Any) -> Any:
        """A made-up sample may give zeros here, on which any two products agree."""
        if not (is_own(value) and value.is_floating_point()):
            return value
        return torch.empty_like(value).copy_(torch.rand(value.shape, generator=generator, device="cpu") - 0.25)

    with _torch.without_function_modes():
        args, kwargs = list(map(varied, args)), {name: varied(value) for name, value in kwargs.items()}
        try:
            return kernel if _agree(op(*args, **kwargs), kernel(*args, **kwargs)) else None
        except Exception as error:  # A device may keep its weights in a layout that only its own kernel can read.
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return None


@contextmanager
def as_plain_code(devices: Iterable[torch.device]) -> Iterator[None]:
    """Within a dispatch mode: a block whose calls are taken apart as the step's are, with no autograd or autocast."""
    with enable_reentrant_dispatch(), torch.no_grad(), ExitStack() as stack:
        for device in set(devices):
            stack.enter_context(without_autocast(device))
        yield


def _agree(one: Any, other: Any) -> bool:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return False
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    tolerance = _HALF_TOLERANCE if one.dtype in HALVES else _TOLERANCE
    return bool((one.float() - other.float()).norm() < tolerance * one.float().norm())
