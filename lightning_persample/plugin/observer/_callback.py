"""The callback that reports per-sample gradients of ordinary training."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_persample._patch import patch_attributes
from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.gradients._result import SampleGradients
from lightning_persample.gradients._runner import check_method
from lightning_persample.model._sharding import refuse_sharded
from lightning_persample.plugin import _lightning, _patches
from lightning_persample.plugin._private import DifferentialPrivacy
from lightning_persample.plugin._spawn import Returning, return_to_parent
from lightning_persample.plugin.observer._extra_pass import ExtraPass
from lightning_persample.plugin.observer._sample_source import SampleTap
from lightning_persample.plugin.observer._statistics import HardestItems, ObservedStatistics
from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy._settings import check_count

_DEFAULT_INTERVAL = 50  # Lightning's, for a Trainer that does not log


class PerSampleGradients(Returning):
    """Logs statistics of per-sample gradients. Training comes out exactly as it would without it.

    Just before an observed step, it takes the batch's gradients from the same random state, so it sees the step's own
    dropout masks. That calls `training_step` again, mostly on made-up samples, and then puts back all that the calls
    changed. Effects such as printing happen again, and collectives act as on one rank.

    - With several ranks or accumulation, a logged row covers the whole step. `latest` and `grad_sample` hold one batch
      of one rank.
    - Gradients are never scaled. With a gradient scaler, the extra pass runs without autocast.
    - Under manual optimization, the gradients are those of each batch's first backward.
    - With BatchNorm in training mode, each is the sample's share of the batch's gradient.
    - If the loss mixes samples or sees padding, each is that of an unpadded batch of one.

    It needs one loader with a batch size, and cannot run beside `DifferentialPrivacy`.

    Args:
        every_n_steps: Observe and log every so many optimizer steps; by default, the Trainer's `log_every_n_steps`.
        grad_sample: Observe every step, and give each trainable parameter a `grad_sample` of shape `[B, *shape]`,
            from before the batch's backward pass until `on_train_batch_end`. Logging keeps to `every_n_steps`.
        method: `"auto"`, `"graph"` or `"loop"`, as for `PerSampleEngine`.

    Attributes:
        latest: The gradients of this process's last observed batch, at the weights before its step, or None.
    """

    def __init__(self, every_n_steps: int | None = None, *, grad_sample: bool = False, method: str = "auto") -> None:
        check_method(method)
        if not isinstance(grad_sample, bool):
            raise ValueError(f"grad_sample must be True or False, got {grad_sample!r}.")
        self.every_n_steps = None if every_n_steps is None else check_count("every_n_steps", every_n_steps)
        self.grad_sample = grad_sample
        self.method = method
        self.latest: SampleGradients | None = None
        self._statistics = ObservedStatistics()
        self._explanation = "No step has been observed yet."
        self._fit: tuple[SampleTap, ExtraPass] | None = None
        self._batch = ExitStack()  # undoes what lasts for one batch
        self._backwards = 0
        self._warned = False

    @property
    def item_norms(self) -> Tensor | None:
        """Each item's mean gradient norm in the latest fit, on all ranks: `[len(dataset)]`, NaN where never observed.

        None before the first observed step, and for a dataset that is not indexed by position.
        """
        return self._statistics.item_norms()

    def hardest(self, k: int) -> HardestItems:
        """The `indices` and mean `norms` of the `k` observed items with the largest norms, or of all if fewer were.

        Only observed steps count, so pass `every_n_steps=1` to rank the whole dataset.
        """
        return self._statistics.hardest(check_count("k", k))

    def explain(self) -> str:
        """A table of how each parameter's per-sample gradient is computed, and why."""
        return self._fit[1].explain() if self._fit and self._fit[1].has_run else self._explanation

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        _lightning.require_lightning_trainer(trainer)
        if stage != "fit":
            return
        if any(isinstance(callback, DifferentialPrivacy) for callback in trainer.callbacks):  # type: ignore[attr-defined]
            raise PrivacyError(
                "PerSampleGradients cannot run beside DifferentialPrivacy: it logs exact norms, which epsilon does not "
                'cover. Remove it, and for exact figures pass statistics="exact" to DifferentialPrivacy.'
            )
        self._close()
        self.latest, self._statistics, self._warned = None, ObservedStatistics(), False
        tap = SampleTap(trainer)
        self._fit = tap, ExtraPass(trainer, tap, self.method)
        return_to_parent(trainer, self, lambda: (self.state_dict(), self.explain()))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        refuse_sharded(trainer.strategy.model or pl_module, "PerSampleGradients")  # `configure_model` has run by now.

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._batch.close()  # a batch that a hook skipped had no end
        self._backwards = 0
        tap, extra_pass = self._started()
        if (logical := tap.current) is None:
            raise RuntimeError(
                f"PerSampleGradients needs the samples behind each batch, but {tap.unavailable}. "
                "Train from one DataLoader with a batch_size or batch_sampler, or remove the callback."
            )
        if not self._observes(trainer):
            return
        waiting = [logical]

        # Not here and now: the module's own on_train_batch_start has yet to run, and may set what the step needs.
        def observed_step(training_step: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
            if waiting:  # L-BFGS evaluates a batch many times
                self._observe(trainer, extra_pass, waiting.pop(), batch)
            return training_step(batch, *args, **kwargs)

        self._batch.enter_context(_patches.take_over_step(trainer, "training_step", observed_step))

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self._backwards += 1
        if self._backwards > 1 and not pl_module.automatic_optimization and not self._warned:
            self._warned = True
            rank_zero_warn(
                "training_step calls manual_backward more than once. "
                "PerSampleGradients reports the gradients of the first backward only."
            )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._batch.close()
        if self._observes(trainer) and not _lightning.is_accumulating(trainer):
            self._statistics.finish_step(trainer)
            if self._logs(trainer):
                self._statistics.log(trainer, _lightning.logging_step(trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # W&B stores every table as an artifact, so only after epochs 1, 2, 4, 8 and so on.
        if (trainer.current_epoch + 1).bit_count() == 1:
            self.on_train_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._statistics.log_largest(trainer, _lightning.logging_step(trainer) - 1)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def state_dict(self) -> dict[str, Any]:
        return self._statistics.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._statistics.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        # `latest` holds activations and parts of an autograd graph.
        live = {"latest": None, "_fit": None, "_batch": ExitStack(), "_explanation": self.explain()}
        return super().__getstate__() | live

    def _receive(self, sent: Any) -> None:
        state, self._explanation = sent
        self.load_state_dict(state)

    def _started(self) -> tuple[SampleTap, ExtraPass]:
        if self._fit is None:
            raise RuntimeError("PerSampleGradients was added after the fit began. Pass it to Trainer(callbacks=...).")
        return self._fit

    def _logs(self, trainer: Trainer) -> bool:
        interval = self.every_n_steps or trainer.log_every_n_steps or _DEFAULT_INTERVAL  # type: ignore[attr-defined]
        return (_lightning.logging_step(trainer) + 1) % interval == 0

    def _observes(self, trainer: Trainer) -> bool:
        return self.grad_sample or self._logs(trainer)

    def _observe(self, trainer: Trainer, extra_pass: ExtraPass, logical: LogicalBatch, batch: Any) -> None:
        parameters = dict(trainer.lightning_module.named_parameters())
        # A lazy layer must draw its first weights in the real pass.
        if not logical.samples or any(map(is_lazy, parameters.values())):
            return
        self.latest = None  # frees it before the next is made
        self.latest = extra_pass.run(logical, batch)
        if self.latest is None:
            return
        self._statistics.add(self.latest, logical.indices, sized_len(trainer.train_dataloader.dataset) or 0)  # type: ignore[union-attr]
        if self.grad_sample:
            for name, gradients in self.latest.materialize().items():
                self._batch.enter_context(patch_attributes(parameters[name], grad_sample=gradients))

    def _close(self) -> None:
        self._batch.close()
        if self._fit is not None:
            self._explanation = self.explain()
            self._fit[0].close()
            self._fit = None
