"""Rules: how an operation's output gradient becomes a form for its shared input.

A rule is one function, registered for an autograd node and one or more of its inputs. Where no rule covers a case,
the general path gives the same numbers more slowly.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_persample.gradients.forms._basic import Dense, Factored, Form, Rows
from lightning_persample.gradients.forms._convolution import Patches
from lightning_persample.gradients.forms._precision import wide, wide_dtype
from lightning_persample.gradients.graph._layout import Axis, Layout, Scattered
from lightning_persample.gradients.graph._walk import Node, kind, shape_at, signed


@dataclass
class Operands:
    """What a rule is given: one use of a shared tensor by a batched operation."""

    saved: Callable[[str], Any]  # What the node saved, by the name that follows `_saved_`.
    slot: int  # Which of the node's differentiable inputs the shared tensor is.
    shape: tuple[int, ...]  # The shared tensor's.
    grad: Tensor  # At the operation's output.
    axis: Axis
    grads: Sequence[Tensor | None]  # At all of its outputs, of which `grad` is the first.

    def summed(self, values: Tensor, shape: tuple[int, ...] | None = None) -> Dense:
        """The form for a tensor that was broadcast from `shape`, given its gradient in the output's shape."""
        rows = self.axis.split(values)
        shape = self.shape if shape is None else shape
        kept = (1,) * (values.ndim - len(shape)) + shape
        axes = [i + 1 for i, length in enumerate(kept) if length == 1 and rows.shape[i + 1] != 1]
        rows = rows.sum(axes, dtype=wide_dtype(rows.dtype)) if axes else rows
        return Dense(rows.reshape(self.axis.count, *self.shape))


Function = Callable[[Operands], Form]
Condition = Callable[[Node, int, Layout], bool]


@dataclass(frozen=True, eq=False)
class Rule:
    function: Function
    when: Condition
    reads: tuple[str, ...] | None


RULES: dict[tuple[str, int], Rule] = {}


def rule(
    when: Condition = lambda node, slot, layout: True,
    reads: tuple[str, ...] | Mapping[int, tuple[str, ...]] | None = None,
    **slots: int | tuple[int, ...],
) -> Callable[[Function], Function]:
    """Register a rule: `@rule(AddmmBackward0=(1, 2))` covers the second and third of that node's `next_functions`.

    `when(node, slot, layout)` narrows it to the cases that it is right for. `reads` names every saved value that the
    rule asks for, by slot if they differ. Giving it lets one call serve many layers of one shape, and is right if the
    tensors among them have the samples where the output has, and `when` looks at no saved value.
    """

    def register(function: Function) -> Function:
        for name, chosen in slots.items():
            for slot in (chosen,) if isinstance(chosen, int) else chosen:
                RULES[name, slot] = Rule(function, when, reads[slot] if isinstance(reads, Mapping) else reads)
        return function

    return register


def rule_for(node: Node, slot: int, layout: Layout | None) -> Rule | None:
    found = RULES.get((kind(node), slot))
    return found if found and layout and found.when(node, slot, layout) else None


def _rank(node: Node) -> int:
    return len(shape_at((node, 0)))


def _samples_first(node: Node, slot: int, layout: Layout) -> bool:
    return layout.dim == 0


def _not_in_channels(node: Node, slot: int, layout: Layout) -> bool:
    return layout.dim != 1


def _times(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


# Broadcasts


@rule(reads={0: (), 1: ("alpha",)}, AddBackward0=(0, 1), ExpandBackward0=0, AddcmulBackward0=0, SubBackward0=0)
def broadcast(use: Operands) -> Form:
    return use.summed(_times(use.grad, use.saved("alpha")) if use.slot else use.grad)


@rule(SubBackward0=1)
def subtrahend(use: Operands) -> Form:
    return use.summed(use.grad * -use.saved("alpha"))


@rule(reads=("beta",), AddmmBackward0=0, BaddbmmBackward0=0, AddmvBackward0=0)
def linear_bias(use: Operands) -> Form:
    return use.summed(_times(use.grad, use.saved("beta")))


@rule(reads={0: ("other",), 1: ("self",)}, MulBackward0=(0, 1))
def scale(use: Operands) -> Form:
    return use.summed(wide(use.grad) * use.saved("self" if use.slot else "other"))


@rule(AddcmulBackward0=(1, 2))
def fused_scale(use: Operands) -> Form:
    return use.summed(_times(wide(use.grad) * use.saved("tensor2" if use.slot == 1 else "tensor1"), use.saved("value")))


@rule(DivBackward0=(0, 1))
def quotient(use: Operands) -> Form:
    ratio = wide(use.grad) / use.saved("other")
    return use.summed(ratio * -use.saved("self") / use.saved("other") if use.slot else ratio)


@rule(WhereBackward0=(0, 1))
def choice(use: Operands) -> Form:
    return use.summed(use.grad * (use.saved("condition") != bool(use.slot)))


@rule(PreluKernelBackward0=1)
def slope(use: Operands) -> Form:
    return use.summed(wide(use.grad) * use.saved("self").clamp(max=0))


@rule(lambda node, slot, layout: layout.outer == 1, RepeatBackward0=0)
def repeat(use: Operands) -> Form:
    repeats = use.saved("repeats")
    shape = (1,) * (len(repeats) - len(use.shape)) + use.shape
    rows = use.axis.split(use.grad)
    tiles = [n for axis, length in enumerate(shape) for n in (rows.shape[axis + 1] // length, length)]
    return Dense(wide(rows).reshape(len(rows), *tiles).sum(list(range(1, len(tiles), 2))))


# Matrix products

_MANY_ROWS = 8


def _in_the_free_axis(node: Node, slot: int, layout: Layout) -> bool:
    shared_is_right = slot == len(node.next_functions) - 1
    return layout.dim == _rank(node) - (2 if shared_is_right else 1)


def _product(use: Operands, other: Tensor, shared_is_right: bool, factor: float = 1) -> Form:
    """For `other @ shared` or `shared @ other`, with or without a leading axis of groups."""
    grad, other = use.axis.split(_times(use.grad, factor)), use.axis.split(other)
    if use.grad.ndim == 2:
        grad, other = grad[:, None], other[:, None]
    if not shared_is_right:
        grad, other = grad.mT, other.mT
    # On a CPU it costs no wait to look. Whether a sample's gradient is rounded must not depend on the other samples.
    if grad.is_cpu and not Factored(other, grad).rounding_pays:
        grad, other = _without_silent_rows(grad, other)
    return Factored(other, grad) if shared_is_right else Factored(grad, other)


def _without_silent_rows(grad: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Drop the rows `[B, G, T, :]` whose gradient is zero in every sample, as when only a class token is read."""
    rows = grad.shape[2]
    if rows < _MANY_ROWS or 2 * int(grad[..., :1].any((0, 1, 3)).sum()) > rows:
        return grad, other
    (live,) = ((grad.amax((0, 1, 3)) != 0) | (grad.amin((0, 1, 3)) != 0)).nonzero(as_tuple=True)
    return (grad[:, :, live], other[:, :, live]) if len(live) else (grad[:, :, :1], other[:, :, :1])


@rule(_in_the_free_axis, {0: ("mat2",), 1: ("self",)}, MmBackward0=(0, 1), BmmBackward0=(0, 1))
def matmul(use: Operands) -> Form:
    return _product(use, use.saved("self" if use.slot else "mat2"), use.slot == 1)


@rule(_in_the_free_axis, {1: ("mat2", "alpha"), 2: ("mat1", "alpha")}, AddmmBackward0=(1, 2))
def linear(use: Operands) -> Form:
    return _product(use, use.saved("mat1" if use.slot == 2 else "mat2"), use.slot == 2, use.saved("alpha"))


@rule(_in_the_free_axis, BaddbmmBackward0=(1, 2))
def batched_linear(use: Operands) -> Form:
    return _product(use, use.saved("batch1" if use.slot == 2 else "batch2"), use.slot == 2, use.saved("alpha"))


@rule(MvBackward0=1)
def matrix_vector(use: Operands) -> Form:
    return Dense(wide(use.axis.split(use.grad))[:, None] @ wide(use.axis.split(use.saved("self"))))


@rule(lambda node, slot, layout: layout.dim == 0 and _rank(node) == 2, GroupedMmBackward0=1)
def grouped_matmul(use: Operands) -> Form:
    """Rows routed to one matrix each, as in a mixture of experts."""
    count, groups, rows = use.axis.count, use.shape[0], len(use.grad)
    group = torch.bucketize(torch.arange(rows, device=use.grad.device), use.saved("offs").long(), right=True)
    cells = (use.axis.owners(rows, group.device) * groups + group).clamp_(max=count * groups)
    by_cell = Scattered(0, count * groups, cells.masked_fill_(group == groups, count * groups))
    left, right = (by_cell.split(tensor).unflatten(0, (count, groups)) for tensor in (use.saved("self"), use.grad))
    return Factored(left, right)


# Convolutions


@rule(_samples_first, ("input", "transposed", "stride", "padding", "dilation", "groups"), ConvolutionBackward0=1)
def convolution(use: Operands) -> Form:
    grads, inputs = use.axis.split(use.grad), use.axis.split(use.saved("input"))
    if use.saved("transposed"):
        grads, inputs = inputs, grads
    geometry = (use.saved(name) for name in ("stride", "padding", "dilation"))
    stride, padding, dilation = (tuple(given) * ((len(use.shape) - 2) // len(given)) for given in geometry)
    return Patches(grads, inputs, use.shape[2:], stride, padding, dilation, use.saved("groups"))


@rule(
    _not_in_channels,
    reads=(),
    ConvolutionBackward0=2,
    NativeGroupNormBackward0=2,
    NativeBatchNormBackward0=2,
    CudnnBatchNormBackward0=2,
)
def channel_bias(use: Operands) -> Form:
    return use.summed(use.grad, _by_channel(use))


def _by_channel(use: Operands) -> tuple[int, ...]:
    return use.shape + (1,) * (use.grad.ndim - 2)


# Normalisation


@rule(reads={1: ("input", "result1", "result2"), 2: ()}, NativeLayerNormBackward0=(1, 2))
def layer_norm(use: Operands) -> Form:
    if use.slot == 2:
        return use.summed(use.grad)
    return use.summed((wide(use.saved("input")) - use.saved("result1")).mul_(use.saved("result2")).mul_(use.grad))


@rule(reads=("input", "result1"), FusedRmsNormBackward0=1)
def rms_norm(use: Operands) -> Form:
    return use.summed((wide(use.saved("input")) * use.saved("result1")).mul_(use.grad))


@rule(_samples_first, NativeGroupNormBackward0=1)
def group_norm(use: Operands) -> Form:
    # With each image's channels as further groups of one image, torch's own kernel keeps the images apart.
    images, channels = use.grad.shape[:2]
    grad, inputs = (wide(x).reshape(1, images * channels, -1).contiguous() for x in (use.grad, use.saved("input")))
    mean, inverse = (wide(use.saved(name)).reshape(1, -1) for name in ("result1", "result2"))
    sizes = (*grad.shape, mean.shape[1])
    weight = grad.new_ones(images * channels)
    found = torch.ops.aten.native_group_norm_backward(grad, inputs, mean, inverse, weight, *sizes, (False, True, False))
    return use.summed(found[1].view(images, channels))


@rule(_not_in_channels, NativeBatchNormBackward0=1, CudnnBatchNormBackward0=1)
def batch_norm(use: Operands) -> Form:
    if use.saved("training"):
        mean, inverse = use.saved("result1"), use.saved("result2")
    else:
        epsilon = use.saved("eps") or use.saved("epsilon") or 0
        mean, inverse = use.saved("running_mean"), (wide(use.saved("running_var")) + epsilon).rsqrt()
    shape = _by_channel(use)
    return use.summed((wide(use.saved("input")) - mean.view(shape)).mul_(inverse.view(shape)).mul_(use.grad), shape)


# Recurrent cells, which CUDA fuses with their biases. A bias has the gradient of the gates that it is added to.


@rule(_samples_first, ("cx", "result1", "result2"), ThnnFusedLstmCellBackward0=(3, 4))
def lstm_bias(use: Operands) -> Form:
    states = (use.saved(name) for name in ("cx", "result1", "result2"))
    return use.summed(torch.ops.aten._thnn_fused_lstm_cell_backward_impl(*use.grads[:2], *states, False)[0])


@rule(_samples_first, ("result1",), ThnnFusedGruCellBackward0=(3, 4))
def gru_bias(use: Operands) -> Form:
    gates = torch.ops.aten._thnn_fused_gru_cell_backward(use.grad, use.saved("result1"), False)
    return use.summed(gates[use.slot - 3])


# Lookups


def _lookup(use: Operands, indices: Tensor, skipped: int = -1) -> Form:
    count, height = use.axis.count, use.shape[0]
    indices = use.axis.split(indices).reshape(count, -1).long()
    values = use.axis.split(use.grad).reshape(count, indices.shape[1], torch.Size(use.shape[1:]).numel())
    if skipped >= 0:
        values = values.masked_fill((indices == skipped)[..., None], 0)
    return Rows(indices % height, values, height)


@rule(lambda node, slot, layout: not node._saved_scale_grad_by_freq, EmbeddingBackward0=0)
def embedding(use: Operands) -> Form:
    return _lookup(use, use.saved("indices"), signed(use.saved("padding_idx")))


@rule(lambda node, slot, layout: signed(node._saved_dim) % _rank(node) == 0, IndexSelectBackward0=0)
def index_select(use: Operands) -> Form:
    return _lookup(use, use.saved("index"))


def _picks_rows(node: Node, slot: int, layout: Layout) -> bool:
    first, *others = node._saved_indices
    return not others and first is not None and first.dtype != torch.bool


@rule(_picks_rows, IndexBackward0=0)
def index(use: Operands) -> Form:
    return _lookup(use, use.saved("indices")[0].to(use.grad.device))


_BAG_MEAN, _BAG_MAX = 1, 2


def _sums_rows(node: Node, slot: int, layout: Layout) -> bool:
    return node._saved_mode != _BAG_MAX and not node._saved_scale_grad_by_freq


@rule(_sums_rows, EmbeddingBagBackward0=0)
def embedding_bag(use: Operands) -> Form:
    indices, bags = use.saved("indices").long(), len(use.grad)
    positions = torch.arange(len(indices), device=indices.device)
    bag = torch.bucketize(positions, use.saved("offsets").long()[:bags], right=True) - 1
    weights = (indices != signed(use.saved("padding_idx"))).to(wide_dtype(use.grad.dtype))
    if use.saved("mode") == _BAG_MEAN:
        weights = weights / weights.new_zeros(bags).index_add_(0, bag, weights).clamp_(min=1)[bag]
    elif (given := use.saved("per_sample_weights")) is not None:
        weights = weights * given
    by_sample = Scattered(0, use.axis.count, use.axis.owners(bags, bag.device)[bag])
    return Rows(by_sample.split(indices), by_sample.split(use.grad[bag] * weights[:, None]), use.shape[0])
