"""Choosing the samples that a check runs on."""

from collections.abc import Sequence
from typing import Any

from lightning_persample.data._micro_batches import Collate, needs_equal_shapes
from lightning_persample.data._samples import extents, fingerprint, is_finite, shapes, size

_CANDIDATES = 64


def pick(samples: Sequence[Any], collate_fn: Collate, count: int, *, unpadded: bool = False) -> list[Any]:
    """Up to `count` samples that can share a batch, and that differ as much as can be seen.

    The shortest and the longest come first, so that a padding collate pads, unless they are to be `unpadded`.
    """
    ordered = sorted(samples, key=size)
    if unpadded or needs_equal_shapes(collate_fn, ordered):
        alike: dict[Any, list[Any]] = {}
        for sample in ordered:
            alike.setdefault(extents(sample) if unpadded else shapes(sample), []).append(sample)
        ordered = max(alike.values(), key=len, default=[])
    seen, novel, repeats = set(), list[Any](), list[Any]()
    for sample in (ordered[:1] + ordered[:0:-1])[:_CANDIDATES]:
        if is_finite(sample):
            mark = fingerprint(sample)
            (repeats if mark in seen else novel).append(sample)
            seen.add(mark)
        if len(novel) == count:
            break
    return (novel + repeats)[:count]
