"""Keeping the data that ``save_hyperparameters()`` has caught out of checkpoints and loggers."""

import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_persample.plugin import _lightning, _patches

# A setting, such as the widths of layers, has at most this many values.
_MOST_VALUES = 32
# A config's keys are names, and there may be this many of them.
_MOST_NAMES = 256
_DEEPEST = 6


@contextmanager
def data_kept_from_loggers(trainer: Trainer) -> Iterator[None]:
    with ExitStack() as stack:
        for owner in trainer.lightning_module, vars(trainer)["datamodule"]:
            logged = getattr(owner, _lightning.LOGGED_HYPERPARAMETERS, {})
            if (kept := _settings_in(logged, _MOST_VALUES)) is not logged:
                stack.enter_context(_patches.with_logged_hyperparameters(owner, kept))
        yield


def drop_data(checkpoint: dict[str, Any], dataset_size: int, *, warn: bool) -> None:
    """Leave only settings among a checkpoint's hyperparameters.

    ``load_from_checkpoint`` needs the module's, so that keeps whatever is too small to hold a value for each unit.
    """
    limits = {
        LightningModule.CHECKPOINT_HYPER_PARAMS_KEY: max(_MOST_VALUES, dataset_size - 1),
        LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY: _MOST_VALUES,
    }
    for key, limit in limits.items():
        stored = checkpoint.get(key, {})
        if (kept := _settings_in(stored, limit)) is not stored:
            checkpoint[key], names = kept, [name for name in stored if name not in kept]
            if warn:
                warnings.warn(
                    f"save_hyperparameters() caught what may be data, so checkpoints and loggers leave out {names}. "
                    f"Pass those to load_from_checkpoint yourself. To end this warning, give it ignore={names}.",
                    stacklevel=2,
                )


def _settings_in(hyperparameters: Any, limit: int) -> Any:
    """The hyperparameters themselves, or a dict without those that have over ``limit`` values."""
    if not isinstance(hyperparameters, Mapping):
        return hyperparameters
    kept = {name: value for name, value in _items(hyperparameters) if _values(value, limit, _DEEPEST) <= limit}
    return hyperparameters if len(kept) == len(hyperparameters) else kept


def _items(mapping: Any) -> Any:
    # Reading an OmegaConf config would resolve it, which can fail.
    return mapping.items_ex(resolve=False) if hasattr(type(mapping), "items_ex") else mapping.items()


def _values(value: Any, limit: int, depth: int) -> float:
    """How many values the largest array or list in ``value`` has. Counting stops past ``limit``."""
    if isinstance(value, Dataset | DataLoader):
        return math.inf
    if isinstance(value, str | bytes | type | ModuleType | nn.Module | Trainer) or not depth:
        return 1
    if isinstance(shape := getattr(value, "shape", None), tuple):
        return math.prod(shape)
    if isinstance(value, Mapping):
        items = list(_items(value))
        named = len(items) <= _MOST_NAMES and all(isinstance(key, str) and key.isidentifier() for key, _ in items)
        count = 1 if named else len(items)
        return count if count > limit else max([count, *(_values(item, limit, depth - 1) for _, item in items)])
    if isinstance(value, Collection):
        return len(value) if len(value) > limit else sum(_values(item, limit, depth - 1) for item in value)
    if hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__"):  # a dataset in all but its class
        return len(value)
    return _values(getattr(value, "__dict__", {}), limit, depth - 1)
