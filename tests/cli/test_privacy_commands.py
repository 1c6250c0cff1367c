"""The commands before and after a run, and the page that a run leaves in its folder."""

import shutil
from pathlib import Path

import pytest

from lightning_persample import PrivacyReport, plan_privacy
from lightning_persample.privacy.bands._coefficients import running_error

RELEASED = Path(__file__).parents[1] / "released" / "e12a5f4"
PLAN = ["plan", "dataset_size=1e3", "expected_batch_size=400", "delta=1e-5", "epochs=2"]


@pytest.mark.slow
@pytest.mark.parametrize("goal", [{"target_epsilon": 3}, {"noise_multiplier": 2}])
def test_plan_prints_a_row_for_each_batch_size(command, goal):
    outcome = command(*PLAN, *(f"{key}={value}" for key, value in goal.items()))
    rows = [line.split() for line in outcome.out.split("\n\n")[1].splitlines()[1:]]
    assert outcome.status == 0 and outcome.folder is None
    assert [row[0] for row in rows] == ["100", "200", "400", "800", "1000"] and rows[2][-1] == "yours"
    for batch, steps, noise, epsilon, on_the_mean, *_ in rows:
        plan = plan_privacy(dataset_size=1000, expected_batch_size=int(batch), delta=1e-5, epochs=2, **goal)
        assert int(steps) == plan.steps and plan.epsilon <= float(epsilon) <= 1.01 * plan.epsilon
        assert float(noise) == pytest.approx(plan.noise_multiplier, rel=1e-3)
        assert float(on_the_mean) == pytest.approx(plan.noise_multiplier / int(batch), rel=1e-2)


@pytest.mark.slow
def test_plan_takes_bands_and_shows_what_they_gain(command):
    parts = command(*PLAN, "target_epsilon=8", "bands=2").out.split("\n\n")
    settings = {"dataset_size": 1000, "expected_batch_size": 400, "delta": 1e-5, "epochs": 2, "target_epsilon": 8}
    one, two = (plan_privacy(**settings, bands=bands).noise_multiplier for bands in (1, 2))
    assert f"noise multiplier {two:.4g} and 2 bands" in parts[0] and parts[1].count("too many bands") == 2
    errors = dict(line.split() for line in parts[3].splitlines()[1:])
    assert errors.keys() == {"1", "2"} and errors["1"] == "1.00"
    assert float(errors["2"]) == pytest.approx(two / one * (running_error(2, 6) / 3.5) ** 0.5, abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["plan"], "plan needs dataset_size and"),
        (PLAN, "exactly one of target_epsilon and noise_multiplier"),
        ([*PLAN, "epsilon=3"], "'epsilon=3' is not one of"),
        ([*PLAN, "target_epsilon=three"], "target_epsilon must be a number"),
        ([*PLAN, "target_epsilon=nan"], "target_epsilon must be a finite number"),
        ([*PLAN, "epochs=3"], "epochs is given twice"),
        (["report"], "needs the path"),
        (["report", "nowhere"], "No such checkpoint or run folder: 'nowhere'"),
        (["report", "."], "not a run folder"),
        (["report", RELEASED / "flat.ckpt"], "report PATH delta="),
    ],
)
def test_a_mistake_gets_a_message_and_no_stack(command, arguments, words):
    outcome = command(*arguments)
    assert outcome.status == 1 and words in outcome.err and "Traceback" not in outcome.err and not outcome.out


def test_help_and_an_older_checkpoint(command):
    assert "usage: lightning-persample plan" in command("plan", "--help").out
    page = PrivacyReport.load(RELEASED / "flat.ckpt", delta=1e-6).markdown()
    assert command("report", RELEASED / "flat.ckpt", "delta=1e-6").out == page


@pytest.mark.slow
def test_a_run_leaves_the_page_that_its_folder_and_its_checkpoint_give(command, own):
    run = command(*own)
    page, checkpoint = (run.folder / "privacy.md").read_text(), run.folder / "checkpoints" / "last.ckpt"
    assert "privacy.md" in run.out and page == command("report", run.folder).out == command("report", checkpoint).out
    assert PrivacyReport.load(checkpoint).weights_hash in page
    shutil.rmtree(checkpoint.parent)
    assert str(PrivacyReport.load(run.folder)) == run.json()["report"]["text"]


@pytest.mark.slow
def test_the_page_counts_steps_that_a_failed_run_took_and_a_resume_lost(command, own):
    failed = command(*own, "trainer.max_epochs=3", "model.fail_at=6")
    report, kept = (PrivacyReport.load(failed.folder / name) for name in ("", "checkpoints/last.ckpt"))
    assert failed.status == 1 and report.steps == failed.json()["steps"] > kept.steps
    assert (failed.folder / "privacy.md").read_text() == report.markdown()
    resumed = command(*own, "trainer.max_epochs=3", f"resume={failed.folder}")
    assert f"logs of {report.steps - kept.steps} steps that were lost" in (resumed.folder / "privacy.md").read_text()
