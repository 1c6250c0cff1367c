"""What a private fit tells the user: a message at the start, epsilon in the progress bar, and rows for the loggers."""

from collections.abc import Callable

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_persample.plugin import _lightning
from lightning_persample.plugin._schedules import schedule_warnings
from lightning_persample.privacy._state import PrivacyState
from lightning_persample.privacy.accounting._budget import Plan
from lightning_persample.privacy.reporting._paragraph import one_line
from lightning_persample.tracking._keys import EPSILON, QUANTILES, NormStatistics
from lightning_persample.tracking._output import writers
from lightning_persample.tracking._privacy_log import PrivacyLog
from lightning_persample.tracking._study import log_budget


class Progress:
    """Shows only what is public or covered by epsilon, unless ``statistics="exact"`` asks for more."""

    def __init__(
        self,
        trainer: Trainer,
        state: PrivacyState,
        plan: Plan,
        steps_left: int | None,
        windows: Callable[[], dict[str, int]],
    ) -> None:
        self._trainer, self._state, self._windows = trainer, state, windows
        self._unlogged = False
        _announce(trainer, state, plan, steps_left)
        planned = {
            "noise_multiplier": plan.noise_multiplier,
            "sample_rate": plan.sample_rate,
            "expected_batch_size": plan.expected_batch_size,
            "total_steps": plan.last_step,
            "bands": plan.bands,
            "method": state.history.method,
        }
        self._log = PrivacyLog(trainer, state.settings.public() | planned)

    def stepped(self) -> None:
        epsilon = self._state.budget.live_epsilon
        self._trainer.progress_bar_metrics["epsilon"] = epsilon
        self._trainer.callback_metrics[EPSILON] = torch.tensor(epsilon, dtype=torch.float64)
        self._unlogged = True

    def after_batch(self) -> None:
        every = self._trainer.log_every_n_steps  # type: ignore[attr-defined]
        if not self._trainer.lightning_module.automatic_optimization:
            self._log.row = _lightning.logging_step(self._trainer)
        steps = self._trainer.global_step if self._log.row is None else self._log.row + 1
        if every and steps % every == 0:
            self._write(self._state.budget.live_epsilon)

    def before_validation(self) -> None:
        if self._trainer.loggers:
            self._log.before_validation(self._state.budget.live_epsilon)

    def after_validation(self) -> None:
        self._log.after_validation()

    def end(self) -> None:
        if self._trainer.loggers:
            self._write(self._state.budget.epsilon)
            self._log.end(self._state.report())
        if (budget := self._state.settings.budget) is not None:
            for logger in writers(self._trainer, WandbLogger):
                log_budget(budget, logger)

    def _write(self, epsilon: float) -> None:
        if not (self._unlogged and self._trainer.loggers):
            return
        self._unlogged = False
        statistics = {}
        if (found := self._state.statistics()) is not None:
            quantiles = {q: found.quantile(q) for q in QUANTILES}
            shown = NormStatistics(found.edges, found.shares, quantiles, found.clipped_fraction)
            statistics["private" if found.private else "exact"] = shown
        noise, bound = self._state.budget.noise_multiplier or 0.0, self._state.clipper.bound
        self._log.step(
            epsilon=epsilon, noise_multiplier=noise, max_grad_norm=bound, windows=self._windows(), **statistics
        )


def _announce(trainer: Trainer, state: PrivacyState, plan: Plan, steps_left: int | None) -> None:
    settings = state.settings
    length = "no set number of steps" if steps_left is None else f"{steps_left} steps"
    after = f" after {state.budget.steps} earlier ones" if state.budget.steps else ""
    target = "" if settings.target_epsilon is None else f" for epsilon {settings.target_epsilon:g}"
    if settings.share is not None:
        target = f" for a share of {settings.share:g} of a budget of epsilon {settings.target_epsilon:g}"
    units = f"groups of rows, each one {one_line(state.history.unit)}" if settings.grouped else "items"
    rate, weights = "sample rate", ""
    if plan.largest_rate is not None:
        rate, weights = "a largest sample rate of", ", by weights that are taken as public"
    bands = f" with {plan.bands} bands" if plan.bands > 1 else ""
    rank_zero_info(
        f"DifferentialPrivacy: {length}{after}, at {rate} {plan.sample_rate:.4g} ({plan.expected_batch_size:g} of "
        f"{plan.dataset_size} {units}{weights}); noise multiplier {plan.noise_multiplier:.4g}"
        f"{bands}{target} at delta {settings.delta:g}; {settings.clipping} clipping to {state.clipper.bound:g}; "
        f"{state.history.method} method."
    )
    if plan.expected_batch_size <= 1 < plan.dataset_size:
        rank_zero_warn(
            f"The expected batch size is {plan.expected_batch_size:g}, so a third or more of the steps are noise "
            "alone. Pass expected_batch_size= to DifferentialPrivacy: the loader's batch_size then bounds only how "
            "many samples are run at once."
        )
    if steps_left is not None and trainer.lightning_module.automatic_optimization:
        for message in schedule_warnings(trainer, steps_left):
            rank_zero_warn(message)
    if trainer.gradient_clip_val:
        rank_zero_warn(
            f"gradient_clip_val={trainer.gradient_clip_val} acts on the gradient after the noise is added, and mostly "
            "scales noise. Privacy is not affected. max_grad_norm is what bounds each sample."
        )
