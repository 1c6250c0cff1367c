"""Bringing a callback's state back from a spawned or forked rank, which Lightning does not do."""

import json
import multiprocessing
import os
import pickle
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from lightning.pytorch import Callback, Trainer

from lightning_persample._twins import twins
from lightning_persample.plugin import _lightning, _patches, _ranks

_living: "WeakValueDictionary[int, Returning]" = WeakValueDictionary()


if TYPE_CHECKING:
    _Callback = Callback
else:  # Each package's Trainer tells a single callback from a list by its own class.
    _Callback = type("_Callback", twins(Callback), {})


class Returning(_Callback):
    """A callback whose copy in a child process can send something to the original."""

    _copied_from: int | None = None
    _token: str

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        callback = super().__new__(cls)
        callback._token = secrets.token_hex(16)
        _living[id(callback)] = callback
        return callback

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_copied_from": id(self)}

    def _receive(self, sent: Any) -> None:
        raise NotImplementedError

    def _rejoin(self, trainer: Trainer) -> None:
        """Called in the parent after ``_receive``, with the Trainer that launched the ranks."""


def return_to_parent(trainer: Trainer, callback: Returning, collect: Callable[[], Any]) -> None:
    """After this run, call ``_receive(collect())`` on the parent's callback. Does nothing without a waiting parent."""
    if (address := _original(trainer, callback)) is not None:
        _patches.add_to_worker_results(
            trainer.strategy, f"callback {address}", lambda: _ChildResult(address, collect())
        )


def leave_note(trainer: Trainer, callback: Returning, collect: Callable[[], Any]) -> None:
    """Keep ``collect()``, in plain types, where the parent finds it: a rank that fails or is killed runs no hook."""
    address, parent = _original(trainer, callback), multiprocessing.parent_process()
    if address is not None and parent is not None and trainer.local_rank == 0:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", delete=False) as file:
            file.write(json.dumps(collect()))
        os.replace(file.name, _note(callback, parent.pid, address))


def recover_note(trainer: Trainer, callback: Returning) -> None:
    """In the parent of a run that failed: end its ranks, so that their last note is final, and ``_receive`` that."""
    _ranks.end_workers(trainer.strategy)
    if (path := _note(callback, os.getpid(), id(callback))).exists():
        callback._receive(json.loads(path.read_text(encoding="utf-8")))
        path.unlink()
        callback._rejoin(trainer)


def _original(trainer: Trainer, callback: Returning) -> int | None:
    """The callback's address in the waiting parent, if there is one. A fork keeps addresses."""
    method = _lightning.start_method(trainer.strategy)
    return None if method is None else id(callback) if method == "fork" else callback._copied_from


def _note(callback: Returning, process: int | None, address: int) -> Path:
    # No hook runs in the parent before it forks, so both sides work the name out. Copies share the token.
    return Path(tempfile.gettempdir(), f"lightning-persample-{callback._token}-{process}-{address}.json")


class _ChildResult:
    """Delivers itself when it is unpickled. A stock launcher in the parent runs no other code of ours."""

    def __init__(self, address: int, sent: Any) -> None:
        # The results go through a pipe that is read only after the ranks exit, so they must fit its small buffer.
        with tempfile.NamedTemporaryFile(suffix=".pickle", delete=False) as file:
            pickle.dump(sent, file)
        self._arguments = address, file.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._arguments


def _deliver(address: int, name: str) -> None:
    path = Path(name)
    sent = pickle.loads(path.read_bytes())
    path.unlink()
    # A callback that configure_callbacks made in the child has no original.
    if (callback := _living.get(address)) is not None:
        callback._receive(sent)
        _patches.before_results_are_applied(callback._rejoin)
        _note(callback, os.getpid(), address).unlink(missing_ok=True)
