"""One fit without privacy: each step takes the mean of its samples' own gradients, over all ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.utils.data import DistributedSampler, RandomSampler

from lightning_persample.data._loader import OpenLoader, SampledRequests
from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.data._micro_batches import group
from lightning_persample.distributed._sum import FlatSum
from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients._runner import Runner
from lightning_persample.model._index import indexed
from lightning_persample.plugin import _lightning, _patches
from lightning_persample.plugin._calls import StepCalls
from lightning_persample.plugin._feed import Intake, takes_iterator


class MeanFit:
    """Replaces ``training_step`` with a sum over micro-batches, which is reduced once an optimizer step."""

    def __init__(self, trainer: Trainer, micro_batch_size: int | None) -> None:
        self._trainer, self._micro_batch_size = trainer, micro_batch_size
        self._module = trainer.lightning_module
        self._calls = StepCalls(trainer)
        self.intake = Intake(trainer, "train", "training_step", self._open)
        self._source: OpenLoader | None = None
        self._runner: Runner | None = None
        self._sum: FlatSum | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        step = _patches.take_over_step(self._trainer, "training_step", self._training_step)
        with self.intake.attached(), self._calls.watching_arrivals(), step:
            yield

    def _open(self, given: Any, prepared: Any) -> OpenLoader:
        limit, sampler = None, prepared.sampler
        if isinstance(sampler, DistributedSampler) and sampler is not given.sampler:
            # Lightning's sampler shuffles whatever the user's did, and repeats items to even out the ranks.
            sampler.shuffle = isinstance(given.sampler, RandomSampler)
            limit = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
        split = partial(group, collate_fn=prepared.collate_fn, max_count=self._micro_batch_size)
        return OpenLoader(prepared, split, SampledRequests(prepared, limit))

    def _training_step(self, original: Any, batch: Any, *_: Any) -> dict[str, Any]:
        trainer = self._trainer
        if not self._module.automatic_optimization or takes_iterator(trainer, "training_step"):
            raise ValueError(
                f"PerSampleStrategy runs training_step once a micro-batch, but {type(self._module).__name__} uses "
                "manual optimization or dataloader_iter. Take a batch and return the loss, or use another strategy."
            )
        if self._sum is None or (_lightning.batches_begun(trainer) - 1) % trainer.accumulate_grad_batches == 0:
            _lightning.forget_step_logs(trainer)
            self._sum = FlatSum(self._objective(None).trainable(), self._calls.ranks, extra=1)  # and the sample count
        total, logical = self._sum, self.intake.current
        add = partial(self._add_whole, total, batch) if logical is None else partial(self._add, total, logical, batch)
        with indexed(self._module):
            self._calls.run(add, self._calls.ranks.run)
        if _lightning.is_accumulating(trainer):
            return self._calls.output(lambda: None)
        self._sum = None
        total.reduce()
        for flat in total.owned:
            flat /= total.extra[0].real.clamp(min=1).to(flat.device)
        return self._calls.output(partial(_accumulate, total.by_parameter()))

    def _objective(self, collate_fn: Any) -> Objective:
        return Objective(self._module, collate_fn, self._loss)

    def _loss(self, batch: Any, count: int) -> Tensor | None:
        loss = self._calls.loss(batch, count)
        # The optimizer step divides the gradients by the scale again.
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        return loss if loss is None or scaler is None else scaler.scale(loss)

    def _add(self, total: FlatSum, logical: LogicalBatch, batch: Any) -> None:
        self._calls.adopt(logical, batch)
        source = self.intake.feed.source  # type: ignore[union-attr]
        if self._runner is None or source is not self._source:
            self._source, self._runner = source, Runner(self._objective(source.collate_fn), mixing="share")
        for micro in logical.drain():
            for part in self._runner.parts(micro):
                # A parameter that was thawed within this step trains from the next one.
                late = {name: self._module.get_parameter(name) for name in part.names if name not in total.totals}
                unused = {name: total.extra.new_zeros(parameter.shape) for name, parameter in late.items()}
                part.add_to(total.totals | unused, total.extra.real.new_ones(len(part.positions)))
                del part
        total.extra += len(logical.samples)

    def _add_whole(self, total: FlatSum, batch: Any) -> None:
        """For a loader that hides its samples, a batch counts as one sample."""
        self._calls.adopt_whole(batch)
        self._module.zero_grad()
        if (loss := self._loss(batch, 1)) is not None:
            loss.mean().backward()
        for name, parameter in total.parameters.items():
            if parameter.grad is not None:
                total.totals[name] += parameter.grad
        self._module.zero_grad()
        total.extra += 1


def _accumulate(gradients: dict[nn.Parameter, Tensor]) -> None:
    for parameter, gradient in gradients.items():
        parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
