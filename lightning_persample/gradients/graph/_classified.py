"""One forward pass's autograd graph, with each node marked as depending on the batch or not."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from torch import Tensor

from lightning_persample.gradients.graph._forward import Forward
from lightning_persample.gradients.graph._grad_samplers import Call
from lightning_persample.gradients.graph._layout import Layout, Strided
from lightning_persample.gradients.graph._rules import Rule, rule_for
from lightning_persample.gradients.graph._walk import Edge, Graph, Node, shape_at

Layouts = tuple[Layout | None, ...]  # One for each output of a node; `None` where there is no sample axis.


@dataclass(eq=False)
class ParameterUse:
    """A place in the graph whose gradient is needed, sample by sample."""

    key: int
    node: Node
    edges: tuple[Edge, ...]  # Where the gradient is.
    shared: tuple[tuple[int, Edge], ...] = ()  # Its shared inputs, each with its slot.
    call: Call | None = None  # Set if this is the output of a module with a grad sampler.
    slot: int = 0  # For a term: which input of the reducing node it is.
    layouts: Layouts = ()
    rules: dict[int, Rule | None] = field(default_factory=dict)  # By slot.
    axis: Strided | None = None  # Of the first output, if its rows are in a fixed order.
    reads: tuple[str, ...] | None = None  # The saved values that its rules need, if it can join a group of like uses.
    memo: dict[str, Any] = field(default_factory=dict)  # Shared with this use in later graphs of the same sizes.

    def arrange(self, layouts: Layouts, count: int) -> None:
        """Choose the rules, given where the samples lie."""
        self.layouts, first = layouts, layouts[0]
        self.axis = first.fit(shape_at(self.edges[0]), count) if first and not first.scattered else None
        self.rules = {slot: rule_for(self.node, slot, first) for slot, _ in self.shared}
        each = [rule.reads for rule in self.rules.values() if rule and rule.reads is not None]
        alike = all(layout in (first, None) for layout in layouts)
        self.reads = tuple(dict.fromkeys(chain(*each))) if alike and 0 < len(each) == len(self.rules) else None


@dataclass
class ClassifiedGraph:
    """The graph's nodes as shared or batched, with the places where the two meet."""

    forward: Forward
    loss: Tensor
    graph: Graph
    names: dict[Node, str] = field(default_factory=dict)  # The trainable parameters' nodes.
    shared: dict[Node, int] = field(default_factory=dict)  # With their keys.
    shared_shapes: set[tuple[int, bool]] = field(default_factory=set)
    batched: set[Node] = field(default_factory=set)
    frontier: set[Node] = field(default_factory=set)  # Batched nodes with no batched input.
    uses: list[ParameterUse] = field(default_factory=list)  # The calls of modules with grad samplers come first.
    terms: list[ParameterUse] = field(default_factory=list)  # Where the loss reduces a batched tensor to a scalar.
    features: set[Hashable] = field(default_factory=set)
    used_once: set[str] = field(default_factory=set)  # The parameters that reach just one input of one operation.
    tables: set[str] = field(default_factory=set)  # The parameters whose rows are looked up.
    scattered: bool = False  # Whether some use has its rows in no fixed order.

    def reached(self, node: Node) -> dict[str, Node]:
        """The parameters behind a shared node."""
        seen, stack = {node}, [node]
        while stack:
            children = {child for child, _ in self.graph[stack.pop()] if child in self.shared} - seen
            seen |= children
            stack += children
        return {self.names[node]: node for node in seen if node in self.names}

    def parameters_of(self, use: ParameterUse) -> set[str]:
        if use.call is None:
            return {name for _, (node, _) in use.shared for name in self.reached(node)}
        own = set(use.call.module.parameters())
        return {name for name, parameter in self.forward.parameters.items() if parameter in own}

    def scalar_nodes(self) -> list[Node]:
        """The batched nodes between the loss and its terms."""
        found, stack = {}, list(self.graph)[-1:]
        while stack:
            node = stack.pop()
            if node in self.batched and node not in found and not shape_at((node, 0)):
                found[node] = True
                stack += [child for child, _ in self.graph[node]]
        return list(found)
