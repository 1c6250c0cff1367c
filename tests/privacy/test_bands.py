"""Correlated noise, seen from outside: from the gradients that are released and the items that a loss function gets."""

import copy
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_persample import PrivacyError, PrivacyReport, PrivateTraining, plan_privacy
from lightning_persample.privacy.bands import _choice
from lightning_persample.privacy.bands._coefficients import coefficients, running_error
from lightning_persample.privacy.bands._noise import BandedNoise
from tests.privacy.training import MODES, Idle, Module, fit, mlp, private, regression

pytestmark = pytest.mark.filterwarnings("ignore:seed=")
WIDTH = 100_000
TOLERANCE = 6 * math.sqrt(2 / WIDTH)  # six deviations of an estimated variance


class Tally(nn.Module):
    """Item `i` has a gradient of 1 on weight `i` alone, so a step without noise shows its draw."""

    def __init__(self, size):
        super().__init__()
        self.weights = nn.Embedding(size, 1)

    def forward(self, items):
        return self.weights(items).mean()


def training(model, items, batch_size, **settings):
    noise = {} if "target_epsilon" in settings else {"noise_multiplier": 1.0}
    defaults = {"delta": 1e-5, "max_grad_norm": 1.0, "seed": 0, "statistics": "off"} | noise
    return PrivateTraining(model, DataLoader(items, batch_size=batch_size), **defaults | settings)


def draws(private, steps):
    return itertools.islice(itertools.chain.from_iterable(itertools.repeat(private)), steps)


def idle(**settings):
    model = Idle(WIDTH)
    return model, training(model, torch.zeros(32, 5), 4, **settings)


def unit_noise(model, private, draw):
    """Takes a step, and returns its noise over the multiplier and the bound."""
    scale = private.noise_multiplier * private.max_grad_norm / 4
    draw.backward(lambda batch: model(batch).mean())
    return model.unused.grad.double() / scale


def precision_of(noise):
    """The inverse of the covariance between steps, from one row of noise for each."""
    noise = torch.stack(list(noise))
    return torch.linalg.inv(noise @ noise.T / noise.shape[1])


def assert_banded(noise, bands, norm=1.0):
    """The inverse is MᵀM, so its diagonal holds the squared norms of M's columns."""
    precision = precision_of(noise) / (norm**2 - 7.25**-2)  # The noisy loss has the rest.
    assert precision.triu(bands).abs().max() < TOLERANCE
    assert precision.diagonal().max() == pytest.approx(1, abs=TOLERANCE)
    assert precision.diagonal(bands - 1).min() > 3 * TOLERANCE


def assert_in_turns(drawn, bands, rate):
    """`drawn` is `[steps, items]`."""
    steps, items = drawn.nonzero().T
    assert len({*zip(items.tolist(), (steps % bands).tolist(), strict=True)}) == len(items.unique())
    assert drawn.float().mean() == pytest.approx(rate, rel=0.15)


def ordinary_epsilon(rate, noise, steps):
    size = 1 << 20
    return plan_privacy(
        dataset_size=size, expected_batch_size=rate * size, delta=1e-5, steps=steps, noise_multiplier=noise
    ).epsilon


@pytest.mark.parametrize("bands, steps", [(2, 30), (4, 24), (16, 120), (16, 5)])
def test_the_coefficients_have_the_least_error_that_dense_matrices_find_nearby(bands, steps):
    def error(column, steps):
        matrix = sum(value * np.eye(steps, k=-k) for k, value in enumerate(column / np.linalg.norm(column)))
        return np.square(np.linalg.inv(matrix).cumsum(0)).sum() / steps

    best, length = np.array(coefficients(bands, steps)), max(steps, bands)
    assert 0.99999 < np.linalg.norm(best) < 1 and (np.diff(best) < 0).all()
    assert running_error(bands, steps) == pytest.approx(error(best, steps), rel=1e-4)
    for change in np.random.default_rng(0).normal(0, 0.01, (20, bands)):
        assert error(best + change, length) > error(best, length) * (1 - 1e-5)


@pytest.mark.parametrize("bands", [2, 5])
def test_the_inverse_of_the_covariance_is_banded_with_columns_of_norm_one(bands):
    model, private = idle(bands=bands, epochs=2)
    noise = [unit_noise(model, private, draw) for draw in draws(private, 16)]
    assert_banded(noise, bands)
    assert torch.stack(noise).cumsum(0).square().mean() == pytest.approx(running_error(bands, 16), rel=TOLERANCE)


@pytest.mark.parametrize("mode", MODES)
def test_every_clipping_mode_keeps_the_bands_and_leaves_the_histogram_its_share(mode):
    model, private = idle(bands=3, clipping=mode, statistics="private", noise_multiplier=0.01)
    assert_banded([unit_noise(model, private, draw) for draw in draws(private, 8)], 3, norm=math.sqrt(1 - 1 / 49))
    assert (private.max_grad_norm < 0.5) == (mode == "adaptive")


def test_the_noise_of_the_counts_stays_independent():
    model = Idle(5)
    private = training(model, torch.zeros(32, 5), 4, bands=4, clipping="adaptive", noise_multiplier=10.0)
    for draw in draws(private, 60):
        draw.backward(lambda batch: model(batch).mean())
    counts = torch.tensor(private.state_dict()["adaptive"]["window"])[:, 1:-2] / 70
    assert counts.std() == pytest.approx(1, abs=0.07) and (counts[1:] * counts[:-1]).mean().abs() < 0.1


def test_a_falling_bound_does_not_break_the_norm():
    model, private = idle(bands=3)
    noise = []
    for draw in draws(private, 8):
        private.max_grad_norm /= 4
        noise.append(unit_noise(model, private, draw))
    assert_banded(noise, 3)
    assert private.report().entries == ((0.125, 1.0, 8, 3),)


@pytest.mark.slow
def test_the_history_of_a_parameter_advances_while_it_is_not_trained():
    model, private = idle(bands=3)
    noise = []
    for step, draw in enumerate(draws(private, 14)):
        if step % 2:
            noise.append(unit_noise(model, private, draw))
        else:
            draw.backward(lambda batch: model(batch).mean(), parameters=model.used.parameters())
    model, private = idle(bands=3)
    always = [unit_noise(model, private, draw) for draw in draws(private, 13)]
    assert (precision_of(noise) - precision_of(always[::2])).abs().max() < TOLERANCE


def test_a_step_that_fails_leaves_no_gap_in_the_noise():
    model, private = idle(bands=2, expected_batch_size=16)
    noise = [4 * unit_noise(model, private, draw) for draw in draws(private, 3)]
    with pytest.raises(ZeroDivisionError):
        next(iter(private)).backward(lambda batch: 1 / 0)
    noise += [4 * unit_noise(model, private, draw) for draw in draws(private, 3)]
    assert private.steps == 7  # It was spent on noise alone, which later steps take back.
    model, private = idle(bands=2, expected_batch_size=16)
    unbroken = [4 * unit_noise(model, private, draw) for draw in draws(private, 7)]
    assert (precision_of(noise) - precision_of(unbroken[:3] + unbroken[4:])).abs().max() < TOLERANCE


@pytest.mark.parametrize("event", ["multiplier", "load"])
def test_a_new_entry_starts_with_no_history_and_pays_for_its_unfinished_round(event):
    model, private = idle(bands=4)
    noise = []
    for step, draw in enumerate(draws(private, 10)):
        if step == 5 and event == "load":
            private.load_state_dict(private.state_dict())
        elif step == 5:
            private.noise_multiplier = 1.0 + 1e-9
        noise.append(unit_noise(model, private, draw))
    assert precision_of(noise)[:5, 5:].abs().max() < TOLERANCE
    assert_banded(noise[5:], 4)
    assert [entry[2:] for entry in private.report().entries] == [(5, 4), (5, 4)]
    assert private.epsilon == pytest.approx(ordinary_epsilon(0.5, 1.0, 4), rel=1e-4)


def test_earlier_noise_is_never_stored():
    model, private = idle(bands=4)
    for draw in draws(private, 2):
        unit_noise(model, private, draw)
    assert len(pickle.dumps(private.state_dict())) < 2000
    with pytest.raises(TypeError, match="secret"):
        copy.deepcopy(BandedNoise(1.0, True, coefficients(4, 8)))


def tallies(private, model, steps):
    drawn = []
    for draw in draws(private, steps):
        draw.backward(model)
        drawn.append(model.weights.weight.grad[:, 0] > 0)
    return torch.stack(drawn)


def test_an_item_is_drawn_only_in_its_turn_at_bands_times_the_rate():
    model = Tally(400)
    drawn = tallies(training(model, range(400), 50, bands=4, noise_multiplier=0.0, seed=None), model, 64)
    assert_in_turns(drawn, 4, 1 / 8)
    assert drawn.sum(0).float().var() == pytest.approx(16 * 0.5 * 0.5, rel=0.4)


@pytest.mark.slow
def test_turns_are_independent_and_new_for_each_run():
    model = Tally(400)
    runs = [
        tallies(training(model, range(400), 100, bands=4, noise_multiplier=0.0, seed=None), model, 4) for _ in "abc"
    ]
    assert all((drawn.sum(0) == 1).all() for drawn in runs)
    assert len({size for drawn in runs for size in drawn.sum(1).tolist()}) > 2
    first, second, _ = (drawn.int().argmax(0) for drawn in runs)
    for one, other in (first, second), (first[1:], first[:-1]), (first[4:], first[:-4]):
        assert (one == other).float().mean() == pytest.approx(0.25, abs=0.12)


def test_the_callback_keeps_turns_over_epochs_and_accumulated_batches():
    module = Module(Tally(300), lambda net, batch: net(batch))
    fit(
        module, range(300), private(bands=4, noise_multiplier=0.0, seed=0), 20, batch_size=25, accumulate_grad_batches=2
    )
    assert_in_turns(torch.stack(module.gradients) > 0, 4, 1 / 6)


def test_the_callback_releases_banded_noise_with_accumulation():
    module, dp = Module(Idle(WIDTH // 2)), private(bands=3, statistics="off", seed=0)
    fit(module, regression(24), dp, 8, batch_size=3, accumulate_grad_batches=2)
    assert_banded([6 * gradient for gradient in module.gradients], 3)
    assert dp.epsilon == ordinary_epsilon(0.75, 1.0, 3)


def test_a_new_loader_or_fit_starts_a_new_entry():
    class Reloading(Module):
        def train_dataloader(self):
            return DataLoader(regression(24), batch_size=4)

    dp = private(bands=4)
    trainer = fit(Module(mlp()), regression(24), dp, 3, batch_size=4)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    type(trainer)(max_epochs=2, reload_dataloaders_every_n_epochs=1, callbacks=[dp], **options).fit(Reloading(mlp()))
    assert [entry[2:] for entry in dp.report().entries] == [(3, 4), (6, 4), (6, 4)]


@pytest.mark.slow
def test_a_resume_stays_within_the_target_and_the_checkpoint_tells_the_bands(tmp_path):
    settings, items, path = {"bands": 4, "target_epsilon": 2.0, "total_steps": 16}, regression(64), tmp_path / "a.ckpt"
    first, second = private(**settings), private(**settings)
    fit(Module(mlp()), items, first, 6, batch_size=8).save_checkpoint(path)
    fit(Module(mlp()), items, second, 16, batch_size=8, resume=path)
    assert [entry[2:] for entry in second.report().entries] == [(6, 4), (10, 4)]
    assert second.noise_multiplier > first.noise_multiplier and 1.98 < second.epsilon <= 2.0

    stored = PrivacyReport.load(path)
    assert (stored.epsilon, stored.entries, stored.bands) == (first.epsilon, first.report().entries, 4)
    assert private(continues=stored).epsilon == first.epsilon
    assert "4 bands" in str(stored) and "4 bands" in stored.markdown()


def test_the_plan_is_what_the_fit_uses():
    plan = plan_privacy(dataset_size=32, expected_batch_size=4, delta=1e-5, steps=10, target_epsilon=2.0, bands=4)
    assert (plan.sample_rate, plan.steps) == (0.125, 10)
    assert plan.epsilon == ordinary_epsilon(0.5, plan.noise_multiplier, 3)
    dp = private(bands=4, target_epsilon=2.0)
    fit(Module(mlp()), regression(32), dp, 10, batch_size=4)
    assert (dp.noise_multiplier, dp.epsilon) == (plan.noise_multiplier, plan.epsilon)


def test_epsilon_for_a_group_covers_members_whose_turns_overlap():
    """Every item is drawn in each of its turns, so two with adjacent turns make one Gaussian mechanism."""
    model = Idle(5)
    private = training(model, torch.zeros(8, 5), 4, bands=2, noise_multiplier=8.0, epochs=3)
    for draw in draws(private, 6):
        draw.backward(lambda batch: model(batch).mean())
    sensitivity = np.linalg.norm(np.convolve(np.ones(6), coefficients(2, 6))[:6])
    assert private.report().epsilon_at(1e-5, group_size=2) >= ordinary_epsilon(1, 8 / sensitivity, 1)


@pytest.mark.slow
def test_auto_takes_bands_where_they_help_and_keeps_within_its_memory(monkeypatch):
    def chosen(batch_size, epochs, **settings):
        settings = settings or {"target_epsilon": 8.0}
        return training(nn.Linear(5, 1), range(64), batch_size, epochs=epochs, bands="auto", **settings).report().bands

    assert chosen(8, 1) == chosen(8, 1, noise_multiplier=0.6) == 8
    assert chosen(64, 4) == chosen(8, 1, noise_multiplier=0.0) == 1
    monkeypatch.setattr(_choice, "AUTO_BYTES", 2 * 6 * 4)
    assert chosen(8, 1) <= 3


def test_auto_through_the_callback():
    dp = private(bands="auto", target_epsilon=8.0)
    fit(Module(mlp()), regression(32), dp, 8, batch_size=4)
    assert dp.report().bands > 1 and len(dp.report().entries) == 1 and 7.9 < dp.epsilon <= 8


def test_too_many_bands_is_an_error_that_gives_the_most():
    with pytest.raises(PrivacyError, match=r"bands=9 .* at most 8"):
        idle(bands=9)
    with pytest.raises(PrivacyError, match=r"bands=9 .* at most 8"):
        fit(Module(mlp()), regression(32), private(bands=9), 2, batch_size=4)
    with pytest.raises(PrivacyError, match=r"bands=50 .* at most 49"):
        plan_privacy(dataset_size=49, expected_batch_size=1, delta=1e-5, steps=1, noise_multiplier=1, bands=50)
    with pytest.raises(PrivacyError, match="needs a set length"):
        idle(bands="auto")


@pytest.mark.parametrize("bands", [0, -2, 2.5, True, None, "many", math.nan])
def test_bad_bands(bands):
    with pytest.raises(ValueError, match="bands must be"):
        private(bands=bands)


@pytest.mark.parametrize("bands", [0, 9, "4"])
def test_a_ledger_with_impossible_bands_is_damaged(bands):
    state = private().state_dict()
    state["ledger"] = {"version": 2, "entries": [[0.125, 1.0, 3, bands]], "steps": 3}
    with pytest.raises(PrivacyError, match="damaged"):
        private().load_state_dict(state)
