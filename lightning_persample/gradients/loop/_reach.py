"""Finding the Python state that some code can reach: attributes, containers, closures, classes and globals."""

import random
import sys
import sysconfig
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import chain
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric

MOST_ITEMS = 10_000
"""A container with more is put back itself, but its items are taken for data and are not entered."""

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
_GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)
_CACHED_FUNCTION = type(lru_cache(int))
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_OURS = __name__.partition(".")[0]
_LIGHTNING = frozenset({"lightning", "pytorch_lightning", "lightning_fabric"})
_NEVER_USERS = _LIGHTNING | {_OURS, "torch", "torchmetrics", "transformers", "peft", "trl", "builtins", "functools"}
# Other threads write to the objects of these packages.
_SERVICES = frozenset(
    "_pytest asyncio concurrent importlib IPython ipykernel logging mlflow multiprocessing queue rich tensorboard "
    "threading tqdm wandb zmq".split()
)
_LIBRARY_DEPTH = 3  # How many objects of libraries are entered one after the other.
_PLAIN_DICTS = (dict, OrderedDict)

_Visitor = Callable[["_Walk", Any], Iterable[Any] | None]


@dataclass
class Reach:
    """Everything that can be changed, by how it is read and written."""

    dicts: list[dict[Any, Any]] = field(default_factory=list)
    sequences: list[Any] = field(default_factory=list)
    classes: list[type] = field(default_factory=list)
    slots: list[tuple[Any, str]] = field(default_factory=list)
    """Cells of closures, and attributes in `__slots__`."""
    tensors: list[Tensor] = field(default_factory=list)
    arrays: list[np.ndarray] = field(default_factory=list)
    generators: list[Any] = field(default_factory=list)
    caches: list[Any] = field(default_factory=list)
    metrics: list[Metric] = field(default_factory=list)
    ours: list[Any] = field(default_factory=list)
    """Objects of this package, which are not entered."""
    owners: dict[int, Any] = field(default_factory=dict)
    """By the id of a table of attributes or of a cell, the object or the variable that it belongs to."""


def reach(roots: Iterable[Any], without: Iterable[Any] = ()) -> Reach:
    """All that `roots` lead to, other than by way of an object in `without`."""
    roots = list(roots)
    walk = _Walk(frozenset(filter(None, map(_package_of_root, roots))) - _NEVER_USERS)
    walk.seen.update(map(id, without))
    walk.run(roots)
    return walk.found


def _package_of_root(root: Any) -> str | None:
    root = root.func if isinstance(root, partial) else root
    return (getattr(root, "__module__", None) or "").partition(".")[0]


def _is_installed(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None)
    if path is None:
        return module.partition(".")[0] in sys.stdlib_module_names
    return path.startswith(_LIBRARY_FOLDERS) or "site-packages" in path


@lru_cache(4096)
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


class _Walk:
    def __init__(self, packages: frozenset[str]) -> None:
        self.found, self.seen = Reach(), set[int]()
        self._packages = packages
        self._visitors: dict[type, _Visitor] = {}
        self._deeper: list[Any] = []
        self._own: list[Any] = []
        self._depth = 0

    def run(self, roots: list[Any]) -> None:
        """Breadth first, by the number of libraries' objects on the way. An object of the user's starts it anew."""
        levels, seen, visitors = [roots, *([] for _ in range(_LIBRARY_DEPTH))], self.seen, self._visitors
        while (depth := next((depth for depth, level in enumerate(levels) if level), None)) is not None:
            values, levels[depth] = levels[depth], []
            self._depth, self._own, self._deeper = depth, levels[0], levels[min(depth + 1, _LIBRARY_DEPTH)]
            level, dicts = levels[depth], self.found.dicts
            for value in values:
                if (kind := type(value)) in _ATOMS or id(value) in seen:
                    continue
                seen.add(id(value))
                if kind in _PLAIN_DICTS and not value:  # Each module has a dozen, for its hooks.
                    dicts.append(value)
                    continue
                visitor = visitors.get(kind) or visitors.setdefault(kind, _visitor(kind, self._packages))
                if inside := visitor(self, value):
                    level += inside

    def _object(self, value: Any, items: _Visitor, slots: list[str], own: bool, lightning: bool) -> Any:
        # A Trainer is entered for its callbacks and its data module. Its loops and its loggers are not state.
        if not own and self._depth >= (1 if lightning else _LIBRARY_DEPTH):
            return items(self, value)
        inside = self._own if own else self._deeper
        if isinstance(attributes := getattr(value, "__dict__", None), dict) and id(attributes) not in self.seen:
            self.seen.add(id(attributes))
            self.found.owners[id(attributes)] = value
            held = self._dict(attributes) or ()
            inside += () if issubclass(type(value), Dataset) else held
        if own:
            inside.append(type(value))
            if Metric in type(value).__mro__:
                self.found.metrics.append(value)
        for name in slots:
            self.found.slots.append((value, name))
            inside.append(getattr(value, name, None))
        return items(self, value)

    def _dict(self, table: dict[Any, Any]) -> Iterable[Any] | None:
        self.found.dicts.append(table)
        return dict.values(table) if 0 < dict.__len__(table) <= MOST_ITEMS else None

    def _sequence(self, items: Any) -> Iterable[Any] | None:
        self.found.sequences.append(items)
        return items if len(items) <= MOST_ITEMS else None

    def _class(self, kind: type) -> None:
        for base in kind.__mro__:
            if (base is kind or id(base) not in self.seen) and _is_users(self._packages, base.__module__):
                self.seen.add(id(base))
                self.found.classes.append(base)
                self._own += [value for name, value in vars(base).items() if name[:2] != "__" or callable(value)]

    def _function(self, function: FunctionType) -> Iterable[Any]:
        inside: list[Any] = []
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self.seen:
                self.seen.add(id(cell))
                self.found.slots.append((cell, "cell_contents"))
                self.found.owners[id(cell)] = name
                inside.append(read_slot(cell, "cell_contents"))
        if not _is_users(self._packages, (scope := function.__globals__).get("__name__", "__main__")):
            return inside
        names = _names_in(function.__code__)
        self._globals(scope)
        named = scope.values() if "globals" in names else map(scope.get, names)
        imported = [sys.modules[name] for name in names if name in sys.modules]
        self._own += chain(inside, named, imported, (function.__defaults__, function.__kwdefaults__, vars(function)))
        return ()

    def _globals(self, scope: dict[str, Any]) -> None:
        if id(scope) not in self.seen:
            self.seen.add(id(scope))
            self.found.dicts.append(scope)

    def _module(self, module: ModuleType) -> None:
        if _is_users(self._packages, module.__name__) and hasattr(module, "__file__"):
            self._globals(vars(module))
            self._own += [value for name, value in vars(module).items() if name[:2] != "__"]

    def _cached_function(self, function: Any) -> Iterable[Any]:
        if _is_users(self._packages, getattr(function, "__module__", None)):
            self.found.caches.append(function)
        return (function.__wrapped__,)


@lru_cache(2048)
def _visitor(kind: type, packages: frozenset[str]) -> _Visitor:
    """What notes an object of this type, and gives the objects inside it."""
    simple: dict[Any, _Visitor] = {
        Tensor: lambda walk, tensor: walk.found.tensors.append(tensor),
        np.ndarray: lambda walk, array: walk.found.arrays.append(array),
        (random.SystemRandom, DataLoader): _nothing,
        _GENERATORS: lambda walk, generator: walk.found.generators.append(generator),
        FunctionType: _Walk._function,
        MethodType: lambda _, method: (method.__self__, method.__func__),
        (BuiltinMethodType, MethodWrapperType): lambda _, method: (method.__self__,),
        partial: lambda _, call: (call.func, call.args, call.keywords),
        property: lambda _, each: (each.fget, each.fset),
        (staticmethod, classmethod): lambda _, each: (each.__func__,),
        _CACHED_FUNCTION: _Walk._cached_function,
        type: _Walk._class,
        ModuleType: _Walk._module,
    }
    if visitor := next((visitor for base, visitor in simple.items() if issubclass(kind, base)), None):
        return visitor
    containers: dict[Any, _Visitor] = {
        dict: _Walk._dict,
        (list, set, deque, bytearray): _Walk._sequence,
        (tuple, frozenset): lambda _, items: items if len(items) <= MOST_ITEMS else None,
    }
    items = next((visitor for base, visitor in containers.items() if issubclass(kind, base)), _nothing)
    package = str(kind.__module__).partition(".")[0]
    if package in ("builtins", "collections") and items is not _nothing:
        return items
    if package in _SERVICES:
        return _nothing
    if package == _OURS and not issubclass(kind, nn.Module):
        return lambda walk, value: walk.found.ours.append(value)
    slots = [name for base in kind.__mro__ if "__slots__" in vars(base) for name in _members(base)]
    own = _is_users(packages, kind.__module__) or issubclass(kind, nn.Module)
    return partial(_Walk._object, items=items, slots=slots, own=own, lightning=package in _LIGHTNING)


@lru_cache(4096)
def _is_users(packages: frozenset[str], module: Any) -> bool:
    if not isinstance(module, str) or (package := module.partition(".")[0]) in _NEVER_USERS:
        return False
    return package in packages or not _is_installed(module)


MISSING: Any = type("Missing", (), {"__slots__": ()})()


def read_slot(owner: Any, name: str) -> Any:
    try:
        return owner.cell_contents if type(owner) is CellType else object.__getattribute__(owner, name)
    except (AttributeError, ValueError):
        return MISSING


def _members(kind: type) -> list[str]:
    return [name for name, member in vars(kind).items() if type(member) is MemberDescriptorType]


def _nothing(walk: _Walk, value: Any) -> None:
    pass
