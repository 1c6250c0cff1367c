"""Helpers for batch-first tensors, with the names and results of their namesakes in Opacus."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = [
    "calc_sample_norms",
    "calc_sample_norms_one_layer",
    "filter_dilated_rows",
    "sum_over_all_but_batch_and_last_n",
    "unfold2d",
    "unfold3d",
]


def calc_sample_norms(named_params: Iterable[tuple[str, Tensor]], flat: bool = True) -> list[Tensor]:
    """Each sample's L2 norm, from ``(name, [B, ...])`` pairs.

    Returns a list of ``[B]`` tensors: one norm over all the pairs if ``flat``, otherwise one for each pair.
    """
    norms: list[Tensor] = []
    for name, tensor in named_params:
        if tensor.ndim == 0:
            raise ValueError(f"{name!r} has shape (), but needs a batch axis: pass tensors of shape [B, ...].")
        if norms and len(tensor) != len(norms[0]):
            raise ValueError(f"{name!r} holds {len(tensor)} samples, but the tensors before it hold {len(norms[0])}.")
        # The added axis gives a [B] tensor something to reduce: an empty `dim` would mean every axis.
        norms.append(torch.linalg.vector_norm(tensor.unsqueeze(-1), dim=tuple(range(1, tensor.ndim + 1))))
    if not flat:
        return norms
    if not norms:
        raise ValueError("named_params is empty, so the batch size is unknown: pass at least one (name, tensor) pair.")
    return [torch.linalg.vector_norm(torch.stack(norms), dim=0)]


def calc_sample_norms_one_layer(param: Tensor) -> Tensor:
    """Each sample's L2 norm, ``[B]``, from one ``[B, ...]`` tensor."""
    return calc_sample_norms([("param", param)], flat=False)[0]


def sum_over_all_but_batch_and_last_n(tensor: Tensor, n_dims: int) -> Tensor:
    """Sum the axes between the first and the last ``n_dims``: shape ``(1, 2, 3, 4, 5)`` with 2 gives ``(1, 4, 5)``."""
    if not isinstance(n_dims, Integral) or not 0 <= n_dims < tensor.ndim:
        raise ValueError(
            f"n_dims must be a whole number from 0 to {tensor.ndim - 1}, which leaves the batch axis of "
            f"shape {tuple(tensor.shape)} alone; got {n_dims!r}."
        )
    between = tuple(range(1, tensor.ndim - n_dims))
    return tensor.sum(between) if between else tensor


def unfold2d(
    input: Tensor,
    kernel_size: int | Sequence[int],
    padding: int | Sequence[int] | str = 0,
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
) -> Tensor:
    """The sliding blocks of a ``(B, C, H, W)`` tensor, as a new ``(B, C * kH * kW, L)`` tensor.

    It is ``F.unfold`` for any dtype. Each option is an int or a pair, and ``padding`` may also be ``"same"`` or
    ``"valid"``. Further axes before ``H`` count as channels.
    """
    if input.ndim < 3:
        raise ValueError(f"unfold2d needs a tensor of shape (B, C, H, W); got shape {tuple(input.shape)}.")
    return _unfold(input.unsqueeze(1).flatten(1, -3), kernel_size, padding, stride, dilation)


def unfold3d(
    tensor: Tensor,
    kernel_size: int | Sequence[int],
    padding: int | Sequence[int] | str = 0,
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
) -> Tensor:
    """The sliding blocks of a ``(B, C, D, H, W)`` tensor, as a new ``(B, C * kD * kH * kW, L)`` tensor.

    ``weight.flatten(1) @ unfold3d(x, ...)`` is ``conv3d(x, weight, ...).flatten(2)``. Each option is an int or
    a triple, and ``padding`` may also be ``"same"`` or ``"valid"``.
    """
    if tensor.ndim != 5:
        raise ValueError(f"unfold3d needs a tensor of shape (B, C, D, H, W); got shape {tuple(tensor.shape)}.")
    return _unfold(tensor, kernel_size, padding, stride, dilation)


def filter_dilated_rows(
    tensor: Tensor, dilation: Sequence[int], dilated_kernel_size: Sequence[int], kernel_size: Sequence[int]
) -> Tensor:
    """From windows that span a dilated kernel, a new tensor of the entries that the kernel touches.

    The last axes of ``tensor`` have the sizes ``dilated_kernel_size``, and those of the result ``kernel_size``.
    """
    axes = len(kernel_size)
    gaps = _per_axis("dilation", dilation, axes, least=1)
    spans = _per_axis("dilated_kernel_size", dilated_kernel_size, axes, least=1)
    index: tuple[Any, ...] = (..., *(slice(0, span, gap) for span, gap in zip(spans, gaps, strict=True)))
    kept = tensor[index] if tensor.ndim >= axes else tensor
    if kept.shape[-axes:] != tuple(kernel_size):
        raise ValueError(
            f"Shape {tuple(tensor.shape)} with dilation={dilation!r} and dilated_kernel_size={dilated_kernel_size!r} "
            f"leaves windows of {tuple(kept.shape[-axes:])}, which is not kernel_size={kernel_size!r}."
        )
    return _packed(kept)


def _unfold(
    tensor: Tensor,
    kernel_size: int | Sequence[int],
    padding: int | Sequence[int] | str,
    stride: int | Sequence[int],
    dilation: int | Sequence[int],
) -> Tensor:
    axes = tensor.ndim - 2
    kernel = _per_axis("kernel_size", kernel_size, axes, least=1)
    strides = _per_axis("stride", stride, axes, least=1)
    gaps = _per_axis("dilation", dilation, axes, least=1)
    spans = tuple(gap * (size - 1) + 1 for size, gap in zip(kernel, gaps, strict=True))
    margins = [side for pair in reversed(_margins(padding, spans)) for side in pair]
    blocks = F.pad(tensor, margins) if any(margins) else tensor
    if any(span > size for span, size in zip(spans, blocks.shape[2:], strict=True)):
        raise ValueError(
            f"kernel_size={kernel_size!r} with dilation={dilation!r} spans {spans}, which does not fit in the "
            f"padded input {tuple(blocks.shape[2:])}: use a smaller kernel or more padding."
        )
    for axis, (span, step, gap) in enumerate(zip(spans, strides, gaps, strict=True), start=2):
        blocks = blocks.unfold(axis, span, step)[..., ::gap]
    batch, rows, columns = len(tensor), tensor.shape[1] * math.prod(kernel), math.prod(blocks.shape[2:-axes])
    # All of the above are views, and the one copy is fastest with its longest run of nearby values innermost.
    pointwise_channels_last = rows == tensor.shape[1] and tensor.stride(1) == 1
    positions, offsets = range(2, 2 + axes), range(2 + axes, 2 + 2 * axes)
    if blocks.shape[positions[-1]] > kernel[-1] and not pointwise_channels_last:
        return _packed(blocks.permute(0, 1, *offsets, *positions)).view(batch, rows, columns)
    return _packed(blocks.permute(0, *positions, 1, *offsets)).view(batch, columns, rows).mT


def _packed(view: Tensor) -> Tensor:
    """Unlike ``contiguous``, never the caller's own memory."""
    return view.clone(memory_format=torch.contiguous_format)


def _margins(padding: int | Sequence[int] | str, spans: Sequence[int]) -> list[tuple[int, int]]:
    """The zeros before and after each spatial axis."""
    if padding == "same":
        return [((span - 1) // 2, span // 2) for span in spans]
    if padding == "valid":
        return [(0, 0)] * len(spans)
    if isinstance(padding, str):
        raise ValueError(f"padding must be 'same', 'valid', an int or one for each axis; got {padding!r}.")
    return [(size, size) for size in _per_axis("padding", padding, len(spans), least=0)]


def _per_axis(name: str, value: int | Sequence[int], axes: int, least: int) -> tuple[int, ...]:
    sizes = tuple(value) if isinstance(value, Iterable) else (value,) * axes
    if len(sizes) != axes or not all(isinstance(size, Integral) and size >= least for size in sizes):
        raise ValueError(f"{name} must be a whole number of at least {least}, or {axes} of them; got {value!r}.")
    return tuple(int(size) for size in sizes)
