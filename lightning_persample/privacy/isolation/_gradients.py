"""Per-sample gradients that each depend on their own sample alone, which is what makes clipping a bound."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning_persample.data._micro_batches import MicroBatch, collate
from lightning_persample.data._samples import copied
from lightning_persample.gradients._errors import MethodError, SamplesMixError
from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients._runner import NOTHING_ALONE, Runner
from lightning_persample.gradients.forms._micro_batch import MicroBatchGradients
from lightning_persample.model._generators import GeneratorStates
from lightning_persample.model._held import HeldState, take_ownership
from lightning_persample.model._index import indexed
from lightning_persample.privacy._errors import PrivacyError, refuse
from lightning_persample.privacy.isolation._state_guard import StateGuard, state_problems
from lightning_persample.privacy.isolation._traced_passes import TracedPasses


class IsolatedGradients:
    """Gives a private step its gradients, and refuses with `PrivacyError` where samples would affect each other.

    Call `check` before the first step on a dataset. In each step call `begin_step`, `of` any number of times, and
    `end_step` before anything is released. `max_count` is the most samples that any call of the loss may get. With
    `grouped`, a gradient is that of a group of rows, which is never parted.
    """

    def __init__(
        self, objective: Objective, *, method: str, by_parameter: bool, max_count: int, grouped: bool = False
    ) -> None:
        self._passes = TracedPasses(accepts_undecided=method == "graph", max_count=max_count, undo_writes=self._undo)
        self._runner = Runner(
            objective,
            method=method,
            by_parameter=by_parameter,
            max_count=max_count,
            passes=self._passes,
            grouped=grouped,
        )
        self._max_count = max_count
        self._guard: StateGuard
        self._held: HeldState | None = None

    @property
    def method(self) -> str:
        """`"graph"` or `"loop"`."""
        return self._runner.method

    @property
    def isolation(self) -> str:
        """`"traced"`, `"checked"` or `"loop"`: how the latest step's samples are known not to affect each other."""
        return "checked" if self._passes.undecided else "traced" if self.method == "graph" else "loop"

    @property
    def compared(self) -> frozenset[str]:
        """Those of `"size"`, `"padding"` and `"state"` whose effect was ruled out by comparing values alone."""
        ways = {"size": self._passes.used, "padding": self._passes.padded, "state": self._passes.state.compares}
        return frozenset(way for way, applies in ways.items() if applies)

    @property
    def checks_passed(self) -> int:
        return self._runner.checks_passed

    @property
    def unsound(self) -> bool:
        """Whether the graph steps since the last good check have proved unsound. The fit has then been refused."""
        return self._passes.unsound

    def explain(self) -> str:
        return self._runner.explain()

    def check(self, objective: Objective, samples: Sequence[Any]) -> None:
        """Try the loss on these fixed items of the dataset, which are also kept for later dry runs."""
        runner = self._runner
        refuse(state_problems(objective.model))
        take_ownership(objective.model)
        runner.objective, self._guard = objective, StateGuard(objective, samples)
        with self._refusing(), indexed(objective.model):
            for sample in samples:  # Not as dry runs, so that a collate function which keeps state is refused.
                with GeneratorStates().put_back():
                    collate(objective.collate_fn, [copied(sample)])
            runner.start_lazy_layers(samples[0])
            self._passes.begin_fit(samples, self._guard.holding)
            with self._passes.state.first_calls(objective):
                self._guard.begin_step()  # First, since state that follows the data also makes samples mix.
                self._passes.state.check(objective)
                runner.check(samples)
            if runner.method == "loop" and runner.learns_nothing_alone(samples):
                refuse([NOTHING_ALONE])
            if runner.method == "graph" and self._max_count > 1:
                self._guard.rehearse_on_batches()

    def begin_step(self, objective: Objective) -> None:
        """The loss and the set of trainable parameters may differ from the last step's."""
        self._runner.objective = self._guard.objective = objective
        self._guard.begin_step()
        self._passes.state.begin_step()

    def of(self, micro_batches: Iterable[MicroBatch]) -> Iterator[MicroBatchGradients]:
        """The gradients of one batch's samples, a few at a time. Drop each before asking for the next."""
        with self._refusing(), self._guard.holding() as self._held:
            try:
                for micro in micro_batches:
                    yield from self._runner.parts(micro)
            finally:
                self._held = None
        self._passes.state.end_batch(self._runner.objective)

    def end_step(self) -> None:
        """Apply the writes that follow from the weights alone, such as spectral norm's."""
        self._passes.state.end_step(self._runner.objective)
        self._guard.end_step()

    def _undo(self) -> None:
        if self._held is not None:
            self._guard.verify(self._held)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (SamplesMixError, MethodError) as error:
            # A step that turns out to mix samples casts doubt on what was only compared in its earlier passes.
            self._passes.unsound |= self._passes.used and isinstance(error, SamplesMixError)
            raise PrivacyError(str(error)) from None
