"""One job: build what the config names, fit, and leave the results in the run folder."""

import os
import shutil
import sys
import traceback
from pathlib import Path
from typing import Any

from lightning import LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.utilities import rank_zero_only
from omegaconf import DictConfig

from lightning_persample.tracking import _history
from lightning_persample.tracking._plots import plot_run

from . import _summary
from ._build import build, build_callbacks, build_trainer, find_checkpoint
from ._errors import ConfigError, blaming, describe, explains_itself
from ._files import plain, write_json
from ._logging import WandbSession, build_loggers
from ._place import CHECKPOINTS, Place
from ._progress import Progress


def run_job(config: DictConfig, place: Place) -> dict[str, Any]:
    """Returns the job's summary, which is also on disk. A failure is printed and noted there, not raised."""
    summary = _summary.opening(place, str(config.metric))
    progress = Progress(place.folder)
    _begin(summary, progress, place.folder)
    results: dict[str, Any] = {}
    # The logger is closed last, since an online one may wait on its server.
    with WandbSession() as session:
        try:
            trainer, metrics = _train(config, place, progress, session)
            results = {key: value for key, value in metrics.items() if key not in summary}
            results.update(_summary.results(trainer), status="finished")
        except Exception as error:
            results = {"status": "failed", "error": _print_failure(error, progress)}
        finally:
            summary = plain({**summary, **_summary.spending(progress.read()), **results})
            _end(summary, progress, place.folder)
            session.failed = summary["status"] != "finished"
    if summary["status"] == "finished":
        rank_zero_only(print)(_summary.closing_words(summary, place.folder), flush=True)
    return summary


def _print_failure(error: Exception, progress: Progress) -> str:
    # A spawned rank's error arrives as the text of its stack, so the rank notes the message itself.
    refusal = describe(error) if explains_itself(error) else progress.read().get("refusal")
    if refusal is None or os.environ.get("HYDRA_FULL_ERROR") == "1":
        traceback.print_exception(error)
    else:
        print(f"Error: {refusal}\n(HYDRA_FULL_ERROR=1 shows the stack.)", file=sys.stderr)
    return refusal or describe(error)


def _train(
    config: DictConfig, place: Place, progress: Progress, session: WandbSession
) -> tuple[Trainer, dict[str, float]]:
    if config.seed is not None:
        if type(config.seed) is not int or not 0 <= config.seed < 2**32:
            raise ConfigError(f"seed must be null or a whole number from 0 to {2**32 - 1}; got {config.seed!r}.")
        seed_everything(config.seed, workers=True, verbose=False)
    checkpoint = find_checkpoint(config.resume, place)
    with blaming("callbacks"):
        callbacks = build_callbacks(config, place)
    data = build("data", config.get("data"), LightningDataModule)
    model = build("model", config.get("model"), LightningModule)
    if model is None:
        raise ConfigError("model is empty: choose one with model=<name>.")
    loggers = build_loggers(config, place)
    trainer = build_trainer(config, place, [*callbacks, progress], loggers)
    if checkpoint is not None:
        _carry_history(checkpoint, place.folder)
    session.start(loggers, config)
    trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
    metrics = dict(trainer.callback_metrics)
    if progress.read().get("needs_validation"):
        # The fit ended between validations, and the summary must describe the final weights.
        trainer.loggers = []
        trainer.validate(model, datamodule=data, verbose=False)
        metrics.update(trainer.callback_metrics)
    return trainer, {key: float(value) for key, value in metrics.items() if value.numel() == 1}


@rank_zero_only
def _begin(summary: dict[str, Any], progress: Progress, folder: Path) -> None:
    progress.clear()
    write_json(folder / _summary.FILE_NAME, summary)


@rank_zero_only
def _carry_history(checkpoint: Path, folder: Path) -> None:
    """So that a resumed run's figure starts at step 0."""
    earlier, own = checkpoint.parent.parent / _history.FILE_NAME, folder / _history.FILE_NAME
    if checkpoint.parent.name == CHECKPOINTS and earlier.exists() and not own.exists():
        shutil.copyfile(earlier, own)


@rank_zero_only
def _end(summary: dict[str, Any], progress: Progress, folder: Path) -> None:
    write_json(folder / _summary.FILE_NAME, summary)
    if summary["status"] != "unfinished":
        progress.clear()
    plot_run(folder, summary["metric"])
