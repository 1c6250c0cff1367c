"""Statistics of per-sample gradients as torchmetrics metrics, and the W&B workspace that shows them."""

from lightning_persample.tracking._metrics import (
    ClippedFraction,
    GradientNoiseScale,
    MeanNormByItem,
    MeanNormByLayer,
    NormHistogram,
    NormQuantiles,
)
from lightning_persample.tracking._study import log_budget
from lightning_persample.tracking._workspace import create_workspace

__all__ = [
    "ClippedFraction",
    "GradientNoiseScale",
    "MeanNormByItem",
    "MeanNormByLayer",
    "NormHistogram",
    "NormQuantiles",
    "create_workspace",
    "log_budget",
]
