"""What the report says of earlier steps beyond the ledger. It goes with the ledger through checkpoints."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from lightning_persample.privacy._settings import (
    CLIPPING_MODES,
    STATISTICS_MODES,
    PrivacySettings,
    check_choice,
    check_count,
    check_positive,
)
from lightning_persample.privacy.accounting._budget import Budget
from lightning_persample.privacy.reporting._phases import Clipping, phases
from lightning_persample.privacy.reporting._report import PrivacyReport

# From the weakest evidence that samples do not affect each other to the strongest.
ISOLATIONS = ("checked", "traced", "loop")
COMPARISONS = ("size", "padding", "state")


@dataclass
class History:
    """Call `record` after each step that the budget has spent, and `note_checks` whenever a check has ended."""

    method: str | None = None
    graph_steps: int = 0
    unverified_steps: int = 0
    seeded: bool = False
    exact_statistics: bool = False
    fast_noise: bool = False
    statistics: str | None = None
    unit: str = "item"
    isolation: str | None = None
    compared: list[str] = field(default_factory=list)
    clipping: list[Clipping] = field(default_factory=list)
    # When checks run can depend on what was drawn, so these two are never stored.
    _checks_seen: int = field(default=0, repr=False)
    _steps_since_check: int = field(default=0, repr=False)

    def begin(self, *, method: str, unit: str = "item") -> None:
        """A fit starts, with a new count of passed checks. `unit` is what the report calls that which is protected."""
        self.method, self.unit, self._checks_seen = method, unit, 0

    def note_checks(self, checks_passed: int, mismatched: bool) -> None:
        """With `mismatched`, the graph steps since the last good check have proved unsound."""
        if mismatched:
            self.unverified_steps += self._steps_since_check
        if mismatched or checks_passed > self._checks_seen:
            self._steps_since_check = 0
        self._checks_seen = checks_passed

    def record(
        self, budget: Budget, *, bound: float, isolation: str, compared: Iterable[str], on_accelerator: bool
    ) -> None:
        """Describe the step that `budget` has just spent. `bound` is the one that it was clipped to."""
        settings = budget.settings
        self.note_step(settings, on_graph=isolation != "loop", on_accelerator=on_accelerator)
        self.statistics = settings.statistics
        self.isolation = min(isolation, self.isolation or isolation, key=ISOLATIONS.index)
        self.compared = sorted({*self.compared, *compared}, key=COMPARISONS.index)
        latest = self.clipping[-1] if self.clipping else None
        if latest is not None and latest.mode == settings.clipping == "adaptive":
            self.clipping[-1] = latest._replace(bound=bound)
        elif latest is None or (latest.mode, latest.bound) != (settings.clipping, bound):
            self.clipping.append(Clipping(budget.steps - 1, settings.clipping, bound))

    def begin_fit(self, runner: Any) -> None:
        self.begin(method=runner.method)
        self.note_checks(runner.checks_passed, runner.mismatched)

    def note_step(self, settings: PrivacySettings, *, on_graph: bool, on_accelerator: bool) -> None:
        self.method = "graph" if on_graph else "loop"
        self.graph_steps += on_graph
        self._steps_since_check += on_graph
        self.seeded |= settings.seed is not None
        self.exact_statistics |= settings.statistics == "exact"
        self.fast_noise |= on_accelerator and not settings.secure_noise

    def state_dict(self) -> dict[str, Any]:
        stored = {item.name: getattr(self, item.name) for item in fields(self) if item.repr}
        return stored | {"compared": list(self.compared), "clipping": [list(change) for change in self.clipping]}

    @classmethod
    def from_state_dict(cls, state: Any) -> "History":
        counts = ("graph_steps", "unverified_steps")
        flags = ("seeded", "exact_statistics", "fast_noise")
        values: dict[str, Any] = {name: check_count(name, state[name], least=0) for name in counts}
        values |= {name: check_choice(name, state[name], (False, True)) for name in flags}
        history = cls(method=check_choice("method", state["method"], (None, "graph", "loop")), **values)
        if state.keys() == {"method", *counts, *flags}:
            # Version 1, whose release had no trace and compared values alone.
            if history.graph_steps:
                history.isolation, history.compared = "checked", list(COMPARISONS)
            elif history.method == "loop":
                history.isolation, history.compared = "loop", ["state"]
            return history
        history.statistics = check_choice("statistics", state["statistics"], (None, *STATISTICS_MODES))
        history.unit = _text("unit", state["unit"])
        history.isolation = check_choice("isolation", state["isolation"], (None, *ISOLATIONS))
        history.compared = [check_choice("compared", name, COMPARISONS) for name in state["compared"]]
        history.clipping = [_read_clipping(*change) for change in state["clipping"]]
        return history

    def report(self, budget: Budget, bound: float) -> PrivacyReport:
        settings, plan = budget.settings, budget.plan
        spent = budget.ledger.bound(settings.delta)
        return PrivacyReport(
            epsilon=spent.epsilon,
            delta=settings.delta,
            steps=budget.steps,
            noise_multiplier=budget.noise_multiplier,
            sample_rate=plan.sample_rate if plan else None,
            dataset_size=plan.dataset_size if plan else None,
            max_grad_norm=bound,
            clipping=settings.clipping,
            method=self.method,
            statistics="exact" if self.exact_statistics else settings.statistics,
            seeded=self.seeded or settings.seed is not None,
            secure_noise=not self.fast_noise,
            graph_steps=self.graph_steps,
            unverified_steps=self.unverified_steps,
            entries=tuple((entry.sample_rate, entry.noise_multiplier, entry.steps) for entry in budget.ledger.entries),
            accountant=spent.source,
            unit=self.unit,
            isolation=self.isolation,
            compared=tuple(self.compared),
            phases=phases(budget.ledger.entries, self.clipping),
        )


def _read_clipping(start: Any, mode: Any, bound: Any) -> Clipping:
    return Clipping(
        check_count("start", start, least=0),
        check_choice("clipping", mode, CLIPPING_MODES),
        check_positive("max_grad_norm", bound),
    )


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, got {value!r}.")
    return value
