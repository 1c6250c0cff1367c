"""Which samples of a batch share a micro-batch, given what the user's collate function can take."""

import itertools
from collections.abc import Callable
from typing import Any

from lightning.pytorch.utilities.seed import isolate_rng

from lightning_persample.gradients._ragged import collate, group, stacks
from lightning_persample.gradients._samples import copied, shapes


class Splitter:
    """Gives the positions of each micro-batch, of at most ``max_count`` samples."""

    def __init__(self, collate_fn: Callable[[list[Any]], Any], max_count: int | None) -> None:
        self._collate_fn, self._max_count = collate_fn, max_count
        self._pads: bool | None = False if stacks(collate_fn) else None

    def by_size(self, samples: list[Any]) -> list[list[int]]:
        """For training, where order does not matter and padding is wasted work."""
        return group(samples, self._collate_fn if self.takes(samples) else None, self._max_count)

    def in_order(self, samples: list[Any]) -> list[list[int]]:
        """For evaluation: runs of neighbours, and the whole batch if it can be collated."""
        runs = [list(range(len(samples)))]
        if not self.takes(samples):
            runs = [list(run) for _, run in itertools.groupby(runs[0], lambda i: shapes(samples[i]))]
        most = self._max_count or len(samples)
        return [run[start : start + most] for run in runs for start in range(0, len(run), most)]

    def takes(self, samples: list[Any]) -> bool:
        """False if the collate function is known to need equal shapes. It is tried on the first unequal pair."""
        if self._pads is None:
            shape = shapes(samples[0])
            unlike = next((sample for sample in samples if shapes(sample) != shape), None)
            if unlike is not None:
                self._pads = self._collates([copied(samples[0]), copied(unlike)])
        return self._pads is not False

    def _collates(self, samples: list[Any]) -> bool:
        # A random collate must draw the same numbers whether or not this process has tried it yet.
        with isolate_rng(include_cuda=False):
            try:
                collate(self._collate_fn, samples)
            except RuntimeError:
                return False
        return True


def whole(samples: list[Any]) -> list[list[int]]:
    return [list(range(len(samples)))]
