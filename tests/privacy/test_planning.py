import dataclasses
import math
import tracemalloc

import numpy as np
import pytest
from scipy.signal import lfilter

from lightning_persample import plan_privacy
from lightning_persample.privacy.bands._coefficients import coefficients, running_error
from tests.privacy.training import Module, fit, mlp, private, regression

SETTINGS = {"dataset_size": 42, "expected_batch_size": 8, "delta": 1e-5}


@pytest.mark.parametrize("goal", [{"target_epsilon": 2}, {"noise_multiplier": 0.9}])
@pytest.mark.parametrize("batch", [8, 100])
def test_a_fit_does_what_was_planned(goal, batch):
    plan = plan_privacy(**SETTINGS | {"expected_batch_size": batch}, epochs=2, **goal)
    dp = private(**goal)
    fit(Module(mlp()), regression(42), dp, -1, batch_size=batch, max_epochs=2)
    assert dataclasses.asdict(plan).items() <= dataclasses.asdict(dp.report()).items()
    assert plan == plan_privacy(**SETTINGS | {"expected_batch_size": batch}, steps=plan.steps, **goal)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.epsilon = 0


@pytest.mark.slow
def test_no_noise_and_a_billion_steps_are_planned_too():
    assert plan_privacy(**SETTINGS, steps=1, noise_multiplier=0).epsilon == math.inf
    assert 2.99 < plan_privacy(**SETTINGS, steps=10**9, target_epsilon=3).epsilon <= 3


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"epochs": 1}, "exactly one of epochs and steps"),
        ({"steps": None}, "exactly one of epochs and steps"),
        ({"noise_multiplier": 1}, "exactly one of target_epsilon and noise_multiplier"),
        ({"steps": 0}, "steps must be"),
        ({"steps": None, "epochs": 1.5}, "epochs must be"),
        ({"dataset_size": "many"}, "dataset_size must be"),
        ({"expected_batch_size": math.nan}, "expected_batch_size must be"),
        ({"delta": 1}, "delta must be"),
    ],
)
def test_bad_settings_are_named(changes, words):
    with pytest.raises(ValueError, match=words):
        plan_privacy(**SETTINGS | {"steps": 5, "target_epsilon": 1} | changes)


@pytest.mark.parametrize(
    "absurd", [{"epochs": 1e308}, {"epochs": 10**400}, {"epochs": 1e15}, {"expected_batch_size": 1e-320}], ids=range(4)
)
def test_an_absurd_value_gets_a_short_message(absurd):
    usual = {"dataset_size": 60000, "expected_batch_size": 512, "delta": 1e-5, "epochs": 1, "target_epsilon": 3}
    with pytest.raises(ValueError, match=r"^(epochs|steps|expected_batch_size).{10,120}$"):
        plan_privacy(**usual | absurd)


def test_the_error_of_a_long_run_with_bands_takes_little_memory():
    steps = 1 << 20
    response = lfilter([1], coefficients(8, steps), np.ones(steps))
    assert running_error(8, steps) == pytest.approx(response**2 @ np.arange(steps, 0, -1) / steps, rel=1e-9)
    tracemalloc.start()
    error, peak = running_error(1, 10**9), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert error == pytest.approx(5e8) and peak < 1 << 25
