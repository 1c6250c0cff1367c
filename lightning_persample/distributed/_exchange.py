"""Collectives on demand, for ranks that do not run the same code.

Each rank has its own number of micro-batches, and the data decides which program one of them runs, or the loop. So
before each collective the ranks say what they need, and all take part in whatever any of them does. A rank that has
finished goes on serving the others until they have too.
"""

import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import lru_cache
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_persample.distributed._collectives import all_gather
from lightning_persample.distributed._ranks import Ranks

T = TypeVar("T")


class ExchangeBroken(BaseException):
    """A collective failed half way, so the ranks are out of step. Like an interrupt, it must end the process."""


class _OtherRankFailed(BaseException):
    """It is no `Exception`, as checks take those for a finding about the model."""


class _Need(IntEnum):
    NOTHING = 0
    GATHER = 1
    ADD = 2
    STOP = 3


class Adder(Protocol):
    layout: str

    def reduce_bucket(self, index: int, buffer: Tensor | None) -> None: ...


class Exchange:
    """`gather(unit, keep)` starts the collectives for a unit's weights, and an `Adder` makes those for a sum."""

    def __init__(self, ranks: Ranks, gather: Callable[[int, bool], None], error: type[Exception]) -> None:
        self._world_size, self._gather, self._error = ranks.world_size, gather, error
        self._total: Callable[[], Adder | None] = lambda: None
        self._hosts = None if ranks.device.type == "cpu" else _hosts_of(dist.group.WORLD)
        self._open = False

    def add_to(self, total: Adder) -> None:
        """From now on, buckets are added to this sum."""
        self._total = weakref.ref(total)

    def run(self, work: Callable[[], T]) -> T | None:
        """Run `work`, which may ask for collectives, and then serve the other ranks.

        If it raises on one rank, it is cut short on the others, which return `None`.
        """
        self._open = True
        try:
            result = work()
            while not self._round(_Need.NOTHING):
                pass
            return result
        except _OtherRankFailed:
            return None
        except Exception:
            if self._open:
                self._needs(_Need.STOP, 0)
            raise
        finally:
            self._open = False

    def gather(self, unit: int) -> None:
        self._round(_Need.GATHER, unit)

    def add(self, bucket: int, buffer: Tensor) -> None:
        while not self._round(_Need.ADD, bucket, buffer):
            pass

    def _round(self, need: _Need, index: int = 0, buffer: Tensor | None = None) -> bool:
        """Serve all ranks once. Returns False if this rank's need has to wait."""
        if not self._open:
            raise _OtherRankFailed
        needs = self._needs(need, index)
        if any(kind == _Need.STOP for kind, _, _ in needs):
            self._open = False
            raise _OtherRankFailed
        units = sorted({at for kind, at, _ in needs if kind == _Need.GATHER})
        buckets = [at for kind, at, _ in needs if kind == _Need.ADD]
        if units:
            # Sums wait for gathers, and all but one wait for each other. That brings the ranks back into step, after
            # which one collective serves them all.
            with unbroken():
                for unit in units:
                    self._gather(unit, (need, index) == (_Need.GATHER, unit))
            return need == _Need.GATHER
        if not buckets:
            return True
        if (total := self._total()) is None or len({layout for _, _, layout in needs}) > 1:
            self._open = False
            raise self._error(
                "The ranks differ in which parameters are trainable. Set requires_grad alike on all of them."
            )
        own = (need, index) == (_Need.ADD, max(buckets))
        with unbroken():
            total.reduce_bucket(max(buckets), buffer if own else None)
        return own

    def _needs(self, need: _Need, index: int) -> list[Any]:
        layout = 0 if (total := self._total()) is None else zlib.crc32(total.layout.encode())
        with unbroken():
            needs = torch.empty(3 * self._world_size, dtype=torch.int64, device="cpu")
            all_gather(needs, torch.tensor([need, index, layout], device="cpu"), group=self._hosts)
        return needs.view(-1, 3).tolist()


@lru_cache(1)
def _hosts_of(world: Any) -> Any:
    """The needs travel between the hosts, so that reading them does not wait for the device."""
    return dist.new_group(backend="gloo")


@contextmanager
def unbroken() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ExchangeBroken(
            f"The ranks could not exchange shards, as when one has ended or run out of memory: {error}"
        ) from error
