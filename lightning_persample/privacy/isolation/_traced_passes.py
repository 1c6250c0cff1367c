"""Under privacy, a pass gives gradients by the graph method only if a trace has covered it.

Tracing is slow, so each pass is only watched. One whose structure is new is dropped, traced, compared with the loop at
its full size, and made again from the same random state.
"""

import math
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_persample.data._micro_batches import NOT_COLLATED, collate, stacks
from lightning_persample.data._samples import copied
from lightning_persample.gradients._errors import FunctionOfSums, Mixing, Unsupported
from lightning_persample.gradients._graph import CheckedGraph
from lightning_persample.gradients._loop import loss_of_rows
from lightning_persample.gradients._objective import Objective, dry_run
from lightning_persample.gradients._passes import Passes
from lightning_persample.gradients.check._checker import traits_of
from lightning_persample.gradients.check._diagnosis import failure_of, mixing, shared_draw, undecided
from lightning_persample.gradients.check._fixed_randomness import USUAL_LEVEL
from lightning_persample.gradients.check._sample_choice import pick
from lightning_persample.gradients.check._sandbox import sandbox
from lightning_persample.gradients.check._shared_draws import shares_draws
from lightning_persample.gradients.graph._forward import Forward, run_forward
from lightning_persample.gradients.trace._call import Call
from lightning_persample.gradients.trace._collation import UNEXPLAINED, Collation
from lightning_persample.gradients.trace._findings import Finding, Kind
from lightning_persample.gradients.trace._reads import Read, Use
from lightning_persample.gradients.trace._tracer import Trace
from lightning_persample.gradients.trace._values import Memory
from lightning_persample.model._generators import GeneratorStates
from lightning_persample.model._index import ModelIndex
from lightning_persample.model._snapshot import untouched
from lightning_persample.privacy._errors import refuse
from lightning_persample.privacy.isolation._kept_state import KeptState

_COMPARISONS = 16  # After so many at full size, only a new operation or a larger micro-batch gets another.
_REMEMBERED = 4096


@dataclass
class _Pass:
    """One forward pass over a micro-batch."""

    samples: Sequence[Any]
    generators: GeneratorStates  # From before the samples were collated alone.
    generators_in_step: GeneratorStates
    call: Call
    forward: Forward | None
    trace: Trace | None
    drew_in_python: bool

    @property
    def key(self) -> Hashable:
        return self.call.structure, self.drew_in_python


@dataclass
class _Covered:
    """What is known of the passes that have one structure."""

    on_graph: bool
    this_pass_only: bool
    undecided: bool
    signatures: dict[Hashable, Hashable] = field(default_factory=dict)  # Each with its batch's shapes.


class TracedPasses(Passes):
    """With `accepts_undecided`, what a trace cannot decide still runs on the graph method, if its values agree."""

    refuses_mixing = True

    def __init__(self, *, accepts_undecided: bool, max_count: int, undo_writes: Callable[[], None]) -> None:
        self._accepts_undecided, self._max_count, self._undo_writes = accepts_undecided, max_count, undo_writes
        self._memory = Memory()
        self.state = KeptState(self._memory, ())
        self._all_items: Sequence[Any] = ()
        self._items: Sequence[Any] = ()  # The first and the last of those.
        self._covered: dict[Hashable, _Covered] = {}
        self._operations: set[Hashable] = set()  # Those that have been compared at full size.
        self._comparisons = self._largest = 0
        self._new: deque[bool] = deque(maxlen=4)  # Whether each of the latest passes needed a trace.
        self._reads: list[Read] = []  # What the latest pass on the graph method read.
        self._placements: dict[bool, list[Any]] = {}
        self._latest: tuple[Objective, Call, Sequence[Any], GeneratorStates] | None = None
        self._warned: set[str] = set()
        self.used = False  # Whether a pass has gone to the graph method.
        self.unsound = False  # Whether such passes have proved wrong.
        self.undecided = False  # Whether one has gone there although its trace could not decide.
        self.padded = False

    def begin_fit(self, items: Sequence[Any], holding: Callable[[], Any]) -> None:
        self._all_items, self._items = items, [items[0], *items[1:][-1:]]
        self.state = KeptState(self._memory, self._items, holding)

    def alone(self, objective: Objective, rows: Sequence[Any], batch: Any) -> Tensor | None:
        self.state.before_call(objective)
        batch = collate(objective.collate_fn, rows) if batch is NOT_COLLATED else batch
        generators = _generators(objective)
        call = Call.watching(self._memory, Collation.of(objective.collate_fn, rows, batch))
        self._latest = objective, call, rows, generators
        return loss_of_rows(objective, rows, batch, watched=call.watched(objective))

    def together(self, objective: Objective, graph: CheckedGraph, samples: Sequence[Any], batch: Any) -> Forward | None:
        self.state.before_call(objective)
        attempt = self._run(objective, graph, samples, batch, traced=sum(self._new) > 1)
        self._latest = objective, attempt.call, samples, attempt.generators_in_step
        covered = self._admit(objective, graph, attempt)
        self._new.append(covered is None or covered.this_pass_only or (covered.on_graph and not covered.signatures))
        if covered is None:
            attempt.forward = None
            self.finish()
            covered = self._investigate(objective, graph, attempt)
            if covered.on_graph and attempt.call.loss is not None:
                with dry_run(), untouched(objective.model, generators=False):
                    attempt = self._run(
                        objective, graph, samples, start=attempt.generators, traced=covered.this_pass_only
                    )
                covered = self._admit(objective, graph, attempt)
        if covered is None:
            return None
        if attempt.call.loss is None:
            return Forward(None, len(samples), objective.trainable(), ModelIndex.of(objective.model), [], set())
        if not covered.on_graph or (attempt.trace and attempt.trace.uneven_rows and not graph.checker.plan.traced):
            return None
        self._remember(covered, attempt.call)
        self.used, self._reads = True, attempt.call.harmless_reads
        self.undecided |= covered.undecided
        self.padded |= attempt.call.collation.ragged or any(read.about_padding for read in attempt.call.watch.reads)
        return attempt.forward

    def finish(self) -> None:
        self._undo_writes()
        latest, self._latest = self._latest, None
        if latest is not None:
            self.state.after_call(*latest)

    def check(self, objective: Objective, graph: CheckedGraph, samples: Sequence[Any]) -> None:
        few = pick(samples, objective.collate_fn, min(4, self._max_count), unpadded=graph.unpadded)
        if len(few) < 2:
            return
        for item in () if self.used else self._items:
            self._reads = self._dry(objective, graph, [item], _generators(objective)).call.harmless_reads or self._reads
        # The trace comes first, as it knows more of the cause.
        attempt = self._dry(objective, graph, few, _generators(objective), traced=True)
        self._refuse_steering(objective, graph, attempt)
        if self._judge(objective, graph, attempt).first(Kind.RARE_BRANCH):
            return
        try:
            graph.check(objective, samples)
        except Unsupported as failure:
            self.unsound = self.used and failure.compared and self._like_earlier_ones(objective, graph, few)
            if self.unsound:
                refuse([f"Steps that have been taken may not have kept the bound: {failure.cause}. {failure.remedy}"])
            raise
        self._look_for_shared_draws(objective, few, attempt)

    def _like_earlier_ones(self, objective: Objective, graph: CheckedGraph, samples: Sequence[Any]) -> bool:
        """Whether a pass over these samples would have gone to the graph method with no further look."""
        batch = collate(objective.collate_fn, list(map(copied, samples)))
        traits = traits_of(samples, batch, stacked=stacks(objective.collate_fn))
        with dry_run(), untouched(objective.model):
            attempt = self._run(objective, graph, samples, batch)
        covered = self._covered.get(attempt.key)
        if covered is None or not covered.on_graph or attempt.forward is None or attempt.forward.loss is None:
            return False
        return attempt.call.signature in covered.signatures and graph.covers(attempt.forward, traits)

    def _run(
        self,
        objective: Objective,
        graph: CheckedGraph,
        samples: Sequence[Any],
        batch: Any = NOT_COLLATED,
        *,
        start: GeneratorStates | None = None,
        traced: bool = False,
        replies: Sequence[Read] = (),
        backward: bool = False,
    ) -> _Pass:
        batch = collate(objective.collate_fn, list(map(copied, samples))) if batch is NOT_COLLATED else batch
        if start is not None:
            start.restore()
        start = start or _generators(objective)
        collation = self._collation(objective, samples, batch, start)
        generators = start if stacks(objective.collate_fn) else _generators(objective)
        call = (
            Call.tracing(self._memory, collation, objective)
            if traced
            else Call.watching(self._memory, collation, replies)
        )
        index = ModelIndex.of(objective.model)
        forward = run_forward(graph.objective(call.watched(objective)), index, batch, len(samples), watched=True)
        drew = generators.drew_outside_torch()
        return _Pass(samples, start, generators, call, forward, call.trace(forward.loss, backward=backward), drew)

    def _dry(
        self,
        objective: Objective,
        graph: CheckedGraph,
        samples: Sequence[Any],
        generators: GeneratorStates,
        **options: Any,
    ) -> _Pass:
        """A pass that leaves no trace of itself, from this state of the generators."""
        with dry_run(), untouched(objective.model):
            attempt = self._run(objective, graph, samples, start=generators, backward=True, **options)
        attempt.forward = None
        return attempt

    def _collation(
        self, objective: Objective, samples: Sequence[Any], batch: Any, before: GeneratorStates
    ) -> Collation:
        with dry_run():
            collation = Collation.of(objective.collate_fn, samples, batch)
        if UNEXPLAINED in collation.accounts and before.drew():
            if collation.ragged not in self._placements:
                with sandbox(objective, USUAL_LEVEL, None) as fixed:
                    self._placements[collation.ragged] = fixed.collation(samples)[1].accounts
            collation.rewrite(self._placements[collation.ragged])
        return collation

    def _admit(self, objective: Objective, graph: CheckedGraph, attempt: _Pass) -> _Covered | None:
        """What is known of this pass, or `None` if it needs a closer look."""
        call, trace, covered = attempt.call, attempt.trace, self._covered.get(attempt.key)
        if trace is not None:
            if not self._passes(trace):
                return None
            routine = self._comparisons >= _COMPARISONS and not (call.watch.reads or trace.custom_functions)
            if covered is None and routine and self._kinds(attempt) <= self._operations:
                covered = self._cover(attempt.key, trace)
        if covered is None or not covered.on_graph:
            return covered
        if call.loss is None:
            return None if call.harmless_reads else covered
        if (covered.this_pass_only and trace is None) or len(attempt.samples) > self._largest:
            return None
        if call.signature in covered.signatures:
            return covered
        return None if self._unexplained(objective, graph, covered, call) - self._compared_constants() else covered

    def _passes(self, trace: Trace) -> bool:
        worst = trace.worst
        undecided = worst is not None and worst.kind is Kind.UNDECIDED and self._accepts_undecided
        rare = trace.first(Kind.RARE_BRANCH) is not None  # It runs on the loop, so the rest does not matter.
        return rare or failure_of(trace) is None or (undecided and not trace.first(Kind.FUNCTION_OF_SUMS))

    def _cover(self, key: Hashable, trace: Trace) -> _Covered:
        if len(self._covered) > _REMEMBERED:
            self._covered.clear()
        covered = _Covered(not trace.first(Kind.RARE_BRANCH), trace.this_pass_only, bool(trace.first(Kind.UNDECIDED)))
        return self._covered.setdefault(key, covered)

    def _remember(self, covered: _Covered, call: Call) -> None:
        if len(covered.signatures) > _REMEMBERED:
            covered.signatures.clear()
        covered.signatures[call.signature] = call.collation.shapes

    def _kinds(self, attempt: _Pass) -> set[Hashable]:
        trace = attempt.trace
        reads = {(read.place, read.outcome) for read in attempt.call.steering_reads}
        return {*attempt.call.operations, *reads, attempt.call.collation.key, bool(trace and trace.uneven_rows)}

    def _compared_constants(self) -> set[str]:
        done = self._comparisons >= _COMPARISONS
        return {each for each in self._operations if isinstance(each, str) and (done or each.endswith("by size"))}

    def _unexplained(self, objective: Objective, graph: CheckedGraph, covered: _Covered, call: Call) -> set[str]:
        """The functions that took a number which fixed items do not get, and which so depends on the batch."""
        constants, count, names = call.constants, call.collation.count, set[str]()
        for item in self._items if constants else ():
            public = self._dry(objective, graph, [item], _generators(objective)).call.constants
            for name, value in constants - public:
                numbers = [each for other, each in public if other == name and isinstance(each, (int, float))]
                scaled = isinstance(value, (int, float)) and any(
                    math.isclose(value, each * count) or math.isclose(value * count, each) for each in numbers
                )
                names.add(f"{name} by size" if scaled else name)
        by_data = call.collation.python_data or call.collation.shapes in covered.signatures.values()
        return {f"{name} from Python" if by_data and not name.endswith("by size") else name for name in names}

    def _investigate(self, objective: Objective, graph: CheckedGraph, attempt: _Pass) -> _Covered:
        """Trace a pass again and compare it with the loop, or raise what is wrong with it."""
        samples = attempt.samples
        self._refuse_steering(objective, graph, attempt)
        traced = self._dry(objective, graph, samples, attempt.generators, traced=True)
        trace = self._judge(objective, graph, traced)
        covered = self._covered.get(traced.key) or _Covered(True, False, False)
        rare = trace.first(Kind.RARE_BRANCH)
        if rare is not None or traced.call.loss is None:
            self._warn_of(rare if traced.call.loss is not None else None)
            return self._cover(traced.key, trace)
        unexplained = self._unexplained(objective, graph, covered, traced.call)
        if loose := sorted(name for name in unexplained if name.endswith("from Python")):
            finding = Finding(
                Kind.UNDECIDED, f"the input of {loose[0]}, which differs with the batch,", traced.call.watch.place
            )
            if not self._accepts_undecided:
                raise undecided(finding)
            trace.findings.append(finding)
        kinds = self._kinds(traced) | unexplained
        new, grown = not kinds <= self._operations, len(samples) > self._largest
        if new or grown or self._comparisons < _COMPARISONS:
            if not graph.checker.plan.keys:
                graph.check(objective, samples)
            graph.check_at_size(objective, samples)
            self._look_for_shared_draws(objective, samples, traced)
            self._comparisons += 1
            self._largest = len(samples) if new else max(self._largest, len(samples))
            self._operations |= kinds
        covered = self._cover(traced.key, trace)
        covered.undecided |= bool(loose)
        self._remember(covered, traced.call)
        return covered

    def _judge(self, objective: Objective, graph: CheckedGraph, traced: _Pass) -> Trace:
        """The pass's trace, unless that keeps it from the graph method."""
        trace = traced.trace
        assert trace is not None
        if self._passes(trace):
            return trace
        failure = failure_of(trace)
        assert failure is not None and trace.worst is not None
        if trace.worst.kind is Kind.UNDECIDED and self._accepts_undecided:
            raise FunctionOfSums(str(trace.first(Kind.FUNCTION_OF_SUMS)), trace.sums)
        if trace.worst.kind in (Kind.MIX, Kind.STATISTIC) and not isinstance(failure, Mixing):
            # If ordinary samples change each other, the interaction is part of the model. One half may hold a rare one.
            halves = [half for half in (self._all_items[::2], self._all_items[1::2]) if len(half) > 1]
            if all(self._mix(objective, graph, half) for half in halves or [traced.samples]):
                failure = mixing(trace.worst)
        raise failure

    def _mix(self, objective: Objective, graph: CheckedGraph, samples: Sequence[Any]) -> bool:
        try:
            graph.check(objective, samples)
        except Unsupported as failure:
            return isinstance(failure, Mixing)
        return False

    def _look_for_shared_draws(self, objective: Objective, samples: Sequence[Any], attempt: _Pass) -> None:
        in_python = (
            attempt.drew_in_python or attempt.call.watch.coins or bool(attempt.trace and attempt.trace.loose_draws)
        )
        if in_python and shares_draws(objective, samples):
            raise shared_draw(f" (in the step at {attempt.call.watch.place})")

    def _refuse_steering(self, objective: Objective, graph: CheckedGraph, attempt: _Pass) -> None:
        """A read after the loss was taken to be harmless. Refuse if this pass is new because of what one gave.

        The loop would not help: each other sample would then steer by its own value, and so change with this one.
        """
        earlier = {read.place for read in self._reads}
        reads = [read for read in attempt.call.watch.reads if read.place in earlier]
        if not reads or not all(math.isfinite(read.result) for read in reads if isinstance(read.result, float)):
            return
        steered = False
        with suppress(Exception):  # The old values need not fit this batch.
            own, old = (
                self._dry(objective, graph, attempt.samples, attempt.generators, replies=replies).call
                for replies in (reads, self._reads)
            )
            steered = own.signature != old.signature
        if steered:
            self.unsound = self.used
            read = next((read for read in reads if read.use is not Use.SHOWN), reads[0])
            refuse(
                [
                    f"The value that {read.name} reads from the whole batch at {read.place} decides what the step "
                    "returns, so one item can change what the others add. Decide for each sample, with torch.where on "
                    'the losses before their mean, or pass method="loop", where each sample decides for itself.'
                ]
            )

    def _warn_of(self, branch: Finding | None) -> None:
        if branch is not None and branch.place not in self._warned:
            self._warned.add(branch.place)
            warnings.warn(
                f"Micro-batches for which {branch} has this outcome run on the slower loop method, where each sample "
                "takes its own branch. To keep them on the graph method, use torch.where in place of the if.",
                stacklevel=2,
            )


def _generators(objective: Objective) -> GeneratorStates:
    return GeneratorStates({parameter.device for parameter in objective.trainable().values()})
