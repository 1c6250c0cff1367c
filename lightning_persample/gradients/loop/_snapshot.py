"""A copy of some Python state, against which a call's changes are found and put back."""

import array
import copy
from collections import OrderedDict
from collections.abc import Iterator, Set
from functools import cached_property
from itertools import chain, product, starmap
from operator import attrgetter, is_
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_persample import _torch
from lightning_persample.gradients.loop._changes import CONTENTS, Change
from lightning_persample.gradients.loop._iterators import place_of, same_place
from lightning_persample.gradients.loop._reach import LARGE, MISSING, Reach, read_slot

LARGEST_ARRAY = 2**18
"""The most elements of a NumPy array that is copied. A larger one is made read-only."""
_MOST_COPIED, _MOST_COPIED_BYTES = 512, 2**23
_SMALL = 2**16
_RECORDS = {"__warningregistry__", "__slotnames__", "__annotations__"}  # Python's own.
_TENSOR_ATTRIBUTES = ("grad", "requires_grad")
_tensor_attributes = attrgetter(*_TENSOR_ATTRIBUTES)

Mark = tuple[list[int], list[Any]]


class Snapshot:
    """For each call: `begin`, then `changes`, then `put_back_memory`."""

    def __init__(self, found: Reach) -> None:
        holders = [*found.dicts, *found.sequences]
        self._empty = [each for each in holders if not each]
        self._large = [(each, copy.copy(each)) for each in holders if len(each) > LARGE or type(each) is array.array]
        small = [each for each in holders if 0 < len(each) <= LARGE and type(each) is not array.array]
        self._holders: list[Any] = [each for each in small if type(each) is dict]
        self._plain = len(self._holders)  # Most are plain dicts, which loops in C can take.
        self._holders += [*(each for each in small if type(each) is not dict), *found.classes]
        self._slots, self._caches = found.slots.copy(), found.caches.copy()
        self._places = [(each, place_of(each)) for each in found.iterators]
        self._tensors = list(filter(is_plain, found.tensors))
        self._leaves = [tensor for tensor in found.tensors if tensor.is_leaf and not is_lazy(tensor)]
        self._views = self._views_of(self._holders)
        self._values = list(self._single_values())
        self._copy_holders()
        self._aliases = list(map(Tensor.detach, self._tensors))
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._arrays = [(each, each.copy(), each.tobytes()) for each in found.arrays if each.size <= LARGEST_ARRAY]
        self._copies: dict[bool, tuple[list[Tensor], dict[Any, Any]]] = {}
        self._moved: list[tuple[Tensor, Tensor]] = []
        self.begin(None)

    @cached_property
    def is_small(self) -> bool:
        """A few small tensors are copied back after every call, which costs less than watching each operator."""
        return len(self._tensors) <= _MOST_COPIED and sum(each.nbytes for each in self._tensors) <= _MOST_COPIED_BYTES

    @cached_property
    def storages(self) -> set[int | None]:
        return set(map(_torch.storage_id, self._tensors))

    def begin(self, copy_all: bool | None) -> None:
        """Copy all tensors, or with None none, or else the small ones, to which NumPy may write unseen."""
        if copy_all is not None and copy_all not in self._copies:
            self._copies[copy_all] = _copied(self._tensors, copy_all or self.is_small)
        self._copied = ([], {}) if copy_all is None else self._copies[copy_all]
        self._versions = list(map(_torch.version_of, self._copied[0]))
        self._misses = [cached.cache_info().misses for cached in self._caches]

    def changes(self, written: Set[int | None], *, marked: bool) -> list[Change]:
        """All changes, given the storages that operators were seen to write to. Tensors and arrays stay so.

        `marked` says that the caller has found the state at its mark.
        """
        for cached, before in zip(self._caches, self._misses, strict=True):
            if cached.cache_info().misses != before:
                cached.cache_clear()
        found = [] if marked or self.is_at((self._lengths, self._items)) else self._undo_holders()
        rest: list[Change] = []
        for holder in filter(None, self._empty):
            rest += _differences(holder, {}) if isinstance(holder, dict) else [_refilled(holder, [])]
        for holder, kept in self._large:
            if not _equal(holder, kept):
                rest += _differences(holder, kept) if isinstance(holder, dict) else [_refilled(holder, list(kept))]
        arrays = [Change(a, CONTENTS, kept, a.copy()) for a, kept, data in self._arrays if a.tobytes() != data]
        return self._changes_in_tensors(written) + found + _undone(rest) + arrays

    def mark(self) -> Mark | None:
        """The containers, slots and gradients as they are now. None if some container is too large for that."""
        return None if self._large else (list(map(len, self._views)), list(self._look()))

    def is_at(self, mark: Mark) -> bool:
        """This runs after every call, so it loops in C."""
        return list(map(len, self._views)) == mark[0] and all(map(is_, self._look(), mark[1]))

    def put_back_memory(self, *, arrays: bool) -> None:
        for each, kept, data in self._arrays if arrays else ():
            if each.tobytes() != data:
                each[...] = kept
        if self._moved:
            for tensor, alias in self._moved:
                tensor.data = alias
            self._moved, self._addresses = [], list(map(Tensor.data_ptr, self._tensors))
        for targets, sources in self._copied[1].values():
            _torch.copy_each(targets, sources)

    def moved_iterators(self) -> list[Any]:
        return [iterator for iterator, place in self._places if not same_place(place, place_of(iterator))]

    def _copy_holders(self) -> None:
        """Each is copied in one piece, so that another thread's write can put nothing out of step."""
        self._kept: list[Any] = [
            *map(dict.copy, self._holders[: self._plain]),
            *map(_copy, self._holders[self._plain :]),
        ]
        views = self._views_of(self._kept)
        self._lengths, self._items = list(map(len, views)), [*chain.from_iterable(views), *self._values]

    def _views_of(self, holders: list[Any]) -> list[Any]:
        plain = holders[: self._plain]
        return [*plain, *map(dict.values, plain), *chain.from_iterable(map(_views, holders[self._plain :]))]

    def _look(self) -> Iterator[Any]:
        return chain(chain.from_iterable(self._views), self._single_values())

    def _single_values(self) -> Iterator[Any]:
        return chain(chain.from_iterable(map(_tensor_attributes, self._leaves)), starmap(read_slot, self._slots))

    def _undo_holders(self) -> list[Change]:
        found = list[Change]()
        for holder, kept in zip(self._holders, self._kept, strict=True):
            if not all(map(_same, _views(holder), _views(kept))):
                found += _undone(_differences(holder, kept) if type(kept) is dict else [_refilled(holder, kept)])
                if isinstance(holder, dict):
                    _reorder(holder, list(kept))
        places = [*product(self._leaves, _TENSOR_ATTRIBUTES), *self._slots]
        values = zip(places, self._values, self._single_values(), strict=True)
        found += _undone([Change(holder, name, old, now) for (holder, name), old, now in values if now is not old])
        self._copy_holders()
        return found

    def _changes_in_tensors(self, written: Set[int | None]) -> list[Change]:
        copied, touched = self._copied[0], set[int]()
        if (now := list(map(_torch.version_of, copied))) != self._versions:
            touched = {id(each) for each, old, new in zip(copied, self._versions, now, strict=True) if old != new}
        elif not written and list(map(Tensor.data_ptr, self._tensors)) == self._addresses:
            return []
        found = []
        for tensor, alias in zip(self._tensors, self._aliases, strict=True):
            moved = tensor.numel() and not (tensor.device == alias.device and tensor.is_set_to(alias))
            self._moved += [(tensor, alias)] if moved else []
            if moved or id(tensor) in touched or _torch.storage_id(alias) in written:
                found.append(Change(tensor, CONTENTS, alias, tensor.detach().clone()))
        return found


def _copied(tensors: list[Tensor], every: bool) -> tuple[list[Tensor], dict[Any, Any]]:
    few = tensors if every else [each for each in tensors if type(each) is Tensor and each.numel() <= _SMALL]
    few = [
        t for t in (few if every else few[:_MOST_COPIED]) if t.numel() and 0 not in t.stride() and not t.is_inference()
    ]
    alike: dict[Any, Any] = {}  # What one call of `copy_each` can take.
    for tensor in few:
        targets, sources = alike.setdefault((tensor.device, tensor.dtype), ([], []))
        targets.append(tensor.data)
        sources.append(tensor.detach().clone())
    return few, alike


def _views(holder: Any) -> tuple[Any, ...]:
    """What shows a sequence's items, or a table's keys and values, as they are at any time."""
    if isinstance(holder, type):
        return vars(holder).keys(), vars(holder).values()
    if isinstance(holder, dict):
        base: Any = OrderedDict if isinstance(holder, OrderedDict) else dict
        return base.keys(holder), base.values(holder)
    return (holder,)


def _copy(holder: Any) -> Any:
    if isinstance(holder, type):
        return vars(holder).copy()
    return dict(zip(*_views(holder), strict=True)) if isinstance(holder, dict) else list(holder)


def _undone(changes: list[Change]) -> list[Change]:
    for change in changes:
        change.undo()
    return changes


def _reorder(table: dict[Any, Any], keys: list[Any]) -> None:
    for key in keys if list(table)[: len(keys)] != keys else ():
        if isinstance(table, OrderedDict):
            table.move_to_end(key)
        else:
            dict.update(table, {key: dict.pop(table, key)})


def is_plain(tensor: Tensor) -> bool:
    """False for sparse, sharded and lazy tensors, and for all others that have no memory of their own."""
    ordinary = type(tensor) in (Tensor, nn.Parameter) or not (is_lazy(tensor) or _torch.has_own_dispatch(tensor))
    if not ordinary or tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    return tensor.untyped_storage().nbytes() > 0 or not tensor.numel()  # FSDP frees the memory of gathered weights.


def _equal(one: Any, other: Any) -> bool:
    """Items that are the same object are not compared, so this is quick unless something has changed."""
    try:
        return bool(one == other)
    except (RuntimeError, ValueError, TypeError):  # A tensor or an array has been replaced.
        return False


def _same(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))


def _refilled(holder: Any, before: list[Any]) -> Change:
    return Change(holder, CONTENTS, before, list(holder))


def _differences(holder: Any, before: dict[Any, Any]) -> list[Change]:
    now = _copy(holder)
    keys = [key for key in before | now if before.get(key, MISSING) is not now.get(key, MISSING)]
    imports = isinstance(holder, dict) and "__path__" in now  # An import binds a submodule in its package only once.
    keys = [key for key in keys if key not in _RECORDS and not (imports and type(now.get(key)) is ModuleType)]
    return [Change(holder, key, before.get(key, MISSING), now.get(key, MISSING)) for key in keys]
