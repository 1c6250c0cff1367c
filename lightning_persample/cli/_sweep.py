"""What a sweep leaves beside its jobs: a table, a figure, and the epsilon of all of them together."""

import csv
import io
import json
import math
from pathlib import Path
from typing import Any

from lightning_persample._files import write_json, write_text
from lightning_persample.privacy.accounting._ledger import Ledger
from lightning_persample.tracking._plots import plot_sweep

from . import _summary
from ._errors import blaming

FILE_NAME = "sweep.json"
VERSION = 1
# A sweep over one of these is drawn against epsilon.
SET_EPSILON = {"privacy.target_epsilon", "privacy.noise_multiplier"}

Job = dict[str, Any]


def _read(folder: Path) -> dict[str, Any]:
    if not (path := folder / FILE_NAME).exists():
        return {"jobs": {}}
    with blaming(f"{path} cannot be read"):
        sweep = json.loads(path.read_text(encoding="utf-8"))
        if sweep["version"] != VERSION:
            raise ValueError(f"it has format version {sweep['version']}; this release reads version {VERSION}.")
        return sweep | {"jobs": {job["folder"]: job for job in sweep["jobs"]}}


def reported_jobs(folder: Path) -> dict[str, Job]:
    """The jobs in the sweep's own file, by the name of their folder."""
    return _read(folder)["jobs"]


def read_selection(folder: Path) -> dict[str, Any] | None:
    """For a private search, its `mean_trials`, and its cost as `epsilon` and `delta`, and as a budget's `share`."""
    return _read(folder).get("selection")


def begin_selection(folder: Path, selection: dict[str, Any]) -> None:
    _write(folder, selection["epsilon"], selection["delta"], [], selection)


def _write(folder: Path, epsilon: float, delta: float | None, jobs: list[Job], selection: Any) -> None:
    content = {"version": VERSION, "composed_epsilon": epsilon, "delta": delta, "jobs": jobs}
    write_json(folder / FILE_NAME, content | ({} if selection is None else {"selection": selection}))


def is_sweep(folder: Path) -> bool:
    """One that was killed has only Hydra's own file."""
    return any((folder / name).is_file() for name in (FILE_NAME, "multirun.yaml"))


def sweep_around(path: Path) -> Path | None:
    """The sweep that has a job in or around `path`."""
    for sweep in filter(is_sweep, path.parents):
        if any(path.is_relative_to(sweep / job["folder"]) for job in recorded_jobs(sweep)):
            return sweep
    return None


def unit_of(job: Job) -> tuple[str, str]:
    """What a private job protects: the unit's name, and how rows were grouped."""
    history = (job.get("privacy_state") or {}).get("history", {})
    return history.get("unit", "item"), repr(history.get("grouping"))


def has_budget(job: Job) -> bool:
    return (job.get("privacy_state") or {}).get("study") is not None


def cost_of_selection(selection: dict[str, Any]) -> str:
    share = "" if selection["share"] is None else f", or a share of {selection['share']:.3g} of the budget"
    return (
        f"With {selection['mean_trials']:g} trials on average, releasing the winner costs epsilon "
        f"{_summary.rounded_up(selection['epsilon']):g} at delta {selection['delta']:g}{share}."
    )


def recorded_jobs(folder: Path) -> list[Job]:
    """The summary of each job under ``folder``, with its own folder's name. Deleting a job does not undo its cost."""
    jobs = reported_jobs(folder)
    seen: set[Path] = set()
    for place in sorted(path.parent for path in folder.rglob(_summary.FILE_NAME)):
        # A file of that name further down in a job's folder is the user's own.
        if seen.isdisjoint(place.parents) and (job := _summary.read_summary(place)) is not None:
            if place != folder or job["job"] is not None:
                seen.add(place)
            if job["job"] is not None:
                jobs[str(place.relative_to(folder))] = job
    return sorted(({**job, "folder": name} for name, job in jobs.items()), key=lambda job: job["job"])


def report_sweep(folder: Path) -> bool:
    """Write and print the results of the jobs under ``folder``. Returns whether all of them finished."""
    jobs = recorded_jobs(folder)
    if not jobs:
        return True
    (epsilon, delta), selection = cost(folder, jobs), read_selection(folder)
    metric, varied = next((job["metric"] for job in jobs if job["metric"]), None), _varied(jobs)
    if selection is not None:
        varied = [job["overrides"] for job in jobs]
    columns = ["status", "epsilon", "noise_multiplier", "steps", *([metric] if metric else [])]
    table = [["job", "overrides", *columns]]
    table += [[job["job"], " ".join(own), *map(job.get, columns)] for job, own in zip(jobs, varied, strict=True)]
    _write(folder, epsilon, delta, jobs, selection)
    sheet = io.StringIO()
    csv.writer(sheet).writerows(map(_spreadsheet_cell, row) for row in table)
    write_text(folder / "sweep.csv", sheet.getvalue())
    shown = _summary.rounded_up(epsilon)
    if metric and selection is None:
        _plot(jobs, varied, folder / "sweep.png", metric, shown)

    failed = [job for job in jobs if job["status"] != "finished"]
    lines = ["", _aligned(table), ""]
    lines += [
        f"Job {job['job']} failed: {(job['error'] or 'it was stopped').strip().splitlines()[-1]}" for job in failed
    ]
    if selection is not None:
        lines.append(cost_of_selection(selection))
    elif not math.isfinite(epsilon):
        lines.append("Together the jobs have no privacy guarantee, as at least one trained without noise.")
    elif delta is not None:
        lines.append(
            f"Composed over all {len(jobs)} jobs, epsilon is {shown:g} at delta {delta:g}. "
            "That is the cost of releasing all of them, if they share their training data."
        )
    files = [_summary.PAGE_FILE_NAME, *sorted(path.name for path in folder.glob("sweep.*"))]
    print("\n".join([*lines, f"Files in {_summary.shown(folder)}: {', '.join(files)}", *_summary.how_to_sync(folder)]))
    return not failed


def cost(folder: Path, jobs: list[Job], delta: float | None = None) -> tuple[float, float | None]:
    """Epsilon, by default at the smallest of the jobs' deltas. A job that failed counts with the steps that it took."""
    if (selection := read_selection(folder)) is not None:
        return selection["epsilon"], selection["delta"]
    delta = delta or min((job["delta"] for job in jobs if job["private"]), default=None)
    ledger = Ledger.composed(map(_summary.all_steps, jobs))
    if delta is None:
        return (math.inf if ledger.steps else 0.0), None
    return ledger.epsilon(delta), delta


def _plot(jobs: list[Job], varied: list[list[str]], path: Path, metric: str, epsilon: float) -> None:
    """Draws the metric against one setting that varies. The others name the curves, and seeds are repeats."""
    settings = [{override_key(item): item.partition("=")[2] for item in own} for own in varied]
    values = {key: {own.get(key) for own in settings} for own in settings for key in own}

    def suitability(key: str) -> tuple[bool, bool, int]:
        return key != "seed", all(isinstance(_number(value), float) for value in values[key]), len(values[key])

    against = None if not values or values.keys() & SET_EPSILON else max(values, key=suitability)
    points = [
        {
            **job,
            "label": " ".join(item for item in items if override_key(item) not in {against, "seed", *SET_EPSILON}),
            "setting": _number(own.get(against or "", "default")),
        }
        for job, items, own in zip(jobs, varied, settings, strict=True)
    ]
    plot_sweep(points, path, metric, epsilon, against)


def _number(text: Any) -> Any:
    """The finite number that ``text`` spells, or else ``text``."""
    try:
        return float(text) if math.isfinite(float(text)) else text
    except (TypeError, ValueError):
        return text


def _varied(jobs: list[Job]) -> list[list[str]]:
    """Each job's overrides, less those that all jobs share."""
    shared = set.intersection(*(set(job["overrides"]) for job in jobs))
    return [[item for item in job["overrides"] if item not in shared] for job in jobs]


def override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _spreadsheet_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, as Hydra's ``+key=value`` does."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def _aligned(table: list[list[Any]]) -> str:
    cells = [["-" if v is None else f"{v:.4f}" if isinstance(v, float) else str(v) for v in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
