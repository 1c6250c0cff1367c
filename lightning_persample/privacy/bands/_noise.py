"""Gaussian noise that takes back part of the noise of the last few steps."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from lightning_persample.distributed._sum import FlatSum, Part
from lightning_persample.privacy._noise import add_noise
from lightning_persample.privacy._random import Stream


class BandedNoise:
    """The noise of one entry of the ledger: `x`, where `sum(coefficients[k] * x[t - k])` is independent `N(0, 1)`.

    A history holds the last `b - 1` values of `coefficients[0] * x`, unrounded, with step `t` in row `t % (b - 1)`. It
    is at unit scale, so the bound may change between steps. A part's history starts when this rank first owns it, and
    then advances at every step, trained or not: if it paused, one step's band would reach into a unit's next turn.
    Starting a history again at zero is safe at any step, as that only cuts the earlier steps' bands short.
    """

    def __init__(self, multiplier: float, secure: bool, coefficients: Sequence[float]) -> None:
        self.multiplier, self.secure, self.bands = multiplier, secure, len(coefficients)
        self._coefficients = coefficients
        self._places: list[dict[Part, slice]] = []
        self._histories: list[Tensor] = []  # one for each share of the sum
        self._untrained: dict[Part, Tensor] = {}
        self._next_step: int | None = None

    def add(self, total: FlatSum, deviation: float, stream: Stream, step: int) -> None:
        """Add the noise of `step` to the part of `total` that this rank owns."""
        if step != self._next_step:  # The last step was interrupted, and may have left its row half written.
            self._places, self._histories, self._untrained = [], [], {}
        self._next_step = None
        self._follow(total)
        for share, history in zip(total.shares, self._histories, strict=True):
            self._advance(history, share.values, deviation / self._coefficients[0], stream, step)
        for history in self._untrained.values():
            self._advance(history, torch.zeros_like(history[0]), 1.0, stream, step)
        self._next_step = step + 1

    def _advance(self, history: Tensor, values: Tensor, deviation: float, stream: Stream, step: int) -> None:
        first, *others, last = self._coefficients
        # Not one matrix product, which torch.set_float32_matmul_precision may round to half precision.
        row = history[step % len(history)].mul_(-last / first)
        for age, coefficient in enumerate(others, 1):
            row.add_(history[(step - age) % len(history)], alpha=-coefficient / first)
        add_noise(values.add_(row, alpha=deviation), deviation, stream, secure=self.secure, unrounded=row)

    def _follow(self, total: FlatSum) -> None:
        """Lay the histories out as the sum is, if other parameters are trained than at the last step."""
        places = [share.places for share in total.shares]
        if places == self._places and [len(s.values) for s in total.shares] == [h.shape[1] for h in self._histories]:
            return
        known = self._untrained
        for earlier, history in zip(self._places, self._histories, strict=True):
            known |= {part: history[:, place] for part, place in earlier.items()}
        self._places = places
        self._histories = [share.values.new_zeros(self.bands - 1, len(share.values)) for share in total.shares]
        for now, history in zip(places, self._histories, strict=True):
            for part in now.keys() & known.keys():
                history[:, now[part]] = known[part]
        self._untrained = {part: rows.clone() for part, rows in known.items() if part.name not in total.totals}

    def __reduce__(self) -> NoReturn:
        raise TypeError("Earlier noise is secret, so it cannot be pickled or copied. Save state_dict() instead.")
