"""The file of a budget: its terms, and every release that has drawn on it.

It is changed only under a lock, and is replaced whole. So two processes cannot both take the last share, and a kill
at any moment leaves either the old file or the new one.
"""

import hashlib
import json
import math
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from filelock import FileLock

from lightning_persample._files import write_json
from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy.study._filter import ROUNDING, Terms

VERSION = 1
_FORMAT = "lightning-persample budget"


def new_id() -> str:
    return secrets.token_hex(8)


@dataclass(kw_only=True)
class Release:
    """One line of a study's account.

    Attributes:
        kind: "mean", "std", "quantiles", "counts", "metric", "fit", "validation", "search" or "outside".
        share: What it has taken from the budget. That is never given back.
        delta: What it has taken from the reserve of delta.
        used: For a release that is made step by step, such as a fit, the part of `share` that its steps have used.
        details: How it was made, such as its `noise_multiplier`. Nothing in it stems from the private data.
    """

    name: str
    kind: str
    share: float
    delta: float = 0.0
    used: float | None = None
    details: dict[str, Any] = field(default_factory=dict)
    date: str = field(default_factory=lambda: date.today().isoformat())
    id: str = field(default_factory=new_id)


@dataclass
class Account:
    """What the file holds."""

    id: str
    terms: Terms
    releases: list[Release]

    @property
    def remaining(self) -> float:
        return max(round(1 - math.fsum(release.share for release in self.releases), 12), 0.0)

    @property
    def remaining_delta(self) -> float:
        left = self.terms.reserved_delta - math.fsum(release.delta for release in self.releases)
        return left if left > self.terms.reserved_delta * ROUNDING else 0.0

    def find(self, release_id: str) -> Release | None:
        return next((release for release in self.releases if release.id == release_id), None)

    def add(self, release: Release) -> None:
        """Take the release's share, or refuse."""
        taken = math.fsum(each.share for each in (*self.releases, release))
        if taken > 1 + ROUNDING or not self.remaining:
            raise BudgetSpent(
                f"{release.name!r} needs a share of {release.share:.4g}, but only {self.remaining:.4g} of the budget "
                f"(epsilon {self.terms.epsilon:g}) is left. Nothing was released or spent. "
                + ("Ask for a smaller share." if self.remaining else "The study can release nothing more.")
            )
        if release.delta > self.remaining_delta * (1 + ROUNDING):
            raise BudgetSpent(
                f"{release.name!r} needs a delta of {release.delta:.4g}, but only {self.remaining_delta:.4g} is left "
                "of the tenth of the budget's delta that is reserved for such releases. Nothing was spent."
            )
        self.releases.append(release)


class BudgetSpent(PrivacyError):
    """A release does not fit into what is left of a budget."""


@dataclass(frozen=True)
class BudgetFile:
    """One budget on disk. It holds no lock and no count, so it can be copied and sent to other processes."""

    path: Path
    id: str
    terms: Terms

    @classmethod
    def open(cls, path: str | os.PathLike[str], terms_if_new: Terms | None = None) -> "BudgetFile":
        # Through any link, so that all who use the file take the same lock and replace the same file.
        path = Path(path).expanduser().resolve()
        if terms_if_new is not None and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with _lock(path):
                if not path.exists():
                    _write(path, Account(new_id(), terms_if_new, []))
        account = _read(path)
        return cls(path, account.id, account.terms)

    def read(self) -> Account:
        account = _read(self.path)
        if account.id != self.id:
            raise PrivacyError(f"{self.path} has been replaced by another budget since it was opened. Put it back.")
        return account

    @contextmanager
    def changing(self) -> Iterator[Account]:
        """Yields the account, and stores it once the block has ended without an error."""
        with _lock(self.path):
            account = self.read()
            yield account
            _write(self.path, account)


def _lock(path: Path) -> FileLock:
    # The operating system holds it, so it ends with a killed process.
    return FileLock(path.with_name(f".{path.name}.lock"))


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, allow_nan=False).encode()).hexdigest()


def _write(path: Path, account: Account) -> None:
    content = {"format": _FORMAT, "version": VERSION, **asdict(account)}
    write_json(path, content | {"checksum": _checksum(content)})
    # A power cut must not undo the rename. Windows and some network drives cannot flush a folder.
    with suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _read(path: Path) -> Account:
    if not path.is_file():
        raise PrivacyError(
            f"There is no budget file at {path}. If the study has one, give its path, or put it back. Otherwise make "
            "one with PrivacyBudget(path, epsilon=..., delta=...)."
        )
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if not isinstance(content, dict) or content.get("format") != _FORMAT:
            raise ValueError("it does not begin as one")
        if content["version"] > VERSION:
            raise PrivacyError(
                f"{path} has version {content['version']}, newer than version {VERSION}, which this release reads. "
                "Upgrade lightning-persample."
            )
        if content.pop("checksum") != _checksum(content):
            raise ValueError("its checksum does not match")
        return Account(content["id"], Terms(**content["terms"]), [Release(**each) for each in content["releases"]])
    except (KeyError, TypeError, ValueError) as error:
        raise PrivacyError(
            f"{path} is damaged or edited, or is not a budget file ({error}), so what was spent is unknown. "
            "Put the latest intact file back, or choose another path for a new study."
        ) from error
