"""Gives each logger the part of a row that it can show."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger

from lightning_persample._twins import twins
from lightning_persample.tracking._history import HistoryLogger
from lightning_persample.tracking._keys import Histogram


def writers(trainer: Trainer, kind: type[Logger]) -> list[Any]:
    """The trainer's loggers of one kind on rank zero, and none on the other ranks."""
    return [logger for logger in trainer.loggers if isinstance(logger, twins(kind)) and trainer.is_global_zero]


def log_row(trainer: Trainer, row: Mapping[str, float | Histogram], step: int) -> None:
    write_row(trainer.loggers if trainer.is_global_zero else [], row, step)


def write_row(loggers: Sequence[Any], row: Mapping[str, float | Histogram], step: int) -> None:
    """Scalars go to every logger; histograms to W&B, TensorBoard and the history."""
    histograms = {key: value for key, value in row.items() if isinstance(value, Histogram)}
    scalars = {key: value for key, value in row.items() if key not in histograms}
    for logger in loggers:
        if isinstance(logger, twins(WandbLogger)):
            shown = {key: _for_wandb(histogram) for key, histogram in histograms.items()}
        else:
            shown = histograms if isinstance(logger, HistoryLogger) else {}
        values: dict[str, Any] = {**scalars, **shown}
        logger.log_metrics(values, step=step)
        if isinstance(logger, twins(TensorBoardLogger)):
            for key, histogram in histograms.items():
                logger.experiment.add_histogram_raw(key, **_for_tensorboard(histogram), global_step=step)
        logger.save()


def log_table(trainer: Trainer, key: str, columns: Sequence[str], rows: Sequence[Sequence[float]], step: int) -> None:
    """A table of numbers goes to W&B, and to TensorBoard as Markdown."""
    for logger in writers(trainer, WandbLogger):
        logger.log_table(key, columns=list(columns), data=[list(row) for row in rows], step=step)
    for logger in writers(trainer, TensorBoardLogger):
        cells = [[f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
        lines = [columns, ["---"] * len(columns), *cells]
        logger.experiment.add_text(key, "\n".join(" | ".join(line) for line in lines), step)


def _for_wandb(histogram: Histogram) -> Any:
    import wandb

    return wandb.Histogram(np_histogram=(np.array(histogram.counts), np.array(histogram.edges)))


def _for_tensorboard(histogram: Histogram) -> dict[str, Any]:
    counts, edges = np.array(histogram.counts), np.array(histogram.edges)
    centres = (edges[:-1] + edges[1:]) / 2
    return {
        "min": edges[0],
        "max": edges[-1],
        "num": counts.sum(),
        "sum": counts @ centres,
        "sum_squares": counts @ centres**2,
        "bucket_limits": edges[1:].tolist(),
        "bucket_counts": counts.tolist(),
    }
