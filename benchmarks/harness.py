"""Timing whole steps of a real Trainer."""

import logging
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.workloads import WORKLOADS, classify
from lightning_persample import DifferentialPrivacy
from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.privacy._step import Step

WARM_UP = 2  # Steps at the start of each fit that are not timed. The first holds the recording.


class Task(L.LightningModule):
    """Plain SGD on `objective(model, batch)`."""

    def __init__(self, model: nn.Module, objective: Callable[..., Tensor] = classify) -> None:
        super().__init__()
        self.model = model
        self.objective = objective

    def training_step(self, batch: Any) -> Tensor:
        return self.objective(self.model, batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-4)


class Stopwatch(L.Callback):
    """The time from the end of one step to the end of the next, so with fetching and every hook."""

    def __init__(self, steps: int) -> None:
        self.marks = torch.zeros(steps + WARM_UP, dtype=torch.float64).share_memory_()  # Spawned ranks write to it too.

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, *_: Any) -> None:
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        if trainer.is_global_zero:
            self.marks[trainer.global_step - 1] = time.perf_counter()

    def seconds(self) -> list[float]:
        return self.marks.diff()[WARM_UP - 1 :].tolist()


@contextmanager
def draw_sizes() -> Iterator[list[int]]:
    """The number of samples in each private step. No hook is told that, so it is read from inside."""
    add, sizes = Step.add, list[int]()

    def counted(step: Step, batch: LogicalBatch, *more: Any, **named: Any) -> None:
        sizes.append(len(batch.samples))
        add(step, batch, *more, **named)

    with mock.patch.object(Step, "add", counted):
        yield sizes


def private(**options: Any) -> DifferentialPrivacy:
    return DifferentialPrivacy(noise_multiplier=1.0, delta=1e-5, max_grad_norm=1.0, **options)


def workload(name: str, batches: int = 1, batch_size: int | None = None) -> tuple[nn.Module, DataLoader]:
    """A model and its data in memory. With one batch of data, every private step draws just that batch."""
    chosen = WORKLOADS[name]
    size = batch_size or chosen.batch_size
    samples = list(zip(*chosen.data(batches * size), strict=True))
    return chosen.build(), DataLoader(samples, batch_size=size, collate_fn=chosen.collate_fn)


def fit(
    module: L.LightningModule,
    loader: DataLoader,
    steps: int,
    *callbacks: L.Callback,
    watch: Stopwatch | None = None,
    **options: Any,
) -> list[float]:
    """The seconds that each of `steps` steps takes, after the warm-up."""
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning|opacus|torch|peft|benchmarks")
    watch = watch or Stopwatch(steps)
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    options = dict(devices=1) | quiet | options
    L.Trainer(max_steps=steps + WARM_UP, callbacks=[*callbacks, watch], **options).fit(module, loader)
    return watch.seconds()


def interleaved(
    contenders: Mapping[str, Callable[[], list[float]]],
    rounds: int,
    average: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:
    """Run each in turn, round after round, so that a slow spell of the machine falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            times[name] += run()
    return {name: average(each) for name, each in times.items()}
