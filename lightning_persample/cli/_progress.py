"""What a job has done so far, kept on disk so that it outlives a spawned, failed or killed process."""

import json
import multiprocessing
import uuid
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_persample import DifferentialPrivacy, PerSampleGradients
from lightning_persample._files import write_json, write_text

from . import _summary
from ._build import find_callback
from ._errors import describe, explains_itself
from ._signals import TERMINATED, exit_if_terminated

VERSION = 1


class Progress(Callback):
    """Notes each step before the optimizer takes it, so the file is never behind a checkpoint or a log.

    The folder's earlier record stays as it is until training starts. The steps in it that the resumed checkpoint
    lacks are then carried along as ``discarded``.
    """

    def __init__(self, folder: Path, opening: dict[str, Any]) -> None:
        self.earlier: dict[str, Any] | None = None  # the summary of the run that this one resumes
        self._folder, self._opening = folder, opening
        self._attempt = uuid.uuid4().hex
        self._state: dict[str, Any] = {}

    def read(self) -> dict[str, Any]:
        """This job's latest note, from whichever process trained. It is empty if training never started."""
        path = self._folder / _summary.PROGRESS_FILE_NAME
        if self._state or not path.exists():
            return self._state
        state = json.loads(path.read_text(encoding="utf-8"))
        return state if state.get("attempt") == self._attempt else {}

    def take_refusal(self) -> str | None:
        """A spawned rank's error arrives as the text of its stack, so the rank leaves the message itself in a file."""
        if not self._refusal.exists():
            return None
        message = self._refusal.read_text(encoding="utf-8")
        self._refusal.unlink()
        return message

    @property
    def _refusal(self) -> Path:
        return self._folder / f".refusal-{self._attempt}"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        exit_if_terminated()
        self._note(trainer, steps=trainer.global_step)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        self._note(trainer, steps=trainer.global_step + 1, validated=False)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        # Under manual optimization a gradient can be released without an optimizer step.
        self._note(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._note(trainer, validated=True)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        observer = find_callback(trainer, PerSampleGradients)
        method = observer.latest.method if observer is not None and observer.latest is not None else None
        stale = trainer.enable_validation and not self._state.get("validated")
        self._note(trainer, steps=trainer.global_step, method=method, needs_validation=stale)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException):
            exception.code = TERMINATED  # Lightning's is 0, also in a spawned rank, whose parent then waits for ever
        elif explains_itself(exception) and trainer.is_global_zero and multiprocessing.parent_process() is not None:
            write_text(self._refusal, describe(exception))
        # Spawned ranks must not go on spending after their parent has written the summary.
        for rank in getattr(trainer.strategy.launcher, "procs", []):
            if isinstance(rank, multiprocessing.process.BaseProcess):
                rank.kill()
                rank.join()
        if self._state:
            self._note(trainer)  # the error may have put released steps in doubt

    def _note(self, trainer: Trainer, **changes: Any) -> None:
        first = not self._state
        state = {"version": VERSION, "attempt": self._attempt, "steps": trainer.global_step, **self._state, **changes}
        if (privacy := find_callback(trainer, DifferentialPrivacy)) is not None:
            stored = privacy.state_dict()
            state |= {"ledger": stored.pop("ledger"), "delta": stored.pop("delta"), "privacy_state": stored}
        if first:
            state["discarded"] = _summary.discarded(self.earlier, state)
        if trainer.is_global_zero and state != self._state:
            write_json(self._folder / _summary.PROGRESS_FILE_NAME, state)
        self._state = state
        if trainer.is_global_zero and first:
            write_json(self._folder / _summary.FILE_NAME, self._opening)
            (self._folder / _summary.PAGE_FILE_NAME).unlink(missing_ok=True)  # it understates a resumed run
