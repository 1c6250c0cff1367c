"""A run's rows in one local file, from which its figure is drawn."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lightning_persample.tracking._keys import Histogram

FILE_NAME = "history.jsonl"
VERSION = 1


class HistoryLogger(Logger):
    """Appends each row to `folder/history.jsonl` at once, so that rows outlive a spawned or killed process."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__()
        self._folder = Path(folder)

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self._folder)

    @property
    def log_dir(self) -> str:
        return str(self._folder)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Settings are not history: the run's config holds them."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        line = json.dumps({"version": VERSION, "step": step, "values": dict(metrics)}, default=_plain)
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / FILE_NAME).open("a", encoding="utf-8") as file:
            # The break comes first, so that a line cut short by a kill does not swallow the resumed run's first.
            file.write("\n" + line)


def _plain(value: Any) -> Any:
    if isinstance(value, Histogram):
        return dataclasses.asdict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def read_history(folder: str | os.PathLike[str]) -> dict[str, dict[int, Any]]:
    """Each key's values by step, in order of step. Where a resumed run repeated a step, the later value counts."""
    path = Path(folder) / FILE_NAME
    history: dict[str, dict[int, Any]] = {}
    for line in path.read_text(encoding="utf-8").splitlines() if path.exists() else []:
        with suppress(json.JSONDecodeError):  # cut short by a kill
            row = json.loads(line)
            if row["version"] != VERSION:
                raise ValueError(f"{path} has format version {row['version']}; this release reads version {VERSION}.")
            if row["step"] is not None:
                for key, value in row["values"].items():
                    history.setdefault(key, {})[row["step"]] = value
    return {key: dict(sorted(values.items())) for key, values in history.items()}
