"""The operators that one call has run, with each tensor replaced by a numbered slot."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

_COPIES = {torch.ops.aten.detach.default, torch.ops.aten.clone.default, torch.ops.aten.view.default}


class Slot:
    """Stands for a tensor in a call's arguments. `slot(number)` gives the one object for each number."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number


slot = cache(Slot)


class Layout(NamedTuple):
    """Where a slot's tensor lay. Slots with the same `memory` are views of each other."""

    memory: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype


class Call(NamedTuple):
    op: Any
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[int | None]
    written: tuple[int, ...] = ()
    """The memories that it changes in place."""
    draw: Hashable = None
    """For a random operator, the generator's position before it. Two calls at one position draw the same."""


def guard(value: Tensor) -> None:
    """On a tape: Python has read this boolean or integer, and what follows holds only for the answer that it got."""


def batch_mean(value: Tensor) -> Tensor:
    """On a tape: the mean over all samples. Only the observer's BatchNorm has it, and never a private step."""
    return value.clone()


@dataclass
class Tape:
    """Slots are numbered in the order in which their tensors first appear."""

    calls: list[Call] = field(default_factory=list)
    layouts: list[Layout] = field(default_factory=list)
    inputs: int = 0
    """The first slots are the sample's fields."""
    outside: dict[int, Tensor] = field(default_factory=dict)
    """The tensors that no call made, such as weights, by slot."""
    sizes: list[int] = field(default_factory=list)
    devices: list[torch.device] = field(default_factory=list)
    """The bytes of each memory, and its device."""
    answers: list[bool | int] = field(default_factory=list)
    """What Python was told at each `guard`."""
    tracked: list[Any] = field(default_factory=list)
    """For each tensor that an operator was given, whether autograd tracked it, and as which parameter."""

    def needed(self, wanted: Iterable[int], calls: Iterable[int] | None = None, *, checks: bool = True) -> list[int]:
        """The positions of the calls that these slots depend on, with `checks` also of those that return nothing."""
        live, layouts = set(wanted), self.layouts
        memories, kept = {layouts[number].memory for number in live}, []
        for position in reversed(list(range(len(self.calls)) if calls is None else calls)):
            call = self.calls[position]
            is_check = checks and not (call.results or call.written)
            if is_check or not live.isdisjoint(call.results) or not memories.isdisjoint(call.written):
                kept.append(position)
                for number in operands(call):
                    live.add(number)
                    memories.add(layouts[number].memory)
        return kept[::-1]

    def fields_behind_guards(self) -> list[set[int]]:
        """For each guard, the sample's fields on which its answer depends."""
        found = []
        for end, call in enumerate(self.calls):
            if call.op is guard:
                behind = [call, *(self.calls[each] for each in self.needed(operands(call), range(end), checks=False))]
                found.append({number for each in behind for number in operands(each) if number < self.inputs})
        return found

    def origins(self, numbers: Iterable[int]) -> dict[int, int]:
        """For each of these slots, the first one of which it is only a copy."""
        origins = {number: number for number in numbers}
        written = {memory for call in self.calls for memory in call.written}
        for call in reversed(self.calls if len(origins) > 1 else ()):
            if call.op in _COPIES and call.results[0] in origins.values():
                source = call.args[0].number
                if self.layouts[source].memory not in written:
                    origins = {number: source if at == call.results[0] else at for number, at in origins.items()}
        return origins

    def outline(self) -> int:
        """Equal for two tapes that differ only in shapes, and in numbers that are zero in neither."""
        return hash(
            tuple([(call.op, *[each == 0 for each in call.args if type(each) is float]) for call in self.calls])
        )


def operands(call: Call) -> Iterator[int]:
    """The slots among a call's arguments."""
    for value in (*call.args, *call.kwargs.values()) if call.kwargs else call.args:
        if type(value) is Slot:
            yield value.number
        elif type(value) is list:
            yield from (item.number for item in value if type(item) is Slot)
