"""Looking inside uncollated samples: tensors, arrays and text, in tuples, lists, dicts and objects."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ARRAYS = (Tensor, np.ndarray)
_SCALARS = (int, float, np.generic, type(None))
_SHAPE_AND_TYPE = attrgetter("shape", "dtype")
_OBJECT_DEPTH = 2  # An object may point back to its dataset, or to itself.


def _is_leaf(value: Any) -> bool:
    if isinstance(value, list) and value:
        return type(value[0]) in (int, float) and type(value[-1]) in (int, float)
    return isinstance(value, (*_ARRAYS, *_SCALARS, str, bytes))


def _attributes(value: Any, depth: int) -> dict[str, Any]:
    return getattr(value, "__dict__", {}) if depth < _OBJECT_DEPTH and not callable(value) else {}


def leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """The arrays, scalars, strings and lists of numbers in a sample."""
    if _is_leaf(value):
        yield value
    elif isinstance(value, (tuple, list, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item, depth)
    else:
        for item in _attributes(value, depth).values():
            yield from leaves(item, depth + 1)


def rebuilt(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """A sample in new containers, with `change` applied to each leaf."""
    if _is_leaf(value):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(rebuilt(item, change, depth) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(rebuilt(item, change, depth) for item in value)
    if isinstance(value, MutableMapping):
        twin = copy.copy(value)
        for key, item in value.items():
            twin[key] = rebuilt(item, change, depth)
        return twin
    if attributes := _attributes(value, depth):
        twin = copy.copy(value)
        if twin is not value:
            vars(twin).update({name: rebuilt(item, change, depth + 1) for name, item in attributes.items()})
        return twin
    return value


def shared_part(sample: Any, others: Sequence[Any]) -> Any:
    """The sample without the keys that some of the others lack. Such keys may be data, as codes of diagnoses are."""
    others = [other for other in others if type(other) is type(sample)]
    if type(sample) is dict:
        keys = [key for key in sample if all(key in other for other in others)]
        return {key: shared_part(sample[key], [other[key] for other in others]) for key in keys}
    if type(sample) in (tuple, list) and not _is_leaf(sample):
        parts = (
            (item, [other[min(at, len(other) - 1)] for other in others if other]) for at, item in enumerate(sample)
        )
        return type(sample)(shared_part(*part) for part in parts)
    return sample


def shapes(value: Any) -> Any:
    """Equal for two samples when the default collate stacks them, and neither changes the other's type."""
    if isinstance(value, _ARRAYS):
        return value.shape, value.dtype, type(value)
    if isinstance(value, (tuple, list)):
        return tuple([(item.shape, item.dtype) if type(item) is Tensor else shapes(item) for item in value])
    if isinstance(value, Mapping):
        return frozenset([(key, shapes(item)) for key, item in value.items()])
    return type(value)


def have_equal_shapes(samples: Sequence[Any]) -> bool:
    """Whether all have the same `shapes`. Rows of tensors are compared column by column, which is quicker."""
    kinds = set(map(type, samples))
    if kinds == {Tensor}:
        return len(set(map(_SHAPE_AND_TYPE, samples))) == 1
    if kinds == {tuple} and len(set(map(len, samples))) == 1:
        return all(map(have_equal_shapes, zip(*samples, strict=True)))
    return kinds in ({int}, {float}) or len(set(map(shapes, samples))) == 1


def extents(sample: Any) -> tuple[tuple[int, ...], ...]:
    """The shape of each leaf, with the length of text and lists."""
    return tuple(
        tuple(leaf.shape) if isinstance(leaf, _ARRAYS) else (len(leaf),) if isinstance(leaf, (list, str, bytes)) else ()
        for leaf in leaves(sample)
    )


def size(sample: Any) -> int:
    """The number of elements in a sample's tensors, lists and text."""
    return sum(torch.Size(extent).numel() for extent in extents(sample))


def _as_tensor(leaf: Any) -> Tensor | None:
    if isinstance(leaf, Tensor):
        return leaf if leaf.layout == torch.strided else None
    if leaf is None or isinstance(leaf, (str, bytes)):
        return None
    array = np.asarray(leaf)
    return torch.from_numpy(array.astype(np.float64)) if array.dtype.kind in "biuf" else None


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.layout == torch.strided and one.dtype == other.dtype and torch.equal(one, other)
    return np.array_equal(one, other)


def copied(sample: Any) -> Any:
    """A copy that a collate function or a loss may change in place."""
    return rebuilt(sample, lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else copy.copy(leaf))


def same_leaves(one: Any, other: Any) -> bool:
    """Whether two samples or batches hold the same values, NaN included."""
    ours, theirs = list(leaves(one)), list(leaves(other))
    return len(ours) == len(theirs) and all(map(_same_values, ours, theirs))


def _same_values(one: Any, other: Any) -> bool:
    left, right = _as_tensor(one), _as_tensor(other)
    if left is None or right is None:
        return not isinstance(one, (str, bytes)) or one == other
    return _equal(left, right) or _equal(left.nan_to_num(), right.nan_to_num())
