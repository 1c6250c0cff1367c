"""The PerSampleStrategy."""

from abc import ABC
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.trainer.states import TrainerFn

from lightning_persample._twins import from_other_package, on_twin, twin_for, twins
from lightning_persample.model._sharding import refuse_sharded
from lightning_persample.plugin import _patches, _ranks
from lightning_persample.plugin._evaluation import ragged_evaluation
from lightning_persample.plugin._mean_fit import MeanFit
from lightning_persample.privacy._settings import check_choice, check_count


class PerSampleStrategy(DDPStrategy):
    """Trains on batches of samples of different sizes, on one device or many.

    A batch is cut into micro-batches that the loader's own ``collate_fn`` can take, and ``training_step`` runs on each.
    The step is the mean of the samples' own gradients, over all ranks and accumulated batches, reduced once. With
    ``DifferentialPrivacy``, that callback makes the step. Validation, test and predict take ragged batches too.

    What the module sees in evaluation, and in training without privacy:

    - The steps and the three transfer hooks run once a micro-batch. Other hooks and schedulers run as often as usual.
    - A hook's ``batch`` is only the first micro-batch, or a placeholder of zeros if there are no samples.
    - A hook's ``outputs``, and each prediction, cover all samples. Evaluation keeps their order, and training does not.
    - ``self.log`` logs once a batch, and weights a mean by the number of samples. A torchmetrics object is exact over
      the epoch, and its step value is the mean over the micro-batches.
    - A collate function that pads still pads in evaluation, unless ``micro_batch_size`` is 1.
    - ``p.grad`` is set in the last accumulated batch. An unused parameter gets zeros.

    Ranks share out what the sampler yields, and repeat no item. Where the samples are out of reach (several loaders,
    ``batch_size=None``, a loader class with its own ``__iter__``), each batch runs whole. Manual optimization and
    ``dataloader_iter`` are refused.

    Args:
        micro_batch_size: The most samples in one call of a step. By default, the loader's ``batch_size``.
        start_method: ``"popen"``, ``"spawn"``, ``"fork"`` (for notebooks) or ``"forkserver"``.
        **launch_arguments: ``DDPStrategy``'s ``cluster_environment``, ``process_group_backend``, ``timeout``,
            ``accelerator``, ``parallel_devices``, ``checkpoint_io`` and ``precision_plugin``.
    """

    strategy_name = "per_sample"

    def __init__(
        self, *, micro_batch_size: int | None = None, start_method: Any = "popen", **launch_arguments: Any
    ) -> None:
        if unknown := sorted(launch_arguments.keys() - _LAUNCH_ARGUMENTS):
            raise TypeError(
                f"PerSampleStrategy takes no {', '.join(unknown)}: it has no DistributedDataParallel wrapper to set. "
                f"It takes micro_batch_size, start_method, {', '.join(_LAUNCH_ARGUMENTS)}."
            )
        check_choice("start_method", start_method, ("popen", "spawn", "fork", "forkserver"))
        super().__init__(start_method=start_method, **launch_arguments)
        self.micro_batch_size = None if micro_batch_size is None else check_count("micro_batch_size", micro_batch_size)
        self._fit: MeanFit | None = None
        self._attached: ExitStack | None = None
        if MPSAccelerator.is_available():
            self._own_class = type(self)
            self.__class__ = _Unassigned  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(micro_batch_size={self.micro_batch_size})"

    @property
    def accelerator(self) -> Any:
        return super().accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        # The first thing that a Trainer hands its strategy, and so the first sign of which package it is from.
        if from_other_package(accelerator) and not from_other_package(self):
            self.__class__ = on_twin(type(self), DDPStrategy)
        self._accelerator = accelerator

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced = super().__reduce_ex__(2)
        # A class from `on_twin` is made at run time, so pickle cannot find it by name.
        return (_new_on_twin, type(self).__bases__[:1], *reduced[2:]) if from_other_package(self) else reduced

    @property
    def _trainer(self) -> Trainer:
        return self.lightning_module.trainer  # type: ignore[union-attr]

    @property
    def _alone(self) -> bool:
        """One process needs no launcher or process group, and those would outlive it and mislead later Trainers."""
        return self.num_processes * self.num_nodes == 1

    def _configure_launcher(self) -> None:
        if not self._alone:
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        if not self._alone:
            super().setup_distributed()

    def setup_environment(self) -> None:
        super().setup_environment()
        self._detach()
        trainer, stage = self._trainer, TrainerFn(self._trainer.state.fn).value
        self._attached = ExitStack()
        if self._alone:
            self._attached.enter_context(_patches.without_injected_samplers(trainer))
        if stage == "fit":
            _ranks.own_weights(trainer)
            self._fit = MeanFit(trainer, self.micro_batch_size)
            self._attached.enter_context(self._fit.attached())
        self._attached.enter_context(ragged_evaluation(trainer, stage, self.micro_batch_size))

    def setup(self, trainer: Trainer) -> None:
        if self._fit is not None:  # It has none under DifferentialPrivacy.
            refuse_sharded(trainer.lightning_module, "PerSampleStrategy")
        if self._alone:
            twin_for(self, Strategy).setup(self, trainer)
        else:
            super().setup(trainer)

    def _setup_model(self, model: Any) -> Any:
        return model

    def configure_ddp(self) -> None:
        _ranks.ranks_of(self._trainer).start_equal(self._trainer.lightning_module)

    def on_validation_start(self) -> None:
        if self._fit is not None:
            # Running statistics have drifted apart, and rank zero's are the ones that checkpoints hold.
            _ranks.ranks_of(self._trainer).copy_from_rank_zero(self._trainer.lightning_module.buffers())

    on_train_end = on_validation_start

    def on_exception(self, exception: BaseException) -> None:
        _ranks.end_children_at_exit(self)

    def teardown(self) -> None:
        self._detach()
        super().teardown()

    def _detach(self) -> None:
        attached, self._attached, self._fit = self._attached, None, None
        if attached is not None:
            attached.close()


class _Unassigned(ABC):  # noqa: B024  (the same base as a Strategy's lets an object change between the two)
    """A ``PerSampleStrategy`` on a Mac, until a Trainer gives it an accelerator.

    Lightning rejects any ``ParallelStrategy`` on a Mac's GPU before it counts the devices, and one device is fine.
    """

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_own_class":
            raise AttributeError(name)
        strategy = object.__new__(self._own_class)
        strategy.__dict__ = self.__dict__
        return getattr(strategy, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "accelerator":
            object.__setattr__(self, "__class__", self._own_class)
        object.__setattr__(self, name, value)


_LAUNCH_ARGUMENTS = (
    *("cluster_environment", "process_group_backend", "timeout"),
    *("accelerator", "parallel_devices", "checkpoint_io", "precision_plugin"),
)


def _new_on_twin(kind: type) -> Any:
    return object.__new__(on_twin(kind, DDPStrategy))


for _base in twins(Strategy):
    _base.register(_Unassigned)
for _base in twins(DDPStrategy):
    _base.register(PerSampleStrategy)  # A Trainer tests a strategy's type before it hands it an accelerator.
    import_module(_base.__module__.rpartition(".")[0]).StrategyRegistry.register(
        PerSampleStrategy.strategy_name,
        PerSampleStrategy,
        description="Ragged batches and per-sample clipping, on one device or many",
        override=True,
    )
