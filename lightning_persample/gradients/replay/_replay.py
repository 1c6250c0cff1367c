"""Running a program on a stack of real samples. Under `vmap`, no operator can carry one sample into another."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_persample import _torch
from lightning_persample.gradients.forms._basic import Form
from lightning_persample.gradients.forms._micro_batch import MicroBatchGradients
from lightning_persample.gradients.forms._precision import full_precision, without_autocast
from lightning_persample.gradients.forms._reading import form_of
from lightning_persample.gradients.recording._kernels import range_rule
from lightning_persample.gradients.recording._recorder import flat_results
from lightning_persample.gradients.recording._tape import Layout, Slot, batch_mean
from lightning_persample.gradients.replay._folded import Stacks
from lightning_persample.gradients.replay._program import Instruction, Program

Draws = dict[Hashable, list[Tensor | None]]
"""The stacked results of random operators that have decided a guard."""


@dataclass
class Replayed:
    forms: dict[str, Form] = field(default_factory=dict)
    outputs: dict[Hashable, Tensor] = field(default_factory=dict)
    gradients: MicroBatchGradients | None = None
    """A routine gives these in place of `forms`."""


@dataclass
class Diverged:
    """At guard number `guard`, not all samples have the program's answer. Nothing of the replay is kept."""

    guard: int
    answers: list[bool | int]
    draws: Draws


@dataclass
class Replay:
    """One run of a program.

    Attributes:
        outside: The weights and other tensors that no call makes, by slot.
        settled: How many guards these samples are known to agree on.
        draws: What they drew on their way there. Drawing again would favour the samples that stay.
        isolated: A block that puts back Python's state, for operators from outside ATen.
        strays: With a list, indices are brought into range, and it gets a flag for each that says if any was not.
    """

    program: Program
    outside: Mapping[int, Tensor]
    device: torch.device
    settled: int = 0
    draws: Draws = field(default_factory=dict)
    isolated: Callable[[], AbstractContextManager[Any]] = nullcontext
    strays: list[Tensor] | None = None

    def run(self, size: int, inputs: Sequence[Tensor], *, only_guards: bool = False) -> Replayed | Diverged:
        """`inputs` has a stack `[size, ...]` for each field of the samples."""
        program, found = self.program, Replayed()
        if only_guards and self.settled >= len(program.answers):
            return found
        self._states: dict[Hashable, Tensor] = {}
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            for device in {self.device, torch.device("cpu")}:
                stack.enter_context(without_autocast(device))
            stacks = Stacks(size, stack.enter_context(_torch.vmap_level(size)))
            values = self._bound(stacks, inputs)
            for step in program.instructions:
                if step.form is not None:
                    found.forms[step.form] = self._form(stacks, step.form, values)
                elif step.guard is None:
                    self._call(stacks, step, values)
                elif step.guard >= self.settled:
                    answers = stacks.stack(values[step.args[0].number]).reshape(size).tolist()
                    if answers.count(program.answers[step.guard]) < size:
                        return Diverged(step.guard, answers, self.draws)
                    if only_guards and step.guard == len(program.answers) - 1:
                        return found
                for number in step.dying:
                    values[number] = None
            found.outputs = {key: stacks.stack(values[number]) for key, number in program.outputs.items()}
        return found

    def _bound(self, stacks: Stacks, inputs: Sequence[Tensor]) -> list[Any]:
        """A replay writes to nothing that outlives it, so whatever the program writes to is a copy."""
        program = self.program
        values: list[Any] = [None] * len(program.layouts)
        for number, stack in enumerate(inputs):
            values[number] = stacks.each(stack)
            if program.layouts[number].memory in program.exact:
                values[number] = self._laid_out(stacks, values[number], program.layouts[number], copy=True)
        copies: dict[int, Tensor] = {}
        for number, tensor in self.outside.items():
            layout = program.layouts[number]
            if layout.memory in program.written:
                if layout.memory not in copies:
                    whole = tensor.new_empty(0).set_(tensor.untyped_storage())
                    copies[layout.memory] = whole.repeat(stacks.size if layout.memory in program.own else 1, 1)
                rows = copies[layout.memory]
                tensor = rows.as_strided((len(rows), *layout.shape), (rows.shape[1], *layout.stride), layout.offset)
                tensor = stacks.each(tensor) if layout.memory in program.own else tensor[0]
            values[number] = tensor
        return values

    def _call(self, stacks: Stacks, step: Instruction, values: list[Any]) -> None:
        args, kwargs = step.args.copy(), step.kwargs
        if step.nested:
            args, kwargs = _filled(args, values), dict(zip(kwargs, _filled(kwargs.values(), values), strict=True))
        else:
            for place, number in step.slots:
                args[place] = values[number]
        if self.strays is not None and step.own and (in_range := range_rule(step.op)) is not None:
            pairs = zip(flat_results(args), flat_results(args := list(in_range(*args))), strict=True)
            self.strays += [stacks.stack(given != bounded).any() for given, bounded in pairs if given is not bounded]
        if not step.own:
            result = step.op(*args, **kwargs)
        else:
            result = (
                self._own(stacks, step, args, kwargs) if step.draw is None else self._draw(stacks, step, args, kwargs)
            )
        if isinstance(result, Tensor):
            values[step.results[0]] = result  # type: ignore[index]
        else:
            for target, value in zip(step.results, flat_results(result), strict=False):
                if target is not None:
                    values[target] = value
        if step.own and step.rule is not None and step.op.namespace != "aten":  # Its shapes may follow the values.
            made = (number for number in step.results if number is not None)
            if any(values[number].shape != self.program.layouts[number].shape for number in made):
                raise RuntimeError("An operator's result has another shape than it had for the made-up sample.")
        for number in step.exact:
            if values[number] is not None:
                values[number] = self._laid_out(stacks, values[number], self.program.layouts[number], copy=False)

    def _own(self, stacks: Stacks, step: Instruction, args: list[Any], kwargs: dict[str, Any]) -> Any:
        op = step.op
        if op is batch_mean:
            return stacks.stack(args[0]).mean(0)
        if step.rule is not None:
            if op.namespace != "aten":
                return stacks.one_at_a_time(op, *args, **kwargs, around=self.isolated)
            if (result := step.rule(stacks, op, *args, **kwargs)) is not NotImplemented:
                return result
        try:
            return op(*args, **kwargs)
        except RuntimeError as error:  # Some batching rules take only some arguments.
            if isinstance(error, torch.OutOfMemoryError) or not hasattr(op, "namespace") or op.is_view:
                raise
            return stacks.one_at_a_time(op, *args, **kwargs)

    def _draw(self, stacks: Stacks, step: Instruction, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """A block that is computed again, under activation checkpointing, must draw what it drew before."""
        key = step.draw, step.op, *(self.program.layouts[n].shape for n in step.results if n is not None)
        if key in self.draws:
            kept = [stacks.each(stack if stack is None else stack.clone()) for stack in self.draws[key]]
            written = next(_torch.written_tensors(step.op, args, kwargs), None)
            return kept if written is None else written.copy_(kept[0])
        device: Any = step.draw[0]  # type: ignore[index]
        generator = torch if device.type == "cpu" else torch.get_device_module(device)
        where = () if device.type == "cpu" else (device,)
        with ExitStack() as stack:
            if step.draw in self._states:
                stack.callback(_outside, generator.set_rng_state, _outside(generator.get_rng_state, *where), *where)
                _outside(generator.set_rng_state, self._states[step.draw], *where)
            elif step.draw in self.program.repeated:
                self._states[step.draw] = _outside(generator.get_rng_state, *where)
            result = self._own(stacks, step, args, kwargs)
        if step.keeps_draw:
            kept = [stacks.stack(each).clone() if isinstance(each, Tensor) else None for each in flat_results(result)]
            self.draws = self.draws | {key: kept}
        return result

    def _laid_out(self, stacks: Stacks, value: Tensor, layout: Layout, *, copy: bool) -> Tensor:
        """Each sample's own memory, in which every recorded view is what it was."""
        stack, size = stacks.stack(value), self.program.sizes[layout.memory] // layout.dtype.itemsize
        shape, strides = (stacks.size, *layout.shape), (size, *layout.stride)
        fits = all(n == 1 or now == due for n, now, due in zip(shape, stack.stride(), strides, strict=True))
        if copy or not (fits and _torch.is_batched(value) and stack.storage_offset() == layout.offset):
            stack = stack.new_empty(stacks.size * size).as_strided(shape, strides, layout.offset).copy_(stack)
        return stacks.each(stack if stack.stride() == strides else stack.as_strided(shape, strides))

    def _form(self, stacks: Stacks, name: str, values: list[Any]) -> Form:
        terms = self.program.terms[name]
        operands = [[stacks.stack(values[number]) for number in term.slots] for term in terms]
        if len(terms) == 1 and terms[0].is_dense:
            return form_of(terms, [terms[0].make(*operands[0])], self.program.shapes[name])
        with _torch.outside_vmap(), full_precision(self.device):
            forms = [term.make(*each) for term, each in zip(terms, operands, strict=True)]
            return form_of(terms, forms, self.program.shapes[name])


def _outside(function: Callable[..., Any], *args: Any) -> Any:
    with _torch.outside_vmap():
        return function(*args)


def _filled(template: Any, values: list[Any]) -> list[Any]:
    fill = partial(_filled, values=values)
    return [values[v.number] if type(v) is Slot else fill(v) if type(v) is list else v for v in template]
