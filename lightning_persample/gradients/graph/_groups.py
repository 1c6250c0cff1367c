"""Applying a rule once to many small parameter uses of one shape.

A transformer repeats a few kinds of layer many times, and a recurrent layer repeats one use at every step. Where their
tensors are small, the time goes into calling operations and not into arithmetic. So such uses wait, and their tensors
are then joined along the axis of the samples. `K` different layers become one layer with `K * B` samples, and `K` uses
of one parameter become one use with `K` times the rows a sample.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_persample.gradients.graph._classified import ParameterUse
from lightning_persample.gradients.graph._layout import Strided
from lightning_persample.gradients.graph._rules import Operands
from lightning_persample.gradients.graph._saved_values import SavedValues
from lightning_persample.gradients.graph._to_parameters import Destination, ToParameters
from lightning_persample.gradients.graph._views import follows_from_the_wiring
from lightning_persample.gradients.graph._walk import kind, shape_at

Grads = Sequence[Tensor | None]

# The elements of a use's tensors up to which copying them costs less than the calls that it saves.
_SMALL_ON_A_CPU, _SMALL_ON_A_DEVICE = 2**15, 2**21
_MOST_WAITING = 32  # Times that many elements, since a use that waits keeps its tensors alive.


@dataclass
class _Group:
    axis: Strided
    size: int  # The elements of each use's tensors.
    distinct: bool  # Whether each use has its own parameters. Otherwise all have the same.
    uses: list[ParameterUse] = field(default_factory=list)
    operands: list[list[Any]] = field(default_factory=list)  # For each use: its gradients, then its saved values.
    destinations: list[list[Destination]] = field(default_factory=list)  # For each use: one for each shared input.


class UseGroups:
    """The uses of one backward pass that are waiting for others like them."""

    def __init__(self, to_parameters: ToParameters, saved: SavedValues) -> None:
        self._to_parameters = to_parameters
        self._saved = saved
        self._groups: dict[Hashable, _Group] = {}
        self._waiting = 0

    def take(self, use: ParameterUse, grads: Grads) -> bool:
        """Keep this use for later, or return False if it has to be handled alone."""
        axis, grad = use.axis, grads[0]
        if use.reads is None or axis is None or grad is None:
            return False
        limit = _SMALL_ON_A_CPU if grad.is_cpu else _SMALL_ON_A_DEVICE
        if grad.numel() > limit:
            return False
        node, saved = use.node, self._saved.get
        operands = [*grads, *[saved(node, name) for name in use.reads]]
        likeness, destinations = use.memo.get("likeness") or self._likeness(use, axis)
        key = (
            likeness,
            grad.device,
            *[(each.shape, each.dtype) if isinstance(each, Tensor) else each for each in operands],
        )
        if (group := self._groups.get(key)) is None:
            shapes = [each.shape for each in operands if isinstance(each, Tensor)]
            size = sum(shape.numel() for shape in shapes)
            broadcast = any(len(shape) != grad.ndim or shape[axis.dim] != grad.shape[axis.dim] for shape in shapes)
            if broadcast or size > 2 * limit:
                return False
            group = self._groups[key] = _Group(axis, size, all(each.only_use for each in destinations))
        group.uses.append(use)
        group.operands.append(operands)
        group.destinations.append(destinations)
        self._waiting += group.size
        if self._waiting > _MOST_WAITING * limit:
            self.flush()
        return True

    def _likeness(self, use: ParameterUse, axis: Strided) -> tuple[Hashable, list[Destination]]:
        """What the uses of a group have in common besides their operands' shapes, and this one's destinations."""
        destinations = [self._to_parameters.destination(edge) for _, edge in use.shared]
        distinct = all(each.only_use for each in destinations)
        inputs = [(each.steps, each.shape, None if distinct else each.base) for each in destinations]
        found = (kind(use.node), axis.dim, axis.outer, *use.rules, *inputs), destinations
        if all(isinstance(each.base, str) and follows_from_the_wiring(each.steps) for each in destinations):
            use.memo["likeness"] = found
        return found

    def flush(self) -> None:
        """Apply the rules to all that is waiting."""
        self._waiting = 0
        while self._groups:
            self._apply(self._groups.pop(next(iter(self._groups))))

    def _apply(self, group: _Group) -> None:
        use, (dim, count, outer, inner), size = group.uses[0], group.axis.sizes, len(group.operands)
        joined = [
            _joined(each, dim, outer if group.distinct else 1) if isinstance(each[0], Tensor) else each[0]
            for each in zip(*group.operands, strict=True)
        ]
        group.operands.clear()
        axis = Strided(dim, size * count, outer, inner) if group.distinct else Strided(dim, count, size * outer, inner)
        grads = joined[: len(use.edges)]
        saved = dict(zip(use.reads or (), joined[len(use.edges) :], strict=True))
        how = f"rule for {kind(use.node)}"
        for index, (slot, edge) in enumerate(use.shared):
            rule, destinations = use.rules[slot], [each[index] for each in group.destinations]
            assert rule is not None
            form = rule.function(Operands(saved.__getitem__, slot, shape_at(edge), grads[0], axis, grads))
            if group.distinct and size > 1:
                self._to_parameters.add_each((each.shared[index][1] for each in group.uses), destinations, form, how)
            else:
                self._to_parameters.place(edge, destinations[0], form, how)


def _joined(tensors: Sequence[Tensor], dim: int, outer: int) -> Tensor:
    """Concatenate along `dim`, which is `[outer, rest]` in each tensor and becomes `[outer, len(tensors), rest]`."""
    if len(tensors) == 1:
        return tensors[0]
    joined = torch.cat(tuple(tensors), dim)
    if outer == 1:
        return joined
    return joined.unflatten(dim, (len(tensors), outer, -1)).transpose(dim, dim + 1).flatten(dim, dim + 2)
