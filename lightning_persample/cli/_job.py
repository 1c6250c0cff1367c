"""One job: build what the config names, fit, and leave the results in the run folder."""

import sys
from pathlib import Path
from typing import Any

from lightning import LightningDataModule, LightningModule, Trainer, seed_everything
from omegaconf import DictConfig

from lightning_persample._files import plain, write_json, write_text
from lightning_persample.tracking import _history
from lightning_persample.tracking._plots import plot_run

from . import _summary
from ._build import build, build_callbacks, build_trainer
from ._checkpoints import find_checkpoint, run_folder_of
from ._errors import ConfigError, blaming, describe, explains_itself, print_failure
from ._folder import check_job_is_new, check_run_folder, locked
from ._logging import WandbSession, build_loggers
from ._pages import page_of
from ._place import Place, keeps_the_records
from ._progress import Progress
from ._signals import exit_if_terminated


def run_job(config: DictConfig, place: Place) -> dict[str, Any]:
    """Returns the job's summary, which is also on disk. A failure is printed and noted there, not raised."""
    key = "hydra.run.dir" if place.sweep is None else "hydra.sweep.subdir"
    with locked(key, place.folder):
        check_run_folder(key, place.folder, config, place.start)
        check_job_is_new(place)
        summary = _run(config, place)
        if summary["status"] == "finished" and keeps_the_records():
            print(_summary.closing_words(summary, place.folder), flush=True)
    exit_if_terminated()
    return summary


def _run(config: DictConfig, place: Place) -> dict[str, Any]:
    summary = _summary.opening(place)
    progress = Progress(place.folder, summary)
    if _summary.has_trained(place.folder):
        progress.earlier = _summary.read_summary(place.folder)
    elif keeps_the_records():
        (place.folder / _summary.PROGRESS_FILE_NAME).unlink(missing_ok=True)
        write_json(place.folder / _summary.FILE_NAME, summary)
    in_place = progress.earlier is not None
    if progress.earlier is not None and place.job is None:  # a sweep's job that is resumed by hand stays one
        summary["job"] = progress.earlier["job"]
    results: dict[str, Any] = {}
    # The logger is closed last, since an online one may wait on its server.
    with WandbSession() as session:
        try:
            summary["metric"] = _metric(config)
            trainer, metrics = _train(config, place, progress, session)
            results = {key: value for key, value in metrics.items() if key not in summary}
            results.update(_summary.results(trainer), status="finished")
        except Exception as error:
            refusal = progress.take_refusal() or (describe(error) if explains_itself(error) else None)
            print_failure(error, refusal)
            results = {"status": "failed", "error": refusal or describe(error)}
        except SystemExit as stop:
            stop.code = stop.code or 1  # whoever called sys.exit(), the job has not finished
            raise
        finally:
            state = progress.read()
            summary = plain({**summary, **_summary.spending(state), **results})
            if keeps_the_records() and (state or not in_place):
                _end(summary, place.folder)
            session.failed = summary["status"] != "finished"
    if in_place and not state:  # the folder still describes the earlier run, so a sweep would miss this failure
        sys.exit(1)
    return summary


def _metric(config: DictConfig) -> str | None:
    metric = config.get("metric", "")
    if metric is not None and (not isinstance(metric, str) or not metric or metric in _summary.NOT_METRICS):
        found = f"got {metric!r}" if "metric" in config else "it has been removed"
        taken = ", which summary.json uses for something else" if str(metric) in _summary.NOT_METRICS else ""
        raise ConfigError(f"metric must name a value that the model logs, or be null; {found}{taken}.")
    return metric


def _train(
    config: DictConfig, place: Place, progress: Progress, session: WandbSession
) -> tuple[Trainer, dict[str, float]]:
    if (seed := config.get("seed")) is not None:
        if type(seed) is not int or not 0 <= seed < 2**32:
            raise ConfigError(f"seed must be null or a whole number from 0 to {2**32 - 1}; got {seed!r}.")
        seed_everything(seed, workers=True, verbose=False)
    checkpoint = find_checkpoint(config.get("resume"), place.start)
    with blaming("callbacks"):
        callbacks = build_callbacks(config, place)
    data = build("data", config.get("data"), LightningDataModule)
    model = build("model", config.get("model"), LightningModule)
    if model is None:
        raise ConfigError("model is empty: choose one with model=<name>.")
    loggers = build_loggers(config, place)
    trainer = build_trainer(config, place, [*callbacks, progress], loggers)
    if (source := run_folder_of(checkpoint)) is not None and progress.earlier is None:
        progress.earlier = _summary.read_summary(source)
        _carry_history(source, place.folder)
    session.start(loggers, config)
    trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
    metrics = dict(trainer.callback_metrics)
    if progress.read().get("needs_validation"):
        # The fit ended between validations, and the summary must describe the final weights.
        trainer.loggers = []
        trainer.validate(model, datamodule=data, verbose=False)
        metrics.update(trainer.callback_metrics)
    return trainer, {key: float(value) for key, value in metrics.items() if value.numel() == 1}


def _carry_history(source: Path, folder: Path) -> None:
    """So that a resumed run's figure starts at step 0."""
    if keeps_the_records() and not (folder / _history.FILE_NAME).exists() and (rows := _history.whole_lines(source)):
        write_text(folder / _history.FILE_NAME, rows)


def _end(summary: dict[str, Any], folder: Path) -> None:
    write_json(folder / _summary.FILE_NAME, summary)
    if summary["status"] != "unfinished":
        (folder / _summary.PROGRESS_FILE_NAME).unlink(missing_ok=True)
    if summary["private"]:
        write_text(folder / _summary.PAGE_FILE_NAME, page_of(folder))
    plot_run(folder, summary["metric"] or "")
