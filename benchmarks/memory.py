"""Peak memory of a fit, each in a fresh process: with the model and the first step, and without the imports."""

import gc
import multiprocessing
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch.callbacks import LambdaCallback
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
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
    gc.collect()  # Or else what is freed later would be taken off the peak.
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


def _peak_of_long_texts(contender: str, checkpointing: bool, options: dict[str, Any]) -> int:
    _import_everything(options)
    peak = start_counting(options["accelerator"] == "cuda")
    config = transformers.GPT2Config(n_layer=12, n_embd=128, n_head=4, vocab_size=256, use_cache=False)
    model = transformers.GPT2LMHeadModel(config)
    if checkpointing:
        model.gradient_checkpointing_enable()
    loader: DataLoader = DataLoader(list(torch.randint(256, (8, 256))), batch_size=8)  # type: ignore[arg-type]
    task = Task(model, lambda model, ids: model(ids, labels=ids).loss)
    fit(task, loader, 1, *([private()] if contender == OURS else []), **options)
    return peak()


def _growth(steps: int, options: dict[str, Any]) -> dict[str, float]:
    _import_everything(options)
    texts = [(torch.randint(1, 100, (length,)), length % 2) for length in torch.randint(5, 200, (4000,)).tolist()]

    def collate(rows: list[Any]) -> tuple[Tensor, Tensor]:
        return pad_sequence([ids for ids, _ in rows], batch_first=True), torch.tensor([label for _, label in rows])

    def loss(model: Any, batch: tuple[Tensor, Tensor]) -> Tensor:
        mask = (batch[0] > 0)[..., None]
        return F.cross_entropy((model(batch[0]) * mask).sum(1) / mask.sum(1), batch[1])

    resident: list[int] = []
    gauge = LambdaCallback(on_train_batch_end=lambda *_: resident.append(_status("VmRSS")))
    model = nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 2))
    loader: DataLoader = DataLoader(texts, 16, collate_fn=collate)  # type: ignore[arg-type]
    seconds, tenth = fit(Task(model, loss), loader, steps, private(), gauge, **options), steps // 10
    return {
        "time, last tenth over second": median(seconds[-tenth:]) / median(seconds[tenth : 2 * tenth]),
        "MiB added since the second tenth": (resident[-1] - resident[2 * tenth]) / 2**20,
    }


def _fresh(function: Callable[..., Any], *arguments: Any) -> Any:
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
    """A model that is sized to its device has room for few samples, and the first step must fit there too."""
    table: Table = {name: {} for name in names}
    for name in names:
        for size in 2, 4:
            ordinary, ours = (_fresh(_peak, name, contender, options, size) for contender in (ORDINARY, OURS))
            table[name][f"batches of {size}"] = ours / ordinary
    return table


def peaks_with_checkpointing(options: dict[str, Any]) -> Table:
    """For 8 texts of 256 tokens in 12 narrow GPT-2 blocks, whose memory is nearly all activations."""
    return {
        contender: {
            label: _fresh(_peak_of_long_texts, contender, checkpointing, options) / 2**20
            for label, checkpointing in (("without, MiB", False), ("with, MiB", True))
        }
        for contender in (ORDINARY, OURS)
    }


def growth_on_ragged_text(options: dict[str, Any]) -> Table:
    """Texts of 5 to 200 tokens, 16 to a step."""
    return {"2,000 steps": _fresh(_growth, 2000, options)}


def peak_at_scale(name: str, batches: int, drawn: int, options: dict[str, Any]) -> int:
    """Beyond a dataset of `batches` batches, of which a step draws `drawn` on average."""
    return _fresh(_peak_at_scale, name, batches, drawn, options)
