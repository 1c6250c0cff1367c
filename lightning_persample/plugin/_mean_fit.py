"""One fit without privacy: each step takes the mean of its samples' own gradients, over all ranks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.utils.data import DistributedSampler, RandomSampler

from lightning_persample.data._loader import OpenLoader, SampledRequests
from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.data._micro_batches import NOT_COLLATED, collate, group
from lightning_persample.distributed._sum import FlatSum
from lightning_persample.gradients._mixing import is_a_sum
from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients._open_runner import OpenRunner
from lightning_persample.gradients.loop._backward import gradient_of
from lightning_persample.model._index import ModelIndex, indexed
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
        self._runner: OpenRunner | None = None
        self._sums: bool | None = None  # whether the loss is a sum over its batch, and not a mean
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
        return self._calls.objective(collate_fn, lambda batch: self._scaled(self._calls.silent_loss(batch)))

    def _scaled(self, loss: Tensor | None) -> Tensor | None:
        # The optimizer step divides the gradients by the scale again.
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        return loss if loss is None or scaler is None else scaler.scale(loss)

    def _add(self, total: FlatSum, logical: LogicalBatch, batch: Any) -> None:
        """The engine gives the gradients, and leaves no trace. The real step then gives the logs and side effects."""
        arrived = self._calls.verify_arrival(batch, "the first micro-batch") if logical.micros else False
        source = self.intake.feed.source  # type: ignore[union-attr]
        if self._runner is None or source is not self._source:
            self._source, self._runner, self._sums = source, OpenRunner("auto"), None
        objective = replace(self._objective(source.collate_fn), data=(source.loader.dataset,))
        # BatchNorm couples the samples, whose shares add up to the batch's own gradient.
        coupled = bool(ModelIndex.of(self._module).batch_norms)
        for number, micro in enumerate(logical.drain()):
            count, first = len(micro.samples), arrived and not number
            for part in self._runner.parts(objective, [micro]) if count > 1 and not coupled else ():
                part.add_to(self._totals(total, part.names), total.extra.real.new_ones(len(part.positions)))
                del part
            if coupled and count > 1 and self._sums is None:
                self._sums = is_a_sum(objective, micro.samples[0])
            ready = micro.batch is not NOT_COLLATED and number > 0
            given = batch if first else micro.batch if ready else collate(source.collate_fn, micro.samples)
            if (loss := self._scaled(self._calls.real_loss(given, count, arrived=first))) is not None and (
                coupled or count == 1
            ):
                whole = loss.sum() if loss.ndim or self._sums else loss * count
                gradients = gradient_of(whole, objective.trainable())
                totals = self._totals(total, gradients)
                for name, gradient in gradients.items():
                    totals[name] += gradient
        total.extra += len(logical.samples)

    def _totals(self, total: FlatSum, names: Iterable[str]) -> dict[str, Tensor]:
        """A parameter that was thawed within this step trains from the next one."""
        late = {name: self._module.get_parameter(name) for name in names if name not in total.totals}
        return total.totals | {name: total.extra.new_zeros(parameter.shape) for name, parameter in late.items()}

    def _add_whole(self, total: FlatSum, batch: Any) -> None:
        """For a loader that hides its samples, a batch counts as one sample."""
        self._module.zero_grad()
        if (loss := self._scaled(self._calls.real_loss(batch, None, arrived=True))) is not None:
            loss.mean().backward()
        for name, parameter in total.parameters.items():
            if parameter.grad is not None:
                total.totals[name] += parameter.grad
        self._module.zero_grad()
        total.extra += 1


def _accumulate(gradients: dict[nn.Parameter, Tensor]) -> None:
    for parameter, gradient in gradients.items():
        parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
