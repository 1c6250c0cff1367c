"""A run's rows in one local file, from which its figure is drawn."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lightning_persample._files import plain, write_text
from lightning_persample.tracking._keys import Histogram

FILE_NAME = "history.jsonl"
VERSION = 1


class HistoryLogger(Logger):
    """Appends each row to `folder/history.jsonl` at once, so that rows outlive a spawned or killed process."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__()
        self._folder = Path(folder)
        self._repaired = False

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
        path = self._folder / FILE_NAME
        if not self._repaired:  # a kill may have cut the last line short
            write_text(path, whole_lines(self._folder))
            self._repaired = True
        values = {key: _plain(value) for key, value in metrics.items()}
        with path.open("a", encoding="utf-8") as file:
            file.write(_line({"version": VERSION, "step": step, "values": values}))


def _line(row: Any) -> str:
    return json.dumps(plain(row), default=str) + "\n"


def _plain(value: Any) -> Any:
    if isinstance(value, Histogram):
        return dataclasses.asdict(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _rows(folder: str | os.PathLike[str]) -> Iterator[Any]:
    path = Path(folder) / FILE_NAME
    for line in path.read_text(encoding="utf-8").splitlines() if path.exists() else []:
        with suppress(json.JSONDecodeError):  # cut short by a kill
            row = json.loads(line)
            if row["version"] != VERSION:
                raise ValueError(f"{path} has format version {row['version']}; this release reads version {VERSION}.")
            yield row


def whole_lines(folder: str | os.PathLike[str]) -> str:
    """The folder's history as strict JSON Lines, without any line that is empty or cut short."""
    return "".join(map(_line, _rows(folder)))


def read_rows(folder: str | os.PathLike[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row's step and its finite values, as they were logged."""
    for row in _rows(folder):
        values = {key: value for key, value in row["values"].items() if value is not None}
        yield row["step"], {key: Histogram(**v) if isinstance(v, dict) else v for key, v in values.items()}


def read_history(folder: str | os.PathLike[str]) -> dict[str, dict[int, Any]]:
    """Each key's values by step, in order of step. Where a resumed run repeated a step, the later value counts.

    A value that was not finite is stored as null, and read as NaN.
    """
    history: dict[str, dict[int, Any]] = {}
    for row in _rows(folder):
        if row["step"] is not None:
            for key, value in row["values"].items():
                history.setdefault(key, {})[row["step"]] = math.nan if value is None else value
    return {key: dict(sorted(values.items())) for key, values in history.items()}
