"""Telling from the noisy histogram that training has stalled, which costs no privacy."""

import statistics
import warnings

from lightning_persample.privacy._histogram import NormStatistics
from lightning_persample.privacy._state import PrivacyState

_LOOK_EVERY, _LOOKS = 16, 3
_NEARLY_ALL, _SIGNIFICANT = 0.9, 7.0  # a share of the samples, and a number of one count's deviations


class IdleWatch:
    """Warns once if, for many steps, nearly every sample's norm was in the histogram's lowest or highest bin."""

    def __init__(self, state: PrivacyState, *, speaks: bool) -> None:
        self._state, self._speaks, self._looks = state, speaks, 0

    def stepped(self) -> None:
        if not self._speaks or self._state.budget.steps % _LOOK_EVERY or (found := self._state.statistics()) is None:
            return
        self._looks = self._looks + 1 if _is_idle(found) else 0
        if self._looks < _LOOKS:
            return
        self._speaks = False
        if found.shares[0] > found.shares[-1]:
            norm, cause = f"below {found.edges[1]:.2g}", "the step returns None, or max_grad_norm is far too large"
        else:
            norm = f"above {found.edges[-2]:.2g} or not finite, which adds nothing"
            cause = "the weights or the data hold NaN, or max_grad_norm is far too small"
        warnings.warn(
            f"Hardly any sample seems to have counted for {(_LOOKS - 1) * _LOOK_EVERY} steps or more, which spend "
            f"epsilon all the same. By the noisy histogram, nearly every gradient norm is {norm}. "
            f"Check whether {cause}.",
            stacklevel=2,
        )


def _is_idle(found: NormStatistics) -> bool:
    """If the inner bins are empty, their spread is that of the noise."""
    outer, spread = found.counts[0] + found.counts[-1], statistics.pstdev(found.counts[1:-1])
    return found.shares[0] + found.shares[-1] > _NEARLY_ALL and outer > _SIGNIFICANT * spread
