import copy
import math

import pytest
import torch
from opacus.accountants import PRVAccountant

from lightning_persample import PrivacyError
from lightning_persample.privacy._settings import PrivacySettings
from lightning_persample.privacy.accounting._budget import Budget
from lightning_persample.privacy.accounting._ledger import Ledger
from tests.privacy.training import Module, fit, mlp, private, regression


def assert_agrees_with_opacus(epsilon, entries):
    accountant, slack = PRVAccountant(), epsilon / 200
    accountant.history = [(noise, rate, steps) for rate, noise, steps in entries]
    assert epsilon == pytest.approx(accountant.get_epsilon(1e-5, eps_error=slack) - slack, rel=0.01)


def run(dp, steps, size=40, **options):
    return fit(Module(mlp()), regression(size), dp, steps, batch_size=4, **options)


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


def test_a_second_fit_continues_the_ledger_at_its_own_rate():
    dp = private()
    assert (dp.epsilon, dp.steps) == (0, 0)
    run(dp, 5)
    run(dp, 3, size=20)
    assert dp.report().entries == ((0.1, 1.0, 5), (0.2, 1.0, 3))
    assert_agrees_with_opacus(dp.epsilon, dp.report().entries)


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


def test_a_spent_target_goes_on_only_when_it_is_raised():
    run(private(target_epsilon=2), 5).save_checkpoint("done.ckpt")
    for settings in {"target_epsilon": 2}, {"target_epsilon": 1}, {"target_epsilon": 2, "total_steps": 10}:
        with pytest.raises(PrivacyError, match="used up"):
            run(private(**settings), 10, resume="done.ckpt")
    dp = private(target_epsilon=3)
    run(dp, 10, resume="done.ckpt")
    assert dp.steps == 10
    assert 2.98 < dp.epsilon <= 3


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
            if damage == "missing" and parents[-1:] == ["compared"]:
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
    with pytest.raises(PrivacyError, match="version 3, newer"):
        dp.load_state_dict(good | {"version": 3})
    assert dp.report() == report


@pytest.mark.parametrize("noise", [{"target_epsilon": 0.1}, {"target_epsilon": 50}, {"noise_multiplier": 1.0}])
def test_the_live_epsilon_never_understates_or_falls(noise):
    budget, shown = Budget(PrivacySettings(delta=1e-5, max_grad_norm=1, total_steps=300, **noise)), []
    for size in 1000, 700:
        plan = budget.replan(dataset_size=size, expected_batch_size=50, steps_left=150)
        for step in range(150):
            budget.spend(plan)
            shown.append(budget.live_epsilon)
            if step % 16 == 0 or step == 127:
                assert budget.epsilon <= shown[-1] <= 1.1 * budget.epsilon
    assert shown == sorted(shown)
    assert shown[-1] == budget.epsilon <= noise.get("target_epsilon", math.inf)


def test_an_unreachable_target_is_refused():
    with pytest.raises(PrivacyError, match="Raise target_epsilon or delta"):
        run(private(target_epsilon=1, delta=1e-30), 5)
