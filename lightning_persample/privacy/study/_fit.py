"""A fit's share of a study's budget: the noise that it pays for, and the count of its steps in the budget's file."""

import warnings
from collections.abc import Mapping
from typing import Any

from lightning_persample.distributed._ranks import Ranks
from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy._settings import PrivacySettings
from lightning_persample.privacy.accounting._budget import Budget, Plan
from lightning_persample.privacy.accounting._entry import Entry
from lightning_persample.privacy.study._class_weights import class_sampler
from lightning_persample.privacy.study._file import Account, BudgetFile, BudgetSpent, Release, new_id
from lightning_persample.privacy.study._filter import ROUNDING, least_noise
from lightning_persample.privacy.study._once import on_rank_zero
from lightning_persample.privacy.study._sums import Noise

# A share of which less than this part is left is used up.
_LEFTOVER = 1e-5
_NOTABLE_RISE = 1.1


class FitShare(Budget):
    """The whole share is taken at the first step, and each step is counted in the file before it touches data.

    The file is the authority, and not the checkpoint. So a resume from an early checkpoint, or a copy of this object,
    finds the later steps counted, and cannot use the share a second time.
    """

    def __init__(self, settings: PrivacySettings) -> None:
        super().__init__(settings)
        self.file: BudgetFile = settings.budget.file
        self.file.terms.check_grouping(settings.grouped)
        self.share: float = settings.share or 0.0
        self.release_id = new_id()
        self.validation_share = 0.0
        """What is taken along with the fit's share, for its validations."""
        self.public_validation = False
        self._used, self._pays = 0.0, True

    @property
    def target(self) -> float:
        return self.file.terms.epsilon * self.share**0.5

    @property
    def note(self) -> str:
        return (
            f"This fit took a share of {self.share:g} of a study's budget of epsilon {self.file.terms.epsilon:g}. "
            "Sign the study's page, which also counts the validation and every other release."
        )

    def adjust(self, loader: Any, world_size: int) -> None:
        if (weights := loader.items.weights) is not None:
            rows = loader.batch_size * world_size * loader.batching.accumulation
            units = loader.sampler.dataset_size
            size = self.settings.expected_batch_size or rows * units / len(weights)
            loader.sampler = class_sampler(weights, loader.groups, float(min(size, units)))

    def join(self, ranks: Ranks) -> None:
        """Call on all ranks before steps are taken. Refuses a fit that does not fit, and spends nothing."""
        self._pays = ranks.rank == 0
        self._used = on_rank_zero(ranks, lambda: self._own(self.file.read()).used or 0.0)
        plan = self.plan
        if plan is not None and self.steps_allowed and self._cost_of_the_rest(plan) > self._left * (1 + ROUNDING):
            self.plan = self._with_noise(plan, self._noise_for_target(plan, None))
            if self.plan.noise_multiplier > _NOTABLE_RISE * plan.noise_multiplier and self._pays:
                warnings.warn(
                    "Steps that this run no longer holds have used part of its share, so the noise multiplier of the "
                    f"rest rises from {plan.noise_multiplier:.3g} to {self.plan.noise_multiplier:.3g}.",
                    stacklevel=2,
                )

    def next_step(self) -> Plan:
        if self.steps_allowed == 0:
            raise self._used_up()
        plan = super().next_step()
        cost = self._cost(plan.entry())
        if self._pays:
            with self.file.changing() as account:
                release = self._own(account)
                release.used = (release.used or 0.0) + cost
                if release.used > release.share * (1 + ROUNDING):
                    raise self._used_up()
                self._describe(release.details, plan)
        self._used += cost
        return plan

    def unused_validation(self) -> Release | None:
        """The fit's validation share, if the fit has left enough of it for one validation like the others."""
        release = self.file.read().find(self._validation().id)
        if release is None or not release.used:
            return release
        return release if release.share - release.used >= 0.5 * release.used / release.details["validations"] else None

    def validation_noise(self, parts: int, alone: Release | None = None) -> Noise:
        """Spend one of `parts` equal parts of what is left of the fit's validation share, or of the release `alone`."""
        with self.file.changing() as account:
            release = _taken(account, alone or self._validation())
            if (left := release.share - (release.used or 0.0)) < _LEFTOVER * release.share / parts:
                raise BudgetSpent(
                    f"validation_share={release.share:g} is used up, after {release.details['validations']} "
                    "validations. Pass no validation loader, or start a new fit with shares of its own."
                )
            release.used = (release.used or 0.0) + left / parts
            release.details["validations"] = release.details.get("validations", 0) + 1
        return Noise(self.file.terms.gaussian_noise(left / parts))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"study": {"budget": self.file.id, "release": self.release_id}}

    def take_over(self, stored: Budget, state: Mapping[str, Any]) -> None:
        super().take_over(stored, state)
        if stored.steps:
            self.release_id = str(state["study"]["release"])

    def check_continues(self, state: Mapping[str, Any], steps: int) -> None:
        if steps and (state.get("study") or {}).get("budget") != self.file.id:
            raise PrivacyError(
                f"The {steps} earlier steps did not draw on the budget in {self.file.path}, so this fit cannot go on "
                "from them. Count them with budget.record, and load the weights alone."
            )

    def _own(self, account: Account) -> Release:
        """This fit's release in `account`, to which it is added if it is new."""
        if self.steps and account.find(self.release_id) is None:
            raise PrivacyError(
                f"{self.file.path} has no record of this fit's {self.steps} earlier steps, so it is older than they "
                "are. Put the latest file back."
            )
        release = _taken(account, Release(name="training", kind="fit", share=self.share, id=self.release_id))
        if release.share != self.share:
            raise PrivacyError(
                f"This fit began with share={release.share:g}, and cannot go on with share={self.share:g}. For a "
                "further fit with a share of its own, load the weights alone."
            )
        if self.validation_share:
            _taken(account, self._validation())
        return release

    def _validation(self) -> Release:
        share, own_id = self.validation_share, f"{self.release_id}-validation"
        return Release(name="validation", kind="validation", share=share, id=own_id)

    @property
    def _left(self) -> float:
        return self.share - self._used

    def _cost(self, entry: Entry) -> float:
        """With bands, the first step of each round pays for the round."""
        before, cost = self.ledger.steps_joined_by(entry), self.file.terms.share_of_steps
        if entry.bands == 1:
            return cost(entry)
        return cost(entry._replace(steps=before + entry.steps)) - cost(entry._replace(steps=before))

    def _cost_of_the_rest(self, plan: Plan) -> float:
        return sum(map(self._cost, self._stages(plan)))

    def _noise_for_target(self, draft: Plan, steps_left: int | None) -> float:
        self._check_length(draft, steps_left, used_up=self._left < _LEFTOVER * self.share)

        def cost(noise: float) -> float:
            return self._cost_of_the_rest(self._with_noise(draft, noise))

        # Keeping the noise when nothing has changed is what lets a resumed run equal an unbroken one.
        if (kept := self._noise_to_keep(draft)) is not None and 0.99 * self._left <= cost(kept) <= self._left:
            return kept
        if (noise := least_noise(cost, self._left)) is None:
            raise PrivacyError(f"No noise multiplier keeps this fit within share={self.share:g}. Raise the share.")
        return noise

    def _used_up(self) -> PrivacyError:
        return BudgetSpent(
            f"This fit's share={self.share:g} is used up, by its own steps or by those of a run from the same "
            "checkpoint. To spread a share over several fits, give total_steps before the first. A further fit needs "
            "a new DifferentialPrivacy or PrivateTraining, with a share of its own."
        )

    def _describe(self, details: dict[str, Any], plan: Plan) -> None:
        settings, entries = self.settings, details.setdefault("entries", [])
        # Steps of a run from the same checkpoint may have come in between, and those with bands are then apart.
        joined = plan.bands == 1 or self.ledger.steps_joined_by(plan.entry())
        if entries and joined and Entry(*entries[-1])._replace(steps=1) == plan.entry():
            entries[-1][2] += 1
        else:
            entries.append(list(plan.entry().plain()))
        details |= {"dataset_size": plan.dataset_size, "clipping": settings.clipping}
        details["max_grad_norm"] = settings.max_grad_norm
        flags = {
            "weighted": plan.largest_rate is not None,
            "seeded": settings.seed is not None,
            "exact_statistics": settings.statistics == "exact",
            "public_validation": self.public_validation,
            "fast_noise": not settings.secure_noise,
        }
        details |= {name: True for name, applies in flags.items() if applies}


def _taken(account: Account, release: Release) -> Release:
    if (found := account.find(release.id)) is not None:
        return found
    account.add(release)
    return release
