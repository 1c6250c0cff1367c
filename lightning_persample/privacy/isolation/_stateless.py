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

_KEPT_SAMPLES = 2


def call_statelessly(
    function: Callable[[Any], Any], given: Any, stand_ins: Sequence[Any], name: str, devices: Sequence[Any] = ()
) -> Any:
    """`function(given)`, refused if it changes what the function makes of `stand_ins`.

    Each of them is made up, or has been through the function already. So it leaves no state that hides another's.
    """
    generators = GeneratorStates(devices)

    def result_for(stand_in: Any) -> Any:
        with GeneratorStates(devices).put_back():
            generators.restore()
            try:
                return copied(function(copied(stand_in)))
            except Exception:  # Not every function takes made-up data.
                return None

    def probe() -> list[Any]:
        return list(map(result_for, stand_ins))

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


@dataclass(eq=False)
class _StatelessCollate:
    func: Collate
    latest: list[Any] | None = None  # A few samples of the last call.

    @property
    def __name__(self) -> str:
        return getattr(self.func, "__name__", type(self.func).__name__)

    def __call__(self, samples: list[Any]) -> Any:
        if is_dry_run() or not samples:
            return self.func(samples)
        if self.latest is None and len(samples) > 1:
            with GeneratorStates().put_back():
                self([copied(samples[0])])
        name = f"the collate function at {definition(self.func)}"
        stand_ins = [[blank(samples[0], varied=True)], self.latest or [blank(samples[0])]]
        latest, batch = copied(samples[:_KEPT_SAMPLES]), call_statelessly(self.func, samples, stand_ins, name)
        self.latest = latest
        return batch


def stateless(collate_fn: Collate) -> Collate:
    """The same collate function, which refuses to go on once a call has changed it."""
    return collate_fn if stacks(collate_fn) else _StatelessCollate(collate_fn)
