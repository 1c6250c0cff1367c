"""Matrix products of half-precision operands, at the speed of half precision and with float32 results.

What the model computed in half precision is exact as it stands, so the products of its elements lose nothing in
float32. An operand that has been scaled by clipping weights is no longer a half-precision number. It is split into a
high and a low half, which together are within `SPLIT_ERROR` of it.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_persample import _torch
from lightning_persample.gradients.forms._precision import HALVES, matmul_precision, pieces_to_widen, wide

SPLIT_ERROR = 2.0**-16
_MANY_ROWS, _LONG_ROWS = 64, 384
_MOST_ROWS, _PIECE_ROWS = 8192, 2048
_MUCH_WORK = 2**25  # Multiply-adds that are worth oneDNN's setting up.
_FLOAT16_EXPONENT = 15  # Numbers below 2**15 cannot overflow float16 when they are rounded.


@cache
def _has_float32_results() -> bool:
    """Whether this build multiplies half-precision matrices into a float32 one."""
    return _torch.has_cuda_kernel("aten::bmm.dtype")


@cache
def _cpu_has_tiles() -> bool:
    return _torch.cpu_has_amx()


@cache
def _cpu_has_bfloat16() -> bool:
    return _torch.cpu_has_avx512_bf16() or _cpu_has_tiles()


@cache
def _gpu_has_bfloat16(device: torch.device) -> bool:
    """Before Ampere, `is_bf16_supported()` is true as well, but cuBLAS has no such product into float32."""
    return torch.cuda.get_device_capability(device) >= (8, 0)


def multiplies_halves(tensor: Tensor) -> bool:
    """Whether this tensor is in half precision, on hardware that multiplies such matrices into float32 quickly."""
    if tensor.is_cuda:
        return tensor.dtype == torch.float16 or rounds_quickly(tensor)
    return tensor.dtype == torch.bfloat16 and tensor.is_cpu and _cpu_has_tiles()


def rounds_quickly(tensor: Tensor) -> bool:
    """Whether a product of this tensor is faster with a bfloat16 result. Float16 has too little range for one."""
    if tensor.dtype != torch.bfloat16:
        return False
    return _gpu_has_bfloat16(tensor.device) if tensor.is_cuda else tensor.is_cpu and _cpu_has_bfloat16()


def exact_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for `[..., m, k]` and `[..., k, n]` with equal leading axes, in float32 or wider."""
    if multiplies_halves(left) and right.dtype == torch.float32:  # Three bfloat16 numbers add up to any float32 one.
        high = right.bfloat16()
        middle = (rest := right - high).bfloat16()
        thirds = _short_product(left, torch.cat([high, middle, rest.sub_(middle)], -1))
        return thirds.unflatten(-1, (3, -1)).sum(-2)
    if left.dtype != right.dtype or not multiplies_halves(left):
        return wide(left) @ wide(right)
    if left.is_cuda and _has_float32_results():
        found = torch.bmm(left.flatten(0, -3), right.flatten(0, -3), out_dtype=torch.float32)
        return found.view(*left.shape[:-1], right.shape[-1])
    return _short_product(left, right)


def _short_product(left: Tensor, right: Tensor) -> Tensor:
    """For operands with no more digits than half precision has. TF32 holds every such number exactly."""
    with matmul_precision("high" if left.is_cuda else "medium"):
        return left.float() @ right.float()


def gram(rows: Tensor) -> Tensor:
    """`[..., T, n]` to `[..., T, T]`: the inner products of the rows, in float32 or wider."""
    if multiplies_halves(rows) and rows.is_cuda:
        return exact_product(rows, rows.mT)
    if rows.dtype not in HALVES:
        return _symmetric_product(rows)
    with matmul_precision("medium" if rows.dtype == torch.bfloat16 and rows.is_cpu else None):
        # That setting sends products to oneDNN, which would copy each half of a symmetric one.
        product = (lambda each: each @ each.mT) if rounds_quickly(rows) else _symmetric_product
        first, *others = pieces_to_widen(rows, -1)
        total = product(wide(rows[..., first]))
        for columns in others:
            total += product(wide(rows[..., columns]))
    return total


def _symmetric_product(rows: Tensor) -> Tensor:
    """`rows @ rows.mT`. Where a CPU has enough to do, it copies one corner from the other."""
    *_, count, width = rows.shape
    if not rows.is_cpu or count < _MANY_ROWS or width < _LONG_ROWS:
        return rows @ rows.mT
    half = count // 32 * 16
    top, bottom = rows[..., :half, :], rows[..., half:, :] @ rows.mT
    return torch.cat([torch.cat([top @ top.mT, bottom[..., :half].mT], -1), bottom], -2)


def add_product(total: Tensor, left: Tensor, right: Tensor, weights: Tensor) -> None:
    """`total += left.mT @ (weights * right)`, for `[G, m, n]`, `[G, R, m]`, `[G, R, n]` and `[G, R, 1]`.

    Each row's share is as exact as float32 makes it, or within `SPLIT_ERROR` where `multiplies_halves(left)`.
    """
    if total.dtype != torch.float32 or not multiplies_halves(left):
        _add_widened(total, left, (right * weights).to(total.dtype))
    elif left.dtype == torch.bfloat16:
        total.add_(_split_product(left, right * weights))
    else:
        _add_float16(total, left, right, weights)


def add_matrix_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left.T @ right`, for matrices of one dtype, with all of its digits."""
    large = _MANY_ROWS <= len(left) <= _MOST_ROWS and len(left) * total.numel() >= _MUCH_WORK
    if not (large and total.is_cpu and total.dtype == torch.float32 and _onednn_is_quicker()):
        total.addmm_(left.T, right)
        return
    if total.stride(0) == 1:
        total, left, right = total.T, right, left
    # Its result is a new tensor, and it copies its first operand. In pieces, neither takes much memory.
    for piece, columns in zip(total.split(_PIECE_ROWS), left.split(_PIECE_ROWS, 1), strict=True):
        piece.add_(_torch.onednn_linear(columns.contiguous().T, right.T))


def _onednn_is_quicker() -> bool:
    """Most CPUs with bfloat16 and no tiles are AMD's. There MKL, behind `addmm`, takes twice the time of oneDNN."""
    mkldnn: Any = torch.backends.mkldnn
    return _cpu_has_bfloat16() and not _cpu_has_tiles() and mkldnn.is_available() and mkldnn.enabled


def _add_widened(total: Tensor, left: Tensor, scaled: Tensor) -> None:
    for columns in pieces_to_widen(left, 2):
        piece = left[:, :, columns].to(total.dtype)
        if len(total) == 1:
            add_matrix_product(total[0, columns], piece[0], scaled[0])
        else:
            total[:, columns].baddbmm_(piece.mT, scaled)


def _split_product(left: Tensor, scaled: Tensor) -> Tensor:
    """`left.mT @ scaled`, where only `left` is in half precision. Both halves of `scaled` go into one product."""
    high = scaled.to(left.dtype)
    both = exact_product(left.mT, torch.cat([high, (scaled - high).to(left.dtype)], 2))
    return torch.add(*both.chunk(2, 2))


def _add_float16(total: Tensor, left: Tensor, right: Tensor, weights: Tensor) -> None:
    """Small weights would underflow float16, so move both operands to the top of its range by powers of two.

    With the rows of `left` all of one size, a row of `scaled` is as large as what it adds, which clipping bounds. So
    no sample can push the others' rows down into underflow.
    """
    peaks = left.abs().amax(2, keepdim=True).float()
    raised = _room_above(peaks)
    scaled = right * (weights / raised).masked_fill_(peaks == 0, 0)
    room = _room_above(scaled.abs().amax())
    total.addcdiv_(_split_product((left * raised).half(), scaled.mul_(room)), room)


def _room_above(peaks: Tensor) -> Tensor:
    """The powers of two that bring these magnitudes just below `2 ** _FLOAT16_EXPONENT`."""
    peaks = peaks.clamp(min=2.0**-100)
    return torch.frexp(peaks).mantissa.mul_(2.0**_FLOAT16_EXPONENT).div_(peaks)
