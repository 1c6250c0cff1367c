"""A private step under FSDP2 beside an ordinary one: a transformer of 109 million weights, with Adam."""

import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from benchmarks.memory import start_counting
from benchmarks.speed import OURS, Table
from benchmarks.workloads import Block, loss
from lightning_persample import PrivateTraining

WIDTH, DEPTH, WORDS = 1024, 8, 8192
BATCH, LENGTH = 4, 64  # On each rank.
WARM_UP = 1  # It holds the recording.


def _training(width: int, private: bool, device: torch.device) -> Callable[[], None]:
    """A function that takes one step. The model is built on the meta device, so no rank ever has all of it."""
    with torch.device("meta"):
        blocks = [Block(width, 16) for _ in range(DEPTH)]
        model = nn.Sequential(nn.Embedding(WORDS, width), *blocks, nn.LayerNorm(width), nn.Linear(width, WORDS, False))
    model[-1].weight = model[0].weight
    for module in *blocks, model:
        fully_shard(module)
    model.to_empty(device=device)
    for parameter in model.parameters():
        nn.init.normal_(parameter.detach().to_local(), std=0.02)  # type: ignore[attr-defined]
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    rank, size = dist.get_rank(), dist.get_world_size()
    texts = torch.randint(WORDS, (BATCH * size, LENGTH + 1), generator=torch.Generator().manual_seed(0))
    settings = dict(noise_multiplier=1.0, max_grad_norm=1.0, delta=1e-5)
    draws = PrivateTraining(model, DataLoader(texts, BATCH), **settings) if private else None  # Each has every text.

    def loss_fn(batch: torch.Tensor) -> torch.Tensor:
        return loss(model(batch[:, :-1]), batch[:, 1:])

    def step() -> None:
        optimizer.zero_grad()
        if draws is None:
            loss_fn(texts[rank::size].to(device)).backward()
        else:
            next(iter(draws)).backward(loss_fn)
        optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize()

    return step


def _peak(private: bool, device: torch.device) -> int:
    _training(16, private, device)()  # Imports what a step does.
    peak, step = start_counting(device.type == "cuda"), _training(WIDTH, private, device)
    step(), step()
    return peak()


def _seconds(rounds: int, device: torch.device) -> list[float]:
    steps, times = [_training(WIDTH, private, device) for private in (False, True)], [[], []]
    for _ in range(WARM_UP + rounds):
        for step, seconds in zip(steps, times, strict=True):
            dist.barrier()
            start = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds[WARM_UP:]) for seconds in times]


def _rank(function: Callable, accelerator: str, store: str, size: int, rank: int) -> object:
    torch.set_num_threads(1)
    device = torch.device(accelerator, rank if accelerator == "cuda" else None)
    if accelerator == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if accelerator == "cuda" else "gloo", store, rank=rank, world_size=size)
    try:
        return function(device)
    finally:
        dist.destroy_process_group()


def _on_fresh_ranks(function: Callable, size: int, accelerator: str) -> list:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, context) as pool:
        return list(pool.map(partial(_rank, function, accelerator, Path(folder, "store").as_uri(), size), range(size)))


def peaks(accelerator: str) -> Table:
    """The largest of four ranks' peaks over two steps: with the model and the first step, without the imports."""
    if accelerator == "cuda" and torch.cuda.device_count() < 4:
        return {}
    ordinary, ours = (max(_on_fresh_ranks(partial(_peak, private), 4, accelerator)) for private in (False, True))
    return {"four ranks": {"ordinary, MiB": ordinary / 2**20, OURS: ours / ordinary, "target": 1.3}}


def times(rounds: int, accelerator: str) -> Table:
    """The median of `rounds` steps of each kind, taken in turns."""
    if accelerator == "cuda" and torch.cuda.device_count() < 2:
        return {}
    ordinary, ours = _on_fresh_ranks(partial(_seconds, rounds), 2, accelerator)[0]
    return {"two ranks": {"ordinary, ms": 1000 * ordinary, OURS: ours / ordinary, "target": 1.4}}
