"""Fetching items that depend on nothing but their index and secret randomness.

An item that depends on what was fetched before it, as under a running maximum, lets one record move the gradients of
many. A dataset may keep a cache, so its writes are not put back. Instead a fixed item is fetched before and after each
draw, under one seed, and must come out the same. Where the dataset has stored a number, the draw's own items are also
compared under the old number and the new one.
"""

import random
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from numbers import Number
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lightning_persample.data._digest import digest
from lightning_persample.gradients.loop._changes import CONTENTS, Change
from lightning_persample.gradients.loop._reach import MISSING, Reach, Walk
from lightning_persample.model._generators import reseed_generator, secret_source
from lightning_persample.privacy._dataset_state import Snapshot, iterators_in, state_of
from lightning_persample.privacy._errors import refuse, some

T = TypeVar("T")

_TRIES = 256  # An item that comes out alike so often has no random part.
_HISTORY = (
    "The items of {} depend on what was fetched before them{}, so one item could move the gradients of many. Keep no "
    "running statistic, counter or queue in the dataset: take such values from public data. A cache is fine, and so "
    "is a random generator that is made once and kept."
)


class Fetcher:
    """Watches a dataset in the process that fetches from it. `fixed` holds the indices of a few training items.

    With `collates`, a function of the user's gets the items next, and needs secret generators too.
    """

    def __init__(self, dataset: Any, fixed: list[int], *, collates: bool) -> None:
        self._collates = collates
        self.dataset, self.plain, self._fixed = dataset, _is_plain(dataset), fixed
        self._walk: Walk | None = None
        self._state, self._snapshot = Reach(), Snapshot(Reach())
        self._fetches, self._random = 0, False
        self._warm: set[int] = set()
        self._writes: Counter[Hashable] = Counter()
        self._problems: list[str] = []

    def __call__(self, read: Callable[[], T], indices: Sequence[int] | None, prepare: Callable[[str], None]) -> T:
        """`read()`, which fetches the items at `indices`. With None it may fetch any, and more items are compared.

        `prepare` seeds the global generators secretly, and the dataset's own are seeded from those.
        """
        if self.plain or (indices is not None and not indices):
            if self._collates or indices is None:  # With None, `read` may call the function in `group_by`.
                prepare("collate")
            return read()
        refuse(self._problems)
        self._fetches += 1
        chosen = self._fixed if indices is None else [self._fixed[self._fetches % len(self._fixed)]]
        seeds = {index: self._fetches * len(self._fixed) + place for place, index in enumerate(chosen)}
        try:
            changes = self._begin(chosen)
            before = {index: self.view(index, seed) for index, seed in seeds.items()}
            prepare("fetch")
            self._reseed()
            with self._following():
                result = read()
            changes += self._snapshot.changes()
            for index in reversed(chosen):
                if (after := self.view(index, seeds[index])) != before[index]:
                    self._explain(index, seeds[index], after, changes)
            self._try_numbers(changes, [*(indices or ()), *self._fixed])
            if changes:
                self._snapshot = Snapshot(self._state)
        finally:
            prepare("collate")
            self._reseed()
        return result

    def view(self, index: int, seed: int = 0, dataset: Any = None) -> Hashable:
        """The digest of an item, of this dataset or of one inside it, under a public seed."""
        dataset = self.dataset if dataset is None else dataset
        if not self.plain:
            torch.default_generator.manual_seed(seed)
            self._reseed()
            np.random.seed(seed % 2**32)
            random.seed(seed)
        known = len(self._state.generators)
        with self._following():
            item = dataset.__getitems__([index]) if getattr(dataset, "__getitems__", None) else dataset[index]
        return digest(item) if len(self._state.generators) == known else self.view(index, seed, dataset)

    def _reseed(self) -> None:
        self._source = secret_source()
        for generator in self._state.generators:
            reseed_generator(generator, self._source)

    def _following(self) -> AbstractContextManager[None]:
        """A global joins the dataset's state when a fetch first uses it."""

        def on_found(found: Reach) -> None:
            self._snapshot.add(found)
            for generator in found.generators:
                reseed_generator(generator, self._source)

        return nullcontext() if self._walk is None else self._walk.following(on_found)

    def _walk_anew(self) -> None:
        self._walk = state_of(self.dataset)
        self._state, self._snapshot = self._walk.found, Snapshot(self._walk.found)

    def _begin(self, chosen: list[int]) -> list[Change]:
        """An item's first fetch may open a file, fill a cache or make a generator, so it is not the one compared."""
        outside = list(self._snapshot.changes())
        if self._walk is None or any(map(self._may_bring_a_generator, outside)):
            self._walk_anew()
        elif outside:
            self._snapshot = Snapshot(self._state)
        cold = [index for index in chosen if index not in self._warm]
        for index in cold:
            self.view(index)
        self._warm.update(cold)
        if changes := list(self._snapshot.changes()) if cold else []:
            self._walk_anew()
        return changes

    def _may_bring_a_generator(self, change: Change) -> bool:
        """A script's globals change in every step, so there only a generator's own replacement counts."""
        if isinstance(change.holder, dict) and "__builtins__" in change.holder:
            return any(change.before is each for each in self._state.generators)
        return not isinstance(change.after, (Number, str, np.ndarray, Tensor))

    def _explain(self, index: int, seed: int, after: Hashable, changes: list[Change]) -> None:
        """A fixed item has changed. That is harmless only if nothing was written, and the item is random anyway."""
        writes = [change for change in changes if not _fills_a_cache(change)]
        if not (writes or self._random):
            writes = iterators_in(self._state)
            self._random = not writes and any(self.view(index, seed) != after for _ in range(_TRIES))
        if writes or not self._random:
            self._refuse(writes)

    def _try_numbers(self, changes: list[Change], indices: list[int]) -> None:
        """A maximum for each class may leave the fixed item alone. A timer changes always, so tries grow rarer."""
        numbers = [change for change in changes if _holds_a_float(change)]
        places = {(id(change.holder), None if change.before is MISSING else change.key) for change in numbers}
        self._writes.update(places)
        if not any(self._writes[place].bit_count() == 1 for place in places):
            return
        undone = [each for each in changes if each in numbers or each.key is CONTENTS or each.before is MISSING]

        def views(index: int) -> tuple[Hashable, Hashable] | None:
            old = None
            for change in reversed(undone):
                change.undo()
            try:
                with suppress(Exception):  # The dataset may not run on a part of its old state.
                    old = self.view(index, index)
            finally:
                for change in undone:
                    change.redo()
            return None if old is None or old == (new := self.view(index, index)) else (old, new)

        for index in dict.fromkeys(indices):
            if (pair := views(index)) is not None and all(views(index) == pair for _ in range(8)):
                self._refuse(numbers)

    def _refuse(self, changes: list[Change]) -> None:
        owners = self._state.owners
        named = [(owners.get(id(each.holder)), each.key) for each in changes if isinstance(each.key, str)]
        names = sorted({owner if isinstance(owner, str) else key for owner, key in named})
        self._problems = [_HISTORY.format(type(self.dataset).__name__, f", through {some(names)}" if names else "")]
        refuse(self._problems)


def _is_plain(dataset: Any) -> bool:
    """Whether a fetch runs none of the user's code."""
    if type(dataset) is Subset:
        return _is_plain(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return all(map(_is_plain, dataset.datasets))
    return type(dataset) in (list, tuple, range, Tensor, np.ndarray, np.memmap, TensorDataset)


def _fills_a_cache(change: Change) -> bool:
    return change.before is MISSING or change.before is None or change.after is MISSING


def _holds_a_float(change: Change) -> bool:
    value = change.after
    if change.key is CONTENTS and isinstance(value, list):
        return any(isinstance(each, (float, np.floating)) for each in value)
    if isinstance(value, (Tensor, np.ndarray)):
        real = value.is_floating_point() if isinstance(value, Tensor) else value.dtype.kind == "f"
        return real and not (value.ndim and _fills_a_cache(change))
    return isinstance(value, (float, np.floating))
