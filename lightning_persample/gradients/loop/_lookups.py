"""Learning which globals, attributes and modules a call uses, at the moment when it looks them up.

A dict compares a name with a key by the key's `__eq__`, unless they are one object. So for the length of a call, the
key of each value that has not been used yet is an equal string whose `__eq__` reports the lookup. The call then gets
the real value. Code that goes through `vars(self).values()` looks up no key, and gets stand-ins that report any use.
"""

import operator
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, compress
from operator import is_, methodcaller
from threading import RLock
from types import ModuleType
from typing import Any

import torch

_own, _call = object.__getattribute__, methodcaller("__call__")

ONE_AT_A_TIME = RLock()
"""Held while state is walked, hidden or put back. Fits in two threads share the script's globals."""
if hasattr(os, "register_at_fork"):
    _release = ONE_AT_A_TIME.release
    os.register_at_fork(before=ONE_AT_A_TIME.acquire, after_in_parent=_release, after_in_child=_release)


class _Key(str):
    __hash__ = str.__hash__
    report: Callable[[str], Any]
    name: str

    def __eq__(self, other: object) -> bool:
        if equal := self.name == other:
            self.report(self.name)
        return equal

    def __reduce_ex__(self, protocol: Any) -> Any:
        return str, (self.name,)


def _key(name: str, report: Callable[[str], Any]) -> _Key:
    key = _Key(name)
    key.name, key.report = name, report
    return key


class StandIn:
    """Takes the place of an unused value, and passes on each use to it."""

    def __init__(self, get: Callable[[], Any], length: Callable[[], int] | None = None) -> None:
        _own(self, "__dict__").update(get=get, length=length or (lambda: len(get())))

    def __getattribute__(self, name: str) -> Any:
        value = behind(self)
        if name == "__class__" and isinstance(value, (torch.Tensor, torch.Generator)):  # torch's C++ would believe it.
            raise TypeError("Get a large tensor or a generator by its name, and not from vars() or globals().")
        return getattr(value, name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        value = behind(self)
        return value.__get__(instance, owner) if hasattr(type(value), "__get__") else value

    def __len__(self) -> int:
        return _own(self, "length")()

    def __bool__(self) -> bool:
        return bool(behind(self))


def behind(stand_in: StandIn) -> Any:
    return _own(stand_in, "get")()


def _forwarded(name: str) -> Callable[..., Any]:
    if (binary := getattr(operator, f"__{name[1:]}__", None)) and name[0] == "r":
        return lambda self, other: binary(other, behind(self))
    if function := getattr(operator, f"__{name}__", None):
        return lambda self, *args, **kwargs: function(behind(self), *args, **kwargs)
    return lambda self, *args, **kwargs: getattr(behind(self), f"__{name}__")(*args, **kwargs)


for _name in (
    *"call iter next reversed contains getitem setitem delitem setattr delattr enter exit hash repr str format".split(),
    *"eq ne lt le gt ge neg abs invert float".split(),
    *(side + each for each in "add sub mul truediv floordiv mod pow matmul and or".split() for side in ("", "r", "i")),
):
    setattr(StandIn, f"__{_name}__", _forwarded(_name))


class Lookups:
    """The tables in which some values wait."""

    def __init__(self) -> None:
        self._tables: list[_Table] = []
        self._modules: dict[str, _Key] = {}
        self._on_use: Callable[[Any], None] | None = None
        self._lock = RLock()  # Autograd has threads of its own.

    def add(self, table: dict[str, Any] | type, names: list[str], measured: list[str]) -> None:
        """Let the values of these names wait. Of those that are only `measured`, `len` counts as no use."""
        self._tables.append((_Class if isinstance(table, type) else _Table)(table, names, measured, self._use))
        if self._on_use is not None:
            self._tables[-1].hide()

    @contextmanager
    def reported(self, on_use: Callable[[Any], None], modules: list[str]) -> Iterator[None]:
        """`on_use(value)` runs before this block first gets hold of a waiting value, or imports one of `modules`."""
        if self._on_use is not None:
            yield
            return
        if len(modules) != len(self._modules):
            self._modules = {name: _key(name, self._use_module) for name in modules}
        with ONE_AT_A_TIME:
            self._imported = len(sys.modules)
            try:
                with self._lock:  # Another thread's lookup waits until it can be answered.
                    _swap_modules(self._modules, self._modules.values())
                    for table in self._tables:
                        table.hide()
                    self._on_use = on_use
                yield
            finally:
                try:
                    self._show()
                except BaseException:  # Ctrl-C must not leave stand-ins in a notebook's globals.
                    self._show()
                    raise

    def _show(self) -> None:
        with self._lock:
            self._on_use = None
            for table in self._tables:
                table.show()
            for module in list(sys.modules.values())[self._imported :] if len(sys.modules) > self._imported else ():
                _without_stand_ins(vars(module) if type(module) is ModuleType else {})
            _swap_modules(self._modules.values(), self._modules)

    def _use(self, table: "_Table", name: str) -> Any:
        with self._lock:
            if self._on_use is not None and name in table.stand_ins:
                table.give(name)
                self._on_use(table.plain[name])
            return table.plain[name]

    def _use_module(self, name: str) -> None:
        with self._lock:
            if self._on_use is not None:
                self._on_use(sys.modules.get(self._modules[name]))


class _Table:
    def __init__(self, table: Any, names: list[str], measured: list[str], use: Any) -> None:
        report = partial(use, self)
        self._table, self._keys = table, {name: _key(name, report) for name in names if name not in measured}
        self.stand_ins = {name: StandIn(partial(report, name)) for name in self._keys}
        self.stand_ins |= {name: StandIn(partial(report, name), partial(self._length, name)) for name in measured}
        self._hidden: dict[str, Any] | None = None

    def _length(self, name: str) -> int:
        return len(self.plain[name])

    def hide(self) -> None:
        if self.stand_ins:
            self.plain = plain = self._table.copy()
            keys: Any = map(self._keys.get, plain, plain)
            values = map(self.stand_ins.get, plain, plain.values())
            self._hidden = dict(zip(keys, values, strict=True))
            refill(self._table, self._hidden)

    def give(self, name: str) -> None:
        key, stand_in = self._keys.pop(name, name), self.stand_ins.pop(name)
        if self._hidden is not None and self._table.get(key) is stand_in:
            self._table[key] = self._hidden[key] = self.plain[name]

    def show(self) -> None:
        table, hidden = self._table, self._hidden
        if hidden is None:
            return
        if len(table) == len(hidden) and all(map(is_, chain(table, table.values()), chain(hidden, hidden.values()))):
            refill(table, self.plain)
        else:
            entries = {key.name if type(key) is _Key else key: value for key, value in table.copy().items()}
            unused = {name: self.plain[name] for name, each in self.stand_ins.items() if entries.get(name) is each}
            refill(table, entries | unused)
        self._hidden = None


class _Class(_Table):
    """A class takes no other keys, but it asks a stand-in for its value through `__get__`."""

    _shown: dict[str, StandIn] = {}  # noqa: RUF012

    def hide(self) -> None:
        self.plain, self._shown = dict(vars(self._table)), self.stand_ins.copy()
        for name in self._shown.keys() & self.plain.keys():
            setattr(self._table, name, self._shown[name])

    def give(self, name: str) -> None:
        del self.stand_ins[name]

    def show(self) -> None:
        for name, stand_in in self._shown.items():
            if vars(self._table).get(name) is stand_in:
                setattr(self._table, name, self.plain[name])


def _without_stand_ins(table: dict[str, Any]) -> None:
    """`from module import *` copies them."""
    if StandIn in map(type, table.values()):
        entries = ((str.__str__(key), each) for key, each in table.copy().items())
        refill(table, {key: behind(each) if type(each) is StandIn else each for key, each in entries})


def _swap_modules(old: Collection[str], new: Collection[str]) -> None:
    there = list(map(sys.modules.__contains__, old))
    sys.modules.update(zip(compress(new, there), map(sys.modules.pop, compress(old, there)), strict=True))


def refill(container: Any, contents: Any) -> None:
    """No Python runs in between, so no other thread or signal handler finds the container empty."""
    fill = container.update if isinstance(container, (dict, set)) else container.extend
    any(map(_call, (container.clear, partial(fill, contents))))
