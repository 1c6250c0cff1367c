"""The Lightning set-ups in which the guarantee cannot be kept. Each problem names its cause and the way out."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, GradientAccumulationScheduler, LearningRateFinder
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
)

from lightning_persample._twins import twins
from lightning_persample.model._sharding import USE_FSDP2
from lightning_persample.plugin._feed import takes_iterator
from lightning_persample.privacy._batch_norm import batch_norm_problems
from lightning_persample.privacy._layers import layer_problems
from lightning_persample.privacy._safeguards import ModelParameters
from lightning_persample.tracking._keys import NOT_PRIVATE

REEVALUATION = (
    "evaluates the loss more than once a step, as LBFGS and SAM do, and each evaluation would need its own noise and "
    "accounting. Use an optimizer that takes one gradient a step, such as SGD or Adam."
)
CHANGING_ACCUMULATION = (
    "changes accumulate_grad_batches during the fit, and with it the sample rate that the noise is set for. "
    "Keep it constant, or reload the loader with another batch_size."
)
SKIPPED = (
    "A training batch was skipped without running training_step, so this draw is not the one for this step. "
    "An optimizer_step override must always run optimizer_closure."
)


def shards(trainer: Trainer) -> bool:
    """Whether the strategy is the one under which ``configure_model`` applies FSDP2."""
    return isinstance(trainer.strategy, twins(ModelParallelStrategy))


def fatal_problems(trainer: Trainer) -> list[str]:
    """What must be refused in ``setup``, as it would do harm before the first batch."""
    problems = []
    strategy: Any = trainer.strategy
    replicated = isinstance(strategy, twins(SingleDeviceStrategy, DDPStrategy)) and strategy.root_device.type != "xla"
    if shards(trainer):
        if (size := strategy.device_mesh["data_parallel"].size()) != trainer.world_size:
            problems.append(
                f"The data mesh of {type(strategy).__name__} spans only {size} of the {trainer.world_size} ranks. "
                f"Tensor parallelism, which its default sizes ask for, is not supported. {USE_FSDP2}"
            )
    elif not replicated or isinstance(strategy, twins(DeepSpeedStrategy)):
        name = type(strategy).__name__ + (" (FSDP1)" if isinstance(strategy, twins(FSDPStrategy)) else "")
        problems.append(
            f"{name} shards the model or reduces gradients by itself, before they can be clipped. Use "
            f"strategy=PerSampleStrategy() if the model fits on one device. {USE_FSDP2}"
        )
    for other in _callbacks(trainer):
        if isinstance(other, twins(LearningRateFinder, BatchSizeFinder)):
            problems.append(
                f"{type(other).__name__} trains on the data and then rolls the ledger back, so its steps would go "
                "unaccounted. Tune on public data, with a Trainer that has no DifferentialPrivacy."
            )
    return problems


def loop_problems(trainer: Trainer) -> list[str]:
    """Training loops in which ``training_step`` cannot be run on a draw, so they are refused with the loader."""
    problems, name = [], type(trainer.lightning_module).__name__
    if takes_iterator(trainer, "training_step"):
        problems.append(
            f"{name}.training_step takes dataloader_iter and fetches its own batches. Let it take (batch, batch_idx)."
        )
    if batches := trainer.overfit_batches:  # type: ignore[attr-defined]
        problems.append(
            f"overfit_batches={batches} repeats fixed batches, but each step must be a new draw. "
            "Train on a small Subset."
        )
    return problems


def all_set_up_problems(trainer: Trainer) -> list[str]:
    """What is wrong with the optimizer and the model as they are now, for a fit that ends before its first check."""
    module = trainer.lightning_module
    norms = batch_norm_problems(module.named_modules()) if module.automatic_optimization else []
    return optimization_problems(trainer) + ModelParameters.of(module).problems + norms + layer_problems(module)


def optimization_problems(trainer: Trainer) -> list[str]:
    problems = [
        f"{type(callback).__name__} {CHANGING_ACCUMULATION}"
        for callback in _callbacks(trainer)
        if isinstance(callback, twins(GradientAccumulationScheduler))
    ]
    if trainer.precision == "16-true":
        problems.append(
            'precision="16-true" is too narrow for fp16 gradients with noise. Use "16-mixed" or "bf16-true".'
        )
    known = set(trainer.lightning_module.parameters())
    # Under manual optimization, an optimizer may be for gradients that no draw gives.
    for optimizer in trainer.optimizers if trainer.lightning_module.automatic_optimization else ():
        name = type(optimizer).__name__
        if isinstance(optimizer, torch.optim.LBFGS):
            problems.append(f"The optimizer {name} {REEVALUATION}")
        if isinstance(optimizer, torch.optim.SparseAdam):
            problems.append(f"{name} needs sparse gradients, but noise goes to every row. Use Adam.")
        if any(p.requires_grad and p not in known for group in optimizer.param_groups for p in group["params"]):
            problems.append(
                f"{name} holds a tensor that is not a parameter of the LightningModule, and would get no gradient. "
                "Register it, or its module, as an attribute."
            )
    return problems + _monitor_problems(trainer)


def _monitor_problems(trainer: Trainer) -> list[str]:
    """Decisions that would follow from values without noise."""
    found: list[tuple[Any, object]]
    found = [(getattr(callback, "monitor", None), callback) for callback in _callbacks(trainer)]
    found += [(config.monitor, config.scheduler) for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]
    return [
        f"{type(owner).__name__} monitors {name!r}, which comes from the training data without noise, so the model "
        "would depend on it. Monitor the same key without that prefix, which epsilon covers."
        for name, owner in found
        if isinstance(name, str) and name.startswith(NOT_PRIVATE)
    ]


def _callbacks(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]
