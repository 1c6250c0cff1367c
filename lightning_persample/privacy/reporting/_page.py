"""The report as one page of Markdown, for a reader outside machine learning to sign."""

import html
import math
import re
from collections.abc import Sequence
from datetime import date
from typing import TYPE_CHECKING

from lightning_persample.privacy._clipping import CLIPPERS
from lightning_persample.privacy.reporting._paragraph import (
    caveats,
    correlation,
    isolation,
    one_line,
    raw_releases,
    rounded_up,
    sampling,
)
from lightning_persample.privacy.reporting._phases import Phase

if TYPE_CHECKING:
    from lightning_persample.privacy.reporting._report import PrivacyReport

_FALSE_POSITIVE_RATES = (0.001, 0.01, 0.1)
_MOST_ROWS = 8
_NOT_STORED = "not stored"


def page(report: "PrivacyReport") -> str:
    unit = _escaped(report.unit)
    warnings = [f"- {caveat}" for caveat in (*map(_escaped, report.notes), *caveats(report))]
    sections = {
        "The guarantee": _guarantee(report, unit),
        "Warnings": warnings,
        "What it means": _meaning(report, unit),
        "How the model was trained": _training(report, unit) if report.steps else [],
        "Assumptions to confirm": _assumptions(report, unit),
        "Not covered": [f"- {line}" for line in (*raw_releases(report, _key), *report.not_covered)],
        "What this page is about": _identity(report),
    }
    lines = ["# Privacy report"]
    for title, body in sections.items():
        lines += ["", f"## {title}", "", *body] if body else []
    return "\n".join([*lines, "", "Name and role:", "", "Date and signature:", ""])


def _guarantee(report: "PrivacyReport", unit: str) -> list[str]:
    if not report.steps:
        return ["No private training step has been taken, so epsilon is 0."]
    if math.isinf(report.epsilon):
        return ["**There is no privacy guarantee.** Too little noise was added, so epsilon is infinite."]
    figures = f"**epsilon = {rounded_up(report.epsilon)}** and **delta = {report.delta:g}**"
    if report.unverified_steps:
        return [
            f"**Do not sign: the guarantee may not hold.** Training was meant to protect one {unit} with {figures}, "
            "but a check failed after steps had been released. The figures below hold only if those steps were sound."
        ]
    return [
        f"The training satisfies differential privacy with {figures}. The protected unit is **one {unit}**: adding "
        "one to the training data, or removing one, makes only a bounded difference to the chance of any resulting "
        "model. A smaller epsilon is a stronger guarantee, and delta is the small allowance by which the bound may "
        "be exceeded."
    ]


def _meaning(report: "PrivacyReport", unit: str) -> list[str]:
    rows = []
    best = report._ledger().attack_rates(_FALSE_POSITIVE_RATES)
    for false, true in zip(_FALSE_POSITIVE_RATES, best, strict=True):
        rows.append(f"| {100 * false:g}% | {rounded_up(100 * true)}% |")
    return [
        f"A membership attack tries to tell whether one {unit} was in the training data. Even an attacker who sees "
        "every training step, and knows all the other data, cannot do better than this. Blind guessing would make "
        "the two columns equal.",
        "",
        "| Non-members wrongly flagged (false-positive rate) | Members found, at most (true-positive rate) |",
        "|---|---|",
        *rows,
    ]


def _training(report: "PrivacyReport", unit: str) -> list[str]:
    size = "" if report.dataset_size is None else f" from a dataset of {report.dataset_size:,}"
    phases, stride = report.phases, math.ceil(len(report.phases) / _MOST_ROWS) or 1
    rows, done = [], 0
    for first in range(0, len(phases), stride):
        together = phases[first : first + stride]
        rows.append(_row(done, together))
        done += sum(phase.steps for phase in together)
    notes = sampling(report)
    if stride > 1:
        notes.append(f"There were {len(phases):,} phases, so a row gives the range over several.")
    if any(phase.clipping is None for phase in phases):
        notes.append("Where the clipping was not stored, take it from the run's settings. It does not change epsilon.")
    return [
        f"Each of {report.steps:,} steps drew a random sample{size}, limited the influence of each {unit} to a bound, "
        f"and added Gaussian noise (DP-SGD). Epsilon comes from the {report.accountant}.",
        *correlation(report, unit),
        "",
        "| Steps | Chance of being drawn | Noise, as a multiple of the bound | Clipping | Bound |",
        "|---|---|---|---|---|",
        *rows,
        *(["", " ".join(notes)] if notes else []),
        "",
        f"The bound holds only if samples do not affect each other. Isolation: **{report.isolation or _NOT_STORED}**. "
        + " ".join(isolation(report)),
    ]


def _row(done: int, phases: Sequence[Phase]) -> str:
    modes = dict.fromkeys((phase.clipping or _NOT_STORED).replace("_", " ") for phase in phases)
    bands = _span([phase.bands for phase in phases])
    cells = [
        f"{done + 1:,} to {done + sum(phase.steps for phase in phases):,}",
        _span([phase.sample_rate for phase in phases]),
        _span([phase.noise_multiplier for phase in phases]) + ("" if bands == "1" else f", {bands} bands"),
        ", ".join(modes),
        _span([phase.max_grad_norm for phase in phases if phase.max_grad_norm is not None])
        + (" at the end" if all(phase.clipping and CLIPPERS[phase.clipping].adapts for phase in phases) else ""),
    ]
    return f"| {' | '.join(cells)} |"


def _span(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{end(values):.4g}" for end in (min, max))) if values else _NOT_STORED


def _assumptions(report: "PrivacyReport", unit: str) -> list[str]:
    assumptions = [
        f"Each person to be protected is exactly one {unit} in the training data, with no copies and no further "
        "records elsewhere in it.",
        f"No {unit}'s data depends on another's: the dataset blends no items, and scales none by the others.",
        "The size of the training data may be made public.",
        "The layout of 16 fixed items may be made public: their containers and shapes, and which fields hold ids.",
        *(
            [f"All rows of one {unit} have the same id, and the number of rows may be public."]
            if report.grouped
            else []
        ),
        *(["The sampling weights, and the class counts behind them, may be made public."] if report.weighted else []),
        "The starting weights, the preprocessing (such as scaling or a vocabulary) and all settings and schedules "
        "were fixed without looking at this data, or their cost is counted elsewhere.",
        "The validation data, and any other data that chose a checkpoint or stopped the training, is public or has "
        "its cost counted.",
        "The training code, all ranks, the links between them, the machines and the people with access to them are "
        "trusted.",
        "No hook or other code changes the model from the training data outside the private step, and a step that "
        "runs on the loop keeps no state outside Python's objects.",
        "Dropout and augmentation use random generators whose seeds are not known: the code does not seed them while "
        "it trains. A seed that is set beforehand, as by `seed_everything`, does no harm.",
        *(["The seed is secret, too long to guess, in no released file, and served one run."] if report.seeded else []),
        "Nothing under *Not covered* is released, or its release has been judged separately.",
    ]
    return [f"- [ ] {assumption}" for assumption in assumptions]


def _identity(report: "PrivacyReport") -> list[str]:
    weights = "not known here; make this page from a checkpoint to get it"
    return [
        f"- Weights (SHA-256): {weights if report.weights_hash is None else _key(report.weights_hash)}",
        f"- Trained with: {', '.join(map(_version, report.versions)) or _NOT_STORED}",
        f"- Page made on: {date.today().isoformat()}",
    ]


def _key(text: str) -> str:
    return f"`{text}`" if re.fullmatch(r"[\w./:-]+", text) else _escaped(text)


def _version(text: str) -> str:
    return text if re.fullmatch(r"[a-z-]+ \d[a-z\d.+]*", text) else _escaped(text)


def _escaped(text: str) -> str:
    """Text that no Markdown reader takes for markup, HTML or a link."""
    escaped = re.sub(r"[\\`*_{}\[\]()#+!.]", r"\\\g<0>", html.escape(one_line(text), quote=False))
    return re.sub(r"[|~$:@]", lambda match: f"&#{ord(match[0])};", escaped)
