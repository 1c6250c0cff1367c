"""A tape made ready for replay: only the calls that matter, in order, each with the values that die after it."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_persample import _torch
from lightning_persample.gradients.forms._reading import FormReader, Term
from lightning_persample.gradients.recording._tape import Call, Slot, Tape, batch_mean, guard, operands
from lightning_persample.gradients.replay._folded import FOLDED

aten = torch.ops.aten

_SAME = {aten.detach.default, aten.alias.default, aten.lift_fresh.default}
_RESHAPES = {aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default}
_BY_STRIDES = {"as_strided", "as_strided_scatter", "as_strided_copy"}
_DENSE_ELEMENTS = {"cpu": 2**22}  # The most in one stack of gradients that have no compact form.
_DENSE_ELEMENTS_ELSEWHERE = 2**26


@dataclass(slots=True)
class Instruction:
    """One call, or with `form` set, the making of that parameter's form."""

    op: Any
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[int | None]
    own: bool = False
    """Whether it differs between samples."""
    rule: Callable[..., Any] | None = None
    draw: Hashable = None
    keeps_draw: bool = False
    """Whether a guard depends on its draw, which must then go with a sample to its next program."""
    exact: list[int] = field(default_factory=list)
    """Results that each sample needs its own copy of, laid out as recorded, as they are written to."""
    dying: list[int] = field(default_factory=list)
    guard: int | None = None
    form: str | None = None
    slots: list[tuple[int, int]] = field(default_factory=list)
    """Where each slot goes among `args`."""
    nested: bool = False


class Program:
    """What a tape computes for one sample: `gradients`, which are sums of slots by parameter, and other `outputs`.

    It holds no tensor, so each replay binds the weights and all else from outside afresh.
    """

    def __init__(self, tape: Tape, gradients: Mapping[str, list[int]], outputs: Mapping[Hashable, int]) -> None:
        self.layouts, self.sizes, self.inputs = tape.layouts, tape.sizes, tape.inputs
        self.answers, self.outputs = tuple(tape.answers), dict(outputs)
        self.own = _own_memories(tape)
        reader = FormReader(tape, self.own)
        self.terms: dict[str, list[Term]] = {name: reader.terms(slots) for name, slots in gradients.items()}
        self.terms = {name: terms for name, terms in self.terms.items() if terms}
        self.shapes = {name: tuple(tape.layouts[slots[0]].shape) for name, slots in gradients.items()}
        wanted = {number for terms in self.terms.values() for term in terms for number in term.slots}
        positions = tape.needed(wanted | {*outputs.values()})
        self.written = {memory for position in positions for memory in tape.calls[position].written}
        strided = (call for call in tape.calls if _name(call.op) in _BY_STRIDES)
        self.exact = self.own & (self.written | {tape.layouts[call.args[0].number].memory for call in strided})
        self.instructions = self._instructions(tape, positions, wanted)
        draws = [each.draw for each in self.instructions if each.draw is not None]
        self.repeated = (
            {draw for draw in set(draws) if draws.count(draw) > 1} if len(set(draws)) < len(draws) else set()
        )
        self.random = bool(draws)
        self.coupled = any(each.op is batch_mean for each in self.instructions)
        self.most = self._most_samples(tape)
        results = {tape.layouts[n].memory for step in self.instructions for n in step.results if n is not None}
        self.unit_bytes = sum(tape.sizes[memory] for memory in self.own & results)
        """Of all that a replay makes for one sample."""
        self.is_plain = self._is_plain(tape)
        """Whether a replay is nothing but ATen's kernels, behind guards that are quickly worked out."""

    @classmethod
    def of_guards(cls, tape: Tape) -> "Program":
        """One that does no more than to work out the answers."""
        guards = [position for position, call in enumerate(tape.calls) if call.op is guard]
        return cls(replace(tape, calls=tape.calls[: guards[-1] + 1] if guards else []), {}, {})

    def _is_plain(self, tape: Tape) -> bool:
        steps = self.instructions
        sorting = max((place for place, step in enumerate(steps) if step.guard is not None), default=0)
        return (
            bool(self.terms)
            and 4 * sorting < len(steps)
            and not self.repeated
            and self.written.isdisjoint(tape.layouts[number].memory for number in tape.outside)
            and not any(step.keeps_draw or getattr(step.op, "namespace", "aten") != "aten" for step in steps)
        )

    def _most_samples(self, tape: Tape) -> int:
        dense = [tape.layouts[t.slots[0]] for terms in self.terms.values() for t in terms if t.is_dense]
        limits = (
            _DENSE_ELEMENTS.get(tape.devices[each.memory].type, _DENSE_ELEMENTS_ELSEWHERE) // max(each.shape.numel(), 1)  # type: ignore[attr-defined]
            for each in dense
        )
        return 2**62 if self.coupled else max(min(limits, default=2**62), 1)

    def _instructions(self, tape: Tape, positions: list[int], wanted: set[int]) -> list[Instruction]:
        guards = [position for position in positions if tape.calls[position].op is guard]
        deciding = set(tape.needed((), positions[: positions.index(guards[-1]) + 1])) if guards else set()
        early = _hoisted(tape, guards, self.written)
        order = [*early, *(position for position in positions if position not in early)]
        live = wanted | {*self.outputs.values()} | {number for at in order for number in operands(tape.calls[at])}
        made = {tape.layouts[number].memory for number in (*range(tape.inputs), *tape.outside)}
        ready = dict.fromkeys([*range(tape.inputs), *tape.outside], -1)
        instructions = []
        for place, position in enumerate(order):
            call = tape.calls[position]
            instruction = self._instruction(call, live)
            instruction.guard = guards.index(position) if call.op is guard else None
            instruction.keeps_draw = call.draw is not None and position in deciding and "attention" not in str(call.op)
            for number in call.results:
                if number is not None:
                    ready[number] = place
                    if (memory := tape.layouts[number].memory) not in made and memory in self.exact:
                        instruction.exact.append(number)
                    made.add(memory)
            instructions.append(instruction)
        return self._freeing(self._with_forms(instructions, order, ready, tape))

    def _instruction(self, call: Call, live: set[int]) -> Instruction:
        op, args, kwargs = call.op, call.args, call.kwargs
        memories = [self.layouts[number].memory for number in (*operands(call), *call.results) if number is not None]
        own = call.draw is not None or not self.own.isdisjoint(memories)
        if (place := _place_of_mask(op)) is not None and place < len(args) and len(args[place]) == len(call.results):
            mask = [wanted and number in live for wanted, number in zip(args[place], call.results, strict=True)]
            args = [*args[:place], mask, *args[place + 1 :]]
        rule = None
        if op in _SAME:
            op = _itself
        elif own and op in _RESHAPES and memories[0] not in self.exact:
            op, args = Tensor.reshape, args[:2]
        elif own and hasattr(op, "namespace"):
            kwargs = {name: value for name, value in kwargs.items() if name != "memory_format"}
            rule = FOLDED.get(op) or (None if op.is_view or _can_batch(op) else _one_at_a_time)
        slots = [(place, value.number) for place, value in enumerate(args) if type(value) is Slot]
        nested = len(slots) < sum(1 for _ in operands(Call(op, args, kwargs, [])))
        return Instruction(op, args, kwargs, call.results, own, rule, call.draw, slots=slots, nested=nested)

    def _with_forms(
        self, instructions: list[Instruction], order: list[int], ready: dict[int, int], tape: Tape
    ) -> list[Instruction]:
        """Each form is made as soon as its terms are there, which frees them if a smaller form pays."""
        last_write = {memory: place for place, at in enumerate(order) for memory in tape.calls[at].written}
        after: dict[int, list[Instruction]] = {}
        for name, terms in self.terms.items():
            numbers = [number for term in terms for number in term.slots]
            place = max(max(ready[number], last_write.get(self.layouts[number].memory, -1)) for number in numbers)
            after.setdefault(place, []).append(Instruction(None, list(map(Slot, numbers)), {}, [], form=name))
        merged = after.get(-1, [])
        for place, instruction in enumerate(instructions):
            merged += [instruction, *after.get(place, ())]
        return merged

    def _freeing(self, instructions: list[Instruction]) -> list[Instruction]:
        later = set(self.outputs.values())
        for instruction in reversed(instructions):
            used = operands(Call(None, instruction.args, instruction.kwargs, []))
            numbers = {*used, *(number for number in instruction.results if number is not None)}
            instruction.dying = list(numbers - later)
            later |= numbers
        return instructions


def _own_memories(tape: Tape) -> set[int]:
    """Those that differ between samples at any time. A write makes its target so from the start, hence the loop."""
    layouts = tape.layouts
    own = {layouts[number].memory for number in range(tape.inputs)}
    links = []
    for call in tape.calls:
        sources = {layouts[number].memory for number in operands(call)}
        results = {layouts[number].memory for number in call.results if number is not None}
        links.append((sources, (results - sources) | {*call.written}, call.draw is not None))
    while True:
        count = len(own)
        for sources, targets, random in links:
            if random or not own.isdisjoint(sources):
                own |= targets
        if len(own) == count:
            return own


def _hoisted(tape: Tape, guards: list[int], written: set[int]) -> dict[int, None]:
    """The first guards, with the calls that they need, so that samples are sorted out before the costly work."""
    early: dict[int, None] = {}
    for position in guards:
        needed = tape.needed(operands(tape.calls[position]), range(position), checks=False)
        calls = [tape.calls[each] for each in (*needed, position) if each not in early]
        memories = {tape.layouts[number].memory for call in calls for number in operands(call)}
        if any(call.draw is not None for call in calls) or not written.isdisjoint(memories):
            break
        early |= dict.fromkeys([*needed, position])
    return early


@cache
def _place_of_mask(op: Any) -> int | None:
    """Where a backward kernel is told which gradients are wanted."""
    names = [argument.name for argument in _torch.schema_of(op).arguments] if op in FOLDED else []
    return names.index("output_mask") if "output_mask" in names else None


@cache
def _can_batch(op: Any) -> bool:
    """An operator from outside ATen may run Python, even as its batching rule, and so is never given two samples."""
    return op.namespace == "aten" and _torch.has_batching_rule(op)


def _name(op: Any) -> str:
    return _torch.operation_name(op) if hasattr(op, "namespace") else ""


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _one_at_a_time(stacks: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    return stacks.one_at_a_time(op, *args, **kwargs)
