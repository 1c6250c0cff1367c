"""Classifying an autograd graph: which nodes depend on the batch, and where parameters enter.

A node is *batched* if its shape grows with the batch or it has a batched input. Otherwise it is *shared*: a parameter,
or something computed from parameters alone. A *parameter use* is a batched node with a shared input. One graph cannot
show what grows, so a plan remembers what probes found, keyed by structure and not by size or position.
"""

from collections import Counter
from collections.abc import Callable, Hashable

from lightning_persample import _torch
from lightning_persample.gradients._errors import Unplanned, Unsupported
from lightning_persample.gradients.graph._classified import ClassifiedGraph, Layouts, ParameterUse
from lightning_persample.gradients.graph._forward import Forward
from lightning_persample.gradients.graph._replay import Replay, wiring_of
from lightning_persample.gradients.graph._walk import Graph, Node, kind, shape_at, walk

MEAN_LOSSES = ("NllLossBackward0", "NllLoss2DBackward0")
_BATCHED, _CONSTANT = -1, -2
_COME_AND_GO = frozenset(f"{name}Backward0" for name in ("View", "UnsafeView", "Clone", "Alias", "ToCopy"))
_LOOKUPS = ("EmbeddingBackward0", "EmbeddingBagBackward0", "IndexBackward0", "IndexSelectBackward0")
_MOST_STRUCTURES = 128
_MANY_USES = 4  # An unrolled loop of any further length is nothing new.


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
        self.replays: dict[Hashable, Replay] = {}  # By wiring. Whoever changes the above clears this.

    def read(self, forward: Forward) -> ClassifiedGraph:
        """Classify a graph by what is known. Raises `Unplanned` if that is not enough.

        The work is done once for each way that a graph is wired, and replayed on later graphs.
        """
        assert forward.loss is not None
        graph = walk(forward.loss)
        if forward.calls:
            return self._read_afresh(forward, graph)
        wiring = wiring_of(graph, forward.parameters)
        if (replay := self.replays.get(wiring)) and (classified := replay.on(forward, graph, self._arrange)):
            return classified
        classified = self._read_afresh(forward, graph)
        if len(self.replays) >= _MOST_STRUCTURES:
            del self.replays[next(iter(self.replays))]
        self.replays[wiring] = Replay(classified)
        return classified

    def _read_afresh(self, forward: Forward, graph: Graph) -> ClassifiedGraph:
        seen: Counter[int] = Counter()

        def grows(key: int, node: Node) -> bool:
            known = self.grows.get(key, ())
            seen[key] += 1
            if len(known) != 1 and seen[key] > len(known):
                raise Unplanned
            return known[0] if len(known) == 1 else known[seen[key] - 1]

        classified = self.classify(forward, grows, all_terms=self.traced, graph=graph)
        miscounted = any(len(self.grows[key]) not in (1, count) for key, count in seen.items())
        if miscounted or not classified.shared_shapes <= self.shared_shapes:
            raise Unplanned
        self._arrange(classified)
        for key, alike in by_key(classified.uses + classified.terms).items():
            classified.features.add((key, min(len(alike), _MANY_USES)))
        reached = [(use, classified.reached(node)) for use in classified.uses for _, (node, _) in use.shared]
        if not forward.calls:
            counts = Counter(name for _, names in reached for name in names)
            classified.used_once = {name for name, count in counts.items() if count == 1}
        classified.tables = {name for use, names in reached if kind(use.node) in _LOOKUPS for name in names}
        return classified

    def _arrange(self, classified: ClassifiedGraph) -> None:
        count = classified.forward.count
        for key, alike in by_key(classified.uses + classified.terms).items():
            fitting = self.fitting(key, alike, count)
            if fitting is None:
                raise Unplanned
            for i, use in enumerate(alike):
                use.arrange(fitting[i % len(fitting)], count)
        classified.scattered = any(layout and layout.scattered for use in classified.uses for layout in use.layouts)

    def fitting(self, key: int, alike: list[ParameterUse], count: int) -> tuple[Layouts, ...] | None:
        """The known layouts, if any, that can hold for all these uses of a key."""
        for known in self.layouts.get(key, ()):
            if len(known) in (1, len(alike)) and all(
                layout is None or layout.scattered or layout.fit(shape_at(edge), count)
                for i, use in enumerate(alike)
                for layout, edge in zip(known[i % len(known)], use.edges, strict=True)
            ):
                return known
        return None

    def classify(
        self, forward: Forward, grows: Callable[[int, Node], bool], *, all_terms: bool, graph: Graph | None = None
    ) -> ClassifiedGraph:
        """Classify a graph, asking `grows` about each node whose inputs are all shared."""
        assert forward.loss is not None
        classified = ClassifiedGraph(forward, forward.loss, graph or walk(forward.loss), features=set(forward.features))
        names = {id(parameter): name for name, parameter in forward.parameters.items()}
        shared, batched, means = classified.shared, classified.batched, []
        for node, edges in classified.graph.items():
            name = kind(node)
            if name == "AccumulateGrad":
                if id(node.variable) in names:
                    classified.names[node] = names[id(node.variable)]
                    shared[node] = self._key(classified.names[node])
                continue
            if name not in _COME_AND_GO:
                # Not the overload's number: under a dispatch mode, as in a check, some operations take another.
                classified.features.add(name.rstrip("0123456789"))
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
                    classified.shared_shapes.add((key, shape[:1] == (1,)))
                    shared[node] = key
                    continue
                classified.frontier.add(node)
            batched.add(node)
            if name in MEAN_LOSSES:
                means.append(node)
            if max(inputs) >= 0:
                outputs = _torch.outputs_of(node)
                key = self._key(("use", name, inputs, len(outputs), len(outputs[0].shape)))
                slots = tuple([(slot, edge) for slot, edge in enumerate(edges) if inputs[slot] >= 0])
                classified.uses.append(ParameterUse(key, node, tuple([(node, k) for k in range(len(outputs))]), slots))
        classified.uses[:0] = [
            ParameterUse(
                self._key(("call", call.path, len(shape_at(call.output)))), call.output[0], (call.output,), call=call
            )
            for call in forward.calls
            if call.output[0] in batched
        ]
        for node in dict.fromkeys(means + (classified.scalar_nodes() if all_terms else [])):
            for slot, edge in enumerate(classified.graph[node]):
                if edge[0] in batched and shape_at(edge) and not shape_at((node, 0)):
                    key = self._key(("term", kind(node), slot, len(shape_at(edge))))
                    classified.terms.append(ParameterUse(key, node, (edge,), slot=slot))
        return classified

    def _key(self, structure: Hashable) -> int:
        return self.keys.setdefault(structure, len(self.keys))


def by_key(alike: list[ParameterUse]) -> dict[int, list[ParameterUse]]:
    groups: dict[int, list[ParameterUse]] = {}
    for use in alike:
        groups.setdefault(use.key, []).append(use)
    return groups
