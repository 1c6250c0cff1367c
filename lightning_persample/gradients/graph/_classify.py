"""Reading a graph: which nodes are batched, where the taps are, and how the samples lie at each.

A node is *batched* if its shape grows with the batch or it has a batched input. Otherwise it is *shared*: a
parameter, or something computed from parameters alone. A *tap* is a batched node with a shared input. One graph
cannot show what grows, so a plan remembers what probes found, keyed by structure and not by size or position.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lightning_persample.gradients._errors import Unplanned, Unsupported
from lightning_persample.gradients.graph._forward import Forward
from lightning_persample.gradients.graph._grad_samplers import Call
from lightning_persample.gradients.graph._layout import Layout
from lightning_persample.gradients.graph._rules import Rule, rule_for
from lightning_persample.gradients.graph._walk import Edge, Graph, Node, kind, shape_at, walk

Layouts = tuple[Layout | None, ...]  # One for each output of a node; `None` where there is no sample axis.

MEAN_LOSSES = ("NllLossBackward0", "NllLoss2DBackward0")
_BATCHED, _CONSTANT = -1, -2
_COME_AND_GO = frozenset(f"{name}Backward0" for name in ("View", "UnsafeView", "Clone", "Alias", "ToCopy"))
_MANY_USES = 4  # An unrolled loop of any further length is nothing new.


@dataclass(eq=False)
class ParameterUse:
    """A place in the graph whose gradient is needed, sample by sample."""

    key: int
    node: Node
    edges: tuple[Edge, ...]  # Where the gradient is.
    shared: tuple[tuple[int, Edge], ...] = ()  # A tap's shared inputs, each with its slot.
    call: Call | None = None  # Set if this is the output of a module with a grad sampler.
    slot: int = 0  # For a term: which input of the reducing node it is.
    layouts: Layouts = ()
    rules: dict[int, Rule | None] = field(default_factory=dict)  # By slot.

    def arrange(self, layouts: Layouts) -> None:
        self.layouts = layouts
        self.rules = {slot: rule_for(self.node, slot, layouts[0]) for slot, _ in self.shared}


@dataclass
class ClassifiedGraph:
    """A graph, sorted out."""

    forward: Forward
    loss: Tensor
    graph: Graph
    names: dict[Node, str] = field(default_factory=dict)  # The trainable parameters' nodes.
    shared: dict[Node, int] = field(default_factory=dict)  # With their keys.
    shared_shapes: set[tuple[int, bool]] = field(default_factory=set)
    batched: set[Node] = field(default_factory=set)
    frontier: set[Node] = field(default_factory=set)  # Batched nodes with no batched input.
    taps: list[ParameterUse] = field(default_factory=list)  # The calls of modules with grad samplers come first.
    terms: list[ParameterUse] = field(default_factory=list)  # Where the loss reduces a batched tensor to a scalar.
    features: set[Hashable] = field(default_factory=set)

    def reached(self, node: Node) -> dict[str, Node]:
        """The parameters behind a shared node."""
        seen, stack = {node}, [node]
        while stack:
            children = {child for child, _ in self.graph[stack.pop()] if child in self.shared} - seen
            seen |= children
            stack += children
        return {self.names[node]: node for node in seen if node in self.names}

    def parameters_of(self, tap: ParameterUse) -> set[str]:
        if tap.call is None:
            return {name for _, (node, _) in tap.shared for name in self.reached(node)}
        own = set(tap.call.module.parameters())
        return {name for name, parameter in self.forward.parameters.items() if parameter in own}


class GraphPlan:
    """What probes have shown about a model's graphs."""

    def __init__(self) -> None:
        self.keys: dict[Hashable, int] = {}
        # For each key, one entry that holds for all its uses, or one for each use in turn.
        self.grows: dict[int, tuple[bool, ...]] = {}
        # Shared keys, with whether the first axis had length one: positions can be `[1, T]` and later `[B, T]`.
        self.shared_shapes: set[tuple[int, bool]] = set()
        self.layouts: dict[int, list[tuple[Layouts, ...]]] = {}
        self.traced = False  # Whether some rows are in no fixed order.
        self.corrections = 0  # How often a guessed layout proved wrong.

    def read(self, forward: Forward) -> ClassifiedGraph:
        """Sort out a graph by what is known. Raises `Unplanned` if that is not enough."""
        uses: Counter[int] = Counter()

        def grows(key: int, node: Node) -> bool:
            known = self.grows.get(key, ())
            uses[key] += 1
            if len(known) != 1 and uses[key] > len(known):
                raise Unplanned
            return known[0] if len(known) == 1 else known[uses[key] - 1]

        reading = self.classify(forward, grows, all_terms=self.traced)
        miscounted = any(len(self.grows[key]) not in (1, count) for key, count in uses.items())
        if miscounted or not reading.shared_shapes <= self.shared_shapes:
            raise Unplanned
        for key, sites in by_key(reading.taps + reading.terms).items():
            fitting = self.fitting(key, sites, forward.count)
            if fitting is None:
                raise Unplanned
            for i, site in enumerate(sites):
                site.arrange(fitting[i % len(fitting)])
            reading.features.add((key, min(len(sites), _MANY_USES)))
        return reading

    def fitting(self, key: int, sites: list[ParameterUse], count: int) -> tuple[Layouts, ...] | None:
        """The known layouts, if any, that can hold for all these uses of a key."""
        for known in self.layouts.get(key, ()):
            if len(known) in (1, len(sites)) and all(
                layout is None or layout.scattered or layout.fit(shape_at(edge), count)
                for i, site in enumerate(sites)
                for layout, edge in zip(known[i % len(known)], site.edges, strict=True)
            ):
                return known
        return None

    def classify(self, forward: Forward, grows: Callable[[int, Node], bool], *, all_terms: bool) -> ClassifiedGraph:
        """Sort out a graph, asking `grows` about each node whose inputs are all shared."""
        assert forward.loss is not None
        reading = ClassifiedGraph(forward, forward.loss, walk(forward.loss), features=set(forward.features))
        names = {id(parameter): name for name, parameter in forward.parameters.items()}
        shared, batched, means = reading.shared, reading.batched, []
        for node, edges in reading.graph.items():
            name = kind(node)
            if name == "AccumulateGrad":
                if id(node.variable) in names:
                    reading.names[node] = names[id(node.variable)]
                    shared[node] = self._key(reading.names[node])
                continue
            if name not in _COME_AND_GO:
                reading.features.add(name)
            if name == "CheckpointFunctionBackward":
                raise Unsupported(
                    "reentrant activation checkpointing hides parameters from the graph", "Pass use_reentrant=False."
                )
            inputs = tuple([_BATCHED if child in batched else shared.get(child, _CONSTANT) for child, _ in edges])
            if _BATCHED not in inputs:
                if max(inputs, default=_CONSTANT) < 0:
                    continue
                shape = shape_at((node, 0))
                key = self._key((name, inputs, len(shape)))
                if not grows(key, node):
                    reading.shared_shapes.add((key, shape[:1] == (1,)))
                    shared[node] = key
                    continue
                reading.frontier.add(node)
            batched.add(node)
            if name in MEAN_LOSSES:
                means.append(node)
            if max(inputs) >= 0:
                outputs = node._input_metadata
                key = self._key(("tap", name, inputs, len(outputs), len(outputs[0].shape)))
                slots = tuple([(slot, edge) for slot, edge in enumerate(edges) if inputs[slot] >= 0])
                reading.taps.append(ParameterUse(key, node, tuple([(node, k) for k in range(len(outputs))]), slots))
        reading.taps[:0] = [
            ParameterUse(
                self._key(("call", call.path, len(shape_at(call.output)))), call.output[0], (call.output,), call=call
            )
            for call in forward.calls
            if call.output[0] in batched
        ]
        for node in dict.fromkeys(means + (_scalar_nodes(reading) if all_terms else [])):
            for slot, edge in enumerate(reading.graph[node]):
                if edge[0] in batched and shape_at(edge) and not shape_at((node, 0)):
                    key = self._key(("term", kind(node), slot, len(shape_at(edge))))
                    reading.terms.append(ParameterUse(key, node, (edge,), slot=slot))
        return reading

    def _key(self, structure: Hashable) -> int:
        return self.keys.setdefault(structure, len(self.keys))


def by_key(sites: list[ParameterUse]) -> dict[int, list[ParameterUse]]:
    groups: dict[int, list[ParameterUse]] = {}
    for site in sites:
        groups.setdefault(site.key, []).append(site)
    return groups


def _scalar_nodes(reading: ClassifiedGraph) -> list[Node]:
    """The batched nodes between the loss and its terms."""
    found, stack = {}, [get_gradient_edge(reading.loss).node]
    while stack:
        node = stack.pop()
        if node in reading.batched and node not in found and not shape_at((node, 0)):
            found[node] = True
            stack += [child for child, _ in reading.graph[node]]
    return list(found)
