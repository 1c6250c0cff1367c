"""Sweeps on one budget, their pages, and the private sweeper."""

import collections
import json
import math
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, SelfComposedDpEvent
from dp_accounting.dp_event import ComposedDpEvent, RepeatAndSelectDpEvent
from dp_accounting.rdp import RdpAccountant

from lightning_persample import PrivacyBudget, PrivacyReport, plan_privacy
from lightning_persample.cli import _search
from lightning_persample.cli._search_space import SearchSpace
from lightning_persample.privacy.accounting._entry import Entry
from lightning_persample.privacy.study import _selection
from lightning_persample.privacy.study._filter import ORDERS
from tests import warm
from tests.study.oracles import epsilon_of, multiplier_of
from tests.tracking.offline import read_run

RELEASED = Path(__file__).parents[1] / "released" / "e12a5f4"
PRIVATE = "hydra/sweeper=private"
ON_THE_BUDGET = ["privacy.budget=study.json", "privacy.noise_multiplier=null"]
MEANS_ONLY = "model._target_=my_code.MeansOnly"


def steps(rate, noise, count):
    return SelfComposedDpEvent(PoissonSampledDpEvent(rate, GaussianDpEvent(noise)), count)


def selected(event, mean):
    return RdpAccountant(ORDERS).compose(RepeatAndSelectDpEvent(event, mean, 0))


@pytest.fixture
def trials(monkeypatch, tmp_path):
    """Makes the secret count 4, and collects the trials that follow the planning."""
    ran, run_trial = [], _search.run_trial

    def watched(*arguments, hidden, **options):
        trial = run_trial(*arguments, hidden=hidden, **options)
        ran.extend([trial] * bool(hidden))
        return trial

    monkeypatch.setattr(_selection, "secret_count", lambda mean: 4)
    monkeypatch.setattr(_search, "run_trial", watched)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return ran


def test_the_budget_command_makes_a_file_whose_page_report_prints(command):
    assert "one patient" in command("budget", "study.json", "epsilon=3", "delta=1e-5", "unit=patient").out
    (budget := PrivacyBudget.open("study.json")).record("a table", epsilon=0.5)
    assert command("report", "study.json").out == budget.report().markdown()
    assert "terms never change" in command("budget", "study.json", "epsilon=4", "delta=1e-5").err
    assert "needs a path, epsilon and delta" in command("budget", "study.json").err
    assert "no budget file" in command("privacy.budget=stdy.json", "privacy.share=0.5").err


def test_a_released_sweep_has_a_page_that_its_jobs_point_to(command):
    total = json.loads((RELEASED / "sweep" / "sweep.json").read_text())["composed_epsilon"]
    page, job = (command("report", RELEASED / "sweep" / name).out for name in ("", "0"))
    shown = page.partition("**epsilon = ")[2].partition("*")[0]
    assert total <= float(shown) <= 1.01 * total and page.count("| finished |") == 2
    assert f"one job of a sweep, which has spent **epsilon = {shown}**" in job and "(../privacy.md)" in job


@pytest.mark.slow
def test_a_sweep_leaves_its_page_and_puts_its_total_on_each_jobs(command, own):
    run = command("-m", *own, "model.lr=0.1,0.2", "+label='<b>|'")
    page = (run.folder / "privacy.md").read_text()
    shown = page.partition("**epsilon = ")[2].partition("*")[0]
    assert page == command("report", run.folder).out and "<b>" not in page and "&lt;b&gt;&#124;" in page
    assert float(shown) >= run.json("sweep.json")["composed_epsilon"] > run.json("0/summary.json")["epsilon"]
    assert f"**epsilon = {shown}**" in (run.folder / "0" / "privacy.md").read_text()
    assert "(../../privacy.md)" in command("report", run.folder / "0" / "checkpoints" / "last.ckpt").out


@pytest.mark.slow
def test_a_sweep_on_one_budget_stops_when_it_is_spent(command, own):
    budget = PrivacyBudget("study.json", epsilon=3, delta=1e-5)
    shares = ["privacy.share=0.3", "privacy.validation_share=0.1"]
    run = command("-m", *own, *ON_THE_BUDGET, *shares, "model.lr=0.1,0.2,0.3,0.4", MEANS_ONLY)
    assert run.status == 1 and run.err.count("Error") == 1 and "job 2 needs a share of 0.4, but only 0.2" in run.err
    assert [job["status"] for job in run.json("sweep.json")["jobs"]] == ["finished"] * 2
    assert [release.kind for release in budget.report().releases] == ["fit", "validation"] * 2
    assert "study's budget" in (run.folder / "privacy.md").read_text()


@pytest.mark.slow
def test_a_config_can_make_the_budget_and_a_fit_that_ends_between_validations_stays_in_its_share(command, own):
    made = "privacy.budget={_target_:lightning_persample.PrivacyBudget,path:study.json,epsilon:3,delta:1e-5}"
    shares = ["privacy.share=0.3", "privacy.validation_share=0.1", "privacy.noise_multiplier=null"]
    run = command(*own, made, *shares, MEANS_ONLY, "trainer.check_val_every_n_epoch=2")
    assert run.status == 0 and run.json()["val/error"] is not None, run.err
    assert PrivacyBudget.open("study.json").remaining == 0.6


def test_ten_trials_at_epsilon_one_cost_about_two():
    plan = plan_privacy(dataset_size=10**4, expected_batch_size=100, steps=2000, target_epsilon=1, delta=1e-5)
    curve = _selection.curve_of_the_search(_selection.curve_of_a_trial([Entry(0.01, plan.noise_multiplier, 2000)]), 10)
    assert curve == pytest.approx(selected(steps(0.01, plan.noise_multiplier, 2000), 10).rdp, rel=1e-6)
    assert 1.8 < _selection.epsilon_of(curve, 1e-5) < 2.15


def test_the_count_of_trials_has_the_accounted_distribution():
    counts = np.array([_selection.secret_count(3) for _ in range(3000)])
    ones, twos = (np.mean(counts == count) for count in (1, 2))
    # At a mean of 3, gamma is 0.149, and P(k) is (1 - gamma) ** k / (k log(1 / gamma)).
    assert (counts.mean(), ones, twos) == (
        pytest.approx(3, abs=0.3),
        *(pytest.approx(p, abs=0.04) for p in (0.447, 0.19)),
    )


def test_settings_are_drawn_independently_from_every_kind_of_sweep():
    space = SearchSpace(["a=1,2", "+b=range(3,5)", "c=tag(log,interval(0.01,100))", "d=int(interval(1,2))", "~e"], None)
    drawn = [[line.partition("=")[2] for line in space.draw()] for _ in range(2000)]
    cells = collections.Counter((a, b, float(c) < 1, d) for a, b, c, d, _ in drawn)
    assert len(cells) == 16 and 70 < min(cells.values()) <= max(cells.values()) < 180 and space.draw()[-1] == "~e"


@pytest.mark.slow
def test_the_private_sweeper_releases_the_winner_and_nothing_of_the_others(command, own, drawn, trials):
    run = command("-m", *own, PRIVATE, "logger=wandb", "model.lr=interval(0.001,0.3)", "privacy.noise_multiplier=2,3")
    sweep, winner = run.json("sweep.json"), min(trials, key=lambda trial: trial.summary["val/error"])
    assert run.status == 0 and len(trials) == 4, run.err
    assert [(job["job"], job["overrides"]) for job in sweep["jobs"]] == [(0, winner.overrides)]
    assert sweep["composed_epsilon"] == pytest.approx(selected(steps(0.25, 2, 4), 10).get_epsilon(1e-5))
    left = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file()) + (run.out + run.err).encode()
    for trial in trials:
        rate = next(line for line in trial.overrides if "model.lr" in line).partition("=")[2]
        assert (rate.encode() in left) == (str(trial.summary["val/error"]).encode() in left) == (trial is winner)
    assert "Epoch" not in run.out + run.err and not list(Path("temporary").glob("lightning-persample-*/"))
    assert read_run(run.folder).series("val/error")[-1] == pytest.approx(winner.summary["val/error"])
    assert "secret number of trials" in command("report", run.folder).out
    copied = Path("copied.ckpt")
    copied.write_bytes((run.folder / "0" / "checkpoints" / "last.ckpt").read_bytes())
    cost = math.ceil(sweep["composed_epsilon"] * 1000) / 1000
    assert f"costs epsilon {cost:g}" in str(PrivacyReport.load(copied)) and torch.load(copied)["state_dict"]
    for again in [f"hydra.sweep.dir={run.folder}", "-m"], [f"hydra.run.dir={run.folder}/0", f"resume={run.folder}/0"]:
        assert "private search" in command(*own, *again).err


@pytest.mark.slow
def test_a_private_search_is_one_release_of_a_budget_with_its_score_counted(command, own, trials):
    budget = PrivacyBudget("study.json", epsilon=3, delta=1e-5)
    search = ["-m", *own, PRIVATE, *ON_THE_BUDGET, "privacy.share=0.08", "privacy.validation_share=0.02"]
    search += ["model.lr=0.1,0.2", MEANS_ONLY]
    run = command(*search)
    (release,) = budget.report().releases
    assert run.status == 0 and release.kind == "search", run.err
    trial = ComposedDpEvent([steps(*release.details["entries"][0]), GaussianDpEvent(multiplier_of(0.02, budget))])
    divergence = selected(trial, 10).rdp[ORDERS.index(budget.report().order)]
    as_a_gaussian = math.sqrt(budget.report().order / 2 / divergence)
    rest = multiplier_of(budget.remaining, budget)
    assert epsilon_of(map(GaussianDpEvent, (as_a_gaussian, rest)), budget) == pytest.approx(3)
    refused = command(*search)
    assert refused.status == 1 and "'private search' needs a share" in refused.err and len(trials) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["privacy.noise_multiplier=0,1"], "has no noise"),
        ([], "unset LIGHTNING_PERSAMPLE_SEED"),
        (["model.batch_norm=false,true"], "BatchNorm"),
        (["callbacks.checkpoint.dirpath=kept"], "would keep a losing trial"),
        (["metric=lr/min"], "direction must be one of"),
        (["metric=val/accuracy"], "does not log"),
        (["hydra.sweeper.mean_trials=1"], "mean_trials must be"),
        (["resume=earlier"], "start anew"),
    ],
    ids=str,
)
def test_a_search_that_cannot_be_private_is_refused_before_any_trial(command, own, trials, arguments, words):
    os.environ["LIGHTNING_PERSAMPLE_SEED"] = "" if arguments else "5"
    run = command("-m", *own, PRIVATE, *arguments)
    assert run.status == 1 and words in run.err and "Traceback" not in run.err and not trials


@pytest.mark.slow
def test_a_killed_search_leaves_its_cost_and_no_trial(own, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    arguments = [
        warm.python(),
        "-m",
        "lightning_persample",
        "-m",
        *own,
        PRIVATE,
        "trainer.max_epochs=2",
        "model.die_at=6",
    ]
    done = subprocess.run(arguments, capture_output=True, text=True, env=os.environ | {"TMPDIR": str(temporary)})
    sweep = json.loads(next(Path("multirun").glob("*/*/sweep.json")).read_text())
    assert done.returncode == -signal.SIGKILL and sweep["jobs"] == [] and sweep["composed_epsilon"] > 0
    while list(temporary.glob("lightning-persample-*/")):  # The helper ends soon after the pipes have closed.
        time.sleep(0.1)
    assert not list(tmp_path.rglob("*.ckpt"))
