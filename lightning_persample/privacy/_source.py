"""The source of a private step's per-sample gradients, each a function of its own unit alone."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from lightning_persample.data._group_batches import RowByRow
from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.data._made_up import Fill, made_up_sample
from lightning_persample.data._micro_batches import MicroBatch, collate
from lightning_persample.data._signature import taken_apart
from lightning_persample.data._units import Units, cut_from_stack, one_unit
from lightning_persample.gradients._caller import Caller, start_lazy_layers
from lightning_persample.gradients._errors import MethodError, SamplesMixError
from lightning_persample.gradients._memory import without_collections
from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients._runner import Runner
from lightning_persample.gradients.forms._micro_batch import MicroBatchGradients
from lightning_persample.gradients.loop._changes import Change
from lightning_persample.gradients.recording._recording import Recording, Style, record
from lightning_persample.privacy._errors import PrivacyError, refuse
from lightning_persample.privacy._execution import Execution
from lightning_persample.privacy._kept_state import KeptState, model_problems, refuse_batch_norm, tables_in
from lightning_persample.privacy._large_groups import group_size_problems
from lightning_persample.privacy._padding import padding_rows
from lightning_persample.privacy._poisson_loader import PoissonLoader
from lightning_persample.privacy._side_effects import SideEffects, Varying, sort_out, varying_in

Watch = Callable[[Callable[[], bool]], bool]
"""Makes the fixed call that it is given, and says whether that would be the same in the draw's later batches.

The call returns whether every sample takes the same path through the step.
"""


def alike(call: Callable[[], object]) -> bool:
    call()
    return True


class GradientSource:
    """For one loader. Call `check` first, and then `gradients` within `batch` for each batch.

    Attributes:
        method: `"graph"` or `"loop"`: how the fixed made-up sample ran in the latest batch, which is public.
        effects: Those of the latest batch's fixed call.
        padding_rows: By parameter name, the row that is zeroed in each released gradient.
    """

    def __init__(self, loader: PoissonLoader, execution: Execution, by_parameter: bool) -> None:
        self._loader, grouped = loader, loader.groups is not None
        self.runner = Runner(
            execution.method,
            sizing=loader.sizing(),
            by_parameter=by_parameter,
            grouped=grouped,
            compile=execution.compile,
        )
        self.method, self.effects = "loop", SideEffects()
        self.metrics: list[Any] = []
        self.padding_rows: dict[str, int] = {}
        self._tables: set[str] = set()
        self._calls = -1  # in the latest forward pass
        self._varying: dict[frozenset[Hashable], Varying] = {}

    @without_collections()
    def check(self, objective: Objective, samples: list[Any]) -> None:
        """Learn the shapes of these fixed items, and try the loss on made-up ones. It raises what is wrong."""
        runner = self.runner
        start_lazy_layers(objective, self._loader.placeholder, 1)
        caller = Caller(objective, private=True)
        signature, example = runner.shapes.learn(caller, samples)
        runner.example, self._signature = made_up_sample(example, Fill.VARIED), signature
        self._state = KeptState(signature, runner.remarks)
        with _refusing(), runner.batch(caller):
            if (padded := runner.shapes.bucket_of(signature)) is not None and runner.asked != "loop":
                self._signature = (
                    padded if record(caller, padded, backward=lambda _: False).error is None else signature
                )
            if self._rehearse(caller).error is not None:  # A real item shows whether the loss itself is at fault.
                list(runner.gradients([one_unit(0, caller.collate([example]), 1)]))
            self._state.try_outliers(caller, runner.example)
            self.padding_rows = padding_rows(objective.model, partial(_try_loss, caller, runner.example, 1))
            groups = self._loader.groups
            if (
                groups is not None
                and not self._loader.singly
                and (rows := int(groups.sizes.max())) > self._loader.max_count
            ):
                refuse(group_size_problems(rows, caller.device, partial(_try_loss, caller, runner.example)))

    @contextmanager
    def batch(self, objective: Objective, watch: Watch = alike) -> Iterator[bool]:
        """Make the fixed call through `watch`, and give its result. Meanwhile, change nothing that the loss sees."""
        caller = Caller(objective, private=True)
        with _refusing(), self.runner.batch(caller):
            yield watch(lambda: not self._rehearse(caller).tape.answers and self.method == "graph")

    def gradients(self, batches: list[LogicalBatch], layout: dict[Hashable, int]) -> Iterator[MicroBatchGradients]:
        """Those of these units, a few at a time, each with its values for `layout`. Drop each before the next."""
        self.runner.layout = layout
        micros = (micro for batch in batches for micro in batch.drain())
        return self.runner.gradients(units for micro in micros for units in self._units(micro))

    def _units(self, micro: MicroBatch) -> Iterator[Units | list[Units]]:
        if isinstance(micro, RowByRow):
            yield [units for piece in micro.pieces for units in self._units(piece)]  # type: ignore[misc]
        else:
            yield from (
                cut_from_stack(micro)
                if self._loader.stacks
                else [one_unit(micro.positions[0], micro.batch, len(micro.positions))]
            )

    def _rehearse(self, caller: Caller) -> Recording:
        runner, signature, model = self.runner, self._signature, caller.objective.model
        self.metrics = caller.state.reach.metrics
        recording, style = runner.programs.fixed(signature, replayed=runner.asked != "loop")
        refuse_batch_norm(model, recording)
        refuse(model_problems(model, recording.effects.changes, from_data=False))
        expected: dict[str, Any] = {}
        caller.inspect = lambda call: refuse_batch_norm(model, call) if isinstance(call, Recording) else None
        self.method, self.effects = "loop", SideEffects()
        if recording.error is None:
            obstacle = None
            if runner.asked != "loop":
                entry = runner.programs.adopt(signature, recording, style).entry
                obstacle, runner.unrecordable = entry.obstacle, bool(entry.obstacle) and not entry.program.answers
                runner.prepare(signature, entry)
                self.method = "graph" if obstacle is None and style.opaque else "loop"
            varying = self._varying_in(caller, recording, style)
            self.effects = effects = sort_out(caller, signature, recording, style, varying, loop=self.method == "loop")
            self._tables.update(map(caller.state.name, tables := tables_in(recording)))
            self._state.judge(caller, [*effects.withheld, *effects.stored], tables, list(effects.stored))
            expected = {caller.state.name(change): change.after for change in recording.effects.changes}
            self._remark(caller, recording)
            if obstacle is not None:
                runner.remarks.of_obstacle(obstacle)
        caller.inspect = partial(self._inspect, caller, expected)
        return recording

    def _remark(self, caller: Caller, recording: Recording) -> None:
        runner = self.runner
        if (calls := len(recording.forward[1])) != self._calls:
            self._calls = calls
            runner.remarks.of_tape(recording.tape)
            runner.remarks.of_loss(caller, calls, runner.example, self._loader.max_count)

    def _inspect(self, caller: Caller, expected: dict[str, Any], call: Any) -> None:
        """A change that the fixed call does not make, or makes with another number, depends on the sample."""

        def is_expected(change: Change) -> bool:
            usual = expected.get(caller.state.name(change), change)
            return usual is not change and (
                type(usual) not in (int, float) or type(change.after) is not type(usual) or change.after == usual
            )

        if isinstance(call, Recording):
            refuse_batch_norm(caller.objective.model, call)
            changes, tables = call.effects.changes, tables_in(call)
        else:  # Nothing follows the values in a real call.
            changes = call.changes
            tables = [change for change in changes if caller.state.name(change) in self._tables]
        self._tables.update(map(caller.state.name, tables))
        self._state.judge(caller, [change for change in changes if not is_expected(change)], tables)

    def _varying_in(self, caller: Caller, recording: Recording, style: Style) -> Varying:
        """Found once for each set of things that the step changes and reports."""
        plain = [change for change in recording.effects.changes if change not in recording.from_sample]
        topics = frozenset([*map(caller.state.name, plain), *recording.constants])
        if topics and topics not in self._varying:
            shapes, two_rows = self.runner.shapes, None
            with suppress(RuntimeError):
                if self._loader.max_count > 1:
                    two_rows = taken_apart(caller.collate([self.runner.example] * 2), 2)[0]
            self._varying[topics] = varying_in(caller, self._signature, recording, style, two_rows, shapes.other)
        return self._varying.get(topics, Varying())


def _try_loss(caller: Caller, example: Any, rows: int) -> Any:
    """The loss of a made-up batch, or None if that fails."""
    samples = [made_up_sample(example, Fill.USUAL) for _ in range(rows)]
    with suppress(Exception), caller.calling():
        return caller.objective.evaluate(collate(caller.objective.collate_fn, samples), rows)
    return None


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (SamplesMixError, MethodError) as error:
        raise PrivacyError(str(error)) from None
