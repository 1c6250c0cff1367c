"""Gaussian noise from a secret stream, released on a public grid.

The low bits of a floating-point sum show which numbers were added, and so whether an item was among them. So the noisy
sum is rounded to a grid, and lands in the cell that ideal, real-valued noise would give, as nearly as float64 can tell.
Rounding is post-processing, so the accounting is that of the ideal Gaussian mechanism. Each normal value is the
quantile of a uniform number, whose bits come from the stream.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_persample.distributed._sum import FlatSum
from lightning_persample.privacy._random import Stream, keyed_generator

_CELL_BITS = 8  # A cell is the largest power of two that is at most a 256th of the deviation.
_SMALLEST_CELL = 2.0**-110  # float32 can still divide by it
# Covers all of float32's error, as a change in the uniform number on (-1, 1). That error is under a third of this.
_MARGIN = 2.0**-21
_FEW = 1 << 12  # Up to this many values, float64 throughout is quicker than two precisions.
_CPU_CHUNK = 1 << 17  # for each thread; stays in the cache
_ACCELERATOR_CHUNK = 1 << 22  # few enough copies and kernel launches


@dataclass(frozen=True)
class IndependentNoise:
    """New Gaussian noise at every step. `multiplier` is a whole step's deviation over its sensitivity."""

    multiplier: float
    secure: bool
    bands = 1

    def add(self, total: FlatSum, deviation: float, stream: Stream, step: int) -> None:
        """Add the noise of `step` to the part of `total` that this rank owns."""
        for share in total.shares:
            add_noise(share.values, deviation, stream, secure=self.secure)


def add_noise(
    values: Tensor, deviation: float, stream: Stream, *, secure: bool = True, unrounded: Tensor | None = None
) -> None:
    """Add `N(0, deviation²)` to each of `values` in place, and round the sums to a public grid.

    Args:
        values: Contiguous, and float32 or float64.
        deviation: At zero, nothing is added or rounded.
        secure: If False, an accelerator takes its bits from a generator that the stream keys. That is faster, and not
            cryptographic.
        unrounded: A flat tensor like `values`, to which the noise is added too, at unit scale. It is secret.
    """
    if deviation == 0 or not values.numel():
        return
    flat, cell = values.view(-1), max(math.ldexp(1, math.frexp(deviation)[1] - 1 - _CELL_BITS), _SMALLEST_CELL)
    if flat.device.type == "mps":  # It has no float64.
        on_host, normals = flat.cpu(), None if unrounded is None else unrounded.cpu()
        add_noise(on_host, deviation, stream, unrounded=normals)
        flat.copy_(on_host)
        if unrounded is not None and normals is not None:
            unrounded.copy_(normals)
    elif flat.is_cpu and len(flat) > _FEW:
        _add_in_two_precisions(flat, deviation, cell, stream, unrounded)
    else:
        _add_in_float64(flat, deviation, cell, stream, unrounded, secure or flat.is_cpu)


def _add_in_float64(
    values: Tensor, deviation: float, cell: float, stream: Stream, unrounded: Tensor | None, secure: bool
) -> None:
    """Spends 64 bits on each value, and never waits for the device."""
    size = _CPU_CHUNK * torch.get_num_threads() if values.is_cpu else _ACCELERATOR_CHUNK
    generator = None if secure else keyed_generator(values.device, *stream.integers(2).tolist())
    for start in range(0, len(values), size):
        chunk = values[start : start + size]
        if generator is None:
            words = stream.words(len(chunk), chunk.device)
        else:
            words = torch.empty_like(chunk, dtype=torch.int64).random_(-(2**63), None, generator=generator)
        # The chance of a value further out, with the value's sign. Further bits matter only to a word near zero, from
        # which the tails come. That is so rare that a chunk shares one set of them. The tails reach 13 deviations.
        fraction = (int(stream.take(8).view(np.int64)[0]) + 0.5) * 2.0**-64
        tails = words.double().add_(fraction).mul_(2.0**-64)
        normals = torch.special.ndtri(tails.abs()).copysign_(tails)
        _round(torch.add(chunk, normals, alpha=deviation, out=chunk), cell)
        if unrounded is not None:
            unrounded[start : start + size].add_(normals)


def _add_in_two_precisions(
    values: Tensor, deviation: float, cell: float, stream: Stream, unrounded: Tensor | None
) -> None:
    """Finds most cells from 32 bits in float32, and the few sums near an edge in float64 (after arXiv 2607.06320).

    Each sum is computed from a lower and an upper bound on its noise. Floating-point rounding keeps order, so where
    both land in one cell, the exact sum does too.
    """
    size = min(_CPU_CHUNK * torch.get_num_threads(), len(values))
    scratch, zero, one = values.new_empty(2, size), values.new_zeros(()), values.new_ones(())
    middles = values.new_empty(size, dtype=torch.float32)
    scale, unsure = deviation * math.sqrt(2), []
    for start in range(0, len(values), size):
        chunk = values[start : start + size]
        words = stream.take(4 * len(chunk)).view(np.int32)
        middle, (low, high) = middles[: len(chunk)], scratch[:, : len(chunk)].unbind()
        middle.copy_(torch.from_numpy(words)).mul_(2.0**-31)
        # The slope of erfinv(u) is under 1 / (1 - u²). At the far ends the bounds are infinite or NaN, and so differ.
        torch.addcmul(one, middle, middle, value=-1, out=high)
        middle.erfinv_()
        torch.addcdiv(middle, one, high, value=-_MARGIN, out=low)
        torch.addcdiv(middle, one, high, value=_MARGIN, out=high)
        for bound in low, high:
            torch.add(chunk, bound, alpha=scale, out=bound).mul_(1 / cell).round_()
        (at,) = (low.numpy() != high.numpy()).nonzero()
        unsure.append((at + start, words[at], chunk.numpy()[at]))
        torch.add(zero, low, alpha=cell, out=chunk)
        if unrounded is not None:
            middle.numpy()[at] = 0
            unrounded[start : start + size].add_(middle, alpha=math.sqrt(2))

    at, words, sums = map(np.concatenate, zip(*unsure, strict=True))
    normals = _refined(words, stream.blocks_at(at))
    values.numpy()[at] = _round((torch.from_numpy(sums) + deviation * normals).to(values.dtype), cell).numpy()
    if unrounded is not None:
        unrounded.numpy()[at] += normals.numpy()


def _refined(words: np.ndarray, more_bits: np.ndarray) -> Tensor:
    """The normal values of int32 `words`, each continued by two uint64. The tails reach 14.7 deviations."""
    fractions = (more_bits[:, 0] + (more_bits[:, 1] + 0.5) * 2.0**-64) * 2.0**-64
    middles = words + 0.5
    tails = (2.0**31 - 0.5 - np.abs(middles) + fractions) * 2.0**-32
    return torch.special.ndtri(torch.from_numpy(tails)).copysign_(torch.from_numpy(middles))


def _round(values: Tensor, cell: float) -> Tensor:
    # Adding zero clears the sign of a zero, which would tell the two halves of its cell apart.
    return values.mul_(1 / cell).round_().mul_(cell).add_(0.0)
