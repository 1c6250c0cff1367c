"""What a study has really spent, worked out without its own accounting."""

import pytest
from dp_accounting import GaussianDpEvent
from dp_accounting.rdp import RdpAccountant

from lightning_persample.privacy.study import _sums


def epsilon_of(events, budget):
    """At the budget's order, with the nine tenths of delta that are not reserved."""
    accountant = RdpAccountant([budget.report().order])
    for event in events:
        accountant.compose(event)
    return accountant.get_epsilon(0.9 * budget.delta)


def multiplier_of(share, budget):
    """The closed form: a whole budget is one Gaussian mechanism, and variances go inversely with shares."""
    from scipy.optimize import brentq

    whole = brentq(lambda noise: epsilon_of([GaussianDpEvent(noise)], budget) - budget.epsilon, 0.01, 1000)
    return whole / share**0.5


def distance(run, neighbour):
    """How many deviations apart the sums of two runs are, if the second is given the noisy answers of the first.

    A release at multiplier `m` may never put them more than `1 / m` apart. Also returns the number of noisy sums.
    """
    add_noise, seen, squares = _sums.add_noise, [], []

    def recording(values, deviation, stream):
        exact = values.clone()
        add_noise(values, deviation, stream)
        seen.append((exact, deviation, values.clone()))

    def replaying(values, deviation, stream):
        exact, earlier_deviation, noisy = seen[len(squares)]
        assert deviation == earlier_deviation and values.shape == exact.shape and values.isfinite().all()
        squares.append(float((values - exact).square().sum()) / deviation**2)
        values.copy_(noisy)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_sums, "add_noise", recording)
        run()
        patch.setattr(_sums, "add_noise", replaying)
        neighbour()
    assert len(squares) == len(seen)
    return sum(squares) ** 0.5, len(seen)
