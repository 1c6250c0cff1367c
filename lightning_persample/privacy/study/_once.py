"""Making a release once, however many ranks run the script: rank zero makes it, and the others get its answer."""

import atexit
import itertools
import os
import pickle
import tempfile
from collections.abc import Callable
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_persample.distributed._ranks import Ranks
from lightning_persample.privacy._errors import PrivacyError

T = TypeVar("T")

# Names the file of this process's answers, for the ranks that it may start later.
_ANSWERS = "LIGHTNING_PERSAMPLE_ANSWERS"
_calls = itertools.count()

_OUT_OF_REACH = (
    "This process is one of several ranks, which cannot reach each other yet, so each would spend the share and get "
    "another answer. Make the release after torch.distributed has started, such as in LightningDataModule.setup, or "
    "beforehand in a script of its own."
)
_OUT_OF_STEP = (
    "The ranks ask for different releases: {} and {}. Every rank must make the same releases, in the same order and "
    "on the whole data."
)


def once(request: str, release: Callable[[], T]) -> T:
    """The answer of `release()` on rank zero. `request` describes it, and must be the same on all ranks."""
    environment = os.environ
    if dist.is_available() and dist.is_initialized():
        return _in_the_group(request, release)
    if environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and int(environment["WORLD_SIZE"]) > 1:
        return _under_torchrun(request, release)
    started_together = environment.get("WORLD_SIZE", "1") if "RANK" in environment else "1"
    if max(int(started_together), int(environment.get("SLURM_STEP_NUM_TASKS", "1"))) > 1:
        raise PrivacyError(_OUT_OF_REACH)
    if int(environment.get("LOCAL_RANK", "0")) or int(environment.get("NODE_RANK", "0")):
        return _from_the_parent(request)
    return _sending(request, release, _keep_for_children)


def _sending(request: str, release: Callable[[], T], send: Callable[[bytes], Any]) -> T:
    try:
        answer = release()
    except Exception as error:
        send(pickle.dumps((request, PrivacyError(f"Rank 0 stopped with {type(error).__name__}: {error}"))))
        raise
    send(pickle.dumps((request, answer)))
    return answer


def _in_the_group(request: str, release: Callable[[], T]) -> T:
    on_gpus = dist.get_backend() == "nccl"
    ranks = Ranks.of_default_group(
        torch.device("cuda", torch.cuda.current_device()) if on_gpus else torch.device("cpu")
    )
    for other in ranks.run(lambda: request):
        _checked(request, (other, None))
    return on_rank_zero(ranks, release)


def on_rank_zero(ranks: Ranks, work: Callable[[], T]) -> T:
    answers: Any = ranks.run(lambda: None if ranks.rank else work())
    return answers[0]


def _under_torchrun(request: str, release: Callable[[], T]) -> T:
    """Before there is a process group, the ranks can still reach the store of torchrun itself."""
    store, rank, _ = next(dist.rendezvous("env://", timeout=timedelta(minutes=30)))
    key = f"lightning_persample/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_calls)}"
    if rank:
        return _checked(request, pickle.loads(store.get(key)))
    return _sending(request, release, partial(store.set, key))


def _keep_for_children(answer: bytes) -> None:
    """Lightning's default launcher starts the other ranks later, by running the script again."""
    path = _own_answers(os.getpid())
    os.environ[_ANSWERS] = str(path)
    with path.open("ab") as file:
        file.write(answer)


@cache
def _own_answers(process: int) -> Path:
    handle, name = tempfile.mkstemp(prefix="lightning-persample-", suffix=".pickle")
    os.close(handle)
    atexit.register(Path(name).unlink, missing_ok=True)
    return Path(name)


def _from_the_parent(request: str) -> Any:
    try:
        with open(os.environ[_ANSWERS], "rb") as file:
            answers = [pickle.load(file) for _ in range(next(_calls) + 1)]
    except (KeyError, OSError, EOFError):
        raise PrivacyError(_OUT_OF_REACH) from None
    return _checked(request, answers[-1])


def _checked(request: str, sent: tuple[str, Any]) -> Any:
    if sent[0] != request:
        raise PrivacyError(_OUT_OF_STEP.format(sent[0], request))
    if isinstance(sent[1], PrivacyError):
        raise sent[1]
    return sent[1]
