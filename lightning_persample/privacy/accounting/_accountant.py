"""Epsilon of Poisson-sampled Gaussian steps, from dp-accounting's privacy loss distributions (PLD)."""

import math
from collections import Counter
from functools import lru_cache, reduce
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

# Below this a step's privacy loss overflows the accountant. Infinity is still a true bound.
LEAST_NOISE = 0.01
_MOST_POINTS = 1 << 16
_FINEST_GRID = 2.0**-20
_QUICK_COARSENING = 4


class Entry(NamedTuple):
    sample_rate: float
    noise_multiplier: float
    steps: int


@lru_cache(maxsize=256)
def epsilon(entries: tuple[Entry, ...], delta: float, *, quick: bool = False) -> float:
    """An upper bound on the epsilon of all `entries` together, under add-or-remove.

    It is a function of its arguments alone, so calibration and the final report agree to the last digit. A `quick`
    bound is a little larger, and takes about a millisecond when the last entry has grown since an earlier call.
    """
    if not entries:
        return 0.0
    if min(entry.noise_multiplier for entry in entries) < LEAST_NOISE:
        return math.inf
    # The coarse grid's points are among the fine grid's, so its bound is the larger.
    grid = _grid(entries) * (_QUICK_COARSENING if quick else 1)
    distribution = (_by_doubling if quick else _repeated)(entries[-1], grid)
    if len(entries) > 1:
        distribution = distribution.compose(_composed(entries[:-1], grid))
    return float(distribution.get_epsilon_for_delta(delta))


def _grid(entries: tuple[Entry, ...]) -> float:
    """A power of 2 near a tenth of one step's spread of privacy loss, which overstates epsilon by about 0.2%.

    No fixed grid serves both ends: one that is fine enough at an epsilon of 0.1 takes seconds a call at 50.
    """
    spreads, reaches = [], []
    for rate, noise, _ in entries:
        spreads.append(min(rate * math.sqrt(math.expm1(min(noise**-2, 500))), math.sqrt(rate) / noise))
        farthest = 10 / noise + noise**-2 / 2
        reaches.append(farthest + math.log(rate + (1 - rate) * math.exp(-farthest)))
    return 2.0 ** math.floor(math.log2(max(min(spreads) / 10, max(reaches) / _MOST_POINTS, _FINEST_GRID)))


@lru_cache(maxsize=8)
def _one_step(rate: float, noise: float, grid: float) -> "PrivacyLossDistribution":
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    return from_gaussian_mechanism(noise, sampling_prob=rate, value_discretization_interval=grid)


@lru_cache(maxsize=64)
def _repeated(entry: Entry, grid: float) -> "PrivacyLossDistribution":
    return _one_step(entry.sample_rate, entry.noise_multiplier, grid).self_compose(entry.steps)


@lru_cache(maxsize=32)
def _by_doubling(entry: Entry, grid: float) -> "PrivacyLossDistribution":
    """As `_repeated`, from halves that earlier calls have left in the cache."""
    if entry.steps == 1:
        return _one_step(entry.sample_rate, entry.noise_multiplier, grid)
    part = min(entry.steps & -entry.steps, entry.steps // 2)
    rest = _by_doubling(entry._replace(steps=entry.steps - part), grid)
    return rest.compose(_by_doubling(entry._replace(steps=part), grid))


@lru_cache(maxsize=8)
def _composed(entries: tuple[Entry, ...], grid: float) -> "PrivacyLossDistribution":
    totals: Counter[tuple[float, float]] = Counter()
    for rate, noise, steps in entries:
        totals[rate, noise] += steps
    parts = (_repeated(Entry(*kind, steps), grid) for kind, steps in totals.items())
    return reduce(lambda left, right: left.compose(right), parts)
