"""Walking an autograd graph."""

from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

Node = Any  # torch.autograd.graph.Node, whose saved values no type stub lists.

_DEEP, _STAGE = 5_000, 128


def nodes_behind(output: Tensor) -> list[Node]:
    """Each node behind `output`, those nearest to it first. Linear in time, and not recursive."""
    if not output.requires_grad:
        return []
    nodes: list[Node] = [output.grad_fn or get_gradient_edge(output).node]
    seen = {None, *nodes}
    for node in nodes:
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    if len(nodes) > _DEEP:
        _let_go_in_stages(nodes[::-1])
    return nodes


def _let_go_in_stages(nodes: list[Node]) -> None:
    """torch frees nodes that Python has seen recursively, which overflows the stack on a deep graph.

    Python frees nested lists without recursing deeply, so let lists hold the last references.
    """
    for i in range(_STAGE, len(nodes), _STAGE):
        nodes[i].metadata[__name__] = nodes[i - _STAGE : i]


def has_custom_function(nodes: list[Node]) -> bool:
    """Whether the backward pass of one of these runs Python."""
    return any(issubclass(kind, BackwardCFunction) for kind in set(map(type, nodes)))


def leaf_of(node: Node) -> Tensor | None:
    """The tensor whose gradient this node accumulates, if it is such a node."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def graph_parameters(output: Tensor, *, include_leaves: bool = False) -> list[Tensor]:
    """The distinct trainable parameters that `output` was computed from.

    With `include_leaves`, every leaf that requires a gradient counts, whether or not it is an `nn.Parameter`.
    """
    if not isinstance(output, Tensor):
        raise TypeError(f"output must be a tensor, found {type(output).__name__}. Pass a result of the model.")
    found = (leaf_of(node) for node in reversed(nodes_behind(output)))
    return [leaf for leaf in found if leaf is not None and (include_leaves or isinstance(leaf, nn.Parameter))]


def count_parameters(output_or_module: Tensor | nn.Module, *, include_leaves: bool = False) -> int:
    """The number of trainable elements behind a tensor, or in a module. Tied weights count once.

    Examples:
        >>> count_parameters(nn.Linear(7, 5))
        40
    """
    if isinstance(output_or_module, nn.Module):
        return sum(parameter.numel() for parameter in output_or_module.parameters() if parameter.requires_grad)
    return sum(leaf.numel() for leaf in graph_parameters(output_or_module, include_leaves=include_leaves))
