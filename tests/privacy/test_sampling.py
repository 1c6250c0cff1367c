from unittest import mock

import lightning as L
import numpy as np
import pytest
import torch
from scipy import stats

from lightning_persample.privacy._random import Randomness, Stream
from lightning_persample.privacy._sampling import PoissonSampler, poisson_draw
from tests.privacy.training import fit, private

CHANCE = 1e-6  # of each assertion failing when the code is right


def assert_binomial(observed, trials, rate):
    """A chi-squared test, over ranges of counts that are each expected 20 times or more."""
    law = stats.binom(trials, rate)
    cuts = np.unique(law.ppf(np.linspace(0, 1, min(len(observed) // 40, 12) + 1)[1:-1]))
    expected = np.diff([0, *law.cdf(cuts), 1]) * len(observed)
    found = np.bincount(np.searchsorted(cuts, observed), minlength=len(expected))
    assert len(expected) > 2
    assert stats.chisquare(found, expected).pvalue > CHANCE


class Tally(L.LightningModule):
    """Item i has the i-th unit vector for its gradient, so a noiseless step spells out its draw."""

    def __init__(self, size):
        super().__init__()
        self.weights = torch.nn.Embedding(size, 1)
        self.draws = []

    def training_step(self, batch, index):
        return self.weights(batch).mean()

    def on_before_optimizer_step(self, optimizer):
        self.draws.append(self.weights.weight.grad.flatten().clone())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


@pytest.mark.slow
def test_draw_sizes_and_counts_of_draws_are_binomial():
    module = Tally(300)
    fit(module, list(range(300)), private(noise_multiplier=0, max_grad_norm=2.0), 400, batch_size=30)
    drawn = (torch.stack(module.draws) * 30).numpy()
    np.testing.assert_allclose(drawn, drawn > 0.5, atol=1e-5)  # once each, and divided by the expected size
    drawn = drawn > 0.5
    assert_binomial(drawn.sum(1), 300, 0.1)
    assert_binomial(drawn.sum(0), 400, 0.1)
    assert len(np.unique(drawn, axis=0)) == 400


@pytest.mark.parametrize(("size", "rate"), [(7, 0.3), (50, 0.9), (400, 0.5)])
def test_each_rank_draws_its_own_items_at_the_rate(size, rate):
    drawn = np.zeros((2000, size), dtype=int)
    for rank in range(3):
        for step, row in enumerate(drawn):
            draw = poisson_draw(Randomness(None, rank), step, dataset_size=size, sample_rate=rate, world_size=3)
            assert draw == sorted(set(draw))
            assert all(index % 3 == rank for index in draw)
            row[draw] += 1
    assert_binomial(drawn.sum(1), size, rate)
    low, high = stats.binom(2000, rate).interval(1 - CHANCE / size)
    assert low <= drawn.sum(0).min() <= drawn.sum(0).max() <= high


def test_a_draw_needs_no_pass_over_the_dataset():
    draw = poisson_draw(Randomness(None, 0), 0, dataset_size=10**13, sample_rate=1e-10, world_size=1)
    assert 800 < len(draw) < 1200
    assert stats.kstest(np.array(draw) / 10**13, "uniform").pvalue > CHANCE


def test_a_rank_that_owns_nothing_draws_nothing():
    assert poisson_draw(Randomness(None, 2), 0, dataset_size=2, sample_rate=0.5, world_size=3) == []


@pytest.mark.slow
def test_each_item_is_drawn_at_its_own_rate_on_its_own_rank():
    weights = np.array([0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 0.1, 1e-300, 400]) / 400
    sampler, rates = PoissonSampler.of(13, 6, weights), np.minimum(1, 6 * weights / weights.sum())
    assert sampler.rate == 1 and sampler.expected_size == pytest.approx(rates.sum())
    drawn = np.zeros((3000, 13), dtype=int)
    for rank in range(2):
        for step, row in enumerate(drawn):
            draw = sampler.draw(Randomness(None, rank), step, 2)
            assert draw == sorted(set(draw)) and all(index % 2 == rank for index in draw)
            row[draw] += 1
    low, high = stats.binom(3000, rates).interval(1 - CHANCE / 13)
    assert (low <= drawn.sum(0)).all() and (drawn.sum(0) <= high).all()
    assert stats.binomtest((drawn[:, 8] & drawn[:, 9]).sum(), 3000, rates[8] * rates[9]).pvalue > CHANCE


def test_one_heavy_item_does_not_make_a_draw_pass_over_the_dataset():
    weights = np.full(200_000, 1e-4)
    weights[7] = 1
    with mock.patch.object(Stream, "integers", autospec=True, side_effect=Stream.integers) as integers:
        assert 7 in PoissonSampler.of(len(weights), 42, weights).draw(Randomness(None, 0), 0, 1)
    assert sum(call.args[1] for call in integers.call_args_list) < 1000
