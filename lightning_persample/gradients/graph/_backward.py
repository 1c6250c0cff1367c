"""The graph method's backward pass: one for the whole micro-batch, with no ordinary weight gradients."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lightning_persample import _torch
from lightning_persample.gradients.forms._basic import Dense, Form
from lightning_persample.gradients.forms._precision import without_autocast
from lightning_persample.gradients.graph._classified import ClassifiedGraph, ParameterUse
from lightning_persample.gradients.graph._forward import plain_operations
from lightning_persample.gradients.graph._grad_samplers import Call
from lightning_persample.gradients.graph._groups import UseGroups
from lightning_persample.gradients.graph._layout import Axis, Scattered
from lightning_persample.gradients.graph._loss_terms import OwnerFinder, Pooling, own_means, scaled
from lightning_persample.gradients.graph._parameter_uses import Slots, by_general_path, by_rules, input_gradients
from lightning_persample.gradients.graph._saved_values import SavedValues
from lightning_persample.gradients.graph._to_parameters import ToParameters
from lightning_persample.gradients.graph._walk import Edge

Grads = Sequence[Tensor | None]


@dataclass
class Outcome:
    """What a backward pass found."""

    forms: dict[str, Form]
    notes: dict[str, dict[str, None]]
    unchecked: list[tuple[ParameterUse, Tensor]]  # Each with a flag, on its device: whether it had any gradient.
    mixed: bool  # Whether some row proved to belong to no one sample.

    @cached_property
    def live(self) -> list[ParameterUse]:
        """The unchecked uses whose gradient was not zero. If any use is unchecked, this waits for the device."""
        flags = torch.stack([flag for _, flag in self.unchecked]).tolist() if self.unchecked else []
        return [use for (use, _), flag in zip(self.unchecked, flags, strict=True) if flag]

    def handling(self) -> dict[str, tuple[str, str]]:
        """For each parameter that was used: its form, and how that came about."""
        return {name: (form.label, "; ".join(self.notes[name])) for name, form in self.forms.items()}


def backward(
    classified: ClassifiedGraph,
    *,
    summed: bool,
    checked: Container[int] = (),
    shares: bool = False,
    pooled: Pooling | None = None,
) -> Outcome:
    """Each sample's gradient, for a scalar loss that is the sum or the mean of the samples' own.

    With `shares`, the samples' gradients add up to the batch's, whatever its terms are divided by.
    """
    return _Pass(classified, 1 if summed or classified.loss.ndim else classified.forward.count, checked).run(
        shares, pooled
    )


class _Pass:
    def __init__(self, classified: ClassifiedGraph, scale: int, checked: Container[int]) -> None:
        self.classified = classified
        self.scale = scale
        self.checked = checked
        self.to_parameters = ToParameters(classified)
        self.saved = SavedValues(classified.uses)
        self.groups = UseGroups(self.to_parameters, self.saved)
        self.tracer = OwnerFinder(classified)
        self.nonzero: list[tuple[ParameterUse, Tensor]] = []
        self.claims: list[tuple[Call, set[str]]] = []
        self.later: list[tuple[ParameterUse, Slots, Grads, list[Axis | None]]] = []

    def run(self, shares: bool, pooled: Pooling | None) -> Outcome:
        classified, loss = self.classified, self.classified.loss
        seed = torch.full_like(loss, self.scale)
        traced = classified.scattered
        # The general path calls a node again once backward is over, so that node's saved tensors must last.
        keep = not all(all(use.rules.values()) for use in classified.uses if use.node not in classified.frontier)
        # Rules run at the precision that the user chose for float32 products, as ordinary weight gradients do. They
        # multiply only to make dense forms, whose norms and sums both come from the rounded result.
        with (
            torch.no_grad(),
            without_autocast(loss.device),
            plain_operations(classified.forward.index),
            scaled([] if shares else own_means(classified, pooled)),
        ):
            for factor, scalings in self.tracer.passes() if traced else ():
                with scaled(scalings):
                    self._visit_uses(seed * factor, self.tracer.note, keep=True)
            self._visit_uses(seed, self._take, keep=keep)
            self.groups.flush()
            if (root := loss.grad_fn) is None or root in classified.shared:
                with torch.enable_grad():
                    edge = get_gradient_edge(loss)
                if edge.node in classified.shared:
                    self._take_whole((edge.node, edge.output_nr))
            while self.later:
                self._take_by_hand(*self.later.pop())
            forms = self.to_parameters.finish()
        return Outcome(forms, self.to_parameters.notes, self.nonzero, traced and bool(self.tracer.mixed))

    def _take_whole(self, root: Edge) -> None:
        """A loss in which nothing grows with the batch may still hold the data, summed, so it is checked like a use."""
        ones = torch.ones_like(self.classified.loss)
        self.to_parameters.add_common(root, ones)
        if (key := self.classified.shared[root[0]]) not in self.checked:
            self.nonzero.append((ParameterUse(key, root[0], (root,), ((0, root),)), ones.any()))

    def _visit_uses(self, seed: Tensor, visit: Callable[[ParameterUse, Grads], None], *, keep: bool) -> None:
        """Run backward as far as the earliest uses, and visit each use as its gradient becomes known."""
        classified = self.classified

        last = [use for use in classified.uses if use.node in classified.frontier]
        edges = list(dict.fromkeys(edge for use in last for edge in use.edges))
        if not edges:
            return

        def at_call(use: ParameterUse, grads: Grads) -> None:
            visit(use, [grads[output] for _, output in use.edges])

        handles = [
            use.node.register_prehook(partial(at_call if use.call else visit, use))
            for use in classified.uses
            if use.node not in classified.frontier
        ]
        try:
            inputs = [GradientEdge(*edge) for edge in edges]
            found = torch.autograd.grad(classified.loss, inputs, seed, retain_graph=keep, allow_unused=True)
        finally:
            for handle in handles:
                handle.remove()
        grads = dict(zip(edges, found, strict=True))
        for use in last:
            visit(use, [grads[edge] for edge in use.edges])

    def _take(self, use: ParameterUse, grads: Grads) -> None:
        if use.key not in self.checked:
            self.nonzero += [(use, grad.any().to(self.classified.loss.device)) for grad in grads if grad is not None]
        if not self.classified.forward.calls and self.groups.take(use, grads):
            self.saved.release(use.node)
            return
        if not (defined := [grad for grad in grads if grad is not None]):
            return
        axes = [self._axis(use, output, grad) for output, grad in enumerate(grads)]
        if use.call is not None:
            if axes[0] is not None:
                self._take_call(use.call, use.call.gradients(defined[0], axes[0]))
            return
        found, left = by_rules(use, self._unclaimed(use), grads, axes, self.saved)
        self.saved.release(use.node)
        for each in found:
            self.to_parameters.add(*each)
        if left:
            self.later.append((use, left, grads, axes))

    def _axis(self, use: ParameterUse, output: int, grad: Tensor | None) -> Axis | None:
        layout, count = use.layouts[output], self.classified.forward.count
        if layout is None or grad is None:
            return None
        if layout.scattered:
            return Scattered(layout.dim, count, self.tracer.owners(use, output, grad, layout.dim))
        return use.axis if output == 0 else layout.fit(grad.shape, count)

    def _take_call(self, call: Call, forms: dict[nn.Parameter, Dense]) -> None:
        names = {parameter: name for name, parameter in self.classified.forward.parameters.items()}
        # The sampler of an enclosing module has answered for its parameters already.
        own = {names[parameter]: form for parameter, form in forms.items() if parameter in names}
        for name in own.keys() - self._claimed(call.nodes[0]):
            self.to_parameters.add_own(name, own[name], call.description)
        self.claims.append((call, set(own)))

    def _claimed(self, sequence_number: int) -> set[str]:
        return {name for call, names in self.claims if sequence_number in call.nodes for name in names}

    def _unclaimed(self, use: ParameterUse) -> Slots:
        claimed = self._claimed(_torch.node_number(use.node)) if self.claims else None
        if not claimed:
            return use.shared
        return [(slot, edge) for slot, edge in use.shared if not self.classified.reached(edge[0]).keys() <= claimed]

    def _take_by_hand(self, use: ParameterUse, slots: Slots, grads: Grads, axes: list[Axis | None]) -> None:
        if any(axes):
            for each in by_general_path(use, slots, grads, axes):
                self.to_parameters.add(*each)
        else:
            for (_, edge), gradient in zip(slots, input_gradients(use.node, slots, grads), strict=True):
                self.to_parameters.add_common(edge, gradient / self.scale)
