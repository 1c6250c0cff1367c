"""What a sweep leaves beside its jobs: a table, a figure, and the epsilon of all of them together."""

import csv
import math
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from lightning_persample.privacy.accounting._ledger import Ledger
from lightning_persample.tracking._plots import plot_sweep

from . import _summary
from ._files import write_json

VERSION = 1
# Jobs that differ only in these are points on one curve of quality against epsilon.
ALONG_A_CURVE = {"privacy.target_epsilon", "privacy.noise_multiplier", "seed"}

Job = dict[str, Any]


class SweepStart(Callback):
    """Tells the command where its sweep is. The jobs cannot, as a launcher may run them in other processes."""

    folder: ClassVar[Path | None] = None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        SweepStart.folder = Path(config.hydra.sweep.dir).absolute()


def report_sweep(folder: Path) -> bool:
    """Write and print the results of the jobs under ``folder``. Returns whether all of them finished."""
    found = {path.parent: path for path in folder.rglob(_summary.FILE_NAME)}
    # A file of that name further down in a job's folder is the user's own.
    paths = [path for place, path in found.items() if found.keys().isdisjoint(place.parents)]
    jobs = [{**_summary.read_summary(path), "folder": str(path.parent.relative_to(folder))} for path in paths]
    jobs = sorted((job for job in jobs if job["job"] is not None), key=lambda job: job["job"])
    if not jobs:
        return True
    epsilon, delta = _composed(jobs)
    metric, varied = jobs[0]["metric"], _varied(jobs)
    columns = ["status", "epsilon", "noise_multiplier", "steps", metric]
    table = [["job", "overrides", *columns]]
    table += [[job["job"], " ".join(own), *map(job.get, columns)] for job, own in zip(jobs, varied, strict=True)]
    write_json(folder / "sweep.json", {"version": VERSION, "composed_epsilon": epsilon, "delta": delta, "jobs": jobs})
    with (folder / "sweep.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(_spreadsheet_cell, row) for row in table)
    labels = [" ".join(item for item in own if _key(item) not in ALONG_A_CURVE) for own in varied]
    curves = [{**job, "label": label} for job, label in zip(jobs, labels, strict=True)]
    # Rounded up, as a bound must be.
    shown = math.ceil(epsilon * 1000) / 1000 if math.isfinite(epsilon) else epsilon
    plot_sweep(curves, folder / "sweep.png", metric, shown)

    failed = [job for job in jobs if job["status"] != "finished"]
    lines = ["", _aligned(table), ""]
    lines += [
        f"Job {job['job']} failed: {(job['error'] or 'it was stopped').strip().splitlines()[-1]}" for job in failed
    ]
    if not math.isfinite(epsilon):
        lines.append("Together the jobs have no privacy guarantee, as at least one trained without noise.")
    elif delta is not None:
        lines.append(
            f"Composed over all {len(jobs)} jobs, epsilon is {shown:g} at delta {delta:g}. "
            "That is the cost of releasing all of them, if they share their training data."
        )
    files = sorted(path.name for path in folder.glob("sweep.*"))
    print("\n".join([*lines, f"Files in {_summary.shown(folder)}: {', '.join(files)}", *_summary.how_to_sync(folder)]))
    return not failed


def _composed(jobs: list[Job]) -> tuple[float, float | None]:
    """Epsilon at the smallest of the jobs' deltas. A job that failed counts with the steps that it took."""
    delta = min((job["delta"] for job in jobs if job["private"]), default=None)
    if any(job["steps"] and not job["private"] for job in jobs):
        return math.inf, delta
    if delta is None:
        return 0.0, None
    ledger = Ledger.composed(Ledger.from_state_dict(job["ledger"]) for job in jobs if job["private"])
    return ledger.epsilon(delta), delta


def _varied(jobs: list[Job]) -> list[list[str]]:
    """Each job's overrides, less those that all jobs share."""
    shared = set.intersection(*(set(job["overrides"]) for job in jobs))
    return [[item for item in job["overrides"] if item not in shared] for job in jobs]


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _spreadsheet_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, as Hydra's ``+key=value`` does."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def _aligned(table: list[list[Any]]) -> str:
    cells = [["-" if v is None else f"{v:.4f}" if isinstance(v, float) else str(v) for v in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
