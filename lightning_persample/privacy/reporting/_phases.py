"""Runs of steps that share their rate, noise and clipping."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from lightning_persample.privacy.accounting._entry import Entry


class Clipping(NamedTuple):
    """How gradients were clipped from the ledger's step `start` on, counted from 0, until the next such change.

    An adaptive bound moves at every step, so it makes one change, which holds the latest bound.
    """

    start: int
    mode: str
    bound: float


class Phase(NamedTuple):
    """`clipping` and `max_grad_norm` are `None` for steps from a version 1 checkpoint, which did not store them."""

    sample_rate: float
    noise_multiplier: float
    steps: int
    clipping: str | None
    max_grad_norm: float | None
    bands: int = 1


def phases(entries: Iterable[Entry], changes: Sequence[Clipping]) -> tuple[Phase, ...]:
    """The ledger's entries, cut wherever the clipping changed."""
    starts, found, end = [change.start for change in changes], [], 0
    for entry in entries:
        begin, end = end, end + entry.steps
        cuts = [begin, *starts[bisect_right(starts, begin) : bisect_left(starts, end)], end]
        for first, after in pairwise(cuts):
            latest = bisect_right(starts, first) - 1
            mode, bound = changes[latest][1:] if latest >= 0 else (None, None)
            found.append(Phase(entry.sample_rate, entry.noise_multiplier, after - first, mode, bound, entry.bands))
    return tuple(found)
