"""The weights that hold each sample's gradient to the bound."""

import math

import torch
from torch import Tensor

_AUTOMATIC_STABILITY = 0.01


def clipping_weights(squared_norms: Tensor, mode: str, bound: float) -> Tensor:
    """Weights under which no sample's gradient is longer than `bound`, from squared norms `[B, parameters]`.

    They are `[B, parameters]` for `"per_layer"`, where each parameter has an equal share of `bound²`, and `[B]`
    otherwise. A sample whose norm is not finite gets zero throughout.
    """
    norms = squared_norms.sum(1).sqrt()
    if mode == "per_layer":
        share = bound / math.sqrt(squared_norms.shape[1])
        weights = torch.where(norms.isfinite()[:, None], (share / squared_norms.sqrt()).clamp_(max=1), 0)
    elif mode == "automatic":
        weights = bound / (norms + _AUTOMATIC_STABILITY * bound)
    else:
        weights = (bound / norms).clamp_(max=1)
    return weights.nan_to_num_(0.0)  # An infinite norm has given zero already.


def adapted_bound(bound: float, quantile: float, trust: float) -> float:
    """Move `bound` towards a noisy `quantile` of earlier norms, by a factor of at most `2 ** trust`."""
    return min(max(quantile, bound / 2**trust), bound * 2**trust)
