"""``hydra/sweeper=private``: a secret number of trials, of which only the winner is released."""

import dataclasses
import math
import re
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from hydra.core.plugins import Plugins
from hydra.core.utils import run_job as run_in_hydra
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from lightning_persample._files import replacing
from lightning_persample.privacy._settings import check_choice, check_number
from lightning_persample.privacy.study import _selection
from lightning_persample.privacy.study._file import Release
from lightning_persample.privacy.study._filter import ORDERS

from . import _summary, _sweep
from ._errors import ConfigError, blaming, exiting_on_mistakes
from ._logging import replay_history
from ._place import Place
from ._search_space import SearchSpace
from ._secrecy import scratch_folder, silenced
from ._trial import Trial, job_config, run_trial

_DIRECTIONS = {"minimize": r"loss|error|mse|mae|perplexity", "maximize": r"acc|auc|auroc|f1|precision|recall"}
_PLUGIN = "hydra_plugins.lightning_persample"


def register_sweeper() -> None:
    """Hydra finds a sweeper by a name under `hydra_plugins`. Every Hydra app would import a real package there."""
    Plugins.instance().register(PrivateSweeper)  # This has imported `hydra_plugins`, if any plugin is installed.
    namespace = sys.modules.setdefault("hydra_plugins", ModuleType("hydra_plugins"))
    vars(namespace).setdefault("__path__", [])
    vars(namespace)["lightning_persample"] = sys.modules[_PLUGIN] = sys.modules[__name__]


class PrivateSweeper(Sweeper):
    """Draws each trial's settings at random from the sweep's overrides. `privacy.study._selection` has the bound."""

    __module__ = _PLUGIN

    def __init__(self, mean_trials: Any, direction: Any, params: Mapping[str, Any] | None) -> None:
        self._mean, self._direction, self._params = mean_trials, direction, params or {}

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self._context, self._config = hydra_context, config

    def sweep(self, arguments: list[str]) -> None:
        with exiting_on_mistakes(), scratch_folder() as scratch:
            with blaming("hydra.sweeper"):
                mean = check_number("mean_trials", self._mean, lambda x: 1.001 < x <= 1e6, "above 1, and at most 1e6")
                given = [f"{key}={value}" for key, value in self._params.items()]
                space = SearchSpace([*given, *arguments], self._context.config_loader)
            folder = Path(self._config.hydra.sweep.dir).absolute()
            if _sweep.recorded_jobs(folder):
                raise ConfigError(f"{folder} holds an earlier sweep. Choose another hydra.sweep.dir.")
            trial = partial(run_trial, self._context, self._config, scratch=scratch)

            print("[1/3] Planning the noise of the settings in the search space.", flush=True)
            with silenced("Planning"):
                plans = [_planned(trial(overrides, hidden={})) for overrides in space.to_plan()]
            metric, sign = self._goal(plans)
            most = np.max([plan.curve(planned=True) for plan in plans], axis=0)
            selection, release = _spend(folder, plans, most, mean)
            OmegaConf.save(self._config, folder / "multirun.yaml")

            goal = f"the {'highest' if sign > 0 else 'lowest'} {metric}"
            print(f"[2/3] Searching for {goal}. {_sweep.cost_of_selection(selection)}", flush=True)
            note = f"These weights won a private search. {_sweep.cost_of_selection(selection)}"
            with silenced("Running a secret number of trials"):
                trials = (trial(space.draw(), hidden={"note": note}) for _ in range(_selection.secret_count(mean)))
                # One that has cost more than was accounted is as if it had never run.
                allowed = (each for each in trials if (each.curve() <= most * (1 + 1e-9)).all())
                winner = max(allowed, key=partial(_score, metric, sign), default=None)
            if winner is None:
                raise ConfigError("No trial kept to its planned rate, noise and length, so none is released.")

            print(f"[3/3] The winner: {' '.join(winner.overrides)}", flush=True)
            _describe_in_the_budget(winner, release)
            config = job_config(self._context, self._config, winner.overrides)
            job = run_in_hydra(
                partial(_install, winner), config, "hydra.sweep.dir", "hydra.sweep.subdir", self._context
            )
            print(job.return_value, flush=True)

    def _goal(self, plans: list[Trial]) -> tuple[str, int]:
        metric, *others = {plan.summary["metric"] for plan in plans}
        if others:
            raise ConfigError("A private search needs one metric for all its trials.")
        named = [way for way, words in _DIRECTIONS.items() if re.search(words, metric.lower())]
        direction = self._direction or (named[0] if len(named) == 1 else None)
        with blaming("hydra.sweeper"):
            return metric, 1 if check_choice("direction", direction, tuple(_DIRECTIONS)) == "maximize" else -1


def _planned(trial: Trial) -> Trial:
    fault, metric = trial.summary["error"], trial.summary["metric"]
    if fault is None and not trial.has_plan:
        fault = "It takes no step."
    if fault is None and metric not in trial.summary:
        fault = f"It does not log {metric}: set metric= to a key that the model logs."
    if fault is not None:
        raise ConfigError(f"Nothing was spent, as the trial [{' '.join(trial.overrides)}] cannot run. {fault}")
    return trial


def _spend(folder: Path, plans: list[Trial], most: np.ndarray, mean: float) -> tuple[dict[str, Any], Release | None]:
    """Record the search's cost before any trial runs: in the study's budget, if there is one, and in `sweep.json`."""
    if len({(plan.budget, _sweep.unit_of(plan.summary)) for plan in plans}) > 1:
        raise ConfigError("All trials of a private search must have the same privacy.budget, group_by and unit.")
    curve, delta = _selection.curve_of_the_search(most, mean), min(plan.summary["delta"] for plan in plans)
    epsilon, budget, release = _selection.epsilon_of(curve, delta), plans[0].budget, None
    if not math.isfinite(epsilon):
        raise ConfigError("A trial in the search space has no noise, so the search would have no guarantee.")
    selection = {"mean_trials": mean, "epsilon": epsilon, "delta": delta, "share": None}
    if budget is not None:
        selection["share"] = share = float(curve[ORDERS.index(budget.terms.order)]) / budget.terms.capacity
        release = Release(name="private search", kind="search", share=share, details={"mean_trials": mean})
        with budget.changing() as account:
            account.add(release)
    _sweep.begin_selection(folder, selection)
    return selection, release


def _score(metric: str, sign: int, trial: Trial) -> tuple[bool, float]:
    finished, value = trial.summary["status"] == "finished", trial.summary.get(metric)
    return finished, sign * value if finished and value is not None else -math.inf


def _describe_in_the_budget(winner: Trial, release: Release | None) -> None:
    if winner.budget is not None and release is not None:
        details = release.details | next((each.details for each in winner.releases if each.kind == "fit"), {})
        with winner.budget.changing() as account:
            place = account.releases.index(release)
            account.releases[place] = dataclasses.replace(release, details=details)


def _install(winner: Trial, config: DictConfig) -> str:
    """Fill the job's folder and its logger as if the winner had run there. Returns the closing words."""
    place = Place.current()
    for name, content in winner.files.items():
        with replacing(place.folder / name) as file:
            file.write(content)
    replay_history(config, place, winner.summary)
    return _summary.closing_words(winner.summary, place.folder) if winner.summary["status"] == "finished" else ""
