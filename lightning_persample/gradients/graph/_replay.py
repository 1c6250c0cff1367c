"""Laying what was worked out for one graph over the next graph that is wired the same way."""

from collections.abc import Callable, Hashable
from itertools import chain, count
from operator import itemgetter

from torch import nn

from lightning_persample import _torch
from lightning_persample.gradients.graph._classified import ClassifiedGraph, ParameterUse
from lightning_persample.gradients.graph._forward import Forward
from lightning_persample.gradients.graph._walk import Graph, Node, kind, leaf_of

_KEEP_SHAPES = ("ToCopyBackward0", "TBackward0")  # The shape of their result follows from that of their input.
_MOST_SIZES = 64


def wiring_of(graph: Graph, parameters: dict[str, nn.Parameter]) -> Hashable:
    """Equal for two graphs with the same operations, joined in the same way, on the same parameters."""
    places = dict(zip(graph, count()))
    names = {id(parameter): (name, parameter.shape) for name, parameter in parameters.items()}
    edges = list(chain.from_iterable(graph.values()))
    return (
        tuple(map(type, graph)),
        tuple(map(len, graph.values())),
        tuple(map(places.get, map(itemgetter(0), edges))),
        tuple(map(itemgetter(1), edges)),
        tuple([names.get(id(leaf_of(node))) for node, inputs in graph.items() if not inputs]),
    )


class Replay:
    """A classified graph, with each node replaced by its place in the order of `walk`. It holds no tensor."""

    def __init__(self, classified: ClassifiedGraph) -> None:
        graph = classified.graph
        places = dict(zip(graph, count()))
        self._features = classified.features - classified.forward.features
        self._shared_shapes = classified.shared_shapes
        self._used_once, self._tables = classified.used_once, classified.tables
        self._names = [places[node] for node in classified.names], list(classified.names.values())
        self._shared = [places[node] for node in classified.shared], list(classified.shared.values())
        self._batched = [places[node] for node in classified.batched]
        self._frontier = [places[node] for node in classified.frontier]
        self._uses = [(use.key, places[use.node], len(use.edges), [*dict(use.shared)]) for use in classified.uses]
        self._terms = [(term.key, places[term.node], term.slot) for term in classified.terms]

        # The wiring does not show shapes, so list the nodes whose shapes had a say.
        shared = [node for node in classified.shared if graph[node] and kind(node) not in _KEEP_SHAPES]
        ends = [*classified.scalar_nodes(), *(term.node for term in classified.terms), *list(graph)[-1:]]
        ends += [child for node in ends for child, _ in graph[node] if child is not None]
        self._shaped_shared = [places[node] for node in shared]
        self._shaped = [places[node] for node in (*(use.node for use in classified.uses), *ends)]
        self._outline, _ = self._shapes(list(graph))
        self._arranged: dict[Hashable, tuple[bool, list[tuple]]] = {}

    def on(self, forward: Forward, graph: Graph, arrange: Callable[[ClassifiedGraph], None]) -> ClassifiedGraph | None:
        """The classification of a graph with the same wiring, or `None` if its tensors have other numbers of axes.

        `arrange` finds the layouts and rules, and is called for sizes that have not been seen.
        """
        nodes = list(graph)
        outline, sizes = self._shapes(nodes)
        if outline != self._outline:
            return None
        classified = self._laid_over(forward, graph, nodes)
        uses = classified.uses + classified.terms
        if (known := self._arranged.get((forward.count, sizes))) is None:
            arrange(classified)
            if len(self._arranged) == _MOST_SIZES:
                self._arranged.clear()
            found = [(use.layouts, use.rules, use.axis, use.reads, use.memo) for use in uses]
            self._arranged[forward.count, sizes] = classified.scattered, found
            return classified
        classified.scattered, found = known
        for use, arrangement in zip(uses, found, strict=True):
            use.layouts, use.rules, use.axis, use.reads, use.memo = arrangement
            if use.reads is None:  # The choice of its rules may rest on saved values.
                use.arrange(use.layouts, forward.count)
        return classified

    def _shapes(self, nodes: list[Node]) -> tuple[object, Hashable]:
        """What classifying takes from the shapes, and what arranging takes."""
        shared = [_torch.outputs_of(nodes[place])[0].shape for place in self._shaped_shared]
        sizes = tuple([tuple(output.shape) for place in self._shaped for output in _torch.outputs_of(nodes[place])])
        return (tuple(map(len, sizes)), [(len(shape), tuple(shape[:1]) == (1,)) for shape in shared]), sizes

    def _laid_over(self, forward: Forward, graph: Graph, nodes: list[Node]) -> ClassifiedGraph:
        assert forward.loss is not None
        at, uses = nodes.__getitem__, []
        for key, place, outputs, slots in self._uses:
            inputs = graph[node := nodes[place]]
            edges = ((node, 0),) if outputs == 1 else tuple([(node, output) for output in range(outputs)])
            uses.append(ParameterUse(key, node, edges, tuple([(slot, inputs[slot]) for slot in slots])))
        terms = [ParameterUse(key, at(place), (graph[at(place)][slot],), slot=slot) for key, place, slot in self._terms]
        return ClassifiedGraph(
            forward,
            forward.loss,
            graph,
            names=dict(zip(map(at, self._names[0]), self._names[1], strict=True)),
            shared=dict(zip(map(at, self._shared[0]), self._shared[1], strict=True)),
            shared_shapes=self._shared_shapes,
            batched=set(map(at, self._batched)),
            frontier=set(map(at, self._frontier)),
            uses=uses,
            terms=terms,
            features=self._features | forward.features,
            used_once=self._used_once,
            tables=self._tables,
        )
