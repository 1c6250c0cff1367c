"""Every call of the user's loss in one batch. Each starts from the same state, and leaves none behind."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from sys import modules
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from lightning_persample import _torch
from lightning_persample.data._micro_batches import collate
from lightning_persample.gradients._metrics import metrics_by_sample
from lightning_persample.gradients._objective import Objective, reports
from lightning_persample.gradients._stored import stored_scalars
from lightning_persample.gradients.loop._changes import Change
from lightning_persample.gradients.loop._state import State
from lightning_persample.model._generators import GeneratorStates
from lightning_persample.model._index import ModelIndex


@dataclass
class Effects:
    """What a call did besides returning its loss. It is complete once the call has ended."""

    changes: list[Change] = field(default_factory=list)
    reported: dict[Hashable, Any] = field(default_factory=dict)
    drew: bool = False
    """Whether a call on a made-up sample drew from NumPy, from `random` or from a generator of its own."""


class Caller:
    """Make one for each batch, and change nothing that the loss can reach while it is in use.

    Attributes:
        private: Whether the loss's own generators are reseeded in secret, and what it reports is wanted.
        shares: Whether BatchNorm may couple the samples, each of which then gets its share of the batch's gradient.
        inspect: Gets the `Recording`, or on the loop the `Effects`, of each call that stands for a unit.
    """

    def __init__(self, objective: Objective, *, private: bool = False, shares: bool = False) -> None:
        self.objective, self.private, self.shares = objective, private, shares
        self.parameters = objective.trainable()
        self.names = {id(parameter): name for name, parameter in self.parameters.items()}
        self.devices = {parameter.device for parameter in self.parameters.values()}
        self.device = next(iter(self.parameters.values())).device
        self.has_hooks = not private and any(map(_torch.has_gradient_hooks, self.parameters.values()))
        self.state = State(_roots(objective), objective.data, secret=private)
        self.inspect: Callable[[Any], None] = lambda call: None
        self.changed = False
        """Whether any call has changed anything."""

    @contextmanager
    def calling(
        self, *, real: bool = False, watched: bool = False, placeholder: Callable[[], Any] | None = None
    ) -> Iterator[Effects]:
        """One call. Unless it is on a `real` sample, the global generators are put back too."""
        effects = Effects()
        metrics = partial(metrics_by_sample, placeholder=placeholder) if self.private or watched else None
        generators = None if real else GeneratorStates(self.devices)
        try:
            with (
                self.state.call(watched=watched, real=real, metrics=metrics) as effects.changes,
                reports(wanted=self.private) as effects.reported,
                torch.set_grad_enabled(True),
            ):
                torch.clear_autocast_cache()  # A kept cast would hide its weight.
                yield effects
        finally:
            torch.clear_autocast_cache()
            if generators is not None:
                effects.drew = generators.restore() or self.state.drew
        self.changed |= bool(effects.changes) or self.state.drew
        if self.private and effects.changes:
            effects.reported.update(stored_scalars(effects.changes, self.state.name))

    def collate(self, samples: list[Any], *, real: bool = False) -> Any:
        with self.calling(real=real):
            return collate(self.objective.collate_fn, samples)


def uncompiled() -> AbstractContextManager[Any]:
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in modules else nullcontext()


def start_lazy_layers(objective: Objective, make_batch: Callable[[], Any], rows: int) -> None:
    """Give lazy layers their first weights, in a call that changes nothing else."""
    layers = ModelIndex.of(objective.model).modules.values()
    if lazy := [each for each in layers if isinstance(each, LazyModuleMixin) and each.has_uninitialized_params()]:
        with State(_roots(objective), [*objective.data, *lazy]).call(), torch.enable_grad():
            objective.evaluate(make_batch(), rows)


def _roots(objective: Objective) -> list[Any]:
    return [objective.model, objective.collate_fn, objective.loss, *objective.roots]
