"""How many units hold each label. A missing label is `None`."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from statistics import NormalDist

import numpy as np

from lightning_persample.privacy.study._sums import Noise, noisy_histograms, weights

# Without a list of categories, a unit counts towards its commonest labels only, since each is a chance to be named.
_MOST_LABELS_OF_A_UNIT = 16


def known_counts(
    labels: Sequence[Hashable], units: np.ndarray, categories: Sequence[Hashable], noise: Noise
) -> dict[Hashable, float]:
    """A count for each of the `categories`. Any other label is skipped."""
    numbers = {category: number for number, category in enumerate(categories)}
    cells = np.array([numbers.get(label, -1) for label in labels], np.int64)[:, None]
    (counts,) = noisy_histograms(cells, len(categories), weights(cells >= 0, units), noise)
    return dict(zip(categories, np.maximum(counts, 0).tolist(), strict=True))


def common_counts(labels: Sequence[Hashable], units: np.ndarray, delta: float, noise: Noise) -> dict[Hashable, float]:
    """The labels whose noisy count passes a threshold, largest first.

    Only a label that two units hold is counted at all. One that an added unit brings up to two has a count of at most
    2, and the threshold makes the chance that any such label passes at most `delta`.
    """
    held: dict[int, Counter[Hashable]] = defaultdict(Counter)
    for unit, label in zip(units.tolist(), labels, strict=True):
        if label is not None:
            held[unit][label] += 1
    parts: dict[Hashable, list[float]] = defaultdict(list)
    for own in held.values():
        for label, rows in own.most_common(_MOST_LABELS_OF_A_UNIT):
            parts[label].append(rows / own.total())
    shared = {label: sum(each) for label, each in parts.items() if len(each) > 1}
    counts = noise.added_to(np.array(list(shared.values())), 1.0).tolist()
    # A hundredth of a deviation more, for the rounding of the noisy count.
    threshold = 2 + noise.multiplier * (0.01 - NormalDist().inv_cdf(delta / _MOST_LABELS_OF_A_UNIT))
    passed = [(label, count) for label, count in zip(shared, counts, strict=True) if count > threshold]
    # The order in which labels first appear in the data is private.
    return dict(sorted(passed, key=lambda item: (-item[1], repr(item[0]))))
