"""State through which one call of the loss changes a later one: a queue, a running mean, a count of calls.

A tensor that holds an earlier call's data is seen by the watch when it reaches a loss. Python's numbers cannot be
followed, so where a step could keep any, a fixed item is run again between its calls, and must compute the same.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lightning_persample.data._micro_batches import collate
from lightning_persample.data._samples import blank, copied, extents
from lightning_persample.gradients._objective import Objective, dry_run
from lightning_persample.gradients.graph._forward import plain_operations
from lightning_persample.gradients.trace._call import Call
from lightning_persample.gradients.trace._collation import Collation
from lightning_persample.gradients.trace._reads import Read, Use
from lightning_persample.gradients.trace._values import Memory
from lightning_persample.model._generators import GeneratorStates
from lightning_persample.model._held import Place
from lightning_persample.model._index import ModelIndex
from lightning_persample.model._snapshot import Snapshot, untouched
from lightning_persample.privacy._errors import refuse, some
from lightning_persample.privacy.isolation._recorder import generators_of

_ROUNDING = 1e-6
_REORDERING = 2**-4  # What another order of the same operations can do to a loss in half precision.


@dataclass
class _Probe:
    """What one dry run computed, and from which state of the generators."""

    call: Call
    loss: float | None
    generators: GeneratorStates
    item: Any


class KeptState:
    """Refuses a step whose calls affect each other. `items` are fixed items of the dataset.

    What is written to parameters and buffers inside `holding()` is undone.

    A loss may depend on a plain attribute that counts calls. That is put back after each call, and advances once a
    step, whatever was drawn.
    """

    def __init__(self, memory: Memory, items: Sequence[Any], holding: Callable[[], Any] = nullcontext) -> None:
        self._memory, self._items, self._holding = memory, items, holding
        self.compares = False  # Whether the step could keep Python numbers.
        self._counters: dict[Place, Any] = {}  # With their values at the start of the step.
        self._changing: list[str] = []  # The names of the plain attributes that a call changes.
        self._start: tuple[Snapshot, _Probe] | None = None
        self._signatures: set[Hashable] = set()
        self._sizes: dict[tuple[int, int], tuple[float, int]] = {}  # The range of each axis of each part of a batch.

    @contextmanager
    def first_calls(self, objective: Objective) -> Iterator[None]:
        """For the very first calls of the loss, whose fixed items could leave state that nothing later changes."""
        stand_in, first = blank(self._items[0]), None
        with suppress(Exception):  # Not every step takes made-up data.
            first = self._probe(objective, item=stand_in)
        yield
        if first is not None:
            self._compare(objective, first)

    def check(self, objective: Objective) -> None:
        """Try a few calls in a row, before the first step."""
        with untouched(objective.model) as start:
            self._counters = {}
            afterwards = []
            for item in self._items:
                self.compares |= self._call_once(objective, item).can_keep_numbers
                afterwards.append(_numbers(objective.model))
                start.restore()
            before = {place: getattr(*place, None) for place in afterwards[0]}
            moved = {at: old for at, old in before.items() if type(old) in (int, float) and old != afterwards[0][at]}
            self.compares |= bool(moved)
            self._changing = sorted({name for _, name in moved})
            counters = {
                at: old for at, old in moved.items() if len({each.get(at) for each in afterwards}) < len(afterwards)
            }
            first = self._probe(objective)
            if counters and self._after_calls(objective, first) is not None:
                self._counters = counters
                start.restore()
            if (changed := self._after_calls(objective, first)) is not None:
                self._refuse(objective, _difference(first.call, changed.call))

    def _after_calls(self, objective: Objective, first: _Probe) -> _Probe | None:
        for item in self._items[0], self._items[-1]:
            self._refuse_kept_tensors(objective, self._call_once(objective, item))
            self._put_counters_back()
        return self._changed(objective, first)

    def _call_once(self, objective: Objective, item: Any) -> Call:
        with self._holding():
            return _run(objective, self._memory, [item])[0]

    def begin_step(self) -> None:
        self._start, self._signatures = None, set()
        self._counters = {place: getattr(*place) for place in self._counters}

    def before_call(self, objective: Objective, batch: Any) -> None:
        """A batch's sizes are Python numbers too, and a step may keep the greatest or the least that it has met."""
        unusual = False
        for position, extent in enumerate(extents(batch)):
            for axis, length in enumerate(extent):
                least, most = known = self._sizes.get((position, axis), (math.inf, 0))
                self._sizes[position, axis] = min(least, length), max(most, length)
                unusual |= self._sizes[position, axis] != known
        if (self.compares or unusual) and self._start is None:
            self._start = Snapshot(objective.model, generators=False), self._probe(objective)

    def after_call(self, objective: Objective, call: Call, samples: Sequence[Any], generators: GeneratorStates) -> None:
        """Look at a real call, once what it wrote to parameters and buffers has been undone."""
        self._refuse_kept_tensors(objective, call)
        self._put_counters_back()
        self.compares |= call.can_keep_numbers
        # State in Python reaches a loss only as a number or a branch, so a call like an earlier one has met none.
        new = bool(self._signatures) and call.signature not in self._signatures
        # Alone, a sample can look up state of its own kind, so only one that is like the fixed item is let pass.
        unlike = self._start is not None and len(samples) == 1 and call.numbers != self._start[1].call.numbers
        self._signatures.add(call.signature)
        if self._start is not None and (new or unlike):
            snapshot, first = self._start
            if new:
                self._compare(objective, first)
            with untouched(objective.model):
                snapshot.restore()
                generators.restore()
                again, _ = _run(objective, self._memory.afresh(), samples, call.watch.reads)
            if again.numbers != call.numbers:
                self._refuse(objective, _difference(call, again))

    def end_batch(self, objective: Objective) -> None:
        """Calls are compared within a batch. Between two, public values such as `batch_idx` move on."""
        start, self._start, self._signatures = self._start, None, set()
        if start is not None:
            self._compare(objective, start[1])

    def end_step(self, objective: Objective) -> None:
        if self._counters:
            with untouched(objective.model):
                _run(objective, self._memory.afresh(), self._items[:1])
                self._counters = {place: getattr(*place) for place in self._counters}
            self._put_counters_back()

    def _put_counters_back(self) -> None:
        for (module, name), value in self._counters.items():
            setattr(module, name, value)

    def _probe(self, objective: Objective, like: _Probe | None = None, item: Any = None) -> _Probe:
        """Run the fixed item. `like` gives it an earlier run's draws and reads, so that rounding changes nothing."""
        with untouched(objective.model):
            generators = like.generators if like else generators_of(objective)
            generators.restore()
            replies = like.call.watch.reads if like else ()
            item = like.item if like else self._items[0] if item is None else item
            return _Probe(*_run(objective, self._memory.afresh(), [item], replies), generators, item)

    def _changed(self, objective: Objective, first: _Probe) -> _Probe | None:
        now = self._probe(objective, first)
        if now.call.signature == first.call.signature:
            return None
        # A cache may have been rebuilt, with the same values.
        tolerance = _REORDERING if now.call.in_any_order == first.call.in_any_order else _ROUNDING
        if now.loss is None or first.loss is None or now.call.numbers != first.call.numbers:
            return now
        return None if abs(now.loss - first.loss) <= tolerance * abs(first.loss) else now

    def _compare(self, objective: Objective, first: _Probe) -> None:
        if (changed := self._changed(objective, first)) is not None:
            self._refuse(objective, _difference(first.call, changed.call))

    def _refuse_kept_tensors(self, objective: Objective, call: Call) -> None:
        if (place := call.kept_use) is not None:
            self._refuse(objective, f"a tensor from an earlier call is used at {place}")

    def _refuse(self, objective: Objective, how: str) -> None:
        how += f" (each call changes {some(self._changing)})" if self._changing else ""
        refuse(
            [
                f"{type(objective.model).__name__} gives a sample a loss that depends on the samples before it, so one "
                f"item can move the gradients of many: {how}. Keep no queue, hidden state, running statistic, count "
                "of calls or random generator of your own that the loss uses: compute it from the batch, the weights, "
                "public values and the global generators alone."
            ]
        )


def _run(
    objective: Objective, memory: Memory, samples: Sequence[Any], replies: Sequence[Read] = ()
) -> tuple[Call, float | None]:
    samples = [copied(sample) for sample in samples]
    with dry_run(), GeneratorStates().put_back():
        batch = collate(objective.collate_fn, samples)
        call = Call.watching(memory, Collation.of_one(samples, batch), replies)
    with dry_run(), torch.enable_grad(), plain_operations(ModelIndex.of(objective.model)):
        loss = call.watched(objective).evaluate(batch, len(samples))
    return call, None if loss is None else float(loss.detach().sum())


def _numbers(model: nn.Module) -> dict[Place, Any]:
    """The model's plain numeric attributes. A metric's, such as its count of updates, are left out."""
    return {
        (module, name): value
        for module in ModelIndex.of(model).modules.values()
        if not any(base.__module__.startswith("torchmetrics") for base in type(module).__mro__)
        for name, value in vars(module).items()
        if type(value) in (int, float)
    }


def _difference(one: Call, other: Call) -> str:
    changed = sorted({name for name, _ in one.constants ^ other.constants})
    what = (
        f"a number given to {changed[0]} changes from call to call" if changed else "the same item takes another path"
    )
    read = next((read for read in (*one.watch.reads, *other.watch.reads) if read.use is not Use.SHOWN), None)
    return (
        f"{what}, and {read.name} reads the data into Python at {read.place}"
        if read
        else f"{what}, at {one.watch.place}"
    )
