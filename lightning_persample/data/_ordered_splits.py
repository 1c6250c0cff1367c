"""Ways to cut a batch that keep its order. Training, where order does not matter, uses the engine's ``group``."""

import itertools
from collections.abc import Callable
from typing import Any

from lightning_persample.data._micro_batches import needs_equal_shapes
from lightning_persample.data._samples import shapes


def whole(samples: list[Any]) -> list[list[int]]:
    return [list(range(len(samples)))]


def in_order(samples: list[Any], collate_fn: Callable[[list[Any]], Any], max_count: int | None) -> list[list[int]]:
    """The longest runs of neighbours that can be collated, of at most ``max_count`` samples."""
    runs = whole(samples)
    if needs_equal_shapes(collate_fn, samples):
        runs = [list(run) for _, run in itertools.groupby(runs[0], lambda position: shapes(samples[position]))]
    most = max_count or len(samples)
    return [run[start : start + most] for run in runs for start in range(0, len(run), most)]
