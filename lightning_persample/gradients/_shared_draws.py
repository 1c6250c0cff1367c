"""Random draws that all the samples of a batch share: a flip of the whole batch, LayerDrop, noise on a weight.

Which samples share such a draw depends on how a logical batch is cut up, and one added sample changes that. It can
so give many others another draw, and move their sum by more than any bound. Samples that run alone each get their own.
"""

from typing import Any

import torch

from lightning_persample.gradients._comparison import TOLERANCE
from lightning_persample.gradients._errors import Unsupported
from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients._still import EXTREME_LEVELS, USUAL_LEVEL
from lightning_persample.gradients._trial import trial


def refuse_shared_draws(objective: Objective, sample: Any) -> None:
    if _shares_draws(objective, sample):
        raise Unsupported(
            "one random draw serves a whole batch, so an added sample could change the draws of many others",
            "Draw for each sample, as when augmenting in the dataset, or turn LayerDrop off.",
        )


def _shares_draws(objective: Objective, sample: Any) -> bool:
    """Whether two samples draw less than twice what one does, in a way that reaches the gradient."""
    with trial(objective, USUAL_LEVEL, torch.float32) as current:
        counts = []
        for copies in 1, 2:
            current.forward([sample] * copies)
            counts.append(current.still.draws.copy())
    alone, together = counts
    shared = {source for source in alone if together[source] < 2 * alone[source]}
    if current.still.exhausted:
        shared -= {"python", "numpy"}
    if not shared or "bernoulli" in shared:  # Masks are held open at every level, so their effect would not show.
        return bool(shared)
    # A coin is often tossed and then ignored, as LayerDrop's is at a rate of zero.
    outcomes = []
    for level in USUAL_LEVEL, *EXTREME_LEVELS:
        with trial(objective, level, torch.float32) as current:
            outcomes.append({name: float(values.norm()) for name, values in current.gradient([sample]).items()})
    usual = outcomes[0]
    total = sum(usual.values())
    return any(
        sum(abs(each.get(n, 0) - usual.get(n, 0)) for n in each | usual) > TOLERANCE * total for each in outcomes
    )
