"""What a fit must tell the user and the report beyond its own steps: earlier spending, and values without noise."""

import warnings
from collections.abc import Iterable

from torch import nn

from lightning_persample.privacy._state import PrivacyState
from lightning_persample.privacy.accounting._ledger import Ledger
from lightning_persample.privacy.reporting import _weights
from lightning_persample.privacy.reporting._paragraph import one_line, rounded_up


class Disclosure:
    """Watches the model of one fit. Every rank keeps the record, and only the one that `speaks` warns."""

    def __init__(self, state: PrivacyState, model: nn.Module, *, speaks: bool) -> None:
        self._state, self._model, self._speaks = state, model, speaks
        self._first_marks: set[str] | None = None
        self._first_step = 0

    def begin(self) -> None:
        """Call it before the first step, once the weights are loaded. Later calls do nothing."""
        if self._first_marks is not None:
            return
        state = self._state
        self._first_marks, self._first_step = set(_weights.marks(self._model.parameters())), state.budget.steps
        self.note_raw(state=_weights.unnoised_state(self._model))
        # A ledger with steps of its own is a resumed run's, or a federated client's, whose data is its own.
        if state.budget.steps > state.continued_steps:
            return
        known = {_weights.trained[mark] for mark in self._first_marks if mark in _weights.trained}
        earlier = max(map(Ledger, known), key=lambda ledger: ledger.epsilon(state.settings.delta), default=Ledger())
        if earlier.steps > state.budget.steps + state.history.starting.steps:
            state.history.starting = earlier
            self._warn(
                f"These weights have already spent epsilon {rounded_up(earlier.epsilon(state.settings.delta))} in "
                f"{earlier.steps} private steps, which this run's epsilon leaves out. If the two datasets share "
                "anyone, pass continues= with the earlier run's report or checkpoint, or use its callback again."
            )

    def remember_weights(self) -> list[str]:
        """Let a later fit in this process recognise the weights as they are now. Returns their marks."""
        state = self._state
        if self._first_marks is None or state.budget.steps == self._first_step:
            return []
        changed = [mark for mark in _weights.marks(self._model.parameters()) if mark not in self._first_marks]
        remember(state, changed)
        return changed

    def note_weights(self) -> list[str]:
        """As `remember_weights`, and give the report their hash."""
        self._state.history.weights_hash = _weights.weights_hash(self._model.state_dict())
        return self.remember_weights()

    def note_raw(self, *, logs: Iterable[str] = (), state: Iterable[str] = ()) -> None:
        """List keys that reach a logger or a checkpoint without noise, and warn of those that are new."""
        history = self._state.history
        logs, state = sorted({*logs} - {*history.raw_logs}), sorted({*state} - {*history.raw_state})
        if logs or state:
            history.note_raw(logs=logs, state=state)
        if logs:
            self._warn(
                f"Training hooks log {_names(logs)} without noise, so epsilon does not cover them. If they come from "
                "the data, keep the logs as private as the data, or stop logging them. The report lists them."
            )
        if state:
            self._warn(
                f"Checkpoints hold {_names(state)} without noise, so epsilon does not cover them. If they come from "
                "the data, leave them out: for a metric, with metric.persistent(False). The report lists them."
            )

    def _warn(self, message: str) -> None:
        if self._speaks:
            warnings.warn(message, stacklevel=3)


def remember(state: PrivacyState, marks: list[str]) -> None:
    """The tensors with these marks have spent all that `state` knows of."""
    _weights.remember(marks, (*state.history.starting.entries, *state.budget.ledger.entries))


def _names(keys: list[str]) -> str:
    return ", ".join(f"'{one_line(key)}'" for key in keys)
