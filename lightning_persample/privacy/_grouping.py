"""Keeping one ledger about one unit: what bounds a visit does not bound a patient, nor a row a group."""

from typing import Any, NamedTuple

from lightning_persample.data._groups import Groups
from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy._settings import PrivacySettings, check_count

UNNAMED = "group"
# Enough to notice a mistake, and too little to hold the groups.
_CHECKSUM_DIGITS = 6
_APART = "If the earlier data has no person in common with this, load the weights alone."


class Grouping(NamedTuple):
    """How rows were grouped, with no id. A ledger of version 2 stored only the number of groups."""

    groups: int
    rows: int | None = None
    checksum: str | None = None
    """Of the positions of the rows that belong together."""

    @classmethod
    def of(cls, groups: Groups) -> "Grouping":
        return cls(len(groups), len(groups.rows), groups.fingerprint[:_CHECKSUM_DIGITS])

    @classmethod
    def read(cls, groups: Any, rows: Any, checksum: Any) -> "Grouping":
        if rows is None and checksum is None:
            return cls(check_count("groups", groups))
        if not isinstance(checksum, str):
            raise TypeError(f"the grouping's checksum must be text, got {checksum!r}.")
        return cls(check_count("groups", groups), check_count("rows", rows), checksum)

    def __str__(self) -> str:
        return f"{self.groups} groups" + ("" if self.rows is None else f" of {self.rows} rows in all")


def refuse_another_unit(settings: PrivacySettings, steps: int, *, grouped: bool, unit: str) -> None:
    """Refuse settings whose unit is not that of `steps` earlier steps, as far as that shows without the data."""
    if grouped != settings.grouped:
        earlier, now = ("with", "has no") if grouped else ("without", "has")
        raise PrivacyError(
            f"The {steps} earlier steps were taken {earlier} group_by, but this run {now} group_by, so no one "
            f"epsilon covers both. Keep group_by as it was. {_APART}"
        )
    if grouped and unit != UNNAMED and settings.unit not in (None, unit):
        raise PrivacyError(
            f"The {steps} earlier steps protect one {unit!r}, but this run has unit={settings.unit!r}, so no one "
            f"epsilon covers both. Keep group_by and unit as they were. {_APART}"
        )


def refuse_other_groups(settings: PrivacySettings, unit: str, earlier: Grouping, now: Grouping) -> None:
    """Refuse the same rows in other groups. Other rows cannot be compared, so the user must name the same `unit`."""
    if earlier in (now, Grouping(now.groups)):
        return
    if earlier.rows == now.rows:
        fix = (
            "These are as many rows, grouped or ordered differently: keep group_by, and the rows' order, as they were."
        )
    elif settings.unit == unit:
        return
    else:
        fix = f"If only the data has changed, and a group still means the same, say so with unit={unit!r}."
    raise PrivacyError(
        f"The earlier steps were taken on {earlier}, and group_by now gives {now}. Their epsilon does not hold for "
        f"other groups. {fix} {_APART}"
    )
