"""Making every call of the user's code start from the same state, by putting back what the last one changed.

It looks at the write and not at its effect, so no rare value gets past it.
"""

import importlib
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lightning_persample import _torch
from lightning_persample._errors import PrivacyError
from lightning_persample.gradients.loop._changes import CONTENTS, Change
from lightning_persample.gradients.loop._lookups import ONE_AT_A_TIME
from lightning_persample.gradients.loop._reach import Reach, Walk, read_slot
from lightning_persample.gradients.loop._snapshot import LARGEST_ARRAY, Mark, Snapshot, is_plain
from lightning_persample.model._generators import SeedWatch, read_generator, reseed_generator, write_generator

AroundMetrics = Callable[[list[Any], int], AbstractContextManager[Any]]
"""Takes some of `reach.metrics`, and the place of the first."""


class State:
    """What some code can reach, as it is now. It is valid until anything but a `call` changes it.

    With `secret`, each call finds the code's own random generators seeded anew in secret, and no
    seed that an earlier call has set. A call that moves an iterator on is then refused.
    """

    def __init__(self, roots: Iterable[Any], without: Iterable[Any] = (), *, secret: bool = False) -> None:
        self._secret, self._walk = secret, Walk(roots, without)
        self.reach = self._walk.found
        self._snapshots: list[Snapshot] = []
        self._seeds: SeedWatch | None = None
        self._generators = list(map(read_generator, self.reach.generators))
        self._first_generators = self._generators.copy()
        self._written: list[tuple[int, Tensor, Tensor]] = []  # each with the number of snapshots so far
        self._names: dict[Any, str] = {}
        self._following, self._in_a_row = ExitStack(), False
        self._mark: Mark | None = None  # How the state looks while lookups are followed, if they still are.
        self._begin: Callable[[Reach, Snapshot], None] | None = None
        self.drew = False
        """Whether the latest call drew from a generator of its own."""

    @contextmanager
    def call(
        self, *, watched: bool = False, real: bool = False, metrics: AroundMetrics | None = None
    ) -> Iterator[list[Change]]:
        """Put back all that the block changes, and then list it in the result.

        `watched` says that the caller's own dispatch mode calls `before_write`. After a `real` call without privacy,
        the code's generators go on from where they are.
        """
        with ONE_AT_A_TIME:
            yield from self._call(watched, real, metrics)

    def _call(self, watched: bool, real: bool, metrics: AroundMetrics | None) -> Iterator[list[Change]]:
        changes, secret, first = list[Change](), self._secret and real, not self._snapshots
        locked, imported, modules = list[Any](), len(sys.modules), self._walk.modules()
        if len(self._snapshots) != 1:
            self._stop_following()
            self._snapshots = [Snapshot(self.reach)]
        if secret and self._seeds is None:
            self._seeds = SeedWatch()
        # The first call comes upon the most, and under a watch no large tensor has to be copied then.
        watch = not watched and (first or not self._snapshots[0].is_small)

        def begin(found: Reach, snapshot: Snapshot) -> None:
            snapshot.begin(None if watched else not watch)
            if large := [each for each in found.arrays if each.size > LARGEST_ARRAY and each.flags.writeable]:
                warnings.filterwarnings("ignore", "The given NumPy array is not writable")
                for array in large:
                    array.flags.writeable = False
                locked.extend(large)
            for generator in found.generators if secret else ():
                reseed_generator(generator, self._seeds.source)  # type: ignore[union-attr]
            if found.metrics and metrics is not None:
                stack.enter_context(metrics(found.metrics, len(self.reach.metrics) - len(found.metrics)))

        try:
            with ExitStack() as stack:
                self._begin = begin
                if self._mark is None:
                    self._following.enter_context(self._walk.following(self._on_found))
                    self._mark = self._snapshots[0].mark() if self._in_a_row and real else None
                begin(self.reach, self._snapshots[0])
                if watch:
                    stack.enter_context(_WriteWatch(self))
                yield changes
        finally:
            self._begin = None
            nothing_new = len(self._snapshots) == 1 and len(sys.modules) == imported
            if not (real and nothing_new and self._mark and self._snapshots[0].is_at(self._mark)):
                self._stop_following()
            for array in sorted(locked, key=lambda array: array.base is not None):
                array.flags.writeable = True
            self._undo(changes, keep_draws=real and not self._secret)
        for snapshot in self._snapshots if self._secret and self.reach.iterators else ():
            if moved := snapshot.moved_iterators():
                raise PrivacyError(
                    f"The loss or the collate function takes the next item of an iterator ({type(moved[0]).__name__}), "
                    "which cannot be put back, so what a sample gets depends on the samples before it. Take the item "
                    "between steps, as in on_train_batch_start, or choose it with torch.randint."
                )
        if secret and len(sys.modules) != imported:
            self._import_again([name for name in self._walk.modules() if name not in modules])
        if real and self._seeds is not None:
            self._seeds.undo_any_seed()

    def _import_again(self, names: list[str]) -> None:
        """What a call has written to a module that it was the first to import cannot be told from the import's own."""
        sources = [name for name in names if str(vars(sys.modules[name]).get("__file__")).endswith(".py")]
        for name in sources:
            del sys.modules[name]
        for name in sources:
            importlib.import_module(name)
            self._snapshots = []

    @contextmanager
    def in_a_row(self) -> Iterator[None]:
        """Real calls in this block follow lookups without a break, for as long as they change no container."""
        self._in_a_row = True
        try:
            yield
        finally:
            self._in_a_row = False
            self._stop_following()

    @contextmanager
    def generators_put_back(self) -> Iterator[None]:
        """For the real calls in this block, which go on from each other's draws."""
        try:
            yield
        finally:
            for generator, state in zip(self.reach.generators, self._first_generators, strict=True):
                write_generator(generator, state)

    def before_write(self, tensor: Tensor) -> None:
        """An operator is about to write to this tensor, which the call did not make."""
        if is_plain(tensor):
            alias = tensor.detach()
            self._written.append((len(self._snapshots), alias, alias.clone()))

    def holds(self, tensor: Tensor) -> bool:
        return any(_torch.storage_id(tensor) in snapshot.storages for snapshot in self._snapshots)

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

    def _on_found(self, found: Reach) -> None:
        states, snapshot = list(map(read_generator, found.generators)), Snapshot(found)
        self._generators += states
        self._first_generators += states
        self._snapshots.append(snapshot)
        if self._begin is not None:
            self._begin(found, snapshot)

    def _stop_following(self) -> None:
        self._mark = None
        self._following.close()

    def _undo(self, changes: list[Change], *, keep_draws: bool) -> None:
        written, self._written = self._written, []
        storages = {_torch.storage_id(alias) for _, alias, _ in written}
        snapshots = list(enumerate(self._snapshots, 1))[::-1]
        for _, snapshot in snapshots:
            changes[:0] = snapshot.changes(storages, marked=self._mark is not None)
        # A later copy may show memory that the call had changed by then, so all go back from the last to the first.
        for count, snapshot in snapshots:
            while written and written[-1][0] >= count:
                _, alias, kept = written.pop()
                with torch.inference_mode(alias.is_inference()):
                    alias.data.copy_(kept)
            snapshot.put_back_memory(arrays=bool(changes) or len(snapshots) > 1)
        if changes:
            self._stop_following()
        now = list(map(read_generator, self.reach.generators))
        self.drew = now != self._generators
        if keep_draws:
            self._generators = now
        elif self.drew:
            for generator, state in zip(self.reach.generators, self._generators, strict=True):
                write_generator(generator, state)


class _WriteWatch(_torch.DispatchMode):
    def __init__(self, state: State) -> None:
        super().__init__()
        self._state = state

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in _torch.written_tensors(func, args, kwargs or {}):
            if self._state.holds(tensor):
                self._state.before_write(tensor)
        return func(*args, **kwargs or {})
