"""Making the report from what a run has stored: a checkpoint, a Hugging Face folder, or a run folder of the command."""

import errno
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_persample.privacy._clipping import CLIPPERS
from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy._settings import check_choice, check_count, check_fraction, check_positive
from lightning_persample.privacy.accounting._budget import read_plan
from lightning_persample.privacy.accounting._ledger import (
    Ledger,
    check_state,
    check_version,
    read_entry,
    reading_ledger,
)
from lightning_persample.privacy.reporting import _journal, _model_folder
from lightning_persample.privacy.reporting._checkpoint_file import SHARDED_METADATA, read_checkpoint
from lightning_persample.privacy.reporting._history import History
from lightning_persample.privacy.reporting._report import PrivacyReport
from lightning_persample.privacy.reporting._weights import weights_hash

# A job's progress is there only while it is newer than its summary.
_RECORDS = ("progress.json", "summary.json")
_RECORD_VERSION = 1
_DEEPEST = 3


def load_report(path: str | os.PathLike[str], delta: float | None) -> PrivacyReport:
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, "No such checkpoint or run folder", str(path))
    if (path / SHARDED_METADATA).exists():
        return _of_checkpoint(path / SHARDED_METADATA, path.parent, delta)
    folder = path if path.is_dir() else path.parent
    if path.name == _model_folder.RECORD or path.suffix == ".safetensors" or _is_model_folder(path):
        return _of_contents(folder, _model_folder.read_record(folder), folder.absolute().parent, delta)
    return _of_folder(path, delta) if path.is_dir() else _of_checkpoint(path, path.parent, delta)


def report_of_opacus(state: Any, delta: float | None) -> PrivacyReport:
    """The report of an Opacus accountant's `state_dict()`, whose history lists `(noise, rate, steps)`."""
    if delta is None:
        raise PrivacyError("An Opacus accountant stores no delta. Give one: PrivacyReport.load(path, delta=1e-5).")
    with reading_ledger("the Opacus accountant"):
        ledger = Ledger(read_entry(rate, noise, steps) for noise, rate, steps in state["history"])
    return History(opacus_steps=ledger.steps).describe(ledger, None, delta)


def is_from_opacus(state: Any) -> bool:
    return isinstance(state, Mapping) and {"history", "mechanism"} <= state.keys()


def _of_checkpoint(path: Path, folder: Path, delta: float | None) -> PrivacyReport:
    return _of_contents(path, read_checkpoint(path), folder, delta)


def _is_model_folder(path: Path) -> bool:
    is_a_run = any((path / name).exists() for name in _RECORDS)
    return (path / _model_folder.RECORD).exists() or (not is_a_run and bool(_model_folder.weight_files(path)))


def _of_contents(path: Path, checkpoint: Any, folder: Path, delta: float | None) -> PrivacyReport:
    state, weights = _state_in(path, checkpoint), checkpoint.get("state_dict")
    if is_from_opacus(state):
        return report_of_opacus(state, delta)

    def catch_up(history: History, ledger: Ledger) -> Ledger:
        """A fit that was killed has not put its later steps into the checkpoint that it chose."""
        if _journal.KEY not in checkpoint or not checkpoint[_journal.KEY]["chosen"]:
            return ledger
        later = _journal.steps_after(checkpoint, folder, ledger.steps + history.discarded.steps)
        return history.with_later_steps(ledger, later, chosen=True)

    report, has_weights = _of_state(path, state, delta, catch_up), isinstance(weights, Mapping) and weights is not state
    return replace(report, weights_hash=weights_hash(weights)) if has_weights else report


def _state_in(path: Path, checkpoint: Any) -> Any:
    states = list(_states(checkpoint, _DEEPEST))
    if len(states) > 1:
        raise PrivacyError(f"{path} holds {len(states)} privacy ledgers. Save each in a file of its own.")
    if not states:
        raise PrivacyError(
            f"{path} has no privacy ledger, so what its training spent is unknown. It was not trained privately, or "
            "only its weights were saved, by an older release: use a whole checkpoint of that run."
        )
    return states[0]


def _states(value: Any, depth: int) -> Iterator[Any]:
    """A plain loop stores its state under a key of the user's choice, so it is known by its contents."""
    if isinstance(value, Mapping):
        if {"ledger", "history"} <= value.keys() or is_from_opacus(value):
            yield value
        elif depth:
            for item in value.values():
                yield from _states(item, depth - 1)


def _of_state(
    path: Path, state: Any, delta: float | None, catch_up: Callable[[History, Ledger], Ledger] | None = None
) -> PrivacyReport:
    with reading_ledger(path):
        check_state(state)
        if delta is None and state["version"] == 1:
            raise PrivacyError(
                f"{path} is in version 1 of the format, which did not store delta. Give the delta that it was trained "
                "for: PrivacyReport.load(path, delta=1e-5), or lightning-persample report PATH delta=1e-5."
            )
        delta = delta or check_fraction("delta", state["delta"])
        ledger, plan = Ledger.from_state_dict(state["ledger"]), read_plan(state)
        history = History.from_state_dict(state["history"], state["version"])
        ledger = ledger if catch_up is None else catch_up(history, ledger)
        adaptive = state["adaptive"] and check_positive("bound", state["adaptive"]["bound"])
    report = history.describe(ledger, plan, delta)
    return replace(report, clipping=report.clipping or "adaptive", max_grad_norm=adaptive) if adaptive else report


def _of_folder(folder: Path, delta: float | None) -> PrivacyReport:
    path = next((folder / name for name in _RECORDS if (folder / name).exists()), None)
    if path is None:
        raise PrivacyError(
            f"{folder} is not a run folder, as it has no summary.json. Give a checkpoint file, or one job of a sweep."
        )
    with reading_ledger(path):
        record = json.loads(path.read_text(encoding="utf-8"))
        check_version({"version": 1, **record}, _RECORD_VERSION)
        if record.get("ledger") is None:
            raise PrivacyError(f"The run in {folder} has no privacy ledger: it was not private, or it never trained.")
        delta = delta or check_fraction("delta", record["delta"])
        lost = Ledger() if record.get("discarded") is None else Ledger.from_state_dict(record["discarded"])
        if record.get("privacy_state") is not None:
            state = record["privacy_state"] | {"ledger": record["ledger"], "delta": record["delta"]}
            report = _of_state(path, state, delta)
        else:
            report = _of_older_record(folder, record, delta)
    if lost.steps <= sum(entry[2] for entry in report.discarded_entries):
        return report
    told = replace(History.from_report(report), discarded=lost).describe(report._ledger(), None, delta)
    return replace(
        report, not_covered=told.not_covered, discarded_entries=told.discarded_entries, total_epsilon=told.total_epsilon
    )


def _of_older_record(folder: Path, record: dict[str, Any], delta: float) -> PrivacyReport:
    """A folder of the first release has a ledger, and has the rest in its report if the job finished."""
    ledger, told = Ledger.from_state_dict(record["ledger"]), record.get("report")
    if told is None:
        last = folder / "checkpoints" / "last.ckpt"
        if not last.exists():
            return History().describe(ledger, None, delta)
        return _of_state(last, {**_state_in(last, read_checkpoint(last)), "ledger": record["ledger"]}, delta)
    history = {name: told[name] for name in ("method", "graph_steps", "unverified_steps", "seeded")}
    history |= {"exact_statistics": told["statistics"] == "exact", "fast_noise": not told["secure_noise"]}
    return replace(
        History.from_state_dict(history, version=1).describe(ledger, None, delta),
        dataset_size=told["dataset_size"] and check_count("dataset_size", told["dataset_size"]),
        max_grad_norm=check_positive("max_grad_norm", told["max_grad_norm"]),
        clipping=check_choice("clipping", told["clipping"], tuple(CLIPPERS)),
        statistics=told["statistics"],
    )
