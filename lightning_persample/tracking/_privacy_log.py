"""What a private fit writes to the trainer's loggers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

from lightning_persample.tracking import _keys as keys
from lightning_persample.tracking._keys import Histogram, NormStatistics
from lightning_persample.tracking._output import log_row, writers


class PrivacyLog:
    """The log of one fit. Call it on every rank; rank zero writes. It logs only the values that it is given."""

    def __init__(self, trainer: Trainer, settings: Mapping[str, Any]) -> None:
        self._trainer = trainer
        # Lightning's number for the latest row, under manual optimization, where global_step counts every optimizer.
        self.row: int | None = None
        self._epsilon = math.inf
        self._known_keys: set[str] = set()
        for logger in writers(trainer, WandbLogger):
            logger.log_hyperparams({keys.PRIVACY + name: value for name, value in settings.items()})

    @property
    def _step(self) -> int:
        # Lightning numbers a row by the steps taken before it.
        return max(self._trainer.global_step - 1, 0) if self.row is None else self.row

    def step(
        self,
        *,
        epsilon: float,
        noise_multiplier: float,
        max_grad_norm: float,
        windows: Mapping[str, int],
        private: NormStatistics | None = None,
        exact: NormStatistics | None = None,
    ) -> None:
        """Logs a row for the optimizer step just taken. `windows` has the steps behind each noisy mean, by its key."""
        row: dict[str, float | Histogram] = {
            keys.EPSILON: epsilon,
            keys.NOISE_MULTIPLIER: noise_multiplier,
            keys.MAX_GRAD_NORM: max_grad_norm,
            **{keys.WINDOW + name: float(length) for name, length in windows.items()},
        }
        if private is not None:
            row |= private.row()
        if exact is not None:
            row |= exact.row(keys.NOT_PRIVATE)
        log_row(self._trainer, row, self._step)

    def before_validation(self, epsilon: float) -> None:
        """Logs the epsilon of the weights about to be validated, at the step that the validation's row will have."""
        if self._trainer.sanity_checking:
            return
        self._epsilon = epsilon
        self._known_keys = set(self._trainer.logged_metrics)
        log_row(self._trainer, {keys.EPSILON: epsilon}, self._step)

    def after_validation(self) -> None:
        """Makes epsilon the W&B x axis of each metric that this validation was the first to log.

        Metrics are named one by one because W&B picks at random between a pattern such as "val*" and Lightning's "*".
        """
        if self._trainer.sanity_checking or math.isinf(self._epsilon):
            return
        new = {key: value for key, value in self._trainer.logged_metrics.items() if key not in self._known_keys}
        for logger in writers(self._trainer, WandbLogger) if new else []:
            for key in new:
                logger.experiment.define_metric(key, step_metric=keys.EPSILON, step_sync=True)
            # W&B adds epsilon to later rows by itself, but the first has already gone without it.
            logger.log_metrics({**new, keys.EPSILON: self._epsilon}, step=self._step)

    def end(self, report: Any) -> None:
        """Stores the report, a dataclass that prints as a paragraph."""
        fields = {keys.PRIVACY + name: value for name, value in dataclasses.asdict(report).items()}
        for logger in writers(self._trainer, WandbLogger):
            logger.experiment.summary.update({**fields, keys.REPORT: str(report)})
        for logger in writers(self._trainer, TensorBoardLogger):
            logger.experiment.add_text(keys.REPORT, str(report), self._step)
