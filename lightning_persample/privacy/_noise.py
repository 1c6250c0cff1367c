"""Gaussian noise from a secret stream."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_persample.distributed._sum import FlatSum
from lightning_persample.privacy._random import Stream, keyed_generator

_PAIR_BYTES = 12  # 64 bits for the radius and 32 for the angle
_SQUARED_UNIT = 2.0**-126
_CPU_PAIRS = 1 << 18  # stays in the cache, and is long enough for torch to share among threads
_ACCELERATOR_PAIRS = 1 << 21  # few enough copies and kernel launches


@dataclass(frozen=True)
class IndependentNoise:
    """New Gaussian noise at every step. `multiplier` is a whole step's deviation over its sensitivity."""

    multiplier: float
    secure: bool
    bands = 1

    def start(self, total: FlatSum, deviation: float, stream: Stream, step: int) -> None:
        """Overwrite this rank's part of `total` with the noise of `step`."""
        self.fill(total.owned, deviation, stream)

    def fill(self, flats: Sequence[Tensor], deviation: float, stream: Stream) -> None:
        """Overwrite `flats` with independent values."""
        for flat in flats:
            fill_normal(flat, deviation, stream, secure=self.secure)


def add_noise(values: Tensor, deviation: float, stream: Stream) -> None:
    """Add `N(0, deviation²)` to each of the float32 or float64 `values` in place, and round to a public grid.

    The low bits of an unrounded sum show which numbers were added. A deviation of zero changes nothing.
    """
    if deviation == 0 or not values.numel():
        return
    cell = 2.0 ** math.floor(math.log2(deviation) - 8)
    whole, fraction = torch.from_numpy(stream.integers(2 * values.numel()).view("int64")).double().view(2, -1)
    uniform = (whole + (fraction + 0.5) * 2.0**-64) * 2.0**-64
    normal = torch.special.ndtri(uniform.abs()).copysign(uniform).view(values.shape)
    values.copy_((values.cpu().double() + deviation * normal).div_(cell).round_().mul_(cell).add_(0.0))


def fill_normal(out: Tensor, deviation: float, stream: Stream, *, secure: bool) -> None:
    """Overwrite `out`, a flat float32 or float64 tensor, with independent `N(0, deviation²)` values.

    On the CPU, and anywhere if `secure`, every value comes from the stream. Otherwise the stream keys a private
    generator on the device, which is faster and not cryptographic.
    """
    if deviation == 0 or not len(out):
        out.zero_()
    elif out.is_cpu or secure:
        _box_muller(out, deviation, stream)
    else:
        out.normal_(std=deviation, generator=keyed_generator(out.device, *stream.integers(2).tolist()))


def _box_muller(out: Tensor, deviation: float, stream: Stream) -> None:
    most = min(_CPU_PAIRS if out.is_cpu else _ACCELERATOR_PAIRS, len(out) // 2 + 1)
    scratch = out.new_empty(3, most)
    zero, least = out.new_zeros(()), out.new_full((), _SQUARED_UNIT)
    for chunk in out.split(2 * most):
        pairs = (len(chunk) + 1) // 2
        rest = len(chunk) - pairs
        bits = torch.from_numpy(stream.take(_PAIR_BYTES * pairs)).to(out.device)
        radius, angle, wave = scratch[:, :pairs]

        # sqrt(-log u²), for u uniform on (-1, 1). Converting all 64 bits keeps u's relative precision near zero, where
        # the tails come from: they reach 9.3 deviations, against 5.8 from a 24-bit uniform.
        radius.copy_(bits[: 8 * pairs].view(torch.int64))
        torch.addcmul(least, radius, radius, value=_SQUARED_UNIT, out=radius).log_().neg_().sqrt_()
        angle.copy_(bits[8 * pairs :].view(torch.int32)).mul_(math.pi * 2.0**-31)

        torch.addcmul(zero, radius, torch.cos(angle, out=wave), value=deviation, out=chunk[:pairs])
        torch.addcmul(zero, radius[:rest], angle[:rest].sin_(), value=deviation, out=chunk[pairs:])
