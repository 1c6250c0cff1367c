"""The training loader of a private fit: a user's DataLoader that fetches Poisson draws."""

import math
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from lightning_persample.data._dataset_indices import DatasetIndices
from lightning_persample.data._group_batches import whole_groups
from lightning_persample.data._groups import GroupBy, Groups
from lightning_persample.data._loader import OpenLoader, Request
from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.data._made_up import made_up_batch
from lightning_persample.data._micro_batches import group, stacks
from lightning_persample.data._samples import shared_part
from lightning_persample.data._signature import Signature, taken_apart
from lightning_persample.distributed._ranks import Ranks
from lightning_persample.gradients._sizing import Sizing
from lightning_persample.gradients.loop._collation import collate_units
from lightning_persample.model._generators import GeneratorStates
from lightning_persample.privacy._errors import PrivacyError, refuse
from lightning_persample.privacy._fetching import Fetcher
from lightning_persample.privacy._random import Randomness
from lightning_persample.privacy._repeats import Repeat, find_repeats, repeat_problems
from lightning_persample.privacy._sampling import PoissonSampler, split_draw
from lightning_persample.privacy.accounting._budget import Budget
from lightning_persample.privacy.bands._choice import choose_bands
from lightning_persample.privacy.bands._rotation import Rotation

_CHECKED_ITEMS = 16
_MICRO_BATCHES_IN_A_FETCH = 2  # By a worker. With two, a draw of about the loader's batch size is still one fetch.
_SLACK = 8  # Unless its size is set, a micro-batch may pass the loader's batch size by one part in this many.
_MOST_BATCHES_AHEAD = 15
_ABANDONED = "This draw is from an earlier iteration over the PrivateTraining. Take a draw from the latest one."


@dataclass(frozen=True)
class Batching:
    """How a training loop counts its batches."""

    positions: Callable[[], range]
    """The numbers of the batches that are left in the epoch, asked for when the first of them is wanted."""
    steps_left: Callable[[], int | None]
    """About how many steps are left in the run, if it has a set length."""
    accumulation: int = 1
    """How many batches share one draw."""
    split_over_ranks: bool = True
    """Whether, without privacy, each rank would visit only its share of the loader."""


@dataclass(frozen=True)
class DrawPosition:
    """Where a batch stands: the step that it was drawn for, its number in the epoch, and its place in the draw."""

    step: int
    batch: int
    first: bool
    last: bool
    fetch: int = 0
    fetches: int = 1
    """A large batch comes from the workers in several fetches, so that their memory follows the micro-batch."""


class PoissonLoader(OpenLoader):
    """Fetches a draw for each step with the user's workers and collate function.

    It keeps no position of its own. Each epoch starts from the ledger's count of steps, which makes it resumable.
    """

    def __init__(
        self,
        loader: Any,
        items: DatasetIndices,
        budget: Budget,
        ranks: Ranks,
        batching: Batching,
        micro_batch_size: int | None,
        noise_bytes: int,
    ) -> None:
        self.batch_size: int = loader.batch_sampler.batch_size
        self.max_count = micro_batch_size or self.batch_size
        self.singly = self.batch_size == self.max_count == 1
        self.stacks, self._size_is_set = stacks(loader.collate_fn), micro_batch_size is not None
        # A seeded run's micro-batches must not follow its callbacks, or what it has learned since it was resumed.
        self._repeatable = budget.settings.seed is not None
        self._most = micro_batch_size or self.batch_size + self.batch_size // _SLACK
        split = partial(_split, self._most, self.singly)
        units = None if self.stacks else partial(collate_units, loader.collate_fn, loader.dataset, self.singly)
        self.items, self.batching, self._budget, self._ranks = items, batching, budget, ranks
        fetcher = Fetcher(loader.dataset, self._checked_indices(), collates=not self.stacks)
        # The user's generator is seeded in public, and the workers' seeds come from it.
        options: dict[str, Any] = {"generator": None, "in_order": True}
        super().__init__(loader, split, _Epochs(self._epoch), collate_units=units, guard=fetcher, **options)
        self._randomness, self._noise_bytes = Randomness(budget.settings.seed, ranks.rank), noise_bytes
        self._asked: deque[DrawPosition] = deque()
        self._reading: tuple[Any, ...] = ()
        group_by, given = budget.settings.group_by, budget.settings.expected_batch_size
        self.groups = None if group_by is None else self._groups(group_by, fetcher)
        self.sampler = self._sampler(given)
        count = self.sampler.dataset_size
        self._length = math.ceil(count / given) * batching.accumulation if given else self._ordinary_length()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[LogicalBatch]:
        # A generator, because Lightning calls iter() before it has restored its position.
        batches, ahead = self._fetched(), deque[Any]()
        self._reading = weakref.ref(batches), weakref.ref(ahead)  # The workers end when this iterator is dropped.
        while (batch := ahead.popleft() if ahead else next(batches, None)) is not None:
            yield batch

    def ahead_of(self, batch: LogicalBatch) -> list[LogicalBatch]:
        """Fetch the next few batches of the latest batch's draw, if they are small. They still come in their turn."""
        found, small = [batch], self._rows() <= _MICRO_BATCHES_IN_A_FETCH * self.max_count * self.batching.accumulation
        while small and not self._repeatable and not found[-1].tag.last and len(found) <= _MOST_BATCHES_AHEAD:
            batches, ahead = (each() for each in self._reading)
            if len(ahead) < len(found):
                ahead.append(next(batches))
            if not isinstance(later := ahead[len(found) - 1], LogicalBatch):
                break
            found.append(later)
        return found[1:]

    def sizing(self) -> Sizing:
        is_set = self._size_is_set or self.singly or self._repeatable
        return Sizing(self.max_count, self._most, None if is_set else math.ceil(self._rows()))

    def _rows(self) -> float:
        """In this rank's share of a draw, on average."""
        return self.sampler.expected_size * len(self.items.indices) / self.sampler.dataset_size / self._ranks.world_size

    def _fetched(self) -> Iterator[LogicalBatch]:
        asked = self._asked = deque()
        fetches = _with_failures(super().__iter__(), asked)
        for batch in fetches:
            if not isinstance(batch, LogicalBatch):
                yield batch
            elif batch.tag.fetch == 0:  # Any other is left over from a batch that failed.
                batch.rest = self._next_of(fetches, asked, batch.tag.fetches - 1)
                yield batch
                batch.rest = iter(list(batch.rest))  # The batch may yet be used.

    def _next_of(self, fetches: Iterator[LogicalBatch], asked: object, count: int) -> Iterator[LogicalBatch]:
        for _ in range(count):
            if asked is not self._asked:  # Persistent workers have gone on to another draw.
                raise PrivacyError(_ABANDONED)
            yield next(fetches)

    @cached_property
    def rotation(self) -> Rotation:
        """The bands, and each unit's turn. They are fixed before the first draw, as draws run ahead of the steps."""
        bands = choose_bands(self._budget, self.sampler.rate, self.batching.steps_left(), self._noise_bytes)
        return Rotation(bands, self._randomness, self._budget.steps)

    def facts(self) -> dict[str, Any]:
        """What must be the same on all ranks."""
        return {
            "dataset length": self.sampler.dataset_size,
            "subset indices or sampler weights": self.items.fingerprint,
            "the groups in group_by": self.groups and self.groups.fingerprint,
            "expected batch size": self.sampler.expected_size,
            "batches in an epoch": len(self),
            "accumulate_grad_batches": self.batching.accumulation,
        }

    def check_samples(self) -> list[Any]:
        """The items for checks: spread over the dataset, and at the same indices on all ranks."""
        self._randomness.reseed_secretly("check", self._budget.steps, self._ranks.device)
        secret = self._secret("check")
        request = Request(self._checked_indices(), secret, apart=True)
        repeats, samples = self.fetch_each([partial(_search, secret), request])
        refuse(repeat_problems(self.loader.dataset, repeats, self._population(), self.groups))
        return samples

    def comparable_samples(self, times: int) -> list[list[Any]]:
        """Those items, fetched several times under a public seed, so that every rank augments them alike."""
        self._randomness.reseed_secretly("check", self._budget.steps)
        alike = partial(_reseed_for, Randomness(seed=0, rank=0), 0, 0, None)
        return self.fetch_each([Request(self._checked_indices(), alike, apart=True)] * times)

    @cached_property
    def example(self) -> Any:
        with GeneratorStates().put_back():
            samples = self.fetch_each([Request(self._checked_indices(), self._secret("example"), apart=True)])[0]
        return shared_part(samples[0], samples)

    def placeholder(self) -> Any:
        """A made-up batch of one, with the containers and shapes of the first item."""
        return made_up_batch(self._signature)

    @cached_property
    def _signature(self) -> Signature:
        with GeneratorStates().put_back():
            return taken_apart(
                collate_units(self.collate_fn, self.loader.dataset, True, [self.example], None)[1][0], 1
            )[0]

    def _secret(self, purpose: str) -> Callable[[str], None]:
        return partial(_reseed_for, self._randomness, purpose, self._budget.steps, None)

    def _groups(self, group_by: GroupBy, fetcher: Fetcher) -> Groups:
        read = partial(group_by.groups, self.loader, self.items.indices)
        try:
            with GeneratorStates().put_back():  # Reading the items may augment them.
                return read() if self.loader.num_workers else fetcher(read, None, self._secret("groups"))
        except ValueError as error:
            raise PrivacyError(str(error)) from error

    def _population(self) -> Any:
        return self.items.indices if self.items.weights is None else np.flatnonzero(self.items.weights)

    def _checked_indices(self) -> list[int]:
        indices = self._population()
        count = min(_CHECKED_ITEMS, len(indices))
        return [int(indices[k * (len(indices) - 1) // max(count - 1, 1)]) for k in range(count)]

    def _sampler(self, expected_size: float | None) -> PoissonSampler:
        """By default a draw has as many rows, on average, as a step has without privacy."""
        rows, weights = len(self.items.indices), self.items.weights
        usual = self.batch_size * self._ranks.world_size * self.batching.accumulation
        if self.groups is None:
            return PoissonSampler.of(rows, expected_size or usual, weights)
        count = len(self.groups)
        if weights is None:
            return PoissonSampler.of(count, expected_size or usual * count / rows)
        means = self.groups.means(weights)
        return PoissonSampler.of(count, expected_size or float(usual * means.sum() / weights.sum()), means)

    def _ordinary_length(self) -> int:
        batches: Any = self.loader.batch_sampler
        if not self.batching.split_over_ranks or isinstance(batches.sampler, DistributedSampler):
            return len(batches)
        share = math.ceil(len(batches.sampler) / self._ranks.world_size)
        return share // self.batch_size if batches.drop_last else math.ceil(share / self.batch_size)

    def _epoch(self) -> Iterator[Request]:
        positions, accumulation, step = self.batching.positions(), self.batching.accumulation, self._budget.steps
        device = None if self.loader.num_workers else self._ranks.device
        position, asked = positions.start, self._asked
        while position < positions.stop:
            parts = min(accumulation - position % accumulation, positions.stop - position)
            drawn = self.rotation.draw(self.sampler, step, self._ranks.world_size)
            for part, chosen in enumerate(split_draw(self._randomness, step, drawn, parts)):
                batch, fetches = (position + part) % len(self), self._fetches(chosen)
                for number, (indices, sizes) in enumerate(fetches):
                    at = DrawPosition(step, batch, part == 0, part == parts - 1, number, len(fetches))
                    reseed = partial(
                        _reseed_for, self._randomness, f"{batch}/{number}" if number else batch, step, device
                    )
                    asked.append(at)
                    yield Request(indices, reseed, at, sizes, apart=True)
            position, step = position + parts, step + 1

    def _fetches(self, drawn: list[int]) -> list[tuple[list[int], list[int] | None]]:
        """The dataset indices of each fetch, and the sizes of its groups."""
        most = _MICRO_BATCHES_IN_A_FETCH * self.max_count if self.loader.num_workers else sys.maxsize
        if self.groups is None:
            indices = [int(self.items.indices[i]) for i in drawn]
            return [(indices[start : start + most], None) for start in range(0, len(indices) or 1, most)]
        fetches: list[Any] = [([], [])]
        for rows in map(self.groups.__getitem__, drawn):
            if fetches[-1][0] and len(fetches[-1][0]) + len(rows) > most:
                fetches.append(([], []))
            fetches[-1][0].extend(rows)
            fetches[-1][1].append(len(rows))
        return fetches


def _with_failures(fetches: Iterator[Any], asked: deque[DrawPosition]) -> Iterator[Any]:
    """A fetch that fails becomes a batch that raises when it is used. All ranks then learn of it within the step."""
    while True:
        try:
            batch = next(fetches)
        except StopIteration:
            return
        except Exception as error:
            if not asked:
                raise
            batch = LogicalBatch([], [], [], asked[0], error=error)
        asked.popleft()
        yield batch


def _search(prepare: Callable[[str], None], fetcher: Fetcher) -> list[Repeat]:
    return fetcher(partial(find_repeats, fetcher), None, prepare)


def _split(max_count: int, singly: bool, samples: list[Any], sizes: list[int] | None = None) -> list[list[int]]:
    if singly:
        return [[position] for position in range(len(samples))]
    return group(samples, None, max_count) if sizes is None else whole_groups(samples, sizes, max_count)


def _reseed_for(randomness: Randomness, batch: int | str, step: int, device: torch.device | None, phase: str) -> None:
    randomness.reseed_secretly(f"{phase}/{batch}", step, device)


@dataclass(frozen=True)
class _Epochs:
    """Starts a new epoch of requests each time that it is iterated."""

    epoch: Callable[[], Iterator[Request]]

    def __iter__(self) -> Iterator[Request]:
        return self.epoch()
