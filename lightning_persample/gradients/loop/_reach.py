"""Finding the Python state that some code can reach: attributes, containers, closures, classes and globals.

A script's globals, a dataset and Lightning's objects lead to all the data, of which a step uses little. What they hold
waits, and is followed when a call looks it up.
"""

import array
import gc
import random
import sys
import sysconfig
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache, partial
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
from lightning_persample.gradients.loop._lookups import ONE_AT_A_TIME, Lookups, StandIn, behind

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
_GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)
_CONTAINERS = frozenset({dict, OrderedDict, list, tuple, set, deque})
_MODULE_TABLES = frozenset(vars(nn.Module()))
_PYTHONS_OWN = frozenset(
    "__builtins__ __loader__ __spec__ __warningregistry__ __annotations__ __dict__ __weakref__ __dataclass_fields__ "
    "__dataclass_params__".split()
)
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
_FEW_OBJECTS, _FEW_ELEMENTS = 64, 4096  # Of libraries, and in a tensor. So much is followed without waiting.
LARGE = 1000
"""A container with more items waits wherever it is an attribute, and is compared as a whole."""

_Visitor = Callable[["_Visit", Any], Iterable[Any] | None]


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
    """Objects of this package, which are entered only by the attributes that their class names in `leads_to`."""
    owners: dict[int, Any] = field(default_factory=dict)
    """By the id of a table of attributes or of a cell, the object or the variable that it belongs to."""
    waiting: list[tuple[Any, list[str], list[str]]] = field(default_factory=list)
    """What was not followed, as the arguments of `Lookups.add`."""

    def extend(self, other: "Reach") -> None:
        for name, more in vars(other).items():
            (self.owners.update if name == "owners" else getattr(self, name).extend)(more)


class Walk:
    """`found` is what `roots` lead to, other than by way of an object in `without`. It grows within `following`."""

    def __init__(self, roots: Iterable[Any], without: Iterable[Any] = ()) -> None:
        roots = list(roots)
        self._packages = frozenset(filter(None, map(_package_of_root, roots))) - _NEVER_USERS
        self._seen = {id(each): each for each in without if not isinstance(each, Dataset)}
        with ONE_AT_A_TIME:
            self.found = _Visit(self._packages, self._seen).run(roots)
        self._lookups = Lookups()
        self._wait(self.found)

    def following(self, on_found: Callable[[Reach], None]) -> AbstractContextManager[None]:
        """`on_found` gets each addition to `found`, before the code in this block can have changed it."""

        def follow(value: Any) -> None:
            if id(value) not in self._seen:
                with _torch.unobserved():
                    self.found.extend(more := _Visit(self._packages, self._seen).run([value]))
                    on_found(more)
                self._wait(more)

        return self._lookups.reported(follow, self.modules())

    def modules(self) -> list[str]:
        """The names of the user's own modules that have been imported."""
        return _users_modules(self._packages, len(sys.modules))

    def _wait(self, found: Reach) -> None:
        for each in found.waiting:
            self._lookups.add(*each)


def contents_of(*values: Any) -> Reach:
    """What these values hold, apart from what would wait."""
    return _Visit(frozenset(), {}).run(list(values))


def _is_large(value: Any) -> bool:
    if type(value) is _CACHED_FUNCTION:  # It may hold a dataset's items.
        return value.cache_info().currsize > 0
    return type(value) in _CONTAINERS and len(value) > LARGE


def _leads_on(value: Any) -> bool:
    return _is_large(value) or (type(value).__dictoffset__ != 0 and not issubclass(type(value), Tensor))


def _always(value: Any) -> bool:
    return True


def _is_items(value: Any, owner: Any) -> bool:
    """Whether this is a long list with an entry for each item of a dataset."""
    with suppress(Exception):  # The dataset may have no length.
        return type(value) is list and len(value) > LARGE and isinstance(owner, Dataset) and len(value) == len(owner)  # type: ignore[arg-type]
    return False


def _package_of_root(root: Any) -> str | None:
    root = root.func if isinstance(root, partial) else root
    return (getattr(root, "__module__", None) or "").partition(".")[0]


def _is_installed(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    if path is None:
        package = module.partition(".")[0]
        return package in sys.stdlib_module_names or (package != module and _is_installed(package))
    return path.startswith(_LIBRARY_FOLDERS) or "site-packages" in path


@lru_cache(16)
def _users_modules(packages: frozenset[str], imported_so_far: int) -> list[str]:
    return [name for name in map(str.__str__, list(sys.modules)) if _is_users(packages, name)]


class _Visit:
    """One pass, breadth first, over all that has not been seen."""

    def __init__(self, packages: frozenset[str], seen: dict[int, Any]) -> None:
        self.found, self._packages, self._seen, self._objects = Reach(), packages, seen, 0

    def run(self, values: list[Any]) -> Reach:
        values, seen, dicts, visitors = [*values], self._seen, self.found.dicts, dict[type, _Visitor]()
        for value in values:
            if (kind := type(value)) in _ATOMS or id(value) in seen:
                continue
            seen[id(value)] = value
            if kind in (OrderedDict, dict) and not value:  # Each module has a dozen, for its hooks.
                dicts.append(value)
                continue
            visitor = visitors.get(kind) or visitors.setdefault(kind, _visitor(kind, self._packages))  # type: ignore[arg-type]
            if inside := visitor(self, value):
                values += inside
        return self.found

    def _object(self, value: Any, items: _Visitor, slots: list[str], own: bool, waits: bool) -> Iterable[Any]:
        inside, table = [*(items(self, value) or ()), type(value)], getattr(value, "__dict__", None)
        self._objects += not own
        if isinstance(table, dict) and id(table) not in self._seen:
            self.found.owners[id(table)] = value
            far = not own and self._objects > _FEW_OBJECTS
            inside += self._table(table, _always if waits else _leads_on if far else _is_large, value)
        if not (own or waits) and items is _nothing:  # Part of it may be written in C, as a data frame's blocks are.
            held = gc.get_referents(value) if type(value) is not threading.local else []
            inside += held
            slots = [*slots, *_compiled_members(value, held)]
            if table is None and (hasattr(type(value), "__next__") or type(value) is ContextVar):
                self.found.iterators.append(value)
        if own and Metric in type(value).__mro__:
            self.found.metrics.append(value)
        self.found.slots += [(value, name) for name in slots]
        return inside + [read_slot(value, name) for name in slots]

    def _table(self, table: dict[str, Any], waits: Callable[[Any], bool], owner: Any = None) -> Iterable[Any]:
        """The values to follow now. Globals have no `owner`. A layer's weights and hooks never wait."""
        self._seen[id(table)] = table
        self.found.dicts.append(table)
        fixed = _PYTHONS_OWN if owner is None else _MODULE_TABLES
        names = [str.__str__(name) for name in table if name not in fixed and isinstance(name, str)]
        waiting = {name: table[name] for name in names if waits(table[name]) and self._can_wait(table[name])}
        if type(table) is not dict:
            return table.values()
        if waiting:
            self.found.waiting.append(
                (table, [*waiting], [name for name in waiting if _is_items(waiting[name], owner)])
            )
        elif owner is not None:
            return table.values()
        return [table[name] for name in (names if owner is None else table) if name not in waiting]

    def _can_wait(self, value: Any) -> bool:
        """False for what takes less time to follow than to hide."""
        if (kind := type(value)) in _ATOMS or id(value) in self._seen or (kind in _CONTAINERS and not value):
            return False
        if kind is ModuleType or issubclass(kind, type):
            return _is_users(self._packages, value.__name__ if kind is ModuleType else value.__module__)
        if kind is FunctionType:
            holds = value.__closure__ or value.__defaults__ or value.__kwdefaults__ or vars(value)
            return bool(holds) or id(value.__globals__) not in self._seen
        return kind is not Tensor or value.numel() > _FEW_ELEMENTS

    def _container(self, container: Any, kind: str | None) -> Iterable[Any] | None:
        items = dict.values(container) if kind == "dicts" else container
        if kind is not None:
            getattr(self.found, kind).append(container)
        return None if len(items) > LARGE and _ATOMS.issuperset(map(type, items)) else items

    def _tensor(self, tensor: Tensor) -> Iterable[Any]:
        self.found.tensors.append(tensor)
        return () if _torch.has_own_dispatch(tensor) else (vars(tensor),)

    def _array(self, array: np.ndarray) -> Iterable[Any] | None:
        self.found.arrays.append(array)
        return self._container(array.ravel().tolist(), None) if array.dtype == object else None

    def _class(self, kind: type) -> Iterable[Any] | None:
        if not _is_users(self._packages, kind.__module__):
            return kind.__bases__
        self.found.classes.append(kind)
        own = {name: value for name, value in vars(kind).items() if name not in _PYTHONS_OWN}
        if large := [name for name in own if _is_large(own[name])]:
            self.found.waiting.append((kind, large, []))
        return [*(own[name] for name in own if name not in large), *kind.__bases__, type(kind)]

    def _function(self, function: FunctionType) -> Iterable[Any]:
        inside: list[Any] = []
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                self.found.slots.append((cell, "cell_contents"))
                self.found.owners[id(cell)] = name
                inside.append(read_slot(cell, "cell_contents"))
        if _is_users(self._packages, (scope := function.__globals__).get("__name__", "__main__")):
            inside += (function.__defaults__, function.__kwdefaults__, vars(function))
            inside += self._table(scope, _always) if id(scope) not in self._seen else ()
        return inside

    def _module(self, module: ModuleType) -> Iterable[Any] | None:
        new = id(scope := vars(module)) not in self._seen
        return self._table(scope, _always) if new and _is_users(self._packages, scope.get("__name__")) else None

    def _ours(self, value: Any) -> Iterable[Any]:
        self.found.ours.append(value)
        return [getattr(value, name) for name in getattr(type(value), "leads_to", ())]

    def _cached_function(self, function: Any) -> Iterable[Any]:
        if not _is_users(self._packages, getattr(function, "__module__", None)):
            return (function.__wrapped__,)
        self.found.caches.append(function)
        # Its results may be changed in place. The table that holds them is its own, and is only ever cleared.
        held = gc.get_referents(function)
        table = next(each for each in reversed(held) if type(each) is dict and each is not vars(function))
        return [*table.values(), *(each for each in held if each is not table)]


@lru_cache(2048)
def _visitor(kind: type, packages: frozenset[str]) -> _Visitor:
    """What notes an object of this type, and gives the objects inside it."""
    simple: dict[Any, _Visitor] = {
        StandIn: lambda _, each: (behind(each),),
        Tensor: _Visit._tensor,
        np.ndarray: _Visit._array,
        (random.SystemRandom, CodeType, FrameType): _nothing,
        _GENERATORS: lambda visit, generator: visit.found.generators.append(generator),
        FunctionType: _Visit._function,
        MethodType: lambda _, method: (method.__self__, method.__func__),
        (BuiltinMethodType, MethodWrapperType): lambda _, method: (method.__self__,),
        weakref.ref: lambda _, each: (each(),),
        partial: lambda _, call: (call.func, call.args, call.keywords),
        property: lambda _, each: (each.fget, each.fset),
        (staticmethod, classmethod): lambda _, each: (each.__func__,),
        _CACHED_FUNCTION: _Visit._cached_function,
        type: _Visit._class,
        ModuleType: _Visit._module,
    }
    if visitor := next((visitor for base, visitor in simple.items() if issubclass(kind, base)), None):
        return visitor
    containers: dict[Any, str | None] = {
        dict: "dicts",
        (list, set, deque, bytearray, array.array): "sequences",
        (tuple, frozenset): None,
    }
    visitors = (partial(_Visit._container, kind=name) for base, name in containers.items() if issubclass(kind, base))
    items: _Visitor = next(visitors, _nothing)
    package, _, rest = str(kind.__module__).partition(".")
    if package in ("builtins", "collections") and items is not _nothing:
        return items
    is_record = package in _LIGHTNING and ("loggers" in rest or "profilers" in rest)
    if is_record or (package in _SERVICES and kind is not threading.local):
        return _nothing
    if package == _OURS and not issubclass(kind, nn.Module):
        return _Visit._ours
    slots = [name for base in kind.__mro__ if "__slots__" in vars(base) for name in _members(base)]
    own = _is_users(packages, kind.__module__) or issubclass(kind, nn.Module)
    of_lightning = any(str(each.__module__).partition(".")[0] in _LIGHTNING for each in kind.__mro__)
    waits = of_lightning or issubclass(kind, (Dataset, DataLoader))
    return partial(_Visit._object, items=items, slots=slots, own=own, waits=waits)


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


def _nothing(visit: _Visit, value: Any) -> None:
    pass
