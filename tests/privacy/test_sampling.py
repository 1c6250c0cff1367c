import lightning as L
import numpy as np
import pytest
import torch
from scipy import stats

from lightning_persample.privacy._random import Randomness
from lightning_persample.privacy._sampling import poisson_draw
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
