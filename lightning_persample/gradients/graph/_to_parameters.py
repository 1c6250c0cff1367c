"""Carrying forms from taps down the shared part of the graph, to the parameters."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from lightning_persample.gradients.forms._basic import Common, Dense, Factored, Form, Rows
from lightning_persample.gradients.forms._combined import Combined, ParameterView, Streamed, Use
from lightning_persample.gradients.forms._precision import wide, wide_dtype
from lightning_persample.gradients.graph._classify import ClassifiedGraph
from lightning_persample.gradients.graph._walk import Edge, Node, kind, shape_at, signed

View = Callable[[Tensor, Node, int], Tensor]


def _reshaped(tensor: Tensor, node: Node, output: int) -> Tensor:
    return tensor.view(shape_at((node, output)))


def _sliced(tensor: Tensor, node: Node, output: int) -> Tensor:
    start, end = (None if value is None else signed(value) for value in (node._saved_start, node._saved_end))
    return tensor[(slice(None),) * (signed(node._saved_dim) % tensor.ndim) + (slice(start, end, node._saved_step),)]


def _piece(tensor: Tensor, node: Node, output: int) -> Tensor:
    dim = signed(node._saved_dim)
    *before, length = (shape_at((node, k))[dim] for k in range(output + 1))
    return tensor.narrow(dim, sum(before), length)


_RESHAPES = ("View", "UnsafeView", "Unsqueeze", "Squeeze", "Expand", "ToCopy", "Clone", "Alias")

# Operations that only move or cast elements, replayed on a tensor without data to find which ones a tap sees.
_VIEWS: dict[str, View] = {
    **{f"{name}Backward{overload}": _reshaped for name in _RESHAPES for overload in range(3)},
    **dict.fromkeys(("SplitBackward0", "SplitWithSizesBackward0"), _piece),
    "TBackward0": lambda tensor, node, _: tensor.t(),
    "TransposeBackward0": lambda tensor, node, _: tensor.transpose(signed(node._saved_dim0), signed(node._saved_dim1)),
    "PermuteBackward0": lambda tensor, node, _: tensor.permute([signed(dim) for dim in node._saved_dims]),
    "SelectBackward0": lambda tensor, node, _: tensor.select(signed(node._saved_dim), signed(node._saved_index)),
    "UnbindBackward0": lambda tensor, node, output: tensor.select(signed(node._saved_dim), output),
    "SliceBackward0": _sliced,
}


def _backpropagated(edges: list[Edge], grads: list[Tensor], leaves: list[Node]) -> tuple[Tensor | None, ...]:
    return torch.autograd.grad(
        [GradientEdge(*edge) for edge in edges],
        [GradientEdge(leaf, 0) for leaf in leaves],
        [
            grad.reshape(shape_at(edge)).to(edge[0]._input_metadata[edge[1]].dtype)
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

    def __init__(self, reading: ClassifiedGraph) -> None:
        self.reading = reading
        self.notes: dict[str, dict[str, None]] = {}  # For each parameter, how its uses were handled.
        self._uses: dict[str, list[Use]] = {}
        self._computed: list[tuple[Edge, Form, str]] = []
        self._common: list[tuple[Edge, Tensor]] = []

    def add(self, edge: Edge, form: Form, how: str) -> None:
        """Take the form of the shared tensor at `edge`."""
        base, view = self._window(edge, form.shape)
        if view is not None and base[0] in self.reading.names:
            self._place(self.reading.names[base[0]], view, form, how)
        elif view is not None and kind(base[0]) == "EmbeddingBackward0" and not base[0]._saved_scale_grad_by_freq:
            self._look_up(base, Combined([(ParameterView.of(view), form)], shape_at(base)).dense(), how)
        else:
            self._computed.append((edge, form.compact(), how))

    def add_own(self, name: str, form: Form, how: str) -> None:
        """Take a form of the parameter itself."""
        self._place(name, torch.empty(form.shape, device="meta"), form, how)

    def add_common(self, edge: Edge, gradient: Tensor) -> None:
        """Take a gradient that every sample has."""
        self._common.append((edge, gradient))

    def finish(self) -> dict[str, Form]:
        """One form for each parameter that was used. Call it outside a backward pass."""
        if self._common:
            ones = wide(self._common[0][1].new_ones(self.reading.forward.count))
            self._share([edge for edge, _ in self._common], [grad for _, grad in self._common], ones)
        derived: dict[str, Derived] = {}
        for edge, form, how in self._computed:
            if torch.Size(form.shape).numel() == 1:
                scales = form.dense().flatten()
                self._share([edge], [scales.new_ones(1)], scales)
                continue
            for name, leaf in self.reading.reached(edge[0]).items():
                derived.setdefault(name, Derived([], leaf, leaf.variable._version)).roots.append((edge, form))
                self.notes.setdefault(name, {})[f"{how}, on the result of {kind(self._base(edge)[0][0])}"] = None
        for name, form in derived.items():
            self.add_own(name, form, "")
        return {name: _single(uses, self.reading.forward.parameters[name]) for name, uses in self._uses.items()}

    def _base(self, edge: Edge) -> tuple[Edge, list[Edge]]:
        views = []
        while kind(edge[0]) in _VIEWS:
            views.append(edge)
            edge = self.reading.graph[edge[0]][0]
        return edge, views

    def _window(self, edge: Edge, shape: tuple[int, ...]) -> tuple[Edge, Tensor | None]:
        """The tensor of which `edge` is a view, and that view in the given shape, if it is one."""
        base, views = self._base(edge)
        view = torch.empty(shape_at(base), device="meta")
        try:
            for node, output in reversed(views):
                view = _VIEWS[kind(node)](view, node, output)
            return base, view.view(shape)
        except RuntimeError:  # A reshape that copies, or an expansion.
            return base, None

    def _place(self, name: str, view: Tensor, form: Form, how: str) -> None:
        if isinstance(form, Factored) and not view.is_contiguous() and view.stride(1) < view.stride(2):
            view, form = view.mT, Factored(form.right, form.left)
        form, uses = form.compact(), self._uses.setdefault(name, [])
        if how:
            self.notes.setdefault(name, {})[how] = None
        whole = self.reading.forward.parameters[name].shape
        if isinstance(form, Dense) and form.shape != whole and view.numel() == whole.numel() and view.is_contiguous():
            view, form = view.view(whole), Dense(form.values.reshape(len(form), *whole))
        window = ParameterView.of(view)
        for i, (other, earlier) in enumerate(uses if isinstance(form, Dense) else ()):
            if other == window and isinstance(earlier, Dense):
                uses[i] = window, Dense(earlier.dense() + form.dense())
                return
        uses.append((window, form))

    def _look_up(self, lookup: Edge, values: Tensor, how: str) -> None:
        """A lookup with no sample axis, such as of positions, keeps its rows."""
        table = self.reading.graph[lookup[0]][0]
        indices = lookup[0]._saved_indices.reshape(1, -1).long()
        values = values.view(len(values), indices.shape[1], values.shape[-1])
        values = values.masked_fill_((indices == signed(lookup[0]._saved_padding_idx))[..., None], 0)
        self.add(table, Rows(indices.expand(len(values), -1), values, shape_at(table)[0]), f"{how}, on a shared lookup")

    def _share(self, edges: list[Edge], grads: list[Tensor], scales: Tensor) -> None:
        leaves = {name: leaf for node, _ in edges for name, leaf in self.reading.reached(node).items()}
        for name, gradient in zip(leaves, _backpropagated(edges, grads, list(leaves.values())), strict=True):
            if gradient is not None:
                self.add_own(name, Common(scales, gradient.to_dense()), "a term with no sample axis")


def _single(uses: list[Use], parameter: nn.Parameter) -> Form:
    window, form = uses[0]
    if (
        len(uses) == 1
        and form.shape == parameter.shape
        and window == ParameterView.of(torch.empty(form.shape, device="meta"))
    ):
        return form
    combined = Combined(uses, tuple(parameter.shape))
    return combined if len(uses) == 1 else combined.compact()
