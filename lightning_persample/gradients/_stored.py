"""Scalars that a step stores for later, as in `self.losses.append(loss.item())`. They are reported like logged ones."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from torch import Tensor

from lightning_persample.gradients.loop._changes import CONTENTS, Change

STORED = "stored"


def map_stored(change: Change, name: str, function: Callable[[Hashable, Any], Any]) -> Any:
    """What the change wrote, with `function(key, scalar)` in place of each scalar. `name` is the change's."""

    def mapped(value: Any, path: tuple[Any, ...]) -> Any:
        if type(value) is dict:
            return {key: mapped(item, (*path, key)) for key, item in value.items()}
        if type(value) in (list, tuple) and len(value) <= 16:
            return type(value)(mapped(item, (*path, place)) for place, item in enumerate(value))
        scalar = not value.ndim if isinstance(value, Tensor) else isinstance(value, (int, float))
        return function((STORED, name, *path), value) if scalar else value

    if (appended := change.appended) is not None:
        return change.before + mapped(appended, ())
    return change.after if change.key is CONTENTS or isinstance(change.holder, Tensor) else mapped(change.after, ())


def stored_scalars(changes: Iterable[Change], name: Callable[[Change], str]) -> dict[Hashable, Any]:
    found: dict[Hashable, Any] = {}
    for change in changes:
        map_stored(change, name(change), found.__setitem__)
    return found
