"""Which items of its dataset a training loader would visit, for the loaders where that is a plain set."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from lightning_persample.data._loader import why_closed

_PLAIN = "Pass one DataLoader(dataset, batch_size=...)"


@dataclass(frozen=True)
class DatasetIndices:
    """The dataset indices that Poisson sampling draws from."""

    indices: Sequence[int]
    fingerprint: str
    """Equal on two ranks if their indices lead, in the same order, to the same places in the underlying datasets."""


def read_indices(loader: Any, world_size: int) -> tuple[DatasetIndices | None, list[str]]:
    """The loader's population, or the reasons why it has none."""
    if reason := why_closed(loader):
        return None, [f"Poisson sampling cannot replace this loader: {reason}. {_PLAIN}; ConcatDataset joins datasets."]
    if problems := _sampling_problems(loader, world_size):
        return None, problems
    indices = _indices(loader.batch_sampler.sampler)
    if not len(indices):
        return None, [f"The training set ({type(loader.dataset).__name__}) is empty. Give the loader some items."]
    digest, by_dataset = hashlib.sha256(), dict[int, list[Any]]()
    for dataset, places in _places(loader.dataset, indices):
        digest.update(repr(places).encode() if isinstance(places, range) else places.tobytes())
        by_dataset.setdefault(id(dataset), []).append(places)
    for parts in by_dataset.values():
        if len(parts) > 1 or not isinstance(parts[0], range):
            values, counts = np.unique(np.concatenate([np.asarray(part) for part in parts]), return_counts=True)
            if counts.max(initial=0) > 1:
                return None, [
                    f"The loader's {_repeaters(loader)} repeats indices: item {values[counts.argmax()]} appears "
                    f"{counts.max()} times, and would get that many times the influence that is accounted. "
                    "List each item once, and weight the loss in place of oversampling."
                ]
    return DatasetIndices(indices, digest.hexdigest()[:16]), []


def _sampling_problems(loader: DataLoader, world_size: int) -> list[str]:
    batch_sampler: Any = loader.batch_sampler
    if isinstance(loader.dataset, IterableDataset):
        return [
            f"{type(loader.dataset).__name__} is an IterableDataset, from which no Poisson sample can be drawn. "
            "Use a dataset with __getitem__ and __len__."
        ]
    if type(batch_sampler) is not BatchSampler:
        return [
            f"The batch sampler {type(batch_sampler).__name__} chooses the batches, but they must be Poisson draws. "
            f"{_PLAIN}: each draw is grouped by size for you."
        ]
    sampler: Any = batch_sampler.sampler
    if type(sampler) is DistributedSampler and sampler.num_replicas != world_size:
        return [
            f"The DistributedSampler has num_replicas={sampler.num_replicas}, but {world_size} ranks are training. "
            "Remove the sampler, and use a Subset to train on a part of the data."
        ]
    if type(sampler) not in (RandomSampler, SequentialSampler, DistributedSampler, SubsetRandomSampler, *_LISTS):
        return [
            f"The sampler {type(sampler).__name__} chooses the items, but each must be drawn at the accounted rate. "
            "Remove the sampler: use a Subset to select items, and weight the loss to balance classes."
        ]
    return []


_LISTS = (list, tuple, range, np.ndarray)


def _indices(sampler: Any) -> Any:
    if isinstance(sampler, (RandomSampler, SequentialSampler)):
        return range(len(sampler.data_source))
    if isinstance(sampler, DistributedSampler):
        return range(len(sampler.dataset))  # type: ignore[arg-type]
    return np.sort(np.asarray(sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler, np.int64))


def _places(dataset: Any, indices: Any) -> Iterator[tuple[Any, Any]]:
    """Follow indices through subsets and concatenations, down to the datasets that hold the items."""
    if isinstance(dataset, Subset):
        yield from _places(dataset.dataset, np.asarray(dataset.indices, np.int64)[_array(indices)])
    elif isinstance(dataset, ConcatDataset):
        indices = _from_start(dataset, _array(indices))
        for part, start in zip(dataset.datasets, [0, *dataset.cumulative_sizes], strict=False):
            yield from _places(part, indices[(indices >= start) & (indices < start + len(part))] - start)  # type: ignore[arg-type]
    else:
        yield dataset, indices if isinstance(indices, range) else _from_start(dataset, indices)


def _array(indices: Any) -> Any:
    return np.arange(len(indices)) if isinstance(indices, range) else indices


def _from_start(dataset: Any, indices: Any) -> Any:
    return np.where(indices < 0, indices + len(dataset), indices) if (indices < 0).any() else indices


def _repeaters(loader: Any) -> str:
    names = [type(loader.dataset).__name__] if isinstance(loader.dataset, (Subset, ConcatDataset)) else []
    if isinstance(sampler := loader.batch_sampler.sampler, (SubsetRandomSampler, *_LISTS)):
        names.append(type(sampler).__name__)
    return " or ".join(names)
