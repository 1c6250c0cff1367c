"""An upper bound on the epsilon of Poisson-sampled Gaussian steps, at any delta, from dp-accounting.

The privacy loss distribution (PLD) gives the tightest bound, but its rounding errors are absolute, so they swamp a
small delta. They are taken off delta, and where that leaves little, two looser bounds that work in logarithms compete.
Entries come here through the ledger, which makes each an ordinary one, of one band.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from importlib.metadata import version
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lightning_persample.privacy.accounting._distributions import by_doubling, choose_grid, composed
from lightning_persample.privacy.accounting._entry import Entry

if TYPE_CHECKING:
    from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

# Below this a step's privacy loss overflows the accountant. Infinity is still a true bound.
LEAST_NOISE = 0.01
# More noise is counted as this much.
MOST_NOISE = 1e6
# The most grid points for one step. Many kinds of step, or a group, get fewer, as each takes longer.
FINE = 1 << 16
FEW_KINDS = 32
_POINTS_FOR_MANY = 1 << 13
_POINTS_FOR_A_GROUP = 1 << 12
_QUICK_COARSENING = 4
# The PLD's error in delta grows with the steps, as it raises a Fourier transform to their number.
_ROUNDING_PER_STEP = 1e-15
# The PLD is read through exp(-epsilon), which underflows soon after.
_MOST_PLD_EPSILON = 600
_MOST_PLD_STEPS = 10**7
_ORDERS = (*range(2, 32), *(round(2 ** (quarters / 4)) for quarters in range(20, 45)))

PLD = "privacy loss distribution (PLD) accountant"
RDP = "Renyi differential privacy (RDP) accountant"
GAUSSIAN = "closed form for the Gaussian mechanism"


class Bound(NamedTuple):
    epsilon: float
    method: str = PLD

    @property
    def source(self) -> str:
        return f"{self.method} of dp-accounting {version('dp-accounting')}"


@lru_cache(maxsize=256)
def epsilon(
    entries: tuple[Entry, ...], delta: float, *, quick: bool = False, points: int = FINE, group_size: int = 1
) -> Bound:
    """An upper bound on the epsilon of all `entries` together, for adding or removing `group_size` items.

    It is a function of its arguments alone, so calibration and the final report agree to the last digit. A `quick`
    bound is a little larger, and takes about a millisecond when the last entry has grown since an earlier call.
    Fewer `points` make it quicker and looser too.
    """
    if not entries:
        return Bound(0.0)
    if min(entry.noise_multiplier for entry in entries) < LEAST_NOISE:
        return Bound(math.inf)
    entries, rounding, bounds = _capped(entries), _rounding(entries), []
    if rounding < delta and _is_tractable(entries, group_size):
        found = float(_distribution(entries, quick, points, group_size).get_epsilon_for_delta(delta - rounding))
        if found <= _MOST_PLD_EPSILON:
            if rounding < delta / 100:
                return Bound(found)
            bounds.append(Bound(found))
    if group_size > 1:
        # As if every row were drawn whenever one is.
        entries = tuple(Entry(min(group_size * rate, 1.0), noise / group_size, n) for rate, noise, n, _ in entries)
    if not bounds or rounding > delta / 4:
        bounds.append(Bound(_renyi(entries, delta), RDP))
    return min(*bounds, Bound(_without_sampling(entries, delta), GAUSSIAN))


def attack_rates(entries: tuple[Entry, ...], false_positive_rates: Sequence[float]) -> list[float]:
    """Bounds on the true-positive rate of any test of whether one item was in the data.

    Each (epsilon, delta) that holds bounds it by two lines (Kairouz et al., arXiv 1311.0776). This takes the lowest.
    """
    if not entries:
        return list(false_positive_rates)
    if min(entry.noise_multiplier for entry in entries) < LEAST_NOISE or not _is_tractable(entries, 1):
        return [1.0 for _ in false_positive_rates]
    epsilons = np.concatenate([[0], np.geomspace(1e-3, 12, 300)])
    deltas = _distribution(_capped(entries), False, FINE, 1).get_delta_for_epsilon(epsilons) + _rounding(entries)
    return [
        float(min(1, *(np.exp(epsilons) * rate + deltas), *(1 - np.exp(-epsilons) * (1 - deltas - rate))))
        for rate in false_positive_rates
    ]


def _capped(entries: tuple[Entry, ...]) -> tuple[Entry, ...]:
    return tuple(Entry(rate, min(noise, MOST_NOISE), steps) for rate, noise, steps, _ in entries)


def _rounding(entries: tuple[Entry, ...]) -> float:
    return _ROUNDING_PER_STEP * (16 + sum(entry.steps for entry in entries))


def _is_tractable(entries: tuple[Entry, ...], group_size: int) -> bool:
    """False if the mean privacy loss or the number of steps is so large that the PLD would take gigabytes."""
    mean = sum(n * (group_size * rate / noise) ** 2 / 2 for rate, noise, n, _ in entries)
    return mean < 2 * _MOST_PLD_EPSILON and sum(entry.steps for entry in entries) <= _MOST_PLD_STEPS


def _distribution(entries: tuple[Entry, ...], quick: bool, points: int, group_size: int) -> "PrivacyLossDistribution":
    if len(entries) > FEW_KINDS + 1:
        points = min(points, _POINTS_FOR_MANY)
    grid = choose_grid(entries, points if group_size == 1 else _POINTS_FOR_A_GROUP, group_size)
    if quick:
        # The coarse grid's points are among the fine grid's, so its bound is the larger.
        grid = grid._replace(spacing=grid.spacing * _QUICK_COARSENING)
    latest = by_doubling(entries[-1], grid) if quick else composed(entries[-1:], grid)
    return latest.compose(composed(entries[:-1], grid)) if len(entries) > 1 else latest


def _without_sampling(entries: tuple[Entry, ...], delta: float) -> float:
    """Steps that draw every item are together one Gaussian mechanism (Balle and Wang, arXiv 1805.06530)."""
    from dp_accounting import get_epsilon_gaussian

    noise = sum(steps / noise**2 for _, noise, steps, _ in entries) ** -0.5
    with np.errstate(divide="ignore"):
        # The root finder may stop on either side.
        return float(get_epsilon_gaussian(noise, delta)) * (1 + 1e-9) + 1e-11


def _renyi(entries: tuple[Entry, ...], delta: float) -> float:
    """Mironov et al., arXiv 1908.10530."""
    from dp_accounting.rdp import compute_epsilon

    divergences = np.sum([steps * _step_divergences(rate, noise) for rate, noise, steps, _ in entries], axis=0)
    return float(compute_epsilon(_ORDERS, divergences, delta)[0])


@lru_cache(maxsize=4096)
def _step_divergences(rate: float, noise: float) -> np.ndarray:
    from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
    from dp_accounting.rdp import RdpAccountant

    divergences = RdpAccountant(_ORDERS).compose(PoissonSampledDpEvent(rate, GaussianDpEvent(noise))).rdp
    # One that has been rounded to zero or below would be read as perfect privacy.
    return np.maximum(divergences, 0) + 1e-14
