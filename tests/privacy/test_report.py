import dataclasses
import json
import re

import pytest
import torch

from tests.privacy.training import Module, fit, mlp, private, regression

pytestmark = pytest.mark.filterwarnings("ignore:seed=")


def test_the_report_gives_the_guarantee_its_method_and_its_limits():
    dp = private(noise_multiplier=1.25, max_grad_norm=0.5)
    assert "No private step" in str(dp.report())
    fit(Module(mlp()), regression(40), dp, 7, batch_size=4)
    report = dp.report()
    text = str(report)
    assert report.epsilon <= float(re.search(r"epsilon = ([\d.]+)", text)[1]) <= 1.01 * report.epsilon
    facts = ["delta = 1e-05", "adding or removing one item", "Poisson samples of 40 items", "PLD", "norm of 0.5"]
    facts += ["7 steps at rate 0.1 with noise multiplier 1.25", "evidence and not proof", "histogram"]
    limits = ["logs or stores", "validation", "timing", "warnings", "exact", "other runs", "floating-point"]
    assert [phrase for phrase in facts + limits if phrase not in text] == []
    assert [phrase for phrase in ("seed", "unverified", "cryptographic", "\n") if phrase in text] == []
    assert json.loads(json.dumps(dataclasses.asdict(report)))["epsilon"] == dp.epsilon
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.epsilon = 0


def test_no_noise_is_reported_as_no_guarantee():
    dp = private(noise_multiplier=0, method="loop")
    fit(Module(mlp()), regression(4), dp, 1)
    assert "no privacy guarantee" in str(dp.report())
    assert "by construction" in str(dp.report())


def test_caveats_of_earlier_steps_survive_a_resume_without_them():
    fit(Module(mlp()), regression(4), private(seed=1, statistics="exact"), 2).save_checkpoint("two.ckpt")
    dp = private(method="loop")
    fit(Module(mlp()), regression(4), dp, 3, resume="two.ckpt")
    text = str(dp.report())
    assert all(phrase in text for phrase in ("while the seed is secret", "not_private/", "evidence and not proof"))


def test_steps_since_the_last_good_check_are_unverified_after_a_late_mismatch():
    def loss(net, batch):
        x, y = batch
        if len(module.gradients) == 3:  # a new use of a parameter sets off a check, and the samples now mix
            return (net(x - x.mean(0)) * net[2].bias - y).square().mean()
        return torch.nn.functional.mse_loss(net(x), y)

    module, dp = Module(mlp(), loss), private()
    with pytest.raises(RuntimeError, match='method="loop"'):
        fit(module, regression(8), dp, 5)
    assert dp.steps == 3
    assert 1 <= dp.report().unverified_steps <= 3
    assert "unverified" in str(dp.report())
