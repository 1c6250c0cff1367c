"""Working with ``pytorch_lightning`` as well as ``lightning.pytorch``.

They are two copies of one code, so a class of one fails every type test against its twin in the other. Test types with
``isinstance(value, twins(Class))``, or a check would silently miss a project that uses the other name.
"""

import importlib
from functools import cache
from typing import Any

from lightning_utilities.core.imports import RequirementCache

_OURS, _OTHER = "lightning.pytorch", "pytorch_lightning"
# Installing lightning brings it along, but an old one may have been there before.
_AVAILABLE = bool(RequirementCache("pytorch-lightning>=2.4"))


@cache
def twins(*classes: Any) -> tuple[Any, ...]:
    """The given classes or functions of ``lightning.pytorch``, followed by their namesakes in the other package."""
    others = (
        getattr(importlib.import_module(kind.__module__.replace(_OURS, _OTHER, 1)), kind.__name__) for kind in classes
    )
    return (*classes, *others) if _AVAILABLE else classes


def from_other_package(value: object) -> bool:
    """Whether ``value`` is an instance of a class of ``pytorch_lightning``."""
    return any(kind.__module__.partition(".")[0] == _OTHER for kind in type(value).__mro__)


def twin_for(value: object, kind: Any) -> Any:
    """``kind``, or its twin, whichever is from the same package as ``value``."""
    return twins(kind)[-1] if from_other_package(value) else kind


@cache
def on_twin(subclass: type, base: type) -> Any:
    """A subclass of ``subclass`` that inherits from the twin of ``base`` whatever it would inherit from ``base``."""
    bridge = type(base.__name__, twins(base)[::-1], {})
    return type(subclass.__name__, (subclass, bridge), {"__module__": subclass.__module__})
