"""A private step over an ordinary step."""

from collections.abc import Sequence
from functools import partial
from statistics import median
from typing import Any

import lightning as L
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.harness import WARM_UP, Stopwatch, Task, fit, private, workload
from benchmarks.turns import turns

Table = dict[str, dict[str, float]]
ORDINARY, OURS, LOOP = "ordinary", "lightning-persample", 'method="loop"'
OPACUS = ("Opacus hooks", "Opacus ghost")

_STEPS = {"mlp": 20, "cnn": 10, "vit": 6}  # In each round; larger models get fewer.
_RIVAL_STEPS = 3


class _Counting(Task):
    """Counts the samples in the timed steps. The engine undoes what its checks add."""

    samples = 0

    def training_step(self, batch: Any) -> Tensor:
        self.samples += len(batch[1]) if self.global_step >= WARM_UP else 0
        return super().training_step(batch)


def set_up(contender: str, model: nn.Module, loader: DataLoader) -> tuple[L.LightningModule, list[L.Callback]]:
    if contender in OPACUS:
        from benchmarks.rivals import WithOpacus

        return WithOpacus(model, loader, contender.split()[1]), []
    return _Counting(model), [] if contender == ORDINARY else [private(method="loop" if contender == LOOP else "auto")]


def _job(name: str, contender: str, batches: int, options: dict[str, Any], steps: int, watch: Stopwatch) -> float:
    """The median seconds of a step or, where draws vary in size, the mean seconds of a sample."""
    model, loader = workload(name, batches)
    module, callbacks = set_up(contender, model, loader)
    seconds = fit(module, loader, steps, *callbacks, watch=watch, **options)
    return median(seconds) if batches == 1 else sum(seconds) / module.samples


def same_batch(names: Sequence[str], rounds: int, rivals: bool, options: dict[str, Any]) -> Table:
    """Every step of every contender takes the same batch."""
    table: Table = {name: {} for name in names}
    with turns(2) as run:
        for name in names:
            for contender in (OURS, LOOP, *OPACUS) if rivals else (OURS,):
                jobs = [partial(_job, name, each, 1, options) for each in (ORDINARY, contender)]
                ordinary, seconds = run(jobs, rounds * _STEPS.get(name, 4) if contender == OURS else _RIVAL_STEPS)
                table[name].setdefault("ordinary step, ms", 1000 * ordinary)
                table[name][contender] = seconds / ordinary
    return table


def poisson(names: Sequence[str], rounds: int, options: dict[str, Any]) -> Table:
    """Draws from 40 batches of data. About half exceed the batch size, and so take two micro-batches."""
    table = {}
    with turns(2) as run:
        for name in names:
            jobs = [partial(_job, name, each, 40, options) for each in (ORDINARY, OURS)]
            ordinary, seconds = run(jobs, rounds * _STEPS.get(name, 4))
            table[name] = {OURS: seconds / ordinary}
    return table
