"""The step's side effects and reported values, which come from one call on a fixed made-up sample.

What follows from the weights alone, such as spectral norm's vectors or a count of calls, is applied once a step,
whatever was drawn. A scalar that stems from the sample is given a noisy mean. No made-up value is passed on as real.
"""

import math
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_persample.data._made_up import Fill
from lightning_persample.data._signature import Signature
from lightning_persample.gradients._caller import Caller
from lightning_persample.gradients._metrics import METRIC
from lightning_persample.gradients._stored import STORED, map_stored
from lightning_persample.gradients.loop._changes import Change
from lightning_persample.gradients.loop._reach import contents_of
from lightning_persample.gradients.recording._proxies import Number, Proxy
from lightning_persample.gradients.recording._recording import Recording, Style, record

_MOST_FLIPS = 16


@dataclass
class SideEffects:
    kept: list[Change] = field(default_factory=list)
    stored: dict[Change, str] = field(default_factory=dict)
    """Changes that are made with noisy means in place of their scalars, with their names."""
    withheld: list[Change] = field(default_factory=list)
    layout: dict[Any, int] = field(default_factory=dict)
    """The reported values that differ between samples, with their numbers of elements."""
    same: dict[Any, Any] = field(default_factory=dict)
    """For each of those, the first that has the same values, as the logged loss and the returned one do."""
    public: dict[Any, Any] = field(default_factory=dict)
    """The reported values that do not, such as a learning rate."""
    notes: dict[Any, Any] = field(default_factory=dict)
    """What was reported and is no number, such as the options of a call to `log`."""

    @property
    def distinct(self) -> dict[Hashable, int]:
        """The part of `layout` that has to be released."""
        return {key: size for key, size in self.layout.items() if self.same[key] == key}

    def apply(self, means: Mapping[Hashable, Tensor], unknown: list[tuple[Change, str, list[Any]]]) -> None:
        """While there is no mean yet, NaN is appended to a list. `unknown` keeps those, to be filled in later."""

        def noisy(key: Hashable, value: Any) -> Any:
            if key not in self.layout:
                return value
            mean = float(means[key]) if key in means else math.nan
            if not isinstance(value, Tensor):
                return mean
            return torch.full((), mean, dtype=torch.promote_types(value.dtype, torch.float32), device=value.device)

        for change in self.kept:
            change.redo()
        known = all(key in means for key in self.layout if key[0] == STORED)
        for change, name in self.stored.items():
            change.write(written := map_stored(change, name, noisy))
            if not known and isinstance(change.holder, list):
                unknown.append((change, name, written))
        while known and unknown:
            change, name, written = unknown.pop()
            span = slice(len(change.before), len(written))
            if [*map(id, change.holder[span])] == [*map(id, written[span])]:
                change.holder[span] = map_stored(change, name, noisy)[span]


class Varying(NamedTuple):
    """The names of changes, and the keys of reported constants, that would be others for another batch."""

    by_rows: Set[Hashable] = frozenset()
    """Such as a count of rows, which would be that of the made-up sample."""
    by_sample: Set[Hashable] = frozenset()
    """Such as a length, or a number that a branch has chosen."""


def varying_in(
    caller: Caller,
    signature: Signature,
    recording: Recording,
    style: Style,
    two_rows: Signature | None,
    other_shapes: Signature | None,
) -> Varying:
    def differing(signature: Signature | None, answers: Sequence[bool | int] = ()) -> set[Hashable]:
        twin = signature and record(caller, signature, answers, style, backward=_if_python)
        return differences(caller, recording, twin) if twin and twin.error is None else set()

    answers = recording.tape.answers[:_MOST_FLIPS]
    flipped = ((*answers[:place], not each) for place, each in enumerate(answers) if type(each) is bool)
    by_branch = (differing(signature, each) for each in flipped)
    return Varying(differing(two_rows), differing(other_shapes).union(*by_branch))


def sort_out(
    caller: Caller, signature: Signature, recording: Recording, style: Style, known: Varying, *, loop: bool
) -> SideEffects:
    """With `loop`, Python sees real values."""
    found, name, changes = SideEffects(notes=recording.notes), caller.state.name, recording.effects.changes
    plain = [change for change in changes if change not in recording.from_sample]
    varying = {*known.by_rows, *known.by_sample}
    if recording.reads_numbers and (plain or recording.constants):
        answers = [each if type(each) is bool else each + 1 for each in recording.tape.answers]
        twin = record(
            caller, signature, answers, style._replace(fill=Fill.NEGATIVE), backward=_if_python, floats=_other
        )
        varying |= differences(caller, recording, twin)
    for key, number in recording.outputs.items():
        found.layout[key] = torch.Size(recording.tape.layouts[number].shape).numel()
    origins = recording.tape.origins(recording.outputs.values())
    for key, value in recording.constants.items():
        size = value.numel() if isinstance(value, Tensor) else 1
        decided = bool(recording.tape.answers) and not isinstance(value, Tensor) and value in (0, 1)
        if key[0] == METRIC or (key[0] != STORED and (recording.escaped or decided)):  # type: ignore[index]
            found.layout[key] = size
        elif key not in varying:
            found.public[key] = value
        elif key not in known.by_rows and (loop or not recording.float_reads):
            found.layout[key] = size
    for change in changes:
        if change in plain and name(change) not in varying:
            found.kept.append(change)
        elif _holds_only_means(change, name(change), recording, found):
            found.stored[change] = name(change)
        else:
            found.withheld.append(change)
    names = set(found.stored.values())
    layout = ((key, size) for key, size in found.layout.items() if size and (key[0] != STORED or key[1] in names))
    firsts: dict[Any, Any] = {}
    found.layout = dict(layout)
    for key in found.layout:
        found.same[key] = firsts.setdefault(origins[recording.outputs[key]], key) if key in recording.outputs else key
    return found


def differences(caller: Caller, one: Recording, other: Recording) -> set[Hashable]:
    """The names of the changes, and the keys of the reported constants, that are not the same in the other call."""

    def values(recording: Recording) -> dict[Hashable, Any]:
        return {caller.state.name(change): change.after for change in recording.effects.changes} | recording.constants

    theirs = values(other) if other.error is None else {}
    return {key for key, value in values(one).items() if key not in theirs or not _same(value, theirs[key])}


def _holds_only_means(change: Change, name: str, recording: Recording, found: SideEffects) -> bool:
    """A running total is no sample's own value, so outside a list only what is also logged or returned counts,
    or a plain `.item()`.
    """
    scalars: dict[Hashable, Any] = {}
    rest = map_stored(change, name, scalars.__setitem__)
    if not scalars or not scalars.keys() <= found.layout.keys() | found.public.keys():
        return False
    if (appended := change.appended) is None:
        return all(_is_plain(key, value, recording) for key, value in scalars.items()) and _is_blank(rest)
    return isinstance(change.holder, list) and _is_blank(rest[-len(appended) :])


def _is_plain(key: Hashable, value: Any, recording: Recording) -> bool:
    if type(value) is Number:
        return not value.derived
    if key not in recording.outputs or type(value) is float:
        return key in recording.outputs
    origins = recording.tape.origins(recording.outputs.values())
    return sum(origins[number] == origins[recording.outputs[key]] for number in recording.outputs.values()) > 1


def _is_blank(value: Any) -> bool:
    held = contents_of(value)
    return not (held.tensors or held.arrays or any(isinstance(each, Proxy) for each in held.ours))


def _same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, Tensor):
        return one.shape == other.shape and bool(torch.isclose(one, other, equal_nan=True).all())
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other)
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, (list, tuple)):
        return len(one) == len(other) and all(map(_same, one, other))
    return one == other if isinstance(one, (int, float, str, bytes, np.generic)) else True


def _if_python(recording: Recording) -> bool:
    return recording.python_in_backward


def _other(read: int) -> float:
    return 1234.5 + read
