"""Making checkpoints answer for the steps that came after them: those that a kill loses, and those a monitor saw."""

import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_persample._files import replacing
from lightning_persample._twins import twins
from lightning_persample.privacy._state import PrivacyState
from lightning_persample.privacy.accounting._ledger import Ledger
from lightning_persample.privacy.reporting import _journal
from lightning_persample.privacy.reporting._checkpoint_file import SHARDED_METADATA, check_intact
from lightning_persample.tracking._keys import EPSILON

STATE_KEY = "DifferentialPrivacy"
# Monitored in order to keep the latest checkpoints, which is no choice by the data.
_COUNTERS = (None, "step", "epoch", "global_step", "current_epoch", EPSILON)


class Checkpoints:
    """Follows the checkpoints that one fit resumes and saves. Rank zero alone reads and writes files."""

    def __init__(self, trainer: Trainer, state: PrivacyState) -> None:
        self._trainer, self._state, self._journal = trainer, state, _journal.Journal()

    def save(self, original: Callable[..., None], checkpoint: dict[str, Any], filepath: Any, **options: Any) -> None:
        """Stands in for the strategy's ``save_checkpoint``."""
        chosen = any(saver.save_top_k > 0 and filepath in saver.best_k_models for saver in self._monitoring())
        checkpoint[_journal.KEY] = {"name": self._journal.name, "chosen": chosen}
        original(checkpoint, filepath, **options)
        if (path := self._local(filepath)) is not None:
            self._journal.follow(path.parent, self._state.all_steps)

    def stepped(self) -> None:
        self._journal.write(self._state.budget.ledger, self._state.all_steps)

    def resume(self, checkpoint: Mapping[str, Any], load: Callable[[], None]) -> None:
        """Check the resumed file, ``load()`` its ledger, and add the steps that followed it."""
        resumed = Path(str(self._trainer.ckpt_path))
        check_intact(resumed / SHARDED_METADATA if resumed.is_dir() else resumed, weights=False)
        path, state = self._local(self._trainer.ckpt_path), self._state
        load()
        later = Ledger() if path is None else _journal.steps_after(checkpoint, path.parent, state.all_steps)
        if (stored := checkpoint.get(_journal.KEY)) is not None:
            self._journal = _journal.Journal(stored["name"])
            later = Ledger(self._trainer.strategy.broadcast(later.entries))
            state.add_later_steps(later, chosen=stored["chosen"])
            if path is not None:
                self._journal.follow(path.parent, state.all_steps)

    def stamp_the_chosen(self) -> None:
        """At the fit's end, put its whole ledger into each checkpoint that was kept for its monitored value."""
        for saver in self._monitoring() if self._trainer.is_global_zero else ():
            for path in saver.best_k_models if saver.save_top_k > 0 else filter(None, [saver.best_model_path]):
                self._stamp(str(path))

    def _stamp(self, url: str) -> None:
        files = get_filesystem(url)
        path = f"{url}/{SHARDED_METADATA}" if files.isdir(url) else url
        if not files.isfile(path):
            return
        with files.open(path, "rb") as file:
            if not zipfile.is_zipfile(file):  # another CheckpointIO's format
                return
            file.seek(0)
            # This run wrote the file, so it may be unpickled.
            checkpoint = torch.load(file, map_location="cpu", weights_only=False)
        callbacks = checkpoint.get("callbacks", {})
        if STATE_KEY not in callbacks or callbacks[STATE_KEY]["ledger"]["steps"] >= self._state.budget.steps:
            return
        callbacks[STATE_KEY] = self._state.state_dict_for_chosen(callbacks[STATE_KEY])
        with replacing(local) if (local := self._local(path)) else files.open(path, "wb") as file:
            torch.save(checkpoint, file)

    def _monitoring(self) -> list[Any]:
        savers: list[Any] = self._trainer.checkpoint_callbacks
        return [each for each in savers if isinstance(each, twins(ModelCheckpoint)) and each.monitor not in _COUNTERS]

    def _local(self, path: Any) -> Path | None:
        """The path, if it is on a file system of this machine and this rank is the one to use it."""
        text = str(path).removeprefix("file://")
        return Path(text).expanduser() if self._trainer.is_global_zero and "://" not in text else None
