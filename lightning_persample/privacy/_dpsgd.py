"""The state of private training that outlives a step. The step itself is in `_step.py`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_persample.gradients._runner import Runner
from lightning_persample.privacy._buffer import SumBuffer
from lightning_persample.privacy._clipping import adapted_bound
from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy._histogram import NormStatistics, Window
from lightning_persample.privacy._random import Randomness
from lightning_persample.privacy._settings import PrivacySettings, check_positive
from lightning_persample.privacy._step import Ranks, Step
from lightning_persample.privacy.accounting._budget import Budget
from lightning_persample.privacy.accounting._ledger import VERSION, check_version, reading_ledger
from lightning_persample.privacy.isolation._state_guard import StateGuard
from lightning_persample.privacy.reporting._report import History, PrivacyReport


@dataclass
class _Fit:
    runner: Runner
    guard: StateGuard
    ranks: Ranks
    sums: SumBuffer | None = None


class DPSGD:
    """Opens private steps between `start` and `stop`, and keeps the budget, the bound and the statistics."""

    def __init__(self, settings: PrivacySettings) -> None:
        self.settings = settings
        self.budget = Budget(settings)
        self.bound = settings.max_grad_norm
        self._history = History()
        self._noisy = Window(settings.max_grad_norm, private=True)
        self._exact = Window(settings.max_grad_norm, private=False)
        self._fit: _Fit | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A copy must not carry the dataset's items, a half-built sum or exact counts.
        return self.__dict__ | {"_fit": None, "_exact": Window(self._exact.center, private=False)}

    @property
    def running(self) -> bool:
        return self._fit is not None

    def start(
        self,
        runner: Runner,
        samples: Sequence[Any],
        *,
        rank: int = 0,
        world_size: int = 1,
        reduce: Callable[[Tensor], object] | None = None,
    ) -> None:
        """Begin a fit with the first check, on `samples` from the dataset. `reduce` sums over ranks in place."""
        if world_size > 1 and reduce is None:
            raise ValueError(f"world_size={world_size} needs reduce, as each rank adds only a share of the noise.")
        guard = StateGuard(runner, samples)
        guard.begin_fit(samples)
        self._history.begin_fit(runner)
        self._fit = _Fit(runner, guard, Ranks(Randomness(self.settings.seed, rank), world_size, reduce))

    def step(self) -> Step:
        """Open the step for one draw, over the parameters that are trainable now."""
        if (fit := self._fit) is None:
            raise PrivacyError("A private step was asked for outside a fit.")
        model = fit.runner.objective.model
        # The last gradients are views of the buffer: zero_grad(set_to_none=False) would wipe the new noise.
        model.zero_grad(set_to_none=True)
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad and not is_lazy(p)}
        if not trainable:
            raise PrivacyError("The model has no trainable parameter. Set requires_grad on at least one.")
        if fit.sums is None or not fit.sums.fits(trainable):
            fit.sums = None  # frees the old buffer first
            fit.sums = SumBuffer(trainable, self._noisy.center)
        fit.ranks.randomness.reseed_secretly("model", self.budget.steps, fit.sums.flats[0].device)
        fit.guard.begin_step()
        return Step(self.budget, self.bound, fit.sums, fit.runner, fit.guard, fit.ranks, self._after)

    def _after(self, step: Step) -> None:
        """Post-processing of a step that has been accounted."""
        on_graph, mismatched = step.sums.flags.bool().tolist()
        self._history.note_checks(step.runner.checks_passed, mismatched)
        self._history.note_step(self.settings, on_graph=on_graph, on_accelerator=not step.sums.flags.is_cpu)
        size, noise = step.plan.expected_batch_size, step.plan.noise_multiplier
        if self.settings.statistics == "exact":
            self._exact.push(step.sums.exact_counts, size, 0.0, noise)
        if self.settings.noisy_counts:
            self._noisy.push(step.sums.noisy_counts, size, step.count_noise, noise)
        if self.settings.clipping == "adaptive":
            quantile = self._noisy.statistics(self.bound).quantile(self.settings.clipping_quantile)
            self.bound = adapted_bound(self.bound, quantile, self._noisy.trust())

    def note_mismatch(self) -> None:
        """A check has failed on some rank, and ends the fit before a step could tell the others."""
        if self._fit is not None:
            self._history.note_checks(self._fit.runner.checks_passed, mismatched=True)

    def stop(self) -> None:
        """End the fit, after an error too. No gradient is left on the model."""
        fit, self._fit = self._fit, None
        if fit is not None:
            self._history.note_checks(fit.runner.checks_passed, fit.runner.mismatched)
            fit.runner.objective.model.zero_grad(set_to_none=True)

    def statistics(self) -> NormStatistics | None:
        window = {"private": self._noisy, "exact": self._exact}.get(self.settings.statistics)
        return window.statistics(self.bound) if window is not None and window.rows else None

    def report(self) -> PrivacyReport:
        return self._history.report(self.budget, self.bound)

    def state_dict(self) -> dict[str, Any]:
        """Plain types, all of them public or covered by epsilon."""
        adaptive = {"bound": self.bound, **self._noisy.state_dict()} if self.settings.clipping == "adaptive" else None
        history = self._history.state_dict()
        return {"version": VERSION, **self.budget.state_dict(), "history": history, "adaptive": adaptive}

    def load_state_dict(self, state: Any) -> None:
        """Take the stored state, but keep the ledger that has spent more. Damaged state changes nothing."""
        bound, noisy = self.bound, self._noisy
        with reading_ledger():
            check_version(state)
            budget = Budget.from_state_dict(self.settings, state)
            history = History.from_state_dict(state["history"])
            if state["adaptive"] is not None and self.settings.clipping == "adaptive":
                bound = check_positive("bound", state["adaptive"]["bound"])
                noisy = Window.from_state_dict(state["adaptive"])
        if not self.budget.spent_more_than(budget):
            # In place, as an open step holds the budget.
            self.budget.ledger, self.budget.plan, self._history = budget.ledger, budget.plan, history
        self.bound, self._noisy = bound, noisy
        if noisy.center != self._exact.center:
            self._exact = Window(noisy.center, private=False)
