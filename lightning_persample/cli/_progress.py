"""What a job has done so far, kept on disk so that it outlives a spawned, failed or killed process."""

import json
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from lightning_persample import DifferentialPrivacy, PerSampleGradients

from ._errors import describe, explains_itself
from ._files import write_json

FILE_NAME = "progress.json"


def find_callback(trainer: Trainer, kind: type) -> Any:
    return next((callback for callback in vars(trainer)["callbacks"] if isinstance(callback, kind)), None)


class Progress(Callback):
    """Notes each step before the optimizer takes it, so the file is never behind a checkpoint or a log."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._state: dict[str, Any] = {}

    def read(self) -> dict[str, Any]:
        if not self._state and self._path.exists():
            return json.loads(self._path.read_text(encoding="utf-8"))
        return self._state

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        self._note(trainer, steps=trainer.global_step + 1, validated=False)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._note(trainer, validated=True)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        observer = find_callback(trainer, PerSampleGradients)
        method = observer.latest.method if observer is not None and observer.latest is not None else None
        stale = trainer.enable_validation and not self._state.get("validated")
        self._note(trainer, steps=trainer.global_step, method=method, needs_validation=stale)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if explains_itself(exception) and trainer.is_global_zero:
            self._state = {**self.read(), "refusal": describe(exception)}
            write_json(self._path, self._state)

    def _note(self, trainer: Trainer, **changes: Any) -> None:
        self._state.update(changes)
        privacy = find_callback(trainer, DifferentialPrivacy)
        if privacy is not None:
            self._state.update(ledger=privacy._dpsgd.budget.ledger.state_dict(), delta=privacy._dpsgd.settings.delta)
        if trainer.is_global_zero:
            write_json(self._path, self._state)
