"""Handing the ledger to a callback that takes another's place, as ``configure_callbacks`` makes one for each run."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from lightning_persample.privacy._state import PrivacyState

# Kept beside the Trainers and modules and not on them, so that their copies and pickles hold nothing of ours.
_latest: "WeakKeyDictionary[object, list[PrivacyState]]" = WeakKeyDictionary()


def inherit_ledger(state: PrivacyState, owners: Iterable[object]) -> None:
    """Go on from what was last spent under each of ``owners``, and be what the next callback goes on from."""
    for owner in owners:
        others = [other for other in _latest.get(owner, []) if other is not state]
        for other in others:
            if other.budget.spent_more_than(state.budget):
                state.load_state_dict(other.state_dict())
        # A hook may have started this run in the middle of a fit, which will spend more.
        _latest[owner] = [state, *(other for other in others if other.in_a_fit)]
