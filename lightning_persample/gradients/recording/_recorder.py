"""The dispatch mode that writes a tape while the user's code runs on a made-up sample."""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_persample import _torch
from lightning_persample.gradients._errors import Obstacle, users_line
from lightning_persample.gradients.recording._generic_kernels import as_plain_code, kernel_to_record
from lightning_persample.gradients.recording._kernels import held_still
from lightning_persample.gradients.recording._tape import Call, Layout, Tape, guard, slot
from lightning_persample.gradients.recording._traits import TRAITS, Traits

aten = torch.ops.aten

_MOST_GUARDS, _MOST_COUNTS = 64, 16
_PLAIN = frozenset({int, bool, type(None)})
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
        self._by_id: dict[int, tuple[Any, Any, Memory]] = {}  # A short cut to the slots of results.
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
        self.python_in_backward = self.wrote_outside = False
        self.older_graph = False
        """Whether an operand may belong to a graph from before this call, which must outlast its backward pass."""
        self.failure: Exception | None = None
        """What an operator has raised on the made-up values. The step may have caught it."""
        self.shared_reads = 0
        """How often a number or a shape has followed from values that are not the sample's."""
        self.normalized: list[Tensor | None] = []
        """For each BatchNorm in training mode that the sample has reached, its running mean or its weight."""
        self.counts: dict[tuple[int, int], Tensor] = {}
        self.function_mode: Callable[[], AbstractContextManager[Any]] = nullcontext
        """Makes another function mode like the one beside this recorder, for Python that runs within an operator."""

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
        self._memories, self._by_id, self.counts, self.function_mode = {}, {}, {}, nullcontext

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

    def slot_if_known(self, tensor: Any) -> int | None:
        memory = self.known(tensor)
        return None if memory is None else memory.places.get(_place(tensor))

    def forget(self, tensor: Tensor) -> None:
        """Something other than an operator may write to this tensor, so from now on it is taken as it is found."""
        self._by_id.clear()
        if (memory := self.known(tensor)) is not None and not memory.outside:
            del self._memories[_torch.storage_id(tensor)]  # type: ignore[arg-type]

    def lend(self, tensor: Tensor) -> None:
        """NumPy gets this tensor's memory, and may write to it."""
        if (memory := self.known(tensor)) is None or memory.outside:
            with _torch.without_dispatch_modes():
                self._before_write(tensor)

    def rebound(self) -> None:
        """Some tensor is about to be given other memory, as by `x.data = y`."""
        self._by_id.clear()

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
                self.shared_reads += 1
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
        """This runs for each operator in every step, so the common case is kept short."""
        kind, memories = TRAITS.get(id(op)) or TRAITS.setdefault(id(op), Traits(op)), list[Memory]()
        if kind.only_measures:
            return op(*args, **kwargs or {})
        if kind.from_outside and (kernel := kernel_to_record(op, args, kwargs or {}, self.is_own)) is not None:
            with as_plain_code(self.tape.devices), self, self.function_mode():
                return kernel(*args, **kwargs or {})
        with _torch.without_function_modes():
            if kind.with_fixed_shapes is not None and any(map(self.is_own, _tensors(args))):
                with self:
                    if (result := kind.with_fixed_shapes(self, *args, **kwargs or {})) is not NotImplemented:
                        return result
            template = self._template(args, memories)
            keywords = dict(zip(kwargs, self._template(kwargs.values(), memories), strict=True)) if kwargs else {}
            data = own = blank = False
            for memory in memories:
                data, own, blank = data or memory.data, own or memory.own, blank or memory.blank
            if kind.shows_values:
                self.shared_reads += not kind.indexes or any(each.dtype == torch.bool for each in _tensors(args[1:2]))
            if own and kind.in_range is not None:
                args = kind.in_range(*args)
            try:
                if blank or not kind.plain:
                    return self._run_with_care(kind, args, kwargs or {}, Call(op, template, keywords, []), memories)
                result = op(*args, **kwargs) if kwargs else op(*args)
            except Exception as error:
                self.failure = error if own else self.failure
                raise
            self.tape.calls.append(Call(op, template, keywords, self._results(result, data, own, kind.leaves_blank)))
            return result

    def _run_with_care(
        self, kind: Traits, args: Any, kwargs: dict[str, Any], call: Call, memories: list[Memory]
    ) -> Any:
        op, data, own = call.op, any(each.data for each in memories), any(each.own for each in memories)
        written = self._prepare_writes(kind, args, kwargs) if kind.writes else []
        if kind.resizes and memories[0].outside:
            self.wrote_outside = True
            self._before_write(args[0])
        if kind.reads_values and any(each.blank and each not in written for each in memories):
            self.give_up("a kernel outside torch's operators has filled a tensor", _AS_CUSTOM_OP)
        if own and kind.dynamic:
            self.give_up(f"the shape of the result of {op} depends on the sample's values", _WITH_A_MASK)
        result, draw = self._draw(op, args, kwargs) if kind.random else (op(*args, **kwargs), None)
        own = own or draw is not None
        for memory in written:
            memory.data, memory.own, memory.blank = memory.data or data, memory.own or own, False
        if kind.reshapes_in_place or "out" in kwargs:
            self._by_id.clear()
            op = self._out_of_place(kind, result, own) if kind.reshapes_in_place else op
        results = self._results(result, data, own, kind.leaves_blank)
        if own and kind.gives_values and any(type(each) in (bool, int, float) for each in flat_results(result)):
            self.give_up(f"{op} hands a value of the sample to Python", _BY_TORCH)
        self.tape.calls.append(
            Call(op, call.args, call.kwargs, results, tuple([each.number for each in written]), draw)
        )
        return result

    def _prepare_writes(self, kind: Traits, args: Any, kwargs: dict[str, Any]) -> list[Memory]:
        if kind.normalizes:
            tensors = [each for each in args[3:5] if args[5] and each is not None]
        else:
            tensors = list(_torch.written_tensors(kind.op, args, kwargs))
        memories = [self._memory(tensor, outside=True) for tensor in tensors]
        for tensor, memory in zip(tensors, memories, strict=True):
            if memory.outside:
                self.wrote_outside = True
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

    def _out_of_place(self, kind: Traits, result: Tensor, own: bool) -> Any:
        """For an operator that changes a tensor's shape in place. The new shape has a slot of its own."""
        op = kind.op
        if kind.resizes:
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
            if (kind := type(value)) in _PLAIN:
                template.append(value)
            elif kind is list or kind is tuple:
                template.append(self._template(value, memories))
            elif kind is float:
                template.append(value if value == value else math.nan)
            elif kind is Tensor or isinstance(value, Tensor):
                template.append(self._operand(value, memories))
                self.tape.tracked.append(value.requires_grad and self._names.get(id(value), True))
            elif kind is torch.ScriptObject:
                self.give_up("an operator takes a TorchScript object", _BY_TORCH)
            else:
                template.append(value)
        return template

    def _operand(self, tensor: Tensor, memories: list[Memory]) -> Any:
        if (seen := self._by_id.get(id(tensor))) is not None and seen[0]() is tensor:
            memories.append(seen[2])
            return seen[1]
        memories.append(memory := self._memory(tensor, outside=True))
        self.older_graph |= memory.outside and tensor.grad_fn is not None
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
            numbers.append(number := self._new_slot(value, memory))
            self._by_id[id(value)] = weakref.ref(value), slot(number), memory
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
    return (
        (*place, tensor.is_conj(), tensor.is_neg())
        if tensor.is_neg() or (place[3].is_complex and tensor.is_conj())
        else place
    )
