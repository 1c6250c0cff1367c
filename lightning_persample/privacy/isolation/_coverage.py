"""Which passes a trace has covered, and which have been compared with the loop at their full size.

A trace covers every pass of the same structure. What it cannot see is the batch's size, a row's place and padding,
since those are no data. So a pass is compared when it holds a new operation, when it is larger than any before, and
when it takes a Python number that fixed items do not get.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from lightning_persample.gradients.check._sample_choice import pick
from lightning_persample.gradients.trace._call import Call
from lightning_persample.gradients.trace._findings import Kind
from lightning_persample.gradients.trace._tracer import Trace
from lightning_persample.privacy.isolation._recorder import RecordedPass, Recorder

_COMPARISONS = 16  # Until there have been so many, every pass with anything new in it gets one.
_REMEMBERED = 4096


class Source(Enum):
    """What a Python number depends on, if it is not the same for every sample."""

    COUNT = auto()  # It is a public number, times or over the number of samples.
    SHAPES = auto()
    DATA = auto()


Numbers = set[tuple[str, Source]]
"""The functions that took such a number."""


@dataclass
class Covered:
    """What is known of the passes that have one structure."""

    on_graph: bool
    this_pass_only: bool
    undecided: bool
    signatures: dict[Hashable, Hashable] = field(default_factory=dict)  # Those seen, each with its batch's shapes.

    def remember(self, call: Call) -> None:
        if len(self.signatures) > _REMEMBERED:
            self.signatures.clear()
        self.signatures[call.signature] = call.collation.shapes


class Coverage:
    """`items` are fixed items of the dataset."""

    def __init__(self, max_count: int) -> None:
        self.items: Sequence[Any] = ()
        self._max_count = max_count
        self._covered: dict[Hashable, Covered] = {}
        self._compared: set[Hashable] = set()
        self._comparisons = self._most_samples = 0
        self._longest = Counter[tuple[int, int]]()

    def of(self, recorded: RecordedPass) -> Covered | None:
        return self._covered.get(recorded.key)

    def add(self, recorded: RecordedPass, trace: Trace) -> Covered:
        if len(self._covered) > _REMEMBERED:
            self._covered.clear()
        covered = Covered(not trace.first(Kind.RARE_BRANCH), trace.this_pass_only, bool(trace.first(Kind.UNDECIDED)))
        return self._covered.setdefault(recorded.key, covered)

    def is_larger(self, recorded: RecordedPass) -> bool:
        """Whether it has more samples, or more padding, than any pass that was compared."""
        longer = any(length > self._longest[axis] for axis, length in recorded.call.collation.longest.items())
        return longer or len(recorded.samples) > self._most_samples

    def needs_comparison(self, recorded: RecordedPass, numbers: Numbers) -> bool:
        """Given a traced pass whose structure or numbers are new."""
        known = _features(recorded) | numbers <= self._compared
        return not known or self.is_larger(recorded) or self._comparisons < _COMPARISONS

    def note_comparison(self, recorded: RecordedPass, numbers: Numbers) -> None:
        features = _features(recorded) | numbers
        if not features <= self._compared:  # The larger passes did not hold what is new.
            self._most_samples = 0
            self._longest.clear()
        self._compared |= features
        self._comparisons += 1
        self._most_samples = max(self._most_samples, len(recorded.samples))
        self._longest |= Counter(recorded.call.collation.longest)

    def knows(self, numbers: Numbers) -> bool:
        """Whether new values of these numbers need no comparison."""
        enough = self._comparisons >= _COMPARISONS
        return all(number in self._compared and (enough or number[1] is Source.COUNT) for number in numbers)

    def varying_numbers(self, recorder: Recorder, recorded: RecordedPass) -> Numbers:
        """The pass's Python numbers that two fixed items, each run alone, do not both get."""
        call, covered = recorded.call, self.of(recorded)
        constants, count, found = call.constants, len(recorded.samples), dict[tuple[str, Any], Source]()
        for item in (self.items[0], self.items[-1]) if constants else ():
            public = recorder.dry([item]).call.constants
            for name, value in constants - public:
                scaled = any(other == name and _scales(each, value, count) for other, each in public)
                found[name, value] = (
                    Source.COUNT if scaled and found.get((name, value)) is not Source.SHAPES else Source.SHAPES
                )
        # Shapes cannot explain a number that has changed while they have not.
        same_shapes = covered is not None and call.collation.shapes in covered.signatures.values()
        if Source.SHAPES in found.values() and (call.python_data or same_shapes):
            few = pick(self.items, recorder.objective.collate_fn, min(3, self._max_count)) or self.items[:1]
            for constant in found.keys() - recorder.dry(few).call.constants:
                found[constant] = Source.DATA if found[constant] is Source.SHAPES else found[constant]
        return {(name, source) for (name, _), source in found.items()}


def _scales(alone: Any, value: Any, count: int) -> bool:
    if not (isinstance(alone, (int, float)) and isinstance(value, (int, float))):
        return False
    return math.isclose(value, alone * count) or math.isclose(value * count, alone)


def _features(recorded: RecordedPass) -> set[Hashable]:
    call, uneven = recorded.call, bool(recorded.trace and recorded.trace.uneven_rows)
    reads = {(read.place, read.outcome) for read in call.steering_reads}
    return {*call.operations, *reads, call.collation.key, uneven, ("draws", recorded.has_untraced_draws)}
