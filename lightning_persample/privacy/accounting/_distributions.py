"""Building and composing dp-accounting's privacy loss distributions (PLD), and keeping them for the next call.

A step's distribution is put on a grid so that it can only overstate the loss (Doroshenko et al., arXiv 2207.04380).
"""

import math
import pickle
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lightning_persample.privacy.accounting._entry import Entry

if TYPE_CHECKING:
    from dp_accounting.pld.pld_pmf import PLDPmf
    from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

_FINEST_SPACING = 2.0**-20
_KEPT_BYTES = 128 << 20
# Composing at once takes memory in proportion to the steps. Doubling trims the tails as it goes.
_MOST_AT_ONCE = 1 << 18
# Far below what the accountant sets aside for rounding.
_NEGLIGIBLE = 1e-25


class Grid(NamedTuple):
    """The spacing of the privacy losses, and how many items' loss they are."""

    spacing: float
    group_size: int = 1


def choose_grid(entries: Sequence[Entry], most_points: int, group_size: int = 1) -> Grid:
    """A power of 2 near a tenth of one step's spread of privacy loss, which overstates epsilon by about 0.2%.

    No fixed grid serves both ends: one that is fine enough at an epsilon of 0.1 takes seconds a call at 50.
    """
    spread = group_size * min(_spread(rate, noise) for rate, noise, *_ in entries)
    reach = max(_reach(rate, noise, group_size) for rate, noise, *_ in entries)
    return Grid(2.0 ** math.floor(math.log2(max(spread / 10, reach / most_points, _FINEST_SPACING))), group_size)


def _spread(rate: float, noise: float) -> float:
    return min(rate * math.sqrt(math.expm1(min(noise**-2, 500))), math.sqrt(rate) / noise)


def _reach(rate: float, noise: float, group_size: int) -> float:
    """The privacy loss of an outcome ten deviations out."""
    if group_size == 1:
        farthest = 10 / noise + noise**-2 / 2
        return farthest + math.log(rate + (1 - rate) * math.exp(-farthest))
    drawn, chances = _drawn_rows(rate, group_size)
    shifts = drawn / noise
    outcome = np.max(shifts + np.sqrt(np.maximum(100 + 2 * np.log(chances), 0)))
    return float(np.logaddexp.reduce(np.log(chances) + shifts * outcome - shifts**2 / 2))


def _drawn_rows(rate: float, group_size: int) -> tuple[np.ndarray, np.ndarray]:
    """How many of a group's rows a step can draw, and the chance of each count."""
    from scipy.stats import binom

    chances = binom.pmf(np.arange(group_size + 1), group_size, rate)
    (drawn,) = np.nonzero(chances > _NEGLIGIBLE)
    return drawn.astype(float), chances[drawn] / chances[drawn].sum()


_kept: "OrderedDict[Any, tuple[PrivacyLossDistribution, int]]" = OrderedDict()


def _keep(build: Callable[..., "PrivacyLossDistribution"]) -> Callable[..., "PrivacyLossDistribution"]:
    """A cache bounded by bytes, as one distribution takes anything from a kilobyte to ten megabytes."""

    @wraps(build)
    def cached(*arguments: Any) -> "PrivacyLossDistribution":
        key = (build, *arguments)
        if (found := _kept.pop(key, None)) is None:
            distribution = build(*arguments)
            found = distribution, len(pickle.dumps(distribution))
            excess = found[1] + sum(size for _, size in list(_kept.values())) - _KEPT_BYTES
            while excess > 0 and _kept:
                excess -= _kept.popitem(last=False)[1][1]
        _kept[key] = found
        return found[0]

    return cached


@_keep
def one_step(rate: float, noise: float, grid: Grid) -> "PrivacyLossDistribution":
    from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution, from_mixture_gaussian_mechanism

    spacing, group_size = grid
    if rate == 1:
        return PrivacyLossDistribution(_one_direction(rate, noise / group_size, spacing, removing=True))
    if group_size == 1:
        return PrivacyLossDistribution(*(_one_direction(rate, noise, spacing, removing=way) for way in (True, False)))
    # Each row is drawn by itself, so a step's sensitivity is binomial (Ganesh, arXiv 2401.10294).
    return from_mixture_gaussian_mechanism(noise, *_drawn_rows(rate, group_size), value_discretization_interval=spacing)


def _one_direction(rate: float, noise: float, spacing: float, *, removing: bool) -> "PLDPmf":
    """Half of `from_gaussian_mechanism`, which spends most of its time finding the cutoffs one by one in Python."""
    from dp_accounting.pld.pld_pmf import create_pmf_pessimistic_connect_dots_fixed_gap
    from dp_accounting.pld.privacy_loss_mechanism import AdjacencyType, GaussianPrivacyLoss

    sign, direction = (1, AdjacencyType.REMOVE) if removing else (-1, AdjacencyType.ADD)
    loss = GaussianPrivacyLoss(noise, sampling_prob=rate, adjacency_type=direction)
    bounds = loss.connect_dots_bounds()
    lowest, highest = math.floor(bounds.epsilon_lower / spacing), math.ceil(bounds.epsilon_upper / spacing)
    epsilons = np.arange(lowest, highest + 1) * spacing
    # A draw without the item makes up 1 - rate of the outcomes, which limits the loss on one side.
    room = sign * epsilons - (math.log1p(-rate) if rate < 1 else -math.inf)
    reached = epsilons[room > 0]
    cutoffs = -sign * (0.5 + noise**2 * (sign * reached + np.log(-np.expm1(-room[room > 0]) / rate)))
    deltas = -np.expm1(np.minimum(epsilons, 0))
    deltas[room > 0] = loss.mu_upper_cdf(cutoffs) - np.exp(reached + loss.mu_lower_log_cdf(cutoffs))
    masses = create_pmf_pessimistic_connect_dots_fixed_gap(spacing, lowest, highest, np.clip(deltas, 0, 1))
    return masses.to_dense_pmf()


@_keep
def composed(entries: tuple[Entry, ...], grid: Grid) -> "PrivacyLossDistribution":
    """All `entries` together, as a binary tree, so that a change to one entry redoes only the path to it."""
    if len(entries) == 1:
        ((rate, noise, steps, _),) = entries
        return (
            by_doubling(entries[0], grid) if steps > _MOST_AT_ONCE else one_step(rate, noise, grid).self_compose(steps)
        )
    half = 1 << (len(entries) - 1).bit_length() - 1
    return composed(entries[:half], grid).compose(composed(entries[half:], grid))


@_keep
def by_doubling(entry: Entry, grid: Grid) -> "PrivacyLossDistribution":
    """One entry, from halves that earlier calls have left behind. It is the quicker way for an entry that grows."""
    if entry.steps == 1:
        return one_step(entry.sample_rate, entry.noise_multiplier, grid)
    part = min(entry.steps & -entry.steps, entry.steps // 2)
    rest = by_doubling(entry._replace(steps=entry.steps - part), grid)
    return rest.compose(by_doubling(entry._replace(steps=part), grid))
