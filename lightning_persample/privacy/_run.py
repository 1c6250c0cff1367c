"""What surrounds the algorithm of `PrivateTraining`: its loader, its plan, its first checks and the other ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn
from torch.nn.parameter import is_lazy

from lightning_persample.data._dataset_indices import read_indices
from lightning_persample.distributed._placement import Placement, placement_of
from lightning_persample.distributed._ranks import Ranks
from lightning_persample.distributed._sum import FlatSum
from lightning_persample.gradients._objective import Objective
from lightning_persample.model._sharding import sharding_problems
from lightning_persample.privacy._disclosure import Disclosure
from lightning_persample.privacy._draw import scaled
from lightning_persample.privacy._errors import PrivacyError, refuse
from lightning_persample.privacy._mechanism import Mechanism
from lightning_persample.privacy._noise import IndependentNoise
from lightning_persample.privacy._poisson_loader import Batching, PoissonLoader
from lightning_persample.privacy._random import Randomness
from lightning_persample.privacy._safeguards import Safeguards, refuse_unequal_items
from lightning_persample.privacy._state import Accounted, PrivacyState
from lightning_persample.privacy.accounting._budget import Budget, Plan
from lightning_persample.privacy.bands._coefficients import coefficients
from lightning_persample.privacy.bands._noise import BandedNoise
from lightning_persample.privacy.reporting._history import ISOLATIONS

T = TypeVar("T")
R = TypeVar("R", bound="Run")


@dataclass
class OpenStep:
    """A step that has its noise, and has not been released."""

    mechanism: Mechanism
    total: FlatSum
    isolation: str = ISOLATIONS[-1]
    compared: frozenset[str] = frozenset()


class Run(Accounted):
    """Call `_set_up` once, `_load` and `_check` for each loader, `_settle` first in each batch, then `_plan`."""

    _total: FlatSum | None
    _step: OpenStep | None

    @classmethod
    def _for_callback(cls: type[R], *arguments: Any) -> R:
        """One with no loader yet, whose state comes from earlier fits. It takes the arguments of `_set_up`."""
        training = cls.__new__(cls)
        training._set_up(*arguments)
        return training

    def _set_up(
        self,
        state: PrivacyState,
        model: nn.Module,
        ranks: Ranks,
        method: str,
        micro_batch_size: int | None,
        optimizers: Callable[[], list[Any]],
    ) -> None:
        self._state, self._model, self._ranks = state, model, ranks
        self._micro_batch_size = micro_batch_size
        self._safeguards = Safeguards(model, ranks, method, state.clipper.by_parameter, optimizers)
        self._disclosure = Disclosure(state, model, speaks=ranks.rank == 0)
        self._randomness = Randomness(state.settings.seed, ranks.rank)
        self._total = self._step = None
        self._planned: Any = None
        self._checked = self._new_epoch = self._used_graph = False

    def _load(self, loader: Any, batching: Batching, more_problems: Callable[[list[str]], list[str]]) -> None:
        """Train from this loader from now on, or refuse on all ranks, with `more_problems(problems)` in the list."""

        def inspect() -> tuple[list[str], dict[str, Any]]:
            items, problems = read_indices(loader, self._ranks.world_size)
            facts = self._state.settings.public()
            if items is not None:
                budget, most, size = self._state.budget, self._micro_batch_size, _noise_bytes(self._model)
                self._loader = PoissonLoader(loader, items, budget, self._ranks, batching, most, size)
                facts = self._loader.facts() | facts
            return problems + more_problems(problems), facts

        self._close_loader()
        self._checked = False
        refuse(self._ranks.agree(inspect))

    def _close_loader(self) -> None:
        if hasattr(self, "_loader"):
            self._loader.close()

    def _plan(self, steps_left: int | None) -> Plan:
        """Fix the noise for the steps that are left, unless nothing has changed since that was last done."""
        budget, sampler, rotation = self._state.budget, self._loader.sampler, self._loader.rotation
        # Correlated noise belongs to one entry of one ledger, and to one set of turns.
        entry = (rotation, budget.ledger.identity) if rotation.bands > 1 else None
        wanted = sampler, entry, None if steps_left is None else budget.steps + steps_left
        if budget.plan is None or self._planned != (wanted, budget.plan):
            size, expected = sampler.dataset_size, sampler.expected_size
            rate = None if sampler.relative is None else sampler.rate
            plan = budget.replan(
                dataset_size=size,
                expected_batch_size=expected,
                steps_left=steps_left,
                largest_rate=rate,
                bands=rotation.bands,
            )
            self._planned, self._noise = (wanted, plan), _noise_for(plan, rotation.bands, budget)
        return self._planned[1]

    def _settle(self) -> None:
        """Find where the weights live, and have the modules hold the parameters that the optimizer does."""
        if not self._checked:
            refuse(sharding_problems(self._model, self._ranks.world_size))
            self._safeguards.placement = placement_of(self._model, self._ranks, PrivacyError)
        self._placement.settle()

    def _check(
        self, objective: Objective, loss_scale: float, problems: list[str], more_problems: Callable[[], list[str]]
    ) -> None:
        """Try the loss on fixed items of a new loader, and refuse on all ranks or on none.

        `problems` are known already, and `more_problems()` are looked for once the loss has run.
        """
        refuse_unequal_items(self._loader, self._ranks)

        def inspect() -> tuple[list[str], dict[str, Any]]:
            found = self._safeguards.check(self._loader, scaled(objective, loss_scale), problems) + more_problems()
            self._state.history.note_checks(self._safeguards.gradients.checks_passed, self._unsound)
            plan, ledger = self._state.budget.plan, self._state.budget.ledger
            return found, {"the ledger": ledger.state_dict(), "the last step": plan and plan.last_step}

        refuse(self._ranks.agree(self._placement.serving(inspect)))
        self._state.history.begin(method=self._safeguards.gradients.method)
        self._disclosure.begin()
        self._checked = True

    def _together(self, work: Callable[[], T]) -> list[T]:
        """Run `work`, which calls `_add`, and go on only if it went well, and alike, on every rank."""
        isolated, work = self._safeguards.gradients, self._placement.serving(work)
        outcome = self._ranks.attempt(
            work, lambda: (isolated.isolation, sorted(isolated.compared), self._unsound), self._facts
        )
        isolations, compared, unsound = zip(*outcome.notes, strict=True)
        self._state.history.note_checks(isolated.checks_passed, any(unsound))
        step, self._step = self._step, None
        if outcome.error is not None:
            raise outcome.error
        refuse(list(outcome.differences.values()))
        if step is not None:
            step.isolation = min(step.isolation, *isolations, key=ISOLATIONS.index)
            step.compared = step.compared.union(*compared)
        self._step = step
        return outcome.results

    def _facts(self) -> dict[str, Any]:
        if self._step is None:
            return {}
        mechanism = self._step.mechanism
        return {
            "which parameters are trainable": self._step.total.layout,
            "max_grad_norm": f"{mechanism.clipper.bound:.6g}",
            "noise_multiplier": f"{mechanism.noise.multiplier:.6g}",
            "bands": mechanism.noise.bands,
            "the number of steps": self.steps,
        }

    def _begin_epoch(self) -> None:
        """A step that the last epoch left unfinished is dropped unreleased."""
        self._step, self._new_epoch = None, False
        self._ranks.stay_equal(self._model)

    @property
    def _placement(self) -> Placement:
        return self._safeguards.placement

    @property
    def _unsound(self) -> bool:
        return self._used_graph and self._safeguards.gradients.unsound


def _noise_for(plan: Plan, bands: int, budget: Budget) -> IndependentNoise | BandedNoise:
    if bands == 1:
        return IndependentNoise(plan.noise_multiplier, budget.settings.secure_noise)
    steps = None if plan.last_step is None else plan.last_step - budget.steps
    return BandedNoise(plan.noise_multiplier, budget.settings.secure_noise, coefficients(bands, steps))


def _noise_bytes(model: nn.Module) -> int:
    return sum(p.numel() * max(p.element_size(), 4) for p in model.parameters() if p.requires_grad and not is_lazy(p))
