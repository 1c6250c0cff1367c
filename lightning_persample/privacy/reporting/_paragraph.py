"""The report as a paragraph for a paper, and the sentences that the page shares with it."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from lightning_persample.privacy._clipping import CLIPPERS
from lightning_persample.privacy.accounting._ledger import Ledger

if TYPE_CHECKING:
    from lightning_persample.privacy.reporting._report import PrivacyReport

_LOOP = "assumes that the training step keeps no state outside Python's objects"
_ISOLATION = {
    "traced": "Training code ran only on made-up samples, and real samples met only the recorded operators, each by "
    f"itself. A sample that no recording fits would run on the loop, which {_LOOP}.",
    "loop": f"Gradients came from a loop over single samples, which {_LOOP}.",
    None: "How samples were kept from affecting each other's gradients was not stored.",
}
_COMPARED = {"size": "the batch's size", "padding": "padding", "state": "state kept between calls"}
_MOST_LISTED = 3


def paragraph(report: "PrivacyReport") -> str:
    exclusions = f"Not covered: {'; '.join([*raw_releases(report, one_line), *report.not_covered])}."
    if not report.steps:
        return " ".join(["No private step has been taken, so epsilon is 0.", *_starting(report), exclusions])
    opening = [_guarantee(report), *map(one_line, report.notes)]
    return " ".join([*opening, *_mechanism(report), *isolation(report), *caveats(report), exclusions])


def _guarantee(report: "PrivacyReport") -> str:
    if math.isinf(report.epsilon):
        return f"Training has no privacy guarantee: epsilon is infinite at delta = {report.delta:g}."
    claim = "was meant to satisfy" if report.unverified_steps else "satisfies"
    return (
        f"Training {claim} (epsilon = {rounded_up(report.epsilon)}, delta = {report.delta:g})-differential privacy "
        f"for adding or removing one {one_line(report.unit)} of the training dataset, whose size is taken as public, "
        "with all training processes trusted."
    )


def _mechanism(report: "PrivacyReport") -> list[str]:
    entries = [
        f"{steps} steps at rate {rate:.4g} with noise multiplier {noise:.4g}" + (f" and {bands} bands" * (bands > 1))
        for rate, noise, steps, bands in report._ledger().entries
    ]
    schedule = f"{report.steps} steps in {len(entries)} phases"
    if len(entries) <= _MOST_LISTED:
        schedule = ", then ".join(entries)
    units = "items" if report.unit == "item" else "such units"
    size = "" if report.dataset_size is None else f" of {report.dataset_size} {units}"
    sentences = [
        f"DP-SGD ran on Poisson samples{size}: {schedule}.",
        *sampling(report),
        f"Each sample's gradient was {_clipping(report)}, and Gaussian noise was added to the sum.",
        *correlation(report, one_line(report.unit)),
        f"Epsilon comes from the {report.accountant}.",
    ]
    if report.statistics == "private" or (report.clipping is not None and CLIPPERS[report.clipping].adapts):
        sentences.append("It also covers the noisy histogram of gradient norms.")
    return sentences


def sampling(report: "PrivacyReport") -> list[str]:
    """What groups and weights change, and what they make public."""
    applying = {
        "Each unit is a group of rows, which was drawn whole and clipped as one sample. The numbers of groups and of "
        "rows are taken as public, with a short checksum of which rows belong together. The number of rows reveals "
        "how many a person has, to someone who knows the rest.": report.grouped,
        "A weighted sampler drew the units at different rates, and the rate that is given and accounted is the largest "
        "rate. The weights are taken as public, and so are the class counts behind them.": report.weighted,
    }
    return [sentence for sentence, applies in applying.items() if applies]


def correlation(report: "PrivacyReport", unit: str) -> list[str]:
    """What bands change in the sampling, the noise and the accounting, if any step had them."""
    banded = [entry for entry in report._ledger().entries if entry.bands > 1]
    if not banded:
        return []
    counts = _listed([str(bands) for bands in sorted({entry.bands for entry in banded})], "or")
    return [
        f"In {sum(entry.steps for entry in banded)} steps the noise was correlated, with b = {counts} bands (banded "
        f"matrix factorization, Choquette-Choo et al., arXiv 2306.08153): each {unit} could be drawn "
        "in only one of every b steps, at b times the rate, and each phase of n steps is accounted as n / b ordinary "
        "ones, rounded up, at that higher rate."
    ]


def _clipping(report: "PrivacyReport") -> str:
    runs: list[tuple[str, int]] = []
    for phase in report.phases:
        words = "clipped to a bound that was not stored"
        if phase.clipping is not None:
            words = CLIPPERS[phase.clipping].description.format(phase.max_grad_norm)
        earlier = runs.pop()[1] if runs and runs[-1][0] == words else 0
        runs.append((words, earlier + phase.steps))
    if len(runs) == 1:
        return runs[0][0]
    if 1 < len(runs) <= _MOST_LISTED:
        return ", then ".join(f"{words} for {steps} steps" for words, steps in runs)
    bounds = [phase.max_grad_norm for phase in report.phases if phase.max_grad_norm is not None]
    return (
        f"clipped to L2 norms from {min(bounds):g} to {max(bounds):g}, in {len(runs)} phases" if bounds else "clipped"
    )


def isolation(report: "PrivacyReport") -> list[str]:
    """How samples were kept from affecting each other's gradients."""
    if not report.earlier_engine:
        return [_ISOLATION[report.isolation]]
    sentences = [
        "Some or all steps come from an earlier release, which ran training code on real samples and checked "
        "afterwards that they had not affected each other. That is evidence and not proof: state that the code kept "
        "between calls could pass those checks. Which gradient method ran in those steps depends on the data."
    ]
    if report.compared:
        sentences.append(
            f"An effect of {_listed([_COMPARED[name] for name in report.compared], 'or')} on a sample's gradient was "
            "looked for only by comparing values."
        )
    return sentences


def caveats(report: "PrivacyReport") -> list[str]:
    applying = {
        f"A later check showed that samples affected each other, so {report.unverified_steps} released steps since the "
        "last good check are unverified, and the guarantee may not hold.": report.unverified_steps > 0,
        f"These weights are from step {report.weights_step}. They were chosen by comparing them with later ones, "
        f"so epsilon counts all {report.steps} steps.": report.weights_step is not None,
        f"The first {report.opacus_steps} steps were taken with Opacus, and are counted as its accountant recorded "
        "them. Their sampling, clipping and noise were not seen by this library.": report.opacus_steps > 0,
        "The randomness came from a seed, so the guarantee lasts only while the seed is secret.": report.seeded,
        "Noise came from the accelerator's generator, which is not cryptographic.": not report.secure_noise,
        "Exact norm statistics were computed, and those under not_private/ have no guarantee.": (
            report.statistics == "exact"
        ),
        "Delta is not below one over the dataset's size, so it allows whole items to be revealed.": (
            report.delta * (report.dataset_size or 0) >= 1
        ),
    }
    return [caveat for caveat, applies in applying.items() if applies] + _starting(report)


def _starting(report: "PrivacyReport") -> list[str]:
    if report.starting_epsilon is None:
        return []
    together = Ledger.composed([report._starting_ledger(), report._ledger()]).epsilon(report.delta)
    return [
        f"The starting weights had already spent epsilon = {rounded_up(report.starting_epsilon)} in an earlier run, "
        f"which is not included. For anyone in the data of both, epsilon is {rounded_up(together)}."
    ]


def raw_releases(report: "PrivacyReport", quote: Callable[[str], str]) -> list[str]:
    """What was seen to leave training without noise. `quote` makes a user's key safe to show."""
    places = {"logged": report.raw_logs, "stored in checkpoints": report.raw_state}
    return [f"{_listed([*map(quote, keys)], 'and')}, {how} without noise" for how, keys in places.items() if keys]


def _listed(words: Sequence[str], conjunction: str) -> str:
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else words[0]


def one_line(text: str) -> str:
    """Without line breaks, or control characters that a terminal would obey."""
    return " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())


def rounded_up(value: float) -> str:
    """Three significant digits, and never less than `value`."""
    if math.isinf(value):
        return "infinity"
    unit = 10.0 ** (math.floor(math.log10(value)) - 2) if value > 0 else 1.0
    return f"{math.ceil(value / unit - 1e-9) * unit:.3g}"
