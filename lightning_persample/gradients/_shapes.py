"""Which signature a unit runs under, and whether that one is common enough to be worth a program."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from lightning_persample.data._buckets import Padding
from lightning_persample.data._micro_batches import stacks
from lightning_persample.data._samples import shared_part
from lightning_persample.data._signature import Signature, taken_apart
from lightning_persample.data._units import Units
from lightning_persample.gradients._caller import Caller
from lightning_persample.gradients.recording._doubts import sees_padding

_MOST_VERDICTS = 4096


class Shapes:
    """What a few fixed samples show of a dataset's shapes. Both answers then look at the one unit alone."""

    def __init__(self) -> None:
        self._padding: Padding | None = None
        self._usual: list[tuple[tuple[int, ...], ...]] = []
        self.other: Signature | None = None
        """A signature with other shapes than the commonest, if the samples have one."""
        self._masked: dict[Hashable, bool] = {}

    def learn_padding(self, caller: Caller, samples: Sequence[Any]) -> None:
        if self._padding is None and not stacks(caller.objective.collate_fn):
            self._padding = Padding.learn(caller.collate, samples)

    def learn(self, caller: Caller, samples: Sequence[Any]) -> tuple[Signature, Any]:
        """Returns the commonest signature, and a sample that has it."""
        self._padding = None
        self.learn_padding(caller, samples)
        signatures = [taken_apart(caller.collate([sample]), 1)[0] for sample in samples]
        counts, whole = Counter(each.shapes for each in signatures), Counter(signatures)
        self._usual = [shapes for shapes, count in counts.items() if count > 1 or len(samples) == 1]
        place = max(range(len(samples)), key=lambda place: (whole[signatures[place]], counts[signatures[place].shapes]))
        others = (each for each in signatures if each.shapes != signatures[place].shapes)
        self.other = next(others, None)
        example = shared_part(samples[place], samples)
        return taken_apart(caller.collate([example]), 1)[0], example

    def bucket_of(self, signature: Signature) -> Signature | None:
        return None if self._padding is None else self._padding.bucket_of(signature)

    def padded(self, units: Units) -> Units:
        target = self.bucket_of(units.signature)
        if target is None or self._padding is None or target == units.signature:
            return units
        return replace(units, signature=target, tensors=self._padding.padded(units.tensors, target))

    def is_usual(self, signature: Signature, *, padded: bool = True) -> bool:
        """False for units whose shapes hardly ever repeat, such as bags and graphs. A group may have more rows."""
        if signature.shapes in self._usual or (padded and self.bucket_of(signature) is not None):
            return True
        return signature.rows > 1 and any(
            [*map(len, shapes)] == [*map(len, signature.shapes)]
            and all(
                ours in (theirs, theirs * signature.rows)
                for pair in zip(signature.shapes, shapes, strict=True)
                for ours, theirs in zip(*pair, strict=True)
            )
            for shapes in self._usual
        )

    def unpadded_guards(self, fields_behind_guards: Sequence[set[int]]) -> int:
        """How many of the first guards owe nothing to a padded field, as a branch on the label does."""
        padded = self._padding.values.keys() if self._padding else set()
        return len(list(takewhile(padded.isdisjoint, fields_behind_guards)))

    def is_masked(self, caller: Caller, bucket: Signature, occasion: Hashable, answers: tuple[Any, ...] = ()) -> bool:
        """Whether padding to this bucket leaves a gradient as it is, with these first answers to the guards.

        That is tested once for each `occasion`.
        """
        if (key := (bucket.shapes, occasion, answers)) not in self._masked:
            if len(self._masked) > _MOST_VERDICTS:
                self._masked.clear()
            self._masked[key] = self._padding is not None and not sees_padding(caller, self._padding, bucket, answers)
        return self._masked[key]
