"""Noticing a learning-rate schedule that was built for another number of steps than the private fit will take."""

from typing import Any

from lightning.pytorch import Trainer
from torch.optim import lr_scheduler

from lightning_persample._torch import schedulers_inside


def schedule_warnings(trainer: Trainer, steps_left: int) -> list[str]:
    """One message for each scheduler that runs every step, and whose known end is not the fit's."""
    messages = []
    for config in trainer.lr_scheduler_configs:
        scheduler = config.scheduler
        if config.interval != "step" or (end := _end(scheduler)) is None:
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
