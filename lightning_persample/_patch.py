"""Hiding an object's methods for a while, which leaves its class and its pickled form alone.

Blocks need not end in the reverse order of their starts, and those of two threads do not.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from threading import RLock
from typing import Any

_ABSENT = object()
_LOCK = RLock()
_HIDDEN: dict[tuple[int, str], list[dict[str, Any]]] = {}
"""For an object's id and a name, what each patch in force has hidden, from the first patch to the latest."""


def patch_attributes(owner: object, **attributes: Any) -> AbstractContextManager[None]:
    """Set instance attributes on ``owner``, and put back on exit whatever was there."""

    def write(name: str, value: Any) -> None:
        if value is _ABSENT:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = value

    return _patched(owner, attributes, write)


def patch_method(owner: type, name: str, method: Any) -> AbstractContextManager[None]:
    """Replace a method that ``owner`` itself defines, for all its instances."""
    if name not in vars(owner):
        raise AttributeError(f"{owner.__name__} does not define {name}.")
    return _patched(owner, {name: method}, partial(setattr, owner))


@contextmanager
def _patched(owner: object, attributes: dict[str, Any], write: Callable[[str, Any], None]) -> Iterator[None]:
    with _LOCK:
        hidden = {name: vars(owner).get(name, _ABSENT) for name in attributes}
        for name, value in attributes.items():
            _HIDDEN.setdefault((id(owner), name), []).append(hidden)
            write(name, value)
    try:
        yield
    finally:
        with _LOCK:
            for name, value in hidden.items():
                patches = _HIDDEN[id(owner), name]
                del patches[place := [*map(id, patches)].index(id(hidden))]
                if place < len(patches):
                    patches[place][name] = value  # The later patch stays, and puts this back in its turn.
                else:
                    write(name, value)
                if not patches:
                    del _HIDDEN[id(owner), name]
