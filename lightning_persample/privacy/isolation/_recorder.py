"""Making forward passes under a watch or a trace, in a way that can be repeated."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_persample.data._micro_batches import NOT_COLLATED, collate, stacks
from lightning_persample.data._samples import copied
from lightning_persample.gradients._graph import CheckedGraph
from lightning_persample.gradients._objective import Objective, dry_run
from lightning_persample.gradients.check._fixed_randomness import USUAL_LEVEL
from lightning_persample.gradients.check._sandbox import sandbox
from lightning_persample.gradients.graph._forward import Forward, run_forward
from lightning_persample.gradients.trace._call import Call
from lightning_persample.gradients.trace._collation import UNEXPLAINED, Collation
from lightning_persample.gradients.trace._reads import Read
from lightning_persample.gradients.trace._tracer import Trace
from lightning_persample.gradients.trace._values import Memory
from lightning_persample.model._generators import GeneratorStates
from lightning_persample.model._index import ModelIndex
from lightning_persample.model._snapshot import untouched


@dataclass
class RecordedPass:
    """One forward pass over a micro-batch, with what its watch or its trace saw."""

    samples: Sequence[Any]
    generators: GeneratorStates  # From before the samples were collated alone.
    generators_in_step: GeneratorStates
    call: Call
    forward: Forward | None
    trace: Trace | None
    drew_in_python: bool

    @property
    def key(self) -> Hashable:
        """Equal for two passes of which one trace covers both."""
        return self.call.structure, self.drew_in_python

    @property
    def has_untraced_draws(self) -> bool:
        """Whether it made random draws of which a trace cannot tell whose they are."""
        return self.drew_in_python or self.call.watch.coins or bool(self.trace and self.trace.loose_draws)


@dataclass(frozen=True)
class Recorder:
    """Makes passes of one objective. `placements` remembers how a collate function that draws lays out its rows."""

    objective: Objective
    graph: CheckedGraph
    memory: Memory
    placements: dict[bool, list[Any]]

    def run(
        self,
        samples: Sequence[Any],
        batch: Any = NOT_COLLATED,
        *,
        start: GeneratorStates | None = None,
        traced: bool = False,
        replies: Sequence[Read] = (),
        backward: bool = False,
    ) -> RecordedPass:
        """A pass from the generators' present state, or from `start`. `backward` traces custom backward code too."""
        objective = self.objective
        if batch is NOT_COLLATED:
            batch = collate(objective.collate_fn, list(map(copied, samples)))
        if start is not None:
            start.restore()
        start = start or generators_of(objective)
        collation = self._collation(samples, batch, start)
        generators = start if stacks(objective.collate_fn) else generators_of(objective)
        if traced:
            call = Call.tracing(self.memory, collation, objective)
        else:
            call = Call.watching(self.memory, collation, replies)
        watched = self.graph.objective(call.watched(objective))
        forward = run_forward(watched, ModelIndex.of(objective.model), batch, len(samples), watched=True)
        drew, trace = generators.drew_outside_torch(), call.trace(forward.loss, backward=backward)
        return RecordedPass(samples, start, generators, call, forward, trace, drew)

    def dry(self, samples: Sequence[Any], start: GeneratorStates | None = None, **options: Any) -> RecordedPass:
        """A pass that changes nothing, and whose graph is not kept."""
        with dry_run(), untouched(self.objective.model):
            recorded = self.run(samples, start=start, backward=True, **options)
        recorded.forward = None
        return recorded

    def _collation(self, samples: Sequence[Any], batch: Any, before: GeneratorStates) -> Collation:
        with dry_run():
            collation = Collation.of(self.objective.collate_fn, samples, batch)
        if UNEXPLAINED in collation.accounts and before.drew():
            if collation.ragged not in self.placements:
                with sandbox(self.objective, USUAL_LEVEL, None) as fixed:
                    self.placements[collation.ragged] = fixed.collation(samples)[1].accounts
            collation.rewrite(self.placements[collation.ragged])
        return collation


def generators_of(objective: Objective) -> GeneratorStates:
    """The present state of the generators that a call of this objective can draw from."""
    return GeneratorStates(ModelIndex.of(objective.model).devices)
