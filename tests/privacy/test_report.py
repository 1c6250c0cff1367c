import dataclasses
import json
import re

import pytest
from lightning.pytorch import Callback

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
    facts += ["7 steps at rate 0.1 with noise multiplier 1.25", "only on made-up samples", "histogram"]
    limits = ["logs or stores", "validation", "timing", "warnings", "exact", "other runs"]
    assert [phrase for phrase in facts + limits if phrase not in text] == []
    assert [
        phrase for phrase in ("seed", "unverified", "evidence", "floating-point", "method ran", "\n") if phrase in text
    ] == []
    assert json.loads(json.dumps(dataclasses.asdict(report)))["epsilon"] == dp.epsilon
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.epsilon = 0


def test_no_noise_is_reported_as_no_guarantee():
    dp = private(noise_multiplier=0, method="loop")
    fit(Module(mlp()), regression(4), dp, 1)
    assert "no privacy guarantee" in str(dp.report())
    assert "no state outside Python's objects" in str(dp.report())


def test_caveats_of_earlier_steps_survive_a_resume_without_them():
    fit(Module(mlp()), regression(4), private(seed=1, statistics="exact"), 2).save_checkpoint("two.ckpt")
    dp = private(method="loop")
    fit(Module(mlp()), regression(4), dp, 3, resume="two.ckpt")
    text = str(dp.report())
    assert all(phrase in text for phrase in ("while the seed is secret", "not_private/"))
    assert (dp.report().isolation, dp.report().graph_steps) == ("loop", 2)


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
