"""Validation, test and prediction on ragged batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torchmetrics import Metric

from lightning_persample.data._loader import OpenLoader
from lightning_persample.data._micro_batches import NOT_COLLATED, collate
from lightning_persample.data._ordered_splits import in_order
from lightning_persample.distributed._placement import placement_of
from lightning_persample.model._sharding import fsdp_modules, sharding_problems
from lightning_persample.plugin import _lightning, _patches
from lightning_persample.plugin._feed import Intake
from lightning_persample.plugin._logs import LogBuffer
from lightning_persample.plugin._outputs import join
from lightning_persample.plugin._ranks import ranks_of

_HOOKS = {"fit": "validation_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}


@contextmanager
def ragged_evaluation(trainer: Trainer, stage: str, max_count: int | None) -> Iterator[None]:
    """Call the evaluation step of ``stage`` on each run of samples that can be collated, and join the results.

    Samples keep their order. A batch that Lightning could have collated, and that fits ``max_count``, is left whole.
    """
    hook = _HOOKS[stage]

    def opened(given: Any, loader: Any) -> OpenLoader:
        split = partial(in_order, collate_fn=loader.collate_fn, max_count=max_count)
        return OpenLoader(loader, split, keep_samples=False)

    intake = Intake(trainer, stage, hook, opened)
    with intake.attached(), _patches.take_over_step(trainer, hook, partial(_step, trainer, intake)):
        yield


def _step(trainer: Trainer, intake: Intake, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
    feed, logical = intake.feed, intake.current
    if feed is None or logical is None:
        return step(batch, *args)
    # Another rank's batch may be split where this one is not, and their collectives must still pair up.
    uneven_shards = _shards_meet_uneven_calls(trainer, len(logical.micros))
    if len(logical.micros) == 1 and not (uneven_shards or _syncs_each_call(trainer)):
        return step(batch, *args)
    logs, outputs = LogBuffer(trainer.lightning_module), []
    counts: list[int] = []

    def calls() -> None:
        moved = batch
        for micro in logical.drain():
            if counts:
                given = collate(feed.source.collate_fn, micro.samples) if micro.batch is NOT_COLLATED else micro.batch
                moved = _lightning.to_device(trainer, given, feed.loader_index)
            counts.append(len(micro.positions))
            with logs.recording(counts[-1]):
                outputs.append(step(moved, *args))

    with _patches.without_collectives(trainer, RuntimeError):
        _on_demand(trainer, calls) if uneven_shards else calls()
    logs.flush()
    return join(outputs, counts, average=not trainer.predicting)


def _shards_meet_uneven_calls(trainer: Trainer, calls: int) -> bool:
    """Whether FSDP's own gathers would not pair up, as the ranks make different numbers of calls."""
    if trainer.world_size == 1 or not fsdp_modules(trainer.lightning_module):
        return False
    return len(set(ranks_of(trainer).stack(torch.tensor(calls)).tolist())) > 1


def _on_demand(trainer: Trainer, calls: Callable[[], None]) -> None:
    module, ranks = trainer.lightning_module, ranks_of(trainer)
    if problems := sharding_problems(module, ranks.world_size):
        raise NotImplementedError(f"A ragged batch cannot be evaluated: {problems[0]}")
    placement = placement_of(module, ranks, RuntimeError)

    def work() -> None:
        with ranks.without_collectives(RuntimeError), placement.readable():
            calls()

    ranks.run(placement.serving(work))


def _syncs_each_call(trainer: Trainer) -> bool:
    modules = trainer.lightning_module.modules() if trainer.world_size > 1 else ()
    return any(isinstance(module, Metric) and module.dist_sync_on_step for module in modules)
