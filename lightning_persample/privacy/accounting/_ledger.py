"""The record of every step that has been released."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy._settings import check_count, check_non_negative, check_number
from lightning_persample.privacy.accounting import _accountant
from lightning_persample.privacy.accounting._accountant import Entry

# The whole stored state. Version 2 adds delta, the unit, the isolation and the clipping of each phase.
VERSION = 2
# The ledger inside it, which a run's summary also holds by itself.
_LEDGER_VERSION = 1


@dataclass(frozen=True)
class Ledger:
    entries: tuple[Entry, ...] = ()

    @property
    def steps(self) -> int:
        return sum(entry.steps for entry in self.entries)

    def after(self, sample_rate: float, noise_multiplier: float, steps: int = 1) -> "Ledger":
        """This ledger with `steps` more steps."""
        earlier = self.entries
        if earlier and earlier[-1][:2] == (sample_rate, noise_multiplier):
            earlier, steps = earlier[:-1], earlier[-1].steps + steps
        return Ledger((*earlier, Entry(sample_rate, noise_multiplier, steps))) if steps else self

    def epsilon(self, delta: float, *, quick: bool = False) -> float:
        # A new entry can refine the accountant's grid, and epsilon must not fall when it does.
        return max(_accountant.epsilon(entries, delta, quick=quick) for entries in (self.entries[:-1], self.entries))

    @classmethod
    def composed(cls, ledgers: Iterable["Ledger"]) -> "Ledger":
        """The ledger of several runs on the same data, whose noise was independent."""
        return cls(tuple(entry for ledger in ledgers for entry in ledger.entries))

    def state_dict(self) -> dict[str, Any]:
        return {"version": _LEDGER_VERSION, "entries": [list(entry) for entry in self.entries], "steps": self.steps}

    @classmethod
    def from_state_dict(cls, state: Any) -> "Ledger":
        with reading_ledger():
            check_version(state, _LEDGER_VERSION)
            ledger = cls(tuple(_read_entry(*entry) for entry in state["entries"]))
            if ledger.steps != state["steps"]:
                raise ValueError(f"its entries hold {ledger.steps} steps, and it claims {state['steps']!r}.")
            return ledger


def _read_entry(sample_rate: Any, noise_multiplier: Any, steps: Any) -> Entry:
    return Entry(
        check_number("sample_rate", sample_rate, lambda x: 0 < x <= 1, "above 0 and at most 1"),
        check_non_negative("noise_multiplier", noise_multiplier),
        check_count("steps", steps),
    )


def check_version(state: Any, newest: int = VERSION) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"expected a dict, found {type(state).__name__}.")
    if check_count("version", state["version"]) > newest:
        raise PrivacyError(
            f"The privacy ledger has version {state['version']}, newer than version {newest}, which this release "
            "reads. Upgrade lightning-persample."
        )


@contextmanager
def reading_ledger() -> Iterator[None]:
    """Turn any fault in stored state into a refusal that names it."""
    try:
        yield
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        fault = f"{error} is missing." if isinstance(error, KeyError) else str(error)
        raise PrivacyError(
            f"The privacy ledger is damaged: {fault} What was spent is unknown, so use an intact checkpoint."
        ) from error
