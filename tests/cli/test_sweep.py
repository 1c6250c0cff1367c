import csv
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant

from tests import warm
from tests.tracking.offline import read_run, read_runs


def composed(jobs):
    accountant = PLDAccountant(value_discretization_interval=1e-3)
    for job in jobs:
        event = PoissonSampledDpEvent(job["ledger"]["entries"][0][0], GaussianDpEvent(job["noise_multiplier"]))
        accountant.compose(event, job["steps"])
    return pytest.approx(accountant.get_epsilon(1e-5), rel=0.01)


def in_a_process(*arguments):
    command = [warm.python(), "-m", "lightning_persample", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@pytest.mark.slow
def test_a_sweep_over_epsilon(command, drawn):
    run = command("-m", "privacy.target_epsilon=1,8", "trainer.max_epochs=2")
    jobs = [run.json(f"{job}/summary.json") for job in range(2)]
    assert run.status == 0 and [round(job["epsilon"]) for job in jobs] == [1, 8]
    assert run.json("sweep.json")["composed_epsilon"] == composed(jobs) and "Composed over all 2 jobs" in run.out
    shown = drawn[-1].axes[0].get_title("left").rpartition(" ")[2]
    assert f"epsilon is {shown} " in run.out and float(shown) >= run.json("sweep.json")["composed_epsilon"]
    first, second = read_runs(run.folder)
    assert first.group == second.group and run.folder.name in first.group
    assert (run.folder / "sweep.png").read_bytes().startswith(b"\x89PNG")
    rows = list(csv.DictReader((run.folder / "sweep.csv").read_text().splitlines()))
    assert [float(row["val/accuracy"]) for row in rows] == [job["val/accuracy"] for job in jobs]


@pytest.mark.slow
def test_failed_jobs_lose_no_results_and_their_steps_count(command, own, drawn):
    run = command("-m", *own, "++model.fail_at=2,null", "model.batch_norm=true,false")
    sweep = run.json("sweep.json")
    outcomes = [(job["status"], job["steps"]) for job in sweep["jobs"]]
    assert run.status == 1 and outcomes == [("failed", 0), ("failed", 2), ("failed", 0), ("finished", 4)]
    assert sweep["composed_epsilon"] == composed(job for job in sweep["jobs"] if job["steps"])
    assert "Job 1 failed: OSError: the disk is full" in run.out and (run.folder / "sweep.png").exists()
    assert "'++model.fail_at=2" in (run.folder / "sweep.csv").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("swept", "key", "places", "ticks"),
    [
        (["model.lr=0.1,0.2", "seed=0,1"], "model.lr", [0.1, 0.1, 0.2, 0.2], None),
        (["privacy.clipping=flat,automatic"], "privacy.clipping", [0, 1], ["flat", "automatic"]),
    ],
)
def test_the_figure_is_drawn_against_what_varies(command, own, drawn, swept, key, places, ticks):
    jobs = command("-m", *own, *swept, "privacy.statistics='off'").json("sweep.json")["jobs"]
    (axes,) = drawn[-1].axes
    assert axes.get_xlabel() == key
    assert axes.lines[0].get_xydata().tolist() == [[x, job["val/error"]] for x, job in zip(places, jobs, strict=True)]
    assert ticks is None or [label.get_text() for label in axes.get_xticklabels()] == ticks


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_optuna_goes_on_after_a_failed_job(command, own, direction):
    pytest.importorskip("optuna")
    search = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1"]
    run = command("-m", *own, *search, f"hydra.sweeper.direction={direction}", "model.fail_at=choice(1,2,99)")
    statuses = sorted(job["status"] for job in run.json("sweep.json")["jobs"])
    assert run.status == 1 and statuses == ["failed", "failed", "finished"]
    assert "model.fail_at: 99" in (run.folder / "optimization_results.yaml").read_text()


@pytest.mark.slow
def test_one_job_without_noise_voids_the_sweeps_guarantee(command, own, drawn):
    run = command(
        "-m",
        "--config-dir",
        "my_conf",
        "model=mine",
        "data=mine",
        "privacy=none,dp_sgd",
        "logger=none",
        "trainer.max_epochs=1",
    )
    assert run.status == 0 and run.json("sweep.json")["composed_epsilon"] is None and "no privacy guarantee" in run.out


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*seed")
def test_seeded_jobs_do_not_share_their_noise(command, own):
    os.environ["LIGHTNING_PERSAMPLE_SEED"] = "5"
    first, again = (command("-m", *own, "+repeat=0,1").folder for _ in range(2))
    a, b, c = (
        torch.load(folder / "checkpoints/last.ckpt")["state_dict"]["layers.0.weight"]
        for folder in (first / "0", first / "1", again / "1")
    )
    assert not torch.equal(a, b) and torch.equal(b, c)


@pytest.mark.slow
def test_ranks_that_would_rerun_the_sweep_are_refused(command, own):
    run = command("-m", *own, "trainer.devices=2", "trainer.strategy=ddp_find_unused_parameters_true")
    assert run.status == 1 and "start its own processes" in run.err


@pytest.mark.slow
def test_optuna_on_two_devices_gives_both_ranks_one_trial(own):
    pytest.importorskip("optuna")
    search = [
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=2",
        "hydra.sweeper.n_jobs=1",
        "model.lr=interval(0.01,0.2)",
    ]
    done = in_a_process("-m", *own, *search, "trainer.devices=2")
    assert done.returncode == 0, done.stderr
    (folder,) = Path("multirun").glob("*/*")
    jobs = json.loads((folder / "sweep.json").read_text())["jobs"]
    assert [(job["steps"], job["lr/min"] == job["lr/max"]) for job in jobs] == [(2, True)] * 2
    assert jobs[0]["lr/min"] != jobs[1]["lr/min"] and not Path("outputs").exists()
    best = min(job["val/error"] for job in jobs)
    assert f"best_value: {best}" in (folder / "optimization_results.yaml").read_text()


@pytest.mark.slow
def test_a_killed_job_counts_and_the_sweep_goes_on(own):
    done = in_a_process("-m", *own, "trainer.strategy=ddp_spawn", "model.die_at=3,null")
    sweep = json.loads(next(Path("multirun").glob("*/*/sweep.json")).read_text())
    assert done.returncode == 1
    assert [(job["status"], job["steps"]) for job in sweep["jobs"]] == [("failed", 3), ("finished", 4)]
    assert sweep["composed_epsilon"] == composed(sweep["jobs"])


def bags_on_two_processes(count, *arguments):
    """One step on all `count` bags. Returns the summary and the single W&B run."""
    sizes = [f"data.train_bags={count}", "data.val_bags=8", "data.batch_size=16", "trainer.max_epochs=1"]
    done = in_a_process("experiment=bags", "trainer=multi_cpu", "trainer.log_every_n_steps=1", *sizes, *arguments)
    assert done.returncode == 0, done.stderr
    (folder,) = Path("outputs").glob("*/*")
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["steps"], summary["method"]) == (1, "graph")
    return summary, read_run(folder)


@pytest.mark.slow
def test_private_bags_on_two_processes_log_both_ranks_norms():
    summary, run = bags_on_two_processes(31, "privacy.statistics=exact")
    assert 2.9 < summary["epsilon"] <= 3
    # Shares in 31sts cannot come from one rank's 15 or 16 bags.
    (histogram,) = run.series("not_private/grad_norm/histogram")
    counts = [31 * share for share in histogram["values"] if share]
    assert len(counts) > 1 and counts == pytest.approx([round(count) for count in counts])


@pytest.mark.slow
def test_observed_bags_on_two_processes_log_both_ranks_norms():
    _, run = bags_on_two_processes(32, "privacy=observer")
    (histogram,) = run.series("grad_norm/histogram")
    assert sum(histogram["values"]) == 32
