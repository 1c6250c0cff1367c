"""Element-wise arithmetic, norms and inner products of models. Nothing here changes its operands."""

import functools
from collections.abc import Callable, Iterable
from typing import overload

import torch
from torch import Tensor, nn

from ._coordinates import Model, check_alike, coordinates, in_graph, rebuild, widened


def combine(first: Model, second: nn.Module, operation: Callable[[Tensor, Tensor], Tensor]) -> Model:
    check_alike(first, second)
    graph = in_graph(first, second)
    left, right = coordinates(first, graph), coordinates(second, graph)
    return rebuild(first, lambda name: operation(left[name], right[name].to(left[name].device)), graph)


def rescale(model: Model, operation: Callable[[Tensor, Tensor], Tensor], scalar: float | Tensor) -> Model:
    """``operation(model, scalar)`` in float32 or wider, since the scalar may not fit in half precision."""
    if not isinstance(scalar, Tensor):
        scalar = torch.tensor(float(scalar), dtype=torch.float64)
    if scalar.numel() != 1:
        raise ValueError(f"A model can only be scaled by one number; got a tensor of shape {tuple(scalar.shape)}.")
    factor, graph = scalar.reshape(()), in_graph(model)
    tensors = coordinates(model, graph)

    def scaled(name: str) -> Tensor:
        tensor = widened(tensors[name])
        return operation(tensor, factor.to(tensor))

    return rebuild(model, scaled, graph)


@overload
def element_wise_func(m: Model, func: Callable[[Tensor], Tensor]) -> Model: ...
@overload
def element_wise_func(m: None, func: Callable[[Tensor], Tensor]) -> None: ...
def element_wise_func(m: Model | None, func: Callable[[Tensor], Tensor]) -> Model | None:
    """A new model with ``func`` applied to each tensor. ``func`` gets a copy, so it may work in place."""
    if m is None:
        return None
    graph = in_graph(m)
    tensors = coordinates(m, graph)

    def mapped(name: str) -> Tensor:
        result, shape = func(tensors[name].clone()), tuple(tensors[name].shape)
        found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        if found != shape:
            raise ValueError(f"func must return a tensor of its input's shape, {shape} for {name!r}; got {found}.")
        return result

    return rebuild(m, mapped, graph)


def exp(m: Model) -> Model:
    """A new model holding the exponential of each coordinate."""
    return element_wise_func(m, torch.exp)


def log(m: Model) -> Model:
    """A new model holding the natural logarithm of each coordinate."""
    return element_wise_func(m, torch.log)


def normalize(m: Model) -> Model:
    """A new model in the direction of ``m``, with an L2 norm of 1."""
    length = norm(m)
    if length == 0:
        raise ValueError("The model's norm is 0, so it has no direction to normalize.")
    return rescale(m, torch.div, length)


def norm(model: nn.Module, p: float = 2) -> Tensor:
    if not p > 0:
        raise ValueError(f"The order of a norm must be positive or inf; got p={p!r}.")
    tensors = _measurable(model, in_graph(model)).values()
    return _norm(tensors, p).to(_scalar_dtype(tensors))


def dot(m1: nn.Module, m2: nn.Module) -> Tensor:
    """The inner product, as a scalar in float32 or wider."""
    left, right = _paired(m1, m2)
    return _dot(left, right).to(_scalar_dtype(left + right))


def cos_sim(m1: nn.Module, m2: nn.Module) -> Tensor:
    """The cosine of the angle between two models, as a scalar in float32 or wider; 0 if either is all zeros."""
    left, right = _paired(m1, m2)
    product = _dot(left, right)
    lengths = _norm(left, 2) * _norm(right, 2).to(product.device)
    return (product / lengths.masked_fill(lengths == 0, 1)).to(_scalar_dtype(left + right))


def to_vector(m: nn.Module) -> Tensor:
    """The coordinates as a new ``[N]`` tensor of their widest dtype: parameters in order, then buffers."""
    tensors = list(_measurable(m, in_graph(m)).values())
    return torch.cat([tensor.reshape(-1).to(tensors[0].device) for tensor in tensors])


def from_vector(v: Tensor, like: Model) -> Model:
    """The inverse of ``to_vector``: a new model as ``like``, holding a copy of ``v``."""
    tensors = coordinates(like, graph=False)
    sizes = [tensor.numel() for tensor in tensors.values()]
    if v.shape != (sum(sizes),):
        raise ValueError(f"The model needs a vector of shape ({sum(sizes)},); got shape {tuple(v.shape)}.")
    pieces = dict(zip(tensors, v.split(sizes), strict=True))

    def filled(name: str) -> Tensor:
        old = tensors[name]
        piece = pieces[name] if old.is_complex() else pieces[name].real
        return torch.empty_like(old).copy_(piece.reshape(old.shape))

    return rebuild(like, filled, in_graph(like))


def _measurable(model: nn.Module, graph: bool) -> dict[str, Tensor]:
    """The non-empty coordinates; a model with none is the zero-length vector."""
    return {name: t for name, t in coordinates(model, graph).items() if t.numel()} or {"": torch.zeros(0)}


def _paired(first: nn.Module, second: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    check_alike(first, second)
    graph = in_graph(first, second)
    left, right = _measurable(first, graph), _measurable(second, graph)
    return list(left.values()), [right[name] for name in left]


def _precise(tensor: Tensor) -> Tensor:
    """Float32 sums over millions of weights lose digits, and their squares can overflow. Apple GPUs lack float64."""
    return widened(tensor) if tensor.is_mps else tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def _norm(tensors: Iterable[Tensor], p: float) -> Tensor:
    return torch.linalg.vector_norm(_stack([torch.linalg.vector_norm(_precise(t), p) for t in tensors]), p)


def _dot(left: list[Tensor], right: list[Tensor]) -> Tensor:
    pairs = zip(left, right, strict=True)
    return _stack([(_precise(a).conj() * b.to(a.device)).real.sum() for a, b in pairs]).sum()


def _stack(scalars: list[Tensor]) -> Tensor:
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars])


def _scalar_dtype(tensors: Iterable[Tensor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, (tensor.real.dtype for tensor in tensors), torch.float32)
