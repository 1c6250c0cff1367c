"""Finding the sample axes from two passes that differ only in batch size: `[a, b]` and `[a, b, b]`.

Where three samples are too many, `[b]` and `[b, b]` serve too, but leave more layouts as guesses.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from lightning_persample.gradients._errors import Unsupported
from lightning_persample.gradients.forms._precision import wide
from lightning_persample.gradients.graph._classified import ClassifiedGraph, Layouts, ParameterUse
from lightning_persample.gradients.graph._classify import GraphPlan, by_key
from lightning_persample.gradients.graph._forward import Forward, plain_operations
from lightning_persample.gradients.graph._layout import Axis, Layout
from lightning_persample.gradients.graph._parameter_uses import forms_of
from lightning_persample.gradients.graph._saved_values import SavedValues
from lightning_persample.gradients.graph._walk import Node, kind, shape_at

_T = TypeVar("_T")
_SIGNATURE = 4
_ROUNDING = 1e-10
_ALIKE = 1e-3  # A squared relative distance, loose enough for bfloat16.


def learn(plan: GraphPlan, smaller: Forward, larger: Forward) -> None:
    """Add to the plan what two forward passes show, of which the second has the first's last sample once more."""
    if smaller.loss is None or larger.loss is None:
        return
    plan.replays.clear()
    growth = _growth(smaller, larger)
    verdicts: dict[int, list[bool]] = {}

    def grows(key: int, node: Node) -> bool:
        if node not in growth:
            raise _changes_with_the_batch(node)
        # Where rows are routed, an expert that gets none of `b`'s looks shared.
        verdict = growth[node] or (plan.traced and plan.grows.get(key) == (True,)) or 0 in shape_at((node, 0))
        verdicts.setdefault(key, []).append(verdict)
        return verdict

    small = plan.classify(smaller, grows, all_terms=True)
    verdicts.clear()
    large = plan.classify(larger, grows, all_terms=True)
    plan.grows.update({key: _collapsed(each) for key, each in verdicts.items()})
    plan.shared_shapes |= large.shared_shapes

    found = _layouts(small, large)
    use_keys = by_key(large.uses)
    plan.traced |= any(layout and layout.scattered for key in use_keys for each in found[key] for layout in each)
    for key, uses in by_key(large.uses + large.terms).items():
        each = found[key]
        if plan.traced and key in use_keys:
            each = [_as_traced(use, layouts) for use, layouts in zip(uses, each, strict=True)]
        _remember(plan, key, uses, each, larger.count)


def _changes_with_the_batch(node: Node) -> Unsupported:
    return Unsupported(
        f"the number of {kind(node)} operations on parameters changes with the batch size",
        "Call each layer once on the whole batch, not in a Python loop over the samples.",
    )


def _collapsed(each: list[_T]) -> tuple[_T, ...]:
    return tuple(each[:1] if len(set(each)) == 1 else each)


def _growth(smaller: Forward, larger: Forward) -> dict[Node, bool]:
    """Whether each node that has a twin in the other graph differs from it in shape."""
    scratch = GraphPlan()
    groups: list[dict[int, list[Node]]] = [{}, {}]
    for forward, nodes in zip((smaller, larger), groups, strict=True):
        for node, key in scratch.classify(forward, lambda key, node: False, all_terms=False).shared.items():
            nodes.setdefault(key, []).append(node)
    growth = {}
    for key, small in groups[0].items():
        if len(small) == len(large := groups[1].get(key, [])):
            for one, other in zip(small, large, strict=True):
                growth[one] = growth[other] = shape_at((one, 0)) != shape_at((other, 0))
    return growth


def _layouts(small: ClassifiedGraph, large: ClassifiedGraph) -> dict[int, list[Layouts]]:
    uses = large.uses + large.terms
    edges = list(dict.fromkeys(edge for use in uses for edge in use.edges))
    if not edges:
        return {}
    with plain_operations(large.forward.index):
        found = torch.autograd.grad(
            large.loss,
            [GradientEdge(*edge) for edge in edges],
            torch.ones_like(large.loss),
            retain_graph=True,
            allow_unused=True,
        )
    grads = dict(zip(edges, found, strict=True))
    twins = by_key(small.uses + small.terms)
    layouts: dict[int, list[Layouts]] = {}
    for key, group in by_key(uses).items():
        if len(twins.get(key, ())) == len(group):
            layouts[key] = [
                _layouts_of(use, twin, [grads[edge] for edge in use.edges], large)
                for use, twin in zip(group, twins[key], strict=True)
            ]
        elif group[0] in large.terms:
            layouts[key] = [(None,)] * len(group)
        else:
            raise _changes_with_the_batch(group[0].node)
    return layouts


def _layouts_of(
    use: ParameterUse, twin: ParameterUse, grads: list[Tensor | None], classified: ClassifiedGraph
) -> Layouts:
    count = classified.forward.count

    def norms(layout: Layout, axis: Axis) -> Tensor:
        if not use.shared or len(use.edges) > 1:
            return torch.ones(count)
        use.arrange((layout,), count)
        forms = forms_of(use, grads, [axis], SavedValues(classified.uses))
        return torch.stack([form.norms()[0] for _, form, _ in forms]).sum(0)

    layouts: list[Layout | None] = []
    for edge, other, grad in zip(use.edges, twin.edges, grads, strict=True):
        before, after = shape_at(other), shape_at(edge)
        dims = [dim for dim, (old, new) in enumerate(zip(before, after, strict=True)) if old != new]
        if len(dims) > 1 and use not in classified.terms:
            raise Unsupported(
                f"a parameter enters {kind(use.node)} on a tensor with an entry for each pair of samples",
                "Keep each sample's computation apart from the others'.",
            )
        if len(dims) != 1 or (grad is None and len(grads) > 1):
            layouts.append(None)
        elif count * before[dims[0]] != (count - 1) * after[dims[0]]:
            layouts.append(Layout(dims[0], None, None))
        else:
            with torch.no_grad():
                layouts.append(_order_of_rows(dims[0], after, count, grad, norms))
    return tuple(layouts)


def _order_of_rows(
    dim: int, shape: tuple[int, ...], count: int, grad: Tensor | None, norms: Callable[[Layout, Axis], Tensor]
) -> Layout:
    """The order of an axis under which the two `b` slices are equal and not zero, and differ from `a`'s."""
    each = shape[dim] // count
    if each == 1:
        return Layout(dim, 1, 1)
    middles = [Layout(dim, outer, each // outer) for outer in range(2, each) if each % outer == 0]
    usual = Layout(dim, 1, None)
    if grad is None or not bool(grad.any()) or not bool(grad.isfinite().all()):
        return replace(usual, settled=False)
    # Each row shrinks to a few numbers, so that every order can be tried.
    rows = (wide(grad) / grad.abs().max()).movedim(dim, 0).reshape(shape[dim], -1)
    waves = (
        torch.arange(rows.shape[1] * _SIGNATURE, dtype=rows.dtype, device=rows.device).square_().remainder_(97).cos_()
    )
    rows = rows @ waves.view(-1, _SIGNATURE)
    possible: list[tuple[float, Layout, Axis]] = []
    guess = Layout(dim, None, None)
    for layout in usual, Layout(dim, None, 1), *middles:
        axis = layout.fit(shape, count)
        assert axis is not None
        a, b, again = _first_and_last_two(axis.split(rows, 0))
        apart, repeated, size = torch.stack([a - b, b - again, b]).square().sum((1, 2)).tolist()
        if repeated < _ALIKE * size:
            possible.append(
                (apart / size if repeated < _ALIKE * apart and apart > _ROUNDING * size else 0, layout, axis)
            )
        elif size == 0 == repeated and guess.scattered:
            guess = replace(layout, settled=False)
    if len(possible) < 2 or any(contrast for contrast, _, _ in possible):
        return max(possible, key=lambda each: each[0])[1] if possible else guess

    # The gradient is the same in every row, as behind a mean, so the operation's inputs have to tell.
    def rank(candidate: tuple[float, Layout, Axis]) -> tuple[bool, bool]:
        a, b, again = map(float, _first_and_last_two(norms(*candidate[1:])))
        return abs(b - again) <= _ALIKE * b, abs(a - b) > _ALIKE * b

    ranks = {candidate[1]: rank(candidate) for candidate in possible}
    best = max(ranks, key=ranks.__getitem__)
    return replace(best, settled=all(ranks[best]))


def _first_and_last_two(each: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Without a sample `a`, the first `b` stands in for it, and so shows no contrast."""
    return each[0], each[-2], each[-1]


def _as_traced(use: ParameterUse, layouts: Layouts) -> Layouts:
    """Where some rows are routed, others can look regular by chance, so trust only the axis."""
    if use.call is None and len(layouts) == 1 and shape_at(use.edges[0]):
        return (Layout(layouts[0].dim if layouts[0] else 0, None, None),)
    return layouts


def _remember(plan: GraphPlan, key: int, uses: list[ParameterUse], each: list[Layouts], count: int) -> None:
    def settled(layouts: Layouts) -> bool:
        return all(layout is None or layout.settled for layout in layouts)

    # A use whose gradient was zero takes after the others, if they all agree.
    sure = {layouts for layouts in each if settled(layouts)}
    found = _collapsed(each if len(sure) != 1 else [*sure])
    known = plan.fitting(key, uses, count)
    if known is not None and not plan.traced and (all(map(settled, known)) or not all(map(settled, found))):
        return
    if known is not None:
        plan.layouts[key].remove(known)
        guessed = tuple(tuple(layout and replace(layout, settled=True) for layout in layouts) for layouts in known)
        plan.corrections += guessed != found
    plan.layouts.setdefault(key, []).insert(0, found)
