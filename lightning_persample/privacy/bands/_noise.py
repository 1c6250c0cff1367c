"""Gaussian noise that takes back part of the noise of the last few steps."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from lightning_persample.distributed._sum import FlatSum
from lightning_persample.privacy._noise import IndependentNoise
from lightning_persample.privacy._random import Stream


class _Part(NamedTuple):
    """This rank's values of one parameter. If it changes in any of these ways, it counts as a new parameter."""

    name: str
    size: int
    device: torch.device
    dtype: torch.dtype


class BandedNoise:
    """The noise of one entry of the ledger: `x`, where `sum(coefficients[k] * x[t - k])` is independent `N(0, 1)`.

    The history is at unit scale, so the bound may change between steps. A parameter's history starts when it is first
    trained, and from then on advances at every step: if it paused, one step's band would reach into a unit's next turn.
    """

    def __init__(self, multiplier: float, secure: bool, coefficients: Sequence[float]) -> None:
        self.multiplier, self.secure, self.bands = multiplier, secure, len(coefficients)
        self._coefficients = coefficients
        self._histories: list[_History] = []
        self._values: dict[_Part, Tensor] = {}

    def start(self, total: FlatSum, deviation: float, stream: Stream, step: int) -> None:
        """Overwrite this rank's part of `total` with the noise of `step`. One that was dropped unreleased keeps it."""
        outs = {_Part(name, out.numel(), out.device, out.dtype): out.view(-1) for name, out in total.totals.items()}
        self._take_in([part for part in outs if part not in self._values])
        for history in self._histories:
            # `stream` moves on by as much whether or not this step has been tried before.
            history.advance(step, IndependentNoise(self.multiplier, self.secure), Stream(stream.take(16).tobytes()))
        for part, out in outs.items():
            torch.mul(self._values[part][step % (self.bands - 1)], deviation, out=out)

    def _take_in(self, parts: list[_Part]) -> None:
        alike = defaultdict(list)
        for part in parts:
            alike[part.device, part.dtype].append(part)
        for (device, dtype), members in alike.items():
            sizes = [part.size for part in members]
            rows = torch.zeros(self.bands - 1, sum(sizes), device=device, dtype=dtype)
            self._histories.append(_History(rows, self._coefficients))
            self._values.update(zip(members, rows.split(sizes, dim=1), strict=True))

    def __reduce__(self) -> NoReturn:
        raise TypeError("Earlier noise is secret, so it cannot be pickled or copied. Save state_dict() instead.")


class _History:
    """The last `b - 1` noise vectors of some parameters. That of step `t` is in row `t % (b - 1)`."""

    def __init__(self, rows: Tensor, coefficients: Sequence[float]) -> None:
        self._rows, self._coefficients = rows, coefficients
        self._step: int | None = None

    def advance(self, step: int, independent: IndependentNoise, stream: Stream) -> None:
        if step == self._step:
            return
        first, *others = self._coefficients
        noise = torch.empty_like(self._rows[0])
        independent.fill([noise], 1 / first, stream)
        # Not one matrix product, which torch.set_float32_matmul_precision may round to half precision.
        for age, coefficient in enumerate(others, 1):
            noise.add_(self._rows[(step - age) % len(others)], alpha=-coefficient / first)
        self._rows[step % len(others)], self._step = noise, step
