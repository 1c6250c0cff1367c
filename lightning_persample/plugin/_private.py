"""The DifferentialPrivacy callback."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.context import get_spawning_popen
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.trainer.states import TrainerStatus
from lightning.pytorch.utilities import rank_zero_warn

from lightning_persample._twins import twins
from lightning_persample.plugin import _lightning, _patches, _ranks
from lightning_persample.plugin._checkpoints import STATE_KEY, Checkpoints
from lightning_persample.plugin._evaluation import ragged_evaluation
from lightning_persample.plugin._hyperparameters import data_kept_from_loggers, drop_data
from lightning_persample.plugin._lineage import a_known_module_is_configuring, inherit_ledger
from lightning_persample.plugin._loaders import LoaderChecks
from lightning_persample.plugin._private_fit import PrivateFit
from lightning_persample.plugin._private_validation import PrivateValidation, ValidationSettings
from lightning_persample.plugin._progress import Progress
from lightning_persample.plugin._schedules import StretchedSchedules
from lightning_persample.plugin._spawn import Returning, leave_note, recover_note, return_to_parent
from lightning_persample.plugin._strategy import PerSampleStrategy
from lightning_persample.privacy._disclosure import Disclosure, remember
from lightning_persample.privacy._errors import PrivacyError, refuse
from lightning_persample.privacy._execution import Execution
from lightning_persample.privacy._safeguards import NOT_EXPLAINED
from lightning_persample.privacy._settings import PrivacySettings
from lightning_persample.privacy._state import Accounted, Earlier, PrivacyState
from lightning_persample.privacy.reporting import _weights
from lightning_persample.privacy.study._budget import PrivacyBudget
from lightning_persample.privacy.study._fit import FitShare

_DETACHED = (
    "DifferentialPrivacy is not attached to this fit, so the step would have no clipping or noise. Give it to "
    "Trainer(callbacks=...) before the fit, and call super().setup in a subclass. A hook must not call this Trainer's "
    "validate, test or predict during the fit: use another Trainer, on a copy of the model."
)
_BUSY = "This DifferentialPrivacy is in the middle of another Trainer's fit. Run the fits one after the other."
_MADE_IN_A_RANK = (
    "configure_callbacks makes DifferentialPrivacy inside a spawned or forked rank, so its ledger would end with that "
    'process while the weights live on. Give it to Trainer(callbacks=...), or use strategy="ddp".'
)
_SEED_IN_CONFIG = (
    "LightningCLI saves its arguments in config.yaml, beside the logs. If seed= is among them, whoever reads that file "
    "can subtract the noise. Leave seed= out, or pass save_config_callback=None to LightningCLI."
)


@dataclass
class _AroundTheFit:
    """What lasts as long as a fit, beside its steps."""

    checkpoints: Checkpoints
    loaders: LoaderChecks
    schedules: StretchedSchedules | None = None


class DifferentialPrivacy(Accounted, Returning):
    """Trains an unchanged LightningModule and DataLoader with DP-SGD.

    Each optimizer step draws a Poisson sample, clips each sample's gradient to ``max_grad_norm``, adds Gaussian noise
    to the sum and divides by the expected batch size. The weights, and all that this callback logs by default, are
    then (``epsilon``, ``delta``)-private for adding or removing one item of the dataset. A set-up in which that would
    not hold raises ``PrivacyError``.

    Under manual optimization, ``training_step`` gets a ``Draw`` in place of a batch. ``max_grad_norm`` and
    ``noise_multiplier`` can be set between steps. A resume restores them, unless it is given other first values.

    Args:
        delta: The delta of the guarantee, usually well below one over the dataset's size.
        max_grad_norm: The bound on each sample's gradient norm; with adaptive clipping, its first value. With
            ``clipping="per_layer"`` it may map the paths of parameters or modules to their own bounds, as in
            ``{"encoder": 0.6, "head.weight": 0.8, "": 0.1}``. A parameter belongs to the longest path that holds it,
            and a module's parameters are clipped together. The L2 norm of the bounds sets every layer's noise.
        target_epsilon: Set the noise so that training ends within this. Give this or ``noise_multiplier``.
        noise_multiplier: The noise of a whole step, statistics included, over its sensitivity. 0 gives no privacy.
        noise_schedule: With ``target_epsilon``, the relative noise of up to 32 equally long stages of the run.
            ``[2, 1]`` gives the first half twice the noise of the second.
        clipping: How a gradient is brought within the bound ``C``. ``"flat"`` scales it by ``min(1, C / norm)``.
            ``"per_layer"`` clips each of ``K`` tensors to ``C / sqrt(K)``. ``"automatic"`` scales it by
            ``C / (norm + 0.01 C)``. ``"adaptive"`` is flat, while ``C`` follows a quantile of earlier noisy norms, by
            at most a factor of 2 a step and 16,000 in all. All four have the same guarantee.
        clipping_quantile: The quantile of the norms that adaptive clipping follows.
        expected_batch_size: The mean size of a draw, over all ranks. By default the loader's ``batch_size`` times the
            number of ranks times ``accumulate_grad_batches``.
        total_steps: The steps to spread ``target_epsilon`` over, in all fits together. By default, this fit's.
        micro_batch_size: The most samples in one call of ``training_step``. It does not change the result. By
            default the strategy's, or else about the loader's ``batch_size``; a small model takes a whole draw.
        method: ``"graph"`` records the step on a made-up sample and replays it, which is fast. ``"loop"`` runs one
            sample at a time. ``"auto"`` uses the first where the step can be recorded.
        compile: Whether the recorded step goes through ``torch.compile``, as a CUDA graph on CUDA. That takes a
            minute or so for each of a few shapes. By default, it does if the model is compiled.
        statistics: Log gradient norms from a noisy histogram (``"private"``), without noise and under
            ``not_private/`` (``"exact"``), or not at all (``"off"``). The last two save 1% of the noise, unless the
            clipping is adaptive.
        secure_noise: False takes an accelerator's noise from its own generator, which is faster and not cryptographic.
            A CPU's always is.
        seed: Makes the run repeatable. The guarantee then lasts only while the seed is secret, and serves one run.
        continues: The report, checkpoint or run folder of an earlier run whose weights this one starts from, other
            than by a resume, or the ``state_dict()`` of its Opacus accountant. ``epsilon``, ``steps``,
            ``target_epsilon`` and ``total_steps`` then count both.
        group_by: Protects all rows of one person together. It is one id for each row, where ``ids[i]`` belongs to
            ``loader.dataset[i]``, or a function from an item to its id. A group is drawn whole, its gradient is that
            of its rows as one batch, and ``expected_batch_size`` counts groups. It is never split, even past
            ``micro_batch_size``. Its rows run one by one, and are averaged, if they cannot be collated together or if
            micro-batches hold one sample.
        unit: What the report calls that which is protected, such as ``"patient"``.
        bands: Above 1, each step's noise takes back part of that of the ``bands - 1`` steps before it, which are kept
            in memory. It helps most with small batches and few epochs. ``"auto"`` takes the fewest whose error is
            within 1% of the least, in at most 1 GiB. Bands times the sample rate must not pass 1, nor the bands 1,024.
        budget: A study's ``PrivacyBudget``. With ``share``, it takes the place of ``target_epsilon`` and ``delta``.
        share: The part of the budget that training takes. All of it is taken at the first step.
        validation_share: Under a budget, the share that the fit's validations divide. What they log is then noisy.
            ``"public"`` declares the validation and test data public instead.
        validation_group_by: As ``group_by``, for the validation data. It is needed unless ``group_by`` is a function.
        validation_bounds: ``(low, high)`` for a logged loss or error, by name. By default the range is found privately.
    """

    def __init__(
        self,
        *,
        delta: float | None = None,
        max_grad_norm: float | Mapping[str, float],
        target_epsilon: float | None = None,
        noise_multiplier: float | None = None,
        clipping: str = "flat",
        clipping_quantile: float = 0.5,
        expected_batch_size: float | None = None,
        total_steps: int | None = None,
        micro_batch_size: int | None = None,
        method: str = "auto",
        compile: bool | None = None,
        statistics: str = "private",
        secure_noise: bool = True,
        seed: int | None = None,
        continues: Earlier | None = None,
        group_by: Any = None,
        unit: str | None = None,
        bands: int | str = 1,
        noise_schedule: Sequence[float] | None = None,
        budget: PrivacyBudget | None = None,
        share: float | None = None,
        validation_share: float | str | None = None,
        validation_group_by: Any = None,
        validation_bounds: Mapping[str, tuple[float, float]] | None = None,
    ) -> None:
        self._execution = Execution(method, micro_batch_size, compile)
        settings = PrivacySettings(
            delta=delta,  # type: ignore[arg-type]
            max_grad_norm=max_grad_norm,  # type: ignore[arg-type]
            target_epsilon=target_epsilon,
            noise_multiplier=noise_multiplier,
            noise_schedule=noise_schedule,  # type: ignore[arg-type]
            clipping=clipping,
            clipping_quantile=clipping_quantile,
            expected_batch_size=expected_batch_size,
            total_steps=total_steps,
            bands=bands,
            statistics=statistics,
            secure_noise=secure_noise,
            seed=seed,
            group_by=group_by,
            unit=unit,
            budget=budget,
            share=share,
        )
        self._validation = ValidationSettings.checked(
            settings, validation_share, validation_group_by, validation_bounds
        )
        self._state = PrivacyState(settings, continues)
        self._marks: list[str] = []
        self._explanation = NOT_EXPLAINED
        self._fit: PrivateFit | None = None
        self._around: _AroundTheFit | None = None
        self._validations: dict[Trainer, PrivateValidation] = {}
        self._attached: dict[Trainer, ExitStack] = {}
        self._made_by_module = a_known_module_is_configuring()
        self._made_in_process = os.getpid()

    def explain(self) -> str:
        """How each parameter's per-sample gradient is computed, and why."""
        return self._explanation if self._fit is None or not self._fit.progress else self._fit.step.explain()

    @property
    def state_key(self) -> str:
        # A key made from the class or its arguments would lose the ledger whenever one of them changed.
        return STATE_KEY

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        """A hook of ``transformers.Trainer``, which Lightning never calls."""
        raise PrivacyError(
            "DifferentialPrivacy is a callback for Lightning's Trainer. For a Trainer of transformers or TRL, leave it "
            "out, and call lightning_persample.huggingface.make_private(trainer, ...) with the same arguments."
        )

    on_train_begin = on_init_end

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        _lightning.drop_loader_states(checkpoint)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        _lightning.require_lightning_trainer(trainer)
        self._detach(trainer)
        if stage == "fit" and self._fit is not None:
            if self._fit.trainer.state.status == TrainerStatus.RUNNING:
                refuse([_BUSY])
            self._detach(self._fit.trainer)
        if stage == "fit" and self._made_in_process == os.getpid() and _lightning.start_method(trainer.strategy):
            refuse([_MADE_IN_A_RANK])
        inherit_ledger(self._state, trainer, made_by_module=self._made_by_module)
        self._attached[trainer] = attached = ExitStack()
        return_to_parent(trainer, self, self._sent)
        attached.enter_context(data_kept_from_loggers(trainer))
        validation = self._private_validation(trainer, stage)
        strategy, strategy_size = trainer.strategy, None
        if isinstance(strategy, PerSampleStrategy):
            if stage != "fit" and validation is None:
                return
            strategy._detach()
            strategy_size = strategy.micro_batch_size
            if trainer.world_size == 1:
                attached.enter_context(_patches.without_injected_samplers(trainer))
        if stage == "fit":
            _ranks.own_weights(trainer)
            self._around = around = _AroundTheFit(Checkpoints(trainer, self._state), LoaderChecks(trainer, self._state))
            note = partial(self._note, trainer, around.checkpoints)
            execution = replace(self._execution, micro_batch_size=self._execution.micro_batch_size or strategy_size)
            fit = PrivateFit(trainer, self._state, execution, note)
            attached.enter_context(fit.attached())
            attached.enter_context(_patches.intercept_loaders(trainer, "train", partial(self._load, fit)))
            self._fit = fit
            _patches.take_over_checkpoints(trainer, _checkpoint_with_ledger)
            resume = partial(self._resume, trainer, around.checkpoints)
            attached.enter_context(_patches.take_over_weight_loading(trainer, resume))
            attached.enter_context(_patches.take_over_saving(trainer, around.checkpoints.save))
        evaluation = ragged_evaluation(trainer, stage, strategy_size) if validation is None else validation.attached()
        attached.enter_context(evaluation)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fit = self._require_fit(trainer)
        self._check_loaders(trainer)
        if self._around is not None:
            self._around.schedules = StretchedSchedules(trainer, len(fit.step.loader.loader))
        self._state.budget.join(_ranks.ranks_of(trainer))
        fit.begin_training()
        saves_config = any(isinstance(callback, twins(SaveConfigCallback)) for callback in vars(trainer)["callbacks"])
        if saves_config and self._state.settings.seed is not None:
            rank_zero_warn(_SEED_IN_CONFIG)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._require_fit(trainer)
        self._check_loaders(trainer)
        if trainer in self._validations:
            self._validations[trainer].end()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        # The batch's own hooks have run since it started.
        self._require_fit(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        if progress := self._progress(trainer):
            progress.after_batch()
            if self._around is not None and self._around.schedules is not None:
                self._around.schedules.after_batch()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if progress := self._progress(trainer):
            self._check_loaders(trainer)
            progress.before_validation()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if progress := self._progress(trainer):
            progress.after_validation()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if progress := self._progress(trainer):
            progress.end()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (fit := self._fit_of(trainer)) is not None:
            self._marks = fit.step.disclosure.note_weights()
            if self._around is not None:
                self._around.checkpoints.stamp_the_chosen()
        self._detach(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._detach(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        fit = self._fit_of(trainer)
        self._detach(trainer)
        _ranks.end_children_at_exit(trainer.strategy)
        recover_note(trainer, self)
        if fit is not None:
            fit.step.disclosure.remember_weights()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        state |= {"_fit": None, "_around": None, "_attached": {}, "_made_by_module": False, "_marks": []}
        state["_validations"] = {}
        # A spawned rank must recognise the weights that its parent has trained.
        return state | {"_trained": _weights.trained} if get_spawning_popen() else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        _weights.trained.update(state.pop("_trained", {}))
        vars(self).update(state)

    def _fit_of(self, trainer: Trainer) -> PrivateFit | None:
        return self._fit if self._fit is not None and self._fit.trainer is trainer else None

    def _require_fit(self, trainer: Trainer) -> PrivateFit:
        if (fit := self._fit_of(trainer)) is None:
            raise PrivacyError(_DETACHED)
        return fit

    def _progress(self, trainer: Trainer) -> Progress | None:
        fit = self._fit_of(trainer)
        return None if fit is None else fit.progress

    def _private_validation(self, trainer: Trainer, stage: str) -> PrivateValidation | None:
        if not isinstance(budget := self._state.budget, FitShare):
            return None
        private = self._validation.is_private_in(trainer, stage)
        if stage == "fit":
            budget.validation_share = float(self._validation.share or 0) if private else 0.0
            budget.public_validation = trainer.enable_validation and not private
        if private:
            self._validations[trainer] = PrivateValidation(trainer, stage, budget, self._validation)
        return self._validations.get(trainer)

    def _load(self, fit: PrivateFit, request: Callable[[], Any]) -> Any:
        loaded = request()
        self._state.budget.adjust(fit.step.loader, fit.trainer.world_size)
        return loaded

    def _check_loaders(self, trainer: Trainer) -> None:
        if self._around is not None:
            self._around.loaders.check(self._require_fit(trainer).step.loader)

    def _note(self, trainer: Trainer, checkpoints: Checkpoints) -> None:
        checkpoints.stepped()
        leave_note(trainer, self, self._sent)

    def _resume(
        self,
        trainer: Trainer,
        checkpoints: Checkpoints,
        load_weights: Any,
        checkpoint: Mapping[str, Any],
        **kwargs: Any,
    ) -> None:
        """Read the ledger before the weights, so that a checkpoint which is refused changes nothing."""
        state = checkpoint.get("callbacks", {}).get(self.state_key)
        if state is None:
            raise PrivacyError(
                f"The checkpoint {trainer.ckpt_path} has no privacy ledger, so what its training spent is unknown. If "
                "it was trained on public data, load the weights alone, with load_from_checkpoint or load_state_dict, "
                "and call fit without ckpt_path."
            )
        try:
            checkpoints.resume(checkpoint, partial(self.load_state_dict, state))
        except PrivacyError as error:
            raise PrivacyError(f"Cannot resume {trainer.ckpt_path}. {error}") from error
        _lightning.complete_saved_batch(trainer, checkpoint)
        load_weights(checkpoint, **kwargs)

    def _sent(self) -> tuple[dict[str, Any], str, list[str]]:
        return self.state_dict(), self._explanation, self._marks

    def _receive(self, sent: Any) -> None:
        state, self._explanation, marks = sent
        self._state.load_state_dict(state, own=True)
        remember(self._state, marks)

    def _rejoin(self, trainer: Trainer) -> None:
        _patches.take_over_checkpoints(trainer, _checkpoint_with_ledger)

    def _detach(self, trainer: Trainer) -> None:
        """End this Trainer's run alone: a hook may have started it in the middle of another's fit."""
        if (fit := self._fit_of(trainer)) is not None:
            self._fit = self._around = None
        self._validations.pop(trainer, None)
        if (attached := self._attached.pop(trainer, None)) is not None:
            attached.close()
        if fit is not None and fit.step.explain() != NOT_EXPLAINED:
            self._explanation = fit.step.explain()


def _checkpoint_with_ledger(trainer: Trainer, dump: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Every checkpoint gets the ledger, one of the weights alone too, and it lists what the user's code has added."""
    module, added = trainer.lightning_module, set[str]()
    with _patches.watch_added_keys(module, added):
        checkpoint = dump(*args, **kwargs)
    added |= checkpoint.keys() & {type(vars(trainer)["datamodule"]).__qualname__}
    for callback in vars(trainer)["callbacks"]:
        if isinstance(callback, DifferentialPrivacy):
            Disclosure(callback._state, module, speaks=trainer.is_global_zero).note_raw(state=added)
            drop_data(checkpoint, getattr(callback._state.budget.plan, "dataset_size", 0), warn=trainer.is_global_zero)
            if (fit := callback._fit_of(trainer)) is not None:
                fit.step.disclosure.remember_weights()
            checkpoint.setdefault("callbacks", {})[callback.state_key] = callback.state_dict()
    return checkpoint
