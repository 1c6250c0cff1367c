"""Values that a step reads into Python, where the trace cannot follow them, and when that is harmless."""

import ast
import linecache
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lightning_persample.gradients.trace._findings import calling_frames, calling_place, package_of
from lightning_persample.gradients.trace._values import DATA, KEPT, Value

_SHOWING = frozenset("log log_dict print info debug warning set_postfix set_description".split())
_FORMATTING = frozenset("float int round str format dict".split())


class Use(Enum):
    """What the code around a read does with it."""

    SHOWN = auto()  # It is logged, asserted or given to a metric, in a statement that keeps nothing.
    HANDED_ON = auto()  # The same, but by way of a function that could keep it.
    STEERS = auto()  # It is the test of a branch that returns, or that binds a name.
    UNKNOWN = auto()


@dataclass(eq=False)
class Read:
    """One value of the data, read into Python."""

    name: str
    value: Value
    result: Any
    order: int
    use: Use
    place: str
    about_padding: bool
    after_nan: bool = False  # A maximum or minimum was NaN, and so says nothing about the other samples.

    @classmethod
    def here(cls, name: str, value: Value, result: Any, order: int, about_padding: bool) -> "Read":
        frames = calling_frames()
        if any(package_of(frame) == "torchmetrics" for frame in frames):
            use = Use.SHOWN
        else:
            use = _use(frames[0].f_code.co_filename, frames[0].f_lineno) if frames else Use.UNKNOWN
        if use is Use.UNKNOWN and isinstance(result, bool) and tests_finiteness(value):
            use = Use.STEERS
        return cls(name, value, result, order, use, calling_place(), about_padding)

    @property
    def outcome(self) -> Hashable:
        """`None` unless it is a test."""
        return ("NaN" if self.after_nan else self.result) if isinstance(self.result, bool) else None


@lru_cache(maxsize=16)
def _statements(source: str) -> list[ast.stmt]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    except SyntaxError:
        return []


@lru_cache(maxsize=1024)
def _use(file: str, line: int) -> Use:
    """Judged from the source. A wrong `SHOWN` is caught when the read steers after all."""
    found = [
        node for node in _statements("".join(linecache.getlines(file))) if node.lineno <= line <= (node.end_lineno or 0)
    ]
    if not found:
        return Use.UNKNOWN
    statement = found[-1]
    if isinstance(statement, ast.Assert) or _only_shows(statement):
        return Use.SHOWN
    if _calls(statement)[:1] and _calls(statement)[0] in _SHOWING:
        return Use.HANDED_ON
    if isinstance(statement, ast.If):
        inner = [node for branch in (*statement.body, *statement.orelse) for node in ast.walk(branch)]
        if not statement.orelse and isinstance(statement.body[-1], ast.Raise):
            return Use.SHOWN
        if all(map(_only_shows, (*statement.body, *statement.orelse))):
            return Use.SHOWN
        binds = any(isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) for node in inner)
        return Use.STEERS if binds or any(isinstance(node, ast.Return) for node in inner) else Use.UNKNOWN
    steers = isinstance(statement, ast.Return) and isinstance(statement.value, ast.IfExp)
    return Use.STEERS if steers else Use.UNKNOWN


def _calls(statement: ast.stmt) -> list[str]:
    """The names that a statement calls, outermost first, if it is a bare call that binds nothing."""
    nodes = list(ast.walk(statement))
    if not isinstance(getattr(statement, "value", None), ast.Call) or not isinstance(statement, ast.Expr):
        return []
    if any(isinstance(node, ast.NamedExpr) for node in nodes):
        return []
    functions = [node.func for node in nodes if isinstance(node, ast.Call)]
    return [getattr(function, "attr", None) or getattr(function, "id", "") for function in functions]


def _only_shows(statement: ast.stmt) -> bool:
    """Whether it is a call such as `self.log(...)`, in whose arguments nothing but tensors' own methods are called."""
    outer, *inner = _calls(statement) or [""]
    return outer in _SHOWING and all(name in _FORMATTING or (name != "add" and hasattr(Tensor, name)) for name in inner)


_NEGATIONS = ("logical_not", "bitwise_not", "invert")
_PASSED_ON = ("to", "cpu", "detach", "clone", "bool", "float", "double", "squeeze")
_BELOW, _ABOVE = ("lt", "le", "less", "less_equal"), ("gt", "ge", "greater", "greater_equal")


def sound_outcome(value: Value) -> bool | None:
    """The outcome of this test of a batch, if there is one, that each of its samples would have alone too."""
    value = _source(value)
    name, inputs = value.name, value.inputs
    if name in _NEGATIONS:
        inner = sound_outcome(inputs[0])
        return None if inner is None else not inner
    if name in ("isnan", "isinf", "isfinite"):
        return name == "isfinite"
    if name in ("any", "all", "_is_any_true", "_is_all_true", "equal", "allclose", "contains"):
        outcome = name not in ("any", "_is_any_true", "contains")
        return outcome if value.clean or (len(inputs) == 1 and sound_outcome(inputs[0]) is outcome) else None
    if name in ("or", "logical_or", "and", "logical_and"):
        outcome = "and" in name
        return outcome if all(sound_outcome(each) is outcome for each in inputs) else None
    if name in _BELOW + _ABOVE and not any(each.flags & (DATA | KEPT) for each in inputs[1:]):
        extreme = _source(inputs[0])
        if extreme.clean and len(extreme.inputs) == 1 and extreme.name in ("max", "amax", "min", "amin"):
            return (name in _BELOW) == ("max" in extreme.name)
    return None


def tests_finiteness(value: Value) -> bool:
    """Whether it asks if something is NaN or infinite, which is only ever asked in order to act on it."""
    value = _source(value)
    if value.name in (*_NEGATIONS, "any", "all", "or", "logical_or", "and", "logical_and"):
        return all(map(tests_finiteness, value.inputs))
    return value.name in ("isnan", "isinf", "isfinite")


def _source(value: Value) -> Value:
    while value.name in _PASSED_ON and value.inputs:
        value = value.inputs[0]
    return value


def is_padding_mask(tensor: Tensor, ragged: bool) -> bool:
    """Whether each row along the last axis is one run of one value and then one of another, as padding makes it."""
    if tensor.ndim < 2 or tensor.is_floating_point() or tensor.layout != torch.strided:
        return False
    real = tensor != 0
    if tensor.shape[-1] < 3 and not ragged:  # Any such rows are two runs.
        return bool(real.all() | ~real.any())
    return bool(((real[..., 1:] != real[..., :-1]).sum(-1) <= 1).all())
