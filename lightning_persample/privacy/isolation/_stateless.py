"""Collate functions and transfer hooks that keep something of one batch for the next.

They run ahead of the step, and in workers, so each call is checked where it is made.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_persample.data._micro_batches import Collate, stacks
from lightning_persample.data._samples import blank, copied, same_leaves
from lightning_persample.gradients._objective import is_dry_run
from lightning_persample.gradients.trace._tracer import definition
from lightning_persample.model._generators import GeneratorStates
from lightning_persample.privacy._errors import refuse


def call_statelessly(
    function: Callable[[Any], Any], given: Any, stand_in: Any, name: str, devices: Sequence[Any] = ()
) -> Any:
    """`function(given)`, refused if it changes what the function makes of `stand_in`, which holds no data."""
    generators = GeneratorStates(devices)

    def probe() -> Any:
        with GeneratorStates(devices).put_back():
            generators.restore()
            try:
                return copied(function(copied(stand_in)))
            except Exception:  # Not every function takes made-up data.
                return None

    before, result, after = probe(), function(given), probe()
    # One with a random generator of its own never repeats itself, and so cannot be compared.
    if not same_leaves(before, after) and (same_leaves(after, again := probe()) or same_leaves(again, probe())):
        refuse(
            [
                f"What {name} gives for a sample depends on the samples before it, so one item can move the "
                "gradients of many. Keep no running statistic or queue in it: take such values from public data."
            ]
        )
    return result


@dataclass(frozen=True)
class _StatelessCollate:
    func: Collate

    @property
    def __name__(self) -> str:
        return getattr(self.func, "__name__", type(self.func).__name__)

    def __call__(self, samples: list[Any]) -> Any:
        if is_dry_run() or not samples:
            return self.func(samples)
        name = f"the collate function at {definition(self.func)}"
        return call_statelessly(self.func, samples, [blank(samples[0])], name)


def stateless(collate_fn: Collate) -> Collate:
    """The same collate function, which refuses to go on once a call has changed it."""
    return collate_fn if stacks(collate_fn) else _StatelessCollate(collate_fn)
