"""One private fit: where Lightning's loop meets the DP-SGD step of the privacy package."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.nn.parameter import is_lazy

from lightning_persample._patch import patch_attributes
from lightning_persample.data._dataset_indices import read_indices
from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.gradients._errors import SamplesMixError
from lightning_persample.gradients._runner import Runner
from lightning_persample.model._held import HeldState
from lightning_persample.plugin import _lightning, _ranks, _refusals
from lightning_persample.plugin._calls import StepCalls
from lightning_persample.plugin._closure import step_without_loss
from lightning_persample.plugin._feed import Feed
from lightning_persample.plugin._first_check import first_check, refuse_unequal_items
from lightning_persample.plugin._generators import UserGenerators
from lightning_persample.plugin._poisson import DrawPosition, LoaderView, PoissonLoader
from lightning_persample.plugin._progress import Progress
from lightning_persample.privacy._dpsgd import DPSGD
from lightning_persample.privacy._errors import PrivacyError, refuse
from lightning_persample.privacy._random import Randomness
from lightning_persample.privacy._step import Step
from lightning_persample.privacy.accounting._budget import Plan


class PrivateFit:
    """Replaces the training loader with Poisson draws, and ``training_step`` with a clipped and noised sum.

    ``on_change`` is called whenever the report has changed, before the weights do.
    """

    def __init__(
        self, trainer: Trainer, dpsgd: DPSGD, method: str, micro_batch_size: int | None, on_change: Callable[[], None]
    ) -> None:
        self.trainer, self._dpsgd, self._method, self._micro_batch_size = trainer, dpsgd, method, micro_batch_size
        self._on_change = on_change
        self._module = trainer.lightning_module
        self._calls = StepCalls(trainer, PrivacyError)
        self._generators = UserGenerators()
        self._monitors: list[tuple[str, str]] = []
        self._feed: Feed
        self._loader: PoissonLoader
        self._checked: PoissonLoader | None = None
        self._taken: DrawPosition | None = None
        self._step: Step | None = None
        self._planned: Any = None
        self._epoch = -1
        self.runner: Runner | None = None
        self.progress: Progress | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        trainer, strategy = self.trainer, self.trainer.strategy
        if problems := _refusals.fatal_problems(trainer):
            if (loader := _lightning.passed_train_loader(trainer)) is not None:
                problems += read_indices(loader, trainer.world_size)[1]
            refuse(problems + _refusals.loop_problems(trainer) + _refusals.set_up_problems(trainer))
        with ExitStack() as stack:
            stack.callback(self._generators.restore)
            stack.callback(self._dpsgd.stop)
            stack.enter_context(_lightning.intercept_loaders(trainer, "train", self._load))
            stack.enter_context(_lightning.intercept_loaders(trainer, "fit", self._generators.call))
            stack.enter_context(_lightning.watch_training_logs(trainer, self._refuse_if_monitored))
            stack.enter_context(self._calls.watching_arrivals(self._state_held))
            optimizer_step = partial(step_without_loss, strategy.optimizer_step)
            stack.enter_context(
                patch_attributes(strategy, training_step=self._training_step, optimizer_step=optimizer_step)
            )
            if isinstance(strategy, DDPStrategy):
                stack.enter_context(patch_attributes(strategy, configure_ddp=partial(_ranks.start_equal, trainer)))
            yield

    def begin_training(self) -> None:
        self._monitors = _refusals.monitors(self.trainer)
        self._generators.put_aside()
        randomness = Randomness(self._dpsgd.settings.seed, self.trainer.global_rank)
        randomness.reseed_secretly("fit", self._dpsgd.budget.steps, self.trainer.strategy.root_device)
        if self._dpsgd.budget.noise_multiplier is None and not self.trainer.global_step:
            # For hooks that read it before the first batch. What goes wrong here is listed then, with the rest.
            with suppress(PrivacyError):
                self._plan(0)
        self._on_change()

    def _load(self, request: Callable[[], Any]) -> Feed:
        trainer, given = self.trainer, self._generators.call(request)
        population, problems = read_indices(given, trainer.world_size)
        if problems := problems + _refusals.loop_problems(trainer):
            problems += _refusals.set_up_problems(trainer)
        facts = {}
        if population is not None:
            self._loader = loader = PoissonLoader(given, population, trainer, self._dpsgd, self._micro_batch_size)
            facts = {
                "dataset length": len(population.indices),
                "subset indices": population.fingerprint,
                "expected batch size": loader.expected_batch_size,
                "batches in an epoch": len(loader),
                "accumulate_grad_batches": loader.accumulation,
            }
        _refusals.agree(trainer, lambda: (problems, facts | self._dpsgd.settings.public()))
        self._feed = Feed(LoaderView(given, len(loader)), "max_size_cycle", lambda *_: loader)
        return self._feed

    @contextmanager
    def _state_held(self) -> Iterator[None]:
        """Undo what a transfer hook writes to the model outside the step's guard. The first check refuses it."""
        held = HeldState(self._module) if is_overridden("on_after_batch_transfer", self._module) else None
        try:
            yield
        finally:
            if held is not None:
                held.undo()

    def _refuse_if_monitored(self, hook: str, name: str) -> None:
        if self._monitors and hook not in ("on_train_start", "on_train_epoch_start"):
            refuse(_refusals.monitor_problems(self._monitors, hook, [name]))

    def _training_step(self, batch: Any, *_: Any) -> dict[str, Any]:
        trainer, logical = self.trainer, self._feed.current
        if self._checked is not self._loader:
            self._start()
        if logical is None:
            raise PrivacyError(f"Cannot train privately: {self._loader.why_stacked}.")
        if self._epoch != trainer.current_epoch:
            # A step that the last epoch left unfinished is dropped unreleased.
            self._epoch, self._step = trainer.current_epoch, None
            _ranks.stay_equal(trainer)
        try:
            digests = self._calls.run(partial(self._add, logical, batch))
        except SamplesMixError:
            self._dpsgd.note_mismatch()
            self._on_change()
            raise
        if len(set(digests)) > 1:
            refuse([_refusals.UNEQUAL_TRAINABLE])
        # A backward() of the user's own, in the step or a hook, has left raw gradients, which ours would be added to.
        self._module.zero_grad(set_to_none=True)
        if not logical.tag.last:
            return self._calls.output({})
        step, self._step = self._step, None
        with self._calls.isolated():
            gradients = step.release()  # type: ignore[union-attr]
        self._on_change()
        self.progress.stepped()  # type: ignore[union-attr]
        if self._dpsgd.budget.steps_allowed == 0 and self._steps_left(0) is None:
            # Only then, as Lightning also validates when it is told to stop.
            trainer.should_stop = True
        return self._calls.output(gradients)

    def _add(self, logical: LogicalBatch, batch: Any) -> bytes:
        """Add a batch to its step. Returns the digest of the parameters that the step is for."""
        trainer = self.trainer
        if logical.tag is self._taken:
            refuse([f"The optimizer {type(trainer.optimizers[0]).__name__} {_refusals.REEVALUATION}"])
        self._taken = logical.tag
        steady = trainer.accumulate_grad_batches == self._loader.accumulation
        if not steady or logical.tag.last == _lightning.is_accumulating(trainer):
            refuse([f"A hook {_refusals.CHANGING_ACCUMULATION}"])
        refuse(_refusals.hook_problems(self._module))
        self._calls.adopt(logical, batch)
        if logical.tag.first:
            _lightning.forget_step_logs(trainer)
            self._plan(_lightning.batches_begun(trainer) - 1)
            self._step = self._dpsgd.step()
        else:
            # As opening a step does: a hook or the dataset may have seeded the generators since.
            self._loader.scramble(f"model/{_lightning.batches_begun(trainer)}", logical.tag.step)
        if self._step is None or self.runner is None or logical.tag.step != self._dpsgd.budget.steps:
            raise PrivacyError(
                "A training batch was skipped without running training_step, so this draw is not the one for this "
                "step. An optimizer_step override must always run optimizer_closure."
            )
        self._step.add(itertools.chain.from_iterable(map(self.runner.parts, logical.drain())))
        return self._step.sums.digest

    def _start(self) -> None:
        """Find all that can be known about a new loader before a step, and refuse on all ranks or on none."""
        if self.trainer.world_size > 1:
            refuse_unequal_items(self.trainer, self._loader)
        _refusals.agree(self.trainer, self._inspect)
        self._checked = self._loader
        if self.progress is None and self.runner is not None:
            position = _lightning.batches_begun(self.trainer) - 1
            plan, left = self._plan(position), self._steps_left(position) or self._dpsgd.budget.steps_allowed
            self.progress = Progress(self.trainer, self._dpsgd, plan, self.runner.method, left)

    def _inspect(self) -> tuple[list[str], dict[str, Any]]:
        trainer, position = self.trainer, _lightning.batches_begun(self.trainer) - 1
        with self._calls.isolated():
            self.runner, problems = first_check(
                trainer, self._dpsgd, self._loader, self._calls, self._method, self.runner
            )
        problems += _refusals.monitor_problems(self._monitors, "training_step", sorted(self._calls.logs.names))
        try:
            self._plan(position)
        except PrivacyError as error:
            problems.append(str(error))
        trainable = [p for p in self._module.parameters() if p.requires_grad and not is_lazy(p)]
        return problems, {
            "trainable parameters": (len(trainable), sum(p.numel() for p in trainable)),
            "the ledger": self._dpsgd.budget.ledger.entries,
            "the steps left": self._steps_left(position),
        }

    def _plan(self, position: int) -> Plan:
        """The plan for the rest of the fit, which has reached batch ``position`` of its epoch."""
        budget, left = self._dpsgd.budget, self._steps_left(position)
        size, expected = len(self._loader.population.indices), self._loader.expected_batch_size
        wanted = size, expected, None if left is None else budget.steps + left
        if budget.plan is None or self._planned != (wanted, budget.plan):
            plan = budget.replan(dataset_size=size, expected_batch_size=expected, steps_left=left)
            self._planned = wanted, plan
        return self._planned[1]

    def _steps_left(self, position: int) -> int | None:
        trainer, accumulation = self.trainer, self._loader.accumulation
        limits = [] if trainer.max_steps == -1 else [trainer.max_steps - trainer.global_step]
        if trainer.max_epochs not in (None, -1) and _lightning.max_epochs_was_set(trainer):
            steps_in_epoch = math.ceil(trainer.num_training_batches / accumulation)
            limits.append(steps_in_epoch * (trainer.max_epochs - trainer.current_epoch) - position // accumulation)
        return min(limits, default=None)
