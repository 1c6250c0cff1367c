"""Correlated noise together with several ranks, groups, weights and the audit."""

import multiprocessing
import runpy
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning_persample import PerSampleStrategy, PrivacyError, PrivateTraining
from tests.privacy.test_bands import (
    WIDTH,
    Tally,
    assert_banded,
    assert_in_turns,
    draws,
    idle,
    ordinary_epsilon,
    tallies,
    training,
    unit_noise,
)
from tests.privacy.training import Idle, Module, fit, private, regression

pytestmark = pytest.mark.filterwarnings("ignore:seed=")
needs_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")


class Keeping(Module):
    def on_train_end(self):
        torch.save(torch.stack(self.gradients), f"gradients{self.global_rank}.pt")


def on_two_ranks(module, items, dp, steps, batch_size):
    fit(module, items, dp, steps, batch_size=batch_size, devices=2, strategy=PerSampleStrategy(start_method="fork"))
    first, second = (torch.load(f"gradients{rank}.pt") for rank in range(2))
    assert torch.equal(first, second)
    return first


@pytest.mark.slow
@needs_fork
def test_the_shares_of_two_ranks_add_up_to_banded_noise():
    dp = private(bands=3, statistics="off", seed=0)
    assert_banded(6 * on_two_ranks(Keeping(Idle(WIDTH // 2)), regression(24), dp, 8, batch_size=3), 3)
    assert dp.epsilon == ordinary_epsilon(0.75, 1.0, 3)


@pytest.mark.slow
@needs_fork
def test_two_ranks_keep_turns():
    module, dp = Keeping(Tally(300), lambda net, batch: net(batch)), private(bands=4, noise_multiplier=0.0)
    assert_in_turns(on_two_ranks(module, range(300), dp, 20, batch_size=25) > 0, 4, 1 / 6)


def test_a_group_is_drawn_whole_and_in_its_turn():
    model = Tally(400)
    ours = training(model, range(400), 50, bands=4, noise_multiplier=0.0, group_by=torch.arange(400) % 200)
    first, second = tallies(ours, model, 32).split(200, dim=1)
    assert torch.equal(first, second) and ours.report().entries == ((0.125, 0.0, 32, 4),)
    assert_in_turns(first, 4, 1 / 8)


def test_groups_get_banded_noise():
    model, ours = idle(bands=3, group_by=torch.arange(32) // 2, expected_batch_size=4)
    assert_banded([unit_noise(model, ours, draw) for draw in draws(ours, 8)], 3)
    assert ours.epsilon == ordinary_epsilon(0.75, 1.0, 3)


def test_weighted_items_keep_their_rates_and_their_turns():
    model, weights = Tally(400), [1] * 300 + [3] * 100
    loader = DataLoader(range(400), batch_size=50, sampler=WeightedRandomSampler(weights, 400))
    settings = {"delta": 1e-5, "max_grad_norm": 1, "noise_multiplier": 0.0, "seed": 0}
    light, heavy = tallies(PrivateTraining(model, loader, bands=4, **settings), model, 32).split(300, dim=1)
    assert_in_turns(light, 4, 1 / 12)
    assert_in_turns(heavy, 4, 1 / 4)
    with pytest.raises(PrivacyError, match=r"bands=5 .* at most 4"):
        PrivateTraining(model, loader, bands=5, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["none", "a wrong normalisation"])
def test_the_audit_exceeds_the_reported_epsilon_only_under_a_wrong_normalisation(fault):
    audit = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "audit.py"))["audit"]
    result = audit(epsilon=1.0, delta=1e-9, canaries=6000, steps=256, confidence=0.99999, fault=fault, bands=64)
    assert (result.lower_bound > result.reported) == (fault != "none"), result
