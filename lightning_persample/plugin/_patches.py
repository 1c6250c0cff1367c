"""Every patch that the plugin makes to Lightning's objects. Each lasts for a ``with`` block, unless it says otherwise.

Most hide an attribute of one Trainer's own objects. Three reach the whole process, and so Trainers in other threads:
``stop_at_backward`` replaces ``torch.autograd.backward``, ``before_results_are_applied`` a method of the launcher's
class, and the entry in ``BYPASSES`` one of Fabric's module class.

Within a call of the loss, patch only what was reached by way of the module. A call's state is put back to how the
call first came upon it, so a patch on anything else could outlive its block.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.strategies import DDPStrategy, Strategy
from torch import Tensor
from torchmetrics import Metric

from lightning_persample._patch import patch_attributes, patch_method
from lightning_persample._twins import twins
from lightning_persample.distributed._wrappers import BYPASSES, unwrapped_loader
from lightning_persample.model._index import ModelIndex
from lightning_persample.plugin import _lightning

Patch = AbstractContextManager[None]

_COLLECTIVES = ("all_gather", "reduce", "broadcast", "barrier")


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> Patch:
    """Call ``wrapper(original, ...)`` in place of the method."""
    return patch_attributes(owner, **{name: partial(wrapper, getattr(owner, name))})


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


# Steps


def take_over_step(trainer: Trainer, hook: str, step: Callable[..., Any]) -> Patch:
    """Run ``step(original, batch, ...)`` in place of ``hook``, which is ``"training_step"`` or an evaluation step."""
    return _wrap(trainer.strategy, hook, step)


def take_over_optimizer_step(trainer: Trainer, step: Callable[..., Any]) -> Patch:
    """Run ``step(original, optimizer, closure, ...)`` in place of the strategy's ``optimizer_step``."""
    return _wrap(trainer.strategy, "optimizer_step", step)


def after_backward(trainer: Trainer, then: Callable[[], None]) -> Patch:
    def post_backward(original: Callable[[Tensor], None], loss: Tensor) -> None:
        original(loss)
        then()

    return _wrap(trainer.strategy, "post_backward", post_backward)


@contextmanager
def stop_at_backward(module: LightningModule, stop: Callable[..., None]) -> Iterator[None]:
    """Call ``stop(loss)`` for a backward pass, and make optimizers, schedulers and ``zero_grad`` do nothing."""

    def only_closure(closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        return closure() if closure else None

    wrappers = module.optimizers()
    with ExitStack() as stack:
        stack.enter_context(patch_attributes(module, manual_backward=stop, zero_grad=_nothing))
        stack.enter_context(patch_attributes(torch.autograd, backward=stop))  # for a plain loss.backward()
        for optimizer in [*(wrappers if isinstance(wrappers, list) else [wrappers]), *module.trainer.optimizers]:
            stack.enter_context(patch_attributes(optimizer, step=only_closure, zero_grad=_nothing))
        for config in module.trainer.lr_scheduler_configs:
            stack.enter_context(patch_attributes(config.scheduler, step=_nothing))
        yield


# Precision


def without_autocast(trainer: Trainer) -> Patch:
    return patch_attributes(trainer.precision_plugin, train_step_context=nullcontext)


def without_scaler(trainer: Trainer) -> Patch:
    """A gradient scaler skips steps and changes its scale depending on the data."""
    plugin = trainer.precision_plugin
    return nullcontext() if getattr(plugin, "scaler", None) is None else patch_attributes(plugin, scaler=None)


# Data


def intercept_loaders(trainer: Trainer, stage: str, replace: Callable[[Callable[[], Any]], Any]) -> Patch:
    """Give a loop ``replace(request)`` in place of the user's loaders, which ``request()`` returns.

    ``stage`` is ``"train"``, or the Trainer method whose evaluation loop is meant.
    """
    # An earlier hook may have made the loop load its data already.
    _lightning.forget_loaders(trainer, stage)
    return _wrap(_lightning.data_source(trainer, stage), "dataloader", replace)


def without_injected_samplers(trainer: Trainer) -> Patch:
    return patch_attributes(_lightning.accelerator_connector(trainer), use_distributed_sampler=False)


def take_over_transfer(trainer: Trainer, transfer: Callable[..., Any]) -> Patch:
    """Run ``transfer(original, batch, ...)`` in place of the strategy's ``batch_to_device``."""
    return _wrap(trainer.strategy, "batch_to_device", transfer)


# Logs and metrics


def take_over_log(module: LightningModule, log: Callable[..., None]) -> Patch:
    """Run ``log(original, name, value, ...)`` in place of ``self.log``."""
    return _wrap(module, "log", log)


def take_over_metric(metric: object, **methods: Callable[..., Any]) -> Patch:
    """Run these in place of a metric's ``update``, ``forward`` or ``compute``."""
    return patch_attributes(metric, **methods)


def without_loggers(trainer: Trainer) -> Patch:
    return patch_attributes(trainer, _loggers=[])


def with_sanity_check(trainer: Trainer) -> Patch:
    return patch_attributes(trainer, num_sanity_val_steps=1)


def take_over_training_logs(trainer: Trainer, store: Callable[..., None]) -> Patch:
    """Run ``store(original, hook, name, value, ...)`` for each value that a training hook logs."""
    return _wrap(_lightning.training_results(trainer), "log", store)


def with_logged_hyperparameters(owner: object, hyperparameters: Any) -> Patch:
    """Give the loggers these in place of what a module or a data module has saved."""
    return patch_attributes(owner, **{_lightning.LOGGED_HYPERPARAMETERS: hyperparameters})


# Ranks


@contextmanager
def _alone(trainer: Trainer, collectives: dict[str, Callable[..., Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        if trainer.world_size > 1:
            stack.enter_context(patch_attributes(trainer.strategy, **collectives))
            for module in ModelIndex.of(trainer.lightning_module).modules.values():
                if isinstance(module, Metric):
                    stack.enter_context(patch_attributes(module, distributed_available_fn=bool))
                    # A rank that kept a local result would skip the sync at the end of the epoch.
                    stack.callback(_lightning.forget_computed, module)
        yield


def without_collectives(trainer: Trainer, error: type[Exception]) -> Patch:
    """For code that the ranks run different numbers of times: metrics stay local, and other collectives raise."""

    def refuse(name: str, *args: Any, **kwargs: Any) -> None:
        raise error(
            f"A step called {name}, but each rank runs it once for each of its own micro-batches, so the ranks would "
            "wait for each other for ever. Use self.log(..., sync_dist=True), or move the call to the batch's end hook."
        )

    return _alone(trainer, {name: partial(refuse, name) for name in _COLLECTIVES})


def as_one_rank(trainer: Trainer) -> Patch:
    """Metrics stay local, and other collectives act as if this rank were the only one."""

    def same(value: Any = None, *args: Any, **kwargs: Any) -> Any:
        return value

    def gathered(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return tensor[None]

    return _alone(trainer, dict.fromkeys(_COLLECTIVES, same) | {"all_gather": gathered})


def without_ddp_wrapper(trainer: Trainer, instead: Callable[[], None]) -> Patch:
    strategy = trainer.strategy
    wraps = isinstance(strategy, twins(DDPStrategy))
    return patch_attributes(strategy, configure_ddp=instead) if wraps else nullcontext()


def add_to_worker_results(strategy: Strategy, key: str, collect: Callable[[], Any]) -> None:
    """In a spawned or forked process, for the rest of its life: send ``collect()`` along with the run's results."""
    launcher: Any = strategy.launcher
    results = launcher.get_extra_results
    launcher.get_extra_results = lambda trainer: {**results(trainer), key: collect()}


def before_results_are_applied(then: Callable[[Trainer], None]) -> None:
    """In a parent that is reading its ranks' results: call ``then(trainer)`` once, as no hook runs in this process."""
    launcher_class, name = _lightning.RESULTS_OF_RANKS

    def apply(launcher: Any, results: Any, trainer: Trainer) -> None:
        patches.close()
        then(trainer)
        getattr(launcher, name)(results, trainer)

    patches = ExitStack()
    for kind in twins(launcher_class):
        patches.enter_context(patch_method(kind, name, apply))


# Checkpoints and other callbacks


def take_over_checkpoints(trainer: Trainer, dump: Callable[..., dict[str, Any]]) -> None:
    """For the rest of the Trainer's life, make checkpoints with ``dump(trainer, original, ...)``.

    No callback hook runs for a checkpoint of the weights alone, and one may be saved long after the fit.
    """
    connector = _lightning.checkpoint_connector(trainer)
    connector.dump_checkpoint = partial(dump, trainer, partial(type(connector).dump_checkpoint, connector))


def take_over_saving(trainer: Trainer, save: Callable[..., None]) -> Patch:
    """Run ``save(original, checkpoint, filepath, ...)`` in place of the strategy's ``save_checkpoint``."""
    return _wrap(trainer.strategy, "save_checkpoint", save)


def watch_added_keys(module: LightningModule, keys: set[str]) -> Patch:
    """Put into ``keys`` those that the module's ``on_save_checkpoint`` adds to a checkpoint."""

    def save(original: Callable[..., None], checkpoint: dict[str, Any]) -> None:
        before = set(checkpoint)
        original(checkpoint)
        keys.update(map(str, checkpoint.keys() - before))

    return _wrap(module, "on_save_checkpoint", save)


def take_over_weight_loading(trainer: Trainer, load: Callable[..., None]) -> Patch:
    """Run ``load(original, checkpoint, ...)`` when a checkpoint's weights are to be restored."""
    return _wrap(trainer.strategy, "load_model_state_dict", load)


@contextmanager
def keep_batch_norm_statistics(trainer: Trainer) -> Iterator[None]:
    """Weight averaging would zero BatchNorm's statistics, and spend one more epoch on taking them from the data."""
    with ExitStack() as stack:
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, twins(StochasticWeightAveraging)):
                stack.enter_context(patch_attributes(callback, pl_module_contains_batch_norm=_has_none))
        yield


def _has_none(module: LightningModule) -> bool:
    return False


def _untouched_output(wrapper: Any, output: Tensor) -> Tensor:
    return output


# For the length of a `Draw.backward`, a Fabric module must not insist on `fabric.backward`.
BYPASSES.append((*_lightning.FABRIC_BACKWARD_CHECK, _untouched_output))
unwrapped_loader.register(_lightning.FabricLoader, _lightning.inside_fabric_loader)
