"""Why a batch does not hold its samples' own gradients: harmless weighting or padding, or samples that mix."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_persample.data._samples import extents, variant
from lightning_persample.gradients._errors import Mismatch, Mixing, Unheld, Unsupported
from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients.check._comparison import TOLERANCE
from lightning_persample.gradients.check._fixed_randomness import EXTREME_LEVELS
from lightning_persample.gradients.check._sandbox import Sandbox, sandbox


def explained(objective: Objective, samples: Sequence[Any], level: float, failure: Unsupported) -> Unsupported:
    """The cause behind a failure. Mixing on either side of a coin outranks any other."""
    found: list[Unsupported] = []
    for each in dict.fromkeys((level, *EXTREME_LEVELS)):
        for dtype, tolerance in (torch.float64, TOLERANCE), (torch.float32, 100 * TOLERANCE):
            # Not every operation runs in float64, and the loop will show an error of the model's own.
            with suppress(Exception), sandbox(objective, each, dtype) as current:
                found.append(_diagnose(current, samples, failure, tolerance))
                break
        if not found or isinstance(found[-1], Mixing) or not current.still.coins:
            break
    return next((cause for cause in found if isinstance(cause, Mixing)), found[0] if found else failure)


def _diagnose(sandbox: Sandbox, samples: Sequence[Any], failure: Unsupported, tolerance: float) -> Unsupported:
    """The best explanation of a failure, from ordinary gradients alone."""
    whole = sandbox.sketch(samples)

    def negligible(difference: Tensor) -> bool:
        return not bool(difference.norm() > tolerance * whole.norm())

    if not negligible(whole - sandbox.sketch(samples)):
        return Unsupported(
            "the same batch gives different gradients each time, so the graph method cannot be checked",
            "Draw random numbers from torch, or from the global generators of NumPy or random.",
        )
    own = torch.stack([sandbox.sketch([sample]) for sample in samples], 1)
    if not bool(own.isfinite().all() & whole.isfinite().all()) or any(
        negligible(whole - plain) for plain in (own.sum(1), own.mean(1))
    ):
        return failure
    weights = torch.linalg.lstsq(own, whole[:, None], driver="gelsd").solution[:, 0]
    if negligible(whole - own @ weights):
        if not isinstance(failure, Mismatch):
            return failure
        if sandbox.still.exhausted:
            return _unheld()
        return Unsupported(
            "the loss is not the mean or the sum of the samples' own losses, as when it divides by the batch's "
            f"count of tokens, or else {failure.cause}",
            "Return one loss a sample, of shape [B].",
        )
    ragged = len(set(map(extents, samples))) > 1
    interaction = _interaction(sandbox, samples, whole)
    if not (ragged if interaction is None else negligible(interaction)):
        norms = sandbox.index.batch_norms
        return Mixing(
            "the samples of a batch affect each other, "
            + (
                f"through BatchNorm at '{norms[0]}'"
                if norms
                else "as with mixup, in-batch negatives or batch statistics"
            ),
            "Use replace_batch_norm(model)." if norms else "Compute each sample's loss from that sample alone.",
        )
    if sandbox.still.exhausted:
        return _unheld()
    if ragged:
        return Unsupported(
            "padding changes a sample's gradient, as when pooling or a recurrent layer sees it",
            "Mask the padding out, and return one loss a sample, of shape [B].",
        )
    return Unsupported(
        "a sample's gradient depends on the batch's size or on its place in it, as when the loss adds a mean to a sum",
        "Return one loss a sample, of shape [B].",
    )


def _unheld() -> Unheld:
    return Unheld(
        "the step draws more from NumPy or random than a check can hold still", "Draw large random arrays from torch."
    )


def _interaction(sandbox: Sandbox, samples: Sequence[Any], whole: Tensor) -> Tensor | None:
    """How much the effect of changing half of the samples depends on the other half, if that can be told.

    Variants keep shapes and masks, so padding and counts of tokens drop out, and only mixed content is left.
    """
    half = len(samples) // 2
    changed = [variant(sample) for sample in samples]
    try:
        first, second, both = (
            sandbox.sketch(batch)
            for batch in ([*changed[:half], *samples[half:]], [*samples[:half], *changed[half:]], changed)
        )
    except (RuntimeError, ValueError, IndexError):  # A variant is not valid for every model.
        return None
    return None if torch.equal(first, whole) or torch.equal(second, whole) else whole + both - first - second
