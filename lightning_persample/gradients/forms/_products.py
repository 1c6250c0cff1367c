"""Matrix products of half-precision operands, at the speed of half precision and with float32 results.

What the model computed in half precision is exact as it stands, so the products of its elements lose nothing in
float32. An operand that has been scaled by clipping weights is no longer a half-precision number. It is split into a
high and a low half, which together are within `SPLIT_ERROR` of it.
"""

from functools import cache

import torch
from torch import Tensor

from lightning_persample import _torch
from lightning_persample.gradients.forms._precision import HALVES, matmul_precision, pieces_to_widen, wide

SPLIT_ERROR = 2.0**-16
_MANY_ROWS, _LONG_ROWS = 64, 384
_FLOAT16_EXPONENT = 15  # Numbers below 2**15 cannot overflow float16 when they are rounded.


@cache
def _has_float32_results() -> bool:
    """From torch 2.8, CUDA multiplies half-precision matrices into a float32 one."""
    return "dtype" in torch.ops.aten.bmm.overloads() and _torch.has_cuda_kernel("aten::bmm.dtype")


@cache
def _cpu_has_tiles() -> bool:
    return _torch.cpu_has_amx()


@cache
def _cpu_has_bfloat16() -> bool:
    return _torch.cpu_has_avx512_bf16() or _cpu_has_tiles()


def multiplies_halves(tensor: Tensor) -> bool:
    """Whether this tensor is in half precision, on hardware that multiplies such matrices into float32 quickly."""
    if tensor.is_cuda:
        return tensor.dtype in HALVES
    return tensor.dtype == torch.bfloat16 and tensor.is_cpu and _cpu_has_tiles()


def rounds_quickly(tensor: Tensor) -> bool:
    """Whether a product of this tensor is faster with a bfloat16 result. Float16 has too little range for one."""
    return tensor.dtype == torch.bfloat16 and (tensor.is_cuda or (tensor.is_cpu and _cpu_has_bfloat16()))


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
        first, *others = pieces_to_widen(rows, -1)
        total = _symmetric_product(wide(rows[..., first]))
        for columns in others:
            total += _symmetric_product(wide(rows[..., columns]))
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
        _add_widened(total, left, right.to(total.dtype) * weights)
    elif left.dtype == torch.bfloat16:
        total.add_(_split_product(left, right * weights))
    else:
        _add_float16(total, left, right, weights)


def _add_widened(total: Tensor, left: Tensor, scaled: Tensor) -> None:
    for columns in pieces_to_widen(left, 2):
        piece = left[:, :, columns].to(total.dtype)
        if len(total) == 1:
            total[0, columns].addmm_(piece[0].T, scaled[0])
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
