import copy
import math

import numpy as np
import pytest
import torch
from dp_accounting import get_epsilon_gaussian
from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution, from_gaussian_mechanism
from opacus.accountants import PRVAccountant, RDPAccountant
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr
from torch.utils.data import DataLoader

from lightning_persample import PrivacyError, PrivateTraining
from lightning_persample.privacy._settings import PrivacySettings
from lightning_persample.privacy.accounting import _calibration, _distributions
from lightning_persample.privacy.accounting._budget import Budget
from lightning_persample.privacy.accounting._entry import Entry
from lightning_persample.privacy.accounting._ledger import Ledger
from tests.privacy.training import Module, fit, mlp, private, regression, squared_error


def assert_agrees_with_opacus(epsilon, entries):
    accountant, slack = PRVAccountant(), epsilon / 200
    accountant.history = [(noise, rate, steps) for rate, noise, steps in entries]
    assert epsilon == pytest.approx(accountant.get_epsilon(1e-5, eps_error=slack) - slack, rel=0.01)


def run(dp, steps, size=40, **options):
    return fit(Module(mlp()), regression(size), dp, steps, batch_size=4, **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize("target", [0.1, 3, 50])
def test_epsilon_meets_its_target_and_agrees_with_opacus(target):
    dp = private(target_epsilon=target)
    run(dp, 30)
    assert 0.995 * target <= dp.epsilon <= target
    assert_agrees_with_opacus(dp.epsilon, [(0.1, dp.noise_multiplier, 30)])


@pytest.mark.parametrize("entries", [[(256 / 60_000, 1.1, 14_063)], [(0.01, 1.0, 500), (0.2, 4.0, 50), (0.01, 1.0, 9)]])
def test_long_and_composed_ledgers_agree_with_opacus(entries):
    ledger = Ledger.composed(Ledger().after(*entry) for entry in entries)
    assert_agrees_with_opacus(ledger.epsilon(1e-5), entries)


@pytest.mark.slow
def test_a_second_fit_continues_the_ledger_at_its_own_rate():
    dp = private()
    assert (dp.epsilon, dp.steps) == (0, 0)
    run(dp, 5)
    run(dp, 3, size=20)
    assert dp.report().entries == ((0.1, 1.0, 5), (0.2, 1.0, 3))
    assert_agrees_with_opacus(dp.epsilon, dp.report().entries)


@pytest.mark.slow
def test_a_target_holds_over_fits_at_different_rates_and_then_refuses():
    dp = private(target_epsilon=2, total_steps=12)
    run(dp, 6)
    early = dp.noise_multiplier
    with pytest.raises(PrivacyError, match="only 6 of total_steps=12"):
        run(dp, 7)
    run(dp, 6, size=10)
    assert dp.noise_multiplier > 1.5 * early
    assert 1.99 < dp.epsilon <= 2
    with pytest.raises(PrivacyError, match="total_steps"):
        run(dp, 1)
    assert dp.steps == 12


@pytest.mark.slow
def test_a_spent_target_goes_on_only_when_it_is_raised():
    run(private(target_epsilon=2), 5).save_checkpoint("done.ckpt")
    for settings in {"target_epsilon": 2}, {"target_epsilon": 1}, {"target_epsilon": 2, "total_steps": 10}:
        with pytest.raises(PrivacyError, match="used up"):
            run(private(**settings), 10, resume="done.ckpt")
    dp = private(target_epsilon=3)
    run(dp, 10, resume="done.ckpt")
    assert dp.steps == 10
    assert 2.98 < dp.epsilon <= 3


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"bands": 2}])
def test_a_resume_whose_epochs_are_over_takes_no_step_at_the_earlier_noise(changes):
    def training(batch_size, **settings):
        loader = DataLoader(regression(40), batch_size=batch_size)
        return PrivateTraining(net, loader, **{"delta": 1e-5, "max_grad_norm": 1, "target_epsilon": 3} | settings)

    def epoch(private):
        for draw in private:
            draw.backward(lambda batch: squared_error(net, batch))

    net = mlp()
    epoch(first := training(4, epochs=4))
    (second := training(20, epochs=4, **changes)).load_state_dict(first.state_dict())
    with pytest.raises(PrivacyError, match=r"no step left after the 10 .* Raise epochs"):
        epoch(second)
    (third := training(20, epochs=6, **changes)).load_state_dict(second.state_dict())
    epoch(third)
    assert (second.steps, third.steps) == (10, 12) and 2.99 < third.epsilon <= 3


def test_loading_keeps_the_ledger_that_spent_more_and_not_the_longer_one():
    long, costly = private(noise_multiplier=5.0), private(noise_multiplier=0.7)
    run(long, 6)
    run(costly, 2)
    spent = costly.epsilon
    assert spent > long.epsilon
    costly.load_state_dict(long.state_dict())
    long.load_state_dict(costly.state_dict())
    assert (costly.epsilon, long.epsilon, long.steps) == (spent, spent, 2)


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 3)):
            yield from leaves(value[key], (*path, key))
    elif path:
        yield path


def test_damage_to_any_stored_value_is_refused_and_changes_nothing():
    dp = private(clipping="adaptive")
    run(dp, 2).save_checkpoint("good.ckpt")
    good = torch.load("good.ckpt", weights_only=True)["callbacks"][dp.state_key]
    report, paths = dp.report(), list(leaves(good))
    assert len(paths) > 15
    for *parents, last in paths:
        for damage in "missing", math.nan, b"bytes":
            if damage == "missing" and parents[-1:] in (["compared"], ["versions"]):
                continue  # a shorter list of names is a valid one
            state = holder = copy.deepcopy(good)
            for key in parents:
                holder = holder[key]
            if damage == "missing":
                del holder[last]
            else:
                holder[last] = damage
            with pytest.raises(PrivacyError, match="ledger is damaged"):
                dp.load_state_dict(state)
    with pytest.raises(PrivacyError, match="ledger is damaged"):
        dp.load_state_dict(good | {"ledger": good["ledger"] | {"entries": []}})
    with pytest.raises(PrivacyError, match="version 4, newer"):
        dp.load_state_dict(good | {"version": 4})
    assert dp.report() == report


@pytest.mark.slow
@pytest.mark.parametrize("noise", [{"target_epsilon": 0.1}, {"target_epsilon": 50}, {"noise_multiplier": 1.0}])
def test_the_live_epsilon_never_understates_or_falls(noise):
    budget, shown = Budget(PrivacySettings(delta=1e-5, max_grad_norm=1, total_steps=300, **noise)), []
    for size in 1000, 700:
        plan = budget.replan(dataset_size=size, expected_batch_size=50, steps_left=150)
        for step in range(150):
            budget.ledger.add(plan.entry())
            shown.append(budget.live_epsilon)
            if step % 16 == 0 or step == 127:
                assert budget.epsilon <= shown[-1] <= 1.1 * budget.epsilon
    assert shown == sorted(shown)
    assert shown[-1] == budget.epsilon <= noise.get("target_epsilon", math.inf)


@pytest.mark.slow
def test_an_unreachable_target_is_refused():
    with pytest.raises(PrivacyError, match="Raise target_epsilon or delta"):
        run(private(target_epsilon=1e-7, delta=1e-30), 5)


def gaussian_epsilon(noise, delta):
    """Balle and Wang, arXiv 1805.06530, theorem 8."""
    mu = 1 / noise

    def log_delta(epsilon):
        first, second = log_ndtr(mu / 2 - epsilon / mu), epsilon + log_ndtr(-mu / 2 - epsilon / mu)
        return first + math.log(-math.expm1(second - first))

    return brentq(lambda epsilon: log_delta(epsilon) - math.log(delta), 0, mu * mu / 2 + 40 * mu, xtol=1e-13)


@pytest.mark.parametrize("steps", [1, 30, 1000, 100_000])
@pytest.mark.parametrize("total_noise", [0.02, 0.3, 1, 20])
def test_epsilon_is_a_tight_bound_on_the_closed_form_at_every_delta(steps, total_noise):
    ledger = Ledger([Entry(1.0, total_noise * math.sqrt(steps), steps)])
    for delta in [10.0**-digits for digits in (*range(3, 17), 30, 300)]:
        exact = gaussian_epsilon(total_noise, delta)
        assert exact <= ledger.epsilon(delta) <= 1.01 * exact
        assert ledger.epsilon(delta) <= ledger.epsilon_ahead(delta) <= 1.15 * exact


def delta_from_below(rate, noise, steps, epsilon, points=1 << 20):
    """A lower bound on delta, with rounding errors that are relative to it.

    Merging outcomes can only hide a difference, so the best test on any summary of them gives a lower bound. The
    summary is the sum of the steps' rounded losses. Its chances are tilted so that the transform sees their tail.
    """
    spacing = 8 * epsilon / points
    lowest, highest = math.floor(math.log1p(-rate) / spacing), math.ceil(2 * epsilon / spacing)
    losses = np.arange(lowest, highest + 1) * spacing
    with np.errstate(divide="ignore"):
        edges = 0.5 + noise**2 * np.log(np.maximum(np.expm1(losses[1:] - spacing / 2) / rate + 1, 0))
    without, drawn = (-np.diff(ndtr((mean - np.r_[-np.inf, edges, np.inf]) / noise)) for mean in (0, 1))
    present, sums = (1 - rate) * without + rate * drawn, np.arange(points) * spacing
    tilt = min(np.geomspace(0.5, 30, 30), key=lambda t: steps * np.log(present @ np.exp(t * losses)) - t * epsilon)

    def tail(chances, tilt):
        tilted = chances * np.exp(tilt * losses)
        spread = np.roll(np.pad(tilted / tilted.sum(), (0, points - len(tilted))), lowest)
        total = np.fft.irfft(np.fft.rfft(spread) ** steps)
        beyond = (epsilon < sums) & (sums < 4 * epsilon)
        return tilted.sum() ** steps * total[beyond] @ np.exp(-tilt * sums[beyond])

    return tail(present, tilt) - math.exp(epsilon) * tail(without, tilt + 1)


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "noise", "steps"), [(0.2, 3.0, 50), (0.01, 1.5, 2000), (0.004, 2.0, 100_000)])
def test_with_sampling_epsilon_is_a_bound_at_deltas_near_the_rounding(rate, noise, steps):
    for margin in 1e4, 101, 5, 1.1, 0.01:
        delta = margin * 1e-15 * (16 + steps)
        epsilon = Ledger([Entry(rate, noise, steps)]).epsilon(delta)
        assert (0.8 * delta if margin > 100 else 0) < delta_from_below(rate, noise, steps, epsilon) <= delta


def test_each_bound_is_named_and_a_smaller_delta_never_costs_less():
    ledger = Ledger([Entry(0.01, 1.0, 10_000)])
    bounds = [ledger.bound(10.0**-digits) for digits in range(4, 20)]
    assert bounds == sorted(bounds)
    assert "PLD" in bounds[0].source and "RDP" in bounds[-1].source
    assert "closed form" in Ledger([Entry(1.0, 300.0, 100_000)]).bound(1e-12).source
    oracle = RDPAccountant()
    oracle.history = [(1.0, 0.01, 10_000)]
    assert bounds[-1].epsilon == pytest.approx(oracle.get_epsilon(1e-19), rel=0.02)


def test_calibration_at_a_tiny_delta_finds_the_noise_of_the_closed_form():
    budget = Budget(PrivacySettings(delta=1e-15, max_grad_norm=1, target_epsilon=3))
    noise = budget.replan(dataset_size=10, expected_batch_size=10, steps_left=100_000).noise_multiplier
    assert 2.99 < gaussian_epsilon(noise / math.sqrt(100_000), 1e-15) <= 3


@pytest.mark.parametrize("noise", [0.01, 1e6, 1e300])
@pytest.mark.parametrize("delta", [1e-5, 1e-200])
def test_extreme_multipliers_have_a_bound(noise, delta):
    ledger = Ledger([Entry(1.0, noise, 3)])
    exact = gaussian_epsilon(noise / math.sqrt(3), delta) if noise < 1 else 0
    assert exact <= ledger.epsilon(delta) <= ledger.epsilon_ahead(delta) < 1.01 * exact + 1e-3


@pytest.mark.parametrize(("rate", "noise"), [(1.0, 2.0), (0.3, 0.1), (0.02, 1.0), (1e-4, 30.0)])
def test_a_step_has_the_distribution_that_dp_accounting_gives_it(rate, noise):
    grid = _distributions.choose_grid([Entry(rate, noise, 1)], 1024)
    ours = _distributions.one_step(rate, noise, grid)
    theirs = from_gaussian_mechanism(noise, sampling_prob=rate, value_discretization_interval=grid.spacing)
    epsilons = np.minimum(np.arange(-2100, 2100) * grid.spacing, 700)
    np.testing.assert_allclose(
        *(step.get_delta_for_epsilon(epsilons) for step in (ours, theirs)), rtol=1e-7, atol=1e-20
    )


@pytest.mark.slow
@pytest.mark.parametrize("varied", ["noise", "rate"])
def test_many_kinds_of_step_are_overstated_by_under_a_percent(varied):
    rates = np.linspace(0.1, 0.12 if varied == "rate" else 0.1, 80)
    noises = np.linspace(3.0, 2.5 if varied == "noise" else 3.0, 80)
    entries = [Entry(float(rate), float(noise), 2) for rate, noise in zip(rates, noises, strict=True)]
    grid = _distributions.choose_grid(entries, 1 << 16)
    unrounded = _distributions.composed(tuple(entries), grid).get_epsilon_for_delta(1e-5)
    ledger = Ledger(entries)
    assert unrounded <= ledger.epsilon(1e-5) <= 1.01 * unrounded
    assert ledger.epsilon(1e-5) <= ledger.epsilon_ahead(1e-5) <= 1.1 * unrounded


@pytest.mark.slow
def test_a_schedule_of_the_noise_composes_no_more_late_than_early(monkeypatch):
    calls, compose = [], PrivacyLossDistribution.compose
    monkeypatch.setattr(PrivacyLossDistribution, "compose", lambda *parts: calls.append(1) or compose(*parts))
    budget, counts = Budget(PrivacySettings(delta=1e-5, max_grad_norm=1, noise_multiplier=4.0)), []
    budget.replan(dataset_size=100, expected_batch_size=5, steps_left=1000)
    for step in range(400):
        budget.noise_multiplier = 4 - step / 800
        budget.ledger.add(budget.next_step().entry())
        shown = budget.live_epsilon
        counts.append(len(calls))
    assert len(budget.ledger.entries) == 400 and budget.epsilon <= shown <= 1.1 * budget.epsilon
    assert 0 < counts[-1] - counts[-51] <= 2 * counts[49]


def test_a_long_calibration_shows_its_progress(monkeypatch, capsys):
    assert _calibration.least_noise(lambda noise, points: 6 / noise, 3) == pytest.approx(2, rel=1e-3)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(_calibration, "_QUIET_SECONDS", 0)
    _calibration.least_noise(lambda noise, points: 6 / noise, 3)
    assert "Calibrating the noise for epsilon 3" in capsys.readouterr().err


@pytest.mark.slow
def test_calibration_on_a_large_dataset_meets_its_target_with_few_fine_grids():
    grids = []

    def spent(noise, points):
        grids.append((noise, points))
        return Ledger([Entry(1e-4, noise, 100_000)]).bound(1e-8, points=points).epsilon

    assert 2.99 < spent(_calibration.least_noise(spent, 3), 1 << 16) <= 3
    assert len({noise for noise, points in grids if points == 1 << 16}) <= 2


def test_a_million_steps_cost_what_the_one_gaussian_that_they_add_up_to_does():
    exact = get_epsilon_gaussian(1.0, 1e-5)
    assert exact <= Ledger().after(1.0, 1000.0, 10**6).epsilon(1e-5) <= 1.01 * exact
