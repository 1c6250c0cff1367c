"""One fit without privacy: each step takes the mean of its samples' own gradients, over all ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.utils.data import DistributedSampler, RandomSampler

from lightning_persample._patch import patch_attributes
from lightning_persample.data._loader import OpenLoader, SampledRequests
from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.data._micro_batches import group
from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients._runner import Runner
from lightning_persample.plugin import _lightning, _ranks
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
        self._sum: _Sum | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        step = patch_attributes(self._trainer.strategy, training_step=self._training_step)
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

    def _training_step(self, batch: Any, *_: Any) -> dict[str, Any]:
        trainer = self._trainer
        if not self._module.automatic_optimization or takes_iterator(trainer, "training_step"):
            raise ValueError(
                f"PerSampleStrategy runs training_step once a micro-batch, but {type(self._module).__name__} uses "
                "manual optimization or dataloader_iter. Take a batch and return the loss, or use another strategy."
            )
        if self._sum is None or (_lightning.batches_begun(trainer) - 1) % trainer.accumulate_grad_batches == 0:
            _lightning.forget_step_logs(trainer)
            self._sum = _Sum(self._objective(None).trainable())
        total, logical = self._sum, self.intake.current
        self._calls.run(
            partial(self._add_whole, total, batch) if logical is None else partial(self._add, total, logical, batch)
        )
        if _lightning.is_accumulating(trainer):
            return self._calls.output({})
        self._sum = None
        _ranks.sum_over_ranks(trainer, total.flat)
        return self._calls.output(total.mean())

    def _objective(self, collate_fn: Any) -> Objective:
        return Objective(self._module, collate_fn, self._loss)

    def _loss(self, batch: Any, count: int) -> Tensor | None:
        loss = self._calls.loss(batch, count)
        # The optimizer step divides the gradients by the scale again.
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        return loss if loss is None or scaler is None else scaler.scale(loss)

    def _add(self, total: "_Sum", logical: LogicalBatch, batch: Any) -> None:
        self._calls.adopt(logical, batch)
        source = self.intake.feed.source  # type: ignore[union-attr]
        if self._runner is None or source is not self._source:
            self._source, self._runner = source, Runner(self._objective(source.collate_fn), mixing="share")
        for micro in logical.drain():
            for part in self._runner.parts(micro):
                part.add_to(total.by_name(part.names, self._module), total.flat.new_ones(len(part.positions)))
                del part
        total.count(len(logical.samples))

    def _add_whole(self, total: "_Sum", batch: Any) -> None:
        """For a loader that hides its samples, a batch counts as one sample."""
        self._calls.adopt_whole(batch)
        self._module.zero_grad()
        if (loss := self._loss(batch, 1)) is not None:
            loss.mean().backward()
        for name, parameter in total.parameters.items():
            if parameter.grad is not None:
                total.views[name] += parameter.grad
        self._module.zero_grad()
        total.count(1)


class _Sum:
    """The gradients of one step and, last, the number of samples, in one flat buffer."""

    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters.values()]
        dtype = reduce(torch.promote_types, {parameter.dtype for parameter in parameters.values()}, torch.float32)
        self.flat = torch.zeros(sum(sizes) + 1, dtype=dtype, device=next(iter(parameters.values())).device)
        pieces = self.flat[:-1].split(sizes)
        self.views = {name: piece.view(p.shape) for (name, p), piece in zip(parameters.items(), pieces, strict=True)}

    def by_name(self, names: list[str], model: nn.Module) -> dict[str, Tensor]:
        """Where to add each gradient. A parameter that was thawed within this step trains from the next one."""
        late = {name: model.get_parameter(name) for name in names if name not in self.views}
        return self.views | {name: self.flat.new_zeros(parameter.shape) for name, parameter in late.items()}

    def count(self, samples: int) -> None:
        self.flat[-1] += samples

    def mean(self) -> dict[nn.Parameter, Tensor]:
        self.flat[:-1] /= self.flat[-1].real.clamp(min=1)
        return {p: self.views[name].to(p.dtype) for name, p in self.parameters.items()}
