"""Gaussian noise from a secret stream."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_persample.privacy._random import Stream, keyed_generator

_PAIR_BYTES = 12  # 64 bits for the radius and 32 for the angle
_CPU_PAIRS = 1 << 14  # a chunk and its temporaries fit the L2 cache
_ACCELERATOR_PAIRS = 1 << 21  # few enough copies and kernel launches


def fill_normal(out: Tensor, deviation: float, stream: Stream, *, secure: bool) -> None:
    """Overwrite `out`, a flat float32 or float64 tensor, with independent `N(0, deviation²)` values.

    On the CPU, and anywhere if `secure`, every value comes from the stream. Otherwise the stream keys a private
    generator on the device, which is faster and not cryptographic.
    """
    on_cpu = out.device.type == "cpu"
    if deviation == 0:
        out.zero_()
    elif on_cpu or secure:
        _fill_from_stream(out, deviation, stream, on_cpu)
    else:
        out.normal_(std=deviation, generator=keyed_generator(out.device, *stream.integers(2).tolist()))


def _fill_from_stream(out: Tensor, deviation: float, stream: Stream, on_cpu: bool) -> None:
    # NumPy's vectorised logarithm and sine beat torch's on a CPU. The two libraries spell them alike.
    xp: Any = np if on_cpu else torch
    values: Any = out.numpy() if on_cpu else out
    most = min(_CPU_PAIRS if on_cpu else _ACCELERATOR_PAIRS, (len(out) + 1) // 2)
    scratch: Any = out.new_empty(3, most)
    scratch = scratch.numpy() if on_cpu else scratch
    for start in range(0, len(out), 2 * max(most, 1)):
        chunk = values[start : start + 2 * most]
        pairs = (len(chunk) + 1) // 2
        bits: Any = stream.take(_PAIR_BYTES * pairs)
        if not on_cpu:
            bits = torch.from_numpy(bits).to(out.device)
        _box_muller(xp, bits, deviation, chunk, *scratch[:, :pairs])


def _box_muller(xp: Any, bits: Any, deviation: float, out: Any, radius: Any, angle: Any, wave: Any) -> None:
    pairs = len(radius)
    # Converting all 64 bits keeps full relative precision near zero, where the tails come from: they reach 9.3
    # deviations, against 5.8 from a 24-bit uniform.
    wide = bits[: 8 * pairs].view(xp.int64)
    wide |= 1
    radius[:] = wide
    xp.abs(radius, out=radius)
    radius *= 2.0**-63
    xp.log(radius, out=radius)
    radius *= -2.0
    xp.sqrt(radius, out=radius)
    radius *= deviation

    angle[:] = bits[8 * pairs :].view(xp.int32)
    angle *= math.pi * 2.0**-31
    xp.multiply(xp.cos(angle, out=wave), radius, out=out[:pairs])
    rest = len(out) - pairs
    xp.multiply(xp.sin(angle, out=wave)[:rest], radius[:rest], out=out[pairs:])
