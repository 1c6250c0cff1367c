"""The guarantee in words: what it is, how it was obtained and what it leaves out."""

import math
from dataclasses import dataclass
from typing import Any

from lightning_persample.privacy.reporting._phases import Phase

_NOT_COVERED = (
    "values that the training code itself logs or stores",
    "validation and test metrics",
    "timing",
    "errors and warnings",
    'statistics logged with statistics="exact"',
    "other runs on the same data (tuning, and steps lost since the last checkpoint)",
    "attacks on floating-point noise",
)
_CLIPPING = {
    "flat": "clipped to an L2 norm of {:g}",
    "per_layer": "clipped per layer, to a total L2 norm of {:g}",
    "automatic": "rescaled by automatic clipping to an L2 norm under {:g}",
    "adaptive": "clipped to an adaptive L2 bound that followed earlier noisy counts and ended at {:.3g}",
}


@dataclass(frozen=True, kw_only=True)
class PrivacyReport:
    """The guarantee for every step so far. `str(report)` is a paragraph for a paper.

    `entries` is the ledger, as `(sample_rate, noise_multiplier, steps)`. `noise_multiplier`, `sample_rate`,
    `dataset_size` and `method` are the latest, and `None` until they are known.
    """

    epsilon: float
    delta: float
    steps: int
    noise_multiplier: float | None
    sample_rate: float | None
    dataset_size: int | None
    max_grad_norm: float
    clipping: str
    method: str | None
    statistics: str
    seeded: bool
    secure_noise: bool
    graph_steps: int
    unverified_steps: int
    entries: tuple[tuple[float, float, int], ...]
    accountant: str
    not_covered: tuple[str, ...] = _NOT_COVERED
    unit: str = "item"
    isolation: str | None = None
    compared: tuple[str, ...] = ()
    phases: tuple[Phase, ...] = ()

    def __str__(self) -> str:
        if not self.steps:
            return f"No private step has been taken, so epsilon is 0. {self._exclusions()}"
        return " ".join([self._guarantee(), *self._mechanism(), *self._caveats(), self._exclusions()])

    def _guarantee(self) -> str:
        if math.isinf(self.epsilon):
            return f"Training has no privacy guarantee: epsilon is infinite at delta = {self.delta:g}."
        return (
            f"Training satisfies (epsilon = {_rounded_up(self.epsilon)}, delta = {self.delta:g})-differential privacy "
            "for adding or removing one item of the training dataset, whose size is taken as public, with all "
            "training processes trusted."
        )

    def _mechanism(self) -> list[str]:
        phases = [
            f"{steps} steps at rate {rate:.4g} with noise multiplier {noise:.4g}" for rate, noise, steps in self.entries
        ]
        schedule = ", then ".join(phases) if len(phases) <= 3 else f"{self.steps} steps in {len(phases)} phases"
        sentences = [
            f"DP-SGD ran on Poisson samples of {self.dataset_size} items: {schedule}.",
            f"Each sample's gradient was {_CLIPPING[self.clipping].format(self.max_grad_norm)}, and Gaussian noise was "
            "added to the sum.",
            f"Epsilon comes from the {self.accountant}.",
        ]
        if self.statistics == "private" or self.clipping == "adaptive":
            sentences.append("It also covers the noisy histogram of gradient norms.")
        if self.graph_steps:
            sentences.append(
                "Per-sample gradients came from the graph method, which was checked against a loop over single "
                'samples; that is evidence and not proof, while method="loop" bounds each sample by construction.'
            )
        else:
            sentences.append("Gradients came from a loop over single samples, which bounds each by construction.")
        return sentences

    def _caveats(self) -> list[str]:
        caveats = {
            f"A later check failed, so {self.unverified_steps} steps since the last good check are unverified, and the "
            "guarantee may not hold for them.": self.unverified_steps > 0,
            "The randomness came from a seed, so the guarantee lasts only while the seed is secret.": self.seeded,
            "Noise came from the accelerator's generator, which is not cryptographic.": not self.secure_noise,
            "Exact norm statistics were computed, and those under not_private/ have no guarantee.": (
                self.statistics == "exact"
            ),
            "Delta is not below one over the dataset's size, so it allows whole items to be revealed.": (
                self.delta * (self.dataset_size or 0) >= 1
            ),
        }
        return [caveat for caveat, applies in caveats.items() if applies]

    def _exclusions(self) -> str:
        return f"Not covered: {'; '.join(self.not_covered)}."


def _rounded_up(value: float) -> str:
    """Three significant digits, and never less than `value`."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 2) if value > 0 else 1.0
    return f"{math.ceil(value / unit - 1e-9) * unit:.3g}"


def __getattr__(name: str) -> Any:
    if name != "History":
        raise AttributeError(name)
    from lightning_persample.privacy.reporting._history import History

    return History
