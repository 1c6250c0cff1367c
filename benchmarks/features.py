"""What groups of rows and correlated noise each add to a private step."""

from functools import partial
from statistics import median
from typing import Any

import torch

from benchmarks.harness import WARM_UP, Stopwatch, draw_sizes, fit, private, workload
from benchmarks.speed import ORDINARY, Table, set_up
from benchmarks.turns import turns
from benchmarks.workloads import WORKLOADS

BANDS = 16
GROUP_SIZES = (1, 2, 3, 4, 6)


def _grouped_job(name: str, grouped: bool, options: dict[str, Any], steps: int, watch: Stopwatch) -> float:
    torch.manual_seed(0)
    model, loader = workload(name)
    rows = WORKLOADS[name].batch_size
    ids = torch.arange(rows * len(GROUP_SIZES)).repeat_interleave(torch.tensor(GROUP_SIZES * rows))[:rows]
    module, _ = set_up(name, ORDINARY, model, loader)
    return median(fit(module, loader, steps, private(group_by=ids if grouped else None), watch=watch, **options))


def groups(names: list[str], rounds: int, options: dict[str, Any]) -> Table:
    """The same rows in every step, as groups of 1 to 6 and one by one."""
    table = {}
    with turns(2) as run:
        for name in names:
            jobs = [partial(_grouped_job, name, grouped, options) for grouped in (False, True)]
            rows, grouped = run(jobs, rounds * WORKLOADS[name].steps)
            table[name] = {"with group_by over without": grouped / rows, "target": 1.3}
    return table


def _banded_job(name: str, count: int, options: dict[str, Any], steps: int, watch: Stopwatch) -> float:
    """The median seconds of a sample, as draws vary in size. Each is run as one micro-batch."""
    torch.manual_seed(0)
    model, loader = workload(name, 40)
    module, _ = set_up(name, ORDINARY, model, loader)
    dp = private(bands=count, micro_batch_size=2 * WORKLOADS[name].batch_size)
    with draw_sizes() as sizes:
        seconds = fit(module, loader, steps, dp, watch=watch, **options)
    return median(each / count for each, count in zip(seconds, sizes[WARM_UP:], strict=True))


def bands(name: str, rounds: int, options: dict[str, Any]) -> Table:
    with turns(2) as run:
        jobs = [partial(_banded_job, name, count, options) for count in (1, BANDS)]
        one, many = run(jobs, 2 * rounds * WORKLOADS[name].steps)
    return {name: {"one band, ms a sample": 1000 * one, f"{BANDS} bands over one": many / one, "target": 1.1}}
