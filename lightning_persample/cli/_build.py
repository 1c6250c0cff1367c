"""From a config to the objects that it names."""

import hashlib
import inspect
import os
import sys
import types
import typing
from contextlib import suppress
from operator import itemgetter
from typing import Any, cast

from hydra.utils import get_object, instantiate
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from omegaconf import DictConfig, ListConfig

from lightning_persample import DifferentialPrivacy, PerSampleStrategy

from ._checkpoints import AtomicCheckpointIO
from ._epoch_lines import EpochLines
from ._errors import ConfigError, blaming
from ._place import Place
from ._study import budget_arguments

SEED_VARIABLE = "LIGHTNING_PERSAMPLE_SEED"
# The Trainer takes any whole number for these, and divides by it once the fit is under way.
_DIVISORS = ("check_val_every_n_epoch", "val_check_interval", "accumulate_grad_batches")


def build(key: str, node: Any, kind: type, **arguments: Any) -> Any:
    """The ``kind`` that the config ``node`` names, or None if the node is empty."""
    with blaming(key):
        if not node:
            return None
        if not isinstance(node, DictConfig) or "_target_" not in node:
            raise ConfigError(f"{key} has no _target_ to say which {kind.__name__} to build; got {node}.")
        _check_numbers(key, node)
        built = instantiate(node, _convert_="all", **arguments)
    if not isinstance(built, kind):
        raise ConfigError(f"{key}._target_={node._target_} gives a {type(built).__name__}, not a {kind.__name__}.")
    return built


def _check_numbers(key: str, node: DictConfig) -> None:
    """Hydra reads a mistyped number or flag as text, which would fail far from its cause, or pass as true."""
    target = _target(key, node)
    hints: dict[str, Any] = {}
    with suppress(NameError, TypeError):  # annotations that only a type checker can read
        hints = typing.get_type_hints(target.__init__ if inspect.isclass(target) else target)
    for name, hint in hints.items():
        kinds = set(typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else [hint])
        if kinds <= {int, float, bool, type(None)} and isinstance(node.get(name), str):
            wanted = "a number" if kinds & {int, float} else "true or false"
            raise ConfigError(f"{key}.{name} must be {wanted}; got {node[name]!r}.")
        # Only where the annotations are known to be exact: users write `dropout: int = 0.1`, and it works.
        exact = node._target_.startswith(("lightning.", "lightning_persample."))
        if exact and kinds - {type(None)} == {int} and isinstance(node.get(name), float):
            raise ConfigError(f"{key}.{name} must be a whole number; got {node[name]!r}.")


def _target(key: str, node: DictConfig) -> Any:
    try:
        return get_object(node._target_)
    except ImportError as error:
        raise ConfigError(f"{key}._target_={node._target_} cannot be imported: {error.__cause__ or error}") from error


def build_callbacks(config: DictConfig, place: Place) -> list[Callback]:
    nodes = {f"callbacks.{name!s}": node for name, node in (config.get("callbacks") or {}).items()}
    callbacks = []
    for key, node in {"privacy": config.get("privacy"), **nodes}.items():
        private = isinstance(node, DictConfig) and "_target_" in node and _target(key, node) is DifferentialPrivacy
        if private and node.get("seed") is not None:
            raise ConfigError(
                f"{key}.seed cannot be set in the config, which is saved and logged: whoever knows that seed can "
                f"take the noise away. Put a new one in the environment variable {SEED_VARIABLE}."
            )
        arguments = {"seed": _secret_seed(place), **_group_by(key, node)} if private else {}
        if private and key == "privacy":
            arguments |= budget_arguments(config, place)
        callbacks.append(build(key, node, Callback, **arguments))
    return [callback for callback in callbacks if callback is not None]


def _group_by(key: str, node: DictConfig) -> dict[str, Any]:
    """A word or a number is where each item holds its id."""
    value = node.get("group_by")
    if isinstance(value, (ListConfig, bool)):
        raise ConfigError(
            f"{key}.group_by must say where the ids are, and cannot list them, as the config is saved and logged. Give "
            f"the key or position of the id in an item, or {key}.group_by='{{_target_:numpy.load,file:ids.npy}}'."
        )
    return {"group_by": itemgetter(value)} if isinstance(value, (str, int)) else {}


def _secret_seed(place: Place) -> int | None:
    text = os.environ.get(SEED_VARIABLE, "").strip()
    if not text:
        return None
    if not text.isdecimal():
        raise ConfigError(f"{SEED_VARIABLE} must be a whole number, 0 or more. It is secret, so it is not shown.")
    if place.job is None:
        return int(text)
    # Jobs with the same noise could be subtracted from each other, and their composed epsilon would not hold.
    return int.from_bytes(hashlib.sha256(f"{int(text)}/{place.job}".encode()).digest(), "big")


def build_trainer(config: DictConfig, place: Place, callbacks: list[Callback], loggers: list[Logger]) -> Trainer:
    node = config.get("trainer")
    if not node or not isinstance(node, DictConfig):
        raise ConfigError("trainer is empty: choose one with trainer=<name>.")
    for name in ("callbacks", "logger"):
        if name in node:
            raise ConfigError(f"trainer.{name} is filled in by the command: use the top-level key {name}.")
    for name in _DIVISORS:
        if isinstance(value := node.get(name), int) and value < 1:
            raise ConfigError(f"trainer.{name} must be 1 or more; got {value}.")

    shows_progress = node.get("enable_progress_bar") is not False and not node.get("barebones")
    if shows_progress and not sys.stdout.isatty() and not any(isinstance(c, ProgressBar) for c in callbacks):
        callbacks = [*callbacks, EpochLines()]

    def make(**changes: Any) -> Trainer:
        # As a partial, so that Hydra does not copy the callbacks and loggers through a config.
        partial = build("trainer", node, object, _partial_=True)
        with blaming("trainer"):
            trainer = partial(callbacks=list(callbacks), logger=loggers, default_root_dir=place.folder, **changes)
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        return trainer

    trainer = make()
    if trainer.world_size == 1:
        return trainer
    # Lightning's default launcher starts the other ranks by running the command again: in a sweep, all of it.
    own_processes = (
        trainer.num_nodes == 1 and not cast(Any, trainer.strategy).cluster_environment.creates_processes_externally
    )
    strategy = node.get("strategy", "auto")
    if own_processes and strategy in ("auto", "ddp", "per_sample"):
        per_sample = strategy == "per_sample" or any(isinstance(c, DifferentialPrivacy) for c in callbacks)
        return make(strategy=PerSampleStrategy(start_method="spawn") if per_sample else "ddp_spawn")
    if place.sweep is not None and not (own_processes and hasattr(trainer.strategy.launcher, "get_extra_results")):
        raise ConfigError(
            "In a sweep each job must start its own processes, or the ranks could train with different settings. "
            f"Got trainer.strategy={strategy} on {trainer.num_nodes} node(s): use auto, ddp or per_sample, or "
            "start_method=spawn, on one machine and without torchrun or srun."
        )
    return trainer


def find_callback(trainer: Trainer, kind: type) -> Any:
    return next((callback for callback in vars(trainer)["callbacks"] if isinstance(callback, kind)), None)
