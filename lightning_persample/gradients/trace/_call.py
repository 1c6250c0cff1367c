"""One call of the loss under a watch or a trace."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients.trace._collation import Collation
from lightning_persample.gradients.trace._reads import Read, Use
from lightning_persample.gradients.trace._tracer import Trace, Tracer
from lightning_persample.gradients.trace._values import DATA, KEPT, Memory, Value
from lightning_persample.gradients.trace._watch import Watch


class Call:
    """Run `watched(objective)` once, on the batch that `collation` describes, and then read the rest."""

    def __init__(self, collation: Collation, watch: Watch) -> None:
        self.collation, self.watch = collation, watch
        self.loss: Value | None = None

    @classmethod
    def watching(cls, memory: Memory, collation: Collation, replies: Sequence[Read] = ()) -> "Call":
        return cls(collation, Watch(memory, collation, replies))

    @classmethod
    def tracing(cls, memory: Memory, collation: Collation, objective: Objective) -> "Call":
        return cls(collation, Tracer(memory, collation, objective.collate_fn))

    def watched(self, objective: Objective) -> Objective:
        def loss(batch: Any, count: int) -> Tensor | None:
            self.watch.begin()
            with self.watch:
                result = objective.loss(batch, count)
            self.loss = self.watch.value_of(result) if isinstance(result, Tensor) else None
            return result

        return replace(objective, loss=loss)

    @property
    def steering_reads(self) -> list[Read]:
        """The reads that can have changed the loss: those before it, and those that choose what is returned.

        A choice among losses that are computed alike, as by Python's `max`, leaves no mark on the structure. So where
        the loss has such a twin, later reads count too.
        """
        twins = self.loss is not None and self.watch.reads and self.watch.scalars.count(self.loss.structure) > 1
        end = math.inf if twins else self.loss.order if self.loss else 0
        return [
            read
            for read in self.watch.reads
            if read.use is Use.STEERS or (read.use is Use.UNKNOWN and read.order < end)
        ]

    @property
    def harmless_reads(self) -> list[Read]:
        """The others. They are harmless for as long as the step goes on to return the same loss."""
        steering = self.steering_reads
        return [read for read in self.watch.reads if read not in steering]

    @property
    def structure(self) -> Hashable:
        """Equal for two calls whose data flowed in the same way, unless a trace says `this_pass_only`."""
        reads = [
            (read.place if read.about_padding else read.value.structure, read.outcome) for read in self.steering_reads
        ]
        watch = self.watch
        return self.loss and self.loss.structure, frozenset(reads), bool(watch.hooks), watch.coins, self.collation.key

    @property
    def signature(self) -> Hashable:
        """Equal for two calls that computed the same function of their tensors."""
        return self.loss and (self.loss.structure, self.loss.numbers)

    @property
    def operations(self) -> set[Hashable]:
        """The functions behind the loss, each with those that made its inputs."""
        values = self.loss.ancestry() if self.loss else ()
        return {(value.name, frozenset(each.name for each in value.inputs)) for value in values}

    @property
    def constants(self) -> set[tuple[str, Any]]:
        """The Python numbers and arrays behind the loss, each with the function that took it."""
        values = self.loss.ancestry() if self.loss else ()
        return {(value.name, constant) for value in values for constant in value.constants if constant == constant}

    @property
    def numbers(self) -> list[tuple[str, str]]:
        """What was done to the data, and with which Python numbers. Unlike the signature, no cache changes it."""
        values = self.loss.ancestry() if self.loss else ()
        chosen = (value for value in values if value.flags & DATA or "tensor" in value.name.split("_"))
        return sorted((value.name, repr(value.constants)) for value in chosen if value.name != "written")

    @property
    def in_any_order(self) -> Hashable:
        """Equal for two calls with the same operations and numbers, as when a sum takes its terms in another order."""
        values = self.loss.ancestry() if self.loss else ()
        return tuple(sorted((value.structure, repr(value.constants)) for value in values))

    @property
    def kept_use(self) -> str | None:
        """Where the loss took in a tensor that holds the data of an earlier call, or a number read from one."""
        if self.loss is None or not self.loss.flags & KEPT:
            return next((read.place for read in self.steering_reads if read.value.flags & KEPT), None)
        return next((each.constants[0] for each in self.loss.ancestry() if each.name == "kept"), "the loss")

    @property
    def python_data(self) -> bool:
        """Whether Python holds some of the data without having read a tensor's values."""
        return self.collation.python_data or self.watch.counts_data

    @property
    def can_keep_numbers(self) -> bool:
        """Whether some of the data left the watch's sight in a way that could outlast the call."""
        reads = (read for read in self.watch.reads if read.value.flags & (DATA | KEPT))
        return self.python_data or bool(self.watch.hooks) or any(read.use is not Use.SHOWN for read in reads)

    def trace(self, loss: Tensor | None, *, backward: bool) -> Trace | None:
        """What the trace found, if this call had one. `backward` runs the custom backward functions for it too."""
        if not isinstance(self.watch, Tracer):
            return None
        trace = self.watch.trace(loss, self.steering_reads)
        if backward and loss is not None:
            trace.findings += self.watch.backward_findings(loss)
        self.watch.forget_graph()
        return trace
