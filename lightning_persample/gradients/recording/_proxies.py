"""What Python holds in place of a sample's numbers and strings, so that every use of one is seen."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

if TYPE_CHECKING:
    from lightning_persample.gradients.recording._recorder import Recorder

WITHHELD = "<withheld>"
KEEP_AS_TENSOR = "Keep it a tensor: write .detach() for .item() or float(), and torch.where for a branch."
AS_TENSORS = "Turn it into tensors in the dataset or the collate function, and leave it unused in the step."


class Proxy:
    """It passes `isinstance` for the type that it stands for, but no C code takes it for one."""

    __slots__ = ("_kind", "_recorder")

    def __init__(self, recorder: "Recorder", kind: type) -> None:
        self._recorder, self._kind = recorder, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def __repr__(self) -> str:
        return WITHHELD


class Number(Proxy):
    """The result of `.item()`. Arithmetic on it is recorded, and a comparison is a guard."""

    __slots__ = ("derived", "tensor")

    def __init__(self, recorder: "Recorder", tensor: Tensor, *, derived: bool = False) -> None:
        super().__init__(recorder, float if tensor.is_floating_point() else int)
        self.tensor, self.derived = tensor, derived

    def value(self) -> Any:
        """For code that needs the number itself. An integer is then a guard."""
        return self._recorder.read(self.tensor)

    def in_a_tensor(self) -> Any:
        if self._kind is float:
            self._recorder.give_up("a float that was read from the sample goes back into a tensor", KEEP_AS_TENSOR)
        return self.value()

    def _wide(self) -> Tensor:
        real = torch.float32 if self.tensor.is_mps else torch.float64
        return self.tensor.to(real if self._kind is float else torch.int64)

    def _with(self, function: Callable[..., Tensor], other: Any, *, reflected: bool = False) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        ours, theirs = self._wide(), other._wide() if type(other) is Number else other
        if (function is operator.truediv or isinstance(other, float)) and not ours.is_mps:
            ours = ours.double()
        result = function(theirs, ours) if reflected else function(ours, theirs)
        return self._recorder.read(result) if result.dtype == torch.bool else self._derived(result)

    def _derived(self, tensor: Tensor) -> "Number":
        return Number(self._recorder, tensor, derived=True)

    def __neg__(self) -> "Number":
        return self._derived(-self.tensor)

    def __abs__(self) -> "Number":
        return self._derived(self.tensor.abs())

    def __round__(self, digits: int | None = None) -> "Number":
        if self._kind is int:
            return self
        return self._derived(self.tensor.round().long() if digits is None else self._wide().round(decimals=digits))

    def __bool__(self) -> bool:
        return self._recorder.read(self.tensor != 0)

    def __int__(self) -> int:
        return self._recorder.read(self.tensor.long())

    def __index__(self) -> int:
        return operator.index(self.value())

    def __float__(self) -> float:
        return float(self.value())

    def __hash__(self) -> int:
        if self._kind is float:
            self._recorder.give_up("a float that was read from the sample serves as a key", KEEP_AS_TENSOR)
        return hash(self.value())

    def __format__(self, style: str) -> str:
        return format(self.value(), style) if self._kind is int else WITHHELD

    def __str__(self) -> str:
        return format(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self._kind, (self.value(),)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*with_values(args), **{name: with_values(each) for name, each in (kwargs or {}).items()})


def with_values(value: Any) -> Any:
    """Arguments for a function of torch, with each `Number` replaced by its value."""
    if type(value) in (list, tuple):
        return type(value)(map(with_values, value))
    if type(value) is slice:
        return slice(*with_values((value.start, value.stop, value.step)))
    return value.in_a_tensor() if type(value) is Number else value


def _arithmetic(name: str, reflected: bool) -> Callable[[Number, Any], Any]:
    return lambda number, other: number._with(getattr(operator, name), other, reflected=reflected)


for _name in "add sub mul truediv floordiv mod pow lt le gt ge eq ne".split():
    setattr(Number, f"__{_name}__", _arithmetic(_name, False))
for _name in "add sub mul truediv floordiv mod pow".split():
    setattr(Number, f"__r{_name}__", _arithmetic(_name, True))


class Opaque(Proxy):
    """A string, an array or another object of the batch. The step can be replayed only if it leaves it alone."""

    __slots__ = ("_what",)

    def __init__(self, recorder: "Recorder", kind: type, what: str) -> None:
        # Lightning would look inside a list, which would count as a use.
        super().__init__(recorder, Opaque if kind in (list, tuple) else kind)
        self._what = what

    def _used(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._recorder.give_up(f"the step uses {self._what}", AS_TENSORS)
        raise TypeError(f"The value of {self._what} is not known while the step is recorded.")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(self._kind, name):
            raise AttributeError(name)
        self._used()


for _name in (
    "eq ne lt le gt ge hash bool len iter contains getitem add radd mul rmul sub rsub truediv mod str format int "
    "float index array fspath reduce_ex"
).split():
    setattr(Opaque, f"__{_name}__", Opaque._used)
