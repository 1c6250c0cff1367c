"""However the command ends, and wherever it is pointed, no checkpoint and no record of spending is lost."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from filelock import FileLock
from omegaconf import OmegaConf

from tests import warm
from tests.cli.test_sweep import composed
from tests.released.runs import COMMAND

RELEASED = Path(__file__).parents[1] / "released/e12a5f4"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def read(path):
    return json.loads(Path(path).read_text())


def refused(run, *named):
    assert run.status == 1 and all(words in run.err for words in named) and "Traceback" not in run.err


@pytest.mark.slow
def test_stopped_at_random_moments_it_resumes_and_has_recorded_all_that_it_released(own):
    quick = ["metric=null", "privacy.statistics='off'", "trainer.limit_train_batches=2", "trainer.limit_val_batches=0"]
    program = [warm.python(), Path(__file__).with_name("kills.py"), "30", *own, *quick]
    # Where there is one, a temporary folder on another file system.
    elsewhere = {"TMPDIR": "/dev/shm"} if os.access("/dev/shm", os.W_OK) else {}
    done = subprocess.run(
        [*program, "model._target_=my_code.Witnessed"], capture_output=True, text=True, env=os.environ | elsewhere
    )
    assert done.returncode == 0, done.stderr[-3000:]
    *stops, last = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert len(stops) == 90 and (last["status"], last["saved"]) == (0, stops[-1]["saved"] + 2)
    statuses = {"SIGINT": {1, 130}, "SIGTERM": {143}, "SIGKILL": {-9}}
    for before, after in zip(stops, [*stops[1:], last], strict=True):
        assert before["status"] in statuses[before["signal"]]
        assert before["saved"] <= after["saved"] <= after["released"] <= after["recorded"]
        # A step is recorded just before it is released, and no step is recorded twice.
        assert after["recorded"] - before["recorded"] - (after["released"] - before["released"]) in (0, 1)
    assert last["recorded"] > last["saved"] > 10
    for line in Path("run/history.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_save_that_breaks_off_leaves_the_checkpoint_before(command, own, monkeypatch, fault):
    sync, checkpoint = os.fsync, Path("run/checkpoints/last.ckpt")

    def fail_in_the_second_save(descriptor):
        if checkpoint.exists() and list(checkpoint.parent.glob("*.draft")):
            raise fault
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_in_the_second_save)
    assert command(*own, "hydra.run.dir=run", "trainer.max_epochs=3").status == 1
    assert list(checkpoint.parent.glob("*.ckpt*")) == [checkpoint] and torch.load(checkpoint)["global_step"] == 4
    assert read("run/summary.json")["steps"] == 8


@pytest.mark.parametrize("folder", ["killed", "run"])
@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("privacy.clipping=flatt", "flatt"),
        ("resume=earlir", "earlir"),
        ("metric=status", "metric"),
        ("+trainer.overfit_batches=1", "overfit_batches"),
    ],
)
def test_a_resume_in_place_that_never_trains_leaves_the_record_as_it_was(command, folder, mistake, named):
    shutil.copytree(RELEASED / folder, "earlier")
    before = contents("earlier")
    refused(command(*COMMAND, "hydra.run.dir=earlier", "resume=earlier", mistake), named)
    assert before.items() <= contents("earlier").items()


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["earlier", "later"])
def test_steps_lost_since_the_checkpoint_stay_on_record(command, folder):
    shutil.copytree(RELEASED / "killed", "earlier")  # 7 steps, of which the checkpoint has 6
    arguments = [*COMMAND, f"hydra.run.dir={folder}", "privacy.target_epsilon=null", "privacy.noise_multiplier=3"]
    run = command(*arguments, "resume=earlier", "trainer.max_epochs=2")
    assert run.status == 0 and "1 more step(s)" in run.out
    assert command(*arguments, f"resume={folder}", "trainer.max_epochs=3").status == 0
    summary = read(f"{folder}/summary.json")
    assert (summary["steps"], summary["discarded"]["steps"]) == (18, 1)
    entries = summary["ledger"]["entries"] + summary["discarded"]["entries"]
    assert summary["epsilon"] < summary["total_epsilon"] == composed_entries(entries)
    assert all(map(json.loads, Path(folder, "history.jsonl").read_text().splitlines()))


def composed_entries(entries):
    return composed(dict(ledger=dict(entries=[entry]), noise_multiplier=entry[1], steps=entry[2]) for entry in entries)


@pytest.mark.parametrize("folder", ["killed", "run"])
@pytest.mark.parametrize("resume", [[], [f"resume={RELEASED / 'run'}"]], ids=["afresh", "from elsewhere"])
def test_a_folder_with_another_run_is_refused_untouched(command, folder, resume):
    shutil.copytree(RELEASED / folder, "earlier")
    before = contents("earlier")
    refused(command("hydra.run.dir=earlier", *resume), "holds an earlier run", "resume=earlier")
    assert contents("earlier") == before


@pytest.mark.parametrize("text", ["", '{"version": 2}', '{"mine": 1}'])
def test_a_record_that_cannot_be_read_is_not_replaced(command, text):
    Path("run").mkdir()
    Path("run/summary.json").write_text(text)
    refused(command("hydra.run.dir=run"), "summary.json")
    assert contents("run") == {Path("run/summary.json"): text.encode()}


@pytest.mark.slow
def test_a_folder_in_which_nothing_was_trained_can_be_used_again(command, own):
    refused(command(*own, "hydra.run.dir=run", "model.batch_norm=true"), "BatchNorm")
    assert command(*own, "hydra.run.dir=run", "metric=null").status == 0
    assert read("run/summary.json")["discarded"] is None


@pytest.mark.parametrize("arguments", [["hydra.run.dir=busy"], ["-m", "hydra.sweep.dir=busy"]])
def test_a_folder_in_use_is_refused_untouched(command, arguments):
    Path("busy").mkdir()
    with FileLock("busy/.lock"):
        refused(command(*arguments), "in use")
    assert not contents("busy")


@pytest.mark.parametrize(("mode", "key"), [([], "hydra.run.dir"), (["-m"], "hydra.sweep.dir")])
@pytest.mark.parametrize("folder", ["file", "file/below", "a::b", "${nowhere}"])
def test_an_impossible_folder_gets_a_short_message_and_no_files(command, mode, key, folder):
    Path("file").write_text("mine")
    refused(command(*mode, f"{key}='{folder}'"), key)
    assert os.listdir() == ["file"] and Path("file").read_text() == "mine"


def test_a_second_sweep_in_one_folder_is_refused_untouched(command):
    shutil.copytree(RELEASED / "sweep", "sweep")
    before = contents("sweep")
    refused(command("-m", "hydra.sweep.dir=sweep", "privacy.target_epsilon=0.1"), "holds an earlier sweep")
    assert contents("sweep") == before


@pytest.mark.slow
def test_jobs_added_to_a_released_sweep_compose_with_all_before_them(command, own):
    shutil.copytree(RELEASED / "sweep", "sweep")
    earlier = read("sweep/sweep.json")
    shutil.rmtree("sweep/1")  # deleting a job does not take back what it released
    arguments = ["-m", *own, "hydra.sweep.dir=sweep", "metric=null"]
    assert command(*arguments, "hydra.sweep.subdir=more").status == 0
    sweep = read("sweep/sweep.json")
    assert sorted(job["folder"] for job in sweep["jobs"]) == ["0", "1", "more"]
    assert earlier["composed_epsilon"] < sweep["composed_epsilon"] == composed(sweep["jobs"])
    for taken in "0", "1", "more":
        refused(command(*arguments, f"hydra.sweep.subdir='{taken}'"), "earlier")
        assert read("sweep/sweep.json") == sweep


@pytest.mark.slow
def test_a_sweep_resumes_in_place_and_counts_the_steps_that_it_repeats(command, own):
    arguments = ["-m", *own, "hydra.sweep.dir=sweep", "metric=null", "trainer.max_epochs=2", "seed=0,1"]
    assert command(*arguments, "model.fail_at=6").status == 1
    assert command(*arguments, "resume='sweep/${hydra:job.num}'").status == 0
    sweep = read("sweep/sweep.json")
    assert [job["steps"] for job in sweep["jobs"]] == [8, 8]
    assert sweep["composed_epsilon"] == composed_entries([[0.25, 2.0, 20]])


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 3], ids=["in the fit", "in its last step"])
def test_sigterm_ends_a_sweep_with_its_own_status(command, own, step):
    run = command("-m", *own, "metric=null", "seed=0,1", f"model.die_at={step}", "+model.die_of=SIGTERM")
    assert run.status == 143 and [job["steps"] for job in run.json("sweep.json")["jobs"]] == [step + 1]


def test_sigterm_keeps_its_status_if_the_code_that_it_strikes_fails_to_clean_up(command):
    def struck():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            raise AttributeError("as from a config that is half built")

    OmegaConf.register_new_resolver("struck", struck, replace=True)
    assert command("hydra.run.dir=${struck:}").status == 143


@pytest.mark.slow
def test_sigterm_ends_spawned_ranks_too_and_a_running_command_keeps_its_folder(command, own):
    arguments = [*own[:2], "model=mine", "data=mine", "logger=none", "privacy=none"]
    arguments += ["hydra.run.dir=run", "trainer.strategy=ddp_spawn", "trainer.max_epochs=-1"]
    with subprocess.Popen([sys.executable, "-m", "lightning_persample", *arguments]) as process:
        ranks = []
        try:
            while not Path("run/checkpoints/last.ckpt").exists():
                assert process.poll() is None
                time.sleep(0.05)
            ranks = [child for child in psutil.Process(process.pid).children() if "spawn_main" in str(child.cmdline())]
            refused(command(*arguments, "resume=run"), "in use")
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 143 and ranks and not any(rank.is_running() for rank in ranks)
        finally:
            for started in [process, *ranks]:
                with suppress(psutil.NoSuchProcess):
                    started.kill()
    assert read("run/summary.json")["steps"] >= torch.load("run/checkpoints/last.ckpt")["global_step"]
