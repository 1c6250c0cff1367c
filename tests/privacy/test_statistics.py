import lightning as L
import numpy as np
import pytest
import torch
from torch import nn

from lightning_persample.privacy._histogram import split_noise
from lightning_persample.recipes import Digits, DigitsCNN
from lightning_persample.tracking._history import HistoryLogger, read_history
from tests.privacy.training import QUIET, Module, fit, flat, mlp, own_gradients, private, regression

pytestmark = pytest.mark.filterwarnings("ignore:seed=")


def logged(module, items, dp, steps, **options):
    fit(module, items, dp, steps, logger=HistoryLogger("."), log_every_n_steps=1, **options)
    return {key: list(values.values()) for key, values in read_history(".").items()}


def test_the_two_releases_are_together_the_accounted_mechanism():
    for_gradient, for_counts = split_noise(1.7)
    assert (for_gradient**-2 + for_counts**-2) ** -0.5 == pytest.approx(1.7, rel=1e-12)


def test_exact_statistics_are_those_of_the_true_norms_and_marked_as_not_private():
    items, module = regression(200), Module(mlp())
    norms = np.array([flat(gradient).norm() for gradient in own_gradients(module.net, items)])
    rows = logged(module, items, private(statistics="exact", max_grad_norm=1.5), 1)
    assert not any(key.startswith("grad_norm/") for key in rows)
    assert rows["not_private/grad_norm/clipped_fraction"] == [pytest.approx((norms > 1.5).mean())]
    for percent in 25, 50, 75:
        assert rows[f"not_private/grad_norm/p{percent}"] == [pytest.approx(np.percentile(norms, percent), rel=0.2)]


def test_statistics_can_be_turned_off_even_while_the_bound_adapts():
    rows = logged(Module(mlp()), regression(20), private(statistics="off", clipping="adaptive"), 2)
    assert not any("grad_norm/" in key for key in rows)
    assert len(set(rows["privacy/max_grad_norm"])) == 2


@pytest.mark.slow
def test_the_released_counts_carry_their_noise():
    dp = private(noise_multiplier=2.0, clipping="adaptive")
    fit(Module(mlp()), regression(4), dp, 100).save_checkpoint("last.ckpt")
    window = torch.tensor(torch.load("last.ckpt")["callbacks"][dp.state_key]["adaptive"]["window"])
    assert window[:, :-2].std() == pytest.approx(split_noise(2.0)[1], rel=0.07)


@pytest.mark.slow
def test_the_clipped_fraction_on_the_digits_at_batch_64_is_near_the_exact_one():
    """With one seed the runs have the same draws, and the same noise to 1%, so their norms are nearly the same."""
    fractions = []
    for statistics, prefix in ("private", ""), ("exact", "not_private/"):
        torch.manual_seed(0)
        model = DigitsCNN(lr=0.175)
        dp = private(target_epsilon=3, total_steps=690, max_grad_norm=1, statistics=statistics, seed=1)
        options = QUIET | {"logger": HistoryLogger(statistics), "log_every_n_steps": 10, "limit_val_batches": 0}
        L.Trainer(max_steps=200, callbacks=[dp], accelerator="cpu", **options).fit(model, datamodule=Digits(64))
        fractions.append(np.array([*read_history(statistics)[f"{prefix}grad_norm/clipped_fraction"].values()]))
    noisy, exact = fractions
    assert exact[-1] < 0.8 < exact[0]
    assert 0 < np.median(np.abs(noisy - exact)) < 0.1


def test_statistics_stay_finite_when_nearly_every_draw_is_empty():
    dp = private(expected_batch_size=0.01, clipping="adaptive", noise_multiplier=20.0)
    rows = logged(Module(nn.Linear(5, 2), lr=0.0), regression(4), dp, 30)
    assert all(0 <= fraction <= 1 for fraction in rows["grad_norm/clipped_fraction"])
    assert len(rows["grad_norm/p50"]) == 30
    assert 0.9 < dp.report().max_grad_norm < 1.1  # counts that are all noise hardly move it
