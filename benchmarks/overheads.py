"""What grows with the job, and what is paid now and then."""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from benchmarks.harness import WARM_UP, Task, fit, interleaved, private, workload
from benchmarks.memory import peak_at_scale
from benchmarks.speed import Table
from benchmarks.workloads import WORKLOADS
from lightning_persample import PerSampleGradients, PerSampleStrategy
from lightning_persample.privacy._random import Randomness
from lightning_persample.privacy._sampling import poisson_draw
from lightning_persample.privacy.accounting import _accountant

_LONG_RUN = 1000


def scale(name: str, rounds: int, options: dict[str, Any]) -> Table:
    """Time a sample, and peak memory beyond the dataset, over those of a draw of 2 batches from 20."""
    size, task = WORKLOADS[name].batch_size, Task(WORKLOADS[name].build(), WORKLOADS[name].objective)
    settings = {"base": (20, 2), "ten times the logical batch": (20, 20), "ten times the dataset": (200, 2)}

    def contender(batches: int, drawn: int) -> Callable[[], list[float]]:
        loader = workload(name, batches)[1]
        return lambda: [
            seconds / drawn
            for seconds in fit(task, loader, 40 // drawn, private(expected_batch_size=drawn * size), **options)
        ]

    times = interleaved({label: contender(*each) for label, each in settings.items()}, rounds, statistics.mean)
    peaks = {label: peak_at_scale(name, *each, options) for label, each in settings.items()}
    return {
        f"{name}, {label}": {"time a sample": times[label] / times["base"], "peak memory": peaks[label] / peaks["base"]}
        for label in list(settings)[1:]
    }


def draw() -> Table:
    times = []
    for step in range(20):
        start = time.perf_counter()
        poisson_draw(Randomness(None, 0), step, dataset_size=10**7, sample_rate=4096 / 10**7, world_size=1)
        times.append(time.perf_counter() - start)
    return {"a draw of 4,096 from ten million": {"ms": 1000 * statistics.median(times)}}


def _timed(function: Callable[..., Any], spent: list[float]) -> Callable[..., Any]:
    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            spent.append(time.perf_counter() - start)

    return timed


def long_run(name: str, options: dict[str, Any]) -> Table:
    """The time inside the accountant and the observer, over the rest of a run of 1,000 steps."""
    model, loader = workload(name, 40)
    accounting: list[float] = []
    with mock.patch.object(_accountant, "epsilon", _timed(_accountant.epsilon, accounting)):
        rest = sum(fit(Task(model, WORKLOADS[name].objective), loader, _LONG_RUN, private(), **options))
    rest -= sum(accounting)
    steps = fit(Task(model, WORKLOADS[name].objective), loader, _LONG_RUN, PerSampleGradients(), **options)
    observed = [seconds for i, seconds in enumerate(steps, WARM_UP + 1) if i % 50 == 0]
    usual = (sum(steps) - sum(observed)) / (len(steps) - len(observed))
    shares = {
        "epsilon": sum(accounting) / rest,
        "observer": sum(steps) / len(steps) / usual - 1,
    }
    return {name: {f"{label}, %": 100 * share for label, share in shares.items()}}


def processes(name: str, rounds: int, options: dict[str, Any]) -> Table:
    """Samples a second on two processes over those on one, each process with one thread and one batch a step."""

    def seconds(devices: int) -> list[float]:
        model, loader = workload(name, devices)
        launch = dict(devices=devices, strategy=PerSampleStrategy(start_method="spawn"))
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
            return fit(Task(model, WORKLOADS[name].objective), loader, 4, private(), **options | launch)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # One device trains in this process, which has read the variable already.
    times = interleaved({"one": lambda: seconds(1), "two": lambda: seconds(2)}, rounds)
    torch.set_num_threads(threads)
    return {f"{name}, two processes over one": {"samples a second": 2 * times["one"] / times["two"]}}
