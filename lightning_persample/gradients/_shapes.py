"""Which signature a unit runs under, and whether that one is common enough to be worth a program."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from lightning_persample.data._buckets import Padding
from lightning_persample.data._micro_batches import stacks
from lightning_persample.data._signature import Signature, taken_apart
from lightning_persample.data._units import Units
from lightning_persample.gradients._caller import Caller
from lightning_persample.gradients.recording._doubts import sees_padding


class Shapes:
    """What a few fixed samples show of a dataset's shapes. Both answers then look at the one unit alone."""

    def __init__(self) -> None:
        self._padding: Padding | None = None
        self._usual: list[tuple[tuple[int, ...], ...]] = []
        self._checked: set[Hashable] = set()
        self.unmasked = False
        """Whether padding has been found to change a gradient. No unit is padded from then on."""

    def learn_padding(self, caller: Caller, samples: Sequence[Any]) -> None:
        if self._padding is None and not (self.unmasked or stacks(caller.objective.collate_fn)):
            self._padding = Padding.learn(caller.collate, samples)

    def learn(self, caller: Caller, samples: Sequence[Any]) -> tuple[Signature, Any]:
        """Returns the commonest signature, and a sample that has it."""
        self._padding = None
        self.learn_padding(caller, samples)
        signatures = [taken_apart(caller.collate([sample]), 1)[0] for sample in samples]
        counts = Counter(each.shapes for each in signatures)
        self._usual = [shapes for shapes, count in counts.items() if count > 1 or len(samples) == 1]
        place = next(place for place, each in enumerate(signatures) if counts[each.shapes] == max(counts.values()))
        return signatures[place], samples[place]

    def bucket_of(self, signature: Signature) -> Signature | None:
        return None if self._padding is None else self._padding.bucket_of(signature)

    def padded(self, units: Units) -> Units:
        target = self.bucket_of(units.signature)
        if target is None or self._padding is None or target == units.signature:
            return units
        return replace(units, signature=target, tensors=self._padding.padded(units.tensors, target))

    def is_usual(self, signature: Signature) -> bool:
        """False for units whose shapes hardly ever repeat, such as bags and graphs. A group may have more rows."""
        if signature.shapes in self._usual or self.bucket_of(signature) is not None:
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

    def check_padding(self, caller: Caller, occasion: Hashable) -> bool:
        """Test once for each `occasion` that padding is masked, and return whether it still is."""
        if self._padding is not None and occasion not in self._checked:
            self._checked.add(occasion)
            if sees_padding(caller, self._padding):
                self._padding, self.unmasked = None, True
        return not self.unmasked
