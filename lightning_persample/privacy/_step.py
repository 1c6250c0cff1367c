"""Private training, on one page. `PrivateTraining` and the callback are both clients of `Step`:

draw     each unit with probability q                                       (`PoissonLoader`, which may run ahead)
clip     each unit's gradient to a norm of at most C, count its norm in one bin, and clip what it logs     (`add`)
noise    N(0, (s_g C)²) on the sum over all ranks, and further noise on the counts and the logs        (`release`)
account  one Gaussian mechanism at rate q, whose multiplier is shared out among the three              (`release`)

The numbers q, C and s_g come from one frozen `Mechanism`, and the ledger's length is the only step counter.
With `bands`, items take turns to be drawn and the noise is correlated between steps, as `privacy.bands` explains.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_persample.data._dataset_indices import read_indices
from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.distributed._placement import Placement, placement_of
from lightning_persample.distributed._ranks import Ranks
from lightning_persample.distributed._sum import FlatSum
from lightning_persample.gradients._objective import Objective
from lightning_persample.model._index import indexed
from lightning_persample.model._sharding import sharding_problems
from lightning_persample.privacy._curves import Curves
from lightning_persample.privacy._disclosure import Disclosure
from lightning_persample.privacy._errors import PrivacyError, refuse
from lightning_persample.privacy._execution import Execution
from lightning_persample.privacy._idle import IdleWatch
from lightning_persample.privacy._kept_state import THAWED
from lightning_persample.privacy._layers import layer_problems
from lightning_persample.privacy._mechanism import Mechanism
from lightning_persample.privacy._metric_means import add_to_metrics, states_by_metric
from lightning_persample.privacy._noise import IndependentNoise
from lightning_persample.privacy._optimizers import held_by, warn_of_unheld, without_optimizer_steps
from lightning_persample.privacy._poisson_loader import Batching, PoissonLoader
from lightning_persample.privacy._random import Randomness
from lightning_persample.privacy._safeguards import (
    NOT_EXPLAINED,
    ModelParameters,
    packing_problems,
    refuse_unequal_items,
)
from lightning_persample.privacy._source import GradientSource, Watch, alike
from lightning_persample.privacy._state import PrivacyState
from lightning_persample.privacy.accounting._budget import Budget, Plan
from lightning_persample.privacy.bands._coefficients import coefficients
from lightning_persample.privacy.bands._noise import BandedNoise

_OUT_OF_ORDER = (
    "This draw is out of order: it was made for step {}, but the ledger stands at step {}. Call backward once on each "
    "draw, in the order in which they come. To leave one out, break, and iterate over the PrivateTraining again."
)
_SHARDED_LATE = (
    "Parameters have been sharded, or sharded ones replaced or cast, after the first private step. Do that before "
    "training begins, or make a new PrivateTraining and load this one's state_dict into it."
)


@dataclass
class _OpenStep:
    mechanism: Mechanism
    total: FlatSum
    layout: dict[Hashable, int]


class Step:
    """DP-SGD for one model.

    Call `load` and then `check` for each loader. For each batch call `settle`, `plan` and `add`, and after the last
    batch of a draw, `release`. All ranks make the same calls.

    Args:
        optimizers: Gives the optimizers and schedulers that are known so far.

    Attributes:
        source: Gives the per-sample gradients, from the first `check` on.
        curves: The noisy means of the values that the loss reports.
    """

    def __init__(
        self,
        state: PrivacyState,
        model: nn.Module,
        ranks: Ranks,
        execution: Execution,
        optimizers: Callable[[], list[Any]],
    ) -> None:
        self._state, self._model, self._ranks = state, model, ranks
        self._execution, self._optimizers = execution, optimizers
        self.disclosure = Disclosure(state, model, speaks=ranks.rank == 0)
        self.randomness = Randomness(state.settings.seed, ranks.rank)
        self.curves = Curves(exact=state.settings.statistics == "exact")
        self.placement = Placement(ranks)
        self.source: GradientSource
        self.checked = False
        self._total: FlatSum | None = None
        self._open: _OpenStep | None = None
        self._failed: _OpenStep | None = None
        self._planned: Any = None
        self._trained: set[tuple[str, ...]] = set()
        self._unknown: list[Any] = []
        self._means: dict[Hashable, Tensor] | None = None
        self._idle = IdleWatch(state, speaks=ranks.rank == 0)

    def load(self, loader: Any, batching: Batching, more_problems: Callable[[list[str]], list[str]]) -> None:
        """Train from this loader from now on, or refuse on all ranks, with `more_problems(problems)` in the list."""

        def inspect() -> tuple[list[str], dict[str, Any]]:
            items, problems = read_indices(loader, self._ranks.world_size)
            facts = self._state.settings.public()
            if items is not None:
                budget, most, size = self._state.budget, self._execution.micro_batch_size, _noise_bytes(self._model)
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
            self.placement = placement_of(self._model, self._ranks, PrivacyError)
        self.placement.settle()

    def check(self, objective: Objective, problems: list[str], more_problems: Callable[[], list[str]] = list) -> None:
        """Try the loss on made-up samples, and refuse on all ranks or on none.

        `problems` are known already, and `more_problems()` are looked for once the loss has run.
        """
        refuse_unequal_items(self.loader, self._ranks)
        self.source = GradientSource(self.loader, self._execution, self._state.clipper.by_parameter)

        def inspect() -> tuple[list[str], dict[str, Any]]:
            parameters, samples = ModelParameters.of(self._model), self.loader.check_samples()
            found = problems + parameters.problems + layer_problems(self._model)
            found += packing_problems(samples, grouped=self.loader.groups is not None)
            found += self._state.clipper.problems([*dict(self._model.named_parameters())], [*parameters.trainable])
            try:
                with self._around_the_loss(parameters):
                    self.source.check(self._with_roots(objective), samples)
            except PrivacyError as error:
                found.append(str(error).removeprefix("Cannot train privately:\n- "))
            except Exception:
                refuse(found)  # They may be the cause.
                raise
            found += more_problems()
            plan, ledger = self._state.budget.plan, self._state.budget.ledger
            return found, {"the ledger": ledger.state_dict(), "the last step": plan and plan.last_step}

        refuse(self._ranks.agree(self.placement.serving(inspect)))
        self._state.history.begin(method=self.source.method)
        self.disclosure.begin()
        self.checked = True

    def begin_epoch(self) -> None:
        """A step that the last epoch left unfinished is dropped unreleased."""
        self._open = None
        self._ranks.stay_equal(self._model)

    def add(
        self,
        batch: LogicalBatch,
        objective: Objective,
        before: Callable[[], object] = list,
        watch: Watch | None = alike,
    ) -> None:
        """Run `before()`, and add the batch to its step. All ranks raise unless it went well and alike on all.

        If `watch` finds that the draw's later batches have the same loss, their units run now, in even micro-batches.
        """

        def work() -> None:
            before()
            at, self._open = batch.tag, None if batch.tag.first else self._open
            if at.step != self.steps or not (at.first or self._open):
                self._open = None
                raise PrivacyError(_OUT_OF_ORDER.format(at.step, self.steps))
            if not batch.done:
                with indexed(self._model):
                    self._add(batch, self._with_roots(objective), watch)

        outcome = self._ranks.attempt(self.placement.serving(work), lambda: self._open is not None, self._facts)
        if outcome.error is not None or outcome.differences:
            self._open, self._failed = None, self._open if all(outcome.notes) and not outcome.differences else None
            if outcome.error is not None:
                raise outcome.error
            refuse(list(outcome.differences.values()))

    def _add(self, batch: LogicalBatch, objective: Objective, watch: Watch | None) -> None:
        at, later = batch.tag, [] if watch is None else self.loader.ahead_of(batch)
        self.parameters = parameters = ModelParameters.of(self._model)
        refuse(parameters.problems)
        if not parameters.trainable:
            raise PrivacyError("The model has no trainable parameter. Set requires_grad on at least one.")
        if at.first:
            self._state.budget.next_step()
            for parameter in parameters.trainable.values():
                parameter.grad = None  # It may be a view of the last sum.
        with (
            self._around_the_loss(parameters),
            self.source.batch(objective, watch if watch and later else alike) as same,
        ):
            later = later if same else []
            step = self._open = self._open or self._start(parameters.trainable)
            refuse([f"'{name}' {THAWED}" for name in parameters.trainable if name not in step.total.parameters])
            # A hook, the dataset or the fixed call may have set or shown the generators' state.
            self.randomness.reseed_secretly(
                "model" if at.first else f"model/{at.batch + 1}", at.step, self._ranks.device
            )
            norms, values = [], []
            for gradients in self.source.gradients([batch, *later], step.layout):
                norms.append(_over(gradients.squared_norms, gradients.scale**2))
                values += [] if gradients.values is None else [gradients.values]
                with torch.no_grad():
                    step.total.add(
                        gradients, _over(step.mechanism.weights(norms[-1], gradients.names), gradients.scale)
                    )
                del gradients  # frees its activations before the next are made
            step.mechanism.count(step.total.extra, norms, values)
        for each in later:
            each.done = True

    def _start(self, trainable: dict[str, nn.Parameter]) -> _OpenStep:
        """Fix the mechanism, and start an empty sum for every parameter that is trainable now."""
        state, layout = self._state, self.source.effects.distinct
        sums = self.curves.sums(layout, next(iter(trainable.values())).device)
        mechanism = Mechanism(self.loader.sampler, state.clipper, self._noise, state.histogram, sums)
        total, self._total = self._total, None
        if total is None or not total.reusable_for(trainable) or len(total.extra) != mechanism.extra_size:
            del total  # frees the old sum first
            total = self.placement.new_sum(trainable, extra=mechanism.extra_size)
        self._total = total
        mechanism.start(total, self.randomness, self.steps, self._ranks)
        if tuple(trainable) not in self._trained and not (held := held_by(self._optimizers())).isdisjoint(
            trainable.values()
        ):
            self._trained.add(tuple(trainable))
            warn_of_unheld(trainable, held, "Their gradients use up part of max_grad_norm, and train nothing.")
        return _OpenStep(mechanism, total, layout)

    def release(self) -> dict[nn.Parameter, Tensor]:
        """Sum over the ranks, add the noise and account. Returns the gradient of each parameter of the step."""
        step, self._open = self._open, None
        if step is None:
            raise PrivacyError("This private step has been released already, or has failed.")
        self._spend(step)
        # All that follows is post-processing.
        self.curves.push(step.mechanism, step.total.extra)
        self._means = None
        effects = self.source.effects
        effects.apply(self.means() if effects.stored else {}, self._unknown)
        if states := states_by_metric(effects.layout):
            share = step.mechanism.sampler.expected_size / self._ranks.world_size
            add_to_metrics(self.source.metrics, states, self.means(), share)
        self._idle.stepped()
        for name, row in self.source.padding_rows.items():
            step.total.zero_row(name, row)
        return step.total.by_parameter()

    @contextmanager
    def spent_if_it_fails(self) -> Iterator[None]:
        """If `add` raises here, count its step as spent, on noise alone, so that the next draw is in order."""
        self._failed = None
        try:
            yield
        except Exception as error:
            if self._failed is not None and not isinstance(error, PrivacyError):
                self._failed.total.zero()
                self._spend(self._failed)
            raise

    def _spend(self, step: _OpenStep) -> None:
        step.mechanism.finish(step.total, self.randomness, self.steps, self._ranks)
        self._state.budget.ledger.add(step.mechanism.entry)
        self._state.record(step.mechanism, step.total.extra, method=self.source.method)

    def means(self, *, exact: bool = False) -> dict[Hashable, Tensor]:
        """The noisy mean of each value that the latest step reported, where there is one. It waits for the device."""
        if exact:
            return self._by_key(self.curves.exact_means)
        if self._means is None:
            self._means = self._by_key(self.curves.means)
        return self._means

    def window_lengths(self) -> dict[Hashable, int]:
        """Over how many of the latest steps each of `means` is taken."""
        return self._by_key(self.curves.window_lengths)

    def _by_key(self, read: Callable[[Any], dict[Hashable, Any]]) -> dict[Hashable, Any]:
        """The states of a metric share one window, and equal values one release."""
        same = self.source.effects.same if self.checked else {}
        found = read([[same[key] for key in keys] for keys in states_by_metric(same).values()])
        return {key: found[first] for key, first in same.items() if first in found}

    def explain(self) -> str:
        """How each parameter's per-sample gradient is computed, and why."""
        return self.source.runner.explain(self._model) if hasattr(self, "source") else NOT_EXPLAINED

    @property
    def steps(self) -> int:
        return self._state.budget.steps

    @property
    def is_noiseless(self) -> bool:
        return self._state.budget.noise_multiplier == 0

    def _with_roots(self, objective: Objective) -> Objective:
        return replace(objective, roots=(*objective.roots, *self._optimizers()), data=(self.loader.loader.dataset,))

    @contextmanager
    def _around_the_loss(self, parameters: ModelParameters) -> Iterator[None]:
        refuse([] if self.placement.knows(parameters.sharded) else [_SHARDED_LATE])
        with (
            self._ranks.without_collectives(PrivacyError),
            without_optimizer_steps(parameters.every),
            self.placement.readable(),
        ):
            yield

    def _facts(self) -> dict[str, Any]:
        if self._open is None:
            return {}
        mechanism = self._open.mechanism
        return {
            "which parameters are trainable": self._open.total.layout,
            "what the step logs": list(self._open.layout.items()),
            "max_grad_norm": f"{mechanism.clipper.bound:.6g}",
            "noise_multiplier": f"{mechanism.noise.multiplier:.6g}",
            "bands": mechanism.noise.bands,
            "the number of steps": self.steps,
        }


def _noise_for(plan: Plan, bands: int, budget: Budget) -> IndependentNoise | BandedNoise:
    if bands == 1:
        return IndependentNoise(plan.noise_multiplier, budget.settings.secure_noise)
    steps = None if plan.last_step is None else plan.last_step - budget.steps
    return BandedNoise(plan.noise_multiplier, budget.settings.secure_noise, coefficients(bands, steps))


def _noise_bytes(model: nn.Module) -> int:
    return sum(p.numel() * max(p.element_size(), 4) for p in model.parameters() if p.requires_grad and not is_lazy(p))


def _over(values: Tensor, divisor: float) -> Tensor:
    return values if divisor == 1 else values / divisor
