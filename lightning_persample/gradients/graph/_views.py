"""Finding which elements of a parameter an operation sees, behind transposes, slices, reshapes and casts."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_persample.gradients.forms._combined import ParameterView
from lightning_persample.gradients.graph._walk import Edge, Graph, Node, kind, shape_at, signed

Step = tuple[Callable[..., Tensor], tuple[Any, ...]]  # A function of a tensor, and its further arguments.


def _reshape(node: Node, output: int) -> Step:
    return Tensor.view, (shape_at((node, output)),)


def _slice(node: Node, output: int) -> Step:
    start, end = (None if value is None else signed(value) for value in (node._saved_start, node._saved_end))
    return torch.ops.aten.slice.Tensor, (signed(node._saved_dim), start, end, node._saved_step)


def _piece(node: Node, output: int) -> Step:
    dim = signed(node._saved_dim)
    *before, length = (shape_at((node, k))[dim] for k in range(output + 1))
    return Tensor.narrow, (dim, sum(before), length)


_RESHAPES = ("View", "UnsafeView", "Unsqueeze", "Squeeze", "Expand")

# The operations that only move or cast elements, each with a way to repeat it. `None` is for those that move nothing.
_VIEWS: dict[str, Callable[[Node, int], Step] | None] = {
    **dict.fromkeys(("ToCopyBackward0", "CloneBackward0", "AliasBackward0")),
    **{f"{name}Backward{overload}": _reshape for name in _RESHAPES for overload in range(3)},
    **dict.fromkeys(("SplitBackward0", "SplitWithSizesBackward0"), _piece),
    "TBackward0": lambda node, _: (Tensor.t, ()),
    "TransposeBackward0": lambda node, _: (Tensor.transpose, (signed(node._saved_dim0), signed(node._saved_dim1))),
    "PermuteBackward0": lambda node, _: (Tensor.permute, (tuple(map(signed, node._saved_dims)),)),
    "SelectBackward0": lambda node, _: (Tensor.select, (signed(node._saved_dim), signed(node._saved_index))),
    "UnbindBackward0": lambda node, output: (Tensor.select, (signed(node._saved_dim), output)),
    "SliceBackward0": _slice,
}


class Placement(NamedTuple):
    """Where a form lies in the tensor behind a view."""

    view: ParameterView
    swapped: bool  # Whether the view is that of the form with its two factors exchanged.
    whole: bool  # Whether the view has all the tensor's elements, in their order.


def follows_from_the_wiring(steps: tuple[Step, ...]) -> bool:
    """Whether these steps are the same in every graph with the same operations, since they take no arguments."""
    return not any(arguments for _, arguments in steps)


def base_of(graph: Graph, edge: Edge) -> tuple[Edge, tuple[Step, ...]]:
    """The tensor of which `edge` is a view, and the steps that lead from it to the view."""
    steps: tuple[Step, ...] = ()
    while (name := kind(edge[0])) in _VIEWS:
        if step := _VIEWS[name]:
            steps = (step(*edge), *steps)
        edge = graph[edge[0]][0]
    return edge, steps


@lru_cache(4096)
def placement(
    base: tuple[int, ...], steps: tuple[Step, ...], shape: tuple[int, ...], factored: bool
) -> Placement | None:
    """Repeat the steps on a tensor without data, to place a form of this `shape`. `None` if they copy or expand."""
    view = torch.empty(base, device="meta")
    try:
        for function, arguments in steps:
            view = function(view, *arguments)
        view = view.view(shape)
    except RuntimeError:
        return None
    swapped = factored and not view.is_contiguous() and view.stride(1) < view.stride(2)
    view = view.mT if swapped else view
    return Placement(ParameterView.of(view), swapped, view.is_contiguous() and view.numel() == torch.Size(base).numel())
