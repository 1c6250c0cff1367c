"""Under privacy, a pass gives gradients by the graph method only if a trace has covered it.

Tracing is slow, so each pass is only watched. One whose structure is new is dropped, traced, compared with the loop at
its full size, and made again from the same random state.
"""

import warnings
from collections import deque
from collections.abc import Callable, Hashable, Sequence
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
from lightning_persample.gradients.check._sample_choice import pick
from lightning_persample.gradients.check._shared_draws import shares_draws
from lightning_persample.gradients.graph._forward import Forward
from lightning_persample.gradients.trace._call import Call
from lightning_persample.gradients.trace._collation import Collation
from lightning_persample.gradients.trace._findings import Finding, Kind
from lightning_persample.gradients.trace._reads import Read, Use
from lightning_persample.gradients.trace._tracer import Trace
from lightning_persample.gradients.trace._values import Memory
from lightning_persample.model._generators import GeneratorStates
from lightning_persample.model._index import ModelIndex
from lightning_persample.model._snapshot import untouched
from lightning_persample.privacy._errors import refuse
from lightning_persample.privacy.isolation._coverage import Coverage, Covered, Source
from lightning_persample.privacy.isolation._kept_state import KeptState
from lightning_persample.privacy.isolation._recorder import RecordedPass, Recorder, generators_of
from lightning_persample.privacy.isolation._steering import all_finite, steering_problem, steering_read

_TRACED_SAMPLES = 4


class TracedPasses(Passes):
    """With `accepts_undecided`, what a trace cannot decide still runs on the graph method, if its values agree.

    Attributes:
        unsound: Whether passes that went to the graph method have proved wrong.
        undecided: Whether one has gone there although its trace could not decide.
        padded: Whether one has gone there with padding in it.
    """

    refuses_mixing = True

    def __init__(self, *, accepts_undecided: bool, max_count: int, undo_writes: Callable[[], None]) -> None:
        self._accepts_undecided, self._max_count, self._undo_writes = accepts_undecided, max_count, undo_writes
        self._memory, self._coverage = Memory(), Coverage(max_count)
        self.state = KeptState(self._memory, ())
        self.unsound = self.undecided = self.padded = False
        self._needed_a_trace: deque[bool] = deque(maxlen=4)
        self._harmless_reads: list[Read] = []  # Those of the latest pass that went to the graph method.
        self._placements: dict[bool, list[Any]] = {}
        self._unfinished: tuple[Objective, Call, Sequence[Any], GeneratorStates] | None = None
        self._warned: set[str] = set()
        self._cleared: CheckedGraph | None = None  # Set once a check has let samples go to the graph method.
        self._was_alone = False
        self._unsteered: set[Hashable] = set()  # The signatures of calls on the loop that no late read has steered.

    def begin_fit(self, items: Sequence[Any], holding: Callable[[], Any]) -> None:
        """Take these fixed items of the dataset for dry runs."""
        self._coverage.items = items
        self.state = KeptState(self._memory, [items[0], *items[1:][-1:]], holding)

    def alone(self, objective: Objective, rows: Sequence[Any], batch: Any) -> Tensor | None:
        batch = collate(objective.collate_fn, rows) if batch is NOT_COLLATED else batch
        self.state.before_call(objective, batch)
        call = Call.watching(self._memory, Collation.of_one(rows, batch))
        self._unfinished = objective, call, rows, generators_of(objective)
        self._was_alone = True
        return loss_of_rows(objective, rows, batch, watched=call.watched(objective))

    def together(self, objective: Objective, graph: CheckedGraph, samples: Sequence[Any], batch: Any) -> Forward | None:
        recorder = Recorder(objective, graph, self._memory, self._placements)
        self.state.before_call(objective, batch)
        self._was_alone = False
        # Where most passes need a trace, it is cheaper to trace the real one than to make each three times.
        recorded = recorder.run(samples, batch, traced=sum(self._needed_a_trace) > 1)
        self._unfinished = objective, recorded.call, samples, recorded.generators_in_step
        covered = self._admit(recorder, recorded)
        self._needed_a_trace.append(
            not covered or covered.this_pass_only or (covered.on_graph and not covered.signatures)
        )
        if covered is None:
            recorded.forward = None
            self.finish()
            covered = self._investigate(recorder, recorded)
            if covered.on_graph and recorded.call.loss is not None:
                with dry_run(), untouched(objective.model, generators=False):
                    recorded = recorder.run(samples, start=recorded.generators, traced=covered.this_pass_only)
                covered = self._admit(recorder, recorded)
        call = recorded.call
        if call.loss is None:
            return Forward(None, len(samples), objective.trainable(), ModelIndex.of(objective.model), [], set())
        uneven = recorded.trace is not None and recorded.trace.uneven_rows and not graph.checker.plan.traced
        if covered is None or not covered.on_graph or uneven:
            return None
        covered.remember(call)
        self.used, self._harmless_reads = True, call.harmless_reads
        self.undecided |= covered.undecided
        self.padded |= call.collation.ragged or any(read.about_padding for read in call.watch.reads)
        return recorded.forward

    def finish(self) -> None:
        self._undo_writes()
        unfinished, self._unfinished = self._unfinished, None
        if unfinished is not None:
            self.state.after_call(*unfinished)
            if self._was_alone and self._cleared is not None:
                self._refuse_steering_alone(self._cleared, *unfinished)

    def check(self, objective: Objective, graph: CheckedGraph, samples: Sequence[Any]) -> None:
        recorder, items = Recorder(objective, graph, self._memory, self._placements), self._coverage.items
        few = pick(samples, objective.collate_fn, min(_TRACED_SAMPLES, self._max_count), unpadded=graph.unpadded)
        if len(few) < 2:
            return
        for item in () if self.used else (items[0], items[-1]):
            self._harmless_reads = recorder.dry([item]).call.harmless_reads or self._harmless_reads
        # The trace comes first, as it knows more of the cause.
        traced = recorder.dry(few, traced=True)
        self._refuse_steering(recorder, traced)
        if self._judge(recorder, traced).first(Kind.RARE_BRANCH):
            return
        try:
            graph.check(objective, samples)
        except Unsupported as failure:
            self.unsound = self.used and failure.compared and self._like_earlier_ones(recorder, few)
            if self.unsound:
                refuse([f"Steps that have been taken may not have kept the bound: {failure.cause}. {failure.remedy}"])
            raise
        self._look_for_shared_draws(objective, traced)
        self._cleared = graph

    def _admit(self, recorder: Recorder, recorded: RecordedPass) -> Covered | None:
        """What is known of this pass, or `None` if it needs a closer look."""
        call, trace, coverage = recorded.call, recorded.trace, self._coverage
        covered = coverage.of(recorded)
        if trace is not None and not self._is_usable(trace):
            return None
        plain = trace is not None and not (call.watch.reads or trace.custom_functions)
        if covered is None and trace is not None and plain and not coverage.needs_comparison(recorded, set()):
            covered = coverage.add(recorded, trace)
        if covered is None or not covered.on_graph:
            return covered
        if call.loss is None:
            return None if call.harmless_reads else covered
        if (covered.this_pass_only and trace is None) or coverage.is_larger(recorded):
            return None
        known = call.signature in covered.signatures or coverage.knows(coverage.varying_numbers(recorder, recorded))
        return covered if known else None

    def _investigate(self, recorder: Recorder, recorded: RecordedPass) -> Covered:
        """Trace a pass again and compare it with the loop, or raise what is wrong with it."""
        objective, graph, coverage = recorder.objective, recorder.graph, self._coverage
        self._refuse_steering(recorder, recorded)
        traced = recorder.dry(recorded.samples, recorded.generators, traced=True)
        trace = self._judge(recorder, traced)
        if traced.call.loss is None:
            return coverage.add(traced, trace)
        if (branch := trace.first(Kind.RARE_BRANCH)) is not None:
            self._warn_of(branch)
            return coverage.add(traced, trace)
        numbers = coverage.varying_numbers(recorder, traced)
        from_data = min((name for name, source in numbers if source is Source.DATA), default=None)
        if from_data is not None and not self._accepts_undecided:
            operation = f"{from_data}, whose input comes from the batch by way of Python,"
            raise undecided(Finding(Kind.UNDECIDED, operation, traced.call.watch.place))
        if coverage.needs_comparison(traced, numbers):
            if not graph.checker.plan.keys:
                graph.check(objective, traced.samples)
            graph.check_at_size(objective, traced.samples)
            self._look_for_shared_draws(objective, traced)
            coverage.note_comparison(traced, numbers)
        covered = coverage.add(traced, trace)
        covered.undecided |= from_data is not None
        covered.remember(traced.call)
        return covered

    def _is_usable(self, trace: Trace) -> bool:
        """Whether this trace leaves the graph method in use. A rare branch sends just its own pass to the loop."""
        if trace.first(Kind.RARE_BRANCH) or trace.worst is None or failure_of(trace) is None:
            return True
        return self._accepts_undecided and trace.worst.kind is Kind.UNDECIDED and not trace.first(Kind.FUNCTION_OF_SUMS)

    def _judge(self, recorder: Recorder, traced: RecordedPass) -> Trace:
        """The pass's trace, or else raise why the graph method cannot be used."""
        trace = traced.trace
        assert trace is not None
        worst, failure = trace.worst, failure_of(trace)
        if worst is None or failure is None or self._is_usable(trace):
            return trace
        if worst.kind is Kind.UNDECIDED and self._accepts_undecided:
            raise FunctionOfSums(str(trace.first(Kind.FUNCTION_OF_SUMS)), trace.sums)
        if worst.kind in (Kind.MIX, Kind.STATISTIC) and not isinstance(failure, Mixing):
            # If ordinary samples change each other, the interaction is part of the model. One half may hold a rare one.
            items = self._coverage.items
            halves = [half for half in (items[::2], items[1::2]) if len(half) > 1]
            if all(_change_each_other(recorder, half) for half in halves or [traced.samples]):
                failure = mixing(worst)
        raise failure

    def _like_earlier_ones(self, recorder: Recorder, samples: Sequence[Any]) -> bool:
        """Whether a pass over these samples would have gone to the graph method with no further look."""
        objective = recorder.objective
        with dry_run(), untouched(objective.model):
            batch = collate(objective.collate_fn, list(map(copied, samples)))
            traits = traits_of(samples, batch, stacked=stacks(objective.collate_fn))
            recorded = recorder.run(samples, batch)
        covered, forward = self._coverage.of(recorded), recorded.forward
        if covered is None or recorded.call.signature not in covered.signatures or self._coverage.is_larger(recorded):
            return False
        return forward is not None and forward.loss is not None and recorder.graph.covers(forward, traits)

    def _look_for_shared_draws(self, objective: Objective, traced: RecordedPass) -> None:
        if traced.has_untraced_draws and shares_draws(objective, traced.samples):
            raise shared_draw(f" (in the step at {traced.call.watch.place})")

    def _refuse_steering(self, recorder: Recorder, recorded: RecordedPass) -> None:
        self._refuse(
            steering_read(recorder, recorded.call, recorded.samples, recorded.generators, self._harmless_reads)
        )

    def _refuse_steering_alone(
        self, graph: CheckedGraph, objective: Objective, call: Call, rows: Sequence[Any], start: GeneratorStates
    ) -> None:
        """One rare item can send others to the loop, where a read that their batch's mean passed may stop them."""
        if call.signature in self._unsteered or all(read.use is Use.SHOWN for read in self._harmless_reads):
            return
        recorder = Recorder(objective, graph, self._memory, self._placements)
        self._refuse(steering_read(recorder, call, rows, start, self._harmless_reads))
        if all_finite(call.watch.reads):
            self._unsteered.add(call.signature)

    def _refuse(self, steering: Read | None) -> None:
        if steering is not None:
            self.unsound = self.used
            refuse([steering_problem(steering)])

    def _warn_of(self, branch: Finding) -> None:
        if branch.place not in self._warned:
            self._warned.add(branch.place)
            warnings.warn(
                f"Micro-batches for which {branch} has this outcome run on the slower loop method, where each sample "
                "takes its own branch. To keep them on the graph method, use torch.where in place of the if.",
                stacklevel=2,
            )


def _change_each_other(recorder: Recorder, samples: Sequence[Any]) -> bool:
    try:
        recorder.graph.check(recorder.objective, samples)
    except Unsupported as failure:
        return isinstance(failure, Mixing)
    return False
