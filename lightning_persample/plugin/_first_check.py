"""Trying a new training loader's items on the model, before any step is taken with them."""

from contextlib import suppress
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_persample.data._micro_batches import collate
from lightning_persample.distributed import _item_summaries
from lightning_persample.gradients._errors import SamplesMixError
from lightning_persample.gradients._objective import dry_run
from lightning_persample.gradients._runner import Runner
from lightning_persample.model._held import HeldState
from lightning_persample.model._snapshot import untouched
from lightning_persample.plugin import _ranks, _refusals
from lightning_persample.plugin._calls import StepCalls
from lightning_persample.plugin._poisson import PoissonLoader
from lightning_persample.privacy._dpsgd import DPSGD
from lightning_persample.privacy._errors import PrivacyError, refuse


def first_check(
    trainer: Trainer, dpsgd: DPSGD, loader: PoissonLoader, calls: StepCalls, method: str, runner: Runner | None
) -> tuple[Runner, list[str]]:
    """Start ``dpsgd`` on this loader, with ``runner`` if there is one already. Returns the runner and the problems."""
    problems, samples = _refusals.set_up_problems(trainer), loader.check_samples()
    # Code that has only ever had batches of one may not be able to take two.
    alone = loader.batch_size == loader.max_count == 1
    objective = calls.objective(loader.collate_fn)
    if runner is None:
        method = "loop" if alone and method == "auto" else method
        runner = Runner(objective, method=method, mixing="raise", by_parameter=dpsgd.settings.clipping == "per_layer")
    runner.objective = objective
    if problems:
        _rehearse(runner, [samples[position] for position in loader.split(samples)[0]])
        return runner, problems
    try:
        reduce = partial(_ranks.sum_over_ranks, trainer)
        dpsgd.start(runner, samples, rank=trainer.global_rank, world_size=trainer.world_size, reduce=reduce)
    except (PrivacyError, SamplesMixError) as error:
        problems.append(str(error).removeprefix("Cannot train privately:\n- "))
    return runner, problems


def _rehearse(runner: Runner, samples: list[Any]) -> None:
    """Run ``training_step`` in a set-up that is refused anyway, so that monitors of what it logs are listed too."""
    objective = runner.objective
    held = HeldState(objective.model)
    with suppress(Exception), dry_run(), untouched(objective.model):
        objective.loss(collate(objective.collate_fn, samples), len(samples))
    held.undo()


def refuse_unequal_items(trainer: Trainer, loader: PoissonLoader) -> None:
    """An item that stands at different indices on two ranks could be drawn by both."""
    summaries = _ranks.on_all_ranks(
        trainer, lambda: _item_summaries.summarize(loader.check_samples(_item_summaries.COPIES))
    )
    if (rank := _item_summaries.first_that_differs(summaries)) is not None:
        name = type(loader.loader.dataset).__name__
        refuse(
            [
                f"The ranks differ in their data: {name} has other items on rank {rank} than on rank 0, at the same "
                "indices. Give every rank the whole dataset in one order, and seed whatever splits or shuffles it."
            ]
        )
