"""The training loader of a private fit: a user's DataLoader that fetches Poisson draws."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from lightning_persample.data._dataset_indices import DatasetIndices
from lightning_persample.data._loader import OpenLoader, Request
from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.data._micro_batches import group
from lightning_persample.distributed._ranks import Ranks
from lightning_persample.privacy._random import Randomness
from lightning_persample.privacy._sampling import PoissonSampler, split_draw
from lightning_persample.privacy.accounting._budget import Budget
from lightning_persample.privacy.bands._choice import choose_bands
from lightning_persample.privacy.bands._rotation import Rotation
from lightning_persample.privacy.isolation._stateless import stateless

_CHECKED_ITEMS = 16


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
        collate_fn = stateless(loader.collate_fn)
        self.split = partial(group, collate_fn=collate_fn, max_count=self.max_count)
        # The user's generator is seeded in public, and the workers' seeds come from it.
        super().__init__(loader, self.split, _Epochs(self._epoch), collate_fn=collate_fn, generator=None, in_order=True)
        self.items, self.batching, self._budget, self._ranks = items, batching, budget, ranks
        self._randomness, self._noise_bytes = Randomness(budget.settings.seed, ranks.rank), noise_bytes
        count, given = len(items.indices), budget.settings.expected_batch_size
        self.sampler = PoissonSampler.of(count, given or self.batch_size * ranks.world_size * batching.accumulation)
        self._length = math.ceil(count / given) * batching.accumulation if given else self._ordinary_length()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[LogicalBatch]:
        # A generator, because Lightning calls iter() before it has restored its position.
        yield from super().__iter__()

    @cached_property
    def rotation(self) -> Rotation:
        """The bands, and each unit's turn. They are fixed before the first draw, as draws run ahead of the steps."""
        bands = choose_bands(self._budget, self.sampler.rate, self.batching.steps_left(), self._noise_bytes)
        return Rotation(bands, self._randomness, self._budget.steps)

    def facts(self) -> dict[str, Any]:
        """What must be the same on all ranks."""
        return {
            "dataset length": self.sampler.dataset_size,
            "subset indices": self.items.fingerprint,
            "expected batch size": self.sampler.expected_size,
            "batches in an epoch": len(self),
            "accumulate_grad_batches": self.batching.accumulation,
        }

    def check_samples(self) -> list[Any]:
        """The items for checks: spread over the dataset, and at the same indices on all ranks."""
        self._randomness.reseed_secretly("check", self._budget.steps, self._ranks.device)
        samples = self.fetch(self._checked_indices())
        self.example = samples[0]
        return samples

    def comparable_samples(self, times: int) -> list[list[Any]]:
        """Those items, fetched several times under a public seed, so that every rank augments them alike."""
        self._randomness.reseed_secretly("check", self._budget.steps)
        alike = partial(_reseed_for, Randomness(seed=0, rank=0), 0, 0, None)
        return self.fetch_each([Request(self._checked_indices(), alike)] * times)

    @cached_property
    def example(self) -> Any:
        return self.fetch([int(self.items.indices[0])])[0]

    def _checked_indices(self) -> list[int]:
        indices = self.items.indices
        count = min(_CHECKED_ITEMS, len(indices))
        return [int(indices[k * (len(indices) - 1) // max(count - 1, 1)]) for k in range(count)]

    def _ordinary_length(self) -> int:
        batches: Any = self.loader.batch_sampler
        if not self.batching.split_over_ranks or isinstance(batches.sampler, DistributedSampler):
            return len(batches)
        share = math.ceil(len(batches.sampler) / self._ranks.world_size)
        return share // self.batch_size if batches.drop_last else math.ceil(share / self.batch_size)

    def _epoch(self) -> Iterator[Request]:
        positions, accumulation, step = self.batching.positions(), self.batching.accumulation, self._budget.steps
        device = None if self.loader.num_workers else self._ranks.device
        position = positions.start
        while position < positions.stop:
            parts = min(accumulation - position % accumulation, positions.stop - position)
            drawn = self.rotation.draw(self.sampler, step, self._ranks.world_size)
            for part, chosen in enumerate(split_draw(self._randomness, step, drawn, parts)):
                at = DrawPosition(step, (position + part) % len(self), part == 0, part == parts - 1)
                reseed = partial(_reseed_for, self._randomness, at.batch, step, device)
                yield Request([int(self.items.indices[i]) for i in chosen], reseed, at)
            position, step = position + parts, step + 1


def _reseed_for(randomness: Randomness, batch: int, step: int, device: torch.device | None, phase: str) -> None:
    randomness.reseed_secretly(f"{phase}/{batch}", step, device)


@dataclass(frozen=True)
class _Epochs:
    """Starts a new epoch of requests each time that it is iterated."""

    epoch: Callable[[], Iterator[Request]]

    def __iter__(self) -> Iterator[Request]:
        return self.epoch()
