"""The processes that a Trainer starts: their place among the ranks, their memory, and their end."""

import atexit
import time
from subprocess import Popen

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import Strategy
from torch.nn.parameter import is_lazy

from lightning_persample.distributed._ranks import Ranks
from lightning_persample.plugin import _lightning

_GRACE_SECONDS = 5.0


def ranks_of(trainer: Trainer) -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)


def own_weights(trainer: Trainer) -> None:
    """Take the model out of memory that it shares with other ranks, which Lightning does only after a spawn."""
    if _lightning.start_method(trainer.strategy) is not None:
        module = trainer.lightning_module
        for tensor in [*module.parameters(), *module.buffers()]:
            if not is_lazy(tensor) and tensor.is_cpu and tensor.layout == torch.strided and tensor.is_shared():
                tensor.data = tensor.data.clone()


def end_workers(strategy: Strategy) -> None:
    """After an interrupt: spawned or forked ranks that it did not reach would train on."""
    deadline = time.monotonic() + _GRACE_SECONDS
    for worker in _lightning.worker_processes(strategy):
        worker.join(max(deadline - time.monotonic(), 0))
        worker.kill()
        worker.join()


def end_children_at_exit(strategy: Strategy) -> None:
    """After an error: ranks that this one started must not outlive it, waiting in a collective for their time-out."""
    if children := _lightning.child_processes(strategy):
        atexit.register(_end, children)


def _end(children: list[Popen]) -> None:
    # They may be printing the same error.
    deadline = time.monotonic() + _GRACE_SECONDS
    while time.monotonic() < deadline and any(child.poll() is None for child in children):
        time.sleep(0.1)
    for child in children:
        child.kill()
