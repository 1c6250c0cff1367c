"""A study's account as a record, and as one page of Markdown for a reader outside machine learning to sign."""

import math
from dataclasses import dataclass
from datetime import date

from lightning_persample.privacy.accounting._entry import Entry
from lightning_persample.privacy.reporting._page import _escaped as escaped
from lightning_persample.privacy.reporting._page import _span
from lightning_persample.privacy.reporting._paragraph import one_line, rounded_up
from lightning_persample.privacy.study._file import Account, Release

_FALSE_POSITIVE_RATES = (0.001, 0.01, 0.1)
_KINDS = {
    "mean": "Means",
    "std": "Standard deviations",
    "quantiles": "Quantiles",
    "counts": "Counts",
    "metric": "Evaluation",
    "fit": "Training",
    "validation": "Validation",
    "search": "Search for settings",
    "outside": "Made elsewhere",
}
_WARNINGS = {
    "seeded": "its randomness came from a seed, so the guarantee lasts only while the seed is secret.",
    "exact_statistics": "it logged exact statistics under `not_private/`, which have no guarantee.",
    "fast_noise": "it allowed noise from an accelerator's generator, which is not cryptographic.",
}
_ASSUMED_BY_KIND = {
    "fit": "The size of each fit's training data may be made public, and the assumptions on its own page hold.",
    "weighted": "The sampling weights come from public facts or from counts listed above, one weight for each class.",
    "public_validation": "The validation data that was declared public is public.",
    "search": "Nothing of the trials that lost a search was released, nor how long the search took.",
    "outside": "Each release made elsewhere has the guarantee that it states, for the same unit.",
}


@dataclass(frozen=True, kw_only=True)
class StudyReport:
    """Everything that has drawn on a budget. `str(report)` is a paragraph, and `markdown()` a page to sign.

    Attributes:
        epsilon: The guarantee of the whole study, which is the budget's cap. What is spent so far has no smaller
            epsilon that holds in general, since the choice to stop can depend on the results.
        delta: The delta of that guarantee.
        order: The Renyi order at which the costs are added.
        spent: The share that is spent.
        remaining: The share that is left.
        releases: In the order in which they began, each with its `name`, `kind`, `date`, `share` and `details`.
    """

    epsilon: float
    delta: float
    unit: str
    order: int
    spent: float
    remaining: float
    releases: tuple[Release, ...]
    id: str

    @classmethod
    def of(cls, account: Account) -> "StudyReport":
        spent, releases = round(1 - account.remaining, 12), tuple(account.releases)
        return cls(**vars(account.terms), spent=spent, remaining=account.remaining, releases=releases, id=account.id)

    def __str__(self) -> str:
        listed = "; ".join(f"{one_line(release.name)} ({_percent(release.share)})" for release in self.releases)
        return (
            f"The study satisfies (epsilon = {self.epsilon:.10g}, delta = {self.delta:.10g})-differential privacy for "
            f"adding or removing one {one_line(self.unit)}, by a Renyi filter at order {self.order} (Feldman and "
            f"Zrnic, arXiv 2008.11193). It has spent {_percent(self.spent)} of that budget"
            + (f": {listed}." if listed else ".")
        )

    def markdown(self) -> str:
        """The page to sign: every release, the guarantee for all of them, and the assumptions to confirm."""
        unit = escaped(self.unit)
        sections = {
            "The guarantee": self._guarantee(unit),
            "Warnings": self._warnings(),
            "What was released": self._releases(),
            "What it means": self._meaning(unit),
            "Assumptions to confirm": [f"- [ ] {line}" for line in self._assumptions(unit)],
            "What this page is about": [f"- Budget: {escaped(self.id)}", f"- Page made on: {date.today().isoformat()}"],
        }
        return signed_page("Privacy report of a study", sections)

    def _guarantee(self, unit: str) -> list[str]:
        later = "Later releases may use the rest, and the figures above will still hold. " * (self.remaining > 0)
        return [
            f"Everything listed below, taken together, satisfies differential privacy with **epsilon = "
            f"{self.epsilon:.10g}** and **delta = {self.delta:.10g}**. The protected unit is **one {unit}**: adding "
            "one to the data, or removing one, makes only a bounded difference to the chance of any result. This "
            "holds although later releases were chosen after seeing earlier ones.",
            "",
            f"The study has spent **{_percent(self.spent)}** of this budget. {later}Costs are added as Renyi "
            f"divergences of order {self.order}.",
        ]

    def _warnings(self) -> list[str]:
        return [
            f"- Release {number}, {escaped(release.name)}: {warning}"
            for number, release in enumerate(self.releases, 1)
            for flag, warning in _WARNINGS.items()
            if release.details.get(flag)
        ]

    def _releases(self) -> list[str]:
        rows = [
            f"| {number} | {escaped(release.name)} | {_KINDS[release.kind]} | {escaped(release.date)} | "
            f"{_percent(release.share)} | {_how(release)} |"
            for number, release in enumerate(self.releases, 1)
        ]
        header = ["| | Name | Kind | Date | Share | Details |", "|---|---|---|---|---|---|"]
        return [*header, *rows, f"| | **Total** | | | **{_percent(self.spent)}** | |"]

    def _meaning(self, unit: str) -> list[str]:
        return [
            f"A membership attack tries to tell whether one {unit} was in the data. Even an attacker who sees every "
            "release, and knows all the other data, cannot do better than this. Blind guessing would make the two "
            "columns equal.",
            "",
            "| Non-members wrongly flagged (false-positive rate) | Members found, at most (true-positive rate) |",
            "|---|---|",
            *(f"| {100 * rate:g}% | {rounded_up(100 * self._found(rate))}% |" for rate in _FALSE_POSITIVE_RATES),
        ]

    def _found(self, false_positives: float) -> float:
        """The two lines of Kairouz et al., arXiv 1311.0776."""
        odds = math.exp(min(self.epsilon, 700))
        return min(1, odds * false_positives + self.delta, 1 - (1 - self.delta - false_positives) / odds)

    def _assumptions(self, unit: str) -> list[str]:
        kinds = {word for release in self.releases for word in (release.kind, *release.details)}
        kinds |= {"fit"} if "search" in kinds else set()
        return [
            f"Each person to be protected is exactly one {unit} in the data of each release"
            + (", with one id on all of their rows." if self.unit != "item" else ", with no further records in it."),
            "Nothing else that was computed from this data has been or will be released.",
            "Bounds, lists of categories, settings and the split of the data were chosen without looking at this "
            "data, other than through the releases above.",
            "Each row, and each score that was evaluated, depends only on its own records and on the releases above.",
            "There is one copy of the budget's file, and it was never deleted or put back to an earlier state.",
            "The code, the machines that ran it and the people with access to them are trusted. Their error messages "
            "and running times are not released.",
            *(line for kind, line in _ASSUMED_BY_KIND.items() if kind in kinds),
        ]


def signed_page(title: str, sections: dict[str, list[str]]) -> str:
    lines = [f"# {title}"]
    for heading, body in sections.items():
        lines += ["", f"## {heading}", "", *body] if body else []
    return "\n".join([*lines, "", "Name and role:", "", "Date and signature:", ""])


def _how(release: Release) -> str:
    details, parts = release.details, []
    if "columns" in details:
        parts.append(f"{details['columns']:,} column{'s' * (details['columns'] != 1)}")
    if "mean_trials" in details:
        parts.append(f"the best of a secret number of trials, {details['mean_trials']:g} on average")
    if "entries" in details:
        rates, noises, steps = zip(*(entry[:3] for entry in details["entries"]), strict=True)
        bands = max(Entry(*entry).bands for entry in details["entries"])
        parts += [
            f"{sum(steps):,} steps at sample rate {_span(rates)} on {details['dataset_size']:,} units",
            f"noise multiplier {_span(noises)}" + f" with {bands} bands" * (bands > 1),
            f"{escaped(details['clipping'].replace('_', ' '))} clipping, from a bound of {details['max_grad_norm']:g}",
        ]
    if "validations" in details:
        parts.append(f"{details['validations']:,} validation{'s' * (details['validations'] != 1)} with Gaussian noise")
    if "metrics" in details:
        parts.append(escaped(", ".join(details["metrics"])))
    if "noise_multiplier" in details:
        parts.append(f"Gaussian noise of {details['noise_multiplier']:.4g} times the bound on one unit's influence")
    if release.kind == "outside":
        parts.append(f"stated as epsilon = {details['epsilon']:g}, delta = {release.delta:g}")
    elif release.delta:
        parts.append(f"only common labels named, at a delta of {release.delta:.3g}")
    return "; ".join(parts)


def _percent(share: float) -> str:
    return f"{100 * share:.4g}%"
