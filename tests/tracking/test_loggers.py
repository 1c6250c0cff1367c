"""What each logger receives from the two callbacks."""

import csv
import math
from itertools import pairwise

import pytest
import torch
import wandb
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from lightning_persample import PerSampleGradients, PerSampleStrategy
from lightning_persample.tracking._history import HistoryLogger, read_history
from lightning_persample.tracking._plots import plot_run
from tests.tracking.fits import Classifier, fit, private, quiet_trainer, wandb_logger
from tests.tracking.offline import read_run

HISTOGRAM = "grad_norm/histogram"
QUANTILES = {f"grad_norm/p{percent}" for percent in (10, 25, 50, 75, 90)}
PRIVACY = {"privacy/epsilon", "privacy/noise_multiplier", "privacy/max_grad_norm"}
NORMS = {*QUANTILES, "grad_norm/clipped_fraction", HISTOGRAM}
OBSERVED = {*QUANTILES, HISTOGRAM, "grad_norm/layer/net.0", "grad_norm/layer/net.2", "grad_noise_scale"}
NOT_OURS = {"_step", "_runtime", "_timestamp", "step", "epoch", "trainer/global_step", "val/accuracy"}


def wandb_run(callback, **arguments):
    try:
        fit(callback, logger=wandb_logger(), **arguments)
    finally:
        wandb.finish()
    return read_run()


@pytest.mark.slow
def test_a_private_run_in_wandb():
    privacy = private()
    run = wandb_run(privacy)
    assert run.keys - NOT_OURS == PRIVACY | NORMS
    assert [row["trainer/global_step"] for row in run.rows if HISTOGRAM in row] == [1, 3, 5, 7]
    for histogram in run.series(HISTOGRAM):
        assert histogram["_type"] == "histogram"
        assert min(histogram["values"]) >= 0
        assert all(map(math.isfinite, histogram["bins"]))
    epsilons = run.series("privacy/epsilon")
    assert epsilons == sorted(epsilons)
    assert epsilons[-1] == pytest.approx(privacy.epsilon)
    assert (run.config["privacy/delta"], run.config["privacy/sample_rate"]) == (1e-5, 0.25)
    assert run.summary["privacy/report"] == str(privacy.report())
    assert (run.summary["privacy/epsilon"], run.summary["privacy/steps"]) == (privacy.epsilon, 8)


@pytest.mark.slow
def test_each_validation_is_paired_with_the_epsilon_spent_by_then():
    privacy = private()
    run = wandb_run(privacy, log_every_n_steps=3)
    pairs = {
        row["trainer/global_step"]: row["privacy/epsilon"]
        for row in run.rows
        if {"val/accuracy", "privacy/epsilon"} <= row.keys()
    }
    halfway = private()
    fit(halfway, max_epochs=1)
    assert pairs.keys() == {3, 7}
    assert halfway.epsilon <= pairs[3] <= 1.1 * halfway.epsilon
    assert pairs[7] == pytest.approx(privacy.epsilon)
    assert {key for key, axis in run.axes.items() if axis == "privacy/epsilon"} == {"val/accuracy"}


@pytest.mark.slow
@pytest.mark.parametrize(("statistics", "keys"), [("off", set()), ("exact", {f"not_private/{key}" for key in NORMS})])
def test_only_noisy_statistics_get_the_plain_keys(statistics, keys):
    assert wandb_run(private(statistics=statistics)).keys - NOT_OURS == PRIVACY | keys


@pytest.mark.slow
def test_calls_straight_to_wandb_send_one_mean_a_step_and_no_samples_value():
    class Sending(Classifier):
        def training_step(self, batch, batch_idx):
            wandb.log({"module": batch[0].mean().item()})
            self.logger.experiment.log({"run": batch[0].mean(), "rows": batch[0]})
            return super().training_step(batch, batch_idx)

    items = [(torch.full((4,), float(value)), 0) for value in (1, 2, 6)]
    trainer = quiet_trainer(private(noise_multiplier=0, method="loop"), logger=wandb_logger())
    with pytest.warns(UserWarning, match="logs 'rows'"):
        trainer.fit(Sending(), DataLoader(items, batch_size=3))
    wandb.finish()
    run = read_run()
    assert run.series("module") == run.series("run") == pytest.approx([3, 3]) and "rows" not in run.keys


@pytest.mark.slow
def test_the_seed_is_not_logged():
    with pytest.warns(UserWarning, match="seed"):
        run = wandb_run(private(seed=918273645546372819))
    assert "918273645546372819" not in repr(run)


@pytest.mark.slow
def test_a_run_without_noise_keeps_validation_on_the_step_axis():
    run = wandb_run(private(noise_multiplier=0))
    assert set(run.series("privacy/epsilon")) == {math.inf}
    assert "val/accuracy" not in run.axes


def test_an_observed_run_in_wandb():
    observer = PerSampleGradients()
    run = wandb_run(observer)
    assert run.keys - NOT_OURS == OBSERVED | {"grad_norm/largest"}
    last, norms = [row for row in run.rows if HISTOGRAM in row][-1], observer.latest.norms()
    assert last["trainer/global_step"] == 7
    edges = last[HISTOGRAM]["bins"]
    logs = norms.log10()
    assert last[HISTOGRAM]["values"] == [((a <= logs) & (logs < b)).sum() for a, b in pairwise(edges)]
    assert sum(last[HISTOGRAM]["values"]) == 64
    assert last["grad_norm/p90"] == pytest.approx(norms.quantile(0.9).item(), rel=0.006)
    table = run.table("grad_norm/largest")
    largest = observer.item_norms.nan_to_num(-1).topk(100)
    assert [row["index"] for row in table] == largest.indices.tolist()
    assert [row["mean_norm"] for row in table] == largest.values.tolist()
    assert {row["observations"] for row in table} == {2}


@pytest.mark.slow
@pytest.mark.parametrize(("make", "keys"), [(private, PRIVACY | NORMS), (PerSampleGradients, OBSERVED)])
def test_other_loggers_get_what_they_can_show(tmp_path, make, keys):
    table, board = CSVLogger("csv"), TensorBoardLogger("board")
    fit(make(), logger=[table, board, HistoryLogger(tmp_path)])

    with open(f"{table.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert rows[0].keys() - NOT_OURS == keys - {HISTOGRAM}
    medians = [float(row["grad_norm/p50"]) for row in rows if row["grad_norm/p50"]]
    assert len(medians) == 4

    events = EventAccumulator(board.log_dir, {"histograms": 0}).Reload()
    assert [event.value for event in events.Scalars("grad_norm/p50")] == pytest.approx(medians)
    assert [event.step for event in events.Histograms(HISTOGRAM)] == [1, 3, 5, 7]
    assert events.Tags()["tensors"] == [f"{'privacy/report' if make is private else 'grad_norm/largest'}/text_summary"]

    assert read_history(tmp_path).keys() - NOT_OURS == keys
    assert plot_run(tmp_path).exists()


@pytest.mark.slow
@pytest.mark.parametrize("make", [private, PerSampleGradients])
@pytest.mark.parametrize("arguments", [{"logger": False}, {"log_every_n_steps": 0}, {"fast_dev_run": True}])
def test_training_needs_no_logging(make, arguments):
    assert fit(make(), **{"logger": CSVLogger("."), **arguments}).state.finished


@pytest.mark.slow
@pytest.mark.parametrize("make", [private, PerSampleGradients])
def test_spawned_ranks_write_one_run_and_one_history(tmp_path, make):
    callback = private(statistics="exact") if make is private else make()
    wandb.teardown()  # ranks find W&B's process through a variable that is cleared between tests
    try:
        logger = [wandb_logger(), HistoryLogger(tmp_path)]
        fit(callback, logger=logger, devices=2, strategy=PerSampleStrategy(start_method="spawn"))
    finally:
        wandb.finish()
    run = read_run()
    key = f"not_private/{HISTOGRAM}" if make is private else HISTOGRAM
    assert len(run.series(key)) == len(read_history(tmp_path)[key]) == 2
    if make is private:
        assert run.summary["privacy/report"] == str(callback.report())
    else:
        assert [sum(histogram["values"]) for histogram in run.series(key)] == [128, 128]
        assert callback.item_norms.isfinite().sum() >= 128
