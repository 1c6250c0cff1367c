"""Tests on made-up samples for a recording that would give a wrong gradient. Privacy never rests on them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from lightning_persample.data._buckets import Padding
from lightning_persample.data._made_up import Fill, made_up_sample
from lightning_persample.data._signature import Signature, taken_apart
from lightning_persample.gradients._caller import Caller
from lightning_persample.gradients._errors import Obstacle
from lightning_persample.gradients.recording._proxies import KEEP_AS_TENSOR
from lightning_persample.gradients.recording._recording import Recording, Style, agree, record
from lightning_persample.gradients.recording._tape import operands

EXTREMES = (1e30, -1e30, 1e-30)
LADDER = (*EXTREMES, math.nan, math.inf, 0.0, 1e-3, 0.1, 0.3, 1.0, 2.0, 5.0, 20.0, 100.0, 1e4, -0.1, -2.0, -100.0)
# A label or an age is compared with thresholds of any kind, where a loss is mostly tested for being large.
FINE_LADDER = (*LADDER, *map(float, range(-2, 11)), *(1.25**power for power in range(-20, 42)))
_JUNK = 7.0


def same_program(one: Recording, other: Recording) -> bool:
    """Whether both compute their loss by the same calls, from equal tensors."""
    both = one.gradients is not None and other.gradients is not None

    def essence(recording: Recording) -> list:
        wanted = [] if recording.loss is None else [recording.loss]
        wanted += [number for slots in (recording.gradients or {}).values() for number in slots] if both else []
        calls = recording.tape.calls if both else recording.forward[1]
        return [calls[position] for position in recording.tape.needed(wanted, range(len(calls)))]

    if one.loss != other.loss or (calls := essence(one)) != essence(other):
        return False
    used = {number for call in calls for number in operands(call)} & one.tape.outside.keys()
    pairs = ((one.tape.outside[number], other.tape.outside.get(number)) for number in used)
    return all(
        a is b
        or (b is not None and (a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(a.nan_to_num(), b.nan_to_num()))
        for a, b in pairs
    )


def ladder_for(recording: Recording) -> Sequence[float]:
    """The fine one if some float comes from the sample alone, with no weight in it."""
    tape = recording.tape
    for number, _ in recording.float_reads.values():
        used = {each for position in tape.needed([number], checks=False) for each in operands(tape.calls[position])}
        if used.isdisjoint(tape.outside):
            return FINE_LADDER
    return LADDER


def float_obstacle(
    caller: Caller, signature: Signature, style: Style, scale: float, recording: Recording, values: Sequence[float]
) -> Obstacle | None:
    """A float that Python has taken is inert if the program is the same for each of these answers."""

    def answer(value: float, read: int) -> float:
        return value * (1 + read * (-1) ** (read + values.index(value)) / (8 + 2 * read))

    for value in values:
        floats, backward = partial(answer, value), lambda found: found.python_in_backward
        other = record(caller, signature, recording.tape.answers, style, floats=floats, backward=backward, scale=scale)
        if other.error is None and not same_program(recording, other):
            lines = ", ".join(dict.fromkeys(line for _, line in recording.float_reads.values()))
            return Obstacle(
                f"the loss depends on a float that Python reads from the sample, at {lines}", KEEP_AS_TENSOR
            )
    return None


class Masking(NamedTuple):
    holds: bool
    answers: tuple[bool | int, ...] = ()
    """The branch on which it was tested."""


def masking(caller: Caller, padding: Padding, target: Signature, answers: Sequence[bool | int]) -> Masking:
    """It holds if made-up samples of both signs get the same gradient padded to `target`, unpadded, and with junk."""
    pairs, earlier = [], list[torch.Tensor]()
    measured = partial(record, caller, answers=answers, floats=None, measure=True, still=True)
    for fill in Fill.USUAL, Fill.NEGATIVE:
        signature, inputs = taken_apart(caller.collate([made_up_sample(padding.short, fill)]), 1)
        if signature.structure != padding.structure:
            return Masking(False)
        signature, inputs = padding.stretched(signature, inputs, target)
        inputs = padding.with_several_ids(inputs) if fill is Fill.USUAL else inputs
        padded_to = padding.bucket_of(signature) or signature
        data = zip(earlier, inputs, strict=False)
        junk = {field: _JUNK for field, (a, b) in enumerate(data) if a.is_floating_point() and not torch.equal(a, b)}
        alone, earlier = measured(signature, inputs=inputs), inputs
        for values in {}, *([junk] if junk.keys() & padding.values.keys() else []):
            padded = measured(padded_to, inputs=padding.padded(inputs, padded_to, values))
            if alone.error is None and padded.error is None:
                pairs.append((alone, padded, max(_largest_gradient(alone), _largest_gradient(padded))))
    # A gradient that cancels, as DPO's does when both answers are all ones, is only rounding error, and shows nothing.
    largest = max((size for _, _, size in pairs if math.isfinite(size)), default=0.0)
    verdicts = [
        agree(alone.measures, padded.measures, alone.tolerance / 4)
        for alone, padded, size in pairs
        if not size < largest * alone.tolerance / 4
    ]
    return Masking(False not in verdicts and True in verdicts, tuple(pairs[0][1].tape.answers) if pairs else ())


def _largest_gradient(recording: Recording) -> float:
    return max((float(norm) for name, norm in recording.measures.items() if name), default=0.0)
