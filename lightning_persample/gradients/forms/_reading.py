"""Reading each parameter's compact form off a tape, by walking back from its gradient.

A matrix product is a `Factored` form, a lookup's backward is `Rows`, and a convolution's is `Patches`. The walk goes
through views, casts and sums. Whatever is left is `Dense`, which is always right.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_persample import _torch
from lightning_persample.gradients.forms._basic import Common, Dense, Factored, Form, Rows
from lightning_persample.gradients.forms._combined import Combined, ParameterView
from lightning_persample.gradients.forms._convolution import Patches
from lightning_persample.gradients.forms._precision import wide_dtype
from lightning_persample.gradients.recording._tape import Call, Slot, Tape, operands

aten = torch.ops.aten

_SAME = {"detach", "alias", "clone", "_to_copy"}
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "sum", "expand"}
_ZEROS = {"zeros", "new_zeros", "zeros_like"}


class Term(NamedTuple):
    """One summand of a gradient: `make`, given the stacks of `slots`, gives its form in a `window` of the parameter."""

    make: Callable[..., Form]
    slots: tuple[int, ...]
    window: ParameterView
    why: str

    @property
    def is_dense(self) -> bool:
        return self.make is _dense


class FormReader:
    """`own` says which memories differ between samples."""

    def __init__(self, tape: Tape, own: set[int]) -> None:
        self._tape, self._own = tape, own
        self._makers: dict[int, tuple[int, Call]] = {}
        self._last_write: dict[int, int] = {}
        for position, call in enumerate(tape.calls):
            self._makers.update((number, (position, call)) for number in call.results if number is not None)
            self._last_write.update(dict.fromkeys(call.written, position))

    def terms(self, gradients: list[int]) -> list[Term]:
        """The summands of a parameter's gradient, which is the sum of these slots."""
        whole = torch.empty(self._tape.layouts[gradients[0]].shape, device="meta")
        return [term for number in gradients for term in self._terms(number, whole, whole)]

    def _terms(self, number: int, window: Tensor, whole: Tensor) -> list[Term]:
        """A long recurrence adds its uses one by one, so this keeps its own stack."""
        terms, waiting = [], [(number, window)]
        while waiting:
            slot, view = waiting.pop()
            found = self._step_back(slot, view)
            if isinstance(found, list):
                waiting += reversed(found)
            else:
                terms.append(found or self._leaf(slot, view, whole))
        compact = any(term.make not in (_dense, _common) for term in terms)
        mixed = {term.make for term in terms} == {_dense, _common}
        return terms if compact or mixed else [self._leaf(number, window, whole)] if len(terms) > 1 else terms

    def _leaf(self, number: int, window: Tensor, whole: Tensor) -> Term:
        view = ParameterView.of(window)
        if self._tape.layouts[number].memory not in self._own and window.numel() == whole.numel():
            return Term(_common, (number,), view, "does not depend on the sample")
        call = self._makers.get(number, (0, None))[1]
        return Term(_dense, (number,), view, f"from {_name(call.op) if call else 'the batch'}")

    def _step_back(self, number: int, window: Tensor) -> Term | list[tuple[int, Tensor]] | None:
        """The slot's own term, or the slots that add up to it, each with its window. None if it is neither."""
        position, call = self._makers.get(number, (0, None))
        layouts = self._tape.layouts
        if call is None or layouts[number].memory not in self._own or not window.numel():
            return None
        if any(self._last_write.get(layouts[each].memory, -1) >= position for each in (number, *operands(call))):
            return None
        name, args = _name(call.op), call.args
        first = args[0].number if args and type(args[0]) is Slot else None
        shape = () if first is None else layouts[first].shape
        if name in _SAME and first is not None:
            devices = {self._tape.devices[layouts[each].memory] for each in (first, number)}
            same_kind = layouts[first].dtype.is_floating_point and len(devices) == 1
            return [(first, window)] if same_kind else None
        if name in _RESHAPES and first is not None and torch.Size(shape).numel() == window.numel():
            return None if call.op is aten.view.dtype or (view := _viewed(window, shape)) is None else [(first, view)]
        if (parts := self._parts(name, call, first, window)) is not None:
            return parts
        return self._product(name, call, number, window)

    def _parts(self, name: str, call: Call, first: Any, window: Tensor) -> list[tuple[int, Tensor]] | None:
        args, layouts = call.args, self._tape.layouts
        if name in ("t", "transpose"):
            return [(first, call.op(window, *args[1:]))]
        if name == "permute":
            order = [axis % window.ndim for axis in args[1]]
            return [(first, window.permute(sorted(range(window.ndim), key=order.__getitem__)))]
        if call.op is aten.add.Tensor and not call.kwargs:
            alike = all(type(each) is Slot and layouts[each.number].shape == window.shape for each in args)
            return [(each.number, window) for each in args] if alike else None
        if name == "slice_backward":
            return [(first, aten.slice(window, *args[2:]))]
        if name == "select_backward":
            return [(first, window.select(*args[2:]))]
        if name in ("cat", "stack") and all(layouts[each.number].shape != (0,) for each in args[0]):
            axis = args[1] if len(args) > 1 else 0
            sizes = [layouts[each.number].shape[axis] for each in args[0]] if name == "cat" else None
            views = window.unbind(axis) if sizes is None else window.split(sizes, axis)
            return [(each.number, view) for each, view in zip(args[0], views, strict=True) if not self._is_zero(each)]
        return None

    def _product(self, name: str, call: Call, number: int, window: Tensor) -> Term | None:
        args, layouts, why = call.args, self._tape.layouts, f"from {name}"
        if layouts[number].dtype.is_complex:
            return None
        if call.op in (aten.mm.default, aten.bmm.default):
            window = window if window.ndim == 3 else window[None]
            flipped = window.stride(1) < window.stride(2)
            view = ParameterView.of(window.mT if flipped else window)
            return Term(partial(_factored, flipped), (args[0].number, args[1].number), view, why)
        if name == "convolution_backward" and call.results[1] == number:
            stride, padding, dilation = (tuple(each) * ((window.ndim - 2) // len(each)) for each in args[4:7])
            pair = (args[1].number, args[0].number) if args[7] else (args[0].number, args[1].number)
            make = partial(_patches, tuple(window.shape[2:]), stride, padding, dilation, args[9])
            return Term(make, pair, ParameterView.of(window), why)
        lookup = None
        if name == "embedding_dense_backward" and not args[4]:
            lookup = args[1], args[0], args[3]
        elif name == "index_add" and args[1] == 0 and not call.kwargs and self._is_zero(args[0]):
            lookup = args[2], args[3], -1
        elif name == "index_put" and args[3:] == [True] and len(args[1]) == 1 and self._is_zero(args[0]):
            index, values = layouts[args[1][0].number], layouts[args[2].number]
            whole_rows = index.dtype == torch.long and values.shape == (*index.shape, *window.shape[1:])
            lookup = (args[1][0], args[2], -1) if whole_rows else None
        if lookup is None or (table := _viewed(window, (len(window), window.numel() // len(window)))) is None:
            return None
        return Term(
            partial(_rows, len(table), lookup[2]), (lookup[0].number, lookup[1].number), ParameterView.of(table), why
        )

    def _is_zero(self, operand: Slot) -> bool:
        call = self._makers.get(operand.number, (0, None))[1]
        written = self._tape.layouts[operand.number].memory in self._last_write
        return call is not None and _name(call.op) in _ZEROS and not written


def _name(op: Any) -> str:
    return _torch.operation_name(op) if getattr(op, "namespace", None) == "aten" else getattr(op, "__name__", str(op))


def _viewed(window: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    try:
        return window.view(shape)
    except RuntimeError:
        return None


def _dense(values: Tensor) -> Form:
    return Dense(values)


def _common(values: Tensor) -> Form:
    return Common(values.new_ones(len(values), dtype=wide_dtype(values.dtype)), values[0])


def _factored(flipped: bool, left: Tensor, right: Tensor) -> Form:
    left, right = (left.mT, right) if left.ndim == 4 else (left.mT[:, None], right[:, None])
    return Factored(right, left) if flipped else Factored(left, right)


def _patches(kernel: Any, stride: Any, padding: Any, dilation: Any, groups: int, grads: Tensor, inputs: Tensor) -> Form:
    return Patches(grads, inputs, kernel, stride, padding, dilation, groups)


def _rows(height: int, padding: int, indices: Tensor, values: Tensor) -> Form:
    indices = indices.reshape(len(indices), -1).long()
    values = values.reshape(*indices.shape, -1)
    if padding >= 0:
        values = values.masked_fill((indices == padding)[..., None], 0)
    return Rows(indices.to(values.device) % height, values, height)


def form_of(terms: list[Term], forms: list[Form], shape: tuple[int, ...]) -> Form:
    """A parameter's gradients, given the form of each of its terms."""
    uses = [_over_the_whole(term.window, form, shape) for term, form in zip(terms, forms, strict=True)]
    if len(uses) > 1:
        return Combined(uses, shape).compact()
    window, form = uses[0][0], uses[0][1].compact_rounded()
    if window != ParameterView.whole(window.shape) or torch.Size(window.shape).numel() != torch.Size(shape).numel():
        return Combined([(window, form)], shape)
    if type(form) is Dense:
        return Dense(form.values.reshape(len(form), *shape))
    return form if form.shape == shape else Combined([(window, form)], shape)


def _over_the_whole(window: ParameterView, form: Form, shape: tuple[int, ...]) -> tuple[ParameterView, Form]:
    """A `Common` form must be in the parameter's own layout."""
    if type(form) is not Common or window == ParameterView.whole(shape):
        return window, form
    tensor = form.tensor.new_empty(shape)
    window.on(tensor).copy_(form.tensor)
    return ParameterView.whole(shape), Common(form.scales, tensor)
