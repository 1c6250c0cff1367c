"""What the loop of a `transformers.Trainer` needs in order to run a `Step`.

The Trainer keeps its optimizer, schedule, callbacks and checkpoints. Its loader yields only the numbers of the batches,
so none of its own code meets a sample.
"""

import math
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_persample._patch import patch_attributes
from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.distributed._ranks import Ranks
from lightning_persample.gradients._objective import LOSS
from lightning_persample.huggingface import _data, _loss, _refusals
from lightning_persample.huggingface._checkpoints import Checkpoints
from lightning_persample.privacy._disclosure import Disclosure
from lightning_persample.privacy._errors import refuse
from lightning_persample.privacy._execution import Execution
from lightning_persample.privacy._poisson_loader import Batching
from lightning_persample.privacy._random import UserGenerators
from lightning_persample.privacy._safeguards import NOT_EXPLAINED
from lightning_persample.privacy._settings import PrivacySettings
from lightning_persample.privacy._state import Accounted, Earlier, PrivacyState
from lightning_persample.privacy._step import Step
from lightning_persample.privacy.reporting._report import PrivacyReport


def make_private(
    trainer: Any,
    *,
    group_by: Any = None,
    micro_batch_size: int | None = None,
    method: str = "auto",
    compile: bool | None = None,
    continues: Earlier | None = None,
    **privacy: Any,
) -> "TrainerPrivacy":
    """Make `trainer.train()` run DP-SGD, and `trainer.save_model()` store the privacy ledger beside the weights.

    Each unit's loss is the trainer's own `compute_loss` on that unit alone, so it is a mean over the unit's own tokens.
    A draw's expected number of rows is `per_device_train_batch_size`, times `gradient_accumulation_steps`, times the
    number of processes. TRL's fused head is replaced by the model's logits: if those do not fit in memory, pass a
    smaller `micro_batch_size`.

    Args:
        trainer: A `transformers.Trainer`, or TRL's `SFTTrainer` or `DPOTrainer`. It is changed in place.
        group_by: Whose each row of `trainer.train_dataset` is: a column's name, a function of a row, or a list of ids.

    The other arguments are those of `DifferentialPrivacy`, but for the ones about validation. `max_grad_norm` bounds
    each unit's gradient, and takes the place of the Trainer's argument of that name.

    Returns:
        What has been spent: `epsilon`, `steps` and `report()`.
    """
    _refusals.check_trainer(trainer)
    if isinstance(getattr(getattr(trainer.train, "func", None), "__self__", None), TrainerPrivacy):
        raise ValueError("This Trainer is private already. Use what the first call of make_private returned.")
    execution = Execution(method, micro_batch_size, True if compile is None and trainer.args.torch_compile else compile)
    refuse(_refusals.problems(trainer, grouped=group_by is not None, budget=privacy.get("budget")))
    settings = PrivacySettings(group_by=_data.ids_of(trainer, group_by), **privacy)
    return TrainerPrivacy(trainer, PrivacyState(settings, continues), execution)


class TrainerPrivacy(Accounted):
    """The privacy of one Trainer, over all its calls of `train`. `make_private` makes it."""

    def __init__(self, trainer: Any, state: PrivacyState, execution: Execution) -> None:
        self._trainer, self._state, self._execution = trainer, state, execution
        self._dataset, self._checkpoints = trainer.train_dataset, Checkpoints(trainer, state)
        self._step: Step
        self._batches: Iterator[LogicalBatch]
        self._position = -1  # of the next batch in `_batches`
        trainer.train = partial(self._train, trainer.train)
        trainer.save_model = partial(self._checkpoints.save, trainer.save_model)

    def report(self) -> PrivacyReport:
        """The guarantee, how it was obtained and what it does not cover, with a hash of the weights as they are now."""
        Disclosure(self._state, self._trainer.model, speaks=False).note_weights()
        return super().report()

    def explain(self) -> str:
        """How each parameter's per-sample gradient is computed, and why."""
        return self._step.explain() if hasattr(self, "_step") else NOT_EXPLAINED

    def _train(self, original: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        trainer, state = self._trainer, self._state
        stale = state.settings.grouped and trainer.train_dataset is not self._dataset
        problems = _refusals.problems(trainer, grouped=state.settings.grouped, budget=state.settings.budget)
        refuse(problems + [_refusals.OTHER_DATASET] * stale)
        ranks = self._ranks = Ranks.of_default_group(trainer.args.device)
        step = self._step = Step(state, trainer.model, ranks, self._execution, self._optimizers)
        with closing(step):
            batching = Batching(self._positions, self._steps_left, trainer.args.gradient_accumulation_steps)
            step.load(_data.loader_of(trainer), batching, lambda _: [])
            state.use_groups(step.loader.groups)
            state.budget.adjust(step.loader, ranks.world_size)
            resumed = self._checkpoints.resume(resume_from_checkpoint, step.loader.groups, ranks)
            state.budget.join(ranks)
            numbers: Any = range(len(step.loader))
            stand_ins = {
                "get_train_dataloader": lambda: DataLoader(numbers, collate_fn=lambda one: {"position": one[0]}),
                "num_examples": partial(_count_examples, trainer.num_examples, numbers, step.loader.loader),
                "training_step": self._training_step,
                "log": partial(self._log, trainer.log),
            }
            self._position = -1
            try:
                # The noise makes up most of a private gradient's norm, so clipping it again would shrink each step.
                with patch_attributes(trainer, **stand_ins), patch_attributes(trainer.args, max_grad_norm=0.0):
                    output = original(resumed, *args, **kwargs)
            finally:
                self._checkpoints.stamp_the_best()
                step.disclosure.remember_weights()
        return output._replace(training_loss=output.metrics.get("train_loss", math.nan))

    def _training_step(self, model: Any, inputs: dict[str, int], num_items_in_batch: Any = None) -> Tensor:
        trainer, step = self._trainer, self._step
        model.train()
        if callable(getattr(trainer.optimizer, "train", None)):  # as a schedule-free optimizer needs
            trainer.optimizer.train()
        with UserGenerators(self._ranks.device).aside(), _loss.objective(trainer, step.loader.collate_fn) as objective:
            step.settle()
            if not step.checked:
                self._ranks.start_equal(trainer.model)
                step.check(objective, [])
            if inputs["position"] != self._position:
                step.begin_epoch()
                step.randomness.reseed_secretly("fit", step.steps)  # The workers' seeds come from the global generator.
                self._position, self._batches = inputs["position"], iter(step.loader)
            batch = next(self._batches)
            self._position += 1
            if batch.tag.first:
                step.plan(self._steps_left())
            step.add(batch, objective)
            if batch.tag.last:
                for parameter, gradient in step.release().items():
                    parameter.grad = gradient
                self._checkpoints.stepped()
        return torch.zeros((), device=trainer.args.device)  # `_log` replaces what the Trainer makes of this.

    def _log(self, original: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Put noisy means in the place of the training loss, and leave out what has none."""
        for name in logs.keys() & {"loss", "train_loss"}:
            del logs[name]
            logs.pop("total_flos", None)  # It would count the tokens.
            means: dict[Any, Tensor] = self._step.means()
            if LOSS in means:
                logs[name] = float(means[LOSS])
            if name == "loss":
                logs |= {key[1]: float(mean) for key, mean in means.items() if key[0] == _loss.LOGGED}
            logs["epsilon"] = self._state.budget.live_epsilon
        original(logs, *args, **kwargs)

    def _positions(self) -> range:
        return range(self._position, len(self._step.loader))

    def _steps_left(self) -> int:
        return max(self._trainer.state.max_steps - self._trainer.state.global_step, 0)

    def _optimizers(self) -> list[Any]:
        return [self._trainer.optimizer, self._trainer.lr_scheduler]


def _count_examples(original: Any, numbers: range, training: DataLoader, loader: Any) -> int:
    return original(training if getattr(loader, "dataset", None) is numbers else loader)
