"""Private training, on one page. Every step of `PrivateTraining` and of the callback is this:

draw     each item with probability q                       (`PoissonLoader`, which may run ahead)
noise    N(0, (s_g C)²) on the sum and N(0, s_h²) on the counts, shared out over the ranks     (`_open`)
clip     each sample's gradient to a norm of at most C, and count its norm in one bin          (`_add`)
account  one Gaussian mechanism at rate q, with multiplier (s_g⁻² + s_h⁻²)^-½                  (`_release`)

The numbers q, C, s_g and s_h come from one frozen `Mechanism`, and the ledger's length is the only step counter.
With `bands`, items take turns to be drawn and the noise is correlated between steps, as `privacy.bands` explains.
What comes before a step, and keeps the ranks together in it, is in the base class, `Run`.
"""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_persample.data._logical_batch import LogicalBatch, moved
from lightning_persample.distributed._ranks import Ranks
from lightning_persample.distributed._wrappers import bypassing_wrappers, unwrapped_loader
from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients._runner import check_method
from lightning_persample.model._index import indexed
from lightning_persample.model._sharding import sharding_problems
from lightning_persample.privacy._draw import (
    Draw,
    LossFunction,
    Parameters,
    autocast_in_the_loss,
    scaled,
    training_only,
)
from lightning_persample.privacy._errors import PrivacyError, refuse
from lightning_persample.privacy._histogram import NormCounter
from lightning_persample.privacy._mechanism import Mechanism
from lightning_persample.privacy._optimizers import find_optimizers
from lightning_persample.privacy._poisson_loader import Batching
from lightning_persample.privacy._random import UserGenerators
from lightning_persample.privacy._run import OpenStep, Run
from lightning_persample.privacy._safeguards import THAWED, UNSOUND, ModelParameters
from lightning_persample.privacy._settings import PrivacySettings, check_count
from lightning_persample.privacy._state import Earlier, PrivacyState
from lightning_persample.privacy.reporting._report import PrivacyReport

_OUT_OF_ORDER = (
    "This draw is out of order: it was made for step {}, but the ledger stands at step {}. Call backward once on each "
    "draw, in the order in which they come. To leave one out, break, and iterate over the PrivateTraining again."
)


class PrivateTraining(Run):
    """DP-SGD in a loop of your own: plain torch or Fabric, on one process or under torchrun.

    Iterating over it gives one epoch of draws. `draw.backward(loss_fn)` sets each `p.grad` to a private gradient.

    >>> model = nn.Linear(2, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> loader = DataLoader(torch.randn(40, 2), batch_size=10)
    >>> private = PrivateTraining(model, loader, noise_multiplier=1.0, max_grad_norm=1.0, delta=1e-5)
    >>> for draw in private:
    ...     draw.backward(lambda x: model(x).square().mean())
    ...     optimizer.step()
    >>> private.steps
    4

    If there is a default process group, all its ranks must run the same loop, each with the whole dataset. They start
    from rank zero's weights, and the model needs no `DistributedDataParallel` wrapper. It may be sharded over all of
    them with `fully_shard`.

    Args:
        model: On its device already. Batches are moved there.
        loader: Gives the dataset, the collate function, the workers and the batch size of each rank.
        epochs: How many epochs to spread `target_epsilon` over, those before a `load_state_dict` included.

    The other arguments are those of `DifferentialPrivacy`.
    """

    def __init__(
        self,
        model: nn.Module,
        loader: DataLoader,
        *,
        epochs: int | None = None,
        delta: float,
        max_grad_norm: float,
        target_epsilon: float | None = None,
        noise_multiplier: float | None = None,
        clipping: str = "flat",
        clipping_quantile: float = 0.5,
        expected_batch_size: float | None = None,
        total_steps: int | None = None,
        micro_batch_size: int | None = None,
        method: str = "auto",
        statistics: str = "private",
        secure_noise: bool = False,
        seed: int | None = None,
        continues: Earlier | None = None,
        group_by: Any = None,
        unit: str | None = None,
        bands: int | str = 1,
    ) -> None:
        settings = PrivacySettings(
            delta=delta,
            max_grad_norm=max_grad_norm,
            target_epsilon=target_epsilon,
            noise_multiplier=noise_multiplier,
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
        )
        check_method(method)
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, found {type(model).__name__}.")
        self._epochs = None if epochs is None else check_count("epochs", epochs)
        if target_epsilon is not None and epochs is None and total_steps is None:
            refuse([f"target_epsilon={target_epsilon:g} needs a set length of training. Give epochs or total_steps."])
        most = None if micro_batch_size is None else check_count("micro_batch_size", micro_batch_size)
        ranks = Ranks.of_default_group(_device_of(model))
        refuse(sharding_problems(model, ranks.world_size))
        self._set_up(PrivacyState(settings, continues), model, ranks, method, most, partial(find_optimizers, model))
        weak = weakref.proxy(self)  # The loader must not keep this alive, since its workers end with it.
        batching = Batching(lambda: weak._positions(), lambda: weak._steps_left())
        self._load(unwrapped_loader(loader), batching, lambda _: [])
        weakref.finalize(self, self._loader.close)
        ranks.start_equal(model)
        self._plan(self._steps_left())

    def __len__(self) -> int:
        """The number of draws in an epoch."""
        return len(self._loader)

    def __iter__(self) -> Iterator[Draw]:
        generators = UserGenerators(self._ranks.device)
        batches, self._new_epoch = iter(self._loader), True
        try:
            for number in range(len(self)):
                with generators.aside():
                    if not number:  # The workers' seeds come from the global generator.
                        self._randomness.reseed_secretly("fit", self.steps)
                    batch = next(batches)
                yield Draw(partial(self._backward, batch))
        finally:
            self._disclosure.remember_weights()

    def report(self) -> PrivacyReport:
        """The guarantee, how it was obtained and what it does not cover, with a hash of the weights as they are now."""
        self._disclosure.note_weights()
        return super().report()

    def state_dict(self) -> dict[str, Any]:
        """The ledger and what goes with it, in plain types. Save it beside the model's."""
        self._disclosure.note_weights()
        return super().state_dict()

    def explain(self) -> str:
        """How each parameter's per-sample gradient is computed, and why."""
        return self._safeguards.explain()

    def _backward(self, batch: LogicalBatch, loss_fn: LossFunction, parameters: Parameters) -> None:
        device = self._ranks.device = _device_of(self._model)
        self._settle()
        given = Objective(self._model, self._loader.collate_fn, lambda batch, _: loss_fn(moved(batch, device)))
        with (
            UserGenerators(device).aside(),
            bypassing_wrappers(),
            training_only(self._model, parameters),
            autocast_in_the_loss(given, device) as (objective, loss_scale),
        ):
            if not self._checked:
                self._check(objective, loss_scale, [], list)
            if self._new_epoch:
                self._begin_epoch()
            self._plan(self._steps_left())
            with indexed(self._model):
                self._together(partial(self._add, batch, objective, loss_scale))
            for parameter, gradient in self._release().items():
                parameter.grad = gradient

    def _positions(self) -> range:
        start = (self.steps - self._state.continued_steps) % len(self)
        return range(start, start + len(self))

    def _steps_left(self) -> int | None:
        done = self.steps - self._state.continued_steps
        left = 0 if self._epochs is None else max(self._epochs * len(self) - done, 0)
        ends_here = self._epochs is not None and self._state.settings.total_steps is None
        return left if left or ends_here else None

    # The callback calls what follows, as `_backward` does. Of these, `_open`, `_add` and `_release` are the algorithm.

    def _open(self, objective: Objective, trainable: dict[str, nn.Parameter]) -> OpenStep:
        """Fix the mechanism, and start the sum from its noise, for every parameter that is trainable now."""
        if not trainable:
            raise PrivacyError("The model has no trainable parameter. Set requires_grad on at least one.")
        state = self._state
        state.budget.next_step()
        mechanism = Mechanism(self._loader.sampler, state.clipper, self._noise, state.histogram)
        for parameter in trainable.values():
            parameter.grad = None  # It may be a view of the last sum.
        if self._total is None or not self._total.reusable_for(trainable):
            self._total = None  # frees the old sum first
            self._total = self._placement.new_sum(trainable, extra=NormCounter.SIZE)
            self._safeguards.note_trainable(trainable)
        mechanism.start(self._total, self._randomness.stream("noise", self.steps), self.steps, self._ranks.world_size)
        self._randomness.reseed_secretly("model", self.steps, self._ranks.device)
        self._safeguards.gradients.begin_step(objective)
        return OpenStep(mechanism, self._total)

    def _add(self, batch: LogicalBatch, objective: Objective, loss_scale: float) -> None:
        """Clip the samples of a batch and add them to their step, which its draw's first batch opens."""
        at, step, self._step = batch.tag, self._step, None  # A step that fails is gone, and its noise with it.
        if at.step != self.steps or not (at.first or step):
            raise PrivacyError(_OUT_OF_ORDER.format(at.step, self.steps))
        self._parameters = parameters = ModelParameters.of(self._model)
        refuse(parameters.problems)
        with self._safeguards.around_the_loss(parameters):
            if step is None or at.first:
                step = self._open(scaled(objective, loss_scale), parameters.trainable)
            else:
                # A hook or the dataset may have seeded the generators since the step was opened.
                self._randomness.reseed_secretly(f"model/{at.batch + 1}", at.step, self._ranks.device)
            mechanism, total, norms = step.mechanism, step.total, []
            for gradients in self._safeguards.gradients.of(batch.drain()):
                refuse([f"'{name}' {THAWED}" for name in gradients.names if name not in total.parameters])
                norms.append(_over(gradients.squared_norms, loss_scale**2))
                with torch.no_grad():
                    total.add(gradients, _over(mechanism.weights(norms[-1]), loss_scale))
                del gradients  # frees its activations before the next are made
            mechanism.histogram.add(total.extra, norms)
            if at.last:
                self._safeguards.gradients.end_step()
        refuse([UNSOUND] if self._unsound else [])
        self._step = step

    def _release(self) -> dict[nn.Parameter, Tensor]:
        """Sum over the ranks and account. Returns the gradient of each parameter that the step is for."""
        step, self._step = self._step, None
        if step is None:
            raise PrivacyError("This private step has been released already, or has failed.")
        step.total.reduce()
        self._state.budget.ledger.add(step.mechanism.entry)
        # All that follows is post-processing.
        self._state.record(step.mechanism, step.total.extra, isolation=step.isolation, compared=step.compared)
        self._used_graph |= step.isolation != "loop"
        for name, row in self._safeguards.padding_rows.items():
            step.total.zero_row(name, row)
        return step.total.by_parameter()


def _over(values: Tensor, divisor: float) -> Tensor:
    return values if divisor == 1 else values / divisor


def _device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
