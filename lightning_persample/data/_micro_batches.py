"""Cutting a logical batch, a list of samples of any sizes, into micro-batches."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch.utils.data import default_collate

from lightning_persample.data._samples import copied, have_equal_shapes, rebuilt, shapes, size
from lightning_persample.model._generators import GeneratorStates

Collate = Callable[[list[Any]], Any]

_FEW_ELEMENTS = 512  # Below this, a further pass costs more than any padding.
_MOST_ELEMENTS = 2**22  # In a micro-batch of unequal samples, padding included.
_MOST_PADDING = 1.5  # Padded size over real size.


class _Missing(Enum):
    NOT_COLLATED = 0


NOT_COLLATED = _Missing.NOT_COLLATED


@dataclass
class MicroBatch:
    """Some samples of a logical batch, uncollated and, if that is done already, collated."""

    positions: list[int]
    samples: list[Any]
    batch: Any = NOT_COLLATED

    def select(self, rows: Sequence[int]) -> "MicroBatch":
        """Some of these samples, still to be collated."""
        return MicroBatch([self.positions[row] for row in rows], [self.samples[row] for row in rows])


def stacks(collate_fn: Collate | None) -> bool:
    """Whether this is the default collate, which takes only samples of equal shapes."""
    return collate_fn is None or collate_fn is default_collate


def is_our_own(error: Exception) -> bool:
    """Whether it is a refusal by this package, which explains itself, and not a fault in the user's code."""
    return type(error).__module__.partition(".")[0] == __name__.partition(".")[0]


def collate(collate_fn: Collate | None, samples: Sequence[Any]) -> Any:
    """Collate samples, keeping them fit to be collated again."""
    try:
        if collate_fn is None or stacks(collate_fn):
            return default_collate(list(samples))
        # Collate functions often pop keys from the dicts that they are given.
        return collate_fn([rebuilt(sample, lambda leaf: leaf) for sample in samples])
    except Exception as error:
        if is_our_own(error):
            raise
        name = getattr(collate_fn or default_collate, "__name__", type(collate_fn).__name__)
        raise RuntimeError(
            f"The collate function {name} failed with {type(error).__name__}: {error}\n"
            "It is called on parts of a batch, down to one sample. Pass a collate_fn that takes any such list."
        ) from error


def needs_equal_shapes(collate_fn: Collate | None, samples: Sequence[Any]) -> bool:
    """Whether the collate function only stacks. A user's own is tried on two of these samples that differ."""
    if stacks(collate_fn):
        return True
    other = next((sample for sample in samples if shapes(sample) != shapes(samples[0])), None)
    if other is None:
        return False
    try:
        with GeneratorStates().put_back():
            collate(collate_fn, [copied(samples[0]), copied(other)])
    except RuntimeError as error:
        if is_our_own(error):
            raise
        return True
    return False


def group(samples: Sequence[Any], collate_fn: Collate | None, max_count: int | None) -> list[list[int]]:
    """The positions of each micro-batch.

    A collate that only stacks gets equal shapes, and any other gets neighbours in size, so that it pads little.
    A micro-batch holds at most `max_count` samples, and no more elements than that many samples of the mean size.
    """
    if not samples:
        return []
    max_count = max_count or len(samples)
    if needs_equal_shapes(collate_fn, samples):
        if have_equal_shapes(samples):
            return _even_pieces(list(range(len(samples))), max_count)
        alike: dict[Hashable, list[int]] = {}
        for position, sample in enumerate(samples):
            alike.setdefault(shapes(sample), []).append(position)
        sizes = [size(sample) for sample in samples]
        budget = _budget(sizes, max_count)
        return [
            piece
            for positions in alike.values()
            for piece in _even_pieces(positions, min(max_count, max(1, budget // max(1, sizes[positions[0]]))))
        ]
    sizes = [size(sample) for sample in samples]
    if min(sizes) == max(sizes):
        return _even_pieces(list(range(len(samples))), max_count)
    return _neighbours(sizes, max_count)


def _budget(sizes: list[int], max_count: int) -> int:
    return max(_FEW_ELEMENTS, min(_MOST_ELEMENTS, round(_MOST_PADDING * max_count * sum(sizes) / len(sizes))))


def _even_pieces(positions: list[int], max_count: int) -> list[list[int]]:
    pieces = -(-len(positions) // max_count)
    return [positions[len(positions) * i // pieces : len(positions) * (i + 1) // pieces] for i in range(pieces)]


def _neighbours(sizes: list[int], max_count: int) -> list[list[int]]:
    budget = _budget(sizes, max_count)
    groups: list[list[int]] = [[]]
    real = 0
    for position in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        current = groups[-1]
        padded = (len(current) + 1) * sizes[current[0]] if current else 0
        real += sizes[position]
        if len(current) == max_count or padded > max(_FEW_ELEMENTS, min(budget, _MOST_PADDING * real)):
            groups.append([])
            real = sizes[position]
        groups[-1].append(position)
    return [sorted(positions) for positions in groups]
