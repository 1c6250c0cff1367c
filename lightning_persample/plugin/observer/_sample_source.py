"""The samples behind the batches of ordinary training, for a callback that only watches."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_persample.data._loader import OpenLoader
from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.data._ordered_splits import whole
from lightning_persample.gradients._objective import Objective, dry_run
from lightning_persample.plugin import _patches
from lightning_persample.plugin._calls import StepCalls
from lightning_persample.plugin._feed import Intake
from lightning_persample.plugin._strategy import PerSampleStrategy


class SampleTap:
    """Make it in ``Callback.setup`` of a fit, and close it in both ``teardown`` and ``on_exception``."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._stack = ExitStack()
        self._calls = StepCalls(trainer)
        self._objective: tuple[OpenLoader, Objective] | None = None
        strategy = trainer.strategy
        if isinstance(strategy, PerSampleStrategy) and strategy._fit is not None:
            self._intake = strategy._fit.intake
        else:
            self._intake = Intake(trainer, "train", "training_step", lambda _, loader: OpenLoader(loader, whole))
            self._stack.enter_context(self._intake.attached())

    @property
    def current(self) -> LogicalBatch | None:
        """What is behind the batch in training, or None if the loader hides that."""
        return self._intake.current

    @property
    def unavailable(self) -> str:
        """Why :attr:`current` is None."""
        return self._intake.unavailable

    @property
    def objective(self) -> Objective:
        """The module's ``training_step`` with ``self.log`` silenced, and collectives acting as on one rank.

        A reloaded loader gives a new object.
        """
        if self._intake.feed is None:
            raise RuntimeError(f"There are no samples to observe: {self.unavailable}.")
        source = self._intake.feed.source
        if self._objective is None or self._objective[0] is not source:
            self._objective = source, Objective(self._trainer.lightning_module, source.collate_fn, self._loss)
        return self._objective[1]

    def arrived_loss(self, batch: Any, count: int) -> Tensor | None:
        """The objective's loss for a batch that has been through the transfer hooks already."""
        self._calls.adopt_whole(batch)
        return self._loss(batch, count)

    def close(self) -> None:
        self._stack.close()

    def _loss(self, batch: Any, count: int) -> Tensor | None:
        with dry_run(), _patches.as_one_rank(self._trainer):
            return self._calls.loss(batch, count)
