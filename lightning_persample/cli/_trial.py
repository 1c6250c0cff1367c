"""One trial of a private search: an ordinary job in a scratch folder, of which only a copy in memory is left."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from hydra._internal.callbacks import Callbacks
from hydra.core.utils import run_job as run_in_hydra
from hydra.types import HydraContext
from lightning import Callback, LightningModule, Trainer
from omegaconf import DictConfig, OmegaConf, open_dict

from lightning_persample import DifferentialPrivacy
from lightning_persample._files import write_json
from lightning_persample.privacy.accounting._entry import Entry
from lightning_persample.privacy.study._file import BudgetFile, Release
from lightning_persample.privacy.study._selection import curve_of_a_trial

from . import _summary
from ._build import find_callback
from ._errors import ConfigError
from ._folder import LOCK_NAME
from ._job import run_job
from ._place import Place
from ._study import budget_of

_PLAN = "plan.json"


@dataclass(frozen=True)
class Trial:
    """`releases` are those that it has made under a budget of its own, with the terms of the study's `budget`."""

    overrides: list[str]
    summary: dict[str, Any]
    files: dict[Path, bytes]
    budget: BudgetFile | None
    releases: list[Release]

    def curve(self, *, planned: bool = False) -> np.ndarray:
        """What it has cost or, if it was only `planned`, what all its steps would."""
        entries = json.loads(self.files[Path(_PLAN)]) if planned else _summary.all_steps(self.summary).entries
        share = sum(release.share for release in self.releases if release.kind == "validation")
        score_noise = self.budget.terms.gaussian_noise(share) if self.budget and share else np.inf
        return curve_of_a_trial((Entry(*entry) for entry in entries), score_noise)

    @property
    def has_plan(self) -> bool:
        return Path(_PLAN) in self.files


def job_config(context: HydraContext, master: DictConfig, overrides: list[str]) -> DictConfig:
    config = context.config_loader.load_sweep_config(master, overrides)
    with open_dict(config):
        config.hydra.job.id = config.hydra.job.num = 0  # A running number would show the count.
    return config


def run_trial(
    context: HydraContext, master: DictConfig, overrides: list[str], scratch: Path, hidden: dict[str, Any]
) -> Trial:
    """`hidden` are the arguments of its `InSecret` callback."""
    config, home = job_config(context, master, overrides), scratch / "trial"
    if config.get("resume") is not None or OmegaConf.select(config, "privacy.continues") is not None:
        raise ConfigError("The trials of a private search start anew: remove resume and privacy.continues.")
    study, own = budget_of(config, Path(config.hydra.runtime.cwd)), None
    with open_dict(config):
        config.hydra.sweep.dir, config.hydra.sweep.subdir, config.hydra.output_subdir = str(home), "0", None
        config.logger = {}
        config.callbacks = config.get("callbacks") or {}
        config.callbacks["in_secret"] = {"_target_": f"{__name__}.InSecret", "folder": str(home / "0"), **hidden}
        if study is not None:
            own = BudgetFile.open(home / "budget.json", study.file.terms)
            config.privacy.budget = str(own.path)
    try:
        # Without Hydra's callbacks, which may log what a job returns.
        alone = HydraContext(config_loader=context.config_loader, callbacks=Callbacks())
        summary = run_in_hydra(_task, config, "hydra.sweep.dir", "hydra.sweep.subdir", alone, False).return_value
        paths = (path for path in (home / "0").rglob("*") if path.is_file() and path.name != LOCK_NAME)
        files = {path.relative_to(home / "0"): path.read_bytes() for path in paths}
        releases = [] if own is None else own.read().releases
        return Trial(overrides, summary, files, None if study is None else study.file, releases)
    finally:
        shutil.rmtree(home, ignore_errors=True)


def _task(config: DictConfig) -> dict[str, Any]:
    return run_job(config, Place.current())


class InSecret(Callback):
    """Keeps a trial's checkpoints in its `folder`, and puts a `note` into them, which says what they really cost.

    Without a note, it ends the fit after one batch, and leaves the entries that the whole fit would have.
    """

    def __init__(self, folder: str, note: str | None = None) -> None:
        self._folder, self._note = Path(folder), note

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        privacy = find_callback(trainer, DifferentialPrivacy)
        if privacy is None or privacy._state.settings.seed is not None:
            raise ConfigError(
                "Each trial of a private search must train under DifferentialPrivacy with noise of its own. Use "
                "privacy=dp_sgd, and unset LIGHTNING_PERSAMPLE_SEED."
            )
        for saver in trainer.checkpoint_callbacks:
            if not Path(getattr(saver, "dirpath", "")).resolve().is_relative_to(self._folder.resolve()):
                raise ConfigError(
                    "A checkpoint outside the job's folder would keep a losing trial of the private search. Put its "
                    "dirpath under ${hydra:runtime.output_dir}."
                )
        privacy._state.history.notes += filter(None, [self._note])

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if self._note is not None or trainer.should_stop:
            return
        budget = find_callback(trainer, DifferentialPrivacy)._state.budget
        if budget.plan is None or budget.plan.last_step is None:
            raise ConfigError("A private search needs trials of a set length. Give trainer.max_epochs or max_steps.")
        if trainer.is_global_zero:
            write_json(self._folder / _PLAN, budget.whole_plan())
        trainer.should_stop = True
