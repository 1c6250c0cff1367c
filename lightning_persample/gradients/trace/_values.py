"""How each tensor of a call was computed, as far as Python's calls of torch show."""

import copy
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor

DATA = 1  # Computed from the samples of this call.
KEPT = 2  # Computed from the samples of an earlier call.
RANDOM = 4
SELECTED = 8  # Its shape may depend on the values of the data, as after a boolean mask.

_MOST_STRUCTURES = 1 << 20


class Value:
    """One tensor's place in a computation.

    Two values have the same `structure` if the same functions, wired alike and along the same axes, made them. They
    have the same `numbers` if the same Python numbers went in too. Sizes count for neither.
    """

    __slots__ = ("call", "clean", "constants", "flags", "inputs", "name", "numbers", "order", "structure", "tensor")

    def __init__(
        self, name: str, structure: int, numbers: int, flags: int, inputs: list["Value"], constants: list[Any]
    ) -> None:
        self.name, self.structure, self.numbers, self.flags = name, structure, numbers, flags
        self.inputs, self.constants = inputs, constants
        self.call = self.order = 0
        self.clean = False  # Set by a trace: no element of its inputs comes from more than one sample.
        self.tensor: weakref.ref[Tensor] | None = None

    def without_inputs(self) -> "Value":
        """What a later call needs of it. The call that made it may still be asked about its history."""
        short = copy.copy(self)
        short.inputs = []
        return short

    def ancestry(self) -> Iterator["Value"]:
        """This value, and each that it was computed from."""
        seen, stack = {id(self)}, [self]
        while stack:
            yield (value := stack.pop())
            for each in value.inputs:
                if id(each) not in seen:
                    seen.add(id(each))
                    stack.append(each)


class Memory:
    """What outlives a call: a number for each structure, and the tensors that are still alive."""

    def __init__(self) -> None:
        self.calls = 0
        self.structures: dict[Hashable, int] = {}
        self.values: dict[int, Value] = {}  # By the tensor's id.
        self.writes: dict[int | None, tuple[Value, Any]] = {}  # The last change in place, by the storage's id.
        self._first = 0

    def number(self, structure: Hashable) -> int:
        return self.structures.setdefault(structure, self._first + len(self.structures))

    def afresh(self) -> "Memory":
        """A memory with the same numbers that knows no tensor, and so looks at the values of each that it meets."""
        other = Memory()
        other.structures, other._first = self.structures, self._first
        return other

    def begin_call(self) -> None:
        self.calls += 1
        alive = [(key, value) for key, value in self.values.items() if value.tensor and value.tensor() is not None]
        self.values = {key: value.without_inputs() if value.inputs else value for key, value in alive}
        self.writes = {
            key: (value.without_inputs(), at) for key, (value, at) in self.writes.items() if not at.expired()
        }
        if len(self.structures) > _MOST_STRUCTURES:  # No number is used again, so what is forgotten is only new again.
            self._first += len(self.structures)
            self.structures.clear()
