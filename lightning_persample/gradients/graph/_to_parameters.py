"""Taking forms from where a parameter is used, through the shared part of the graph, to the parameter."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from lightning_persample import _torch
from lightning_persample.gradients.forms._basic import Common, Dense, Factored, Form, Rows
from lightning_persample.gradients.forms._combined import Combined, ParameterView, Streamed, Use
from lightning_persample.gradients.forms._precision import wide, wide_dtype
from lightning_persample.gradients.forms._stacked import Stack, Stacked
from lightning_persample.gradients.graph._classified import ClassifiedGraph
from lightning_persample.gradients.graph._views import Placement, Step, base_of, placement
from lightning_persample.gradients.graph._walk import Edge, Node, kind, shape_at, signed


class Destination(NamedTuple):
    """A shared input of an operation, as a view of a parameter or of a tensor that was computed from parameters."""

    base: str | Edge  # The parameter's name, or the computed tensor.
    shape: tuple[int, ...]  # The base's.
    steps: tuple[Step, ...]  # From the base to the input.
    only_use: bool  # Whether the base is a parameter that nothing else uses.


def _backpropagated(edges: list[Edge], grads: list[Tensor], leaves: list[Node]) -> tuple[Tensor | None, ...]:
    return torch.autograd.grad(
        [GradientEdge(*edge) for edge in edges],
        [GradientEdge(leaf, 0) for leaf in leaves],
        [
            grad.reshape(shape_at(edge)).to(_torch.outputs_of(edge[0])[edge[1]].dtype)
            for edge, grad in zip(edges, grads, strict=True)
        ],
        retain_graph=True,
        allow_unused=True,
    )


@dataclass
class Derived(Form):
    """Forms of tensors that were computed from a parameter, taken to it by autograd whenever they are needed."""

    roots: list[tuple[Edge, Form]]
    leaf: Node
    version: int
    label = "through autograd"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.leaf.variable.shape)

    def __len__(self) -> int:
        return len(self.roots[0][1])

    def select(self, samples: slice) -> "Derived":
        return replace(self, roots=[(edge, form.select(samples)) for edge, form in self.roots])

    def compact(self) -> Form:
        return Streamed(self).compact()

    def dense(self) -> Tensor:
        if self.leaf.variable._version != self.version:
            raise RuntimeError(
                "These gradients pass through a reparametrisation of weights that have since changed. "
                "Read them before the optimizer's step."
            )
        edges, parameter = [edge for edge, _ in self.roots], self.leaf.variable
        result = parameter.new_zeros(len(self), *self.shape, dtype=wide_dtype(parameter.dtype))
        for i, row in enumerate(result):
            grads = [form.select(slice(i, i + 1)).dense() for _, form in self.roots]
            (gradient,) = _backpropagated(edges, grads, [self.leaf])
            if gradient is not None:
                row.copy_(gradient.to_dense())
        return result


class ToParameters:
    """Gathers the forms of one backward pass by parameter, each in its smallest form as it arrives."""

    def __init__(self, classified: ClassifiedGraph) -> None:
        self.classified = classified
        self.notes: dict[str, dict[str, None]] = {}  # For each parameter, how its uses were handled.
        self._uses: dict[str, list[Use]] = {}
        self._finished: dict[str, Form] = {}
        self._computed: list[tuple[Edge, Form, str]] = []
        self._common: list[tuple[Edge, Tensor]] = []

    def destination(self, edge: Edge) -> Destination:
        classified = self.classified
        base, steps = base_of(classified.graph, edge)
        if (name := classified.names.get(base[0])) is None:
            return Destination(base, shape_at(base), steps, False)
        return Destination(name, classified.forward.parameters[name].shape, steps, name in classified.used_once)

    def add(self, edge: Edge, form: Form, how: str) -> None:
        """Take the form of the shared tensor at `edge`."""
        self.place(edge, self.destination(edge), form, how)

    def place(self, edge: Edge, where: Destination, form: Form, how: str) -> None:
        """The same, where the edge's destination is known."""
        base = where.base
        found = placement(where.shape, where.steps, form.shape, isinstance(base, str) and type(form) is Factored)
        if isinstance(base, str):
            if found:
                return self._place(base, found, form, how, only_use=where.only_use)
        elif found and kind(base[0]) == "EmbeddingBackward0" and not base[0]._saved_scale_grad_by_freq:
            return self._look_up(base, Combined([(found.view, form)], where.shape).dense(), how)
        self._computed.append((edge, form.compact(), how))

    def add_each(self, edges: Iterable[Edge], destinations: Sequence[Destination], form: Form, how: str) -> None:
        """Take `K * B` gradients for `K` parameters of one shape, each of which has only this use."""
        first, count = destinations[0], self.classified.forward.count
        found = placement(first.shape, first.steps, form.shape, type(form) is Factored)
        if found and found.whole:
            compact = _oriented(form, found).compact_rounded()
            if isinstance(compact, (Dense, Factored)):
                stack = Stack(compact, count, first.shape)
                for index, where in enumerate(destinations):
                    name = str(where.base)
                    self._finished[name], self.notes[name] = Stacked(stack, index), {how: None}
                return
        for index, (edge, where) in enumerate(zip(edges, destinations, strict=True)):
            self.place(edge, where, form.select(slice(index * count, (index + 1) * count)), how)

    def add_own(self, name: str, form: Form, how: str) -> None:
        """Take a form of the parameter itself."""
        self._place(name, Placement(ParameterView.whole(form.shape), False, True), form, how, only_use=False)

    def add_common(self, edge: Edge, gradient: Tensor) -> None:
        """Take a gradient that every sample has."""
        self._common.append((edge, gradient))

    def finish(self) -> dict[str, Form]:
        """One form for each parameter that was used. Call it outside a backward pass."""
        if self._common:
            ones = wide(self._common[0][1].new_ones(self.classified.forward.count))
            self._share([edge for edge, _ in self._common], [grad for _, grad in self._common], ones)
        derived: dict[str, Derived] = {}
        for edge, form, how in self._computed:
            if torch.Size(form.shape).numel() == 1:
                scales = form.dense().flatten()
                self._share([edge], [scales.new_ones(1)], scales)
                continue
            for name, leaf in self.classified.reached(edge[0]).items():
                derived.setdefault(name, Derived([], leaf, leaf.variable._version)).roots.append((edge, form))
                self.notes.setdefault(name, {})[
                    f"{how}, on the result of {kind(base_of(self.classified.graph, edge)[0][0])}"
                ] = None
        for name, form in derived.items():
            self.add_own(name, form, "")
        parameters = self.classified.forward.parameters
        return self._finished | {name: _single(uses, parameters[name]) for name, uses in self._uses.items()}

    def _place(self, name: str, found: Placement, form: Form, how: str, *, only_use: bool) -> None:
        form, window, uses = _oriented(form, found), found.view, self._uses.setdefault(name, [])
        if only_use:
            form = form.compact_rounded()
        elif not (isinstance(form, Factored) and form.is_small and name in self.classified.tables):
            # Beside a lookup, as in a tied head, factors have a formula for the cross term and spare a whole table.
            form = form.compact()
        if how:
            self.notes.setdefault(name, {})[how] = None
        whole = self.classified.forward.parameters[name].shape
        if isinstance(form, Dense) and found.whole and form.shape != whole:
            window, form = ParameterView.whole(whole), Dense(form.values.reshape(len(form), *whole))
        for i, (other, earlier) in enumerate(uses if isinstance(form, Dense) else ()):
            if other == window and isinstance(earlier, Dense):
                uses[i] = window, Dense(earlier.dense() + form.dense())
                return
        uses.append((window, form))

    def _look_up(self, lookup: Edge, values: Tensor, how: str) -> None:
        """A lookup with no sample axis, such as of positions, keeps its rows."""
        table = self.classified.graph[lookup[0]][0]
        indices = lookup[0]._saved_indices.reshape(1, -1).long()
        values = values.view(len(values), indices.shape[1], values.shape[-1])
        values = values.masked_fill_((indices == signed(lookup[0]._saved_padding_idx))[..., None], 0)
        self.add(table, Rows(indices.expand(len(values), -1), values, shape_at(table)[0]), f"{how}, on a shared lookup")

    def _share(self, edges: list[Edge], grads: list[Tensor], scales: Tensor) -> None:
        leaves = {name: leaf for node, _ in edges for name, leaf in self.classified.reached(node).items()}
        for name, gradient in zip(leaves, _backpropagated(edges, grads, list(leaves.values())), strict=True):
            if gradient is not None:
                self.add_own(name, Common(scales, gradient.to_dense()), "a term with no sample axis")


def _oriented(form: Form, found: Placement) -> Form:
    return Factored(form.right, form.left) if found.swapped and isinstance(form, Factored) else form


def _single(uses: list[Use], parameter: nn.Parameter) -> Form:
    window, form = uses[0]
    if len(uses) == 1 and form.shape == parameter.shape and window == ParameterView.whole(form.shape):
        return form
    combined = Combined(uses, tuple(parameter.shape))
    return combined if len(uses) == 1 else combined.compact()
