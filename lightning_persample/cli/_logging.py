"""The logger of one job, from its start to its end."""

import os
from typing import Any, cast

from lightning.pytorch.loggers import Logger, WandbLogger
from omegaconf import DictConfig, OmegaConf

from lightning_persample.tracking._history import HistoryLogger, read_rows
from lightning_persample.tracking._keys import PRIVACY, REPORT
from lightning_persample.tracking._output import write_row

from ._build import build
from ._errors import blaming
from ._place import Place


def build_loggers(config: DictConfig, place: Place) -> list[Logger]:
    node = config.get("logger")
    names = {}
    if place.sweep is not None and isinstance(node, DictConfig) and "group" in node:
        group = node.group or f"{place.sweep.parent.name}/{place.sweep.name}"
        names = {"group": group, "name": node.get("name") or f"job {place.job}"}
    logger = build("logger", node, Logger, **names)
    return [*([] if logger is None else [logger]), HistoryLogger(place.folder)]


def replay_history(config: DictConfig, place: Place, summary: dict[str, Any]) -> None:
    """Give the job's logger the rows and the report of a fit that ran without it."""
    loggers = build_loggers(config, place)[:-1]
    with WandbSession() as session:
        session.start(loggers, config)
        for step, row in read_rows(place.folder):
            write_row(loggers, row, step)
        for logger in loggers:
            if isinstance(logger, WandbLogger) and (report := summary["report"]):
                fields = {PRIVACY + name: value for name, value in report.items() if name != "text"}
                logger.experiment.summary.update({**fields, REPORT: report["text"]})
            logger.finalize("success")
        session.failed = summary["status"] != "finished"


class WandbSession:
    """Closes a job's W&B run, if it has one, as the next job would otherwise go on in it."""

    def __init__(self) -> None:
        self.failed = True
        self._started = False
        self._mode = os.environ.get("WANDB_MODE")

    def __enter__(self) -> "WandbSession":
        return self

    def start(self, loggers: list[Logger], config: DictConfig) -> None:
        # Left unresolved, like Hydra's own copy, so that what is read from the environment stays there.
        settings = cast(dict[str, Any], OmegaConf.to_container(config, resolve=False))
        for logger in loggers:
            if isinstance(logger, WandbLogger):
                self._started = True
                with blaming("logger"):
                    logger.log_hyperparams(settings)

    def __exit__(self, *exception: object) -> None:
        if not self._started:
            return
        import wandb

        wandb.finish(int(self.failed))
        # An offline logger sets WANDB_MODE, and W&B reads it once a session: neither may reach the next job.
        wandb.teardown()
        os.environ.pop("WANDB_MODE", None)
        if self._mode is not None:
            os.environ["WANDB_MODE"] = self._mode
