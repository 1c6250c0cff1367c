"""Turning the gradient at a parameter use into forms: by a rule, or else by the general path."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_persample import _torch
from lightning_persample.gradients._errors import Unsupported
from lightning_persample.gradients.forms._basic import Dense, Form
from lightning_persample.gradients.forms._precision import wide
from lightning_persample.gradients.graph._classified import ParameterUse
from lightning_persample.gradients.graph._layout import Axis, scaled_rows
from lightning_persample.gradients.graph._rules import Operands
from lightning_persample.gradients.graph._saved_values import SavedValues
from lightning_persample.gradients.graph._walk import Edge, Node, kind, shape_at

Slots = Sequence[tuple[int, Edge]]
Found = tuple[Edge, Form, str]  # A shared input, its form, and how that was obtained.


def by_rules(
    use: ParameterUse, slots: Slots, grads: Sequence[Tensor | None], axes: Sequence[Axis | None], saved: SavedValues
) -> tuple[list[Found], Slots]:
    """The forms that rules give, and the inputs that no rule covers."""
    found, left = [], []
    grad, axis = grads[0], axes[0]
    for slot, edge in slots:
        rule = use.rules.get(slot)
        if rule is None or grad is None or axis is None:
            left.append((slot, edge))
        else:
            form = rule.function(Operands(partial(saved.get, use.node), slot, shape_at(edge), grad, axis, grads))
            found.append((edge, form, f"rule for {kind(use.node)}"))
    return found, left


def input_gradients(node: Node, slots: Slots, grads: Sequence[Tensor | None]) -> list[Tensor]:
    """Call a node by hand. Inside a backward pass it would skip the shared inputs, so call this only outside one."""
    filled = [
        torch.zeros(output.shape, dtype=output.dtype, device=output.device) if grad is None else grad
        for grad, output in zip(grads, _torch.outputs_of(node), strict=True)
    ]
    results: Any
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        # A custom Function answers for all its arguments, but has edges only for those that are tensors.
        answers = node.apply(*filled)
        answers = answers if isinstance(answers, (tuple, list)) else (answers,)
        needed = iter([answer for answer, needs in zip(answers, node.needs_input_grad, strict=False) if needs])
        results = [None if child is None else next(needed) for child, _ in node.next_functions]
    else:
        results = node(*filled)
        results = results if isinstance(results, tuple) else [results]
    return [
        wide(filled[0]).new_zeros(shape_at(edge)) if results[slot] is None else _as_dense(results[slot], shape_at(edge))
        for slot, edge in slots
    ]


def _as_dense(gradient: Tensor, shape: tuple[int, ...]) -> Tensor:
    return wide(gradient.to_dense()).sum_to_size(shape) if shape else wide(gradient).sum()


def by_general_path(
    use: ParameterUse, slots: Slots, grads: Sequence[Tensor | None], axes: Sequence[Axis | None]
) -> list[Found]:
    """Exact for any node: call it once a sample, with the other samples' rows zeroed."""
    if any(axis is None and grad is not None for grad, axis in zip(grads, axes, strict=True)):
        raise Unsupported(
            f"{kind(use.node)} has an output that is summed over the batch",
            "Keep each sample's computation apart from the others' until the loss.",
        )
    count = next(axis.count for axis in axes if axis)
    like = next(grad for grad in grads if grad is not None)
    dense = [wide(like.new_empty(0)).new_empty(count, *shape_at(edge)) for _, edge in slots]
    for i, mask in enumerate(torch.eye(count, count + 1, dtype=like.dtype, device=like.device)):
        own = [
            None if grad is None or axis is None else scaled_rows(grad, axis, mask)
            for grad, axis in zip(grads, axes, strict=True)
        ]
        for values, gradient in zip(dense, input_gradients(use.node, slots, own), strict=True):
            values[i] = gradient
    how = f"general path: no rule covers this {kind(use.node)}"
    return [(edge, Dense(values), how) for (_, edge), values in zip(slots, dense, strict=True)]


def forms_of(
    use: ParameterUse, grads: Sequence[Tensor | None], axes: Sequence[Axis | None], saved: SavedValues
) -> list[Found]:
    """All of a use's forms, outside a backward pass."""
    found, left = by_rules(use, use.shared, grads, axes, saved)
    return found + (by_general_path(use, left, grads, axes) if left else [])
