"""The noisy states of classification metrics. Each comes from histograms, in which a row falls into one cell.

`task` is "Binary", "Multiclass" or "Multilabel". A row whose score is NaN, or whose target is NaN or the metric's
`ignore_index`, is skipped.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_persample.privacy.study import _statistics
from lightning_persample.privacy.study._sums import Noise, noisy_histograms, weights

# The parts of a release's noise that go to finding whether scores are logits, and where they lie.
_FOR_THE_KIND, _FOR_THE_RANGE = 0.05, 0.15
# Scores are logits if those of this share of the units lie outside 0 to 1.
_OUTSIDE = 0.2
# Beyond this logit, float32 rounds a probability to 1.
_LARGEST_LOGIT = 16.0
_BIN_WIDTH = 0.25  # in the middle of the scores, in units of their spread
_PARTS_OF_A_BIN = 16
_LEAST_SPREAD = 0.01


@dataclass
class _Rows:
    """`scores` is `[rows, columns]`, and `targets` the same or, for several classes, `[rows, 1]`."""

    scores: np.ndarray
    targets: np.ndarray
    units: np.ndarray
    multiclass: bool

    @property
    def weight(self) -> np.ndarray:
        missing = np.isnan(self.scores).any(1, keepdims=True) if self.multiclass else np.isnan(self.scores)
        return weights(~(missing | np.isnan(self.targets)), self.units)

    def probabilities(self, noise: Noise) -> np.ndarray:
        """Torchmetrics takes scores for logits if any lies outside 0 to 1. Here a noisy count decides."""
        from scipy.special import expit, softmax

        outside = ((self.scores < 0) | (self.scores > 1)).sum(1, keepdims=True) > 0
        ((inside, beyond),) = noisy_histograms(outside, 2, weights(np.ones_like(outside), self.units), noise)
        if beyond <= _OUTSIDE * (inside + beyond):
            return np.clip(self.scores, 0, 1)
        logits = np.clip(self.scores, -1e30, 1e30)
        return softmax(logits, axis=1) if self.multiclass else expit(logits)


def _read(task: str, metric: Any, units: np.ndarray, scores: np.ndarray, targets: np.ndarray) -> _Rows:
    """Any further dimensions, such as an image's, become rows."""
    multiclass, labels = task == "Multiclass", getattr(metric, "num_labels", 1)
    classes = (metric.num_classes or math.inf) if multiclass else 2
    shapes = f"{type(metric).__name__} got scores of shape {list(scores.shape)} and targets of {list(targets.shape)}."
    if multiclass and scores.ndim == targets.ndim + 1:
        if scores.shape[1] != (metric.num_classes or scores.shape[1]):
            raise ValueError(f"{shapes} The scores' second dimension must be num_classes={metric.num_classes}.")
        scores, targets = np.moveaxis(scores, 1, -1), targets[..., None]
    elif task == "Multilabel":
        if scores.shape[1:2] != (labels,) or scores.shape != targets.shape:
            raise ValueError(f"{shapes} Both must be [rows, {labels}].")
        scores, targets = np.moveaxis(scores, 1, -1), np.moveaxis(targets, 1, -1)
    else:
        scores, targets = scores[..., None], targets[..., None]
    if scores.shape[:-1] != targets.shape[:-1]:
        raise ValueError(f"{shapes} Give one target for each prediction.")
    targets = np.where(targets == metric.ignore_index, math.nan, targets)
    for name, found in {
        "target": targets,
        "predicted class": scores[..., : multiclass and scores.shape[-1] == 1],
    }.items():
        if ((found < 0) | (found >= classes) | (found != np.floor(found)) & ~np.isnan(found)).any():
            raise ValueError(f"Each {name} of {type(metric).__name__} must be a whole number from 0 to {classes - 1}.")
    owners = units.repeat(math.prod(targets.shape[1:-1]))
    return _Rows(scores.reshape(-1, scores.shape[-1]), targets.reshape(-1, targets.shape[-1]), owners, multiclass)


def _two_by_two(metric: Any, rows: _Rows, noise: Noise) -> np.ndarray:
    """For each column, the counts by target and by decision."""
    decisions = rows.probabilities(noise.part(_FOR_THE_KIND)) > metric.threshold
    counts = noisy_histograms(2 * rows.targets + decisions, 4, rows.weight, noise.part(1 - _FOR_THE_KIND))
    return np.maximum(counts, 0).reshape(-1, 2, 2)


def _predicted(rows: _Rows, top_k: int = 1) -> np.ndarray:
    """Each row's class: its target if that is among the `top_k` scores, and else the class with the highest."""
    if rows.scores.shape[1] == 1:
        return rows.scores
    best = np.argsort(-rows.scores, axis=1, kind="stable")[:, :top_k]
    return np.where((best == rows.targets).any(1, keepdims=True), rows.targets, best[:, :1])


def _stat_scores(task: str, metric: Any, rows: _Rows, noise: Noise) -> dict[str, Any]:
    if not rows.multiclass:
        (tn, fp), (fn, tp) = _two_by_two(metric, rows, noise).transpose(1, 2, 0)
        return {"tp": tp, "fp": fp, "tn": tn, "fn": fn}
    predicted, classes = _predicted(rows, metric.top_k), metric.num_classes or 2
    missed = predicted != rows.targets
    if metric.average == "micro":
        tp, fn = np.maximum(noisy_histograms(missed, 2, rows.weight, noise), 0).T
        return {"tp": tp, "fp": fn, "tn": (classes - 1) * tp + (classes - 2) * fn, "fn": fn}
    # A hit or miss by target, and a miss by prediction. A whole confusion matrix would have far more noisy cells.
    cells, weight = np.hstack([rows.targets + classes * missed, predicted]), np.hstack([rows.weight] * 2)
    weight[:, 1:] *= missed
    (tp, fn), (fp, _) = np.maximum(noisy_histograms(cells, 2 * classes, weight, noise), 0).reshape(2, 2, classes)
    tp, fn = np.where(np.arange(classes) == metric.ignore_index, 0, [tp, fn])
    return {"tp": tp, "fp": fp, "tn": np.maximum((tp + fn).sum() - tp - fn - fp, 0), "fn": fn}


def _confusion(task: str, metric: Any, rows: _Rows, noise: Noise) -> dict[str, Any]:
    if not rows.multiclass:
        counts = _two_by_two(metric, rows, noise)
        return {"confmat": counts[0] if task == "Binary" else counts}
    classes = metric.num_classes
    counts = noisy_histograms(classes * rows.targets + _predicted(rows), classes**2, rows.weight, noise)
    return {"confmat": np.maximum(counts, 0).reshape(classes, classes)}


def _curve(task: str, metric: Any, rows: _Rows, noise: Noise) -> dict[str, Any]:
    """One histogram of scores for each target. Counts above each threshold would have a far larger sensitivity."""
    scores, left = rows.probabilities(noise.part(_FOR_THE_KIND)), 1 - _FOR_THE_KIND
    if metric.thresholds is None:
        thresholds, left = _thresholds(scores, rows.units, noise.part(_FOR_THE_RANGE)), left - _FOR_THE_RANGE
    else:
        thresholds = np.sort(metric.thresholds.cpu().double().numpy())
    columns, bins, noise = scores.shape[1], len(thresholds) + 1, noise.part(left)
    positive = rows.targets == np.arange(columns) if rows.multiclass else rows.targets
    cells = bins * positive + np.searchsorted(thresholds, scores, side="right")
    counts = noisy_histograms(cells, 2 * bins, np.broadcast_to(rows.weight, cells.shape), noise)
    above = _tail_sums(counts.reshape(columns, 2, bins), noise.multiplier * math.sqrt(columns))
    if metric.thresholds is None:
        # Scores in one bin are not ties: that would lower the average precision.
        thresholds, above = _subdivided(thresholds), np.concatenate([above[..., :1], _subdivided(above[..., 1:])], -1)
    # [thresholds, columns, target, decision]
    states = np.stack([above[..., :1] - above[..., 1:], above[..., 1:]], -1).transpose(2, 0, 1, 3)
    pooled = task == "Binary" or (rows.multiclass and metric.average == "micro")
    return {"thresholds": thresholds, "confmat": states.sum(1) if pooled else states}


def _thresholds(scores: np.ndarray, units: np.ndarray, noise: Noise) -> np.ndarray:
    """From 0 to just over 1, and closest together where most scores lie, as those of a rare outcome lie near 0."""
    from scipy.special import expit, logit

    logits, owners = logit(scores).reshape(-1, 1), units.repeat(scores.shape[1])
    ends = np.array([-_LARGEST_LOGIT, _LARGEST_LOGIT])
    low, high = _statistics.quantiles(logits, owners, (ends[0], ends[1]), noise, np.array([0.15, 0.85]))[:, 0]
    centre, spread = (low + high) / 2, max((high - low) / 2, _LEAST_SPREAD)
    first, last = np.arcsinh((ends - centre) / spread)
    inner = centre + spread * np.sinh(np.arange(first, last, _BIN_WIDTH)[1:])
    return np.concatenate([[0], expit(inner), [1 + 1e-6]])


def _subdivided(values: np.ndarray) -> np.ndarray:
    """With evenly spaced values between neighbours in the last dimension."""
    between = values[..., :-1, None] + np.diff(values)[..., None] * np.arange(_PARTS_OF_A_BIN) / _PARTS_OF_A_BIN
    return np.concatenate([between.reshape(*values.shape[:-1], -1), values[..., -1:]], -1)


def _tail_sums(counts: np.ndarray, deviation: float) -> np.ndarray:
    """The count in each bin and all higher ones, made to fall from bin to bin, with the least bias from the noise."""
    # The outer bins that hold nothing but noise are dropped, all but the nearest on each side.
    filled = counts.sum(1, keepdims=True) > 5 * deviation
    filled[..., 1:] |= filled[..., :-1].copy()
    filled[..., :-1] |= filled[..., 1:].copy()
    within = np.maximum.accumulate(filled, -1) & np.maximum.accumulate(filled[..., ::-1], -1)[..., ::-1]
    sums = np.where(within | ~filled.any(-1, keepdims=True), counts, 0)[..., ::-1].cumsum(-1)[..., ::-1]
    falling = (np.minimum.accumulate(sums, -1) + np.maximum.accumulate(sums[..., ::-1], -1)[..., ::-1]) / 2
    total = np.maximum(sums[..., :1], 1)
    return np.concatenate([total, np.clip(falling[..., 1:], 0, total)], -1)


def _reading(states: Callable[..., dict[str, Any]]) -> Callable[..., Any]:
    def prepare(task: str, metric: Any, units: np.ndarray, bounds: Any, scores: np.ndarray, targets: np.ndarray) -> Any:
        rows = _read(task, metric, units, scores, targets)
        if states is _curve and rows.multiclass and rows.scores.shape[1] == 1:
            raise ValueError(f"{type(metric).__name__} needs a score for each class, as [rows, {metric.num_classes}].")
        return lambda noise: states(task, metric, rows, noise)

    return prepare


STATES = {
    "StatScores": _reading(_stat_scores),
    "ConfusionMatrix": _reading(_confusion),
    "PrecisionRecallCurve": _reading(_curve),
}
"""By the name that torchmetrics' base classes have after their task's."""
