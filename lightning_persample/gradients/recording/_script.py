"""A cheap way to show that a call repeats a recorded one: it makes the same calls of torch's functions.

A recording notes those calls as a *script*. A later call is followed along it. Whatever depends on the sample is then
not computed, and Python gets a blank tensor in its place, so the call costs no arithmetic and no launch. At the first
difference it is given up, and the step is recorded anew.
"""

import weakref
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_persample.gradients.recording._functions import Functions
from lightning_persample.gradients.recording._proxies import Number
from lightning_persample.gradients.recording._recorder import Memory, Recorder
from lightning_persample.gradients.recording._tape import Slot, slot

_AS_THEY_ARE = frozenset(
    {int, str, type(None), EllipsisType, torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format}
)


class Differs(BaseException):
    """It is no `Exception`, so that the user's own handlers let it through."""


class _Line(NamedTuple):
    call: tuple[Any, ...]
    """The function, its arguments with a `Slot` for each tensor, and the modes that it ran under."""
    result: Any
    live: bool
    """Whether it owes nothing to the sample, and so is run again."""
    draws: bool


class _Known(NamedTuple):
    """One tensor object of the call."""

    slot: int | None
    memory: Memory | None
    facts: tuple[Any, ...]
    blank: Any
    """Unless it is computed again: the shape, type and device of the blank tensor that stands in for it."""


@dataclass
class Script:
    lines: list[_Line] = field(default_factory=list)
    tensors: list[_Known] = field(default_factory=list)
    blanks: dict[int, Tensor] = field(default_factory=dict)
    bindings: dict[int, int] = field(default_factory=dict)
    """For a slot of the tape that comes from outside, the number of its tensor here."""
    constants: dict[int, Tensor] = field(default_factory=dict)
    """The other such slots, which torch made from Python numbers."""


def _autocast(kinds: tuple[str, ...]) -> Any:
    if len(kinds) == 1:
        return torch.is_autocast_enabled(kinds[0]) and torch.get_autocast_dtype(kinds[0])
    return [_autocast((kind,)) for kind in kinds]


class _Numbering:
    """Numbers tensor objects in the order in which they appear, and keeps none of them alive."""

    def __init__(self, names: dict[int, str]) -> None:
        self._names = names
        self._seen: dict[int, tuple[Any, Slot]] = {}

    def _known(self, tensor: Any) -> Slot | None:
        seen = self._seen.get(id(tensor))
        return seen[1] if seen is not None and seen[0]() is tensor else None

    def _note(self, tensor: Tensor, number: int) -> Slot:
        self._seen[id(tensor)] = weakref.ref(tensor), slot(number)
        return slot(number)

    def _facts(self, tensor: Tensor) -> tuple[Any, ...]:
        tracked = tensor.requires_grad and self._names.get(id(tensor), True)
        return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tracked

    def _call(self, function: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
        named = kwargs and (*kwargs, self._encoded(list(kwargs.values())))
        return function, self._encoded(args), named or None, torch.is_grad_enabled(), _autocast(self._kinds)

    def _encoded(self, value: Any) -> Any:
        kind = type(value)
        if kind in _AS_THEY_ARE:
            return value
        if kind is tuple or kind is list:
            return [kind, *[item if type(item) is int else self._encoded(item) for item in value]]
        if kind is float or kind is bool:
            return kind, repr(value) if value != value else value
        if kind is slice:
            return [kind, *map(self._encoded, (value.start, value.stop, value.step))]
        if issubclass(kind, Tensor):
            return self._known(value) or self._new(value)
        if kind is Number:
            return Number, self._encoded(value.tensor)
        return [kind, *map(self._encoded, value)] if kind.__module__ == "torch.return_types" else self._other(value)

    _kinds: tuple[str, ...]

    def _new(self, tensor: Tensor) -> Slot:
        raise NotImplementedError

    def _other(self, value: Any) -> Any:
        raise NotImplementedError


class ScriptWriter(Functions, _Numbering):
    """Beside a recorder. `script` is None once the call has done what a script cannot show."""

    def __init__(
        self, recorder: Recorder, inputs: list[Tensor], names: dict[int, str], kinds: Any, **options: bool
    ) -> None:
        Functions.__init__(self, recorder, **options)
        _Numbering.__init__(self, names)
        self._kinds, self._outside = kinds, dict[int, Any]()
        self._blank: bool | None = True
        self._used: list[Slot] = []
        self._script, self._sound, self._calls = Script(), True, 0
        for tensor in inputs:
            self._new(tensor)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._sound:
            return super().__torch_function__(function, types, args, kwargs)
        recorder, calls, known = self._recorder, self._recorder.tape.calls, self._script.tensors
        self._sound, self._blank, self._used = len(calls) == self._calls, None, []
        call, reads = self._call(function, args, kwargs), recorder.shared_reads
        try:
            result = super().__torch_function__(function, types, args, kwargs)
        except BaseException:
            self._sound = False
            raise
        draws = any(each.draw is not None for each in calls[self._calls :])
        own = (known[each.number] for each in self._used)
        self._blank = draws or any(each.blank is not None or (each.memory and each.memory.own) for each in own)
        self._script.lines.append(_Line(call, self._encoded(result), not self._blank, draws))
        self._sound &= not (self._blank and recorder.shared_reads > reads)
        self._calls = len(calls)
        return result

    def finish(self, loss: Tensor | None) -> Script | None:
        """Call it when the forward pass has ended."""
        tape, script, sound = self._recorder.tape, self._script, self._sound
        self._sound = False
        if not sound or len(tape.calls) != self._calls or (loss is not None and self._known(loss) is None):
            return None
        lifted = {call.args[0].number for call in tape.calls if call.op is torch.ops.aten.lift_fresh.default}
        for number, tensor in tape.outside.items():
            if number in lifted:
                script.constants[number] = tensor
            elif (known := self._known(tensor)) is None or known.number not in self._outside:
                return None
            else:
                script.bindings[number] = known.number
        # Two objects for one slot, such as a weight and its `.data`, might part.
        places = [self._recorder.slot_if_known(each()) for each in self._outside.values()]
        slots = [each for each in places if each is not None]
        return script if len(set(slots)) == len(slots) else None

    def _known(self, tensor: Any) -> Slot | None:
        if (known := super()._known(tensor)) is not None:
            self._used.append(known)
        return known

    def _new(self, tensor: Tensor) -> Slot:
        if tensor.layout != torch.strided or tensor.is_nested:
            return self._other(tensor)
        number, blank = len(self._script.tensors), None
        if self._blank is None:  # It is an argument, which no function has given.
            self._outside[number] = weakref.ref(tensor)
            self._sound &= tensor.grad_fn is None and getattr(self._recorder.known(tensor), "outside", True)
        elif self._blank:
            self._sound &= type(tensor) is Tensor
            blank = tensor.shape, tensor.dtype, tensor.device
        memory, place = self._recorder.known(tensor), self._recorder.slot_if_known(tensor)
        self._script.tensors.append(_Known(place, memory, self._facts(tensor), blank))
        return self._note(tensor, number)

    def _other(self, value: Any) -> Any:
        self._sound = False


class Follower(TorchFunctionMode, _Numbering):
    """Raises `Differs` unless the call keeps to the script. Afterwards it answers as the recorder did."""

    def __init__(self, script: Script, inputs: int, names: dict[int, str], kinds: tuple[str, ...]) -> None:
        TorchFunctionMode.__init__(self)
        _Numbering.__init__(self, names)
        self._script, self._kinds, self._lines = script, kinds, iter(script.lines)
        self.objects: list[Any] = []
        self._slots: dict[int, Slot] = {}
        self.float_reads: dict[float, Any] = {}
        self._generator = torch.get_rng_state()
        self.inputs = [self._decoded(slot(number)) for number in range(inputs)]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        line = next(self._lines, None)
        if line is None or not self._is(line.call, function, args, kwargs):
            raise Differs
        if line.live:
            if self._encoded(result := function(*args, **kwargs or {})) != line.result:
                raise Differs
            return result
        if line.draws and not torch.equal(torch.get_rng_state(), self._generator):  # The step has set the seed.
            raise Differs
        return self._decoded(line.result)

    def _is(self, call: tuple[Any, ...], function: Any, args: Any, kwargs: Any) -> bool:
        """`self._call(...) == call`, without building that."""
        if function != call[0] or type(args) is not tuple or len(args) != len(call[1]) - 1:
            return False
        slots, place = self._slots, 0
        for value in args:
            due = call[1][place := place + 1]
            if value is not due and slots.get(id(value), self) is not due and self._encoded(value) != due:
                return False
        if (kwargs or call[2]) and (not kwargs or (*kwargs, self._encoded(list(kwargs.values()))) != call[2]):
            return False
        return torch.is_grad_enabled() is call[3] and _autocast(self._kinds) == call[4]

    def _known(self, tensor: Any) -> Slot | None:
        return self._slots.get(id(tensor))

    def _note(self, tensor: Tensor, number: int) -> Slot:
        self.objects.append(tensor)  # That keeps its id from being used again.
        self._slots[id(tensor)] = known = slot(number)
        return known

    def finish(self) -> dict[int, Tensor]:
        """The tape's tensors from outside, as they are in this call."""
        if next(self._lines, None) is not None:
            raise Differs
        return self._script.constants | {place: self.objects[each] for place, each in self._script.bindings.items()}

    def _new(self, tensor: Tensor) -> Slot:
        number, tensors = len(self.objects), self._script.tensors
        if number == len(tensors) or tensor.layout != torch.strided or self._facts(tensor) != tensors[number].facts:
            raise Differs
        if tensors[number].blank is not None:
            raise Differs
        return self._note(tensor, number)

    def _decoded(self, value: Any) -> Any:
        if type(value) is Slot:
            if value.number == len(self.objects):
                if (blank := self._script.blanks.get(value.number)) is None:
                    shape, dtype, device = self._script.tensors[value.number].blank
                    blank = self._script.blanks[value.number] = torch.empty((), dtype=dtype, device=device).expand(
                        shape
                    )
                self._note(blank, value.number)
            return self.objects[value.number]
        if type(value) is list:
            return value[0](list(map(self._decoded, value[1:])))
        if type(value) is tuple:
            return Number(self, self._decoded(value[1])) if value[0] is Number else value[0](value[1])  # type: ignore[arg-type]
        return value

    def _differs(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Differs

    _other = read = give_up = _differs

    def _of(self, tensor: Any) -> _Known | None:
        known = self._known(tensor)
        return None if known is None else self._script.tensors[known.number]

    def is_own(self, tensor: Any) -> bool:
        return (known := self._of(tensor)) is not None and (
            known.blank is not None or bool(known.memory and known.memory.own)
        )

    is_data = is_own

    def slot_of(self, tensor: Tensor) -> int:
        if (known := self._of(tensor)) is None or known.slot is None:
            raise Differs
        return known.slot
