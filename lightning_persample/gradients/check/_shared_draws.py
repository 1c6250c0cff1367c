"""Draws that pass through Python, where no trace follows them, and serve a whole batch: a flip of it, or LayerDrop.

Which samples share such a draw depends on how a logical batch is cut up, and one added sample changes that. It can
so give many others another draw, and move their sum by more than any bound. Samples that run alone each get their own.
"""

from collections.abc import Sequence
from typing import Any

import torch

from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients.check._comparison import TOLERANCE
from lightning_persample.gradients.check._fixed_randomness import OTHER_LEVELS, USUAL_LEVEL
from lightning_persample.gradients.check._sandbox import sandbox

_RARE_LEVELS = (2e-5, 1 - 2e-5)  # As near to the ends as Python's and NumPy's draws can be held.


def shares_draws(objective: Objective, samples: Sequence[Any]) -> bool:
    """Whether two samples draw less than twice what one does, in a way that reaches the gradient."""
    with sandbox(objective, USUAL_LEVEL, torch.float32) as current:
        counts = []
        for copies in 1, 2:
            current.forward([samples[0]] * copies)
            counts.append(current.randomness.draws.copy())
    alone, together = counts
    shared = {source for source in alone if together[source] < 2 * alone[source]}
    if current.randomness.exhausted:
        shared -= {"python", "numpy"}
    if not shared or "bernoulli" in shared:  # Masks are held open at every level, so their effect would not show.
        return bool(shared)

    def sketch(level: float) -> torch.Tensor:
        with sandbox(objective, level, torch.float32) as current:
            # Each alone, so that one sample that is not finite cannot hide the others.
            return torch.stack([current.sketch([sample]) for sample in samples[:2]]).nan_to_num(0, 0, 0)

    # A coin is often tossed and then ignored, as LayerDrop's is at a rate of zero.
    usual = sketch(USUAL_LEVEL)
    return any(bool((sketch(level) - usual).norm() > TOLERANCE * usual.norm()) for level in _RARE_LEVELS + OTHER_LEVELS)
