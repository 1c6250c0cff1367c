import dataclasses
import math

import pytest

from lightning_persample import plan_privacy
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
