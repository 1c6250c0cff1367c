"""What has been spent, and the noise at which the rest will be."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy._sampling import sample_rate
from lightning_persample.privacy._settings import (
    PrivacySettings,
    check_count,
    check_fraction,
    check_non_negative,
    check_number,
    check_positive,
)
from lightning_persample.privacy.accounting._accountant import FINE, MOST_NOISE
from lightning_persample.privacy.accounting._calibration import least_noise
from lightning_persample.privacy.accounting._entry import Entry, refuse_too_many_bands
from lightning_persample.privacy.accounting._ledger import Ledger

# A plan that ends above this share of the target has used it up.
_NEARLY_ALL = 0.99


@dataclass(frozen=True)
class Plan:
    """The one source of the rate and the noise for the sampler, the mechanism and the ledger."""

    dataset_size: int
    expected_batch_size: float
    noise_multiplier: float
    last_step: int | None
    largest_rate: float | None = None
    """Where the items' rates differ, the one that is accounted."""
    bands: int = 1
    first_step: int = 0
    """Where a noise schedule's first stage begins."""
    least_noise: float | None = None
    """Under a noise schedule, the multiplier of its quietest stage. `noise_multiplier` is the current stage's."""

    @property
    def sample_rate(self) -> float:
        return self.largest_rate or sample_rate(self.expected_batch_size, self.dataset_size)

    def entry(self, steps: int = 1) -> Entry:
        """What the ledger holds of `steps` steps under this plan."""
        return Entry(self.sample_rate, self.noise_multiplier, steps, self.bands)


def read_plan(state: Any) -> Plan | None:
    if (stored := state["plan"]) is None:
        return None
    rate, bands = (None, 1) if state["version"] == 1 else (stored["largest_rate"], stored["bands"])
    first, least = (0, None) if state["version"] < 3 else (stored["first_step"], stored["least_noise"])
    return Plan(
        check_count("dataset_size", stored["dataset_size"]),
        check_positive("expected_batch_size", stored["expected_batch_size"]),
        check_non_negative("noise_multiplier", stored["noise_multiplier"]),
        None if stored["last_step"] is None else check_count("last_step", stored["last_step"], least=0),
        None if rate is None else check_number("largest_rate", rate, lambda x: 0 < x <= 1, "above 0 and at most 1"),
        check_count("bands", bands),
        check_count("first_step", first, least=0),
        None if least is None else check_positive("least_noise", least),
    )


class Budget:
    """The ledger, and the plan for the steps to come. With `target_epsilon`, it refuses a step past the plan."""

    def __init__(self, settings: PrivacySettings) -> None:
        self.settings = settings
        self.ledger = Ledger()
        self.plan: Plan | None = None
        self._noise = settings.noise_multiplier
        self._shown = 0.0

    @property
    def steps(self) -> int:
        return self.ledger.steps

    @property
    def epsilon(self) -> float:
        return self.ledger.epsilon(self.settings.delta)

    @property
    def target(self) -> float | None:
        """About the epsilon at which the run will end, if that is set."""
        return self.settings.target_epsilon

    @property
    def noise_multiplier(self) -> float | None:
        """The multiplier of the next step, or `None` until a target has been planned for."""
        return self.plan.noise_multiplier if self._noise is None and self.plan is not None else self._noise

    @noise_multiplier.setter
    def noise_multiplier(self, value: float) -> None:
        if self.settings.target_epsilon is not None:
            raise PrivacyError(
                f"noise_multiplier cannot be set, as it follows from {self.settings.goal}. "
                "Give a noise_schedule in advance, or noise_multiplier in place of target_epsilon."
            )
        self._noise = check_non_negative("noise_multiplier", value)
        if self.plan is not None:
            self.plan = replace(self.plan, noise_multiplier=self._noise)

    @property
    def steps_allowed(self) -> int | None:
        """How many more steps the plan for `target_epsilon` holds, or `None` without one."""
        if self.settings.target_epsilon is None or self.plan is None:
            return None
        return max((self.plan.last_step or 0) - self.steps, 0)

    @property
    def live_epsilon(self) -> float:
        """A cheap figure for each step: never below `epsilon`, some percent above at most, and exact at the end."""
        if self.plan is None or not self.steps or self.plan.last_step == self.steps:
            return self.epsilon
        ahead = self.ledger.epsilon_ahead(self.settings.delta)
        # Under a schedule of the noise, the final figure would change at every step.
        if (self.plan.last_step or 0) > self.steps and self._noise == self.settings.noise_multiplier:
            ahead = min(ahead, self.final_epsilon(self.plan))
        self._shown = max(self._shown, ahead)
        return self._shown

    def adjust(self, loader: Any, world_size: int) -> None:
        """Called with each new `PoissonLoader`, before its first draw. A share of a study's budget needs this."""

    def join(self, ranks: Any) -> None:
        """Called on all ranks before steps are taken. A share of a study's budget needs this."""

    def replan(
        self,
        *,
        dataset_size: int,
        expected_batch_size: float,
        steps_left: int | None,
        largest_rate: float | None = None,
        bands: int = 1,
    ) -> Plan:
        """Fix the rate and the noise for a fit with `steps_left` steps to run, or `None` for no set length.

        With `bands`, those steps make a new entry, whose noise has no history.
        """
        dataset_size = check_count("The dataset's size", dataset_size)
        size = float(min(expected_batch_size, dataset_size))
        total = self.settings.total_steps
        last_step = total or (None if steps_left is None else self.steps + int(steps_left))
        first_step = 0
        if self.settings.noise_schedule is not None:
            first_step = self.plan.first_step if self.plan is not None and self.plan.least_noise else self.steps
        noise, draft = self._noise, Plan(dataset_size, size, math.inf, last_step, largest_rate, bands, first_step)
        refuse_too_many_bands(bands, draft.sample_rate)
        self.ledger.close()
        if noise is None and steps_left == 0:
            # A loaded plan may go on further, with noise that was set for another rate.
            self.plan = self.plan and replace(self.plan, last_step=self.steps)
            return self.plan or replace(draft, last_step=self.steps)
        self.plan = self._with_noise(draft, self._noise_for_target(draft, steps_left) if noise is None else noise)
        return self.plan

    def follow_schedule(self) -> None:
        """After a step, move the plan on to the stage of the noise schedule that the next step is in."""
        if self.plan is not None and self.plan.least_noise is not None:
            self.plan = self._with_noise(self.plan, self.plan.least_noise)

    def _with_noise(self, plan: Plan, noise: float) -> Plan:
        if self.settings.noise_schedule is None:
            return replace(plan, noise_multiplier=noise)
        plan = replace(plan, least_noise=noise)
        stages = self._stages(plan)
        return replace(plan, noise_multiplier=stages[0].noise_multiplier) if stages else plan

    def _stages(self, plan: Plan) -> list[Entry]:
        """The steps that are left of a plan, with an entry for each stage of the noise schedule."""
        factors, last = self.settings.noise_schedule, plan.last_step or 0
        if factors is None or plan.least_noise is None:
            return [plan.entry(last - self.steps)]
        stages, done, length = [], self.steps, last - plan.first_step
        for number, factor in enumerate(factors, 1):
            if (end := plan.first_step - (-number * length // len(factors))) > done:
                stages.append(plan.entry(end - done)._replace(noise_multiplier=plan.least_noise * factor))
                done = end
        return stages

    def next_step(self) -> Plan:
        """The plan under which one more step may be taken."""
        if self.plan is None:
            raise PrivacyError("A private step was asked for before its rate and noise were planned.")
        if self.steps_allowed == 0:
            if self.epsilon >= _NEARLY_ALL * (self.settings.target_epsilon or 0.0):
                raise self._used_up()
            raise PrivacyError(
                f"This run's length has no step left after the {self.steps} in its ledger, so no noise is set for "
                f"target_epsilon={self.settings.target_epsilon:g}. The length counts the steps before a resume too, "
                "and a larger batch makes an epoch shorter. Raise epochs, or give total_steps."
            )
        return self.plan

    def final_epsilon(self, plan: Plan, points: int = FINE) -> float:
        """What will have been spent at the plan's last step."""
        *earlier, last = self._stages(plan)
        ledger = self.ledger.extended(earlier) if earlier else self.ledger
        return ledger.bound(self.settings.delta, then=last, points=points).epsilon

    def whole_plan(self) -> tuple[Entry, ...]:
        """The entries that the ledger will have at the plan's last step."""
        return self.ledger.extended(self._stages(self.plan) if self.plan else ()).entries

    def _check_length(self, draft: Plan, steps_left: int | None, *, used_up: bool) -> None:
        if (last_step := draft.last_step) is None:
            raise PrivacyError(
                f"{self.settings.goal} needs a set length of training. Give the Trainer max_epochs or max_steps, "
                "or give total_steps or noise_multiplier."
            )
        if last_step <= self.steps or used_up:
            raise self._used_up()
        if steps_left is not None and self.steps + steps_left > last_step:
            raise PrivacyError(
                f"This fit would run {steps_left} steps, but only {last_step - self.steps} of total_steps={last_step} "
                f"are left for {self.settings.goal}. Shorten the fit or raise total_steps."
            )

    def _noise_to_keep(self, draft: Plan) -> float | None:
        """The last plan's noise, if that plan is the same in all else."""
        if self.plan is None:
            return None
        kept = self.plan.least_noise or self.plan.noise_multiplier
        return kept if self.plan == self._with_noise(draft, kept) else None

    def _noise_for_target(self, draft: Plan, steps_left: int | None) -> float:
        target, before, last_step = self.settings.target_epsilon or 0.0, self.plan, draft.last_step or 0
        finished = before is None or self.steps >= (before.last_step or math.inf)
        self._check_length(draft, steps_left, used_up=self.epsilon >= target * (_NEARLY_ALL if finished else 1))

        def spent(noise: float, points: int = FINE) -> float:
            return self.final_epsilon(self._with_noise(draft, noise), points)

        # Keeping the noise when nothing has changed is what lets a resumed run equal an unbroken one.
        if (kept := self._noise_to_keep(draft)) is not None and target * _NEARLY_ALL <= spent(kept) <= target:
            return kept
        noise = least_noise(spent, target)
        if noise is None:
            raise PrivacyError(
                f"No noise multiplier up to {MOST_NOISE:g} keeps {last_step - self.steps} more steps within "
                f"target_epsilon={target:g} at delta={self.settings.delta:g}, with {self.epsilon:.4g} already spent. "
                "Raise target_epsilon or delta."
            )
        return noise

    def _used_up(self) -> PrivacyError:
        return PrivacyError(
            f"target_epsilon={self.settings.target_epsilon:g} is used up: {self.steps} steps have spent "
            f"{self.epsilon:.4g}. To spread a target over several fits, give total_steps for all of them before the "
            "first. To go on from here, resume a checkpoint, or pass continues=, with a larger target_epsilon."
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "delta": self.settings.delta,
            "ledger": self.ledger.state_dict(),
            "plan": self.plan and asdict(self.plan),
        }

    @classmethod
    def from_state_dict(cls, settings: PrivacySettings, state: Any) -> "Budget":
        budget = cls(settings)
        if state["version"] > 1:
            check_fraction("delta", state["delta"])
        budget.ledger = Ledger.from_state_dict(state["ledger"])
        budget.plan = read_plan(state)
        return budget

    def check_continues(self, state: Any, steps: int) -> None:
        """Refuse a stored state whose `steps` this run cannot go on from. Only a share of a study's budget does."""

    def take_over(self, stored: "Budget", state: Any) -> None:
        """Go on from the budget that was read from `state`."""
        self.ledger, self.plan = stored.ledger, stored.plan

    def spent_more_than(self, other: "Budget") -> bool:
        if not (self.steps and other.steps) or self.ledger == other.ledger:
            return self.steps > other.steps
        return (self.epsilon, self.steps) > (other.epsilon, other.steps)
