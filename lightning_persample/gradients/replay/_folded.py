"""Kernels that `vmap` would loop over or take apart, run once with the samples folded into their own first axis.

Only the kernels listed here are folded. Each treats the rows of that axis apart, and a test holds it to that.
A rule gets the `Stacks`, the operator and its arguments, and returns `NotImplemented` to leave the call to `vmap`.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_persample import _torch
from lightning_persample._torch import is_batched
from lightning_persample.gradients.forms._precision import wide
from lightning_persample.gradients.recording._recorder import flat_results

aten = torch.ops.aten

Rule = Callable[..., Any]
FOLDED: dict[Any, Rule] = {}


class Stacks:
    """Between one sample's tensors, as operators see them under `vmap`, and the stacks `[B, ...]` behind them."""

    def __init__(self, size: int, level: int) -> None:
        self.size, self.level = size, level

    def stack(self, tensor: Tensor) -> Tensor:
        stack, axis = _torch.stack_behind(tensor, self.level)
        return stack if axis == 0 else stack.expand(self.size, *stack.shape) if axis is None else stack.movedim(axis, 0)

    def each(self, stack: Any) -> Any:
        return None if stack is None else _torch.as_batched(stack, 0, self.level)

    def folded(self, tensor: Any) -> Any:
        """`[N, ...]` to `[B * N, ...]`."""
        return None if tensor is None else self.stack(tensor).flatten(0, 1)

    def unfolded(self, rows: Any) -> Any:
        return None if rows is None else self.each(rows.unflatten(0, (self.size, len(rows) // self.size)))

    def one_at_a_time(self, op: Any, *args: Any, around: Callable[[], Any] = nullcontext, **kwargs: Any) -> Any:
        """For an operator that `vmap` cannot run. Each sample's call is made within `around()`."""

        def rows(value: Any) -> Sequence[Any]:
            if type(value) is list:
                return list(map(list, zip(*map(rows, value), strict=True))) if value else [value] * self.size
            if not (isinstance(value, Tensor) and is_batched(value)):
                return [value] * self.size
            # Some kernels insist on the plain layout, which a stack may have lost.
            return (self.stack(value) if _torch.schema_of(op).is_mutable else self.stack(value).contiguous()).unbind()

        calls = zip(rows(list(args)), rows(list(kwargs.values())), strict=True)
        with _torch.outside_vmap():
            found = []
            for each, named in calls:
                with around():
                    found.append(op(*each, **dict(zip(kwargs, named, strict=True))))
            if _returns_what_it_wrote(op):
                written = list(_torch.written_tensors(op, args, kwargs))
                return written[0] if isinstance(found[0], Tensor) else written
            columns = zip(*map(flat_results, found), strict=True)
            stacks = [torch.stack(column) if isinstance(column[0], Tensor) else None for column in columns]
        return self.each(stacks[0]) if isinstance(found[0], Tensor) else list(map(self.each, stacks))


def _returns_what_it_wrote(op: Any) -> bool:
    returns = _torch.schema_of(op).returns if hasattr(op, "namespace") else ()
    return any(each.alias_info is not None and each.alias_info.is_write for each in returns)


def folds(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        FOLDED.update({getattr(aten, name).default: rule for name in names if hasattr(aten, name)})
        return rule

    return register


def _shared(*tensors: Tensor | None) -> bool:
    return not any(tensor is not None and is_batched(tensor) for tensor in tensors)


def _summed(stacks: Stacks, rows: Tensor, kept: int, like: Tensor | None) -> Any:
    """Each sample's sum over all but the last `kept` axes of its stack."""
    total = rows.sum(list(range(1, rows.ndim - kept))) if rows.ndim > kept + 1 else rows
    return stacks.each(total if like is None else total.to(like.dtype))


@folds("addmm")
def _addmm(stacks: Stacks, op: Any, bias: Tensor, rows: Tensor, weight: Tensor, **scales: Any) -> Any:
    if not _shared(bias, weight) or bias.ndim != 1:
        return NotImplemented
    return stacks.unfolded(op(bias, stacks.folded(rows), weight, **scales))


@folds("embedding")
def _embedding(stacks: Stacks, op: Any, table: Tensor, *rest: Any) -> Any:
    """`vmap` would join the samples' own tables, where an index that is out of range would read a neighbour's."""
    return NotImplemented if _shared(table) else stacks.one_at_a_time(op, table, *rest)


@folds("as_strided")
def _as_strided(stacks: Stacks, op: Any, x: Tensor, shape: list[int], stride: list[int], *offset: int) -> Any:
    stack = stacks.stack(x)  # Each sample's memory is laid out as it was recorded.
    return stacks.each(op(stack, [stacks.size, *shape], [stack.stride(0), *stride], *offset))


@folds("native_layer_norm", "_fused_rms_norm")
def _layer_norm(stacks: Stacks, op: Any, x: Tensor, shape: list[int], *rest: Any) -> Any:
    if not _shared(*rest[:-1]):
        return NotImplemented
    return list(map(stacks.each, op(stacks.stack(x), shape, *rest)))


@folds("native_layer_norm_backward")
def _layer_norm_backward(stacks: Stacks, op: Any, *args: Any) -> Any:
    grad, x, shape, mean, inverse, weight, bias, wanted = args
    if not _shared(weight, bias):
        return NotImplemented
    grad, x, mean, inverse = (stacks.stack(each).contiguous() for each in (grad, x, mean, inverse))
    inputs = op(grad, x, shape, mean, inverse, weight, bias, [True, False, False])[0] if wanted[0] else None
    scales = _summed(stacks, (wide(x) - mean).mul_(inverse).mul_(grad), len(shape), weight) if wanted[1] else None
    return stacks.each(inputs), scales, _summed(stacks, grad, len(shape), bias) if wanted[2] else None


@folds("_fused_rms_norm_backward")
def _rms_norm_backward(stacks: Stacks, op: Any, *args: Any) -> Any:
    grad, x, shape, inverse, weight, wanted = args
    if not _shared(weight):
        return NotImplemented
    grad, x, inverse = (stacks.stack(each).contiguous() for each in (grad, x, inverse))
    inputs = op(grad, x, shape, inverse, weight, [True, False])[0] if wanted[0] else None
    return stacks.each(inputs), _summed(stacks, (x * inverse).mul_(grad), len(shape), weight) if wanted[1] else None


@folds("native_group_norm")
def _group_norm(stacks: Stacks, op: Any, x: Tensor, weight: Any, bias: Any, count: int, *rest: Any) -> Any:
    if not _shared(weight, bias):
        return NotImplemented
    return list(map(stacks.unfolded, op(stacks.folded(x).contiguous(), weight, bias, stacks.size * count, *rest)))


@folds("native_group_norm_backward")
def _group_norm_backward(stacks: Stacks, op: Any, *args: Any) -> Any:
    """With each sample's channels as further channels of one image, the kernel gives each its own gradients."""
    grad, x, mean, inverse, weight, count, channels, pixels, groups, wanted = args
    if count != 1 or weight is None:
        return NotImplemented
    size, shape = stacks.size, x.shape
    grad, x = (stacks.stack(each).contiguous().view(1, size * channels, pixels) for each in (grad, x))
    mean, inverse = (stacks.stack(each).reshape(1, size * groups) for each in (mean, inverse))
    weights = stacks.stack(weight).reshape(-1)
    inputs, *others = op(grad, x, mean, inverse, weights, 1, size * channels, pixels, size * groups, wanted)
    return None if inputs is None else stacks.each(inputs.view(size, *shape)), *map(stacks.unfolded, others)


@folds("native_batch_norm")
def _batch_norm(stacks: Stacks, op: Any, x: Tensor, *rest: Any) -> Any:
    """In eval mode only. In training mode it is an InstanceNorm, whose statistics must stay with their sample."""
    if rest[4] or not _shared(*rest[:4]):
        return NotImplemented
    out, *unused = op(stacks.folded(x), *rest)
    return stacks.unfolded(out), *unused


@folds("native_batch_norm_backward")
def _batch_norm_backward(stacks: Stacks, op: Any, grad: Tensor, x: Tensor, *rest: Any) -> Any:
    weight, mean, variance, _, _, training, eps, wanted = rest
    if training:
        return NotImplemented
    shape, axes = [-1, *[1] * (x.ndim - 2)], [0, *range(2, x.ndim)]
    inverse = (wide(variance) + eps).rsqrt()
    inputs = (grad * (inverse if weight is None else inverse * weight).view(shape)).to(x.dtype) if wanted[0] else None
    scales = ((grad * (x - mean.view(shape))).sum(axes) * inverse).to(weight.dtype) if wanted[1] else None
    return inputs, scales, grad.sum(axes).to(mean.dtype if weight is None else weight.dtype) if wanted[2] else None


@folds("convolution_backward")
def _convolution_backward(stacks: Stacks, op: Any, grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Any:
    *geometry, wanted = rest
    if wanted[1] or not _shared(weight):
        return NotImplemented
    inputs = (
        op(stacks.folded(grad), stacks.folded(x), weight, *geometry, [True, False, False])[0] if wanted[0] else None
    )
    return stacks.unfolded(inputs), None, grad.sum([0, *range(2, grad.ndim)]) if wanted[2] else None


@folds("nll_loss_forward")
def _nll_loss(stacks: Stacks, op: Any, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    if x.ndim != 2 or not _shared(weight):
        return stacks.one_at_a_time(op, x, target, weight, reduction, ignored)
    targets = stacks.stack(target)
    losses, unused = op(stacks.folded(x), targets.flatten(), weight, 0, ignored)
    if not reduction:
        return stacks.unfolded(losses), unused
    kept = targets != ignored
    totals = wide(losses).view(targets.shape).sum(1)
    counts = (kept if weight is None else weight[targets * kept] * kept).sum(1, dtype=totals.dtype)
    return [stacks.each(each.to(x.dtype)) for each in (totals / counts if reduction == 1 else totals, counts)]


@folds("nll_loss_backward")
def _nll_loss_backward(stacks: Stacks, op: Any, grad: Tensor, x: Tensor, target: Tensor, *rest: Any) -> Any:
    weight, reduction, ignored, total = rest
    if x.ndim != 2 or not _shared(weight):
        return NotImplemented
    each = stacks.folded((grad / total if reduction == 1 else grad).expand(target.shape)).contiguous()
    return stacks.unfolded(op(each, stacks.folded(x), stacks.folded(target), weight, 0, ignored, each.new_zeros(())))


@folds(
    *("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward"),
    *("_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward"),
    *("_scaled_dot_product_efficient_attention", "_scaled_dot_product_efficient_attention_backward"),
    *("_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward"),
)
def _attention(stacks: Stacks, op: Any, *args: Any, **kwargs: Any) -> Any:
    """A tensor with fewer than three axes is a mask for all rows, or the kernel's own seed."""
    count = len(args[0])

    def folded(value: Any) -> Any:
        if not isinstance(value, Tensor) or (_shared(value) and value.ndim < 3):
            return value
        rows = value.reshape(*[1] * (4 - value.ndim), *value.shape) if value.ndim < 3 else value
        return stacks.folded(rows.expand(count, *rows.shape[1:]))

    args, kwargs = tuple(map(folded, args)), {name: folded(value) for name, value in kwargs.items()}
    with _torch.outside_vmap():
        results = op(*args, **kwargs)
    return [stacks.unfolded(each) if isinstance(each, Tensor) and each.ndim >= 3 else each for each in results]


@folds("_thnn_fused_lstm_cell", "_thnn_fused_gru_cell")
def _cell(stacks: Stacks, op: Any, *args: Any) -> Any:
    return (
        list(map(stacks.unfolded, op(*map(stacks.folded, args[:3]), *args[3:])))
        if _shared(*args[3:])
        else NotImplemented
    )


@folds("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(stacks: Stacks, op: Any, *args: Any) -> Any:
    gates, state, _ = map(stacks.unfolded, op(*map(stacks.folded, args[:-1]), False))
    return gates, state, _over_rows(gates) if args[-1] else None


@folds("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(stacks: Stacks, op: Any, *args: Any) -> Any:
    inputs, hidden, state, _, _ = map(stacks.unfolded, op(*map(stacks.folded, args[:-1]), False))
    return inputs, hidden, state, *(_over_rows(each) if args[-1] else None for each in (inputs, hidden))


def _over_rows(gates: Tensor) -> Tensor:
    return gates[0] if len(gates) == 1 else gates.sum(0)
