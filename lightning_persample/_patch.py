"""Hiding an object's methods for a while, which leaves its class and its pickled form alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patch_attributes(owner: object, **attributes: Any) -> Iterator[None]:
    """Set instance attributes on ``owner``, and put back on exit whatever was there."""
    hidden = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(owner).pop(name, None)
        vars(owner).update(hidden)


@contextmanager
def patch_method(owner: type, name: str, method: Any) -> Iterator[None]:
    """Replace a method that ``owner`` itself defines, for all its instances."""
    original = vars(owner)[name]
    setattr(owner, name, method)
    try:
        yield
    finally:
        setattr(owner, name, original)
