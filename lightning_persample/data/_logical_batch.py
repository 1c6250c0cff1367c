"""The samples behind one of Lightning's batches."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_persample import _torch
from lightning_persample.data._group_batches import by_group
from lightning_persample.data._made_up import made_up_batch
from lightning_persample.data._micro_batches import NOT_COLLATED, MicroBatch, collate
from lightning_persample.data._signature import taken_apart


@dataclass
class LogicalBatch:
    """A list of samples and its micro-batches. Lightning and its batch hooks see only the first micro-batch."""

    indices: list[Any] | None
    """The samples' dataset indices, or None for an ``IterableDataset``."""
    samples: list[Any]
    micros: list[MicroBatch]
    tag: Any = None
    """Whatever the request for this batch carried."""
    sizes: list[int] | None = None
    """If the samples are rows that come group after group, the number in each group."""
    rest: Iterator["LogicalBatch"] = field(default_factory=lambda: iter(()))
    """Further samples of this batch, which arrive while it is drained."""
    error: Exception | None = None
    """Why the samples could not be fetched. `drain` raises it."""
    done: bool = False
    """Whether its samples have run already, together with an earlier batch's."""

    @classmethod
    def of(
        cls, indices: list[Any] | None, samples: list[Any], groups: list[list[int]], batches: list[Any], *more: Any
    ) -> "LogicalBatch":
        micros = [MicroBatch(g, [samples[i] for i in g], batch) for g, batch in zip(groups, batches, strict=True)]
        return cls(indices, samples, micros, *more)

    def drain(self) -> Iterator[MicroBatch]:
        """Hand each micro-batch over, and keep no hold on its collated form."""
        if self.error is not None:
            raise self.error
        yield from self._own() if self.sizes is None else by_group(self._own(), self.sizes)
        for more in self.rest:
            yield from more.drain()

    def _own(self) -> Iterator[MicroBatch]:
        for micro in self.micros:
            handed, micro.batch = dataclasses.replace(micro), NOT_COLLATED
            yield handed

    def pin_memory(self) -> "LogicalBatch":
        """Called by the DataLoader. Only collated batches go to the device, so only they are pinned."""
        for micro in self.micros:
            micro.batch = _torch.pinned(micro.batch)
        return self


def placeholder(collate_fn: Callable[[list[Any]], Any], example: Any) -> Any:
    """A made-up batch of one, with the containers and shapes of ``example``."""
    return made_up_batch(taken_apart(collate(collate_fn, [example]), 1)[0])


@runtime_checkable
class _Movable(Protocol):
    def to(self, device: torch.device) -> Any: ...


def moved(batch: Any, device: torch.device) -> Any:
    """The batch on ``device``: whatever in it has a ``to`` method is moved."""

    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(device, non_blocking=device.type == "cuda")
        return value if (result := value.to(device)) is None else result

    return apply_to_collection(batch, (torch.Tensor, _Movable), move, allow_frozen=True)
