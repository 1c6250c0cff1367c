"""The state of private training that outlives a fit: what was spent, the bound, and the latest statistics."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

from torch import Tensor

from lightning_persample.data._groups import Groups
from lightning_persample.privacy._grouping import UNNAMED, Grouping, refuse_another_unit, refuse_other_groups
from lightning_persample.privacy._histogram import NormCounter, NormStatistics, Window
from lightning_persample.privacy._mechanism import Mechanism
from lightning_persample.privacy._settings import PrivacySettings, check_noise_fits, check_non_negative, check_positive
from lightning_persample.privacy.accounting._budget import Budget
from lightning_persample.privacy.accounting._ledger import VERSION, Ledger, check_state, checksum, reading_ledger
from lightning_persample.privacy.reporting._history import History
from lightning_persample.privacy.reporting._report import PrivacyReport
from lightning_persample.privacy.reporting._stored import is_from_opacus, report_of_opacus
from lightning_persample.privacy.study._fit import FitShare

Earlier = PrivacyReport | PathLike | str | Mapping[str, Any]
"""An earlier run: its report, its checkpoint, its run folder, or the `state_dict()` of its Opacus accountant."""


class PrivacyState:
    """What goes into a checkpoint, and from one fit of a callback to the next."""

    def __init__(self, settings: PrivacySettings, continues: Earlier | None = None) -> None:
        self.settings = settings
        self.budget = Budget(settings) if settings.budget is None else FitShare(settings)
        self.history = History(notes=[self.budget.note] if isinstance(self.budget, FitShare) else [])
        # The groups of steps that came from elsewhere, and their unit, until this run's groups are seen to match.
        self._unconfirmed: tuple[str, Grouping] | None = None
        if continues is not None:
            if settings.budget is not None:
                raise ValueError(
                    "A budget counts all its fits together, so leave out continues=. Count a run that did not draw on "
                    "it with budget.record."
                )
            earlier = _report_of(continues, settings.delta)
            self.budget.ledger, self.history = earlier._ledger(), History.from_report(earlier)
            self._unconfirmed = _grouping_in(self.history, self.budget)
        self._give_unit(self.history, self.budget.steps)
        self.continued_steps = self.budget.steps
        self.clipper = settings.clipper()
        self.in_a_fit = False
        self._noisy = Window(settings.max_grad_norm, private=True)
        self._exact = Window(settings.max_grad_norm, private=False)

    def __getstate__(self) -> dict[str, Any]:
        # A copy must not carry exact counts.
        return self.__dict__ | {"in_a_fit": False, "_exact": Window(self._exact.center, private=False)}

    @property
    def histogram(self) -> NormCounter:
        return NormCounter(self._noisy.center, self.settings.noisy_counts, self.settings.statistics == "exact")

    @property
    def all_steps(self) -> int:
        """The steps in the ledger, and those that a resume went back on."""
        return self.budget.steps + self.history.discarded.steps

    def use_groups(self, groups: Groups | None) -> None:
        """The coming steps are on these groups. Refuse them unless the earlier steps' epsilon is about the same."""
        if groups is not None:
            self._confirm(self._unconfirmed, groups)
            self._unconfirmed, self.history.grouping = None, Grouping.of(groups)

    def _confirm(self, earlier: tuple[str, Grouping] | None, groups: Groups) -> None:
        if earlier is not None:
            refuse_other_groups(self.settings, *earlier, Grouping.of(groups))

    def add_later_steps(self, later: Ledger, *, chosen: bool) -> None:
        """Take in the steps that followed the checkpoint which has just been loaded."""
        self.budget.ledger = self.history.with_later_steps(self.budget.ledger, later, chosen=chosen)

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
        self.budget.follow_schedule()

    def statistics(self) -> NormStatistics | None:
        window = {"private": self._noisy, "exact": self._exact}.get(self.settings.statistics)
        return window.statistics(self.clipper.bound) if window else None

    def report(self) -> PrivacyReport:
        return self.history.report(self.budget, self.clipper.bound)

    def state_dict(self) -> dict[str, Any]:
        adaptive = {"bound": self.clipper.bound, **self._noisy.state_dict()} if self.clipper.adapts else None
        state = {"version": VERSION, **self.budget.state_dict(), "history": self.history.state_dict()}
        return state | {"adaptive": adaptive, "scheduled": self._scheduled(), "checksum": checksum(state)}

    def _scheduled(self) -> dict[str, list[float]]:
        """The first and the current value of each setting that has been changed since the run was set up."""
        now = {"noise_multiplier": self.budget.noise_multiplier, "max_grad_norm": self.clipper.bound}
        pairs: dict[str, Any] = {name: [getattr(self.settings, name), value] for name, value in now.items()}
        if self.clipper.adapts:
            del pairs["max_grad_norm"]
        return {name: pair for name, pair in pairs.items() if pair[0] not in (None, pair[1])}

    def state_dict_for_chosen(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The state for an earlier checkpoint of this run, which was chosen by comparing it with later ones."""
        state, step = self.state_dict(), stored["history"].get("weights_step") or stored["ledger"]["steps"]
        state["history"] |= {"weights_step": step, "weights_hash": None}
        return state | {"adaptive": stored["adaptive"], "scheduled": stored.get("scheduled", {})}

    def load_state_dict(self, state: Any, groups: Groups | None = None, *, own: bool = False) -> None:
        """`groups` are this run's, if they are known yet. An `own` state comes from a copy of this one in a rank."""
        clipper, noisy = self.clipper, self._noisy
        with reading_ledger():
            check_state(state)
            budget = Budget.from_state_dict(self.settings, state)
            history = History.from_state_dict(state["history"], state["version"])
            if state["adaptive"] is not None and clipper.adapts:
                clipper = replace(clipper, bound=check_positive("bound", state["adaptive"]["bound"]))
                noisy = Window.from_state_dict(state["adaptive"])
            self.budget.check_continues(state, budget.steps)
            scheduled = _read_scheduled(state["scheduled"] if state["version"] >= 3 else {}, self.settings)
        earlier = None if own else _grouping_in(history, budget)
        self._give_unit(history, budget.steps)
        if groups is not None:
            self._confirm(earlier, groups)
        if not self.budget.spent_more_than(budget):
            if self.budget.steps == budget.steps and self.history.discarded.steps > history.discarded.steps:
                history.discarded = self.history.discarded
            history.notes = list(dict.fromkeys([*history.notes, *self.history.notes]))
            self.budget.take_over(budget, state)
            self.history = history
        self._unconfirmed, self.clipper, self._noisy = earlier or self._unconfirmed, clipper, noisy
        if "noise_multiplier" in scheduled:
            self.budget.noise_multiplier = scheduled["noise_multiplier"]
        if "max_grad_norm" in scheduled and not clipper.adapts:
            self.clipper = replace(clipper, bound=scheduled["max_grad_norm"])
        if noisy.center != self._exact.center:
            self._exact = Window(noisy.center, private=False)
        self.use_groups(groups)

    def _give_unit(self, history: History, steps: int) -> None:
        grouped = self.settings.grouped
        if steps:
            refuse_another_unit(self.settings, steps, grouped=history.grouped, unit=history.unit)
        default = UNNAMED if grouped else "item"
        history.unit, history.grouped = self.settings.unit or (history.unit if steps else default), grouped


def _grouping_in(history: History, budget: Budget) -> tuple[str, Grouping] | None:
    grouping = history.earlier_grouping(budget.plan) if budget.steps else None
    return None if grouping is None else (history.unit, grouping)


def _read_scheduled(stored: Any, settings: PrivacySettings) -> dict[str, float]:
    """The scheduled values to go on with. A run that is set up with another first value means to use that."""
    checks = {"noise_multiplier": check_non_negative, "max_grad_norm": check_positive}
    pairs = {name: [checks[name](name, value) for value in pair] for name, pair in dict(stored).items()}
    return {name: now for name, (first, now) in pairs.items() if first == getattr(settings, name)}


def _report_of(earlier: Earlier, delta: float) -> PrivacyReport:
    if isinstance(earlier, PrivacyReport):
        return earlier
    if isinstance(earlier, (str, PathLike)):
        return PrivacyReport.load(earlier, delta=delta)
    if is_from_opacus(earlier):
        return report_of_opacus(earlier, delta)
    raise TypeError(
        "continues must be a PrivacyReport, the path of a checkpoint or run folder, or an Opacus accountant's "
        f"state_dict(), found {type(earlier).__name__}."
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
