"""The Python state of a dataset, apart from its data: its random generators, and what a fetch writes."""

from collections.abc import Iterator
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_persample.gradients.loop._changes import CONTENTS, Change
from lightning_persample.gradients.loop._reach import MISSING, Reach, Walk, read_slot

_MOST_ENTRIES = 1024  # A larger container or array is taken for data, or for a cache.
_MOST_WATCHED = 128  # Of each kind, the nearest to the dataset.


def state_of(dataset: Any) -> Walk:
    """What the dataset and those inside it can reach, other than by way of their data."""
    datasets = {id(dataset): dataset}
    while True:
        held = [(value, each) for each in datasets.values() for value in getattr(each, "__dict__", {}).values()]
        data = [value for value, owner in held if _is_data(value, owner)]
        # The package of a root counts as the user's own, which a library of transforms needs.
        transforms = [value for value, _ in held if callable(value)]
        walk = Walk([[*(value for value, _ in held), *datasets.values()], *transforms], data)
        inner = {id(each): each for each in walk.found.owners.values() if isinstance(each, Dataset)}
        if inner.keys() <= datasets.keys():
            return walk
        datasets |= inner


def _is_data(value: Any, owner: Any) -> bool:
    if not isinstance(value, (list, tuple, dict, np.ndarray, Tensor)) or not getattr(value, "ndim", 1):
        return False
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], Dataset):
        return False
    return len(value) > _MOST_ENTRIES or (hasattr(owner, "__len__") and len(value) == len(owner))


def iterators_in(state: Reach) -> list[Change]:
    """An iterator or an open file moves on with no write that could be seen, so each is given as a possible change."""
    tables = [table for table in state.dicts if "__builtins__" not in table]
    places = [(table, *entry) for table in tables for entry in table.items()]
    places += [(*slot, read_slot(*slot)) for slot in state.slots]
    return [Change(holder, key, value, value) for holder, key, value in places if isinstance(value, Iterator)]


class Snapshot:
    """The small parts of that state at one moment. It puts nothing back, as a dataset may keep open files."""

    def __init__(self, state: Reach) -> None:
        self._tables, self._sequences, self._slots, self._arrays = (list[Any]() for _ in range(4))
        self.add(state)

    def add(self, state: Reach) -> None:
        holders = [*state.dicts[:_MOST_WATCHED], *state.classes[:_MOST_WATCHED]]
        tables: list[Any] = [(holder, vars(holder) if isinstance(holder, type) else holder) for holder in holders]
        arrays = [*state.arrays[:_MOST_WATCHED], *map(_as_array, state.tensors[:_MOST_WATCHED])]
        self._tables += [(holder, table, dict(table)) for holder, table in tables if len(table) <= _MOST_ENTRIES]
        self._sequences += [(s, list(s)) for s in state.sequences[:_MOST_WATCHED] if len(s) <= _MOST_ENTRIES]
        self._slots += [(*slot, read_slot(*slot)) for slot in state.slots[:_MOST_WATCHED]]
        self._arrays += [(a, a.copy()) for a in arrays if type(a) is np.ndarray and a.size <= _MOST_ENTRIES]

    def changes(self) -> Iterator[Change]:
        """What has been written since."""
        for holder, table, before in self._tables:
            if len(table) != len(before) or not all(map(is_, table.values(), before.values())):
                now = dict(table)
                for key in before | now:
                    old, new = before.get(key, MISSING), now.get(key, MISSING)
                    if old is not new and not (isinstance(key, str) and key.startswith("__")):
                        yield Change(holder, key, old, new)
        for sequence, items in self._sequences:
            if len(sequence) != len(items) or not all(map(is_, sequence, items)):
                yield Change(sequence, CONTENTS, items, list(sequence))
        for holder, name, old in self._slots:
            if (new := read_slot(holder, name)) is not old:
                yield Change(holder, name, old, new)
        for array, copy in self._arrays:
            if array.tobytes() != copy.tobytes():
                yield Change(array, CONTENTS, copy, array.copy())


def _as_array(tensor: Tensor) -> np.ndarray | None:
    """The same memory, unless other processes may write to it."""
    plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
    readable = plain and tensor.dtype in (torch.float32, torch.float64, torch.int64, torch.bool)
    return tensor.detach().numpy() if readable and not tensor.is_shared() else None
