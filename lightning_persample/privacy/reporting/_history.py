"""What the report says of earlier steps beyond the ledger. It goes with the ledger through checkpoints."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cache
from importlib.metadata import version
from typing import Any

from lightning_persample.privacy._clipping import CLIPPERS
from lightning_persample.privacy._grouping import Grouping
from lightning_persample.privacy._settings import STATISTICS_MODES, check_choice, check_count, check_positive
from lightning_persample.privacy.accounting._budget import Budget, Plan
from lightning_persample.privacy.accounting._entry import Entry
from lightning_persample.privacy.accounting._ledger import Ledger
from lightning_persample.privacy.reporting._paragraph import rounded_up
from lightning_persample.privacy.reporting._phases import Clipping, phases
from lightning_persample.privacy.reporting._report import NOT_COVERED, PrivacyReport

# From the most that is assumed to the least. Only ledgers of versions 1 and 2 hold "checked", or any comparison.
ISOLATIONS = ("checked", "loop", "traced")
COMPARISONS = ("size", "padding", "state")


@dataclass
class History:
    """Call `record` after each step that the budget has spent."""

    method: str | None = None
    graph_steps: int = 0
    unverified_steps: int = 0
    seeded: bool = False
    exact_statistics: bool = False
    fast_noise: bool = False
    statistics: str | None = None
    unit: str = "item"
    grouped: bool = False
    grouping: Grouping | None = None
    weighted: bool = False
    isolation: str | None = None
    compared: list[str] = field(default_factory=list)
    earlier_engine: bool = False
    clipping: list[Clipping] = field(default_factory=list)
    raw_logs: list[str] = field(default_factory=list)
    raw_state: list[str] = field(default_factory=list)
    # What the starting weights had spent, in runs that this ledger does not continue.
    starting: Ledger = field(default_factory=Ledger)
    # Steps that were released, but that a resume went back on.
    discarded: Ledger = field(default_factory=Ledger)
    opacus_steps: int = 0
    weights_step: int | None = None
    # What else the reader must know, such as that the run is part of a study.
    notes: list[str] = field(default_factory=list)
    versions: list[str] = field(default_factory=list)
    weights_hash: str | None = None

    def begin(self, *, method: str) -> None:
        """A fit starts."""
        self.method = method
        self.versions = sorted({*self.versions, *_versions()})

    def record(self, budget: Budget, *, bound: float, method: str, on_accelerator: bool) -> None:
        """Describe the step that `budget` has just spent. `bound` is the one that it was clipped to."""
        settings, isolation = budget.settings, "traced" if method == "graph" else "loop"
        self.method = method
        self.graph_steps += method == "graph"
        self.weighted |= _is_weighted(budget.plan)
        self.seeded |= settings.seed is not None
        self.exact_statistics |= settings.statistics == "exact"
        self.fast_noise |= on_accelerator and not settings.secure_noise
        self.statistics, self.weights_hash, self.weights_step = settings.statistics, None, None
        self.isolation = min(isolation, self.isolation or isolation, key=ISOLATIONS.index)
        latest = self.clipping[-1] if self.clipping else None
        if latest is not None and latest.mode == settings.clipping and CLIPPERS[latest.mode].adapts:
            self.clipping[-1] = latest._replace(bound=bound)
        elif latest is None or (latest.mode, latest.bound) != (settings.clipping, bound):
            self.clipping.append(Clipping(budget.steps - 1, settings.clipping, bound))

    def with_later_steps(self, ledger: Ledger, later: Ledger, *, chosen: bool) -> Ledger:
        """Take in the steps that followed a checkpoint with this `ledger`, and return the ledger that covers it.

        Weights that were `chosen` by comparing them with later ones depend on those steps. Other weights do not.
        """
        if not chosen:
            self.discarded = Ledger.composed([self.discarded, later])
        elif later.steps:
            self.weights_step = self.weights_step or ledger.steps
            return ledger.extended(later.entries)
        return ledger

    def note_raw(self, *, logs: Iterable[str] = (), state: Iterable[str] = ()) -> None:
        """These keys reach a logger, or a checkpoint, without noise."""
        self.raw_logs, self.raw_state = sorted({*self.raw_logs, *logs}), sorted({*self.raw_state, *state})

    def state_dict(self) -> dict[str, Any]:
        stored = {item.name: getattr(self, item.name) for item in fields(self)}
        stored |= {name: list(value) for name, value in stored.items() if isinstance(value, list)}
        stored |= {name: value.state_dict() for name, value in stored.items() if isinstance(value, Ledger)}
        return stored | {"clipping": [*map(list, self.clipping)], "grouping": self.grouping and list(self.grouping)}

    @classmethod
    def from_state_dict(cls, state: Any, version: int) -> "History":
        counts = ("graph_steps", "unverified_steps")
        flags = ("seeded", "exact_statistics", "fast_noise")
        values: dict[str, Any] = {name: check_count(name, state[name], least=0) for name in counts}
        values |= {name: check_choice(name, state[name], (False, True)) for name in flags}
        history = cls(method=check_choice("method", state["method"], (None, "graph", "loop")), **values)
        if version == 1:  # Its release had no trace, and compared values alone.
            if history.graph_steps:
                history.isolation, history.compared = "checked", list(COMPARISONS)
            elif history.method == "loop":
                history.isolation, history.compared = "loop", ["state"]
            history.earlier_engine = history.isolation is not None
            return history
        history.statistics = check_choice("statistics", state["statistics"], (None, *STATISTICS_MODES))
        history.unit = _text("unit", state["unit"])
        for name in "grouped", "weighted":
            setattr(history, name, check_choice(name, state[name], (False, True)))
        history.isolation = check_choice("isolation", state["isolation"], (None, *ISOLATIONS))
        history.compared = [check_choice("compared", name, COMPARISONS) for name in state["compared"]]
        history.clipping = [_read_clipping(*change) for change in state["clipping"]]
        for name in "raw_logs", "raw_state", "versions":
            setattr(history, name, [_text(name, value) for value in state[name]])
        history.starting = Ledger.from_state_dict(state["starting"])
        history.weights_hash = None if state["weights_hash"] is None else _text("weights_hash", state["weights_hash"])
        if version == 2:
            history.earlier_engine = history.isolation is not None
            return history
        history.earlier_engine = check_choice("earlier_engine", state["earlier_engine"], (False, True))
        history.grouping = None if state["grouping"] is None else Grouping.read(*state["grouping"])
        history.discarded = Ledger.from_state_dict(state["discarded"])
        history.notes = [_text("notes", note) for note in state.get("notes", ())]
        history.opacus_steps = check_count("opacus_steps", state["opacus_steps"], least=0)
        if state["weights_step"] is not None:
            history.weights_step = check_count("weights_step", state["weights_step"], least=0)
        return history

    @classmethod
    def from_report(cls, report: PrivacyReport) -> "History":
        """The history of a run that continues the one in `report`."""
        changes, start = [], 0
        for phase in report.phases:
            if phase.clipping is not None and phase.max_grad_norm is not None:
                changes.append(Clipping(start, phase.clipping, phase.max_grad_norm))
            start += phase.steps
        return cls(
            method=report.method,
            graph_steps=report.graph_steps,
            unverified_steps=report.unverified_steps,
            seeded=report.seeded,
            exact_statistics=report.statistics == "exact",
            fast_noise=not report.secure_noise,
            statistics=report.statistics,
            unit=report.unit,
            grouped=report.grouped,
            grouping=None if report.grouping is None else Grouping(*report.grouping),
            discarded=Ledger(Entry(*entry) for entry in report.discarded_entries),
            opacus_steps=report.opacus_steps,
            notes=list(report.notes),
            weights_step=report.weights_step,
            weighted=report.weighted,
            isolation=report.isolation,
            compared=list(report.compared),
            earlier_engine=report.earlier_engine,
            clipping=changes,
            raw_logs=list(report.raw_logs),
            raw_state=list(report.raw_state),
            starting=report._starting_ledger(),
            versions=list(report.versions),
        )

    def earlier_grouping(self, plan: Plan | None) -> Grouping | None:
        """The groups of the steps so far. Version 2 has only their number, in its plan."""
        return self.grouping or (Grouping(plan.dataset_size) if self.grouped and plan is not None else None)

    def report(self, budget: Budget, bound: float) -> PrivacyReport:
        """The report of a live run, whose settings may have moved on since its last step."""
        settings = budget.settings
        return replace(
            self.describe(budget.ledger, budget.plan, settings.delta),
            noise_multiplier=budget.noise_multiplier,
            max_grad_norm=bound,
            clipping=settings.clipping,
            statistics="exact" if self.exact_statistics else settings.statistics,
            seeded=self.seeded or settings.seed is not None,
        )

    def describe(self, ledger: Ledger, plan: Plan | None, delta: float) -> PrivacyReport:
        """The report as far as stored state tells it."""
        spent, entries = ledger.bound(delta), ledger.entries
        latest = plan.entry() if plan else entries[-1] if entries else None
        total = Ledger.composed([self.discarded, ledger]).epsilon(delta) if self.discarded.steps else spent.epsilon
        lost = f"logs of {self.discarded.steps} steps that were lost when a checkpoint was resumed"
        notes = [f"{lost} (with them, epsilon is {rounded_up(total)})"] if self.discarded.steps else []
        if self.earlier_engine or self.opacus_steps or (ledger.steps and self.isolation is None):
            notes.append("attacks on the floating-point noise of steps that an earlier release or another library took")
        grouping = self.earlier_grouping(plan)
        return PrivacyReport(
            not_covered=(*notes, *NOT_COVERED),
            total_epsilon=total,
            discarded_entries=_plain(self.discarded),
            weights_step=self.weights_step,
            opacus_steps=self.opacus_steps,
            notes=tuple(self.notes),
            grouping=None if grouping is None else tuple(grouping),
            epsilon=spent.epsilon,
            delta=delta,
            steps=ledger.steps,
            noise_multiplier=latest.noise_multiplier if latest else None,
            sample_rate=latest.sample_rate if latest else None,
            dataset_size=plan.dataset_size if plan else None,
            max_grad_norm=self.clipping[-1].bound if self.clipping else None,
            clipping=self.clipping[-1].mode if self.clipping else None,
            method=self.method,
            statistics="exact" if self.exact_statistics else self.statistics,
            seeded=self.seeded,
            secure_noise=not self.fast_noise,
            graph_steps=self.graph_steps,
            unverified_steps=self.unverified_steps,
            entries=_plain(ledger),
            bands=latest.bands if latest else 1,
            accountant=spent.source,
            unit=self.unit,
            grouped=self.grouped,
            weighted=self.weighted or _is_weighted(plan),
            isolation=self.isolation,
            compared=tuple(self.compared),
            earlier_engine=self.earlier_engine,
            phases=phases(entries, self.clipping),
            raw_logs=tuple(self.raw_logs),
            raw_state=tuple(self.raw_state),
            starting_entries=_plain(self.starting),
            starting_epsilon=self.starting.epsilon(delta) if self.starting.steps else None,
            versions=tuple(self.versions),
            weights_hash=self.weights_hash,
        )


def _is_weighted(plan: Plan | None) -> bool:
    return plan is not None and plan.largest_rate is not None


def _plain(ledger: Ledger) -> tuple[tuple[Any, ...], ...]:
    return tuple(entry.plain() for entry in ledger.entries)


@cache
def _versions() -> list[str]:
    return [f"{name} {version(name)}" for name in ("lightning-persample", "torch", "lightning", "dp-accounting")]


def _read_clipping(start: Any, mode: Any, bound: Any) -> Clipping:
    return Clipping(
        check_count("start", start, least=0),
        check_choice("clipping", mode, tuple(CLIPPERS)),
        check_positive("max_grad_norm", bound),
    )


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, got {value!r}.")
    return value
