"""Why a batch does not hold its samples' own gradients: a sum or padding that can be handled, or samples that mix."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_persample.data._samples import extents
from lightning_persample.gradients._errors import (
    FunctionOfSums,
    Mismatch,
    Mixing,
    SeesPadding,
    Unheld,
    Unsupported,
    WrongAlone,
)
from lightning_persample.gradients._loop import streams
from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients.check._comparison import TOLERANCE
from lightning_persample.gradients.check._fixed_randomness import EXTREME_LEVELS
from lightning_persample.gradients.check._sandbox import Sandbox, sandbox
from lightning_persample.gradients.trace._findings import Finding, Kind
from lightning_persample.gradients.trace._tracer import Trace

_STEP = 1e-6  # For finite differences, in float64.
_EACH_ALONE = "Compute each sample's loss from that sample alone."
_OWN_LOSSES = "Compute one loss for each sample, and return their mean."


def failure_of(trace: Trace, batch_norms: Sequence[str] = ()) -> Unsupported | None:
    """What keeps the graph method from a pass with this trace, if anything does."""
    finding = trace.worst
    if finding is None or finding.kind in (Kind.SUM, Kind.PADDING, Kind.RARE_BRANCH):
        return None
    if finding.kind is Kind.FUNCTION_OF_SUMS:
        return FunctionOfSums(str(finding), trace.sums)
    if finding.kind is Kind.UNDECIDED:
        return undecided(finding)
    if finding.kind is Kind.SHARED_DRAW:
        return shared_draw(f" ({finding})")
    if finding.with_gradient or batch_norms:
        return mixing(finding, batch_norms)
    return Unsupported(f"the samples of a batch meet in {finding}, so a rare one could change the others", _EACH_ALONE)


def mixing(finding: Finding, batch_norms: Sequence[str] = ()) -> Mixing:
    if batch_norms:
        cause = f"the samples of a batch affect each other, through BatchNorm at '{batch_norms[0]}'"
        return Mixing(cause, "Use replace_batch_norm(model), or keep its statistics with freeze=True.")
    return Mixing(f"the samples of a batch affect each other, in {finding}", _EACH_ALONE)


def undecided(finding: Finding) -> Unsupported:
    return Unsupported(
        f"a trace cannot show that the samples stay apart in {finding}",
        "Keep the batch in tensors until the loss is complete, with torch.where in place of an if, and log afterwards.",
    )


def shared_draw(where: str) -> Unsupported:
    return Unsupported(
        f"one random draw serves a whole batch{where}, so an added sample could change the draws of many others",
        "Draw for each sample, as when augmenting in the dataset, or turn LayerDrop off.",
    )


def explained(objective: Objective, samples: Sequence[Any], level: float, failure: Unsupported) -> Unsupported:
    """The cause behind a failure. Mixing on either side of a branching draw outranks any other."""
    found: list[Unsupported] = []
    for each in dict.fromkeys((level, *EXTREME_LEVELS)):
        for dtype, tolerance in (torch.float64, TOLERANCE), (torch.float32, 100 * TOLERANCE):
            # Not every operation runs in float64, and the loop will show an error of the model's own.
            with suppress(Exception), sandbox(objective, each, dtype) as current:
                found.append(_diagnose(current, samples, failure, tolerance))
                break
        if not found or isinstance(found[-1], Mixing) or not current.randomness.branching:
            break
    return next((cause for cause in found if isinstance(cause, Mixing)), found[0] if found else failure)


def _diagnose(sandbox: Sandbox, samples: Sequence[Any], failure: Unsupported, tolerance: float) -> Unsupported:
    """The best explanation of a failure, from ordinary gradients and a trace."""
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
    only_weighted = negligible(whole - own @ weights)
    if only_weighted and not isinstance(failure, Mismatch):
        return failure
    trace = sandbox.trace(samples)
    worst, cause = trace.worst, failure_of(trace, sandbox.index.batch_norms)
    if worst is not None and worst.kind in (Kind.MIX, Kind.STATISTIC) and not only_weighted:
        cause = mixing(worst, sandbox.index.batch_norms)
    elif sandbox.randomness.exhausted:
        return Unheld(
            "the step draws more from NumPy or random than a check can hold still",
            "Draw large random arrays from torch.",
        )
    elif worst is not None and worst.kind is Kind.RARE_BRANCH:
        cause = undecided(worst)
    elif cause is None and tolerance == TOLERANCE and (copies := _wrong_alone(sandbox, samples[0])):
        return WrongAlone(copies)
    elif cause is None and len(set(map(extents, samples))) > 1:
        cause = SeesPadding(
            "padding changes a sample's gradient, as when pooling or a recurrent layer sees it",
            "To mend both, mask the padding out, or pack the sequences.",
        )
    cause = cause or Unsupported(
        "a sample's gradient depends on the batch's size or on its place in it, as when the loss adds a mean to a sum",
        _OWN_LOSSES,
    )
    cause.compared = True
    return cause


def _wrong_alone(sandbox: Sandbox, sample: Any) -> int | None:
    """If the loss's slope shows a batch of one to be wrong and two copies right: how many losses those add up."""
    if streams(sandbox.objective.trainable()):  # Sharded weights cannot be moved.
        return None
    alone, twice = (sandbox.loss_at([sample] * count, {}) for count in (1, 2))
    copies = next((each for each in (1, 2) if math.isclose(twice, each * alone, rel_tol=TOLERANCE)), None)
    loss = sandbox.forward([sample] * 2).loss
    share = 0.5 if copies == 2 or (loss is not None and loss.ndim) else 1.0
    own = sandbox.sketch([sample])
    if copies is None or (share * sandbox.sketch([sample] * 2) - own).norm() <= TOLERANCE * own.norm():
        return None
    one, two = sandbox.gradient([sample]), sandbox.gradient([sample] * 2)
    gap = {name: share * two[name] - one[name] for name in one.keys() & two.keys()}
    length = math.hypot(*(float(each.norm()) for each in gap.values()))
    ahead, behind = (
        sandbox.loss_at([sample], {name: sign * _STEP / length * each for name, each in gap.items()})
        for sign in (1, -1)
    )
    slope_of_two = sum(float((share * two[name] * each).sum()) for name, each in gap.items()) / length
    return copies if abs((ahead - behind) / (2 * _STEP) - slope_of_two) < length / 10 else None
