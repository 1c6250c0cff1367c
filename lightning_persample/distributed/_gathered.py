"""The units of a sharded model whose whole weights a rank holds, or has on their way."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_persample.distributed._buckets import Bucket
from lightning_persample.distributed._collectives import start_gathering
from lightning_persample.distributed._exchange import unbroken
from lightning_persample.distributed._order import ReadOrder
from lightning_persample.gradients._memory import return_freed_memory

_OUTERMOST = 0


@dataclass
class _Unit:
    arriving: list[tuple[Bucket, Tensor, list[Any]]]
    weights: dict[str, Tensor] = field(default_factory=dict)

    def wait(self) -> None:
        while self.arriving:
            bucket, buffer, collectives = self.arriving.pop()
            with unbroken():
                for each in collectives:
                    each.wait()
            self.weights |= {name: bucket.whole(buffer, name) for name in bucket.shapes}


class Gathered:
    """While one unit is read, the next is gathered.

    As in FSDP's own passes, there is room for those two and for the outermost unit, which stays once it is here. The
    unit that is needed last makes room for another.

    Args:
        buckets: Those of each unit.
        ask: Has all ranks `start` to gather a unit.

    Attributes:
        shards: This rank's part of each parameter, from `open` until `close`.
    """

    def __init__(self, buckets: Sequence[Sequence[Bucket]], world_size: int, ask: Callable[[int], None]) -> None:
        self._buckets, self._world_size, self._ask = buckets, world_size, ask
        self._sizes = [sum(bucket.width * bucket.dtype.itemsize for bucket in unit) for unit in buckets]
        self._room, self._freed = sum([*self._sizes[:1], *sorted(self._sizes[1:])[-2:]]), 0
        self._order = ReadOrder()
        self._units: dict[int, _Unit] = {}  # The latest to be read comes last.
        self.shards: Mapping[str, Tensor] = {}

    def open(self, shards: Mapping[str, Tensor]) -> None:
        self.shards = shards
        self._order.restart()

    def close(self) -> None:
        self.shards, self._units = {}, {}

    def wait(self) -> None:
        for unit in self._units.values():
            unit.wait()

    def drop_inner_units(self) -> None:
        for unit in self._units.keys() - {_OUTERMOST}:
            self._drop(unit)

    def read(self, unit: int) -> dict[str, Tensor]:
        if self._order.note(unit) or unit not in self._units:
            reads = [unit, *self._order.coming(2 * len(self._sizes))]
            between = reads[1:2] == [_OUTERMOST]  # A read of it between two blocks must not hide the second.
            for each in reads[: 2 + between]:
                if each not in self._units:
                    self._make_room(each, reads)
                    self._ask(each)
            self._units[unit] = self._units.pop(unit)
            self._units[unit].wait()
        return self._units[unit].weights

    def start(self, unit: int, keep: bool) -> None:
        """All ranks call this together. Those that only serve the others do not `keep` the weights."""
        started = _Unit([])
        for bucket in self._buckets[unit]:
            row = bucket.packed(self.shards)
            buffer = row.new_empty(self._world_size, bucket.width)
            started.arriving.append((bucket, buffer, start_gathering(buffer, row)))
        if keep:
            self._units[unit] = started
        else:
            started.wait()

    def _make_room(self, unit: int, reads: list[int]) -> None:
        def wait_for(held: int) -> int:
            return -1 if held == _OUTERMOST else reads.index(held) if held in reads else len(reads)

        while sum(self._sizes[each] for each in (unit, *self._units)) > self._room:
            self._drop(max(self._units, key=wait_for))

    def _drop(self, unit: int) -> None:
        self._units.pop(unit).wait()
        self._freed += self._sizes[unit]
        if 3 * self._freed > self._room and next(iter(self.shards.values())).is_cpu:
            return_freed_memory()
            self._freed = 0
