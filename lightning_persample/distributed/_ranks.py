"""What the ranks do together. With one process, none of it touches `torch.distributed`."""

import hashlib
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_persample._patch import patch_attributes
from lightning_persample.model._sharding import is_distributed

T = TypeVar("T")

_MOST_REMEMBERED = 256
_COLLECTIVES = (
    *("all_gather", "all_gather_object", "all_reduce", "barrier", "broadcast", "broadcast_object_list"),
    *("all_gather_into_tensor", "all_gather_single"),  # FSDP's, for a model other than the one that is trained.
)


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """How a piece of work went on every rank."""

    results: list[T]
    notes: list[Any]
    differences: dict[str, str]
    """For each fact on which the ranks differ, a sentence that says how."""
    error: Exception | None
    """This rank's own error, or else one that tells of another rank's."""


class Ranks:
    """This process's place in the default process group. Every rank must make the same calls, in the same order."""

    def __init__(self, rank: int, world_size: int, device: torch.device) -> None:
        self.rank, self.world_size, self.device = rank, world_size, device
        self._remembered: dict[int, Any] = {}

    @classmethod
    def of_default_group(cls, device: torch.device) -> "Ranks":
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size(), device)
        return cls(0, 1, device)

    def run(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work()`. If it raises on one rank, all raise, and each shows the cause."""
        outcome = self.attempt(work)
        if outcome.error is not None:
            raise outcome.error
        return outcome.results

    def attempt(
        self, work: Callable[[], T], note: Callable[[], Any] = tuple, facts: Callable[[], Mapping[str, Any]] = dict
    ) -> Outcome[T]:
        """Run `work`. Then, even if it failed, hand `note()` to all ranks and compare their `facts()`.

        The ranks exchange two digests each, and wait for the device once. Objects are pickled and sent only when
        they have not been seen before, so a step that goes like the last one sends none.
        """
        result: Any = None
        error = failure = None
        try:
            result = work()
        except Exception as caught:
            kind = type(caught) if type(caught).__module__.startswith("lightning_persample.") else RuntimeError
            error, failure = caught, (kind, f"Rank {self.rank} stopped with {type(caught).__name__}: {caught}")
        if self.world_size == 1:
            return Outcome([result], [note()], {}, error)

        message, own = (result, note(), failure), facts()
        digests = torch.tensor([_digest(pickle.dumps(message)), _digest(repr(own).encode())])
        messages, agreed = self.stack(digests).T.tolist()
        if not self._remembered.keys() >= set(messages):
            if len(self._remembered) > _MOST_REMEMBERED:
                self._remembered.clear()
            self._remembered.update(zip(messages, self._objects(message), strict=True))
        results, notes, failures = zip(*map(self._remembered.__getitem__, messages), strict=True)
        if error is None:
            error = next((kind(text) for kind, text in filter(None, failures)), None)
        return Outcome(
            list(results), list(notes), _differences(self._objects(own)) if len(set(agreed)) > 1 else {}, error
        )

    def agree(self, inspect: Callable[[], tuple[list[str], dict[str, Any]]]) -> list[str]:
        """The problems that `inspect()` finds on any rank, and the facts that it returns on which the ranks differ."""
        problems, facts = zip(*self.run(inspect), strict=True)
        return list(dict.fromkeys([*(problem for rank in problems for problem in rank), *_differences(facts).values()]))

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, as `[world_size, ...]`."""
        tensor = tensor.to(self.device, non_blocking=True)
        stacked = tensor.new_empty(self.world_size, *tensor.shape)
        dist.all_gather(list(stacked.unbind()), tensor)
        return stacked

    def sum(self, flat: Tensor) -> None:
        if self.world_size > 1:
            dist.all_reduce(flat)

    @torch.no_grad()
    def copy_from_rank_zero(self, tensors: Iterable[Tensor]) -> None:
        if self.world_size > 1:
            for tensor in filterfalse(is_distributed, tensors):
                dense = tensor.detach().contiguous()
                dist.broadcast(dense, 0)
                tensor.copy_(dense)

    def start_equal(self, model: nn.Module) -> None:
        """The one job of the DDP wrapper that is still needed: all ranks begin from rank zero's weights."""
        self.copy_from_rank_zero([*model.parameters(), *model.buffers()])

    def stay_equal(self, model: nn.Module) -> None:
        """Return to rank zero's weights if they have been set at random, differently on each rank."""
        if self.world_size > 1 and (whole := list(filterfalse(is_distributed, model.parameters()))):
            checksums = self.stack(torch.stack([p.detach().sum().float() for p in whole]))
            if (checksums != checksums[0]).any():
                self.start_equal(model)

    def without_collectives(self, error: type[Exception]) -> AbstractContextManager[None]:
        """For code that the ranks run different numbers of times: a collective raises `error`, and does not hang."""

        def refuse(name: str, *args: Any, **kwargs: Any) -> None:
            raise error(
                f"The loss called torch.distributed.{name}, but each rank runs it once for each of its own "
                "micro-batches, so the ranks would wait for each other for ever. Make that call between steps."
            )

        if self.world_size == 1:
            return nullcontext()
        return patch_attributes(dist, **{name: partial(refuse, name) for name in _COLLECTIVES})

    def _objects(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)


def _differences(ranks: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    found = {}
    for name, value in ranks[0].items():
        other = next((rank for rank, facts in enumerate(ranks) if facts.get(name, value) != value), None)
        if other is not None:
            found[name] = (
                f"The ranks differ in {name}: {value!r} on rank 0, but {ranks[other][name]!r} on rank {other}. "
                "Give all ranks the same settings, model and data, and make any random choice of those, such as a "
                "random_split, with a generator of your own that is seeded alike on all ranks."
            )
    return found
