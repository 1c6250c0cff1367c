"""Calling a user's collate function on one unit at a time, each from the same state."""

from typing import Any

from lightning_persample.data._group_batches import spans_of
from lightning_persample.data._micro_batches import Collate, collate
from lightning_persample.data._samples import shapes
from lightning_persample.gradients.loop._state import State


def collate_units(
    collate_fn: Collate, dataset: Any, singly: bool, samples: list[Any], sizes: list[int] | None
) -> tuple[list[list[int]], list[Any]]:
    """The positions of each batch, and the batches. The rows of a group that cannot be collated come one by one."""
    state, positions, batches = State([collate_fn], [dataset], secret=True), [], []

    def add(rows: range) -> None:
        with state.call(real=True):
            batches.append(collate(collate_fn, samples[rows.start : rows.stop]))
        positions.append(list(rows))

    with state.in_a_row():
        for span in spans_of([1] * len(samples) if sizes is None or singly else sizes):
            try:
                add(span)
            except RuntimeError:
                if len({shapes(samples[row]) for row in span}) == 1:
                    raise
                for row in span:
                    add(range(row, row + 1))
    return positions, batches
