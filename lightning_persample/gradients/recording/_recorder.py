"""The dispatch mode that writes a tape while the user's code runs on a made-up sample."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_persample import _torch
from lightning_persample.gradients._errors import Obstacle, users_line
from lightning_persample.gradients.recording._fixed_shapes import FIXED_SHAPES
from lightning_persample.gradients.recording._kernels import held_still, in_range
from lightning_persample.gradients.recording._tape import Call, Layout, Tape, guard, slot, traits

aten = torch.ops.aten

_MOST_GUARDS, _MOST_COUNTS = 64, 16
_BATCH_NORMS = {aten.native_batch_norm.default, aten.cudnn_batch_norm.default}
_RESIZES = (aten.resize_.default, aten.resize_as_.default)
_BY_TORCH = "Compute it with torch's operators, as with torch.where in place of a branch."


class Memory:
    """One storage. It is `data` once it depends on the sample, and `own` once it may differ between samples."""

    __slots__ = ("blank", "data", "number", "outside", "own", "places")

    def __init__(self, number: int, *, outside: bool = False) -> None:
        self.number, self.outside = number, outside
        self.data = self.own = self.blank = False
        self.places: dict[tuple[Any, ...], int] = {}


class Recorder(_torch.DispatchMode):
    """Notes each operator. It keeps no tensor of the call alive, and knows each by where it lies in memory.

    Args:
        answers: What Python is told at the first guards. After those it is told the made-up sample's own values.
        floats: What Python is told when it takes a float's value, by the number of that read. None gives the value.
        before_write: Called before an operator writes to a tensor that the call did not make.
        names: The trainable parameters' names, by their ids.
        still: Replace each random draw by a constant, so that calls of other shapes can be compared.
    """

    def __init__(
        self,
        answers: Sequence[bool | int],
        floats: Callable[[int], float] | None,
        before_write: Callable[[Tensor], None],
        names: dict[int, str],
        *,
        still: bool = False,
    ) -> None:
        super().__init__()
        self.tape = Tape()
        self._answers, self._before_write, self._names, self._still = answers, before_write, names, still
        self._floats = floats
        self._memories: dict[int, Memory] = {}
        self._reserved: list[int] = []
        self._positions: dict[torch.device, dict[bytes, int]] = {}
        self.open = True
        self.obstacle: Obstacle | None = None
        self.usable = (0, 0)
        """How many calls and guards came before the obstacle."""
        self.escaped = False
        """Whether values of the sample have gone where no operator follows them."""
        self.float_reads: dict[float, tuple[int, str]] = {}
        """By the answer that Python got, each float's slot and the user's line."""
        self.python_in_backward = False
        self.normalized: list[Tensor | None] = []
        """For each BatchNorm in training mode that the sample has reached, its running mean or its weight."""
        self.counts: dict[tuple[int, int], Tensor] = {}

    def start(self, inputs: Sequence[Tensor], devices: Iterable[torch.device]) -> None:
        for tensor in inputs:
            memory = self._memory(tensor, outside=False)
            memory.data = memory.own = True
            self._new_slot(tensor, memory)
        self.tape.inputs = len(inputs)
        for device in {torch.device("cpu"), *devices}:
            self._position(device, first=True)

    def close(self) -> None:
        self.open = False
        while self._reserved:
            _torch.release_storage_id(self._reserved.pop())
        self._memories, self.counts = {}, {}

    def give_up(self, cause: str, remedy: str, *, escaped: bool = True, line: bool = True) -> None:
        """The rest of the call cannot be replayed. It still runs to its end, for its side effects."""
        self.escaped |= escaped
        if self.obstacle is None:
            self.obstacle = Obstacle(f"{cause}, at {users_line()}" if line else cause, remedy)
            self.usable = len(self.tape.calls), len(self.tape.answers)

    def known(self, tensor: Any) -> Memory | None:
        with _torch.without_function_modes():
            return self._memories.get(_torch.storage_id(tensor)) if isinstance(tensor, Tensor) else None  # type: ignore[arg-type]

    def is_own(self, tensor: Any) -> bool:
        return (memory := self.known(tensor)) is not None and memory.own

    def is_data(self, tensor: Any) -> bool:
        return (memory := self.known(tensor)) is not None and memory.data

    def slot_of(self, tensor: Tensor) -> int:
        with _torch.without_function_modes():
            return self._operand(tensor, []).number

    def forget(self, tensor: Tensor) -> None:
        """Something other than an operator may write to this tensor, so from now on it is taken as it is found."""
        if (memory := self.known(tensor)) is not None and not memory.outside:
            del self._memories[_torch.storage_id(tensor)]  # type: ignore[arg-type]

    def note(self, op: Callable[..., Any], tensor: Tensor) -> Tensor:
        """Run one of our own functions of a tensor as a single call."""
        with _torch.without_dispatch_modes(), _torch.without_function_modes():
            memories: list[Memory] = []
            args, result = [self._operand(tensor, memories)], op(tensor)
            self.tape.calls.append(Call(op, args, {}, self._results(result, memories[0].data, memories[0].own, False)))
        return result

    def read(self, tensor: Tensor) -> Any:
        """What Python gets for the one element of a tensor."""
        with _torch.without_dispatch_modes(), _torch.without_function_modes():
            if not (self.open and self.is_own(tensor)) or tensor.numel() != 1:
                return tensor.item()
            operand, answers = self._operand(tensor, []), self.tape.answers
            if tensor.is_floating_point() or tensor.is_complex():
                answer = tensor.item() if self._floats is None else self._floats(len(self.float_reads))
                self.float_reads[answer] = operand.number, users_line()
                return answer
            counts = sum(type(each) is int for each in answers) + (tensor.dtype != torch.bool)
            if len(answers) >= _MOST_GUARDS or counts > _MOST_COUNTS:
                self.give_up("Python reads many values of the sample, each of which needs its own program", _BY_TORCH)
            given = self._answers[len(answers)] if len(answers) < len(self._answers) else tensor.item()
            answers.append(bool(given) if tensor.dtype == torch.bool else int(given))
            self.tape.calls.append(Call(guard, [operand], {}, []))
            return answers[-1]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.without_function_modes():
            if op in FIXED_SHAPES and any(map(self.is_own, _tensors(args))):
                with self:
                    if (result := FIXED_SHAPES[op](self, *args, **kwargs or {})) is not NotImplemented:
                        return result
            return self._run(op, args, kwargs or {})

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        kind, memories = traits(op), list[Memory]()
        template = self._template(args, memories)
        keywords = dict(zip(kwargs, self._template(kwargs.values(), memories), strict=True)) if kwargs else kwargs
        data = own = blank = False
        for memory in memories:
            data, own, blank = data or memory.data, own or memory.own, blank or memory.blank
        written = self._prepare_writes(op, args, kwargs) if kind.writes or op in _BATCH_NORMS else []
        if op in _RESIZES and memories[0].outside:
            self._before_write(args[0])
        if blank and kind.reads_values and any(each.blank and each not in written for each in memories):
            self.give_up("a kernel outside torch's operators has filled a tensor", _AS_CUSTOM_OP)
        if own and kind.dynamic and op not in FIXED_SHAPES:
            self.give_up(f"the shape of the result of {op} depends on the sample's values", _WITH_A_MASK)
        if not torch.is_grad_enabled():  # As in the forward of a custom Function.
            self.python_in_backward = True
        draw = None
        if kind.random:
            result, draw = self._draw(op, args, kwargs)
        else:
            result = op(*(in_range(op, args) if own else args), **kwargs)
        own = own or draw is not None
        for memory in written:
            memory.data, memory.own, memory.blank = memory.data or data, memory.own or own, False
        if kind.reshapes_in_place or op in _RESIZES:
            op = self._out_of_place(op, result, own)
        results = self._results(result, data, own, kind.leaves_blank)
        if own and kind.gives_values and any(type(each) in (bool, int, float) for each in flat_results(result)):
            self.give_up(f"{op} hands a value of the sample to Python", _BY_TORCH)
        self.tape.calls.append(Call(op, template, keywords, results, tuple([each.number for each in written]), draw))
        return result

    def _prepare_writes(self, op: Any, args: Any, kwargs: dict[str, Any]) -> list[Memory]:
        if op in _BATCH_NORMS:  # Their schemas do not say that they update the running statistics.
            tensors = [each for each in args[3:5] if args[5] and each is not None]
        else:
            tensors = list(_torch.written_tensors(op, args, kwargs))
        memories = [self._memory(tensor, outside=True) for tensor in tensors]
        for tensor, memory in zip(tensors, memories, strict=True):
            if memory.outside:
                self._before_write(tensor)
        return memories

    def _draw(self, op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if self._still:
            return held_still(op, args, kwargs), None
        if any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
            self.give_up("the step draws from a generator of its own", "Leave out generator=.", escaped=False)
        device = kwargs.get("device") or next((each.device for each in _tensors(args)), torch.device("cpu"))
        before, result = self._position(device), op(*args, **kwargs)
        if before is None:
            self.give_up("the step sets the seed of torch's generator", "Seed it outside the step.", escaped=False)
        drew = self._position(device, first=True) != before
        return result, (device, before) if drew else None

    def _position(self, device: torch.device, *, first: bool = False) -> int | None:
        """Activation checkpointing sets the generator back, and so comes to a position that it has had before."""
        if device.type == "cpu":
            state = torch.get_rng_state()
        else:
            device = torch.device(device.type, device.index or 0) if device.index is None else device
            state = torch.get_device_module(device).get_rng_state(device)
        first = first or device not in self._positions
        positions, key = self._positions.setdefault(device, {}), state.numpy().tobytes()
        return positions.setdefault(key, len(positions)) if first else positions.get(key)

    def _out_of_place(self, op: Any, result: Tensor, own: bool) -> Any:
        """For an operator that changes a tensor's shape in place. The new shape has a slot of its own."""
        if op in _RESIZES:
            del self._memories[_torch.storage_id(result)]  # type: ignore[arg-type]
            self._memory(result, outside=False).own = own
            return resized
        name = _torch.operation_name(op)
        if name == "set":
            self.give_up("a tensor is given other memory, as by copy.deepcopy", "Use clone().", escaped=own)
            return op
        return getattr(
            getattr(aten, name), op.name().partition(".")[2] or ("int" if name == "transpose" else "default")
        )

    def _template(self, values: Any, memories: list[Memory]) -> list[Any]:
        template: list[Any] = []
        for value in values:
            if isinstance(value, Tensor):
                template.append(self._operand(value, memories))
                self.tape.tracked.append(value.requires_grad and self._names.get(id(value), True))
            elif type(value) in (list, tuple):
                template.append(self._template(value, memories))
            else:
                template.append(math.nan if type(value) is float and math.isnan(value) else value)
        return template

    def _operand(self, tensor: Tensor, memories: list[Memory]) -> Any:
        memories.append(memory := self._memory(tensor, outside=True))
        number = memory.places.get(_place(tensor))
        if number is None:
            if not memory.outside:
                self.give_up("a tensor is viewed by other means than torch's operators", _BY_TORCH, escaped=memory.own)
            number = self._new_slot(tensor, memory)
            self.tape.outside[number] = tensor
            self.python_in_backward |= tensor.grad_fn is not None
        return slot(number)

    def _results(self, result: Any, data: bool, own: bool, blank: bool) -> list[int | None]:
        numbers: list[int | None] = []
        for value in (result,) if isinstance(result, Tensor) else flat_results(result):
            if not isinstance(value, Tensor):
                numbers.append(None)
                continue
            count, memory = len(self.tape.sizes), self._memory(value, outside=False)
            if memory.number == count:
                memory.data, memory.own, memory.blank = data, own, blank and value.numel() > 0
            numbers.append(self._new_slot(value, memory))
        return numbers

    def _memory(self, tensor: Tensor, *, outside: bool) -> Memory:
        if tensor.layout is not torch.strided or tensor.is_nested:
            return self._memory_without_storage(tensor, outside)
        storage = tensor.untyped_storage()
        if (memory := self._memories.get(key := _torch.id_of_storage(storage))) is None:
            self._reserved.append(_torch.reserve_storage_id(storage))
            self._memories[key] = memory = Memory(len(self.tape.sizes), outside=outside)
            self.tape.sizes.append(storage.nbytes())
            self.tape.devices.append(tensor.device)
        return memory

    def _memory_without_storage(self, tensor: Tensor, outside: bool) -> Memory:
        if not outside:
            self.give_up("the step makes a sparse or a nested tensor", "Use dense tensors, with a mask.")
        self.tape.sizes.append(0)
        self.tape.devices.append(tensor.device)
        return Memory(len(self.tape.sizes) - 1, outside=outside)

    def _new_slot(self, tensor: Tensor, memory: Memory) -> int:
        memory.places[place := _place(tensor)] = number = len(self.tape.layouts)
        self.tape.layouts.append(Layout(memory.number, *place[:4]))
        return number


_AS_CUSTOM_OP = "Register the kernel with torch.library.custom_op, or use torch's own operators."
_WITH_A_MASK = "Keep the shape fixed, and multiply by a mask."


def resized(tensor: Tensor, size: Any, **_: Any) -> Tensor:
    """What `resize_` leaves in a tensor, as a new one."""
    shape = size.shape if isinstance(size, Tensor) else torch.Size(size)
    flat = tensor.flatten()[: shape.numel()]
    return torch.cat([flat, flat.new_zeros(shape.numel() - len(flat))]).view(shape)


def flat_results(result: Any) -> list[Any]:
    if isinstance(result, (tuple, list)):
        return [each for item in result for each in (item if isinstance(item, (tuple, list)) else (item,))]
    return [] if result is None else [result]


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in flat_results(values) if isinstance(each, Tensor)]


def _place(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return (), (), 0, tensor.dtype
    place = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
    return (*place, tensor.is_conj(), tensor.is_neg()) if tensor.is_conj() or tensor.is_neg() else place
