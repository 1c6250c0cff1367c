"""Private selection: run a random number of trials, and release only the best (Papernot and Steinke, arXiv 2110.03620).

The count has the logarithmic distribution, which is the cheapest in the paper's family. The bound needs each trial's
settings to be drawn independently, and the count and the losers to stay secret.
"""

import math
import secrets
from collections.abc import Iterable

import numpy as np

from lightning_persample.privacy.accounting._entry import Entry
from lightning_persample.privacy.study._filter import ORDERS, divergences


def secret_count(mean: float) -> int:
    return int(np.random.default_rng(secrets.randbits(256)).logseries(1 - _stopping(mean)))


def curve_of_a_trial(entries: Iterable[Entry], score_noise: float = math.inf) -> np.ndarray:
    """The Renyi divergence at each of `ORDERS`, for these steps and a score that is as one Gaussian release."""
    return sum((divergences(entry, ORDERS) for entry in entries), np.array(ORDERS) / (2 * score_noise**2))


def curve_of_the_search(trial: np.ndarray, mean: float) -> np.ndarray:
    """The paper's theorem 2, for trials whose curves all lie under `trial`."""
    orders = np.array(ORDERS)
    curve = (
        trial + math.log(mean) / (orders - 1) + np.min((1 - 1 / orders) * trial - math.log(_stopping(mean)) / orders)
    )
    # A divergence never falls as the order rises.
    return np.minimum.accumulate(curve[::-1])[::-1]


def epsilon_of(curve: np.ndarray, delta: float) -> float:
    from dp_accounting.rdp import compute_epsilon

    return float(compute_epsilon(ORDERS, curve, delta)[0])


def _stopping(mean: float) -> float:
    """The distribution's parameter gamma, at which its mean is `(1 / gamma - 1) / log(1 / gamma)`."""
    from scipy.optimize import brentq

    return math.exp(-brentq(lambda log: math.expm1(log) / log - mean, 1e-9, 100, xtol=1e-14))
