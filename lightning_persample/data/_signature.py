"""Taking a collated unit apart into its values and its signature, which holds none of them.

A *unit* is what gets one gradient: an item, or a group of rows. Its *signature* is its containers, shapes and types.
"""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_CONSTANTS = (bool, type(None), type, Enum, torch.dtype, torch.device)
_FEW_NUMBERS = 8


class Field(NamedTuple):
    """A tensor, or a Python number, which is carried as a tensor with no axes."""

    kind: type
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


class Unreadable(NamedTuple):
    """A value that no torch operator can take: a string, an array, a long list or any other object."""

    kind: type
    detail: Any = None
    """An array's number of axes and dtype, or the type of a list's items."""


class _Constant(NamedTuple):
    value: Any


class _Container(NamedTuple):
    kind: type
    items: tuple[Any, ...]
    keys: tuple[Any, ...] = ()


class _Object(NamedTuple):
    """As pickle would store it."""

    make: Callable[..., Any]
    arguments: Any
    contents: Any


class _Ancestor(NamedTuple):
    depth: int


class _Again(NamedTuple):
    """A tensor that the batch holds twice, so that a write to one is seen in the other."""

    field: int


class Signature(NamedTuple):
    """Equal for two units that one program can serve. `shapes` has an entry for each `Field` in `structure`."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    rows: int

    def build(self, field: Callable[[Field, tuple[int, ...]], Any], unreadable: Callable[[Unreadable], Any]) -> Any:
        """A batch of this signature, with the values that these two functions give."""
        built: list[Any] = []

        def one(node: Field | _Again) -> Any:
            if isinstance(node, _Again):
                return built[node.field]
            built.append(field(node, self.shapes[len(built)]))
            return built[-1]

        return _built(self.structure, one, unreadable, [])


def taken_apart(batch: Any, rows: int) -> tuple[Signature, list[Tensor]]:
    """The signature of a collated unit of `rows` rows, and a tensor for each of its fields."""
    tensors: list[Tensor] = []
    structure = _structure(batch, tensors, [])
    return Signature(structure, tuple([tuple(tensor.shape) for tensor in tensors]), rows), tensors


def _structure(value: Any, tensors: list[Tensor], ancestors: list[Any]) -> Any:
    kind = type(value)
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_nested or (kind is Tensor and vars(value)):
            return Unreadable(kind)
        for place, earlier in enumerate(tensors):
            if earlier is value:
                return _Again(place)
        tensors.append(value if kind is Tensor else value.as_subclass(Tensor))
        return Field(kind, value.dtype, value.device, value.requires_grad)
    if isinstance(value, _CONSTANTS):
        return _Constant(value)
    if kind is float or (kind is int and abs(value) < 2**63):
        tensors.append(torch.tensor(value, dtype=torch.float64 if kind is float else torch.int64, device="cpu"))
        return Field(kind, tensors[-1].dtype, tensors[-1].device, False)
    if isinstance(value, np.ndarray):
        return Unreadable(kind, (value.shape, value.dtype))
    if kind in (list, tuple):
        first = type(value[0]) if value else None
        if (first is str and len(value) > 1) or (first in (int, float) and len(value) > _FEW_NUMBERS):
            return Unreadable(kind, first)
        return _Container(kind, tuple([_structure(item, tensors, ancestors) for item in value]))
    if kind is dict:
        return _Container(kind, tuple([_structure(item, tensors, ancestors) for item in value.values()]), tuple(value))
    return Unreadable(kind) if isinstance(value, (str, bytes, np.generic)) else _of_object(value, tensors, ancestors)


def _of_object(value: Any, tensors: list[Tensor], ancestors: list[Any]) -> Any:
    for depth, ancestor in enumerate(ancestors):
        if ancestor is value:
            return _Ancestor(depth)
    start = len(tensors)
    with suppress(TypeError, ValueError):  # It cannot be pickled.
        make, arguments, *rest = value.__reduce_ex__(4)
        state, items, pairs = [*rest, None, None, None][:3]
        contents = [state, list(items or ()), dict(pairs or ())]
        arguments = _structure(arguments, tensors, ancestors)
        found = _Object(make, arguments, _structure(contents, tensors, [*ancestors, value]))
        is_record = isinstance(value, (tuple, Mapping)) or dataclasses.is_dataclass(value)
        if is_record or any(tensor.ndim for tensor in tensors[start:]):
            return found
    del tensors[start:]
    return Unreadable(type(value))


def _built(node: Any, field: Callable[..., Any], unreadable: Callable[..., Any], ancestors: list[Any]) -> Any:
    kind = type(node)
    if kind in (Field, _Again):
        return field(node)
    if kind is _Container:
        items = [_built(item, field, unreadable, ancestors) for item in node.items]
        return dict(zip(node.keys, items, strict=True)) if node.kind is dict else node.kind(items)
    if kind is not _Object:
        return unreadable(node) if kind is Unreadable else node.value if kind is _Constant else ancestors[node.depth]
    value = node.make(*_built(node.arguments, field, unreadable, ancestors))
    state, items, pairs = _built(node.contents, field, unreadable, [*ancestors, value])
    if state is not None and hasattr(type(value), "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        for part in state if isinstance(state, tuple) else [state]:
            for name, attribute in (part or {}).items():
                object.__setattr__(value, name, attribute)
    for item in items:
        value.append(item)
    for key, item in pairs.items():
        value[key] = item
    return value
