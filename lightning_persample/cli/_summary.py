"""A job's summary.json, and its closing words."""

import dataclasses
import json
import shlex
from pathlib import Path
from typing import Any

from lightning import Trainer

from lightning_persample import DifferentialPrivacy
from lightning_persample.privacy.accounting._ledger import Ledger

from ._files import plain
from ._place import CHECKPOINTS, Place
from ._progress import Progress, find_callback

FILE_NAME = "summary.json"
VERSION = 1


def opening(place: Place, metric: str) -> dict[str, Any]:
    """The summary of a job that has done nothing yet. Every summary has these keys."""
    return {
        "version": VERSION,
        "status": "unfinished",
        "error": None,
        "job": place.job,
        "overrides": list(place.overrides),
        "metric": metric,
        "private": False,
        "epsilon": None,
        "delta": None,
        "noise_multiplier": None,
        "steps": 0,
        "method": None,
        "ledger": None,
        "report": None,
    }


def spending(progress: dict[str, Any]) -> dict[str, Any]:
    """The keys that a job's progress settles, however it ended."""
    if "ledger" not in progress:
        return {"steps": progress.get("steps", 0), "method": progress.get("method")}
    ledger = Ledger.from_state_dict(progress["ledger"])
    return {
        "private": True,
        "epsilon": ledger.epsilon(progress["delta"]),
        "delta": progress["delta"],
        "noise_multiplier": ledger.entries[-1].noise_multiplier if ledger.entries else None,
        "steps": ledger.steps,
        "ledger": progress["ledger"],
    }


def results(trainer: Trainer) -> dict[str, Any]:
    """The keys that only a finished fit has."""
    privacy = find_callback(trainer, DifferentialPrivacy)
    if privacy is None:
        return {}
    report = privacy.report()
    return {"method": report.method, "report": {**dataclasses.asdict(report), "text": str(report)}}


def read_summary(path: Path) -> dict[str, Any]:
    summary = json.loads(path.read_text(encoding="utf-8"))
    if summary.get("version") != VERSION:
        raise ValueError(f"{path} has format version {summary.get('version')}; this release reads version {VERSION}.")
    if summary["status"] == "unfinished":  # its process was killed
        summary.update(spending(Progress(path.parent).read()))
    return plain(summary)


def closing_words(summary: dict[str, Any], folder: Path) -> str:
    report = summary["report"]["text"] if summary["report"] else "This run is not differentially private."
    metric = summary["metric"]
    if summary.get(metric) is None:
        score = f"The run logged no finite {metric}: set metric= to a key that the model logs."
    else:
        score = f"{metric} = {summary[metric]:.4f} after {summary['steps']} steps"
    patterns = (FILE_NAME, "report.png", f"{CHECKPOINTS}/*.ckpt", "wandb/*run-*", "csv", "tensorboard")
    files = [f"  {path.relative_to(folder)}" for pattern in patterns for path in sorted(folder.glob(pattern))]
    return "\n".join(["", report, "", score, "", f"Files in {shown(folder)}", *files, *how_to_sync(folder)])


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
