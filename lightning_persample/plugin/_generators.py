"""Keeping the user's random generators aside while a private fit uses secret ones."""

from collections.abc import Callable
from typing import Any, TypeVar

from lightning_persample.plugin._lightning import generator_states, set_generator_states

T = TypeVar("T")


class UserGenerators:
    """The states of the torch, NumPy and ``random`` generators as the user seeded them."""

    def __init__(self) -> None:
        self._states: dict[str, Any] | None = None

    def put_aside(self) -> None:
        self._states = generator_states()

    def restore(self) -> None:
        if self._states is not None:
            set_generator_states(self._states)
            self._states = None

    def call(self, function: Callable[[], T]) -> T:
        """Run ``function`` on the user's generators, so that a ``random_split`` in it is the same on all ranks."""
        if self._states is None:
            return function()
        secret = generator_states()
        self.restore()
        try:
            return function()
        finally:
            self.put_aside()
            set_generator_states(secret)
