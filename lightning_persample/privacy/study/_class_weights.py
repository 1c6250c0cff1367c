"""Sampling by class weights, at rates that do not show how many units each class has.

A weighted sampler's rates are usually divided by the sum of all weights, and from that sum and the dataset's size
follows the exact count of a rare class. Here the divisor is what the sum would be if the weights balanced the classes
exactly. It depends only on which weights there are, and those come from noisy counts.
"""

import numpy as np

from lightning_persample.data._groups import Groups
from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy._sampling import PoissonSampler, RelativeRates


def class_sampler(weights: np.ndarray, groups: Groups | None, expected_size: float) -> PoissonSampler:
    """`weights` has one value for each row. A group has the mean of its rows' weights."""
    rows = weights if groups is None else weights[groups.rows]
    units = np.arange(len(rows)) if groups is None else np.arange(len(groups)).repeat(groups.sizes)
    held, holders = np.unique(np.unique(np.stack([rows, units]), axis=1)[0], return_counts=True)
    if (holders == 1).any():
        raise PrivacyError(
            "Under a budget, a WeightedRandomSampler must have one weight for each class, such as 1 / budget.counts("
            "...)[label], but a weight here belongs to a single unit. The sample rate would give that weight away."
        )
    own, held = weights if groups is None else groups.means(weights), held[held > 0]
    scale = expected_size / len(own) * np.mean(1 / held)
    largest = min(float(scale * held.max()), 1.0)
    relative = RelativeRates(np.minimum(scale * own, largest), largest=largest, total=expected_size / largest)
    return PoissonSampler(len(own), expected_size, relative)
