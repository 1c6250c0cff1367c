"""The real W&B client against a server on loopback."""

import json
import re
import sys

import lightning as L
import pytest
import wandb

from lightning_persample import PerSampleGradients
from lightning_persample.recipes import Digits, DigitsCNN
from lightning_persample.tracking import create_workspace
from tests.tracking.fits import fit, private, quiet_trainer, wandb_logger
from tests.tracking.offline import read_run, read_runs
from tests.tracking.server import serving

HISTOGRAM = "grad_norm/histogram"
PROMPT = {"x_file_stream_transmit_interval": 1.0}


class AfterFirstEpoch(L.Callback):
    def __init__(self, action):
        self.action = action

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch == 0:
            self.action()


def histograms(rows):
    return [row[HISTOGRAM] for row in rows if HISTOGRAM in row]


@pytest.mark.slow
def test_statistics_reach_the_server_while_training_runs(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as server:
        wait = AfterFirstEpoch(lambda: server.wait_until(lambda: len(histograms(server.rows)) == 2))
        privacy = private()
        fit(privacy, wait, logger=wandb_logger(settings=PROMPT))
        wandb.finish()
    assert len(histograms(server.rows)) == 4
    assert histograms(server.rows) == read_run().series(HISTOGRAM)
    assert server.rows[-1]["privacy/epsilon"] == pytest.approx(privacy.epsilon)


@pytest.mark.slow
def test_training_and_its_data_outlive_a_server_that_fails_mid_run(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as server:

        def fail():
            server.wait_until(lambda: len(histograms(server.rows)) == 2)
            server.failing = True
            wandb.log({"ping": 1})
            server.wait_until(lambda: server.refused)

        privacy = private()
        logger = wandb_logger(settings={**PROMPT, "finish_timeout": 3})
        trainer = fit(privacy, AfterFirstEpoch(fail), logger=logger)
        wandb.finish()
        assert len(histograms(server.rows)) == 2
    assert trainer.global_step == 8
    run = read_run()
    assert len(run.series(HISTOGRAM)) == 4
    assert run.summary["privacy/report"] == str(privacy.report())


@pytest.mark.slow
def test_every_panel_of_the_workspace_shows_something_that_real_runs_log(monkeypatch, tmp_path):
    for callback in (private(), PerSampleGradients()):
        fit(callback, logger=wandb_logger())
        wandb.finish()
    quiet_trainer(private(), max_steps=8, logger=wandb_logger()).fit(DigitsCNN(), Digits())
    wandb.finish()
    runs = read_runs()
    logged = {key for run in runs for key in run.keys if not key.startswith("_")}
    known = {f"summary:{key}" for key in logged} | {f"config:{key}.value" for run in runs for key in run.config}

    with serving(monkeypatch, tmp_path) as server:
        url = create_workspace("team", "digits")
    (view,) = server.views
    assert (view["entityName"], view["projectName"]) == ("team", "digits")
    assert url.startswith(f"{server.url}/team/digits?")

    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    panels = [panel for section in sections for panel in section["panels"]]
    assert len(panels) == 14
    for panel in panels:
        config = panel["config"]
        if panel["viewType"] == "Run History Line Plot":
            pattern = config.get("metricRegex")
            lines = [key for key in logged if re.search(pattern, key)] if pattern else config["metrics"]
            assert lines
            for line in lines:
                assert any({config["xAxis"], line} <= row.keys() for run in runs for row in run.rows), line
        elif panel["viewType"] == "Scatter Plot":
            assert {config["xAxis"], config["yAxis"]} <= known
        elif panel["viewType"] == "Parallel Coordinates Plot":
            assert {column["accessor"] for column in config["columns"]} <= known
        else:
            assert [key for key in logged if json.dumps(key) in json.dumps(config)] == ["grad_norm/largest"]


def test_workspace_errors_name_the_fix(monkeypatch):
    with pytest.raises(ValueError, match=r"project .* found ''"):
        create_workspace("team", "")
    monkeypatch.setitem(sys.modules, "wandb_workspaces.workspaces", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install '\.\[workspace\]'"):
        create_workspace("team", "digits")
