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
from lightning_persample.gradients._programs import Answers
from lightning_persample.gradients.recording._doubts import Masking, masking

_MOST_VERDICTS = 4096


class Shapes:
    """What a few fixed samples show of a dataset's shapes. Both answers then look at the one unit alone."""

    def __init__(self) -> None:
        self._padding: Padding | None = None
        self._usual: list[tuple[tuple[int, ...], ...]] = []
        self.other: Signature | None = None
        """A signature with other shapes than the commonest, if the samples have one."""
        self._ladder: list[Signature] = []
        self._tested: dict[Hashable, Masking] = {}
        self._tested_in_batch: dict[Hashable, Masking] = {}

    def begin_batch(self) -> None:
        self._tested_in_batch = {}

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
        self._ladder = self._padding.ladder(signatures) if self._padding else []
        example = shared_part(samples[place], samples)
        return taken_apart(caller.collate([example]), 1)[0], example

    def bucket_of(self, signature: Signature) -> Signature | None:
        """None if there is no padding for it, as for a unit far longer than the fixed samples."""
        bucket = None if self._padding is None else self._padding.bucket_of(signature)
        return bucket if bucket is not None and self._rung(bucket) is not None else None

    def _rung(self, bucket: Signature) -> Signature | None:
        """The bucket whose test stands for this one's."""
        fitting = (rung for rung in self._ladder if self._padding and self._padding.fits(bucket, rung))
        return next(fitting, None) if self._ladder else bucket

    def padded(self, units: Units) -> Units:
        target = self.bucket_of(units.signature)
        if target is None or self._padding is None or target == units.signature:
            return units
        tensors = self._padding.padded(units.tensors, target)
        batches = list(units.batches)
        return replace(units, signature=target, tensors=tensors, batches=batches, padded=frozenset(batches))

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

    def test_padding(self, caller: Caller, occasion: Hashable) -> None:
        """Test every rung now. A test that waited for its first unit would run on weights that the draws chose."""
        for rung in self._ladder:
            self._masking(caller, rung, occasion)

    def is_masked(self, caller: Caller, bucket: Signature, occasion: Hashable) -> bool:
        """Whether padding to this bucket leaves a gradient as it is. That is tested once for each `occasion`."""
        return self._masking(caller, self._rung(bucket) or bucket, occasion).holds

    def is_masked_on(
        self, caller: Caller, bucket: Signature, occasion: Hashable, answers: Answers, fields: Sequence[set[int]]
    ) -> bool:
        """The same on the branch with these answers, whose guards depend on these fields.

        Which branches are met depends on the draws, so the test of one is not kept beyond its batch.
        """
        assert self._padding is not None
        rung, padded = self._rung(bucket) or bucket, self._padding.values.keys()
        # A count in a padded field, such as a length, cannot be forced on another sample.
        guards = zip(answers, fields, strict=True)
        forced = tuple(each for each, _ in takewhile(lambda g: type(g[0]) is bool or padded.isdisjoint(g[1]), guards))
        if self._masking(caller, rung, occasion).answers[: len(forced)] == forced:
            return True
        if (rung.shapes, forced) not in self._tested_in_batch:
            self._tested_in_batch[rung.shapes, forced] = masking(caller, self._padding, rung, forced)
        return self._tested_in_batch[rung.shapes, forced].holds

    def _masking(self, caller: Caller, rung: Signature, occasion: Hashable) -> Masking:
        assert self._padding is not None
        if (key := (rung.shapes, occasion)) not in self._tested:
            if len(self._tested) > _MOST_VERDICTS:
                del self._tested[next(iter(self._tested))]
            self._tested[key] = masking(caller, self._padding, rung, ())
        return self._tested[key]
