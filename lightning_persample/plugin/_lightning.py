"""Every private name of Lightning that the plugin uses. ``tests/plugin/test_lightning.py`` pins each one."""

import warnings
from collections.abc import Mapping
from functools import cache
from multiprocessing.process import BaseProcess
from subprocess import Popen
from types import SimpleNamespace
from typing import Any

from lightning.fabric.wrappers import _FabricDataLoader, _FabricModule
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loops.utilities import _parse_loop_limits
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from lightning_persample._twins import twin_for, twins

FabricLoader = _FabricDataLoader
FABRIC_BACKWARD_CHECK = _FabricModule, "_register_backward_hook"
"""The method by which a Fabric module makes any backward pass but ``fabric.backward`` raise."""
LOGGED_HYPERPARAMETERS = "_hparams_initial"
"""The attribute of a module or a data module that a Trainer hands to its loggers."""
RESULTS_OF_RANKS = _MultiProcessingLauncher, "_recover_results_in_main_process"
"""The method that the parent of spawned or forked ranks calls next after reading their results, with its Trainer."""


def inside_fabric_loader(loader: _FabricDataLoader) -> Any:
    return loader._dataloader


def require_lightning_trainer(trainer: object) -> None:
    """Refuse the Trainer of an old ``pytorch_lightning``, whose classes would fail every type test here."""
    if not isinstance(trainer, twins(Trainer)):
        raise TypeError("lightning_persample needs the Trainer of lightning or pytorch-lightning 2.4 or later.")


def running_hook(module: LightningModule) -> str | None:
    """The name of the module's hook that a Trainer is calling now."""
    return module._current_fx_name


def _loop(trainer: Trainer, stage: str) -> Any:
    return {
        "train": trainer.fit_loop,
        "fit": trainer.fit_loop.epoch_loop.val_loop,
        "validate": trainer.validate_loop,
        "test": trainer.test_loop,
        "predict": trainer.predict_loop,
    }[stage]


def data_source(trainer: Trainer, stage: str) -> Any:
    """What a loop asks for its loaders, by ``dataloader()``."""
    return _loop(trainer, stage)._data_source


def forget_loaders(trainer: Trainer, stage: str) -> None:
    _loop(trainer, stage)._combined_loader = None


def passed_train_loader(trainer: Trainer) -> Any:
    """The loader that was passed to ``fit``, or None if a hook is to make it."""
    source = trainer.fit_loop._data_source
    return None if source.is_module() else source.instance


def injects_samplers(trainer: Trainer) -> bool:
    """Whether Lightning would split a loader over the ranks."""
    return trainer._accelerator_connector.use_distributed_sampler and trainer.world_size > 1


def accelerator_connector(trainer: Trainer) -> Any:
    return trainer._accelerator_connector


def batches_begun(trainer: Trainer) -> int:
    """How many of this epoch's batches have been fetched, those before a resume included."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def logging_step(trainer: Trainer) -> int:
    """The step that Lightning gives its own rows. Under manual optimization it is not ``global_step``."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_accumulating(trainer: Trainer) -> bool:
    """Whether the batch in progress will not be followed by an optimizer step."""
    return trainer.fit_loop._should_accumulate()


def max_epochs_was_set(trainer: Trainer) -> bool:
    """False when ``max_epochs`` is the 1000 that Lightning fills in before any hook runs.

    Only identity tells that constant from a 1000 of the user's own.
    """
    return trainer.max_epochs is not _default_max_epochs(twin_for(trainer, _parse_loop_limits))


@cache
def _default_max_epochs(parse_limits: Any) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return parse_limits(None, -1, None, None, SimpleNamespace(callbacks=[]))[1]


def to_device(trainer: Trainer, batch: Any, dataloader_idx: int = 0) -> Any:
    """Take a collated batch through the precision plugin and the three transfer hooks, as the loops do."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)


def training_results(trainer: Trainer) -> Any:
    """Where the values that training hooks log are stored, by ``log(hook, name, ...)``."""
    return trainer.fit_loop.epoch_loop._results


def forget_step_logs(trainer: Trainer) -> None:
    """Keep a step without samples from logging the values of the step before it again."""
    for result in trainer.fit_loop.epoch_loop._results.values():
        if result.meta.fx == "training_step":
            result._forward_cache = None


def checkpoint_connector(trainer: Trainer) -> Any:
    """What makes every checkpoint, by ``dump_checkpoint(weights_only)``."""
    return trainer._checkpoint_connector


def drop_loader_states(checkpoint: dict[str, Any]) -> None:
    """Remove the training loader's state, which a fit with a stateless loader would refuse to resume from."""
    checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)


def complete_saved_batch(trainer: Trainer, checkpoint: Mapping[str, Any]) -> None:
    """Count the batch in whose last hook a checkpoint was saved, which Lightning 2.4 would run and spend again."""
    if hasattr(trainer.fit_loop.epoch_loop, "restarted_on_train_batch_end"):
        return
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress", {})
    for counts in (progress[name] for name in ("total", "current") if name in progress):
        counts["completed"] = counts["processed"]


def step_value(metric: Metric) -> Any:
    """What ``self.log`` would show for the step: the result of the metric's last call."""
    return metric._forward_cache


def set_step_value(metric: Metric, value: Any) -> None:
    metric._forward_cache = value


def forget_computed(metric: Metric) -> None:
    metric._computed = None


def start_method(strategy: Strategy) -> str | None:
    """How this process was started, if a parent waits for its results; else None."""
    return launcher._start_method if (launcher := _launcher(strategy, _MultiProcessingLauncher)) else None


def child_processes(strategy: Strategy) -> list[Popen]:
    """The ranks that this process started by running its script again."""
    return launcher.procs if (launcher := _launcher(strategy, _SubprocessScriptLauncher)) else []


def worker_processes(strategy: Strategy) -> list[BaseProcess]:
    """The ranks that this process spawned or forked."""
    return list(launcher.procs) if (launcher := _launcher(strategy, _MultiProcessingLauncher)) else []


def _launcher(strategy: Strategy, kind: type) -> Any:
    return strategy.launcher if isinstance(strategy.launcher, twins(kind)) else None


def is_concatenated(metric: Metric, state: str) -> bool:
    """Whether the ranks' values of this state of a metric are joined end to end."""
    return metric._reductions[state] is dim_zero_cat
