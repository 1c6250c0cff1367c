"""Reads that come after the loss, or that are only logged, and then turn out to decide what the step returns."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lightning_persample.gradients.trace._call import Call
from lightning_persample.gradients.trace._reads import Read, Use
from lightning_persample.model._generators import GeneratorStates
from lightning_persample.privacy.isolation._recorder import Recorder


def steering_read(
    recorder: Recorder, call: Call, samples: Sequence[Any], start: GeneratorStates, earlier: Sequence[Read]
) -> Read | None:
    """A read because of which this call differs from an earlier one, whose harmless reads were `earlier`.

    The pass is made again with the values that were read then. A value that is not finite is let pass, as the samples
    behind it add nothing in any case.
    """
    places = {read.place for read in earlier}
    reads = [read for read in call.watch.reads if read.place in places]
    if not reads or not all_finite(reads):
        return None
    with suppress(Exception):  # The old values need not fit this batch.
        own, old = (recorder.dry(samples, start, replies=each).call for each in (reads, earlier))
        if own.signature != old.signature:
            return next((read for read in reads if read.use is not Use.SHOWN), reads[0])
    return None


def all_finite(reads: Sequence[Read]) -> bool:
    return all(math.isfinite(read.result) for read in reads if isinstance(read.result, float))


def steering_problem(read: Read) -> str:
    """Going over to the loop would not help: each other sample would then change with this one, and steer by itself."""
    return (
        f"The value that {read.name} reads from the whole batch at {read.place} decides what the step returns, so one "
        "item can change what the others add. Decide for each sample, with torch.where on the losses before their "
        'mean, or pass method="loop", where each sample decides for itself.'
    )
