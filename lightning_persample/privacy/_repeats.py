"""Finding that a dataset is a smaller one repeated, so that one record would be drawn as several."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from lightning_persample.data._groups import Groups
from lightning_persample.privacy._fetching import Fetcher

_LEAST_DISTINCT = 8  # Fewer could be the values of a label.
_PROBES = 16
_MOST_STRIDE = 256
_MOST_FACTOR = 1024
_MOST_PARTS = 16

Item = Callable[[int], Hashable]
Locate = Callable[[np.ndarray], np.ndarray]


class Repeat(NamedTuple):
    """In layer number `layer` of a dataset, item `i` is record `i % size` if `cyclic`, and otherwise `i // size`."""

    layer: int
    cyclic: bool
    size: int


def find_repeats(fetcher: Fetcher) -> list[Repeat]:
    """It fetches about twice the square root of each layer's length, and at most some hundreds of items."""
    found = []
    for layer, (dataset, _) in enumerate(_layers(fetcher.dataset)):
        item = cache(partial(fetcher.view, dataset=dataset))
        for cyclic, search in (True, _period), (False, _run_length):
            if len(dataset) >= 2 * _LEAST_DISTINCT and (size := search(item, len(dataset))):
                found.append(Repeat(layer, cyclic, size))
    return found


def repeat_problems(dataset: Any, repeats: list[Repeat], indices: Sequence[int], groups: Groups | None) -> list[str]:
    """Copies are harmless if only one of them is among the training `indices`, or all are in one group."""
    layers = list(_layers(dataset))
    for layer, cyclic, size in repeats:
        inner, locate = layers[layer]
        if inner is dataset and groups is None and isinstance(indices, range):
            pair = [0, size if cyclic else 1]
        else:
            rows = np.asarray(indices) if groups is None else groups.rows
            units = rows if groups is None else np.repeat(np.arange(len(groups)), groups.sizes)
            own = locate(rows)
            records = np.where(own < 0, -1, own % size if cyclic else own // size)
            order = np.argsort(records, kind="stable")
            apart = (np.diff(records[order]) == 0) & (np.diff(units[order]) != 0) & (records[order][1:] >= 0)
            pair = own[order[apart.argmax() :][:2]].tolist() if apart.any() else []
        if pair:
            record = f"i % {size}" if cyclic else f"i // {size}"
            return [
                f"{type(inner).__name__} is a smaller dataset repeated: item i is record {record}, so items {pair[0]} "
                f"and {pair[1]} are the same, and a record would get several times the influence that is accounted. "
                f"List each record once and train for more epochs, or put its copies in one group with group_by, as "
                f"in group_by=[{record} for i in range(len(dataset))]."
            ]
    return []


def _layers(dataset: Any, locate: Locate = np.asarray) -> Iterator[tuple[Any, Locate]]:
    """The dataset and its parts, each with the way from the outermost indices to its own, or to -1."""

    def in_subset(rows: np.ndarray) -> np.ndarray:
        return np.where((own := locate(rows)) < 0, -1, np.asarray(dataset.indices)[own] % len(dataset.dataset))

    def in_part(start: int, end: int, rows: np.ndarray) -> np.ndarray:
        return np.where(((own := locate(rows)) >= start) & (own < end), own - start, -1)

    if type(dataset) is Subset:
        yield from _layers(dataset.dataset, in_subset) if len(dataset) else ()
        return
    yield dataset, locate
    if type(dataset) is ConcatDataset and len(dataset.datasets) <= _MOST_PARTS:
        part: Any
        for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            yield from _layers(part, partial(in_part, end - len(part), end))


def _period(item: Item, length: int) -> int | None:
    """Shanks's baby steps and giant steps find any period up to 65,536. A longer one must divide the length."""

    def repeats_after(size: int) -> bool:
        first = _spread(min(size, length - size))
        return all(item(i) == item(i + size) for i in (*first, *_spread(length - size))) and _varied(item, first)

    stride = min(math.isqrt(length) + 1, _MOST_STRIDE)
    seen = {item(i): i for i in range(stride)}
    giants = range(stride, min(length, stride * stride + 1), stride)
    for size in (giant - seen[item(giant)] for giant in giants if item(giant) in seen):
        if repeats_after(size):
            return size
    shares = (length // factor for factor in range(min(length, _MOST_FACTOR), 1, -1) if length % factor == 0)
    return next(filter(repeats_after, shares), None)


def _run_length(item: Item, length: int) -> int | None:
    def comes_in_runs_of(size: int) -> bool:
        starts = [size * run for run in _spread(length // size)]
        if not (all(item(i) == item(i + size - 1) for i in starts) and _varied(item, starts)):
            return False
        return 2 * sum(item(i) != item(i - 1) for i in starts[1:]) > len(starts)  # A sorted table has longer runs.

    run = next((i for i in range(1, min(length, _MOST_FACTOR)) if item(i) != item(0)), 1)
    return next((size for size in range(run, 1, -1) if run % size == 0 and comes_in_runs_of(size)), None)


def _spread(count: int) -> list[int]:
    return sorted({k * (count - 1) // (_PROBES - 1) for k in range(_PROBES)})


def _varied(item: Item, indices: list[int]) -> bool:
    return len(set(map(item, indices))) >= _LEAST_DISTINCT
