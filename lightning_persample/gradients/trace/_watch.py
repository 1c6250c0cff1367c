"""Watching every call of the loss cheaply, to tell whether it is of a kind that a trace has covered."""

import math
import weakref
import zlib
from collections.abc import Hashable, Iterable, Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_persample import _torch
from lightning_persample.gradients.trace._collation import Collation
from lightning_persample.gradients.trace._findings import calling_frames, calling_place, package_of
from lightning_persample.gradients.trace._reads import Read, Use, is_padding_mask
from lightning_persample.gradients.trace._values import DATA, KEPT, RANDOM, SELECTED, Memory, Value


class _Role(Enum):
    """What a function does with its arguments, where that is not the usual."""

    PLAIN = auto()
    METADATA = auto()  # It touches no element.
    SIZES = auto()  # Its integers are sizes, and change no value.
    POSITIONS = auto()  # Its integers pick elements, so they count unless they are lengths of the batch.
    ARITHMETIC = auto()  # Its integers are operands.
    FROM_PYTHON = auto()
    TEST = auto()
    EXTREME = auto()
    SELECTS = auto()  # The shape of its result depends on values.


_NAMES = {
    _Role.METADATA: "size dim ndimension numel nelement stride storage_offset element_size is_contiguous len hash "
    "is_floating_point is_complex is_inference is_pinned is_shared is_signed is_same_size is_set_to get_device shape "
    "ndim dtype device layout requires_grad grad_fn is_leaf is_cpu is_cuda is_mps is_xpu is_meta is_sparse is_nested "
    "is_quantized is_mkldnn is_sparse_csr names nbytes itemsize output_nr _version _is_view retains_grad retain_grad "
    "result_type _set_grad_enabled",
    _Role.SIZES: "view reshape expand broadcast_to repeat tile unflatten split split_with_sizes pad as_strided zeros "
    "ones empty full eye arange rand randn new_zeros new_ones new_empty new_full resize multi_head_attention_forward "
    "interpolate ctc_loss",
    _Role.POSITIONS: "getitem setitem narrow",
    _Role.ARITHMETIC: "add sub mul div truediv true_divide pow rsub radd rmul rdiv rtruediv rpow clamp clip clamp_min "
    "clamp_max where masked_fill fill full_like iadd isub imul itruediv idiv ipow",
    _Role.FROM_PYTHON: "tensor as_tensor asarray new_tensor",
    _Role.TEST: "all any sum",
    _Role.EXTREME: "max amax min amin",
    _Role.SELECTS: "unique unique_consecutive nonzero argwhere masked_select bincount",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
_SHAPING = (_Role.SIZES, _Role.POSITIONS)
_SHAPE_READS = frozenset("size shape len numel nelement".split())
_DRAWS = frozenset(
    "rand randn randint randperm rand_like randn_like randint_like bernoulli normal uniform multinomial "
    "exponential random poisson _standard_gamma _sample_dirichlet".split()
)
_OVERWRITES = frozenset("copy zero fill set normal uniform bernoulli data".split())
_IN_PLACE = frozenset("setitem iadd isub imul itruediv idiv ifloordiv imod ipow iand ior ixor imatmul".split())
_HOOKS = frozenset("register_hook register_post_accumulate_grad_hook".split())


@lru_cache(maxsize=4096)
def describe(function: Any) -> tuple[str, _Role, bool, slice]:
    """A function's plain name, its role, whether it works in place, and which of its arguments' elements it uses."""
    full = getattr(function, "__name__", None) or type(function).__name__
    sets = full == "__set__"
    if sets or full == "__get__":
        full = getattr(function.__self__, "__name__", None) or function.__self__.fget.__name__
    name = full.strip("_") if full.endswith("__") else full.removesuffix("_")
    in_place = sets or name in _IN_PLACE or full == f"{name}_"
    if name.endswith("_like") or name.startswith("new_"):
        used = slice(1, None)
    else:
        used = slice(1) if name.endswith("_as") or name == "to" else slice(None)
    return name, _ROLES.get(name, _Role.PLAIN), in_place, used


class Watch(TorchFunctionMode):
    """Follows one call of the loss through Python's calls of torch, and gives each tensor a `Value`.

    With `replies`, the numbers that the call reads are replaced by those that an earlier call read at the same lines.
    """

    def __init__(self, memory: Memory, collation: Collation, replies: Sequence[Read] = ()) -> None:
        super().__init__()
        self.memory, self.count, self._collation = memory, collation.count, collation
        self._replies: dict[tuple[str, str], list[Any]] = {}
        for read in reversed(replies):
            if isinstance(read.result, (bool, int, float)):
                self._replies.setdefault((read.name, read.place), []).append(read.result)
        self.reads: list[Read] = []
        self.hooks: list[str] = []  # Where a hook was put on a tensor of the data.
        self.coins = False  # Whether a random draw was read into Python.
        self.counts_data = False  # Whether the shape of a selection was read into Python.
        self.scalars: list[int] = []  # The structure of each result that could be returned as the loss.
        self.place = ""  # The first line of the step that called torch.
        self._order = 0
        self._tested: tuple[Value, Tensor] | None = None
        self._extremes: list[Tensor] = []
        self._selected = self._nan_extreme = False
        self._lengths = (collation.extents | {collation.count}) - {0, 1}

    def begin(self) -> None:
        """Take the batch's tensors for this call's data."""
        self.memory.begin_call()
        for position, tensor in enumerate(self._collation.tensors):
            structure = self.memory.number(("batch", position, tensor.ndim, tensor.dtype))
            self._keep(tensor, Value("the batch", structure, 0, DATA, [], []))
            self.memory.writes.pop(_torch.storage_id(tensor), None)

    def value_of(self, tensor: Tensor) -> Value:
        memory = self.memory
        value = memory.values.get(id(tensor))
        if value is None or value.tensor() is not tensor:  # type: ignore[misc]
            value = self._keep(tensor, self._unknown(tensor))
        elif value.call != memory.calls:
            value = self._keep(tensor, self._from_earlier(tensor, value))
        write = memory.writes.get(_torch.storage_id(tensor)) if memory.writes else None
        if write is None or write[0] is value or (value.name == "written" and value.order > write[0].order):
            return value
        last = write[0] if write[0].call == memory.calls else self._from_earlier(tensor, write[0])
        if write[0].call != memory.calls and not last.flags:
            return value
        structure = memory.number(("written", value.structure, last.structure))
        numbers, flags = hash((value.numbers, last.numbers)), value.flags | last.flags
        return self._keep(tensor, Value("written", structure, numbers, flags, [value, last], []))

    def _unknown(self, tensor: Tensor) -> Value:
        """A tensor that no watched function made: a weight, a constant, or an array from NumPy."""
        if isinstance(tensor, nn.Parameter):
            structure = self.memory.number(("weight", tensor.shape, tensor.dtype))
            return Value("a weight", structure, 0, 0, [], [])
        return self._from_python("a tensor from outside torch", tensor, 0)

    def _from_python(self, name: str, tensor: Tensor, flags: int) -> Value:
        digest = _digest(tensor)
        # Whole numbers may be indices, which decide where data goes.
        structure = self.memory.number((name, tensor.dtype, None if tensor.is_floating_point() else digest))
        return Value(name, structure, hash(digest), flags, [], [digest])

    def _from_earlier(self, tensor: Tensor, earlier: Value) -> Value:
        if earlier.flags & (DATA | KEPT):
            return Value("kept", self.memory.number("kept"), 0, KEPT, [], [calling_place()])
        if earlier.name in ("a weight", "a tensor from outside torch"):
            return earlier
        version = None if tensor.is_floating_point() else _torch.version_of(tensor)
        return Value("a cached tensor", self.memory.number(("cached", tensor.dtype, version)), 0, 0, [], [])

    def _keep(self, tensor: Tensor, value: Value) -> Value:
        self._order += 1
        value.call, value.order, value.tensor = self.memory.calls, self._order, weakref.ref(tensor)
        self.memory.values[id(tensor)] = value
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, role, in_place, used = describe(func)
        if role is _Role.METADATA:
            if self._selected and name in _SHAPE_READS and not self.counts_data:
                self._note_shape_read(args[0])
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if not self.place and (frames := calling_frames()):
            self.place = f"{frames[-1].f_code.co_filename}:{frames[-1].f_lineno}"
        inputs: list[Value] = []
        form: list[Hashable] = [name]
        constants: list[Any] = []
        if role is not _Role.FROM_PYTHON:
            self._scan(args[used], role, inputs, form, constants)
            if kwargs:
                form += kwargs
                self._scan(kwargs.values(), role, inputs, form, constants)
        else:
            self._scan([each for each in args[used] if _holds_tensors(each)], role, inputs, form, constants)
        flags = RANDOM if name in _DRAWS else 0
        for each in inputs:
            flags |= each.flags
        if flags & DATA and (role is _Role.SELECTS or (name in ("getitem", "where") and _selects(name, args))):
            flags, self._selected = flags | SELECTED, True
        if name == "data_ptr" and not flags and type(args[0]) in (Tensor, nn.Parameter):
            return _torch.address_for_reading(args[0])
        if name in ("resize", "resize_as"):
            args[0].data_ptr()  # Ends a copy on write, which torch cannot resize.
        result = self._call(name, func, args, kwargs, inputs)

        in_place = in_place or bool(kwargs.get("inplace"))
        if in_place and args and isinstance(args[0], Tensor):
            self._write(args[0], name, form, flags, inputs, constants)
        elif isinstance(kwargs.get("out"), Tensor):
            self._write(kwargs["out"], name, form, flags, inputs, constants)
        elif isinstance(result, Tensor):
            if role is _Role.FROM_PYTHON and not inputs:
                self._keep(result, self._from_python(name, result, 0))
            elif not args or result is not args[0]:
                if role in _SHAPING and flags & DATA:
                    form.append(self._rows(args[0], result))
                value = self._keep(result, self._computed(result, name, form, flags, inputs, constants))
                if role is _Role.TEST and not result.ndim:
                    self._tested = value, args[0]
                elif role is _Role.EXTREME and not result.ndim and result.is_floating_point():
                    self._extremes.append(result)
        elif _holds_tensors(result):
            for position, each in enumerate(result):
                if isinstance(each, Tensor):
                    self._keep(each, self._computed(each, name, [*form, position], flags, inputs, constants))
        elif flags:
            value = inputs[0] if len(form) == 2 else Value(name, self.memory.number(tuple(form)), 0, flags, inputs, [])
            return self._read(name, value, result)
        return result

    def _call(self, name: str, function: Any, args: Any, kwargs: Any, inputs: list[Value]) -> Any:
        return function(*args, **kwargs)

    def _note_shape_read(self, tensor: Any) -> None:
        if isinstance(tensor, Tensor) and self.value_of(tensor).flags & SELECTED:
            self.counts_data = not any(package_of(frame) == "torchmetrics" for frame in calling_frames())

    def _scan(
        self, given: Iterable[Any], role: _Role, inputs: list[Value], form: list[Any], constants: list[Any]
    ) -> None:
        """Sort arguments into tensors, what decides where data goes, and plain numbers."""
        for each in given:
            kind = type(each)
            if kind is int:
                if role is _Role.ARITHMETIC:
                    constants.append(each)
                elif role is _Role.POSITIONS:
                    constants += () if each in self._lengths else (each,)
                elif role is not _Role.SIZES:
                    form.append(each)
            elif isinstance(each, Tensor):
                value = self.value_of(each)
                as_number = role in _SHAPING and not each.ndim and (inputs or form[0] == "arange")
                if as_number and value.flags & DATA and each.dtype in (torch.int32, torch.int64):
                    self._read("a size or an index", value, int(each))
                else:
                    inputs.append(value)
                    form.append(value.structure)
            elif isinstance(each, float):
                constants.append(each)
            elif isinstance(each, (tuple, list)):
                # A list within an index picks rows by number.
                picks = kind is list and form[0] in ("getitem", "setitem")
                self._scan(each, _Role.PLAIN if picks else role, inputs, form, constants)
            elif kind is slice:
                form.append((each.start is None, each.stop is None, each.step))
                self._scan((each.start, each.stop), role, inputs, [form[0]], constants)
            elif each is None or each is Ellipsis or kind in (bool, str, torch.dtype):
                form.append(each)
            elif hasattr(each, "__array__"):
                form.append(_digest(torch.as_tensor(each)))

    def _rows(self, source: Any, result: Tensor) -> Hashable:
        """What a change of shape did to the first axis, where the samples usually lie."""
        if not (isinstance(source, Tensor) and source.ndim and result.ndim):
            return None
        return source.shape[0] % self.count == 0 and result.shape[0] % self.count != 0

    def _computed(
        self, result: Tensor, name: str, form: list[Any], flags: int, inputs: list[Value], constants: list[Any]
    ) -> Value:
        shape = (*form, result.requires_grad, *(() if not constants or result.is_floating_point() else constants))
        # As text, since -1 and -2 have the same hash.
        numbers = hash((repr(constants) if constants else None, *[each.numbers for each in inputs]))
        structure = self.memory.number(shape)
        if result.ndim < 2 and result.requires_grad:
            self.scalars.append(structure)
        return Value(name, structure, numbers, flags, inputs, constants)

    def _write(
        self, target: Tensor, name: str, form: list[Any], flags: int, inputs: list[Value], constants: list[Any]
    ) -> None:
        storage = _torch.storage_id(target)
        whole = storage is None or target.numel() * target.element_size() == target.untyped_storage().nbytes()
        if name in _OVERWRITES and whole and inputs:
            del inputs[0], form[1]
            flags = (RANDOM if name in _DRAWS else 0) | _union(inputs)
        value = self._keep(target, self._computed(target, name, form, flags, inputs, constants))
        if storage is not None:
            self.memory.writes[storage] = value, _torch.reserve_storage_id(target)

    def _read(self, name: str, value: Value, result: Any) -> Any:
        if not value.flags & (DATA | KEPT):
            self.coins = True
        elif name in _HOOKS:
            self.hooks.append(calling_place())
        else:
            read = Read.here(name, value, result, self._order, about_padding=False)
            read.about_padding = read.use is not Use.SHOWN and self._about_padding(value, result)
            while self._extremes and type(result) is bool:
                self._nan_extreme |= math.isnan(self._extremes.pop().detach())
            read.after_nan = self._nan_extreme
            self.reads.append(read)
            if replies := self._replies.get((name, read.place)):
                read.result = replies.pop()
            return read.result
        return result

    def _about_padding(self, value: Value, result: Any) -> bool:
        """Whether it asks if a mask has any padding, or for the length that the batch was padded to."""
        if type(result) is int:
            return value.name in ("max", "amax") and result in self._collation.extents
        if type(result) is not bool or self._tested is None:
            return False
        reduced, mask = self._tested
        sources = [each for each in value.inputs if each.flags & DATA]
        return (value is reduced or sources == [reduced]) and is_padding_mask(mask, self._collation.ragged)


def _union(values: Sequence[Value]) -> int:
    return sum(flag for flag in (DATA, KEPT, RANDOM, SELECTED) if any(value.flags & flag for value in values))


def _selects(name: str, args: Any) -> bool:
    """Whether it is `torch.where(mask)`, or an index with a boolean mask in it."""
    if name == "where":
        return len(args) == 1
    index = args[1] if type(args[1]) is tuple else (args[1],)
    return any(isinstance(each, Tensor) and each.dtype == torch.bool for each in index)


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return any(isinstance(each, Tensor) for each in value)
    return isinstance(value, Tensor)


def _digest(tensor: Tensor) -> Hashable:
    if _torch.storage_id(tensor) is None or tensor.is_meta or tensor.is_quantized:
        return None
    if tensor.numel() == 1:
        return repr(tensor.item())
    return zlib.crc32(tensor.detach().to("cpu", copy=True).contiguous().view(-1).view(torch.uint8).numpy().data)
