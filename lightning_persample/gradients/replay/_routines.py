"""Quicker ways to replay a program that keeps coming back with the same number of units.

A *routine* is the replay at one size, as a single function: a listing of its kernels, or compiled. It ends at the
forms. Norms and sums are taken from those as ever, so no compiler's arithmetic stands between a norm and its sum.
"""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_persample import _torch
from lightning_persample.gradients.forms._basic import Form
from lightning_persample.gradients.forms._micro_batch import Groups, StackedGradients, grouped
from lightning_persample.gradients.forms._precision import without_autocast
from lightning_persample.gradients.replay._compiler import compiled
from lightning_persample.gradients.replay._listing import Function, listed
from lightning_persample.gradients.replay._program import Program
from lightning_persample.gradients.replay._replay import Diverged, Replay, Replayed

MOST_COMPILED = 16
_MOST_LINES = 50_000  # in all listings
_BUSY_KERNEL = 2**19  # From this many bytes for each call, a CPU spends next to no time between kernels.
_TENSOR = object()


@dataclass
class _Routine:
    function: Function | None = None
    outline: Any = None
    """The groups of forms and the outputs, with a mark for each tensor."""
    has_flag: bool = False
    """Whether a last result says that an index was out of range."""
    lines: int = 0


@dataclass
class _Known:
    first_batches: dict[Hashable, int] = field(default_factory=dict)
    routines: dict[Hashable, _Routine] = field(default_factory=dict)


class Routines:
    """Makes a routine when a program and a size are met in a second batch, until there are too many.

    Attributes:
        batch: The number of the batch in progress.
        compiled: How many routines have been compiled.
    """

    def __init__(self, say: Callable[[str, str], None]) -> None:
        self._say, self._known = say, WeakKeyDictionary[Program, _Known]()
        self.batch = self.compiled = 0
        self._broken = False

    def run(
        self,
        replay: Replay,
        positions: list[int],
        inputs: Sequence[Tensor],
        parameters: dict[str, nn.Parameter],
        sizes: Sequence[int],
    ) -> Replayed | Diverged:
        """As `replay.run`, compiled for the first of `sizes` that fits. Where a routine fails, `replay` runs."""
        program, count = replay.program, len(positions)
        if not program.is_plain or any(map(_torch.has_own_dispatch, replay.outside.values())):
            return replay.run(count, inputs)
        size = next((min(each, program.most) for each in sizes if count <= each), None)
        size = None if self._broken or program.coupled else size
        slots = sorted(replay.outside)  # A routine takes these tensors by position.
        known, key = self._known.setdefault(program, _Known()), (size or count, size is not None, *slots, *parameters)
        routine = known.routines.get(key)
        if routine is None and known.first_batches.setdefault(key, self.batch) < self.batch:
            routine = _Routine() if self._has_room(replay, count, compiling=size is not None) else None
        if routine is None or (routine.function is None and key in known.routines):
            return replay.run(count, inputs)
        if isinstance(sorted_out := replay.run(count, inputs, only_guards=True), Diverged):
            return sorted_out
        known.routines[key] = routine
        tensors = [*map(replay.outside.__getitem__, slots), *(_filled(stack, size or count) for stack in inputs)]
        try:
            with torch.no_grad(), without_autocast(replay.device), without_autocast(torch.device("cpu")):
                if routine.function is None:
                    results = self._make(routine, replay, size or count, tensors, [*parameters], size is not None)
                else:
                    results = routine.function(*tensors)
        except (RuntimeError, IndexError):
            return replay.run(count, inputs)
        if routine.has_flag and results[-1]:
            return replay.run(count, inputs)
        return _opened(routine.outline, results, positions, parameters, size)

    def _has_room(self, replay: Replay, count: int, *, compiling: bool) -> bool:
        if compiling and self.compiled >= MOST_COMPILED:
            self._say(
                "many compiled",
                f"{MOST_COMPILED} shapes of the step have been compiled, and further ones run uncompiled. If the loss "
                "uses a Python number that changes, such as an annealed weight, keep that in a buffer.",
            )
        if compiling:
            return self.compiled < MOST_COMPILED
        program = replay.program
        busy = count * program.unit_bytes > _BUSY_KERNEL * len(program.instructions)
        if busy and replay.device.type == "cpu":
            return False
        return sum(each.lines for known in self._known.values() for each in known.routines.values()) < _MOST_LINES

    def _make(
        self, routine: _Routine, replay: Replay, size: int, tensors: list[Tensor], names: list[str], compiling: bool
    ) -> Sequence[Tensor]:
        def whole(*given: Tensor) -> list[Tensor]:
            outside = dict(zip(sorted(replay.outside), given, strict=False))
            # Compiled code ends the process for an index that is too large, and wraps a negative one around.
            own = replace(
                replay, outside=outside, settled=len(replay.program.answers), strays=[] if compiling else None
            )
            found = own.run(size, given[len(outside) :])
            assert isinstance(found, Replayed)
            results: list[Tensor] = []
            groups = grouped(names, found.forms)
            routine.outline = _mapped((groups, found.outputs), lambda tensor: results.append(tensor) or _TENSOR)  # type: ignore[func-returns-value]
            routine.has_flag = bool(own.strays)
            flags = [each.to(own.device) for each in own.strays or ()]
            return [*results, torch.stack(flags).any()] if flags else results

        if not compiling:
            results, listing, routine.lines = listed(whole, tensors)
            routine.function = listing and torch.inference_mode()(listing)
            return results
        self.compiled += 1
        try:
            results = (function := compiled(whole, tensors, replay.device))(*tensors)
        except Exception as error:
            results = whole(*tensors)  # If a sample is at fault, this raises too.
            self._broken, cause = True, " ".join(str(error).split())[:300]
            self._say(
                "no compiler", f"The step runs uncompiled, as compiling it failed with {type(error).__name__}: {cause}"
            )
            return results
        routine.function = function
        return results


def _filled(stack: Tensor, size: int) -> Tensor:
    """A new stack of `size` rows. The further ones repeat the last, so they take its branch, and are later cut off."""
    filled = stack.new_empty(size, *stack.shape[1:], pin_memory=stack.is_cpu and torch.cuda.is_initialized())
    return torch.cat([stack, stack[-1:].expand(size - len(stack), *stack.shape[1:])], out=filled)


def _opened(
    outline: Any, results: Sequence[Tensor], positions: list[int], parameters: dict[str, nn.Parameter], size: int | None
) -> Replayed:
    count, tensors = len(positions), iter(results)
    groups: Groups
    outputs: Mapping[Hashable, Tensor]
    groups, outputs = _mapped(outline, lambda _: next(tensors))
    if size is not None:  # The outputs outlive this micro-batch, and a CUDA graph's memory does not.
        outputs = {key: stack[:count].clone() for key, stack in outputs.items()}
    if size is not None and size > count:
        singles = {column: form.select(slice(count)) for column, form in groups[0].items()}
        cut = lambda rows: rows.unflatten(0, (-1, size))[:, :count].flatten(0, 1)  # noqa: E731
        groups = singles, [(_mapped(form, cut), shape, columns) for form, shape, columns in groups[1]]
    return Replayed({}, dict(outputs), StackedGradients(positions, parameters, groups))


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of forms and their containers, with each tensor or mark changed."""
    kind = type(value)
    if kind is dict:
        return {key: _mapped(item, change) for key, item in value.items()}
    if kind is list or kind is tuple:
        return value if value and type(value[0]) is int else kind([_mapped(item, change) for item in value])
    if isinstance(value, Form):
        form = copy.copy(value)
        vars(form).update(_mapped(vars(value), change))
        return form
    return change(value) if value is _TENSOR or isinstance(value, Tensor) else value
