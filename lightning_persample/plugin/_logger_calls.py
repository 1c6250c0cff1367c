"""Calls that a private step makes straight to a logger, as in ``self.logger.log_metrics({"loss": loss})``.

They would send a made-up sample's values, or on the loop a real one's. So each is held back, and made once after the
step with noisy means in place of its scalars.
"""

import inspect
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_persample._patch import patch_attributes
from lightning_persample.gradients._objective import report

SENT = "sent"

# The methods that take scalars, with the place and the name of that argument.
_VALUES = {
    "log": (0, "data"),
    "log_metrics": (0, "metrics"),
    "add_scalar": (1, "scalar_value"),
    "add_scalars": (1, "tag_scalar_dict"),
}
_PLAIN = (str, int, float, bool, type(None))


class HeldCall:
    """One call apart from its scalars. ``keys`` has their keys by name, or under None that of a bare scalar."""

    def __init__(self, label: str, send: Callable[[Any], Any] | None, keys: dict[str | None, Hashable]) -> None:
        self._label, self._send, self.keys = label, send, keys

    def make(self, value_of: Callable[[Hashable], Any], has_value: Callable[[Hashable], bool]) -> list[str]:
        """Send the values that are known by now. Returns the names of those that never will be."""
        if self._send is None:
            return [self._label]
        values = {name: value for name, key in self.keys.items() if (value := value_of(key)) is not None}
        if values:
            self._send(values.get(None, values))
        return [name or self._label for name, key in self.keys.items() if not has_value(key)]


class LoggerCalls:
    """``report_scalar(key, value)`` hands a value to the engine, if it is one that can have a mean."""

    def __init__(self, trainer: Trainer, report_scalar: Callable[[Hashable, Any], None]) -> None:
        self._report_scalar = report_scalar
        owners = [each for logger in trainer.loggers for each in (logger, getattr(logger, "experiment", None))]
        outlets = [(owner, _sending_methods(type(owner))) for owner in owners if hasattr(owner, "__dict__")]
        if hasattr(wandb := sys.modules.get("wandb"), "log"):
            outlets.append((wandb, ["log"]))
        self._patches = [
            (owner, {name: partial(self._hold, number, owner, name) for name in names})
            for number, (owner, names) in enumerate(outlets)
        ]

    @contextmanager
    def held_back(self) -> Iterator[None]:
        with ExitStack() as stack:
            for owner, methods in self._patches:
                stack.enter_context(patch_attributes(owner, **methods))
            yield

    def _hold(self, number: int, owner: Any, method: str, /, *args: Any, **kwargs: Any) -> None:
        place, keyword = _VALUES.get(method, (len(args), ""))
        before, after = args[:place], args[place + 1 :]
        values = args[place] if place < len(args) else kwargs.pop(keyword, None)
        topic = SENT, number, method, *(each for each in (*before, kwargs.get("tag")) if type(each) is str)
        label = " ".join(map(str, topic[2:]))
        if values is None or any(type(each) not in _PLAIN for each in (*before, *after, *kwargs.values())):
            report(topic, HeldCall(label, None, {}))
            return

        def send(values: Any) -> None:
            if place < len(args):
                getattr(owner, method)(*before, values, *after, **kwargs)
            else:
                getattr(owner, method)(*args, **kwargs, **{keyword: values})

        named = values if isinstance(values, Mapping) else {None: values}
        keys: dict[str | None, Hashable] = {name: (*topic, name) for name in named}
        for name, key in keys.items():
            self._report_scalar(key, named[name])
        report((*topic, tuple(keys)), HeldCall(label, send, keys))


def _sending_methods(kind: type) -> list[str]:
    names = (name for name in dir(kind) if name == "log" or name.startswith(("log_", "add_")))
    return [name for name in names if inspect.isfunction(inspect.getattr_static(kind, name))]
