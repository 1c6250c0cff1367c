"""The names under which things are logged, and the norm statistics that both callbacks log."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

STEP = "trainer/global_step"  # Lightning's name for its step in W&B
PRIVACY = "privacy/"
NOT_PRIVATE = "not_private/"
STUDY = "study/"
EPSILON = "privacy/epsilon"
NOISE_MULTIPLIER = "privacy/noise_multiplier"
MAX_GRAD_NORM = "privacy/max_grad_norm"
REPORT = "privacy/report"
HISTOGRAM = "grad_norm/histogram"
CLIPPED_FRACTION = "grad_norm/clipped_fraction"
LAYER = "grad_norm/layer/"
LARGEST = "grad_norm/largest"
NOISE_SCALE = "grad_noise_scale"
WINDOW = "privacy/window/"
TRAIN_LOSS = "train/loss"
TRAIN_ACCURACY = "train/accuracy"

QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)


def quantile_key(quantile: float) -> str:
    return f"grad_norm/p{100 * quantile:g}"


@dataclass(frozen=True)
class Histogram:
    """Counts between finite edges of log10(norm). Norms span decades, and no viewer has a log axis for histograms."""

    edges: list[float]
    counts: list[float]


@dataclass(frozen=True)
class NormStatistics:
    """The distribution of per-sample gradient norms over a step or a window of steps.

    `edges` are norms, one more than `counts`; the first may be 0 and the last infinite. `counts` may be shares.
    """

    edges: Sequence[float]
    counts: Sequence[float]
    quantiles: Mapping[float, float]
    clipped_fraction: float | None = None

    def row(self, prefix: str = "") -> dict[str, float | Histogram]:
        """The values to log, by key. An estimate that does not exist (NaN or infinite) is left out."""
        scalars = {quantile_key(quantile): value for quantile, value in self.quantiles.items()}
        if self.clipped_fraction is not None:
            scalars[CLIPPED_FRACTION] = self.clipped_fraction
        finite = {prefix + key: float(value) for key, value in scalars.items() if math.isfinite(value)}
        return {**finite, prefix + HISTOGRAM: self._histogram()}

    def _histogram(self) -> Histogram:
        edges = [math.log10(edge) if edge > 0 else -math.inf for edge in self.edges]
        # An open bin is drawn as wide as its neighbour.
        if math.isinf(edges[0]):
            edges[0] = 2 * edges[1] - edges[2]
        if math.isinf(edges[-1]):
            edges[-1] = 2 * edges[-2] - edges[-3]
        counts = [float(count) for count in self.counts]
        used = [index for index, count in enumerate(counts) if count] or [0]
        return Histogram(edges[used[0] : used[-1] + 2], counts[used[0] : used[-1] + 1])
