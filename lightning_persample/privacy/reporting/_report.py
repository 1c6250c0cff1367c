"""The guarantee in words: what it is, how it was obtained and what it leaves out."""

import math
from dataclasses import dataclass, field, fields
from importlib.metadata import version
from typing import Any

from lightning_persample.gradients._runner import Runner
from lightning_persample.privacy._settings import PrivacySettings, check_choice, check_count
from lightning_persample.privacy.accounting._budget import Budget

_NOT_COVERED = (
    "values that the training code itself logs or stores",
    "validation and test metrics",
    "timing",
    "errors and warnings",
    'statistics logged with statistics="exact"',
    "other runs on the same data (tuning, and steps lost since the last checkpoint)",
    "attacks on floating-point noise",
)
_CLIPPING = {
    "flat": "clipped to an L2 norm of {:g}",
    "per_layer": "clipped per layer, to a total L2 norm of {:g}",
    "automatic": "rescaled by automatic clipping to an L2 norm under {:g}",
    "adaptive": "clipped to an adaptive L2 bound that followed earlier noisy counts and ended at {:.3g}",
}


@dataclass(frozen=True, kw_only=True)
class PrivacyReport:
    """The guarantee for every step so far. `str(report)` is a paragraph for a paper.

    `entries` is the ledger, as `(sample_rate, noise_multiplier, steps)`. `noise_multiplier`, `sample_rate`,
    `dataset_size` and `method` are the latest, and `None` until they are known.
    """

    epsilon: float
    delta: float
    steps: int
    noise_multiplier: float | None
    sample_rate: float | None
    dataset_size: int | None
    max_grad_norm: float
    clipping: str
    method: str | None
    statistics: str
    seeded: bool
    secure_noise: bool
    graph_steps: int
    unverified_steps: int
    entries: tuple[tuple[float, float, int], ...]
    accountant: str
    not_covered: tuple[str, ...] = _NOT_COVERED

    def __str__(self) -> str:
        if not self.steps:
            return f"No private step has been taken, so epsilon is 0. {self._exclusions()}"
        return " ".join([self._guarantee(), *self._mechanism(), *self._caveats(), self._exclusions()])

    def _guarantee(self) -> str:
        if math.isinf(self.epsilon):
            return f"Training has no privacy guarantee: epsilon is infinite at delta = {self.delta:g}."
        return (
            f"Training satisfies (epsilon = {_rounded_up(self.epsilon)}, delta = {self.delta:g})-differential privacy "
            "for adding or removing one item of the training dataset, whose size is taken as public, with all "
            "training processes trusted."
        )

    def _mechanism(self) -> list[str]:
        phases = [
            f"{steps} steps at rate {rate:.4g} with noise multiplier {noise:.4g}" for rate, noise, steps in self.entries
        ]
        schedule = ", then ".join(phases) if len(phases) <= 3 else f"{self.steps} steps in {len(phases)} phases"
        sentences = [
            f"DP-SGD ran on Poisson samples of {self.dataset_size} items: {schedule}.",
            f"Each sample's gradient was {_CLIPPING[self.clipping].format(self.max_grad_norm)}, and Gaussian noise was "
            "added to the sum.",
            f"Epsilon comes from the {self.accountant}.",
        ]
        if self.statistics == "private" or self.clipping == "adaptive":
            sentences.append("It also covers the noisy histogram of gradient norms.")
        if self.graph_steps:
            sentences.append(
                "Per-sample gradients came from the graph method, which was checked against a loop over single "
                'samples; that is evidence and not proof, while method="loop" bounds each sample by construction.'
            )
        else:
            sentences.append("Gradients came from a loop over single samples, which bounds each by construction.")
        return sentences

    def _caveats(self) -> list[str]:
        caveats = {
            f"A later check failed, so {self.unverified_steps} steps since the last good check are unverified, and the "
            "guarantee may not hold for them.": self.unverified_steps > 0,
            "The randomness came from a seed, so the guarantee lasts only while the seed is secret.": self.seeded,
            "Noise came from the accelerator's generator, which is not cryptographic.": not self.secure_noise,
            "Exact norm statistics were computed, and those under not_private/ have no guarantee.": (
                self.statistics == "exact"
            ),
            "Delta is not below one over the dataset's size, so it allows whole items to be revealed.": (
                self.delta * (self.dataset_size or 0) >= 1
            ),
        }
        return [caveat for caveat, applies in caveats.items() if applies]

    def _exclusions(self) -> str:
        return f"Not covered: {'; '.join(self.not_covered)}."


def _rounded_up(value: float) -> str:
    """Three significant digits, and never less than `value`."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 2) if value > 0 else 1.0
    return f"{math.ceil(value / unit - 1e-9) * unit:.3g}"


@dataclass
class History:
    """What the report says of earlier steps beyond the ledger. It goes with the ledger through checkpoints."""

    method: str | None = None
    graph_steps: int = 0
    unverified_steps: int = 0
    seeded: bool = False
    exact_statistics: bool = False
    fast_noise: bool = False
    # When checks run can depend on what was drawn, so these two are never stored.
    _checks_seen: int = field(default=0, repr=False)
    _steps_since_check: int = field(default=0, repr=False)

    def begin_fit(self, runner: Runner) -> None:
        self.method, self._checks_seen = runner.method, 0
        self.note_checks(runner.checks_passed, runner.mismatched)

    def note_checks(self, checks_passed: int, mismatched: bool) -> None:
        if mismatched:
            self.unverified_steps += self._steps_since_check
        if mismatched or checks_passed > self._checks_seen:
            self._steps_since_check = 0
        self._checks_seen = checks_passed

    def note_step(self, settings: PrivacySettings, *, on_graph: bool, on_accelerator: bool) -> None:
        self.method = "graph" if on_graph else "loop"
        self.graph_steps += on_graph
        self._steps_since_check += on_graph
        self.seeded |= settings.seed is not None
        self.exact_statistics |= settings.statistics == "exact"
        self.fast_noise |= on_accelerator and not settings.secure_noise

    def state_dict(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.repr}

    @classmethod
    def from_state_dict(cls, state: Any) -> "History":
        counts = ("graph_steps", "unverified_steps")
        flags = ("seeded", "exact_statistics", "fast_noise")
        values: dict[str, Any] = {name: check_count(name, state[name], least=0) for name in counts}
        values |= {name: check_choice(name, state[name], (False, True)) for name in flags}
        return cls(method=check_choice("method", state["method"], (None, "graph", "loop")), **values)

    def report(self, budget: Budget, bound: float) -> PrivacyReport:
        settings, plan = budget.settings, budget.plan
        return PrivacyReport(
            epsilon=budget.epsilon,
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
            entries=tuple((rate, noise, steps) for rate, noise, steps in budget.ledger.entries),
            accountant=f"privacy loss distribution (PLD) accountant of dp-accounting {version('dp-accounting')}",
        )
