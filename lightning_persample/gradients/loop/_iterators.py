"""Telling whether an iterator has moved on. None can be put back."""

import gc
import itertools
import operator
import warnings
from contextvars import ContextVar
from typing import Any

Place = tuple[Any, list[Any]]


def place_of(iterator: Any) -> Place:
    """Its position as far as it is a number, and the objects that it holds, such as a generator's variables."""
    if isinstance(iterator, ContextVar):
        return None, [iterator.get(None)]
    position: Any = operator.length_hint(iterator, 0), getattr(getattr(iterator, "gi_frame", None), "f_lasti", None)
    if isinstance(iterator, itertools.count):
        position = repr(iterator)
    elif isinstance(iterator, (itertools.cycle, itertools.islice, enumerate)):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            parts: Any = iterator.__reduce__()[1:]
        values = [each for part in parts for each in (part if type(part) is tuple else [part])]
        position = [each if type(each) is int else operator.length_hint(each, 0) for each in values]
    return position, [each for each in gc.get_referents(iterator) if type(each).__name__ != "frame"]


def same_place(one: Place, other: Place) -> bool:
    return one[0] == other[0] and len(one[1]) == len(other[1]) and all(map(operator.is_, one[1], other[1]))
