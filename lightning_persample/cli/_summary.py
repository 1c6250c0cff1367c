"""A job's summary.json, and its closing words."""

import dataclasses
import json
import math
import shlex
from itertools import zip_longest
from pathlib import Path
from typing import Any

from lightning import Trainer

from lightning_persample import DifferentialPrivacy
from lightning_persample._files import plain
from lightning_persample.privacy.accounting._ledger import Ledger

from ._build import find_callback
from ._errors import ConfigError
from ._place import CHECKPOINTS, Place

FILE_NAME = "summary.json"
PROGRESS_FILE_NAME = "progress.json"
PAGE_FILE_NAME = "privacy.md"
VERSION = 1
# A logged value with one of these names would have no place in a summary, or in its row of a sweep.
NOT_METRICS = {"version", "status", "error", "job", "overrides", "metric", "folder"}
NOT_METRICS |= {"private", "method", "ledger", "discarded", "privacy_state", "report"}


def opening(place: Place) -> dict[str, Any]:
    """The summary of a job that has done nothing yet. Every summary has these keys."""
    return {
        "version": VERSION,
        "status": "unfinished",
        "error": None,
        "job": place.job,
        "overrides": list(place.overrides),
        "metric": None,
        **spending({}),
        "report": None,
    }


def spending(progress: dict[str, Any]) -> dict[str, Any]:
    """The keys that a job's progress settles, however it ended."""
    keys = {
        "private": False,
        "epsilon": None,
        "delta": None,
        "noise_multiplier": None,
        "steps": progress.get("steps", 0),
        "method": progress.get("method"),
        "ledger": None,
        "discarded": progress.get("discarded"),
        "total_epsilon": None,
        "privacy_state": progress.get("privacy_state"),
    }
    if "ledger" not in progress:
        return keys
    ledger, delta = Ledger.from_state_dict(progress["ledger"]), progress["delta"]
    return keys | {
        "private": True,
        "epsilon": ledger.epsilon(delta),
        "delta": delta,
        "noise_multiplier": ledger.entries[-1].noise_multiplier if ledger.entries else None,
        "steps": ledger.steps,
        "ledger": progress["ledger"],
        "total_epsilon": all_steps(progress).epsilon(delta),
    }


def all_steps(record: dict[str, Any]) -> Ledger:
    """Every step that a summary or a progress note records, whether or not the weights still hold it."""
    return Ledger.composed([_discarded_steps(record), _kept_steps(record)])


def discarded(earlier: dict[str, Any] | None, resumed: dict[str, Any]) -> dict[str, Any] | None:
    """The ledger of the steps in the record ``earlier`` that were taken after the checkpoint that was ``resumed``."""
    if earlier is None:
        return None
    entries = list(_discarded_steps(earlier).entries)
    for taken, kept in zip_longest(_kept_steps(earlier).entries, _kept_steps(resumed).entries):
        if taken is not None:
            alike = kept is not None and kept._replace(steps=taken.steps) == taken
            if (lost := taken.steps - (kept.steps if alike else 0)) > 0:
                entries.append(taken._replace(steps=lost))
    return Ledger(tuple(entries)).state_dict() if entries else None


def _kept_steps(record: dict[str, Any]) -> Ledger:
    if record.get("ledger") is None:  # an ordinary step may reveal any sample: no sampling, and no noise
        return Ledger().after(1.0, 0.0, record["steps"])
    return Ledger.from_state_dict(record["ledger"])


def _discarded_steps(record: dict[str, Any]) -> Ledger:
    return Ledger() if record.get("discarded") is None else Ledger.from_state_dict(record["discarded"])


def results(trainer: Trainer) -> dict[str, Any]:
    """The keys that only a finished fit has."""
    privacy = find_callback(trainer, DifferentialPrivacy)
    if privacy is None:
        return {}
    report = privacy.report()
    return {"method": report.method, "report": {**dataclasses.asdict(report), "text": str(report)}}


def read_summary(folder: Path) -> dict[str, Any] | None:
    """The summary in a run folder, if any, brought up to date by the progress that a stopped job has left."""
    summary, progress = _read(folder / FILE_NAME, "status"), _read(folder / PROGRESS_FILE_NAME, "steps")
    if progress is None:
        return summary
    return plain((summary or {"status": "unfinished", "job": None}) | spending(progress))


def has_trained(folder: Path) -> bool:
    summary = read_summary(folder)
    return summary is not None and all_steps(summary).steps > 0


def _read(path: Path, key: str) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except ValueError:
        content = None
    if isinstance(content, dict) and content.get("version", 1) != VERSION:
        raise ConfigError(f"{path} has format version {content['version']}; this release reads version {VERSION}.")
    if not isinstance(content, dict) or not content.keys() & {key, "refusal"}:
        raise ConfigError(
            f"{path} is damaged, or was not written by this command, so what was spent there is unknown. "
            "Use another folder, and resume from a copy of the checkpoint."
        )
    return content


def closing_words(summary: dict[str, Any], folder: Path) -> str:
    report = summary["report"]["text"] if summary["report"] else "This run is not differentially private."
    metric = summary["metric"]
    if summary["private"] and summary["discarded"]:
        total = math.inf if summary["total_epsilon"] is None else summary["total_epsilon"]
        report += (
            f"\n\n{_discarded_steps(summary).steps} more step(s) were taken after a checkpoint that was then resumed. "
            f"The weights do not hold them, but logs may: with them, epsilon is {rounded_up(total):g}."
        )
    if metric is None or summary.get(metric) is None:
        score = f"The run logged no finite {metric or 'metric'}: set metric= to a key that the model logs."
    else:
        score = f"{metric} = {summary[metric]:.4f} after {summary['steps']} steps"
    patterns = (FILE_NAME, PAGE_FILE_NAME, "report.png", f"{CHECKPOINTS}/*.ckpt", "wandb/*run-*", "csv", "tensorboard")
    files = [f"  {path.relative_to(folder)}" for pattern in patterns for path in sorted(folder.glob(pattern))]
    return "\n".join(["", report, "", score, "", f"Files in {shown(folder)}", *files, *how_to_sync(folder)])


def rounded_up(epsilon: float) -> float:
    """To three decimals, upwards, as a bound must be."""
    return math.ceil(epsilon * 1000) / 1000 if math.isfinite(epsilon) else epsilon


def how_to_sync(folder: Path) -> list[str]:
    runs = [shown(run) for run in sorted(folder.glob("**/wandb/offline-run-*"))]
    if not runs:
        return []
    return [
        "W&B was offline (logger.offline=false streams as it trains). To upload:",
        f"  wandb sync {shlex.join(runs)}",
    ]


def shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else str(path)
