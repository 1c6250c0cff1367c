"""What the ranks do together. With one process, none of it touches ``torch.distributed``."""

import atexit
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from subprocess import Popen
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import Strategy
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_persample._patch import patch_attributes
from lightning_persample.gradients._errors import SamplesMixError
from lightning_persample.plugin import _lightning
from lightning_persample.plugin._logs import local_metrics
from lightning_persample.privacy._errors import PrivacyError

T = TypeVar("T")

_GRACE_SECONDS = 5.0
_COLLECTIVES = ("all_gather", "reduce", "broadcast", "barrier")


def on_all_ranks(trainer: Trainer, work: Callable[[], T]) -> list[T]:
    """Every rank's result of ``work()``. If it raises on one rank, all raise, and each shows the cause."""
    if trainer.world_size == 1:
        return [work()]
    outcomes: list[Any] = [None] * dist.get_world_size()
    try:
        result = work()
    except Exception as error:
        kind = type(error) if type(error) in (PrivacyError, SamplesMixError) else RuntimeError
        message = f"Rank {dist.get_rank()} stopped with {type(error).__name__}: {error}"
        dist.all_gather_object(outcomes, (None, (kind, message)))
        raise
    dist.all_gather_object(outcomes, (result, None))
    for _, failure in outcomes:
        if failure is not None:
            raise failure[0](failure[1])
    return [result for result, _ in outcomes]


@contextmanager
def without_collectives(trainer: Trainer, error: type[Exception]) -> Iterator[None]:
    """For code that the ranks run different numbers of times: metrics stay local, and other collectives raise."""

    def refuse(name: str, *args: Any, **kwargs: Any) -> None:
        raise error(
            f"A step called {name}, but each rank runs it once for each of its own micro-batches, so the ranks would "
            "wait for each other for ever. Use self.log(..., sync_dist=True), or move the call to the batch's end hook."
        )

    with ExitStack() as stack:
        if trainer.world_size > 1:
            stack.enter_context(local_metrics(trainer.lightning_module))
            stack.enter_context(
                patch_attributes(trainer.strategy, **{name: partial(refuse, name) for name in _COLLECTIVES})
            )
        yield


def sum_over_ranks(trainer: Trainer, flat: Tensor) -> None:
    if trainer.world_size > 1:
        dist.all_reduce(flat)


@torch.no_grad()
def copy_from_rank_zero(trainer: Trainer, tensors: Iterable[Tensor]) -> None:
    if trainer.world_size > 1:
        for tensor in tensors:
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, 0)
            tensor.copy_(dense)


def own_weights(trainer: Trainer) -> None:
    """Take the model out of memory that it shares with other ranks, which Lightning does only after a spawn."""
    if _lightning.start_method(trainer.strategy) is not None:
        module = trainer.lightning_module
        for tensor in [*module.parameters(), *module.buffers()]:
            if not is_lazy(tensor) and tensor.is_cpu and tensor.layout == torch.strided and tensor.is_shared():
                tensor.data = tensor.data.clone()


def start_equal(trainer: Trainer) -> None:
    """The one job of the DDP wrapper that is still needed: all ranks begin from rank zero's weights."""
    module = trainer.lightning_module
    copy_from_rank_zero(trainer, [*module.parameters(), *module.buffers()])


def stay_equal(trainer: Trainer) -> None:
    """Return to rank zero's weights if a hook has set them at random, differently on each rank."""

    def checksums() -> list[float]:
        return torch.stack([p.detach().sum().float() for p in trainer.lightning_module.parameters()]).tolist()

    if trainer.world_size > 1:
        first, *others = on_all_ranks(trainer, checksums)
        if any(other != first for other in others):
            start_equal(trainer)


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
