"""A private step over an ordinary step."""

from collections.abc import Sequence
from functools import partial
from statistics import median
from typing import Any

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.harness import WARM_UP, Stopwatch, Task, draw_sizes, fit, private, workload
from benchmarks.turns import turns
from benchmarks.workloads import BESIDE_OPACUS, WORKLOADS

Table = dict[str, dict[str, float]]
ORDINARY, OURS, LOOP = "ordinary", "lightning-persample", 'method="loop"'
COMPILED, ORDINARY_COMPILED = "compile=True", "ordinary, compiled"
OPACUS = ("Opacus hooks", "Opacus ghost")

_RIVAL_STEPS = 3


def set_up(
    name: str, contender: str, model: nn.Module, loader: DataLoader
) -> tuple[L.LightningModule, list[L.Callback]]:
    if contender in OPACUS:
        from benchmarks.rivals import WithOpacus

        return WithOpacus(model, loader, contender.split()[1]), []
    task = Task(torch.compile(model) if contender == ORDINARY_COMPILED else model, WORKLOADS[name].objective)
    settings: dict[str, Any] = {OURS: {}, LOOP: {"method": "loop"}, COMPILED: {"compile": True}}
    return task, [private(**settings[contender])] if contender in settings else []


def job(name: str, contender: str, batches: int, options: dict[str, Any], steps: int, watch: Stopwatch) -> float:
    """The median seconds of a step or, where draws vary in size, the mean seconds of a sample."""
    torch.manual_seed(0)  # So that each contender has the same data.
    model, loader = workload(name, batches)
    module, callbacks = set_up(name, contender, model, loader)
    with draw_sizes() as sizes:
        seconds = fit(module, loader, steps, *callbacks, watch=watch, **options)
    samples = sum(sizes[WARM_UP:]) if sizes else steps * WORKLOADS[name].batch_size
    return median(seconds) if batches == 1 else sum(seconds) / samples


def same_batch(names: Sequence[str], rounds: int, rivals: bool, options: dict[str, Any]) -> Table:
    """Every step of every contender takes the same batch."""
    table: Table = {name: {} for name in names}
    with turns(2) as run:
        for name in names:
            for contender in (OURS, LOOP, *OPACUS) if rivals and name in BESIDE_OPACUS else (OURS,):
                jobs = [partial(job, name, each, 1, options) for each in (ORDINARY, contender)]
                ordinary, seconds = run(jobs, rounds * WORKLOADS[name].steps if contender == OURS else _RIVAL_STEPS)
                table[name].setdefault("ordinary step, ms", 1000 * ordinary)
                table[name][contender] = seconds / ordinary
    return table


def compiled(names: Sequence[str], rounds: int, options: dict[str, Any]) -> Table:
    """A compiled private step over an ordinary one, and over a compiled ordinary one."""
    table = {}
    with turns(3) as run:
        for name in names:
            jobs = [partial(job, name, each, 1, options) for each in (COMPILED, ORDINARY, ORDINARY_COMPILED)]
            ours, ordinary, both = run(jobs, rounds * WORKLOADS[name].steps)
            table[name] = {f"over {ORDINARY}": ours / ordinary, f"over {ORDINARY_COMPILED}": ours / both}
    return table


def poisson(names: Sequence[str], rounds: int, options: dict[str, Any]) -> Table:
    """Draws of varying size, from 40 batches of data."""
    table = {}
    with turns(2) as run:
        for name in names:
            jobs = [partial(job, name, each, 40, options) for each in (ORDINARY, OURS)]
            ordinary, seconds = run(jobs, rounds * WORKLOADS[name].steps)
            table[name] = {OURS: seconds / ordinary}
    return table
