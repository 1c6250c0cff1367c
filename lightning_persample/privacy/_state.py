"""The state of private training that outlives a fit: what was spent, the bound, and the latest statistics."""

from dataclasses import replace
from os import PathLike
from typing import Any

from torch import Tensor

from lightning_persample.privacy._clipping import CLIPPERS
from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy._histogram import NormCounter, NormStatistics, Window
from lightning_persample.privacy._mechanism import Mechanism
from lightning_persample.privacy._settings import PrivacySettings, check_noise_fits, check_non_negative, check_positive
from lightning_persample.privacy.accounting._budget import Budget
from lightning_persample.privacy.accounting._ledger import VERSION, check_version, reading_ledger
from lightning_persample.privacy.reporting._history import History
from lightning_persample.privacy.reporting._report import PrivacyReport

Earlier = PrivacyReport | PathLike | str
"""An earlier run: its report, its checkpoint or its run folder."""


class PrivacyState:
    """What goes into a checkpoint, and from one fit of a callback to the next."""

    def __init__(self, settings: PrivacySettings, continues: Earlier | None = None) -> None:
        self.settings = settings
        self.budget = Budget(settings)
        self.history = History()
        if continues is not None:
            earlier = _report_of(continues, settings.delta)
            self.budget.ledger, self.history = earlier._ledger(), History.from_report(earlier)
        self._give_unit(self.history, self.budget.steps)
        self.continued_steps = self.budget.steps
        self.clipper = CLIPPERS[settings.clipping](settings.max_grad_norm)
        self.in_a_fit = False
        self._noisy = Window(settings.max_grad_norm, private=True)
        self._exact = Window(settings.max_grad_norm, private=False)

    def __getstate__(self) -> dict[str, Any]:
        # A copy must not carry exact counts.
        return self.__dict__ | {"in_a_fit": False, "_exact": Window(self._exact.center, private=False)}

    @property
    def histogram(self) -> NormCounter:
        return NormCounter(self._noisy.center, self.settings.noisy_counts, self.settings.statistics == "exact")

    def record(self, mechanism: Mechanism, counts: Tensor, *, method: str) -> None:
        """Post-process a step that the budget has spent: describe it, keep its `counts`, and adapt the bound.

        `method` is `"graph"` or `"loop"`: that of the step's fixed made-up sample, which is public.
        """
        self.history.record(self.budget, bound=mechanism.clipper.bound, method=method, on_accelerator=not counts.is_cpu)
        histogram, size, noise = mechanism.histogram, mechanism.sampler.expected_size, mechanism.noise.multiplier
        noisy, exact = histogram.halves(counts)
        if histogram.exact:
            self._exact.push(exact, size, 0.0, noise)
        if histogram.noisy:
            self._noisy.push(noisy, size, histogram.split(noise)[1], noise)
        self.clipper = self.clipper.after(self._noisy, self.settings)

    def statistics(self) -> NormStatistics | None:
        window = {"private": self._noisy, "exact": self._exact}.get(self.settings.statistics)
        return window.statistics(self.clipper.bound) if window else None

    def report(self) -> PrivacyReport:
        return self.history.report(self.budget, self.clipper.bound)

    def state_dict(self) -> dict[str, Any]:
        adaptive = {"bound": self.clipper.bound, **self._noisy.state_dict()} if self.clipper.adapts else None
        history = self.history.state_dict()
        return {"version": VERSION, **self.budget.state_dict(), "history": history, "adaptive": adaptive}

    def load_state_dict(self, state: Any) -> None:
        clipper, noisy = self.clipper, self._noisy
        with reading_ledger():
            check_version(state)
            budget = Budget.from_state_dict(self.settings, state)
            history = History.from_state_dict(state["history"], state["version"])
            if state["adaptive"] is not None and clipper.adapts:
                clipper = replace(clipper, bound=check_positive("bound", state["adaptive"]["bound"]))
                noisy = Window.from_state_dict(state["adaptive"])
        self._give_unit(history, budget.steps)
        if not self.budget.spent_more_than(budget):
            self.budget.ledger, self.budget.plan, self.history = budget.ledger, budget.plan, history
        self.clipper, self._noisy = clipper, noisy
        if noisy.center != self._exact.center:
            self._exact = Window(noisy.center, private=False)

    def _give_unit(self, history: History, steps: int) -> None:
        """One ledger is about one unit: what bounds a row does not bound a group, nor the other way round."""
        grouped = self.settings.grouped
        if steps and history.grouped != grouped:
            earlier, now = ("without", "has") if grouped else ("with", "has no")
            raise PrivacyError(
                f"The {steps} earlier steps were taken {earlier} group_by, but this run {now} group_by, so no one "
                "epsilon covers both. Keep group_by as it was. If the earlier data has no person in common with this, "
                "load the weights alone."
            )
        default = "group" if grouped else "item"
        history.unit, history.grouped = self.settings.unit or (history.unit if steps else default), grouped


def _report_of(earlier: Earlier, delta: float) -> PrivacyReport:
    if isinstance(earlier, PrivacyReport):
        return earlier
    if isinstance(earlier, (str, PathLike)):
        return PrivacyReport.load(earlier, delta=delta)
    raise TypeError(
        f"continues must be a PrivacyReport, or the path of a checkpoint or run folder, found {type(earlier).__name__}."
    )


class Accounted:
    """What `PrivateTraining` and `DifferentialPrivacy` show of their state."""

    _state: PrivacyState

    @property
    def epsilon(self) -> float:
        """What all steps so far have spent, at `delta`."""
        return self._state.budget.epsilon

    @property
    def steps(self) -> int:
        """The steps in the ledger, over all fits and resumes."""
        return self._state.budget.steps

    @property
    def noise_multiplier(self) -> float | None:
        """The next step's multiplier. Without `target_epsilon` it can be set; with it, it is None until planned."""
        return self._state.budget.noise_multiplier

    @noise_multiplier.setter
    def noise_multiplier(self, value: float) -> None:
        check_noise_fits(check_non_negative("noise_multiplier", value), self.max_grad_norm)
        self._state.budget.noise_multiplier = value

    @property
    def max_grad_norm(self) -> float:
        """The next step's bound. It can be set, and adaptive clipping then goes on from the new value."""
        return self._state.clipper.bound

    @max_grad_norm.setter
    def max_grad_norm(self, value: float) -> None:
        bound = check_positive("max_grad_norm", value)
        check_noise_fits(self.noise_multiplier or 0.0, bound)
        self._state.clipper = replace(self._state.clipper, bound=bound)

    def report(self) -> PrivacyReport:
        """The guarantee, how it was obtained and what it does not cover. It prints as a paragraph."""
        return self._state.report()

    def state_dict(self) -> dict[str, Any]:
        """The ledger and what goes with it, in plain types. The report lists what epsilon leaves out of it."""
        return self._state.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the stored state, but keep the ledger that has spent more. Damaged state changes nothing."""
        self._state.load_state_dict(state_dict)
