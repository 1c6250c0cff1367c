"""Keeping the ledger in each folder that a Trainer saves, and going on from it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_persample.data._groups import Groups
from lightning_persample.distributed._ranks import Ranks
from lightning_persample.privacy._state import PrivacyState
from lightning_persample.privacy.accounting._ledger import Ledger
from lightning_persample.privacy.reporting import _journal, _model_folder


class Checkpoints:
    """The journal beside the checkpoints notes each later step, so a resume knows of those that a kill has lost."""

    def __init__(self, trainer: Any, state: PrivacyState) -> None:
        self._trainer, self._state, self._journal = trainer, state, _journal.Journal()

    def save(self, original: Callable[..., None], output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        """Stands in for `save_model`, which also writes the weights of each checkpoint."""
        trainer = self._trainer
        folder = Path(trainer.args.output_dir if output_dir is None else output_dir)
        before = _model_folder.weight_files(folder)
        original(output_dir, *args, **kwargs)
        if not trainer.args.should_save:
            return
        written = [path for path, time in _model_folder.weight_files(folder).items() if before.get(path) != time]
        record = {"privacy": self._state.state_dict(), "files": _model_folder.digests(written)}
        if trainer.is_in_train and folder.name == f"checkpoint-{trainer.state.global_step}":
            chosen = trainer.state.best_global_step == trainer.state.global_step
            record[_journal.KEY] = {"name": self._journal.name, "chosen": chosen}
            self._follow(folder)
        _model_folder.write_record(folder, record)

    def stepped(self) -> None:
        self._journal.write(self._state.budget.ledger, self._state.all_steps)

    def resume(self, checkpoint: Any, groups: Groups | None, ranks: Ranks) -> str | None:
        """Load the ledger of `resume_from_checkpoint` before the Trainer loads the weights. Returns its folder."""
        from transformers.trainer_utils import get_last_checkpoint

        if checkpoint is True and (checkpoint := get_last_checkpoint(self._trainer.args.output_dir)) is None:
            raise ValueError(f"There is no checkpoint to resume in {self._trainer.args.output_dir}.")
        if not checkpoint:
            return None
        folder, state = Path(checkpoint), self._state
        record = ranks.run(lambda: _model_folder.read_record(folder))[0]
        state.load_state_dict(record["privacy"], groups)
        if (stored := record.get(_journal.KEY)) is not None:
            later = ranks.run(lambda: _journal.steps_after(record, folder.absolute().parent, state.all_steps).entries)
            state.add_later_steps(Ledger(later[0]), chosen=stored["chosen"])
            self._journal = _journal.Journal(stored["name"])
            self._follow(folder)
        return str(folder)

    def stamp_the_best(self) -> None:
        """The best checkpoint was chosen by comparing it with the later ones, so it answers for their steps too."""
        best = self._trainer.state.best_model_checkpoint
        if best is not None and self._trainer.args.should_save and (Path(best) / _model_folder.RECORD).exists():
            record = _model_folder.read_record(Path(best))
            if record["privacy"]["ledger"]["steps"] < self._state.budget.steps:
                record["privacy"] = self._state.state_dict_for_chosen(record["privacy"])
                _model_folder.write_record(Path(best), record)

    def _follow(self, checkpoint: Path) -> None:
        if self._trainer.is_world_process_zero():
            self._journal.follow(checkpoint.absolute().parent, self._state.all_steps)
