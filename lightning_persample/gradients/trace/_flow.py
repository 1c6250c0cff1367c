"""Following each sample's data through every operator that runs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_persample import _torch
from lightning_persample.gradients.trace import _indexing  # noqa: F401  (It registers its rules.)
from lightning_persample.gradients.trace._findings import Finding, Kind, calling_place
from lightning_persample.gradients.trace._labels import (
    FINDINGS,
    FIRST_FINDING,
    LOOSE_DRAW,
    OWN_DRAW,
    OWNER,
    POOLED,
    Labels,
    Words,
    along,
    compact,
    joined,
    owner_words,
    several,
)
from lightning_persample.gradients.trace._rules import Meeting, Operation, bits, everything, rule_for

_LINEAR = frozenset("add sub rsub neg sum mean _to_copy clone copy cat stack select_backward".split())
_KINDS = {
    Meeting.SUM: Kind.SUM,
    Meeting.POOL: Kind.FUNCTION_OF_SUMS,
    Meeting.MIX: Kind.MIX,
    Meeting.UNSURE: Kind.UNDECIDED,
}
# When the bits run out, each kind, with a gradient and without, still has one of its own.
_SPARE_BITS = [(Kind.MIX, True), *((kind, False) for kind in (*_KINDS.values(), Kind.STATISTIC, Kind.SHARED_DRAW))]


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


class Flow(_torch.DispatchMode):
    """Labels the result of each operator from its inputs, and notes a finding wherever samples meet.

    A finding is a bit in the labels, so it counts only if it reaches the loss. `function` is the name by which the
    user called the operators that are running. `read` tells whether one of them has handed data to Python.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count
        self.labels = Labels()
        self.function: str | None = None
        self.read = False
        self.unwatched = False  # Whether an operator ran outside any function that Python called.
        self.loose_draws = False  # Whether a draw in no sample's shape met one sample's data.
        self.failures: list[Finding] = []  # These count wherever they lead, as the labels are lost there.
        self._bits: dict[tuple[Kind, bool, str, str], int] = {}
        self._findings: dict[int, Finding] = {}
        self._latest: tuple[tuple[int, ...], Words] = (), np.zeros((), np.int64)

    def note(self, kind: Kind, operation: str, with_gradient: bool = False, place: str | None = None) -> int:
        """The bit that stands for this finding, at the line that is running."""
        finding = Finding(kind, operation, place or calling_place(), with_gradient and kind is Kind.MIX)
        key = kind, finding.with_gradient, operation, finding.place
        if key not in self._bits:
            position = FIRST_FINDING + len(_SPARE_BITS) + len(self._bits)
            self._bits[key] = 1 << (position if position < 63 else FIRST_FINDING + _SPARE_BITS.index(key[:2]))
            self._findings[self._bits[key]] = finding
        return self._bits[key]

    def findings(self, word: int) -> list[Finding]:
        """What happened on the way to an element with this label, earliest first."""
        return [self._findings[bit] for bit in bits(word & FINDINGS)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not (func.is_view or torch.Tag.inplace_view in func.tags):
            try:
                with _torch.without_function_modes(), torch.no_grad():
                    self._follow(func, args, kwargs, result)
            except (NotImplementedError, IndexError, ValueError, KeyError, TypeError, RuntimeError) as error:
                name = f"{self.function or func}, which the trace cannot follow ({error})"
                self.failures.append(Finding(Kind.UNDECIDED, name, calling_place()))
        return result

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name, arguments = _torch.operation_name(func), _torch.named_arguments(func, args, kwargs)
        inputs = tensors_in(value for key, value in arguments.items() if key != "out")
        outputs = tensors_in([result]) or list(_torch.written_tensors(func, args, kwargs))
        totals = [joined(self.labels.read(tensor)) for tensor in inputs]
        draws = torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name
        self.unwatched |= self.function is None and any(totals) and bool(outputs)
        if not outputs:
            self.read |= any(totals) and result is not None
            return
        if name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"):
            return
        operation = Operation(func, name, arguments, inputs, outputs, self.labels, self.count)
        found = rule_for(operation)(operation) if any(totals) else np.zeros((), np.int64)
        if isinstance(found, list) and len(found) < len(outputs):
            found = everything(operation)
        each = found if isinstance(found, list) else [found] * len(outputs)
        for output, words in zip(outputs, each, strict=False):
            if not output.numel():
                continue
            words = _fitted(np.asarray(words), output, arguments.get("dim"))
            if draws:
                words = self._drawn(words, output)
            words = self._judged(operation, totals, words) if any(totals) else words
            if words.size > 1 and not joined(words) & OWN_DRAW:
                self._latest = tuple(output.shape), words & OWNER
            self.labels.write(output, words)

    def _drawn(self, words: Words, output: Tensor) -> Words:
        """Give each random draw to the sample that it seems to be for. A wrong guess can only show as sharing."""
        if (words & OWNER).any():
            return words
        shape, owners = self._latest
        if len(shape) == output.ndim and all(n == 1 or n == output.shape[a] for a, n in enumerate(owners.shape)):
            return words | owners | OWN_DRAW
        for fits in (lambda length: length == self.count), (lambda length: length % self.count == 0):
            for axis in (axis for axis, length in enumerate(output.shape) if fits(length)):
                rows = np.arange(output.shape[axis]) // (output.shape[axis] // self.count)
                return words | along(owner_words(rows), axis, output.ndim) | OWN_DRAW
        return words | LOOSE_DRAW

    def _judged(self, operation: Operation, totals: list[int], words: Words) -> Words:
        """The labels that a rule gave, with what they show turned into findings."""
        words = compact(words)
        name, total = self.function or operation.name, joined(words)
        gradient = any(tensor.requires_grad for tensor in operation.inputs)
        pooled = [tensor for tensor, each in zip(operation.inputs, totals, strict=True) if each & POOLED]
        if total & POOLED and not _is_linear(operation, pooled):
            words = words | np.where(words & POOLED, self.note(Kind.FUNCTION_OF_SUMS, name), 0)
        meets_data = any(each & OWNER and not each & OWN_DRAW for each in totals)
        if (many := several(words)).any():
            kind = _KINDS[operation.meeting]
            if total & OWN_DRAW and meets_data and operation.inputs[-1].is_floating_point():
                kind = Kind.SHARED_DRAW
            marks = self.note(kind, name, gradient) | (POOLED if kind in (Kind.SUM, Kind.FUNCTION_OF_SUMS) else 0)
            words = np.where(many, words & ~OWNER | marks, words)
        if total & POOLED and (returned := (words & OWNER != 0) & (words & POOLED != 0)).any():
            if operation.meeting is Meeting.SUM:
                words = np.where(returned, words & ~OWNER, words)
            else:
                words = np.where(returned, words & ~POOLED | self.note(Kind.STATISTIC, name), words)
        if total & LOOSE_DRAW and total & (OWNER | POOLED):
            if several(np.asarray(total)) or total & POOLED:
                words = words | np.where(words & LOOSE_DRAW, self.note(Kind.SHARED_DRAW, name), 0)
            self.loose_draws = True
            words = words & ~LOOSE_DRAW
        return words & ~OWN_DRAW if meets_data else words


def _is_linear(operation: Operation, pooled: list[Tensor]) -> bool:
    """Whether the result is still a plain sum of the samples' terms, given the inputs that are."""
    if operation.name in ("mul", "div") and len(pooled) == 1 and not operation.arguments.get("rounding_mode"):
        others = [tensor for tensor in operation.inputs if tensor is not pooled[0]]
        scaled = operation.name == "mul" or operation.inputs[0] is pooled[0]
        return scaled and not any(tensor.requires_grad for tensor in others)
    return operation.name in _LINEAR and operation.outputs[0].is_floating_point() >= pooled[0].is_floating_point()


def _fitted(words: Words, output: Tensor, reduced: Any) -> Words:
    """The labels in the output's rank."""
    if words.size == 1:
        return words.reshape((1,) * output.ndim)
    if words.ndim > output.ndim:
        words = words.squeeze(reduced if isinstance(reduced, int) else tuple(reduced))
    if np.broadcast_shapes(words.shape, output.shape) != tuple(output.shape):
        raise ValueError(f"labels of shape {words.shape} for a result of shape {tuple(output.shape)}")
    return words.reshape((1,) * (output.ndim - words.ndim) + words.shape)
