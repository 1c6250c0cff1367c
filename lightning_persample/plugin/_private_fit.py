"""One private fit: what Lightning's loop needs in order to run a `Step`."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from lightning_persample.data._dataset_indices import read_indices
from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.distributed._sum import average_gradients
from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients.loop._state import State
from lightning_persample.model._index import ModelIndex, indexed
from lightning_persample.plugin import _lightning, _patches, _refusals
from lightning_persample.plugin._calls import StepCalls, closing
from lightning_persample.plugin._closure import step_without_loss
from lightning_persample.plugin._feed import Feed
from lightning_persample.plugin._pace import Pace
from lightning_persample.plugin._poisson import LoaderView, UntilUsed
from lightning_persample.plugin._private_logs import PrivateLogs
from lightning_persample.plugin._progress import Progress
from lightning_persample.privacy._draw import (
    FLOAT16_LOSS_SCALE,
    Draw,
    LossFunction,
    Parameters,
    autocast_in_the_loss,
    training_only,
)
from lightning_persample.privacy._errors import PrivacyError, refuse
from lightning_persample.privacy._execution import Execution
from lightning_persample.privacy._optimizers import held_by, warn_of_unheld
from lightning_persample.privacy._poisson_loader import Batching, DrawPosition
from lightning_persample.privacy._random import Randomness, UserGenerators
from lightning_persample.privacy._raw_gradients import GradientGuard
from lightning_persample.privacy._state import PrivacyState
from lightning_persample.privacy._step import Step
from lightning_persample.privacy.accounting._budget import Plan


class _NoBudget(BaseException):
    """Not an Exception, so that the step's own handlers let it through."""


def _end_the_step(*_: Any) -> None:
    raise _NoBudget


class PrivateFit:
    """Replaces the training loader with Poisson draws, and hands each to ``step``.

    ``on_change`` is called whenever the report has changed, before the weights do.
    """

    def __init__(
        self,
        trainer: Trainer,
        state: PrivacyState,
        execution: Execution,
        on_change: Callable[[], None],
    ) -> None:
        self.trainer, self._state, self._on_change = trainer, state, on_change
        self._module = trainer.lightning_module
        self._calls = StepCalls(trainer, PrivacyError)
        self._ranks = self._calls.ranks
        self.step = Step(state, self._module, self._ranks, execution, self._optimizers)
        self.progress: Progress | None = None
        self._generators = UserGenerators(self._ranks.device)
        self._guard = GradientGuard()
        self._logs = PrivateLogs(trainer, self._calls, self.step)
        self._unheld: list[str] = []
        self._feed: Feed
        self._taken: DrawPosition | None = None
        self._last_step: int | None = None
        self._pace: Pace | None = None
        self._once_whole = ExitStack()  # patches that wait until the model is built
        self._epoch = -1

    @contextmanager
    def attached(self) -> Iterator[None]:
        trainer = self.trainer
        if problems := _refusals.fatal_problems(trainer):
            if (loader := _lightning.passed_train_loader(trainer)) is not None:
                problems += read_indices(loader, trainer.world_size)[1]
            refuse(problems + _refusals.loop_problems(trainer) + _refusals.all_set_up_problems(trainer))
        with ExitStack() as stack:
            stack.callback(self._end)
            stack.enter_context(self._once_whole)
            stack.enter_context(_patches.intercept_loaders(trainer, "train", self._load))
            stack.enter_context(_patches.intercept_loaders(trainer, "fit", self._generators.call))
            stack.enter_context(self._calls.watching_arrivals(self._state_held))
            stack.enter_context(_patches.take_over_step(trainer, "training_step", self._training_step))
            stack.enter_context(_patches.take_over_optimizer_step(trainer, self._optimizer_step))
            stack.enter_context(_patches.after_backward(trainer, self._after_backward))
            stack.enter_context(_patches.without_ddp_wrapper(trainer, partial(self._ranks.start_equal, self._module)))
            stack.enter_context(_patches.without_scaler(trainer))
            stack.enter_context(_patches.keep_batch_norm_statistics(trainer))
            stack.enter_context(self._guard.watching())
            self._state.in_a_fit = True
            yield

    def begin_training(self) -> None:
        if _refusals.shards(self.trainer):  # That strategy leaves whatever is not sharded as each rank made it.
            self.step.settle()
            self._ranks.start_equal(self._module)
        self._generators.put_aside()
        self._once_whole.enter_context(self._logs.attached())
        randomness = Randomness(self._state.settings.seed, self._ranks.rank)
        randomness.reseed_secretly("fit", self.step.steps, self._ranks.device)
        if self._state.budget.noise_multiplier is None and not self.trainer.global_step:
            # For hooks that read it before the first batch. What goes wrong here is listed then, with the rest.
            with suppress(PrivacyError):
                self.step.plan(self._steps_to_plan(0))
        self._on_change()

    def _end(self) -> None:
        """After an error too. No gradient is left on the model."""
        self._state.in_a_fit = False
        self.step.close()
        self._module.zero_grad(set_to_none=True)
        self._generators.restore()

    # The loader

    def _load(self, request: Callable[[], Any]) -> Feed:
        trainer, given = self.trainer, self._generators.call(request)

        def more_problems(found: list[str]) -> list[str]:
            problems = _refusals.loop_problems(trainer)
            return problems + (_refusals.all_set_up_problems(trainer) if found or problems else [])

        def steps_left() -> int | None:
            return self._steps_left(_lightning.batches_begun(trainer))

        batching = Batching(
            self._positions, steps_left, trainer.accumulate_grad_batches, _lightning.injects_samplers(trainer)
        )
        self.step.load(given, batching, more_problems)
        loader, self._last_step = self.step.loader, None
        draws = loader if self._automatic else UntilUsed(loader, lambda: self.step.steps)
        self._feed = Feed.of(trainer, LoaderView(given, len(loader)), "max_size_cycle", lambda *_: draws, self._shown)
        return self._feed

    def _positions(self) -> range:
        return range(_lightning.batches_begun(self.trainer), int(self.trainer.num_training_batches))

    def _shown(self, *_: Any) -> Any:
        """What Lightning and its batch hooks get."""
        return self.step.loader.placeholder()

    def _state_held(self) -> AbstractContextManager[Any]:
        """Lightning runs the transfer hooks on the made-up batch, and nothing of that may stay."""
        if not self._calls.has_transfer_hooks():
            return nullcontext()
        self.step.placement.settle()  # FSDP frees gathered weights, which must not be held then.
        return State([self._module, vars(self.trainer)["datamodule"]], [self.step.loader.loader.dataset]).call()

    # The step

    @property
    def _automatic(self) -> bool:
        return self._module.automatic_optimization

    def _training_step(self, original: Callable[..., Any], batch: Any, *args: Any) -> Any:
        logical, loader = self._feed.current, self.step.loader
        if logical is None:
            raise PrivacyError(f"Cannot train privately: {loader.why_stacked}.")
        if logical.tag.first:
            _lightning.forget_step_logs(self.trainer)
        if not self._automatic:
            origin = f"{type(self._module).__name__} uses manual optimization, so what its training_step gets"
            if self._pace is not None and self._state.budget.steps_allowed == 0:
                return self._step_without_budget(partial(original, Draw(_end_the_step, origin), *args))
            return original(Draw(partial(self._backward, logical), origin), *args)
        self.step.settle()
        scale = FLOAT16_LOSS_SCALE if self.trainer.precision == "16-mixed" else 1.0
        objective = replace(self._calls.objective(loader.collate_fn, self._logs.loss), scale=scale)
        with ExitStack() as stack:
            if not logical.done:
                stack.enter_context(indexed(self._module))
                stack.enter_context(self._only_what_optimizers_hold())
            gradients = self._add(logical, objective, partial(self._verify_batch, logical, batch))
        # A backward() of the user's own, in an earlier hook, may have left raw gradients.
        self._guard.clear(self.step.parameters.every)
        return closing(*self._logs.output(), partial(self._guard.write, gradients))

    def _step_without_budget(self, step: Callable[[], Any]) -> Any:
        """If the optimizers came to step less often than was planned for, the budget ends before ``max_steps``."""
        trainable = {parameter: parameter.requires_grad for parameter in self._module.parameters()}
        with suppress(_NoBudget):
            return step()
        for parameter, flag in trainable.items():  # toggle_optimizer was cut off from its untoggle
            parameter.requires_grad_(flag)
        self.trainer.should_stop = True
        rank_zero_warn(
            f"target_epsilon is spent after {self.trainer.global_step} of max_steps={self.trainer.max_steps}, so the "
            "fit stops. Give DifferentialPrivacy total_steps, the number of draws that the fit uses."
        )
        return None

    def _only_what_optimizers_hold(self) -> AbstractContextManager[None]:
        """The gradient of any other parameter would use up part of the bound, and train nothing."""
        held, trainable = held_by(self.trainer.optimizers), ModelIndex.of(self._module).trainable
        unheld = [name for name, parameter in trainable.items() if parameter not in held]
        if not 0 < len(unheld) < len(trainable):
            return nullcontext()
        if unheld != self._unheld:
            self._unheld = unheld
            warn_of_unheld(trainable, held, "They get no gradient.")
        return training_only(self._module, held.intersection(trainable.values()))

    def _backward(self, logical: LogicalBatch, loss_fn: LossFunction, parameters: Parameters) -> None:
        self.step.settle()
        given = self._calls.objective(self.step.loader.collate_fn, partial(self._logs.loss, step=loss_fn), loss_fn)
        with (
            training_only(self._module, parameters),
            autocast_in_the_loss(given, self._ranks.device) as objective,
            self.step.spent_if_it_fails(),
        ):
            gradients = self._add(logical, objective, verify=list)
        for parameter, gradient in gradients.items():
            parameter.grad = gradient

    def _add(
        self, logical: LogicalBatch, objective: Objective, verify: Callable[[], object]
    ) -> dict[nn.Parameter, Tensor]:
        """Add a batch to its step. Returns the step's gradients if that was its last batch."""

        def before() -> None:
            verify()
            if logical.tag.first:
                self._plan()

        try:
            if not self.step.checked:
                self._check(objective)
            if self._epoch != self.trainer.current_epoch:
                self._epoch = self.trainer.current_epoch
                self.step.begin_epoch()
            with self._calls.isolated(), self._logs.held_back():
                batches = self._calls.accumulation
                self.step.add(logical, objective, before, batches.watch if batches.alike else None)
        except PrivacyError:
            self._on_change()
            raise
        if not logical.tag.last:
            return {}
        gradients = self.step.release()
        self._logs.flush()
        self._on_change()
        self.progress.stepped()  # type: ignore[union-attr]
        if self._state.budget.steps_allowed == 0 and self._steps_left(0) is None:
            # Only then, as Lightning also validates when it is told to stop.
            self.trainer.should_stop = True
        return gradients

    def _verify_batch(self, logical: LogicalBatch, batch: Any) -> None:
        """Refuse what hooks and optimizers can do to put Lightning's batches out of step with the draws."""
        trainer, at = self.trainer, logical.tag
        if at is self._taken:
            refuse([f"The optimizer {type(trainer.optimizers[0]).__name__} {_refusals.REEVALUATION}"])
        self._taken = at
        steady = trainer.accumulate_grad_batches == self.step.loader.batching.accumulation
        if not steady or at.last == _lightning.is_accumulating(trainer):
            refuse([f"A hook {_refusals.CHANGING_ACCUMULATION}"])
        if at.step != self.step.steps:
            refuse([_refusals.SKIPPED])
        self._calls.verify_arrival(batch, "a made-up batch")

    def _optimizer_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return step_without_loss(original, *args, **kwargs) if self._automatic else original(*args, **kwargs)

    def _after_backward(self) -> None:
        if not self._automatic:  # With no DDP wrapper, nothing else would keep the ranks' weights equal.
            average_gradients(self._module, self._ranks)

    def _optimizers(self) -> list[Any]:
        return [*self.trainer.optimizers, *(config.scheduler for config in self.trainer.lr_scheduler_configs)]

    # Checking and planning

    def _check(self, objective: Objective) -> None:
        def more_problems() -> list[str]:
            try:
                self._plan()
            except PrivacyError as error:
                return [str(error)]
            return []

        with self._calls.isolated(), self._logs.held_back():
            self.step.check(objective, _refusals.optimization_problems(self.trainer), more_problems)
        if self.progress is None:
            position = _lightning.batches_begun(self.trainer) - 1
            left = self._steps_to_plan(position) or self._state.budget.steps_allowed
            self.progress = Progress(self.trainer, self._state, self._plan(), left, self._logs.windows)

    def _plan(self) -> Plan:
        """The plan for the rest of the fit, from the batch in progress on."""
        return self.step.plan(self._steps_to_plan(_lightning.batches_begun(self.trainer) - 1))

    def _steps_to_plan(self, position: int) -> int | None:
        trainer, left, steps = self.trainer, self._steps_left(position), self.step.steps
        if self._automatic or left is None:
            return left
        # That is only an upper bound, as a batch may leave its draw unused, or step several optimizers.
        if self._last_step is None or self._last_step <= steps or not self.step.checked:
            self._last_step = steps + left
        if trainer.max_steps == -1 or self._state.settings.target_epsilon is None:
            return self._last_step - steps
        self._pace = self._pace or Pace(len(trainer.optimizers))
        return min(self._last_step, self._pace.last_step(steps, trainer.global_step, trainer.max_steps)) - steps

    def _steps_left(self, position: int) -> int | None:
        trainer, accumulation = self.trainer, self.step.loader.batching.accumulation
        if not self._automatic and self._state.settings.total_steps is not None:
            return None
        limits = [] if trainer.max_steps == -1 else [trainer.max_steps - trainer.global_step]
        if trainer.max_epochs not in (None, -1) and _lightning.max_epochs_was_set(trainer):
            steps_in_epoch = math.ceil(trainer.num_training_batches / accumulation)
            limits.append(steps_in_epoch * (trainer.max_epochs - trainer.current_epoch) - position // accumulation)
        return min(limits, default=None)
