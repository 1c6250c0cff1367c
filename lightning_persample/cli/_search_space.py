"""The settings that a private search draws from, as Hydra's overrides give them."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from ._errors import ConfigError

# Settings of these groups act on the rate, the noise and the length together, so each combination is planned.
_PLANNED_TOGETHER = ("data", "trainer", "privacy", "experiment")
_FREE = ("privacy.max_grad_norm", "privacy.clipping", "privacy.clipping_quantile")
_secret = random.SystemRandom()


@dataclass(frozen=True)
class _Axis:
    """One override. `lines` are its choices, or for an interval its two ends."""

    key: str
    lines: list[str]
    interval: Any = None

    def draw(self) -> str:
        if self.interval is None:
            return _secret.choice(self.lines)
        start, end, name = self.interval.start, self.interval.end, self.lines[0].partition("=")[0]
        whole = isinstance(start, int) and isinstance(end, int)
        if "log" not in self.interval.tags:
            return f"{name}={_secret.randint(start, end) if whole else _secret.uniform(start, end)}"
        value = math.exp(_secret.uniform(math.log(start), math.log(end)))
        return f"{name}={round(value) if whole else value}"


class SearchSpace:
    def __init__(self, arguments: Sequence[str], config_loader: Any) -> None:
        overrides = OverridesParser.create(config_loader=config_loader).parse_overrides(list(arguments))
        self._axes = list({override.get_key_element(): _axis(override) for override in overrides}.values())

    def draw(self) -> list[str]:
        """The overrides of one trial, independent of all others."""
        return [axis.draw() for axis in self._axes]

    def to_plan(self) -> Iterator[list[str]]:
        """Settings among which the costliest trial lies: each value at least once, and all that combine."""
        first = [axis.lines[0] for axis in self._axes]
        together = [axis.key.partition(".")[0] in _PLANNED_TOGETHER and axis.key not in _FREE for axis in self._axes]
        choices = (axis.lines if joint else axis.lines[:1] for axis, joint in zip(self._axes, together, strict=True))
        yield from map(list, itertools.product(*choices))
        for place, axis in enumerate(self._axes):
            for line in () if together[place] else axis.lines[1:]:
                yield [*first[:place], line, *first[place + 1 :]]


def _axis(override: Any) -> _Axis:
    key, name = override.key_or_group, override.get_key_element()
    if not override.is_sweep_override():
        return _Axis(key, [override.input_line])
    if override.is_discrete_sweep():
        if not (lines := [f"{name}={value}" for value in override.sweep_string_iterator()]):
            raise ConfigError(f"{override.input_line} gives no value to choose from.")
        return _Axis(key, lines)
    interval = override.value()
    if not (0 if "log" in interval.tags else -math.inf) < interval.start <= interval.end < math.inf:
        raise ConfigError(f"{override.input_line} needs finite ends in rising order, and above 0 with the tag log.")
    return _Axis(key, [f"{name}={interval.start}", f"{name}={interval.end}"], interval)
