"""What a release costs, as a share of a study's budget.

A study chooses each release after seeing the earlier ones, and tight composition is not valid for that in general.
Renyi divergences at one order, fixed in advance, do add up under such choices (Feldman and Zrnic, arXiv 2008.11193).
So a budget is an amount of Renyi divergence, its `capacity`, and a share is a fraction of it. A release that may also
fail with a small probability takes that from a reserve of delta (Whitehouse et al., arXiv 2203.05481).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy.accounting._accountant import LEAST_NOISE, MOST_NOISE
from lightning_persample.privacy.accounting._entry import Entry

# Whole orders only: the divergence of a sampled Gaussian is then a finite sum.
ORDERS = (*range(2, 64), *(round(2 ** (quarters / 4)) for quarters in range(24, 49)))
# Shares may add up to this much over 1, as ten tenths do in floating point. The capacity leaves room for it.
ROUNDING = 1e-9
_RESERVED_DELTA = 0.1
# A plan is for the study's main fit, which is taken to get this share.
_PLANNED_SHARE = 0.9


@dataclass(frozen=True)
class Terms:
    """The cap of a study, whom it protects, and the Renyi order at which its costs are added."""

    epsilon: float
    delta: float
    unit: str
    order: int

    @classmethod
    def best(cls, epsilon: float, delta: float, unit: str, planned: Entry | None = None) -> "Terms":
        """The terms whose order needs the least noise for the `planned` steps, or else for one Gaussian release."""
        every = [cls(epsilon, delta, unit, order) for order in ORDERS]
        most = max(terms.capacity / terms.order for terms in every)
        if most <= 0:
            raise ValueError(f"epsilon={epsilon:g} is too small for a budget at delta={delta:g}. Raise one of them.")
        # Sampling helps less at high orders, so fits gain from the lowest that is about as good for a Gaussian.
        best = next(terms for terms in every if terms.capacity / terms.order >= 0.99 * most)
        if planned is not None:
            lower = [terms for terms in every if terms.order <= best.order]
            best = min(lower, key=lambda terms: terms.noise_for_steps(planned, _PLANNED_SHARE) or math.inf)
        return best

    @property
    def grouped(self) -> bool:
        return self.unit != "item"

    def check_grouping(self, grouped: bool) -> None:
        """A bound on one row is none on a person. Nor is a bound on a group one on each of its rows."""
        if self.grouped and not grouped:
            raise PrivacyError(
                f"This budget protects one {self.unit!r}, so every release needs group_by: the id of each row. If each "
                f"{self.unit!r} has one row, pass group_by=range(number_of_rows)."
            )
        if grouped and not self.grouped:
            raise PrivacyError(
                "This budget protects one item, so a release cannot have group_by. To protect groups of rows, make the "
                'budget with a unit, such as unit="patient".'
            )

    @property
    def reserved_delta(self) -> float:
        """The part of delta that is for thresholds and for releases made elsewhere."""
        return _RESERVED_DELTA * self.delta

    @property
    def capacity(self) -> float:
        """The divergence that still gives `epsilon` (Canonne et al., arXiv 2004.00010, proposition 12)."""
        order, delta = self.order, self.delta - self.reserved_delta
        return (self.epsilon - math.log1p(-1 / order) + math.log(delta * order) / (order - 1)) * (1 - 10 * ROUNDING)

    def gaussian_noise(self, share: float) -> float:
        """The deviation over the sensitivity at which one Gaussian release costs `share`."""
        return math.sqrt(self.order / (2 * share * self.capacity))

    def share_of_steps(self, entry: Entry) -> float:
        return float(divergences(entry, (self.order,))[0]) / self.capacity

    def noise_for_steps(self, entry: Entry, share: float) -> float | None:
        if self.capacity <= 0:
            return None
        return least_noise(lambda noise: self.share_of_steps(entry._replace(noise_multiplier=noise)), share)

    def share_of_epsilon(self, epsilon: float) -> float:
        """The cost of any mechanism with this epsilon: that of randomized response, which is the worst of them."""
        log_moment = np.logaddexp(self.order * epsilon, (1 - self.order) * epsilon) - np.logaddexp(epsilon, 0)
        return (float(log_moment) / (self.order - 1) + 1e-14) / self.capacity


def least_noise(cost: Callable[[float], float], share: float) -> float | None:
    """The least multiplier, to one part in a million, whose `cost` is at most `share`."""
    low, high = LEAST_NOISE, MOST_NOISE
    if cost(high) > share:
        return None
    while high > low * (1 + 1e-6):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if cost(middle) <= share else (middle, high)
    return high


def divergences(entry: Entry, orders: Sequence[int]) -> np.ndarray:
    """The Renyi divergence of an entry's steps at each order (Mironov et al., arXiv 1908.10530)."""
    rate, noise, steps, _ = entry.ordinary()
    return steps * _of_one_step(rate, noise, tuple(orders)) if steps else np.zeros(len(orders))


@lru_cache(maxsize=1024)
def _of_one_step(rate: float, noise: float, orders: tuple[int, ...]) -> np.ndarray:
    from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
    from dp_accounting.rdp import RdpAccountant

    found = RdpAccountant(orders).compose(PoissonSampledDpEvent(rate, GaussianDpEvent(noise))).rdp
    # One that has been rounded to zero or below would be read as perfect privacy.
    return np.maximum(found, 0) + 1e-14
