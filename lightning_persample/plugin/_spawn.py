"""Bringing a callback's state back from a spawned or forked rank, which Lightning does not do."""

import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from lightning.pytorch import Callback, Trainer

from lightning_persample.plugin import _lightning

_living: "WeakValueDictionary[int, Returning]" = WeakValueDictionary()


class Returning(Callback):
    """A callback whose copy in a child process can send something to the original."""

    _copied_from: int | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        callback = super().__new__(cls)
        _living[id(callback)] = callback
        return callback

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_copied_from": id(self)}

    def _receive(self, sent: Any) -> None:
        raise NotImplementedError


def return_to_parent(trainer: Trainer, callback: Returning, collect: Callable[[], Any]) -> None:
    """After this run, call ``_receive(collect())`` on the parent's callback. Does nothing without a waiting parent."""
    method = _lightning.start_method(trainer.strategy)
    if method is not None:
        # A fork keeps addresses.
        address = id(callback) if method == "fork" else callback._copied_from
        _lightning.add_to_worker_results(trainer.strategy, f"callback {address}", lambda: _Letter(address, collect()))


class _Letter:
    """Delivers itself when it is unpickled. A stock launcher in the parent runs no other code of ours."""

    def __init__(self, address: int | None, sent: Any) -> None:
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
