"""The record of every step that has been released."""

import copy
import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy._settings import check_count, check_fraction, check_non_negative, check_number
from lightning_persample.privacy.accounting import _accountant
from lightning_persample.privacy.accounting._accountant import FEW_KINDS, FINE, MOST_NOISE, Bound
from lightning_persample.privacy.accounting._entry import Entry, most_bands

# The whole stored state. Version 2 adds delta, the unit, the isolation and the clipping of each phase.
# Version 3 tells the steps of the recording engine from earlier ones, and adds the grouping, schedules and a checksum.
VERSION = 3
# The ledger inside it, which a run's summary also holds by itself. Version 2 adds bands, and is used only for them.
_LEDGER_VERSION = 2
# Past the first few kinds of step, rates are rounded up and multipliers down, to one of this many values an octave.
_VALUES_PER_OCTAVE = 128
# The live epsilon is that of a step count rounded up to this many binary digits.
_LIVE_DIGITS = 4

# The ordinary steps taken at each rate and multiplier.
_Totals = dict[tuple[float, float], int]


class Ledger:
    """The entries in order, and their totals by kind, which keep the cost of a step or an epsilon from growing."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.steps = 0
        self._entries: list[Entry] = []
        self._before_last: _Totals = {}
        self._open = False
        self.identity = object()  # `==` compares the entries
        for entry in entries:
            self.begin(entry)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ledger) and self._entries == other._entries

    def __repr__(self) -> str:
        return f"Ledger({self._entries})"

    @property
    def entries(self) -> tuple[Entry, ...]:
        return tuple(self._entries)

    def begin(self, entry: Entry) -> None:
        """Add an entry of its own."""
        if self._entries:
            _count(self._before_last, self._entries[-1].ordinary())
        self._entries.append(entry)
        self.steps += entry.steps

    def add(self, entry: Entry) -> None:
        """Add steps, to the last entry if they are of its kind."""
        if self._continues(entry):
            self._entries[-1] = entry._replace(steps=self._entries[-1].steps + entry.steps)
            self.steps += entry.steps
        elif entry.steps:
            self.begin(entry)
            self._open = True

    def close(self) -> None:
        """Correlated noise starts anew, so further steps with bands get a new entry. A copied ledger is closed too."""
        self._open = False

    def after(self, sample_rate: float, noise_multiplier: float, steps: int = 1) -> "Ledger":
        """A copy with `steps` more steps."""
        ledger = Ledger(self._entries)
        ledger.add(Entry(sample_rate, noise_multiplier, steps))
        return ledger

    def extended(self, entries: Iterable[Entry]) -> "Ledger":
        """A copy to which `entries` have been added as they would be to this ledger."""
        ledger = copy.copy(self)
        ledger._entries, ledger._before_last = list(self._entries), dict(self._before_last)
        for entry in entries:
            ledger.add(entry)
        return ledger

    def latest(self, steps: int) -> list[Entry]:
        """The entries of the last `steps` steps."""
        found = []
        for entry in reversed(self._entries):
            if steps <= 0:
                break
            found.append(entry._replace(steps=min(entry.steps, steps)))
            steps -= entry.steps
        return found[::-1]

    def epsilon(self, delta: float) -> float:
        return self.bound(delta).epsilon

    def bound(self, delta: float, *, then: Entry | None = None, points: int = FINE, group_size: int = 1) -> Bound:
        """Epsilon and where it comes from, for these steps and the further ones in `then`."""
        if group_size > 1 and any(entry.bands > 1 for entry in (*self._entries, *filter(None, [then]))):
            ordinary = Ledger(entry.ordinary(group_size) for entry in (*self._entries, *filter(None, [then])))
            return ordinary.bound(delta, points=points, group_size=group_size)
        entries = self._for_accountant(then)
        # A new entry can refine the accountant's grid, and epsilon must not fall when it does.
        parts = (entries[:-1], entries) if group_size == 1 else (entries,)
        return max(_accountant.epsilon(part, delta, points=points, group_size=group_size) for part in parts)

    def epsilon_ahead(self, delta: float) -> float:
        """A quick bound that also covers the next few steps, so that most calls find it in a cache."""
        if not self._entries:
            return 0.0
        last = self._entries[-1].ordinary()
        rate, noise = _kind(self._before_last, last)
        # Steps ahead are a small share of those that cost about as much, whichever entry they are in.
        alike = last.steps + sum(n for (q, s), n in self._before_last.items() if 1.1 * q >= rate and s <= 1.1 * noise)
        stride = 1 << max(alike.bit_length() - _LIVE_DIGITS, 0)
        steps = last.steps + self._before_last.get((rate, noise), 0)
        totals = self._before_last | {(rate, noise): steps + -steps % stride}
        return _accountant.epsilon(tuple(_as_entries(totals)), delta, quick=True).epsilon

    def attack_rates(self, false_positive_rates: Sequence[float]) -> list[float]:
        return _accountant.attack_rates(self._for_accountant(None), false_positive_rates)

    def steps_joined_by(self, entry: Entry) -> int:
        """The steps of the entry to which `entry` would be added, or 0 if it would begin one."""
        return self._entries[-1].steps if self._continues(entry) else 0

    def _continues(self, entry: Entry) -> bool:
        alike = bool(self._entries) and self._entries[-1]._replace(steps=entry.steps) == entry
        return alike and (self._open or entry.bands == 1)

    def _for_accountant(self, then: Entry | None) -> tuple[Entry, ...]:
        """The totals of the earlier entries, and the last entry by itself, all as ordinary steps."""
        totals, last = self._before_last, self._entries[-1:]
        if then is not None and self._continues(then):
            last = [then._replace(steps=last[0].steps + then.steps)]
        elif then is not None and then.steps:
            totals = dict(totals)
            for entry in last:
                _count(totals, entry.ordinary())
            last = [then]
        return (*_as_entries(totals), *(entry.ordinary() for entry in last))

    @classmethod
    def composed(cls, ledgers: Iterable["Ledger"]) -> "Ledger":
        """The ledger of several runs on the same data, whose noise was independent."""
        return cls(entry for ledger in ledgers for entry in ledger.entries)

    def state_dict(self) -> dict[str, Any]:
        version = _LEDGER_VERSION if any(entry.bands > 1 for entry in self._entries) else 1
        return {"version": version, "entries": [list(entry.plain()) for entry in self._entries], "steps": self.steps}

    @classmethod
    def from_state_dict(cls, state: Any) -> "Ledger":
        with reading_ledger():
            check_version(state, _LEDGER_VERSION)
            ledger = cls(read_entry(*entry) for entry in state["entries"])
            if ledger.steps != state["steps"]:
                raise ValueError(f"its entries hold {ledger.steps} steps, and it claims {state['steps']!r}.")
            return ledger


def _kind(totals: _Totals, entry: Entry) -> tuple[float, float]:
    """The rate and multiplier that `entry` is counted under. Rounding them can only raise epsilon."""
    rate, noise = entry.sample_rate, entry.noise_multiplier
    if (rate, noise) in totals or len(totals) < FEW_KINDS or noise == 0:
        return rate, noise
    usual_rate = next(iter(totals))[0]
    if rate != usual_rate:
        rate = 2 ** (math.ceil(math.log2(rate) * _VALUES_PER_OCTAVE) / _VALUES_PER_OCTAVE)
    return rate, 2 ** (math.floor(math.log2(min(noise, MOST_NOISE)) * _VALUES_PER_OCTAVE) / _VALUES_PER_OCTAVE)


def _count(totals: _Totals, entry: Entry) -> None:
    kind = _kind(totals, entry)
    totals[kind] = totals.get(kind, 0) + entry.steps


def _as_entries(totals: _Totals) -> list[Entry]:
    return [Entry(rate, noise, steps) for (rate, noise), steps in totals.items()]


def read_entry(sample_rate: Any, noise_multiplier: Any, steps: Any, bands: Any = 1) -> Entry:
    entry = Entry(
        check_number("sample_rate", sample_rate, lambda x: 0 < x <= 1, "above 0 and at most 1"),
        check_non_negative("noise_multiplier", noise_multiplier),
        check_count("steps", steps),
        check_count("bands", bands),
    )
    if entry.bands > most_bands(entry.sample_rate):
        raise ValueError(f"it has {entry.bands} bands at a sample rate of {entry.sample_rate:g}.")
    return entry


def check_version(state: Any, newest: int = VERSION) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"expected a dict, found {type(state).__name__}.")
    if check_count("version", state["version"]) > newest:
        raise PrivacyError(
            f"The privacy ledger has version {state['version']}, newer than version {newest}, which this release "
            "reads. Upgrade lightning-persample."
        )


def checksum(state: Mapping[str, Any]) -> str:
    """Of all that epsilon is computed from. `torch.load` does not notice a damaged file."""
    return hashlib.sha256(json.dumps([state["delta"], state["ledger"]["entries"]]).encode()).hexdigest()[:16]


def check_state(state: Any) -> None:
    """Raise unless a whole stored state has a known version, and its ledger is as it was stored."""
    check_version(state)
    if state["version"] >= 3:
        check_fraction("delta", state["delta"])
        Ledger.from_state_dict(state["ledger"])
        if state["checksum"] != checksum(state):
            raise ValueError("it does not match its checksum.")


@contextmanager
def reading_ledger(path: object = None) -> Iterator[None]:
    """Turn any fault in stored state into a refusal that names it."""
    try:
        yield
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        fault = f"{error} is missing." if isinstance(error, KeyError) else str(error)
        where = "" if path is None else f" in {path}"
        raise PrivacyError(
            f"The privacy ledger{where} is damaged: {fault} What was spent is unknown, so use an intact checkpoint."
        ) from error
