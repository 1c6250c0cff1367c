"""The samples behind the batches of ordinary training, for a callback that only watches."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_persample.data._loader import OpenLoader
from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.data._ordered_splits import whole
from lightning_persample.gradients._objective import Objective
from lightning_persample.plugin._calls import StepCalls
from lightning_persample.plugin._feed import Intake
from lightning_persample.plugin._strategy import PerSampleStrategy


class SampleTap:
    """Make it in ``Callback.setup`` of a fit, and close it in both ``teardown`` and ``on_exception``."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._stack = ExitStack()
        self._calls = StepCalls(trainer)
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

    def objective(self, loss: Callable[[Any], Any]) -> Objective:
        """For a ``loss`` that calls :meth:`loss`, with the present loader's collate function."""
        if self._intake.feed is None:
            raise RuntimeError(f"There are no samples to observe: {self.unavailable}.")
        source = self._intake.feed.source
        return replace(self._calls.objective(source.collate_fn, loss), data=(source.loader.dataset,))

    def loss(self, batch: Any, *, arrived: bool) -> Tensor | None:
        """The module's ``training_step`` with ``self.log`` silenced."""
        return self._calls.silent_loss(batch, arrived=arrived)

    def close(self) -> None:
        self._stack.close()
