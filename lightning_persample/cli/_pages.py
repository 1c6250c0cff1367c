"""The page to sign for whatever a path names: a budget, a sweep, a run or a checkpoint."""

import math
from datetime import date
from pathlib import Path
from typing import Any

from lightning_persample import PrivacyBudget, PrivacyReport
from lightning_persample._files import write_text
from lightning_persample.privacy._settings import check_fraction
from lightning_persample.privacy.reporting._paragraph import rounded_up
from lightning_persample.privacy.study._report import escaped, signed_page

from . import _summary, _sweep
from ._errors import ConfigError


def page_of(path: Path, delta: float | None = None) -> str:
    delta = None if delta is None else check_fraction("delta", delta)
    if path.is_file() and _is_json(path):
        if delta is not None:
            raise ConfigError("A budget's delta is fixed when it is made, so delta= cannot replace it.")
        return PrivacyBudget.open(path).report().markdown()
    if _sweep.is_sweep(path):
        return _sweep_page(path, delta)
    title, _, rest = PrivacyReport.load(path, delta=delta).markdown().partition("\n")
    return "\n".join([title, *_pointer(path.resolve()), rest])


def write_pages(sweep: Path) -> None:
    """The sweep's own page, and its jobs' pages anew, as they give its total."""
    write_text(sweep / _summary.PAGE_FILE_NAME, page_of(sweep))
    for job in _sweep.recorded_jobs(sweep):
        if (page := sweep / job["folder"] / _summary.PAGE_FILE_NAME).exists():
            write_text(page, page_of(page.parent))


def _is_json(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix == ".json" or file.read(1) == b"{"


def _pointer(path: Path) -> list[str]:
    """For a job of a sweep, or a checkpoint in one."""
    if (sweep := _sweep.sweep_around(path)) is None:
        return []
    epsilon, delta = _sweep.cost(sweep, _sweep.recorded_jobs(sweep))
    total = "has no privacy guarantee"
    if math.isfinite(epsilon) and delta is not None:
        total = f"has spent **epsilon = {rounded_up(epsilon)}** at delta = {delta:g} so far"
    steps_up = len((path if path.is_dir() else path.parent).relative_to(sweep).parts)
    page = "../" * steps_up + _summary.PAGE_FILE_NAME
    return [
        "",
        f"**This is one job of a sweep, which {total}.** The figures below are for this job alone. If it was chosen "
        f"among the others, or they are released too, sign [the sweep's page]({page}) instead.",
    ]


def _sweep_page(folder: Path, delta: float | None) -> str:
    jobs, selection = _sweep.recorded_jobs(folder), _sweep.read_selection(folder)
    if selection is not None and delta not in (None, selection["delta"]):
        raise ConfigError("A private search was accounted at its own delta, so delta= cannot replace it.")
    epsilon, delta = _sweep.cost(folder, jobs, delta)
    units = {_sweep.unit_of(job) for job in jobs if job["private"]}
    unit = escaped(next(iter(units))[0]) if len(units) == 1 else "unit"
    under_a_budget = any(_sweep.has_budget(job) for job in jobs)
    if not math.isfinite(epsilon):
        guarantee = "**There is no privacy guarantee,** as at least one job trained without noise."
    elif len(units) > 1:
        guarantee = "**Do not sign: the jobs protect different units,** so no one epsilon covers them all."
    elif delta is None:
        guarantee = "No job has taken a training step, so epsilon is 0."
    else:
        what = "The training of all jobs below, taken together," if selection is None else "The winner of this search"
        guarantee = (
            f"{what} satisfies differential privacy with **epsilon = {rounded_up(epsilon)}** and **delta = {delta:g}**."
            f" The protected unit is **one {unit}**. This covers choosing the best job. Each job's own page says how "
            "it was trained, and has warnings and assumptions that apply here too."
        )
    if under_a_budget:
        guarantee += " The sweep drew on a study's budget, whose page counts its validation and all other releases too."
    assumptions = ["The search space was fixed without looking at this data, or its cost is counted elsewhere."]
    if not under_a_budget:
        assumptions.append("The scores by which jobs were compared come from public data.")
    if selection is None:
        assumptions.append("No job's batch size, noise or length was chosen from the results of an earlier job.")
    else:
        guarantee += f" The search ran a secret number of trials, {selection['mean_trials']:g} on average."
        assumptions += [
            "The training code itself wrote and sent nothing of the trials that lost.",
            "How long the search took is not released. The times of its files and logs show that, and so the count.",
        ]
    sections = {
        "The guarantee": [guarantee],
        "The jobs": [
            "| Folder | Settings | Status | Steps | Epsilon alone |",
            "|---|---|---|---|---|",
            *map(_row, jobs),
        ],
        "Assumptions to confirm": [f"- [ ] {line}" for line in assumptions],
        "What this page is about": [f"- Page made on: {date.today().isoformat()}"],
    }
    return signed_page("Privacy report of a sweep", sections)


def _row(job: dict[str, Any]) -> str:
    steps = _summary.all_steps(job)
    alone = rounded_up(steps.epsilon(job["delta"])) if job["private"] else "not private" if steps.steps else "0"
    cells = [escaped(job["folder"]), escaped(" ".join(job.get("overrides", ()))), escaped(job["status"])]
    return f"| {' | '.join(cells)} | {steps.steps:,} | {alone} |"
