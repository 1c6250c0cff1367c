"""The base class that gives a model operators."""

import contextlib
from collections.abc import Callable
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from . import _algebra
from ._coordinates import check_alike, coordinates, is_coordinate, saved_tensors
from ._devices import device_of

Self = TypeVar("Self", bound="FModule")


class _UnlessShadowed:
    """A method that gives way to a submodule of its name.

    Models commonly set ``self.norm = nn.LayerNorm(...)``. torch keeps that outside the instance's ``__dict__``,
    so a plain method would win the lookup and ``forward`` would call it in place of the layer.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __get__(self, instance: nn.Module | None, owner: type) -> Any:
        if instance is not None:
            with contextlib.suppress(AttributeError):
                return instance.__getattr__(self.method.__name__)
        return self.method.__get__(instance, owner)


class FModule(nn.Module):
    """A module that is also a vector: ``a + b``, ``a - b``, ``-a``, ``s * a``, ``a / s``, ``sum(models)``.

    Each gives a new model, shaped as the first operand. ``a ** p`` is the p-norm. It holds no state of its own
    but ``ingraph``, so ``class Model(FModule, LightningModule)`` works.

    A result keeps the first operand's dtypes, devices, mode, frozen flags, ties, and integer and non-persistent
    buffers. The constructor is not called. Models that differ in a key, a shape or a tie raise a ``ValueError``.

    ``norm(p=2)``, ``normalize()`` (in place), ``dot(other)`` and ``cos_sim(other)`` are methods too, unless a submodule
    has that name. ``__sizeof__()`` gives the bytes of parameters and buffers.

    Examples:
        >>> class Net(FModule, nn.Linear):
        ...     pass
        >>> a, b = Net(4, 1), Net(4, 1)
        >>> bool(((a + b) / 2 - 0.5 * a - 0.5 * b).norm() < 1e-6)
        True
    """

    ingraph: bool = False
    # Makes NumPy scalars defer to __rmul__, where they would iterate over a model that is also a Sequential.
    __array_ufunc__ = None

    def __add__(self: Self, other: nn.Module | int) -> Self:
        if isinstance(other, nn.Module):
            return _algebra.combine(self, other, torch.add)
        return self * 1 if _is_zero(other) else NotImplemented

    def __radd__(self: Self, other: nn.Module | int) -> Self:
        return self.__add__(other)

    def __sub__(self: Self, other: nn.Module | int) -> Self:
        if isinstance(other, nn.Module):
            return _algebra.combine(self, other, torch.sub)
        return self * 1 if _is_zero(other) else NotImplemented

    def __neg__(self: Self) -> Self:
        return self * -1

    def __mul__(self: Self, scalar: float | Tensor) -> Self:
        return _algebra.rescale(self, torch.mul, scalar) if isinstance(scalar, Real | Tensor) else NotImplemented

    def __rmul__(self: Self, scalar: float | Tensor) -> Self:
        return self.__mul__(scalar)

    def __truediv__(self: Self, scalar: float | Tensor) -> Self:
        if _is_zero(scalar):
            raise ZeroDivisionError(f"Cannot divide a model by {scalar!r}.")
        return _algebra.rescale(self, torch.div, scalar) if isinstance(scalar, Real | Tensor) else NotImplemented

    def __pow__(self, p: float) -> Tensor:
        return _algebra.norm(self, p)

    def __sizeof__(self) -> int:
        """The bytes of all parameters and buffers."""
        return sum(tensor.numel() * tensor.element_size() for tensor in (*self.parameters(), *self.buffers()))

    @_UnlessShadowed
    def norm(self, p: float = 2) -> Tensor:
        """The p-norm of the coordinates, as a scalar in float32 or wider."""
        return _algebra.norm(self, p)

    @_UnlessShadowed
    def dot(self, other: nn.Module) -> Tensor:
        """The inner product with ``other``."""
        return _algebra.dot(self, other)

    @_UnlessShadowed
    def cos_sim(self, other: nn.Module) -> Tensor:
        """The cosine of the angle to ``other``; 0 if either model is all zeros."""
        return _algebra.cos_sim(self, other)

    def zeros_like(self: Self) -> Self:
        """A new model whose coordinates are all 0."""
        return _algebra.element_wise_func(self, torch.zeros_like)

    @_UnlessShadowed
    def normalize(self) -> None:
        """Scale to an L2 norm of 1, in place, and leave graph mode."""
        with torch.no_grad():
            unit = _algebra.normalize(self)
        self.load(unit)

    def zero_dict(self) -> None:
        """Set the parameters, but not the buffers, to 0, in place, and leave graph mode."""
        self._leave_graph()
        for parameter in self.parameters():
            parameter.detach().zero_()

    def load(self, other: nn.Module) -> None:
        """Copy in the state of ``other``, integer buffers included, and leave graph mode."""
        check_alike(self, other)
        self._leave_graph()
        source = saved_tensors(other)
        for name, tensor in saved_tensors(self).items():
            tensor.detach().copy_(source[name].detach())

    def op_with_graph(self) -> None:
        """Enter graph mode: results are differentiable with respect to the operands, and in graph mode too.

        Buffers are part of that graph. BatchNorm refuses running statistics that require a gradient, so a model with
        them cannot run after being scaled by a tensor that requires one.
        """
        self.ingraph = True

    def op_without_graph(self) -> None:
        """Leave graph mode: results are independent models, ready for an optimizer."""
        self.ingraph = False

    def freeze_grad(self) -> None:
        """Make no parameter trainable."""
        self._own_tensors()
        self.requires_grad_(False)

    def enable_grad(self) -> None:
        """Make every floating-point parameter trainable."""
        for parameter in filter(is_coordinate, self.parameters()):
            parameter.requires_grad_(True)

    def has_nan(self) -> bool:
        """Whether any coordinate is NaN."""
        return any(tensor.isnan().any() for tensor in coordinates(self, graph=False).values())

    def get_device(self) -> torch.device:
        """The device of the first parameter or, failing that, buffer."""
        return device_of(self)

    def count_parameters(self, output: bool = True) -> int:
        """The number of trainable elements. With ``output``, also print it for each parameter."""
        counts = {name: p.numel() if p.requires_grad else 0 for name, p in self.named_parameters()}
        total = sum(counts.values())
        if output:
            rows = [*counts.items(), ("trainable in all", total)]
            width = max(len(name) for name, _ in rows)
            print("\n".join(f"{name:<{width}}  {count:>13,}" for name, count in rows))  # noqa: T201
        return total

    def _leave_graph(self) -> None:
        self.op_without_graph()
        self._own_tensors()

    def _own_tensors(self) -> None:
        """Turn what graph mode computed into leaves, so that a change in place cannot corrupt the operands' graph."""
        leaves: dict[Tensor, Tensor] = {}
        for module in self.modules():
            parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
            for name, tensor in (*parameters.items(), *module.named_buffers(recurse=False, remove_duplicate=False)):
                if not tensor.is_leaf:
                    value = tensor.detach().clone()
                    setattr(
                        module, name, leaves.setdefault(tensor, nn.Parameter(value) if name in parameters else value)
                    )


def _is_zero(value: object) -> bool:
    return isinstance(value, Real) and value == 0
