"""Looking inside uncollated samples: tensors, arrays and text, in tuples, lists, dicts and objects."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ARRAYS = (Tensor, np.ndarray)
_SCALARS = (int, float, np.generic, type(None))
_FEW_LEAVES = 8
_LONGEST_FLOAT_MASK = 2048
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


def shapes(value: Any) -> Hashable:
    """Equal for two samples when the default collate can stack them."""
    if isinstance(value, _ARRAYS):
        return value.shape
    if isinstance(value, (tuple, list)):
        return tuple([item.shape if type(item) is Tensor else shapes(item) for item in value])
    if isinstance(value, Mapping):
        return frozenset([(key, shapes(item)) for key, item in value.items()])
    return None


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


def fingerprint(sample: Any) -> Hashable:
    """Differs between samples that a loss is likely to weigh differently: by size, mask, ignored labels or class."""
    marks: list[Hashable] = [extents(sample)]
    for values in map(_as_tensor, leaves(sample)):
        if values is not None and values.numel() == 1:
            marks.append(values.item())
        elif values is not None:
            marks.append((int((values == 0).sum()), int((values == -100).sum())))
    return tuple(marks)


def has_uneven_masks(batch: Any) -> bool:
    """Whether a collated batch seems to hold masks or ignored labels that differ from sample to sample."""
    for leaf in leaves(batch):
        if not isinstance(leaf, Tensor) or leaf.layout != torch.strided or leaf.ndim == 0 or leaf.numel() == 0:
            continue
        if leaf.ndim == 1:
            counts = leaf == -100
        elif not leaf.is_floating_point() or leaf[0].numel() <= _LONGEST_FLOAT_MASK:
            counts = ((leaf == 0) | (leaf == -100)).flatten(1).sum(1)
        else:
            continue
        if bool((counts != counts[0]).any()):
            return True
    return False


def differing_leaves(samples: Sequence[Any]) -> set[int]:
    """Which of their first few leaves are not the same in all these samples."""
    first, differing = list(islice(leaves(samples[0]), _FEW_LEAVES)), set[int]()
    for sample in samples[1:]:
        if len(differing) == len(first):
            break
        for i, (one, other) in enumerate(zip(first, leaves(sample), strict=False)):
            if i not in differing and not _equal(one, other):
                differing.add(i)
    return differing


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.layout == torch.strided and one.dtype == other.dtype and torch.equal(one, other)
    return np.array_equal(one, other)


def is_finite(sample: Any) -> bool:
    return all(values is None or bool(values.isfinite().all()) for values in map(_as_tensor, leaves(sample)))


def copied(sample: Any, *, keep_pinned: bool = False) -> Any:
    """A copy that a collate function or a loss may change in place.

    With `keep_pinned`, a pinned tensor's copy is pinned too, so that it goes to a GPU without a wait.
    """

    def duplicate(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return copy.copy(leaf)
        if keep_pinned and leaf.layout == torch.strided and leaf.is_pinned():
            return torch.empty_like(leaf, pin_memory=True).copy_(leaf)
        return leaf.clone()

    return rebuilt(sample, duplicate)


def blank(sample: Any, *, varied: bool = False) -> Any:
    """A sample of the same shapes that holds next to none of its data: ones, and zeros where whole numbers were.

    With `varied`, an array of real numbers runs from 1 down to -1.
    """

    def change(leaf: Any) -> Any:
        if isinstance(leaf, list):
            return list(map(change, leaf))
        if varied and isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.is_floating_point():
            return torch.linspace(1, -1, leaf.numel(), device=leaf.device).view(leaf.shape).to(leaf.dtype)
        if varied and isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f":
            return np.linspace(1, -1, leaf.size, dtype=leaf.dtype).reshape(leaf.shape)
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.dtype != torch.bool:
            return torch.ones_like(leaf) if leaf.is_floating_point() or leaf.is_complex() else leaf.clamp(0, 1)
        if isinstance(leaf, (np.ndarray, np.number)) and leaf.dtype.kind in "iuf":
            return leaf.clip(1 if leaf.dtype.kind == "f" else 0, 1)
        return 1.0 if type(leaf) is float else min(max(leaf, 0), 1) if type(leaf) is int else copied(leaf)

    return rebuilt(sample, change)


def same_leaves(one: Any, other: Any) -> bool:
    """Whether two samples or batches hold the same values, NaN included."""
    ours, theirs = list(leaves(one)), list(leaves(other))
    return len(ours) == len(theirs) and all(map(_same_values, ours, theirs))


def _same_values(one: Any, other: Any) -> bool:
    left, right = _as_tensor(one), _as_tensor(other)
    if left is None or right is None:
        return not isinstance(one, (str, bytes)) or one == other
    return _equal(left, right) or _equal(left.nan_to_num(), right.nan_to_num())


def variant(sample: Any) -> Any:
    """Another valid sample with other content, and the same shapes, masks and counts of labels."""

    def change(leaf: Any) -> Any:
        if isinstance(leaf, str):
            return " ".join(reversed(leaf.split(" ")))
        if isinstance(leaf, list):
            return leaf[::-1]
        if not isinstance(leaf, _ARRAYS) or leaf.ndim == 0:
            return leaf
        values = _as_tensor(leaf)
        if values is None or bool(((values == 0) | (values == 1)).all()):
            return leaf
        if values.is_floating_point() and bool((values != values.trunc()).any()):
            return leaf * 0.5
        return leaf.flip(-1) if isinstance(leaf, Tensor) else leaf[..., ::-1].copy()

    return rebuilt(sample, change)
