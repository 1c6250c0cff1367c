import dataclasses
import json
import re

import pytest
import torch
from lightning.pytorch import Callback

from lightning_persample.privacy._settings import PrivacySettings
from lightning_persample.privacy.accounting._budget import Budget
from lightning_persample.privacy.reporting._history import History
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


class Schedule(Callback):
    def on_train_batch_end(self, trainer, *arguments):
        trainer.callbacks[0].max_grad_norm *= 0.5


def test_each_bound_is_a_phase_and_a_long_schedule_stays_short_in_words():
    fit(Module(mlp()), regression(4), private(max_grad_norm=2), 2).save_checkpoint("two.ckpt")
    dp = private(clipping="adaptive")
    fit(Module(mlp()), regression(4), dp, 6, resume="two.ckpt")
    assert [(phase.steps, phase.clipping) for phase in dp.report().phases] == [(2, "flat"), (4, "adaptive")]
    assert "norm of 2 for 2 steps, then clipped to an adaptive" in str(dp.report())
    fit(Module(mlp()), regression(4), dp := private(), 20, callbacks=[Schedule()])
    report = dp.report()
    assert [phase.max_grad_norm for phase in report.phases] == [0.5**step for step in range(20)]
    assert report.entries == ((1.0, 1.0, 20),) and "to 1, in 20 phases" in str(report)
    assert "| 1 to 3 | 1 | 1 | flat | 0.25 to 1 |" in report.markdown() and "| 19 to 20 |" in report.markdown()


def test_isolation_is_the_weakest_of_any_step_and_says_what_was_only_compared():
    budget, history, texts = Budget(PrivacySettings(delta=1e-5, max_grad_norm=1, noise_multiplier=1)), History(), []
    plan = budget.replan(dataset_size=4, expected_batch_size=4, steps_left=None)
    for isolation, compared in ("loop", []), ("traced", ["padding"]), ("loop", ["state"]), ("checked", []):
        budget.ledger.add(plan.entry())
        history.record(budget, bound=1, isolation=isolation, compared=compared, on_accelerator=False)
        history = History.from_state_dict(history.state_dict())
        texts.append((history.isolation, str(history.report(budget, 1))))
    assert [isolation for isolation, _ in texts] == ["loop", "traced", "traced", "checked"]
    assert "comparing values" not in texts[0][1] and "trace of the data flow showed" in texts[1][1]
    assert "effect of padding or state kept between calls" in texts[2][1] and "trace" not in texts[3][1]
