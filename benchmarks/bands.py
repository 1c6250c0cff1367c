"""What correlated noise adds to a private step."""

from functools import partial
from typing import Any

import torch

from benchmarks.harness import Stopwatch, fit, private, workload
from benchmarks.speed import ORDINARY, Table, set_up
from benchmarks.turns import turns
from benchmarks.workloads import WORKLOADS

BANDS = 16


def job(name: str, bands: int, options: dict[str, Any], steps: int, watch: Stopwatch) -> float:
    """The mean seconds of a sample, as draws vary in size. Each is run as one micro-batch."""
    torch.manual_seed(0)
    model, loader = workload(name, 40)
    module, _ = set_up(name, ORDINARY, model, loader)
    dp = private(bands=bands, micro_batch_size=2 * WORKLOADS[name].batch_size)
    return sum(fit(module, loader, steps, dp, watch=watch, **options)) / module.samples


def over_one_band(name: str, rounds: int, options: dict[str, Any]) -> Table:
    with turns(2) as run:
        one, many = run(
            [partial(job, name, bands, options) for bands in (1, BANDS)], 2 * rounds * WORKLOADS[name].steps
        )
    return {name: {"one band, ms a sample": 1000 * one, f"{BANDS} bands over one": many / one, "target": 1.1}}
