"""Which items of its dataset a training loader would visit, for the loaders where that is a plain set."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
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
    WeightedRandomSampler,
)

from lightning_persample.data._loader import why_closed

_PLAIN = "Pass one DataLoader(dataset, batch_size=...)"
_BALANCE = "To draw rare classes more often, use torch's WeightedRandomSampler."
_STREAM = (
    "is an IterableDataset, from which no Poisson sample can be drawn. Use a dataset with __getitem__ and __len__, "
    "which need not fit in memory. For a Hugging Face stream, call load_dataset without streaming=True, or keep a part "
    "of it with Dataset.from_generator(lambda: (yield from stream.take(n))): both are memory-mapped from disk. For "
    "files on disk, keep a sorted list of their paths and read one in __getitem__, or index one large array from "
    'numpy.load(path, mmap_mode="r").'
)


@dataclass(frozen=True)
class DatasetIndices:
    """The dataset indices that Poisson sampling draws from."""

    indices: Sequence[int]
    fingerprint: str
    """Equal on two ranks if their indices lead, in the same order, to the same places in the underlying datasets."""
    weights: np.ndarray | None = None
    """Those of a `WeightedRandomSampler`, one for each item of the dataset, with a largest of 1."""


def read_indices(loader: Any, world_size: int) -> tuple[DatasetIndices | None, list[str]]:
    """The loader's population, or the reasons why it has none."""
    if reason := why_closed(loader):
        return None, [f"Poisson sampling cannot replace this loader: {reason}. {_PLAIN}; ConcatDataset joins datasets."]
    if problems := _sampling_problems(loader, world_size):
        return None, problems
    sampler = loader.batch_sampler.sampler
    indices = _indices(sampler)
    if not len(indices):
        return None, [f"The training set ({type(loader.dataset).__name__}) is empty. Give the loader some items."]
    digest, by_dataset = hashlib.sha256(), dict[int, list[Any]]()
    for dataset, own in places(loader.dataset, indices):
        digest.update(repr(own).encode() if isinstance(own, range) else own.tobytes())
        by_dataset.setdefault(id(dataset), []).append(own)
    for parts in by_dataset.values():
        if len(parts) > 1 or not isinstance(parts[0], range):
            values, counts = np.unique(np.concatenate([_array(part) for part in parts]), return_counts=True)
            if counts.max(initial=0) > 1:
                return None, [
                    f"The loader's {_repeaters(loader)} repeats indices: item {values[counts.argmax()]} appears "
                    f"{counts.max()} times, and would get that many times the influence that is accounted. "
                    f"List each item once. {_BALANCE}"
                ]
    weights = None
    if isinstance(sampler, WeightedRandomSampler):
        weights = (sampler.weights.double() / sampler.weights.max()).detach().cpu().numpy()
        digest.update(weights.tobytes())
    return DatasetIndices(indices, digest.hexdigest()[:16], weights), []


def visited(loader: Any) -> Any:
    """The indices that any loader visits, or `None` if they cannot be told without running it."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if isinstance(sampler, DistributedSampler) and sampler.dataset is not loader.dataset:
        sampler = getattr(sampler.dataset, "_sampler", None)  # Lightning has wrapped the user's sampler.
    if type(sampler) is WeightedRandomSampler:
        return np.flatnonzero(sampler.weights.cpu().numpy())
    known = (RandomSampler, SequentialSampler, DistributedSampler, SubsetRandomSampler, *_LISTS)
    has_batches = isinstance(loader.batch_sampler, BatchSampler)
    return _indices(sampler) if has_batches and isinstance(sampler, known) and len(sampler) else None


def _sampling_problems(loader: DataLoader, world_size: int) -> list[str]:
    batch_sampler: Any = loader.batch_sampler
    if isinstance(loader.dataset, IterableDataset):
        return [f"{type(loader.dataset).__name__} {_STREAM}"]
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
    if type(sampler) is WeightedRandomSampler:
        return _weight_problems(sampler.weights, len(loader.dataset))  # type: ignore[arg-type]
    if type(sampler) not in (RandomSampler, SequentialSampler, DistributedSampler, SubsetRandomSampler, *_LISTS):
        return [
            f"The sampler {type(sampler).__name__} chooses the items, but each must be drawn at the accounted rate. "
            f"Remove the sampler, and use a Subset to select items. {_BALANCE}"
        ]
    return []


def _weight_problems(weights: Tensor, count: int) -> list[str]:
    if len(weights) != count:
        return [
            f"The WeightedRandomSampler has {len(weights)} weights, but the dataset has {count} items. Give one "
            "weight for each item, such as class_weights[labels]."
        ]
    if count and not (weights.isfinite().all() and weights.min() >= 0 and weights.max() > 0):
        return ["The weights of the WeightedRandomSampler must be finite, 0 or more, and not all 0."]
    return []


_LISTS = (list, tuple, range, np.ndarray)


def _indices(sampler: Any) -> Any:
    if isinstance(sampler, (RandomSampler, SequentialSampler)):
        return range(len(sampler.data_source))
    if isinstance(sampler, WeightedRandomSampler):
        return range(len(sampler.weights))
    if isinstance(sampler, DistributedSampler):
        return range(len(sampler.dataset))  # type: ignore[arg-type]
    return np.sort(np.asarray(sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler, np.int64))


def places(dataset: Any, indices: Any) -> Iterator[tuple[Any, Any]]:
    """Follow indices through subsets and concatenations, down to the datasets that hold the items."""
    if isinstance(dataset, Subset):
        yield from places(dataset.dataset, np.asarray(dataset.indices, np.int64)[_array(indices)])
    elif isinstance(dataset, ConcatDataset):
        for part, own in zip(dataset.datasets, _by_part(dataset, indices), strict=True):
            yield from places(part, own)
    else:
        yield dataset, indices if isinstance(indices, range) else _from_start(dataset, indices)


def _by_part(dataset: ConcatDataset, indices: Any) -> list[Any]:
    """For each part of the dataset, the indices that lead into it, in their order and counted from its start."""
    ends = dataset.cumulative_sizes
    starts = [0, *ends[:-1]]
    if isinstance(indices, range):
        return [range(len(indices[start:end])) for start, end in zip(starts, ends, strict=True)]
    indices = _from_start(dataset, indices)
    parts = np.searchsorted(ends, indices, side="right").astype(np.min_scalar_type(len(ends)))
    pieces = np.split(indices[parts.argsort(kind="stable")], np.bincount(parts, minlength=len(ends)).cumsum())
    return [piece - start for piece, start in zip(pieces, starts, strict=False)]


def _array(indices: Any) -> Any:
    return np.arange(len(indices)) if isinstance(indices, range) else indices


def _from_start(dataset: Any, indices: Any) -> Any:
    return np.where(indices < 0, indices + len(dataset), indices) if (indices < 0).any() else indices


def _repeaters(loader: Any) -> str:
    names = [type(loader.dataset).__name__] if isinstance(loader.dataset, (Subset, ConcatDataset)) else []
    if isinstance(sampler := loader.batch_sampler.sampler, (SubsetRandomSampler, *_LISTS)):
        names.append(type(sampler).__name__)
    return " or ".join(names)
