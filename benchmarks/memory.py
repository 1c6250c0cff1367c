"""Peak memory of a fit, each in a fresh process: with the model and the first check, and without the imports."""

import multiprocessing
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.harness import Task, fit, private, workload
from benchmarks.speed import OPACUS, ORDINARY, OURS, Table, set_up
from benchmarks.workloads import BESIDE_OPACUS, WORKLOADS
from lightning_persample.gradients._memory import return_freed_memory


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


def start_counting(cuda: bool) -> Callable[[], int]:
    """A function that gives the peak, in bytes, above what is in use now."""
    if cuda:
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - held
    return_freed_memory()  # Or else the fit could use it again uncounted.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    held = _status("VmRSS")
    return lambda: _status("VmHWM") - held


def _import_everything(options: dict[str, Any]) -> None:
    import peft  # noqa: F401

    import benchmarks.rivals  # noqa: F401

    transformers.BertForSequenceClassification, transformers.GPT2LMHeadModel  # noqa: B018
    fit(Task(nn.Linear(2, 2)), DataLoader([(torch.ones(2), 0)] * 4, batch_size=4), 1, private(), **options)


def _peak(name: str, contender: str, options: dict[str, Any], batch_size: int | None = None) -> int:
    _import_everything(options)
    peak = start_counting(options["accelerator"] == "cuda")
    model, loader = workload(name, batch_size=batch_size)
    module, callbacks = set_up(name, contender, model, loader)
    fit(module, loader, 2, *callbacks, **options)
    return peak()


def _peak_at_scale(name: str, batches: int, drawn: int, options: dict[str, Any]) -> int:
    _import_everything(options)
    build, size = WORKLOADS[name].build, WORKLOADS[name].batch_size
    loader = workload(name, batches)[1]
    peak = start_counting(options["accelerator"] == "cuda")
    fit(Task(build()), loader, 2, private(expected_batch_size=drawn * size), **options)
    return peak()


def _fresh(function: Callable[..., int], *arguments: Any) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peaks(names: Sequence[str], rivals: bool, options: dict[str, Any]) -> Table:
    table = {}
    for name in names:
        ordinary = _fresh(_peak, name, ORDINARY, options)
        contenders = [OURS, *OPACUS] if rivals and name in BESIDE_OPACUS else [OURS]
        ratios = {contender: _fresh(_peak, name, contender, options) / ordinary for contender in contenders}
        table[name] = {"ordinary, MiB": ordinary / 2**20} | ratios
    return table


def peaks_at_small_batches(names: Sequence[str], options: dict[str, Any]) -> Table:
    """A model that is sized to its device has room for few samples, and the first check must fit there too."""
    table: Table = {name: {} for name in names}
    for name in names:
        for size in 2, 4:
            ordinary, ours = (_fresh(_peak, name, contender, options, size) for contender in (ORDINARY, OURS))
            table[name][f"batches of {size}"] = ours / ordinary
    return table


def peak_at_scale(name: str, batches: int, drawn: int, options: dict[str, Any]) -> int:
    """Beyond a dataset of `batches` batches, of which a step draws `drawn` on average."""
    return _fresh(_peak_at_scale, name, batches, drawn, options)
