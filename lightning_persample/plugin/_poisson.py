"""The training loader of a private fit: Poisson draws, dealt out over Lightning's batches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, DistributedSampler

from lightning_persample.data._dataset_indices import DatasetIndices
from lightning_persample.data._loader import OpenLoader, Request
from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.data._micro_batches import group
from lightning_persample.plugin import _lightning
from lightning_persample.privacy._dpsgd import DPSGD
from lightning_persample.privacy._random import Randomness
from lightning_persample.privacy._sampling import poisson_draw, sample_rate, split_draw

_CHECKED_ITEMS = 16


@dataclass(frozen=True)
class DrawPosition:
    """Where a batch stands in its draw. With ``accumulate_grad_batches``, several batches share one."""

    step: int
    first: bool
    last: bool


class PoissonLoader(OpenLoader):
    """Fetches a draw for each optimizer step with the user's workers and collate. It keeps no state of its own:
    each epoch starts from the Trainer's position and the ledger's count of steps, which is what makes it resumable.
    """

    def __init__(
        self, loader: Any, population: DatasetIndices, trainer: Trainer, dpsgd: DPSGD, micro_batch_size: int | None
    ) -> None:
        self.batch_size: int = loader.batch_sampler.batch_size
        self.max_count = micro_batch_size or self.batch_size
        self.split = partial(group, collate_fn=loader.collate_fn, max_count=self.max_count)
        # The user's generator is seeded in public, and the workers' seeds come from it.
        super().__init__(loader, self.split, _Epochs(self._epoch), generator=None, in_order=True)
        self.population, self._trainer, self._dpsgd = population, trainer, dpsgd
        self._randomness = Randomness(dpsgd.settings.seed, trainer.global_rank)
        self.accumulation = trainer.accumulate_grad_batches
        given = dpsgd.settings.expected_batch_size
        self.expected_batch_size = given or self.batch_size * trainer.world_size * self.accumulation
        self.sample_rate = sample_rate(self.expected_batch_size, len(population.indices))
        self._length = (
            math.ceil(len(population.indices) / given) * self.accumulation if given else self._ordinary_length()
        )

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[LogicalBatch]:
        # A generator, because Lightning calls iter() before it has restored its position.
        yield from map(self._arrived, super().__iter__())

    def _arrived(self, batch: LogicalBatch) -> LogicalBatch:
        if self.loader.num_workers and isinstance(batch, LogicalBatch):
            # The transfer hooks, which may augment, run here and not in the worker.
            self.scramble(f"transfer/{_lightning.batches_begun(self._trainer)}", batch.tag.step)
        return batch

    def check_samples(self, copies: int = 1) -> list[Any]:
        """The items for checks, each fetched ``copies`` times: spread over the population, the same on all ranks."""
        indices = self.population.indices
        count = min(_CHECKED_ITEMS, len(indices))
        chosen = [int(indices[k * (len(indices) - 1) // max(count - 1, 1)]) for k in range(count)]
        self.scramble("check", self._dpsgd.budget.steps)
        samples = self.fetch([index for index in chosen for _ in range(copies)])
        self.example = samples[0]
        return samples

    @cached_property
    def example(self) -> Any:
        return self.fetch([int(self.population.indices[0])])[0]

    def _ordinary_length(self) -> int:
        batches: Any = self.loader.batch_sampler
        if not _lightning.injects_samplers(self._trainer) or isinstance(batches.sampler, DistributedSampler):
            return len(batches)
        share = math.ceil(len(batches.sampler) / self._trainer.world_size)
        return share // self.batch_size if batches.drop_last else math.ceil(share / self.batch_size)

    def scramble(self, purpose: str, step: int) -> None:
        self._randomness.reseed_secretly(purpose, step, self._trainer.strategy.root_device)

    def _epoch(self) -> Iterator[Request]:
        trainer, indices = self._trainer, self.population.indices
        position, step = _lightning.batches_begun(trainer), self._dpsgd.budget.steps
        device = None if self.loader.num_workers else trainer.strategy.root_device
        while position < trainer.num_training_batches:
            parts = min(self.accumulation - position % self.accumulation, int(trainer.num_training_batches) - position)
            drawn = poisson_draw(
                self._randomness,
                step,
                dataset_size=len(indices),
                sample_rate=self.sample_rate,
                world_size=trainer.world_size,
            )
            for part, share in enumerate(split_draw(self._randomness, step, drawn, parts)):
                scramble = partial(_scramble_for, self._randomness, position + part, step, device)
                yield Request(
                    [int(indices[i]) for i in share], scramble, DrawPosition(step, part == 0, part == parts - 1)
                )
            position, step = position + parts, step + 1


def _scramble_for(randomness: Randomness, position: int, step: int, device: Any, phase: str) -> None:
    randomness.reseed_secretly(f"{phase}/{position}", step, device)


class LoaderView:
    """What Lightning and the user see as the training loader: the user's own, with a private epoch's length.

    Not being a DataLoader, it gets no distributed sampler.
    """

    def __init__(self, loader: DataLoader, length: int) -> None:
        self._loader, self._length = loader, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    # With these, Lightning does not warn that a resumed epoch may repeat data. Independent draws have no position.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


@dataclass(frozen=True)
class _Epochs:
    """Starts a new epoch of requests each time that it is iterated."""

    epoch: Callable[[], Iterator[Request]]

    def __iter__(self) -> Iterator[Request]:
        return self.epoch()
