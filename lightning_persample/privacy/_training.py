"""Private training in a loop of your own."""

import sys
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_persample.data._logical_batch import LogicalBatch, moved
from lightning_persample.distributed._ranks import Ranks
from lightning_persample.distributed._wrappers import bypassing_wrappers, unwrapped_loader
from lightning_persample.gradients._objective import LOSS, Objective
from lightning_persample.model._sharding import sharding_problems
from lightning_persample.privacy._disclosure import Disclosure
from lightning_persample.privacy._draw import (
    Draw,
    LossFunction,
    Parameters,
    autocast_in_the_loss,
    training_only,
)
from lightning_persample.privacy._errors import refuse
from lightning_persample.privacy._execution import Execution
from lightning_persample.privacy._optimizers import SteppedOptimizers
from lightning_persample.privacy._poisson_loader import Batching
from lightning_persample.privacy._random import UserGenerators
from lightning_persample.privacy._settings import PrivacySettings, check_count
from lightning_persample.privacy._state import Accounted, Earlier, PrivacyState
from lightning_persample.privacy._step import Step
from lightning_persample.privacy.reporting._report import PrivacyReport


class PrivateTraining(Accounted):
    """DP-SGD in a loop of your own: plain torch or Fabric, on one process or under torchrun.

    Iterating over it gives one epoch of draws. `draw.backward(loss_fn)` sets each `p.grad` to a private gradient.

    If there is a default process group, all its ranks must run the same loop, each with the whole dataset. They start
    from rank zero's weights, and the model needs no `DistributedDataParallel` wrapper. It may be sharded over all of
    them with `fully_shard`.

    It can be pickled or deep-copied together with its model. The copy keeps the ledger, and draws new secret keys.

    Args:
        model: On its device already. Batches are moved there.
        loader: Gives the dataset, the collate function, the workers and the batch size of each rank.
        epochs: How many epochs to spread `target_epsilon` or `share` over, those before a `load_state_dict` included.

    The other arguments are those of `DifferentialPrivacy`, but for the ones about validation.

    Examples:
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> loader = DataLoader(torch.randn(40, 2), batch_size=10)
        >>> private = PrivateTraining(model, loader, noise_multiplier=1.0, max_grad_norm=1.0, delta=1e-5)
        >>> for draw in private:
        ...     draw.backward(lambda x: model(x).square().mean())
        ...     optimizer.step()
        >>> private.steps
        4
    """

    def __init__(
        self,
        model: nn.Module,
        loader: DataLoader,
        *,
        epochs: int | None = None,
        micro_batch_size: int | None = None,
        method: str = "auto",
        compile: bool | None = None,
        continues: Earlier | None = None,
        **privacy: Any,
    ) -> None:
        settings = PrivacySettings(**privacy)
        self._execution = Execution(method, micro_batch_size, compile)
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, found {type(model).__name__}.")
        self._epochs = None if epochs is None else check_count("epochs", epochs)
        if settings.target_epsilon is not None and epochs is None and settings.total_steps is None:
            refuse([f"{settings.goal} needs a set length of training. Give epochs or total_steps."])
        self._state, self._model = PrivacyState(settings, continues), model
        self._loader = unwrapped_loader(loader)
        self._new_epoch = False
        self._attach()

    def _attach(self) -> None:
        """Make what belongs to this process and this object: the ranks, the keys and the loader's workers."""
        model = self._model
        ranks = self._ranks = Ranks.of_default_group(_device_of(model))
        refuse(sharding_problems(model, ranks.world_size))
        self._step = Step(self._state, model, ranks, self._execution, SteppedOptimizers())
        weak = weakref.proxy(self)  # The loader must not keep this alive, since its workers end with it.
        batching = Batching(lambda: weak._positions(), lambda: weak._steps_left())
        self._step.load(self._loader, batching, lambda _: [])
        weakref.finalize(self, self._step.loader.close)
        self._state.use_groups(self._step.loader.groups)
        self._state.budget.adjust(self._step.loader, ranks.world_size)
        ranks.start_equal(model)
        self._step.plan(self._steps_left())

    def _attached(self) -> Step:
        """A copy attaches on first use, when its model is whole and all ranks are there."""
        if "_step" not in vars(self):
            try:
                self._attach()
            except BaseException:
                vars(self).pop("_step", None)
                raise
        return self._step

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_step", "_ranks")}

    def __len__(self) -> int:
        """The number of draws in an epoch."""
        return len(self._attached().loader)

    def __iter__(self) -> Iterator[Draw]:
        batches, self._new_epoch = iter(self._attached().loader), True
        self._state.budget.join(self._ranks)
        generators = UserGenerators(self._ranks.device)
        try:
            for number in range(len(self)):
                with generators.aside():
                    if not number:  # The workers' seeds come from the global generator.
                        self._step.randomness.reseed_secretly("fit", self.steps)
                    batch = next(batches)
                yield Draw(partial(self._backward, batch))
        finally:
            if not sys.is_finalizing():
                self._step.disclosure.remember_weights()

    @property
    def loss(self) -> float | None:
        """The noisy mean loss of the latest steps, which epsilon covers. It is None until there is one."""
        mean = self._step.means().get(LOSS)
        return None if mean is None else float(mean)

    def report(self) -> PrivacyReport:
        """The guarantee, how it was obtained and what it does not cover, with a hash of the weights as they are now."""
        self._note_weights()
        return super().report()

    def state_dict(self) -> dict[str, Any]:
        """The ledger and what goes with it, in plain types. Save it beside the model's."""
        self._note_weights()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the stored state, but keep the ledger that has spent more. State that is refused changes nothing."""
        self._state.load_state_dict(state_dict, self._attached().loader.groups)

    def _note_weights(self) -> None:
        attached = "_step" in vars(self)
        (self._step.disclosure if attached else Disclosure(self._state, self._model, speaks=False)).note_weights()

    def explain(self) -> str:
        """How each parameter's per-sample gradient is computed, and why."""
        return self._attached().explain()

    def _backward(self, batch: LogicalBatch, loss_fn: LossFunction, parameters: Parameters) -> None:
        device = self._ranks.device = _device_of(self._model)
        self._step.settle()
        given = Objective(self._model, self._step.loader.collate_fn, partial(_on_device, loss_fn, device), (loss_fn,))
        with (
            UserGenerators(device).aside(),
            bypassing_wrappers(),
            training_only(self._model, parameters),
            autocast_in_the_loss(given, device) as objective,
        ):
            if not self._step.checked:
                self._step.check(objective, [])
            if self._new_epoch:
                self._new_epoch = False
                self._step.begin_epoch()
            self._step.plan(self._steps_left())
            with self._step.spent_if_it_fails():
                self._step.add(batch, objective)
            for parameter, gradient in self._step.release().items():
                parameter.grad = gradient

    def _positions(self) -> range:
        start = (self.steps - self._state.continued_steps) % len(self)
        return range(start, start + len(self))

    def _steps_left(self) -> int | None:
        done = self.steps - self._state.continued_steps
        left = 0 if self._epochs is None else max(self._epochs * len(self) - done, 0)
        ends_here = self._epochs is not None and self._state.settings.total_steps is None
        return left if left or ends_here else None


def _on_device(loss_fn: LossFunction, device: torch.device, batch: Any) -> Any:
    return loss_fn(moved(batch, device))


def _device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
