"""Private training, on one page. `PrivateTraining` and the callback are both clients of `Step`:

draw     each item with probability q                       (`PoissonLoader`, which may run ahead)
noise    N(0, (s_g C)²) on the sum and N(0, s_h²) on the counts, shared out over the ranks     (`_open`)
clip     each sample's gradient to a norm of at most C, and count its norm in one bin          (`add`)
account  one Gaussian mechanism at rate q, with multiplier (s_g⁻² + s_h⁻²)^-½                  (`release`)

The numbers q, C, s_g and s_h come from one frozen `Mechanism`, and the ledger's length is the only step counter.
With `bands`, items take turns to be drawn and the noise is correlated between steps, as `privacy.bands` explains.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_persample.data._dataset_indices import read_indices
from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.distributed._placement import Placement, placement_of
from lightning_persample.distributed._ranks import Ranks
from lightning_persample.distributed._sum import FlatSum
from lightning_persample.gradients._objective import Objective
from lightning_persample.model._sharding import sharding_problems
from lightning_persample.privacy._disclosure import Disclosure
from lightning_persample.privacy._draw import scaled
from lightning_persample.privacy._errors import PrivacyError, refuse
from lightning_persample.privacy._histogram import NormCounter
from lightning_persample.privacy._mechanism import Mechanism
from lightning_persample.privacy._noise import IndependentNoise
from lightning_persample.privacy._poisson_loader import Batching, PoissonLoader
from lightning_persample.privacy._random import Randomness
from lightning_persample.privacy._safeguards import THAWED, UNSOUND, ModelParameters, Safeguards, refuse_unequal_items
from lightning_persample.privacy._state import PrivacyState
from lightning_persample.privacy.accounting._budget import Budget, Plan
from lightning_persample.privacy.bands._coefficients import coefficients
from lightning_persample.privacy.bands._noise import BandedNoise

T = TypeVar("T")

_OUT_OF_ORDER = (
    "This draw is out of order: it was made for step {}, but the ledger stands at step {}. Call backward once on each "
    "draw, in the order in which they come. To leave one out, break, and iterate over the PrivateTraining again."
)


@dataclass
class OpenStep:
    """A step that has its noise, and has not been released."""

    mechanism: Mechanism
    total: FlatSum
    method: str = "loop"


class Step:
    """DP-SGD for one model. Call `load` and `check` for each loader. In each batch call `settle`, `plan`, and `add`
    within `together`, and after a draw's last batch, `release`.
    """

    _total: FlatSum | None
    _step: OpenStep | None

    def __init__(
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
        self.disclosure = Disclosure(state, model, speaks=ranks.rank == 0)
        self.randomness = Randomness(state.settings.seed, ranks.rank)
        self._total = self._step = None
        self._planned: Any = None
        self.checked = self._used_graph = False

    def load(self, loader: Any, batching: Batching, more_problems: Callable[[list[str]], list[str]]) -> None:
        """Train from this loader from now on, or refuse on all ranks, with `more_problems(problems)` in the list."""

        def inspect() -> tuple[list[str], dict[str, Any]]:
            items, problems = read_indices(loader, self._ranks.world_size)
            facts = self._state.settings.public()
            if items is not None:
                budget, most, size = self._state.budget, self._micro_batch_size, _noise_bytes(self._model)
                self.loader = PoissonLoader(loader, items, budget, self._ranks, batching, most, size)
                facts = self.loader.facts() | facts
            return problems + more_problems(problems), facts

        self.close()
        self.checked = False
        refuse(self._ranks.agree(inspect))

    def close(self) -> None:
        if hasattr(self, "loader"):
            self.loader.close()

    def plan(self, steps_left: int | None) -> Plan:
        """Fix the noise for the steps that are left, unless nothing has changed since that was last done."""
        budget, sampler, rotation = self._state.budget, self.loader.sampler, self.loader.rotation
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

    def settle(self) -> None:
        """Find where the weights live, and have the modules hold the parameters that the optimizer does."""
        if not self.checked:
            refuse(sharding_problems(self._model, self._ranks.world_size))
            self._safeguards.placement = placement_of(self._model, self._ranks, PrivacyError)
        self.placement.settle()

    def check(
        self, objective: Objective, loss_scale: float, problems: list[str], more_problems: Callable[[], list[str]]
    ) -> None:
        """Try the loss on fixed items of a new loader, and refuse on all ranks or on none.

        `problems` are known already, and `more_problems()` are looked for once the loss has run.
        """
        refuse_unequal_items(self.loader, self._ranks)

        def inspect() -> tuple[list[str], dict[str, Any]]:
            found = self._safeguards.check(self.loader, scaled(objective, loss_scale), problems) + more_problems()
            plan, ledger = self._state.budget.plan, self._state.budget.ledger
            return found, {"the ledger": ledger.state_dict(), "the last step": plan and plan.last_step}

        refuse(self._ranks.agree(self.placement.serving(inspect)))
        self._state.history.begin(method=self._safeguards.gradients.method)
        self.disclosure.begin()
        self.checked = True

    def together(self, work: Callable[[], T]) -> list[T]:
        """Run `work`, which calls `add`, and go on only if it went well, and alike, on every rank."""
        isolated, work = self._safeguards.gradients, self.placement.serving(work)
        outcome = self._ranks.attempt(work, lambda: isolated.method, self._facts)
        step, self._step = self._step, None
        if outcome.error is not None:
            raise outcome.error
        refuse(list(outcome.differences.values()))
        if step is not None and "graph" in outcome.notes:
            step.method = "graph"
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

    def begin_epoch(self) -> None:
        """A step that the last epoch left unfinished is dropped unreleased."""
        self._step = None
        self._ranks.stay_equal(self._model)

    def _open(self, objective: Objective, trainable: dict[str, nn.Parameter]) -> OpenStep:
        """Fix the mechanism, and start the sum from its noise, for every parameter that is trainable now."""
        if not trainable:
            raise PrivacyError("The model has no trainable parameter. Set requires_grad on at least one.")
        state = self._state
        state.budget.next_step()
        mechanism = Mechanism(self.loader.sampler, state.clipper, self._noise, state.histogram)
        for parameter in trainable.values():
            parameter.grad = None  # It may be a view of the last sum.
        if self._total is None or not self._total.reusable_for(trainable):
            self._total = None  # frees the old sum first
            self._total = self.placement.new_sum(trainable, extra=NormCounter.SIZE)
            self._safeguards.note_trainable(trainable)
        mechanism.start(self._total, self.randomness, self.steps, self._ranks)
        self.randomness.reseed_secretly("model", self.steps, self._ranks.device)
        self._safeguards.gradients.begin_step(objective)
        return OpenStep(mechanism, self._total)

    def add(self, batch: LogicalBatch, objective: Objective, loss_scale: float) -> None:
        """Clip the samples of a batch and add them to their step, which its draw's first batch opens."""
        at, step, self._step = batch.tag, self._step, None  # A step that fails is gone, and its noise with it.
        if at.step != self.steps or not (at.first or step):
            raise PrivacyError(_OUT_OF_ORDER.format(at.step, self.steps))
        self.parameters = parameters = ModelParameters.of(self._model)
        refuse(parameters.problems)
        with self._safeguards.around_the_loss(parameters):
            if step is None or at.first:
                step = self._open(scaled(objective, loss_scale), parameters.trainable)
            else:
                # A hook or the dataset may have seeded the generators since the step was opened.
                self.randomness.reseed_secretly(f"model/{at.batch + 1}", at.step, self._ranks.device)
            mechanism, total, norms = step.mechanism, step.total, []
            for gradients in self._safeguards.gradients.of(batch.drain()):
                refuse([f"'{name}' {THAWED}" for name in gradients.names if name not in total.parameters])
                norms.append(_over(gradients.squared_norms, loss_scale**2))
                with torch.no_grad():
                    total.add(gradients, _over(mechanism.weights(norms[-1]), loss_scale))
                del gradients  # frees its activations before the next are made
            mechanism.histogram.add(total.extra, norms)
            if at.last:
                self._safeguards.gradients.end_step()
        refuse([UNSOUND] if self._unsound else [])
        self._step = step

    def release(self) -> dict[nn.Parameter, Tensor]:
        """Sum over the ranks and account. Returns the gradient of each parameter that the step is for."""
        step, self._step = self._step, None
        if step is None:
            raise PrivacyError("This private step has been released already, or has failed.")
        step.mechanism.finish(step.total, self.randomness, self.steps, self._ranks)
        self._state.budget.ledger.add(step.mechanism.entry)
        # All that follows is post-processing.
        self._state.record(step.mechanism, step.total.extra, method=step.method)
        self._used_graph |= step.method == "graph"
        for name, row in self._safeguards.padding_rows.items():
            step.total.zero_row(name, row)
        return step.total.by_parameter()

    def explain(self) -> str:
        """How each parameter's per-sample gradient is computed, and why."""
        return self._safeguards.explain()

    @property
    def steps(self) -> int:
        return self._state.budget.steps

    @property
    def placement(self) -> Placement:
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


def _over(values: Tensor, divisor: float) -> Tensor:
    return values if divisor == 1 else values / divisor
