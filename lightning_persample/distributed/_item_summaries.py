"""Telling whether ranks hold the same items, where equal lengths and indices would hide an unseeded shuffle."""

import hashlib
import math
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset

from lightning_persample.data._samples import leaves

_NAMES = (str, os.PathLike)


@dataclass(frozen=True)
class ItemSummary:
    """What one rank can say about its items without sending them."""

    figures: dict[tuple[bool, int], list[float]]
    """For each place in an item, by whether it holds text and by its number: one figure for each fetched item."""
    listings: list[tuple[bytes, bytes]]
    """For each list of files in the dataset: a digest of its order, and one of its contents in any order."""
    conclusive: bool
    """Whether another order of the items would show in the rest."""


def summarize(dataset: Any, fetches: Sequence[Sequence[Any]]) -> ItemSummary:
    """`fetches` hold the same few items, each time from the same state of the global generators.

    A place that differs between them is augmented from a generator that could not be seeded. It is left out, and
    the dataset's lists of files are read in its stead.
    """
    first, *others = map(_figures, fetches)
    figures = {place: column for place, column in first.items() if all(o.get(place) == column for o in others)}
    if len(figures) == len(first) and first:
        return ItemSummary(figures, [], conclusive=True)
    listings = [(_digest(names), _digest(sorted(names))) for names in _listings(dataset)]
    numbers = [column for (text, _), column in figures.items() if not text] or figures.values()
    distinct = len(set(zip(*numbers, strict=True))) == len(fetches[0])
    return ItemSummary(figures, listings, conclusive=distinct or bool(listings))


def first_that_differs(summaries: Sequence[ItemSummary]) -> int | None:
    """The first rank whose items are not rank zero's."""
    zero = summaries[0]
    for rank, summary in enumerate(summaries):
        places = summary.figures.keys() & zero.figures.keys()
        # Text may be a path that differs from machine to machine, so it counts only where there is nothing else.
        for place in [place for place in places if not place[0]] or places:
            pairs = zip(summary.figures[place], zero.figures[place], strict=False)
            if not all(math.isclose(ours, theirs, rel_tol=1e-3) for ours, theirs in pairs):
                return rank
        for (order, contents), (first_order, first_contents) in zip(summary.listings, zero.listings, strict=False):
            if contents == first_contents and order != first_order:
                return rank
    return None


def comparable(summaries: Sequence[ItemSummary]) -> bool:
    """Whether `first_that_differs` would have seen another order. Lists of different files show nothing."""
    contents = [[contents for _, contents in summary.listings] for summary in summaries]
    return all(summary.conclusive for summary in summaries) and all(own == contents[0] for own in contents)


def _figures(samples: Sequence[Any]) -> dict[tuple[bool, int], list[float]]:
    columns = enumerate(zip(*map(leaves, samples), strict=False))
    return {(isinstance(column[0], (str, bytes)), place): list(map(_figure, column)) for place, column in columns}


def _figure(leaf: Any) -> float:
    """A sum of magnitudes, so that machines which round differently still agree.

    Each is weighted by its position, as standardized items have nearly equal plain sums.
    """
    if isinstance(leaf, (str, bytes)):
        return zlib.crc32(leaf.encode(errors="replace") if isinstance(leaf, str) else leaf)
    try:
        values = torch.as_tensor(leaf).detach().cpu().to_dense().abs().double().nan_to_num(0, 0, 0).flatten()
    except (TypeError, ValueError, RuntimeError):
        return 0.0
    return float(values @ torch.arange(1, len(values) + 1, dtype=torch.float64).rsqrt())


def _listings(dataset: Any) -> Iterator[list[str]]:
    """The file names in each attribute that holds one for every item, here and in the datasets inside this one."""
    for value in dataset.datasets if isinstance(dataset, ConcatDataset) else getattr(dataset, "__dict__", {}).values():
        if isinstance(value, Dataset):
            yield from _listings(value)
        elif isinstance(value, (list, tuple, np.ndarray)) and np.iterable(value) and len(value) == len(dataset):
            entries = (entry[0] if isinstance(entry, tuple) and entry else entry for entry in value)
            names = [os.path.basename(entry) for entry in entries if isinstance(entry, _NAMES)]
            if len(names) == len(value) and len(set(names)) > 1:
                yield names


def _digest(names: list[str]) -> bytes:
    return hashlib.sha256("\0".join(names).encode(errors="replace")).digest()
