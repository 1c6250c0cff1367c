"""Hooks where the loss reduces its terms: giving each sample its own mean, and tracing whose rows are whose."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_persample import _torch
from lightning_persample.gradients.forms._precision import wide, wide_dtype
from lightning_persample.gradients.graph._classified import ClassifiedGraph, ParameterUse
from lightning_persample.gradients.graph._classify import MEAN_LOSSES
from lightning_persample.gradients.graph._layout import Axis, scaled_rows
from lightning_persample.gradients.graph._walk import kind, shape_at, signed

_DIGITS = 32  # Samples that one tracing pass tells apart, by scales of 2**-16 to 2**15.
_NEGLIGIBLE = 1e-25  # A row this small could underflow when scaled.

Scaling = tuple[ParameterUse, Axis, Tensor]
Pooling = Callable[[Tensor], Tensor]  # From `[B]` to `[B]`. Equal counts must stay as they are.


def _regular_terms(classified: ClassifiedGraph) -> Iterator[tuple[ParameterUse, Axis]]:
    for term in classified.terms:
        (layout,) = term.layouts
        if layout and not layout.scattered and (axis := layout.fit(shape_at(term.edges[0]), classified.forward.count)):
            yield term, axis


def own_means(classified: ClassifiedGraph, pooled: Pooling | None = None) -> list[Scaling]:
    """Mean cross-entropy divides by the whole batch's count of targets. These factors make it each sample's own.

    `pooled` replaces the samples' counts, for samples that are to share one mean.
    """
    scalings = []
    for term, axis in _regular_terms(classified):
        node = term.node
        if kind(node) in MEAN_LOSSES and node._saved_reduction == 1 and axis.dim == 0:
            target, class_weights = node._saved_target, node._saved_weight
            counts = target != signed(node._saved_ignore_index)
            if class_weights is None and counts.is_cpu and counts.all():
                continue
            dtype = wide_dtype(_torch.outputs_of(node)[0].dtype)
            weights = counts if class_weights is None else class_weights[target * counts] * counts
            own = axis.split(weights).reshape(axis.count, -1).sum(1, dtype=dtype)
            own = own if pooled is None else pooled(own)
            # On a CPU it is free to look, and saves a pass over the logits.
            if not own.is_cpu or not bool((own == own[0]).all()):
                scalings.append((term, axis, torch.where(own == 0, 0, node._saved_total_weight / (axis.count * own))))
    return scalings


@contextmanager
def scaled(scalings: Sequence[Scaling]) -> Iterator[None]:
    """Multiply each sample's rows of these terms' gradients by its factor."""

    def hook(term: ParameterUse, axis: Axis, factors: Tensor, grads: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        return tuple(
            scaled_rows(grad, axis, factors) if slot == term.slot and grad is not None else grad
            for slot, grad in enumerate(grads)
        )

    with ExitStack() as stack:
        for term, axis, factors in scalings:
            stack.enter_context(term.node.register_hook(partial(hook, term, axis, factors)))
        yield


class OwnerFinder:
    """Finds the owner of each row where rows are routed, packed or selected.

    A further backward pass scales each sample's loss by its own power of two. That is exact in floating point, so
    a row's gradient grows by just its owner's scale, and a row that grows by anything else is mixed.
    """

    def __init__(self, classified: ClassifiedGraph) -> None:
        self._classified = classified
        self._sizes: dict[tuple[ParameterUse, int], list[Tensor]] = {}
        self.mixed = torch.zeros((), dtype=torch.bool, device=classified.loss.device)

    def passes(self) -> Iterator[tuple[Tensor | float, list[Scaling]]]:
        """For each tracing pass, a factor for the loss and the scalings of its terms."""
        loss, count, place = self._classified.loss, self._classified.forward.count, 1
        while place < count:
            digits = torch.arange(count, device=loss.device) // place % _DIGITS
            scales = torch.exp2(digits.to(wide_dtype(loss.dtype)) - _DIGITS // 2)
            if loss.ndim:
                yield scales.to(loss.dtype), []
            else:
                yield 1.0, [(term, axis, scales) for term, axis in _regular_terms(self._classified)]
            place *= _DIGITS

    def note(self, use: ParameterUse, grads: Sequence[Tensor | None]) -> None:
        for output, (layout, grad) in enumerate(zip(use.layouts, grads, strict=True)):
            if layout and layout.scattered and grad is not None:
                self._sizes.setdefault((use, output), []).append(_row_sizes(grad, layout.dim))

    def owners(self, use: ParameterUse, output: int, grad: Tensor, dim: int) -> Tensor:
        """`[rows]`, from the unscaled gradient. A row whose gradient is zero has no owner."""
        plain, count = _row_sizes(grad, dim), self._classified.forward.count
        unowned = plain < _NEGLIGIBLE
        owners = torch.zeros_like(plain, dtype=torch.long)
        for place, sizes in enumerate(self._sizes.pop((use, output))):
            digits = (sizes / plain).log2_().add_(_DIGITS // 2).masked_fill_(unowned, 0)
            self.mixed |= ~((digits - digits.round()).abs() < 0.01).all()
            owners += digits.nan_to_num_(0, 0, 0).round_().long() * _DIGITS**place
        self.mixed |= ((owners < 0) | (owners >= count)).any()
        return owners.clamp_(0, count).masked_fill_(unowned, count)


def _row_sizes(grad: Tensor, dim: int) -> Tensor:
    return wide(grad).abs().movedim(dim, 0)[..., None].flatten(1).sum(1)
