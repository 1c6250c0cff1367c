"""Finding the Python state that some code can reach: attributes, containers, closures, classes and globals."""

import gc
import random
import sys
import sysconfig
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import chain
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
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

from lightning_persample import _torch

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
_GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)
_CACHED_FUNCTION = type(lru_cache(int))
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_OURS = __name__.partition(".")[0]
_LIGHTNING = frozenset({"lightning", "pytorch_lightning", "lightning_fabric"})
_NEVER_USERS = _LIGHTNING | {_OURS, "torch", "torchmetrics", "transformers", "peft", "trl", "builtins", "functools"}
# Other threads write to the objects of these packages.
_SERVICES = frozenset(
    "_io _pytest _queue _thread asyncio concurrent importlib IPython ipykernel logging mlflow multiprocessing queue "
    "rich tensorboard threading tqdm wandb zmq".split()
)
_LIBRARY_DEPTH = 3  # How many objects of libraries are entered one after the other.
_PLAIN_DICTS = (dict, OrderedDict)
LARGE = 1000
"""A container with more items is compared as a whole, and is left alone if it is a library's, such as a vocabulary."""
# What Lightning calls in a step, what leads on from a module, and the methods that syntax calls without naming them.
_ENTRIES = frozenset(
    "training_step forward on_before_batch_transfer transfer_batch_to_device on_after_batch_transfer modules "
    "parameters buffers forward_hooks forward_pre_hooks call setattr setitem delitem iadd next".split()
)
_ANY_NAME = frozenset({"getattr", "vars", "__dict__", "globals", "eval"})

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
    iterators: list[Any] = field(default_factory=list)
    caches: list[Any] = field(default_factory=list)
    metrics: list[Metric] = field(default_factory=list)
    ours: list[Any] = field(default_factory=list)
    """Objects of this package, which are not entered."""
    owners: dict[int, Any] = field(default_factory=dict)
    """By the id of a table of attributes or of a cell, the object or the variable that it belongs to."""


def reach(roots: Iterable[Any], without: Iterable[Any] = ()) -> Reach:
    """All that `roots` lead to, other than by way of an object in `without`.

    Globals, and the attributes of datasets and of Lightning's objects, count only if some code on the way names them.
    """
    roots = list(roots)
    walk = _Walk(frozenset(filter(None, map(_package_of_root, roots))) - _NEVER_USERS)
    walk.seen.update(id(each) for each in without if not isinstance(each, Dataset))
    walk.run(roots)
    return walk.found


def contents_of(*values: Any) -> Reach:
    """What these values hold. Their packages, unlike a root's, are not taken for the user's own code."""
    return reach([[each] for each in values])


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
    texts = (each for each in code.co_consts if type(each) is str)  # for getattr
    return frozenset((*code.co_names, *texts)).union(
        *(_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    )


class _Walk:
    def __init__(self, packages: frozenset[str]) -> None:
        self.found, self.seen = Reach(), set[int]()
        self._packages = packages
        self._visitors: dict[type, _Visitor] = {}
        self._deeper: list[Any] = []
        self._own: list[Any] = []
        self._depth = 0
        self._names, self._waiting = set(_ENTRIES), dict[str, list[Any]]()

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
                visitor = visitors.get(kind) or visitors.setdefault(kind, _visitor(kind, self._packages))  # type: ignore[arg-type]
                if inside := visitor(self, value):
                    level += inside

    def _object(self, value: Any, items: _Visitor, slots: list[str], own: bool, by_name: bool) -> Any:
        if not own and self._depth >= _LIBRARY_DEPTH:
            return items(self, value)
        inside = self._own if own else self._deeper
        attributes = getattr(value, "__dict__", None)
        if isinstance(attributes, dict) and id(attributes) not in self.seen:
            self.seen.add(id(attributes))
            self.found.owners[id(attributes)] = value
            self.found.dicts.append(attributes)
            inside += self._named(attributes) if by_name else attributes.values()
        if not (own or by_name) and items is _nothing:  # Part of it may be written in C, as a data frame's blocks are.
            inside += (held := gc.get_referents(value))
            slots = [*slots, *_compiled_members(value, held)]
            if attributes is None and hasattr(type(value), "__next__"):
                self.found.iterators.append(value)
        if own:
            inside.append(type(value))
            if Metric in type(value).__mro__:
                self.found.metrics.append(value)
        for name in slots:
            self.found.slots.append((value, name))
            inside.append(getattr(value, name, None))
        return items(self, value)

    def _named(self, table: Mapping[str, Any]) -> Iterable[Any]:
        """The values whose names some code has used. The others wait for that."""
        if not self._names.isdisjoint(_ANY_NAME):
            return table.values()
        named: list[Any] = []
        for name, value in table.items():
            if type(value) not in _ATOMS:
                bare = name.strip("_")
                (named if bare in self._names else self._waiting.setdefault(bare, [])).append(value)
        return named

    def _use(self, names: frozenset[str]) -> None:
        new = {name.strip("_") for name in names} - self._names | (names & _ANY_NAME)
        self._names |= new
        for name in list(self._waiting) if not new.isdisjoint(_ANY_NAME) else new & self._waiting.keys():
            self._own += self._waiting.pop(name)

    def _dict(self, table: dict[Any, Any]) -> Iterable[Any] | None:
        return self._container(table, dict.values(table), self.found.dicts)

    def _sequence(self, items: Any) -> Iterable[Any] | None:
        return self._container(items, items, self.found.sequences)

    def _container(self, container: Any, items: Any, kind: list[Any]) -> Iterable[Any] | None:
        large = len(items) > LARGE
        if not (large and self._depth):
            kind.append(container)
            return None if large and _ATOMS.issuperset(map(type, items)) else items
        return None

    def _tensor(self, tensor: Tensor) -> Iterable[Any]:
        self.found.tensors.append(tensor)
        return () if _torch.has_own_dispatch(tensor) else (vars(tensor),)

    def _class(self, kind: type) -> None:
        for base in kind.__mro__:
            if (base is kind or id(base) not in self.seen) and _is_users(self._packages, base.__module__):
                self.seen.add(id(base))
                self.found.classes.append(base)
                own = {name: value for name, value in vars(base).items() if name[:2] != "__" or callable(value)}
                self._own += self._named(own) if _goes_by_name(kind) else own.values()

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
        self._use(names)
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
        Tensor: _Walk._tensor,
        np.ndarray: lambda walk, array: walk.found.arrays.append(array),
        (random.SystemRandom, DataLoader, CodeType, FrameType, weakref.ref): _nothing,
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
        (tuple, frozenset): lambda walk, items: walk._container(items, items, []),
    }
    items = next((visitor for base, visitor in containers.items() if issubclass(kind, base)), _nothing)
    package = str(kind.__module__).partition(".")[0]
    if package in ("builtins", "collections") and items is not _nothing:
        return items
    if package in _SERVICES or (package in _LIGHTNING and ".loggers" in kind.__module__):
        return _nothing
    if package == _OURS and not issubclass(kind, nn.Module):
        return lambda walk, value: walk.found.ours.append(value)
    slots = [name for base in kind.__mro__ if "__slots__" in vars(base) for name in _members(base)]
    own = _is_users(packages, kind.__module__) or issubclass(kind, nn.Module)
    return partial(_Walk._object, items=items, slots=slots, own=own, by_name=_goes_by_name(kind))


def _goes_by_name(kind: type) -> bool:
    """Such objects hold the data and the whole run, of which a step uses little."""
    return issubclass(kind, Dataset) or any(
        str(each.__module__).partition(".")[0] in _LIGHTNING for each in kind.__mro__
    )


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


def _compiled_members(value: Any, held: list[Any]) -> Iterator[str]:
    """The attributes, written in C, through which the object's arrays and tuples can be put back."""
    wanted = {id(each) for each in held if isinstance(each, (np.ndarray, tuple))}
    for base in type(value).__mro__ if wanted else ():
        for name, member in vars(base).items():
            if type(member) is GetSetDescriptorType and name[0] != "_":
                with suppress(Exception):  # It cannot be read, or not be written.
                    if id(now := member.__get__(value)) in wanted:
                        object.__setattr__(value, name, now)
                        yield name


def _nothing(walk: _Walk, value: Any) -> None:
    pass
