"""The steps that a run took after it saved a checkpoint, kept in a file beside it so that they outlive a kill.

The file has a line of JSON for each step, which is appended before the step changes the weights. So it costs the same
at every step, and is never behind a log. Each attempt at a run adds a line with the format's version first.
"""

import json
import re
import secrets
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_persample.privacy.accounting._ledger import Ledger, check_version, read_entry, reading_ledger

KEY = "privacy_journal"
"""In a checkpoint: the journal's `name`, and whether the checkpoint was `chosen` by a monitored value."""
_VERSION = 1


class Journal:
    """Writes to each folder that it follows. Steps are numbered over all attempts, the lost ones included."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name or secrets.token_hex(8)
        self._written: dict[Path, int] = {}
        self._begun: set[Path] = set()

    def follow(self, folder: Path, count: int) -> None:
        """Note the steps after number `count` in `folder`."""
        self._written.setdefault(_path(folder.absolute(), self.name), count)

    def write(self, ledger: Ledger, count: int) -> None:
        """Note what is new of `ledger`, whose last step has the number `count`."""
        for path, written in list(self._written.items()):
            if written >= count:
                continue
            lines: list[Any] = [[count, *entry] for entry in ledger.latest(count - written)]
            text = "".join(f"{json.dumps(line)}\n" for line in lines)
            # The first line break ends a line that a kill may have cut short.
            head = "" if path in self._begun else f"\n{json.dumps({'version': _VERSION})}\n"
            try:
                with path.open("a", encoding="utf-8") as file:
                    file.write(head + text)
            except OSError as error:
                del self._written[path]
                if path.parent.exists():
                    warnings.warn(
                        f"Steps cannot be noted beside the checkpoints in {path.parent} ({error.strerror}). A later "
                        "resume from there will not know of the steps from now on.",
                        stacklevel=2,
                    )
            else:
                self._written[path] = count
                self._begun.add(path)


def steps_after(checkpoint: Mapping[str, Any], folder: Path, count: int) -> Ledger:
    """The steps after number `count` in the journal of a checkpoint that lies in `folder`."""
    later = Ledger()
    with reading_ledger(folder):
        if KEY not in checkpoint or not (path := _path(folder, checkpoint[KEY]["name"])).exists():
            return later
        for line in path.read_text(encoding="utf-8").splitlines():
            if line.endswith("}"):
                check_version(json.loads(line), _VERSION)
                later.close()
            elif line.endswith("]"):
                number, *entry = json.loads(line)
                if number > count:
                    later.add(read_entry(*entry))
    return later


def _path(folder: Path, name: str) -> Path:
    if not re.fullmatch(r"[0-9a-f]+", name):
        raise ValueError(f"its journal has the name {name!r}.")
    return folder / f".privacy-{name}.jsonl"
