"""Making every call of the user's code start from the same state, by putting back what the last one changed.

It looks at the write and not at its effect, so no rare value gets past it.
"""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import chain
from operator import attrgetter, is_
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_persample import _torch
from lightning_persample._errors import PrivacyError
from lightning_persample.gradients.loop._changes import CONTENTS, Change
from lightning_persample.gradients.loop._iterators import place_of, same_place
from lightning_persample.gradients.loop._reach import LARGE, MISSING, reach, read_slot
from lightning_persample.model._generators import SeedWatch, read_generator, reseed_generator, write_generator

LARGEST_ARRAY = 2**18
"""The most elements of a NumPy array that is copied. A larger one is made read-only."""
_MOST_COPIED, _MOST_COPIED_BYTES = 512, 2**23
_SMALL = 2**16
_TENSOR_ATTRIBUTES = ("grad", "requires_grad")
_tensor_attributes = attrgetter(*_TENSOR_ATTRIBUTES)


class State:
    """What some code can reach, as it is now. It is valid until anything but a `call` changes it.

    With `secret`, each call finds the code's own random generators seeded anew from torch's global one, and no
    seed that an earlier call has set. A call that moves an iterator on is then refused.
    """

    def __init__(self, roots: Iterable[Any], without: Iterable[Any] = (), *, secret: bool = False) -> None:
        self._secret = secret
        self._seeds: SeedWatch | None = None
        self.reach = found = reach(roots, without)
        self._empty = [holder for holder in chain(found.dicts, found.sequences) if not holder]
        self._dicts, self._sequences = (
            [h for h in each if 0 < len(h) <= LARGE] for each in (found.dicts, found.sequences)
        )
        self._large_ones = [
            (each, copy.copy(each)) for each in chain(found.dicts, found.sequences) if len(each) > LARGE
        ]
        self._places = list(map(place_of, found.iterators))
        self._tables: list[Any] = [*self._dicts, *map(vars, found.classes)]
        self._tensors = [tensor for tensor in found.tensors if _is_plain(tensor)]
        self._leaves = [tensor for tensor in found.tensors if tensor.is_leaf and not is_lazy(tensor)]
        self._lengths, self._items = self._look()
        self._aliases = list(map(Tensor.detach, self._tensors))
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._arrays = [(array, array.copy(), array.tobytes()) for array in found.arrays if array.size <= LARGEST_ARRAY]
        self._large = sorted((a for a in found.arrays if a.size > LARGEST_ARRAY), key=lambda a: a.base is not None)
        self._generators = list(map(read_generator, found.generators))
        self._written: list[tuple[Tensor, Tensor]] = []
        self._alike: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}  # What one call of `copy_each` can take.
        self._names: dict[Any, str] = {}
        self.drew = False
        """Whether the latest call drew from a generator of its own."""

    @contextmanager
    def call(self, *, watched: bool = False, real: bool = False) -> Iterator[list[Change]]:
        """Put back all that the block changes, and then list it in the result.

        `watched` says that the caller's own dispatch mode calls `before_write`. After a `real` call without privacy,
        the code's generators go on from where they are.
        """
        changes: list[Change] = []
        caches, locked = self.reach.caches, [array for array in self._large if array.flags.writeable]
        misses = [cached.cache_info().misses for cached in caches]
        copied, _, complete = ([], [], True) if watched else self._copies
        versions = list(map(_torch.version_of, copied))
        for generator in self.reach.generators if self._secret and real else ():
            reseed_generator(generator)
        if self._secret and real and self._seeds is None:
            self._seeds = SeedWatch()
        try:
            for array in reversed(locked):
                array.flags.writeable = False
            with nullcontext() if complete else _WriteWatch(self), _quietly() if locked else nullcontext():
                yield changes
        finally:
            for array in locked:
                array.flags.writeable = True
            for cached, before in zip(caches, misses, strict=True):
                if cached.cache_info().misses != before:
                    cached.cache_clear()
            if copied:
                self._copy_back(versions, changes)
            self._undo(changes, keep_draws=real and not self._secret)
        if self._secret:
            self._refuse_iterators()
        if real and self._seeds is not None:
            self._seeds.undo_any_seed()

    @contextmanager
    def generators_put_back(self) -> Iterator[None]:
        """For the real calls in this block, which go on from each other's draws."""
        states = self._generators
        try:
            yield
        finally:
            for generator, state in zip(self.reach.generators, states, strict=True):
                write_generator(generator, state)

    def before_write(self, tensor: Tensor) -> None:
        """An operator is about to write to this tensor, which the call did not make."""
        if _is_plain(tensor):
            alias = tensor.detach()
            self._written.append((alias, alias.clone()))

    def name(self, change: Change) -> str:
        """What the user calls the thing that has changed, such as `Meter.total`."""
        place = id(change.holder), change.key
        return self._names.get(place) or self._names.setdefault(place, self._name(change))

    def _name(self, change: Change) -> str:
        key = "" if change.key is CONTENTS else change.key
        if (owner := self.reach.owners.get(id(change.holder))) is not None:
            return owner if isinstance(owner, str) else f"{type(owner).__name__}.{key}"
        if isinstance(change.holder, type):
            return f"{change.holder.__name__}.{key}"
        if isinstance(change.holder, dict) and "__builtins__" in change.holder:
            return str(key)
        places = chain(
            ((table, name, value) for table in self.reach.dicts for name, value in dict.items(table)),
            ((kind, name, value) for kind in self.reach.classes for name, value in vars(kind).items()),
            ((holder, name, read_slot(holder, name)) for holder, name in self.reach.slots),
        )
        for holder, name, value in places:
            if value is change.holder:
                named = id(holder) in self.reach.owners or isinstance(holder, type)
                return self._name(Change(holder, name, None, None)) if named else str(name)
        return f"a {type(change.holder).__name__}"

    def _refuse_iterators(self) -> None:
        for iterator, place in zip(self.reach.iterators, self._places, strict=True):
            if not same_place(place, place_of(iterator)):
                raise PrivacyError(
                    f"The loss or the collate function takes the next item of an iterator ({type(iterator).__name__}), "
                    "which cannot be put back, so what a sample gets depends on the samples before it. Take the item "
                    "between steps, as in on_train_batch_start, or choose it with torch.randint."
                )

    def _look(self) -> tuple[list[int], list[Any]]:
        """All lengths, and all keys, values and items in one list. This runs after every call, so it loops in C."""
        holders = [*self._tables, *self._sequences]
        values = chain(map(dict.values, self._dicts), (vars(kind).values() for kind in self.reach.classes))
        items = list(chain.from_iterable(chain(holders, values, map(_tensor_attributes, self._leaves))))
        return list(map(len, holders)), items + [read_slot(*slot) for slot in self.reach.slots]

    def _undo(self, changes: list[Change], *, keep_draws: bool) -> None:
        lengths, items = self._look()
        if lengths != self._lengths or not all(map(is_, items, self._items)):
            self._undo_containers(changes)
        if any(self._empty):
            for holder in filter(None, self._empty):
                changes += _differences(holder, {}) if isinstance(holder, dict) else [_refilled(holder, [])]
                holder.clear()
        for holder, kept in self._large_ones:
            if not _equal(holder, kept):
                found = _differences(holder, kept) if isinstance(holder, dict) else [_refilled(holder, list(kept))]
                for change in found:
                    change.undo()
                changes += found
        if self._written or list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            self._undo_tensors(changes)
        for array, kept, contents in self._arrays:
            if array.tobytes() != contents:
                changes.append(Change(array, CONTENTS, kept, array.copy()))
                changes[-1].undo()
        now = list(map(read_generator, self.reach.generators))
        self.drew = now != self._generators
        if keep_draws:
            self._generators = now
        elif self.drew:
            for generator, state in zip(self.reach.generators, self._generators, strict=True):
                write_generator(generator, state)

    def _undo_containers(self, changes: list[Change]) -> None:
        items, found = iter(self._items), list[Change]()
        before = [[next(items) for _ in range(length)] for length in self._lengths]
        for holder, keys in zip([*self._dicts, *self.reach.classes], before, strict=False):
            table: Any = vars(holder) if isinstance(holder, type) else holder
            values = [next(items) for _ in keys]
            if not (_same(table, keys) and _same(table.values(), values)):
                for change in _differences(holder, dict(zip(keys, values, strict=True))):
                    change.undo()
                    found.append(change)
                if table is holder and not _same(table, keys):
                    _reorder(cast(dict, table), keys)
        for holder, kept in zip(self._sequences, before[len(self._tables) :], strict=True):
            if not _same(holder, kept):
                found.append(_refilled(holder, kept))
                found[-1].undo()
        attributes = ((tensor, name, getattr(tensor, name)) for tensor in self._leaves for name in _TENSOR_ATTRIBUTES)
        for holder, name, now in chain(attributes, ((*slot, read_slot(*slot)) for slot in self.reach.slots)):
            if now is not (kept := next(items)):
                found.append(Change(holder, name, kept, now))
                found[-1].undo()
        changes += found
        self._lengths, self._items = self._look()

    def _undo_tensors(self, changes: list[Change]) -> None:
        written, self._written = self._written, []
        storages = {_torch.storage_id(alias) for alias, _ in written}
        affected = [
            (tensor, alias, tensor.detach().clone() if _torch.storage_id(tensor) in storages else tensor.detach())
            for tensor, alias in zip(self._tensors, self._aliases, strict=True)
            if _torch.storage_id(alias) in storages or (tensor.numel() and not tensor.is_set_to(alias))
        ]
        for alias, kept in reversed(written):
            with torch.inference_mode(alias.is_inference()):
                alias.data.copy_(kept)
        for tensor, alias, after in affected:
            if not tensor.is_set_to(alias):
                tensor.data = alias
            changes.append(Change(tensor, CONTENTS, alias, after))
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    @cached_property
    def _copies(self) -> tuple[list[Tensor], list[Tensor], bool]:
        """A few small tensors are copied back after every call, which costs less than watching each operator."""
        complete = (
            len(self._tensors) <= _MOST_COPIED and sum(each.nbytes for each in self._tensors) <= _MOST_COPIED_BYTES
        )
        # Where the rest is watched, small tensors are copied even so, as NumPy may write to them unseen.
        few = self._tensors if complete else [t for t in self._tensors if type(t) is Tensor and t.numel() <= _SMALL]
        tensors = [t for t in few[:_MOST_COPIED] if t.numel() and 0 not in t.stride() and not t.is_inference()]
        copies = [tensor.detach().clone() for tensor in tensors]
        for tensor, kept in zip(tensors, copies, strict=True):
            targets, sources = self._alike.setdefault((tensor.device, tensor.dtype), ([], []))
            targets.append(tensor.data)
            sources.append(kept)
        return tensors, copies, complete

    def _copy_back(self, versions: list[int], changes: list[Change]) -> None:
        tensors, copies, _ = self._copies
        if (now := list(map(_torch.version_of, tensors))) != versions:
            for tensor, kept, before, after in zip(tensors, copies, versions, now, strict=True):
                if before != after:
                    changes.append(Change(tensor, CONTENTS, kept, tensor.detach().clone()))
        for targets, sources in self._alike.values():
            _torch.copy_each(targets, sources)

    @cached_property
    def storages(self) -> set[int | None]:
        return set(map(_torch.storage_id, self._tensors))


class _WriteWatch(_torch.DispatchMode):
    def __init__(self, state: State) -> None:
        super().__init__()
        self._state = state

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in _torch.written_tensors(func, args, kwargs or {}):
            if _torch.storage_id(tensor) in self._state.storages:
                self._state.before_write(tensor)
        return func(*args, **kwargs or {})


def _is_plain(tensor: Tensor) -> bool:
    """False for sparse, sharded and lazy tensors, and for all others that have no memory of their own."""
    ordinary = type(tensor) in (Tensor, nn.Parameter) or not (is_lazy(tensor) or _torch.has_own_dispatch(tensor))
    if not ordinary or tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    return tensor.untyped_storage().nbytes() > 0 or not tensor.numel()  # FSDP frees the memory of gathered weights.


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        yield


def _equal(one: Any, other: Any) -> bool:
    """Items that are the same object are not compared, so this is quick unless something has changed."""
    try:
        return bool(one == other)
    except (RuntimeError, ValueError, TypeError):  # A tensor or an array has been replaced.
        return False


def _same(now: Any, before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))


def _refilled(holder: Any, before: list[Any]) -> Change:
    return Change(holder, CONTENTS, before, list(holder))


def _differences(holder: Any, before: dict[Any, Any]) -> list[Change]:
    now = dict(vars(holder) if isinstance(holder, type) else dict.items(holder))
    keys = [key for key in before | now if before.get(key, MISSING) is not now.get(key, MISSING)]
    # Python keeps its own records under such names, as of the warnings that it has shown.
    keys = [key for key in keys if not (isinstance(key, str) and key.startswith("__") and key.endswith("__"))]
    return [Change(holder, key, before.get(key, MISSING), now.get(key, MISSING)) for key in keys]


def _reorder(table: dict[Any, Any], keys: list[Any]) -> None:
    if list(table)[: len(keys)] != keys:
        for key in keys:
            table.move_to_end(key) if isinstance(table, OrderedDict) else dict.update(
                table, {key: dict.pop(table, key)}
            )
