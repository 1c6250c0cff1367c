"""Walking an autograd graph."""

from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

Node = Any  # torch.autograd.graph.Node, whose saved values no type stub lists.
Edge = tuple[Node, int]  # A node, and which output of its forward operation is meant.
Graph = dict[Node, tuple[Edge, ...]]

_DEEP, _STAGE = 5_000, 128


def walk(output: Tensor) -> Graph:
    """Each node behind `output` with the edges to its inputs, inputs first. Linear in time, and not recursive."""
    graph: Graph = {}
    if not output.requires_grad:
        return graph
    root: Node = get_gradient_edge(output).node
    seen = {None, root}
    edges = root.next_functions
    stack: list[tuple[Node, Any, Any]] = [(root, edges, iter(edges))]
    while stack:
        node, edges, remaining = stack[-1]
        for child, _ in remaining:
            if child not in seen:
                seen.add(child)
                edges = child.next_functions
                stack.append((child, edges, iter(edges)))
                break
        else:
            graph[node] = edges
            stack.pop()
    if len(graph) > _DEEP:
        _let_go_in_stages(list(graph))
    return graph


def _let_go_in_stages(nodes: list[Node]) -> None:
    """torch frees nodes that Python has seen recursively, which overflows the stack on a deep graph.

    Python frees nested lists without recursing deeply, so let lists hold the last references.
    """
    for i in range(_STAGE, len(nodes), _STAGE):
        nodes[i].metadata[__name__] = nodes[i - _STAGE : i]


def leaf_of(node: Node) -> Tensor | None:
    """The tensor whose gradient this node accumulates, if it is such a node."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def graph_parameters(output: Tensor, *, include_leaves: bool = False) -> list[Tensor]:
    """The distinct trainable parameters that `output` was computed from.

    With `include_leaves`, every leaf that requires a gradient counts, whether or not it is an `nn.Parameter`.
    """
    if not isinstance(output, Tensor):
        raise TypeError(f"output must be a tensor, found {type(output).__name__}. Pass a result of the model.")
    found = (leaf_of(node) for node in walk(output))
    return [leaf for leaf in found if leaf is not None and (include_leaves or isinstance(leaf, nn.Parameter))]


def count_parameters(output_or_module: Tensor | nn.Module, *, include_leaves: bool = False) -> int:
    """The number of trainable elements behind a tensor, or in a module. Tied weights count once.

    >>> count_parameters(nn.Linear(7, 5))
    40
    """
    if isinstance(output_or_module, nn.Module):
        return sum(parameter.numel() for parameter in output_or_module.parameters() if parameter.requires_grad)
    return sum(leaf.numel() for leaf in graph_parameters(output_or_module, include_leaves=include_leaves))
