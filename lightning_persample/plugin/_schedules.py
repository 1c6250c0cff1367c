"""Stretching, or else noticing, a learning-rate schedule that was built for another length than the private fit's."""

import math
import sys
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch.optim import lr_scheduler

from lightning_persample._torch import schedulers_inside

# As a scheduler's frequency, it keeps Lightning from stepping it.
_NEVER = sys.maxsize


class StretchedSchedules:
    """Runs the schedules that were built from ``len(loader)`` over the private fit, whose epochs have other lengths.

    They then reach each value at the same point of training as without privacy. Any other length may be meant.
    """

    def __init__(self, trainer: Trainer, ordinary_batches: int) -> None:
        self._trainer, self._lengths = trainer, list[tuple[Any, int]]()
        epochs, accumulation = trainer.max_epochs or -1, trainer.accumulate_grad_batches
        if epochs < 1 or not trainer.lightning_module.automatic_optimization or _is_cut_short(trainer):
            return
        self._steps = epochs * math.ceil(trainer.num_training_batches / accumulation)
        ordinary = [epochs * ordinary_batches / accumulation / ranks for ranks in (1, trainer.world_size)]
        for config in trainer.lr_scheduler_configs:
            if config.interval != "step" or config.frequency != 1 or (end := _end(config.scheduler)) is None:
                continue
            # People round an epoch's length either way.
            distance = min(abs(end[0] - steps) for steps in ordinary)
            if distance <= epochs and distance < abs(end[0] - self._steps) and end[0] != trainer.max_steps:
                config.frequency = _NEVER
                self._lengths.append((config.scheduler, end[0]))
                rank_zero_info(
                    f"DifferentialPrivacy: {type(config.scheduler).__name__} is set for the {end[0]} steps of an "
                    f"ordinary fit, so it will be spread over the {self._steps} private ones."
                )

    def after_batch(self) -> None:
        for scheduler, length in self._lengths:
            due = length * min(self._trainer.global_step, self._steps) // self._steps
            for _ in range(due - _steps_taken(scheduler)):
                self._trainer.lightning_module.lr_scheduler_step(scheduler, None)


def _is_cut_short(trainer: Any) -> bool:
    return trainer.num_training_batches != len(trainer.train_dataloader)


def schedule_warnings(trainer: Trainer, steps_left: int) -> list[str]:
    """One message for each scheduler that runs every step, and whose known end is not the fit's."""
    messages = []
    for config in trainer.lr_scheduler_configs:
        scheduler = config.scheduler
        if config.interval != "step" or config.frequency == _NEVER or (end := _end(scheduler)) is None:
            continue
        length, may_end_early = end
        spare = length - _steps_taken(scheduler) - steps_left // config.frequency
        # A step either way is how people round, but OneCycleLR raises once it is past its end.
        slack = 0 if isinstance(scheduler, lr_scheduler.OneCycleLR) else 1
        if spare > 1 or (spare < -slack and not may_end_early):
            outcome = "the fit will end before the schedule does" if spare > 0 else "the schedule will run out early"
            messages.append(
                f"{type(scheduler).__name__} is set for {length} steps, but this private fit ends at its step "
                f"{length - spare}, so {outcome}. With expected_batch_size, an epoch is not len(loader) steps. "
                "Take the schedule's length from trainer.estimated_stepping_batches."
            )
    return messages


def _steps_taken(scheduler: Any) -> int:
    if isinstance(scheduler, lr_scheduler.ChainedScheduler):  # which keeps no count of its own
        return _steps_taken(schedulers_inside(scheduler)[0][1])
    return scheduler.last_epoch


def _end(scheduler: object) -> tuple[int, bool] | None:
    """The step at which a schedule ends, if known, and whether it is a warm-up, which is meant to end early."""
    if isinstance(scheduler, lr_scheduler.OneCycleLR):
        return scheduler.total_steps, False
    if isinstance(scheduler, lr_scheduler.CosineAnnealingLR):
        return scheduler.T_max, False
    if isinstance(scheduler, lr_scheduler.PolynomialLR):
        return scheduler.total_iters, False
    if isinstance(scheduler, lr_scheduler.LinearLR):
        return scheduler.total_iters, scheduler.end_factor >= scheduler.start_factor
    if isinstance(scheduler, lr_scheduler.LambdaLR):  # Hugging Face's schedules are partial functions
        length = getattr(scheduler.lr_lambdas[0], "keywords", {}).get("num_training_steps")
        return None if length is None else (length, False)
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        start, last = schedulers_inside(scheduler)[-1]
        return None if (end := _end(last)) is None else (start + end[0], end[1])
    if isinstance(scheduler, lr_scheduler.ChainedScheduler):
        return max(filter(None, (_end(part) for _, part in schedulers_inside(scheduler))), default=None)
    return None
