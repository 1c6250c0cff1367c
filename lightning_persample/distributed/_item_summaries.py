"""Telling whether ranks hold the same items, where equal lengths and indices would hide an unseeded shuffle."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from lightning_persample.data._samples import leaves

COPIES = 4
Summary = dict[tuple[bool, int], list[float]]
"""For each place in an item, by whether it holds text and by its number: one figure an item."""


def summarize(samples: Sequence[Any]) -> Summary:
    """Summarize items that were each fetched ``COPIES`` times in a row. Augmented places are left out."""
    summary = {}
    for place, column in enumerate(zip(*map(leaves, samples), strict=False)):
        figures = [_figure(leaf) for leaf in column]
        if all(figures[k] == figures[k - k % COPIES] for k in range(len(figures))):
            summary[isinstance(column[0], (str, bytes)), place] = figures[::COPIES]
    return summary


def first_that_differs(summaries: Sequence[Summary]) -> int | None:
    """The first rank whose items are not rank zero's."""
    for rank, summary in enumerate(summaries):
        places = summary.keys() & summaries[0].keys()
        # Text may be a path that differs from machine to machine, so it counts only where there is nothing else.
        for place in [place for place in places if not place[0]] or places:
            pairs = zip(summary[place], summaries[0][place], strict=False)
            if not all(math.isclose(ours, theirs, rel_tol=1e-3) for ours, theirs in pairs):
                return rank
    return None


def _figure(leaf: Any) -> float:
    """A sum of magnitudes, so that machines which round differently still agree."""
    if isinstance(leaf, (str, bytes)):
        return zlib.crc32(leaf.encode(errors="replace") if isinstance(leaf, str) else leaf)
    try:
        return float(torch.as_tensor(leaf).detach().double().abs().nan_to_num(0, 0, 0).sum())
    except (TypeError, ValueError, RuntimeError):
        return 0.0
