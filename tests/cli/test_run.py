import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightning_persample import conf
from lightning_persample.recipes import DigitBags, Digits, DigitsCNN
from tests.tracking.offline import read_run
from tests.tracking.server import serving

EXPERIMENTS = sorted(path.stem for path in Path(conf.__file__).parent.glob("experiment/*.yaml"))
SEED = "LIGHTNING_PERSAMPLE_SEED"


def weights(folder):
    state = torch.load(folder / "checkpoints/last.ckpt", weights_only=True)["state_dict"]
    return torch.cat([tensor.flatten() for tensor in state.values()])


@pytest.mark.slow
def test_with_no_arguments_it_trains_the_digits_privately(command, drawn):
    del os.environ["WANDB_MODE"]
    os.environ["WANDB_BASE_URL"] = "http://127.0.0.1:9"  # were the default ever to go online
    run = command()
    summary = run.json()
    assert run.status == 0 and summary["status"] == "finished" and summary["version"] == 1
    assert 2.9 < summary["epsilon"] <= 3 and summary["delta"] == 1e-5 and summary["noise_multiplier"] > 1
    assert (summary["steps"], summary["method"]) == (180, "graph")
    # The noise is secret, so this floor is many deviations below the usual accuracy.
    assert summary["val/accuracy"] > 0.85

    model = DigitsCNN.load_from_checkpoint(run.folder / "checkpoints/last.ckpt")
    data = Digits()
    data.setup("validate")
    images, digits = data.val_set.tensors
    assert len(digits) == 360
    assert (model(images).argmax(1) == digits).float().mean() == pytest.approx(summary["val/accuracy"])

    logged = read_run(run.folder)
    assert {"privacy/epsilon", "grad_norm/histogram", "train/loss", "train/accuracy", "val/accuracy"} <= logged.keys
    assert not [key for key in logged.keys if key.startswith("not_private/")]
    assert not list(run.folder.rglob("output.log")) and not list(run.folder.rglob("wandb-metadata.json"))
    assert (run.folder / "report.png").read_bytes().startswith(b"\x89PNG")
    assert summary["report"]["text"] in run.out and run.folder.name in run.out
    assert Path(shlex.split(run.out.splitlines()[-1])[2]).is_dir()


@pytest.mark.slow
@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_every_experiment_runs(command, drawn, experiment):
    run = command(f"experiment={experiment}", "trainer.max_steps=3", "trainer.limit_val_batches=1", "logger=csv")
    summary = run.json()
    assert run.status == 0 and summary["steps"] == 3 and summary["method"] == "graph"
    assert 0 <= summary["val/accuracy"] <= 1
    assert (run.folder / "csv/metrics.csv").exists()


@pytest.mark.slow
def test_privacy_can_be_turned_off(command):
    run = command("privacy=none", "trainer.max_epochs=1", "logger=tensorboard")
    summary = run.json()
    assert (summary["private"], summary["epsilon"], summary["steps"]) == (False, None, 6)
    assert "train/loss" in summary and "not differentially private" in run.out
    assert list(run.folder.glob("tensorboard/events.*"))


def test_away_from_a_terminal_it_writes_a_line_an_epoch(command, own):
    run = command(*own, "trainer.max_epochs=2", "trainer.enable_progress_bar=true", "metric=null", "~seed")
    assert re.findall(r"^Epoch (\d): step (\d), epsilon=\d", run.out, re.MULTILINE) == [("0", "4"), ("1", "8")]
    assert run.status == 0 and "\r" not in run.out + run.err


@pytest.mark.slow
def test_the_console_script_runs_a_users_own_code(own):
    script = Path(sys.executable).with_name("lightning-persample")
    done = subprocess.run([script, *own], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert re.search(r"val/error = \d\S+ after 4 steps", done.stdout)


@pytest.mark.slow
def test_one_override_goes_online(command, own, monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as server:
        run = command(*own, "logger=wandb", "logger.offline=false")
        assert run.status == 0 and any("privacy/epsilon" in row for row in server.rows)
    assert "wandb sync" not in run.out


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*seed")
def test_the_secret_seed_repeats_a_run_through_a_resume_and_is_stored_nowhere(command, own):
    assert not torch.equal(weights(command(*own).folder), weights(command(*own).folder))
    os.environ[SEED] = secret = "918273645546372819"
    whole = command(*own, "trainer.max_epochs=2", "logger=wandb")
    resumed = command(*own, "trainer.max_epochs=2", f"resume={command(*own).folder}")
    assert torch.equal(weights(resumed.folder), weights(whole.folder))
    assert resumed.json()["steps"] == 8 and resumed.json()["epsilon"] == whole.json()["epsilon"]
    assert whole.json()["report"]["seeded"] and secret not in whole.out + whole.err
    assert not [path for path in whole.folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


@pytest.mark.slow
def test_a_failed_run_records_what_it_spent_and_resumes_within_its_target(command, own, drawn):
    arguments = [*own, "trainer.max_epochs=2", "privacy.noise_multiplier=null", "privacy.target_epsilon=2"]
    broken = command(*arguments, "model.fail_at=6")
    assert broken.status == 1 and "Traceback" in broken.err
    assert (broken.json()["status"], broken.json()["steps"]) == ("failed", 6) and 0 < broken.json()["epsilon"] < 2
    resumed = command(*arguments, f"resume={broken.folder / 'checkpoints/last.ckpt'}").json()
    assert resumed["steps"] == 8 and 1.9 < resumed["epsilon"] <= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("privacy.target_epsilom=1", "target_epsilom"),
        ("privacy=of", "privacy/of"),
        ("privacy.target_epsilon=-1", "-1"),
        ("privacy.target_epsilon=three", "privacy.target_epsilon must be a number; got 'three'"),
        ("privacy.noise_multiplier=1", "target_epsilon"),
        ("privacy.clipping=flatt", "flatt"),
        ("+privacy.seed=1", SEED),
        ("+trainer.max_epoch=3", "max_epoch"),
        ("trainer.log_every_n_steps=ten", "trainer.log_every_n_steps"),
        ("trainer.enable_progress_bar=flase", "true or false"),
        ("trainer.accelerator=cpuu", "cpuu"),
        ("trainer.max_epochs=-1", "max_epochs"),
        ("++trainer.check_val_every_n_epoch=0", "trainer.check_val_every_n_epoch must be 1 or more; got 0"),
        ("++trainer.val_check_interval=0", "trainer.val_check_interval"),
        ("++trainer.accumulate_grad_batches=-1", "trainer.accumulate_grad_batches"),
        ("+trainer.logger=false", "top-level"),
        ("model.lr=-1", "lr"),
        ("model.lr=${nowhere}", "nowhere"),
        ("model._target_=no_such.Model", "no_such"),
        ("model._target_=builtins.dict", "LightningModule"),
        ("data.batch_size=0", "batch_size"),
        ("trainer.max_epochs=2.5", "trainer.max_epochs must be a whole number; got 2.5"),
        (f"resume={sys.executable}", "not a checkpoint"),
        ("seed=abc", "abc"),
        ("metric=status", "metric must name a value"),
        ("-m metric=report", "metric must name a value"),
        ("metric=[a,b]", "metric must name a value"),
        ("metric=${nowhere}", "nowhere"),
        ("~metric", "metric must name a value"),
        ("~trainer", "trainer is empty"),
        ("resume=a::b", "'::'"),
        ("privacy.target_epsilon=null privacy.noise_multiplier=1e300", "noise_multiplier"),
        ("resume=nowhere", "nowhere"),
        ("logger.settings.console=of", "console"),
    ],
)
def test_a_mistake_gets_a_short_message(command, arguments, named):
    run = command(*arguments.split())
    assert run.status == 1 and named in run.err
    assert "Traceback" not in run.err and len(run.err.splitlines()) < 20


def test_bags_are_ragged_and_labelled_by_what_they_hold():
    digits, bags = Digits(), DigitBags(digit=3, train_bags=40, val_bags=40)
    digits.setup("fit")
    bags.setup("fit")
    for pool, bagged in [(digits.train_set, bags.train_set), (digits.val_set, bags.val_set)]:
        shows = {image.numpy().tobytes(): int(digit) for image, digit in pool}
        assert [label for _, label in bagged] == [3 in [shows[i.numpy().tobytes()] for i in bag] for bag, _ in bagged]
        assert len({len(bag) for bag, _ in bagged}) > 5
