"""Keeps the data out of the model's state by any way but the noisy gradient."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from lightning_persample.data._micro_batches import collate
from lightning_persample.data._samples import copied
from lightning_persample.gradients._errors import SamplesMixError
from lightning_persample.gradients._loop import loss_alone
from lightning_persample.gradients._objective import dry_run
from lightning_persample.gradients._runner import Runner
from lightning_persample.gradients.graph._forward import uncompiled
from lightning_persample.model._held import Changes, HeldState, Place, WriteWatch, same, take_ownership
from lightning_persample.model._snapshot import untouched
from lightning_persample.privacy._errors import refuse
from lightning_persample.privacy._random import Randomness

_FROM_DATA = (
    "is changed by the forward pass in a way that depends on the data, and would reveal it without noise. "
    "Remove the update, make it from public data before the fit, or put the module in eval mode if that stops it."
)
_LATE = (
    "is changed by the forward pass from the weights alone, but was not when the fit began. An empty draw runs no "
    "forward pass, so the step at which the change starts would reveal the draw. Make it in on_train_batch_end."
)
_REMEMBERS = (
    "gives a sample a loss that depends on the samples before it, so one item can move the gradients of many. It keeps "
    "something between calls of training_step: a queue, a hidden state, a running statistic or a random generator of "
    "its own. Compute the loss from the batch and the weights alone, and draw from the global generators."
)
_ROUNDING = 1e-6
_REHEARSALS = 3  # One set of dropout masks can hide what is remembered.
_TOGGLED = (
    "is frozen or thawed in the middle of a step, after the step's noise was drawn. "
    "Set requires_grad between optimizer steps, as in on_train_epoch_start, and not in training_step."
)


def state_problems(model: nn.Module) -> list[str]:
    """The layers that are known by their type to break the guarantee, each with its path and the fix."""
    return [f"{_name(path, module)} {fault}" for path, module in model.named_modules() if (fault := _fault(module))]


def _fault(module: nn.Module) -> str | None:
    if isinstance(module, _BatchNorm) and module.training:
        return (
            "is BatchNorm in training mode, which mixes the samples of a batch even when its weights are frozen. "
            "Call lightning_persample.replace_batch_norm(model), or keep the layer in eval mode."
        )
    if isinstance(module, _BatchNorm) and module.running_mean is None:
        return (
            "is BatchNorm without running statistics, which mixes the samples of a batch even in eval mode. "
            "Call lightning_persample.replace_batch_norm(model)."
        )
    if isinstance(module, _InstanceNorm) and module.training and module.track_running_stats:
        return "keeps running statistics of the data, without noise. Build it with track_running_stats=False."
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        return f"has max_norm={module.max_norm}, which rescales just the rows that the data uses. Set max_norm=None."
    if any(p is not None and p.requires_grad and p.is_complex() for p in module._parameters.values()):
        return "has a complex parameter, for which no noise is defined here. Store it with torch.view_as_real."
    return None


def _name(path: str, module: nn.Module) -> str:
    return f"'{path}' ({type(module).__name__})" if path else f"The model ({type(module).__name__})"


class StateGuard:
    """Undoes whatever a forward pass on drawn samples writes to a parameter or buffer.

    Some writes follow from the weights alone: spectral norm, a clamp on a weight. Those are found by rehearsing the
    forward pass on two fixed items. What both items lead to cannot depend on either, so that is applied, once a step
    and whatever was drawn. Any other change is refused.
    """

    def __init__(self, runner: Runner, samples: Sequence[Any]) -> None:
        self._runner = runner
        self._model = runner.objective.model
        self._items = [samples[0], *samples[1:][-1:]]
        self._stateful: set[nn.Module] = set()
        self._modes: list[bool] = []
        self._writes = False
        self._due: Changes | None = None

    def begin_fit(self, samples: Sequence[Any]) -> None:
        """Run the engine's first check under guard, then look for state that comes from the data."""
        refuse(state_problems(self._model))
        take_ownership(self._model)
        try:
            self._check(samples)
        except SamplesMixError:
            self.begin_step()  # where such state is what mixes the samples, this names it
            raise
        self.begin_step()
        # Where two runs of one order differ, the arithmetic is not repeatable and a difference shows nothing.
        for attempt in range(_REHEARSALS):
            first, second = (self._loss_after(item, attempt) for item in (self._items[0], self._items[-1]))
            if abs(first - second) > _ROUNDING * abs(first):
                again = [self._loss_after(item, attempt) for item in (self._items[0], self._items[-1])]
                refuse([f"{type(self._model).__name__} {_REMEMBERS}"] if again == [first, second] else [])

    def _check(self, samples: Sequence[Any]) -> None:
        with self.holding() as held:
            self._runner.check(samples)
            _, toggled = held.undo()
        # A forward pass that freezes a layer from its first call has done so before any draw.
        for parameter in {getattr(module, name) for module, name in toggled}:
            parameter.requires_grad_(not parameter.requires_grad)

    def _loss_after(self, earlier: Any, attempt: int) -> float:
        """The second item's loss just after `earlier` was run, with only parameters and buffers put back between."""
        device = next((parameter.device for parameter in self._model.parameters()), None)
        with untouched(self._model):
            for item in earlier, self._items[-1]:
                Randomness(seed=0, rank=0).reseed_secretly("rehearsal", attempt, device)
                with self.holding():
                    loss = self._loss(item)
        return 0.0 if loss is None else float(loss.detach().sum())

    def _loss(self, item: Any, copies: int = 1) -> torch.Tensor | None:
        objective = self._runner.objective
        with dry_run(), uncompiled(), torch.enable_grad():
            if copies == 1:
                return loss_alone(objective, copied(item))
            batch = collate(objective.collate_fn, [copied(item) for _ in range(copies)])
            return objective.evaluate(batch, copies)

    def begin_step(self) -> None:
        refuse(state_problems(self._model))
        self._due = None
        modes = [module.training for module in self._model.modules()]
        if modes != self._modes:
            self._due, self._modes = self._rehearse(), modes

    @contextmanager
    def holding(self) -> Iterator[HeldState]:
        """Whatever is written in this block is undone when it ends, by an error too."""
        held = HeldState(self._model, self._stateful)
        try:
            yield held
        finally:
            held.undo()

    def verify(self, held: HeldState) -> None:
        """Undo what was written since `held`, and refuse unless it follows from the weights alone."""
        changes, toggled = held.undo()
        if changes or toggled:
            # Without earlier writes nothing is due, and the rehearsal only finds the cause.
            late = not self._writes
            due = self._rehearse() if late else self._changes_due()
            self._refuse([at for at, value in changes.items() if at not in due or not same(value, due[at])], toggled)
            self._refuse(changes if late else [], [], _LATE)

    def verify_trainable(self, now: list[str], noised: Mapping[str, nn.Parameter]) -> None:
        refuse([f"'{name}' {_TOGGLED}" for name in now if name not in noised])

    def end_step(self) -> None:
        for (module, name), value in self._changes_due().items():
            present = getattr(module, name, None)
            if (
                value is not None
                and present is not None
                and (present.shape, present.dtype) == (value.shape, value.dtype)
            ):
                present.detach().copy_(value)
            elif name in module._parameters:
                self._refuse([(module, name)], [])
            else:
                setattr(module, name, value)

    def _changes_due(self) -> Changes:
        if self._due is None:
            self._due = self._rehearse() if self._writes else {}
        return self._due

    def _rehearse(self) -> Changes:
        # Two copies of the second item, where the model takes batches, show state that counts the samples.
        copies = 1 if self._runner.method == "loop" else 2
        outcomes = []
        for item, count in (self._items[0], 1), (self._items[-1], copies):
            with untouched(self._model), self.holding() as held:
                with nullcontext() if self._writes else WriteWatch(held) as watch:
                    self._loss(item, count)
                written = watch is None or watch.written or held.moved()
                changes, toggled = held.undo()
            self._refuse([], toggled)
            self._writes |= written or bool(changes)
            self._stateful.update(module for module, _ in changes)
            outcomes.append(changes)
        first, second = outcomes
        agreed = {at for at in first.keys() & second.keys() if same(first[at], second[at]) and len(self._items) > 1}
        self._refuse([at for at in first | second if at not in agreed], [])
        return first

    def _refuse(self, written: Iterable[Place], toggled: Iterable[Place], cause: str = _FROM_DATA) -> None:
        faults = [(*at, cause) for at in written] + [(*at, _TOGGLED) for at in toggled]
        paths = {module: f"{path}." if path else "" for path, module in self._model.named_modules()} if faults else {}
        refuse([f"'{paths[module]}{name}' (in {type(module).__name__}) {fault}" for module, name, fault in faults])
