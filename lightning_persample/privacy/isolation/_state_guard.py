"""Keeps the data out of the model's state by any way but the noisy gradient."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from lightning_persample import _torch
from lightning_persample.data._micro_batches import collate
from lightning_persample.data._samples import copied
from lightning_persample.gradients._loop import loss_alone
from lightning_persample.gradients._objective import Objective, dry_run
from lightning_persample.gradients.graph._forward import uncompiled
from lightning_persample.model._held import Changes, HeldState, Place, WriteWatch, same
from lightning_persample.model._index import ModelIndex
from lightning_persample.model._snapshot import untouched
from lightning_persample.privacy._batch_norm import batch_norm_problems
from lightning_persample.privacy._errors import refuse

_FROM_DATA = (
    "is changed by the forward pass in a way that depends on the data, and would reveal it without noise. "
    "Remove the update, make it from public data before the fit, or put the module in eval mode if that stops it."
)
_LATE = (
    "is changed by the forward pass from the weights alone, but was not when the fit began. An empty draw runs no "
    "forward pass, so the step at which the change starts would reveal the draw. Make it in on_train_batch_end."
)
_TOGGLED = (
    "is frozen or thawed in the middle of a step, after the step's noise was drawn. "
    "Set requires_grad between optimizer steps, as in on_train_epoch_start, and not in training_step."
)


def state_problems(model: nn.Module) -> list[str]:
    """The layers that are known by their type to break the guarantee, each with its path and the fix."""
    modules = ModelIndex.of(model).modules.items()
    others = [f"{_name(path, module)} {fault}" for path, module in modules if (fault := _fault(module))]
    return batch_norm_problems(modules) + others


def _fault(module: nn.Module) -> str | None:
    if isinstance(module, _torch.InstanceNorm) and module.training and module.track_running_stats:
        return "keeps running statistics of the data, without noise. Build it with track_running_stats=False."
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        return f"has max_norm={module.max_norm}, which rescales just the rows that the data uses. Set max_norm=None."
    if any(p is not None and p.requires_grad and p.is_complex() for p in _torch.parameters_of(module).values()):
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

    def __init__(self, objective: Objective, samples: Sequence[Any]) -> None:
        self.objective = objective
        self._copies = 1
        self._model = objective.model
        self._items = [samples[0], *samples[1:][-1:]]
        self._stateful: set[nn.Module] = set()
        self._modes: list[bool] = []
        self._writes = False
        self._due: Changes | None = None

    def _loss(self, item: Any, copies: int = 1) -> torch.Tensor | None:
        with dry_run(), uncompiled(), torch.enable_grad():
            if copies == 1:
                return loss_alone(self.objective, copied(item))
            batch = collate(self.objective.collate_fn, [copied(item) for _ in range(copies)])
            return self.objective.evaluate(batch, copies)

    def rehearse_on_batches(self) -> None:
        """From now on run two copies of the second item, which shows state that counts the samples."""
        self._copies, self._modes = 2, []
        self.begin_step()

    def begin_step(self) -> None:
        refuse(state_problems(self._model))
        self._due = None
        modes = ModelIndex.of(self._model).modes
        if modes != self._modes:
            self._due, self._modes = self._rehearse(), modes

    @contextmanager
    def holding(self) -> Iterator[HeldState]:
        """Whatever is written in this block is undone when it ends, by an error too."""
        held = HeldState(self._model, self._stateful, share_buffers=bool(self._modes) and not self._writes)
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

    def end_step(self) -> None:
        for (module, name), value in self._changes_due().items():
            present = getattr(module, name, None)
            if (
                value is not None
                and present is not None
                and (present.shape, present.dtype) == (value.shape, value.dtype)
            ):
                present.detach().copy_(value)
            elif name in _torch.parameters_of(module):
                self._refuse([(module, name)], [])
            else:
                setattr(module, name, value)

    def _changes_due(self) -> Changes:
        if self._due is None:
            self._due = self._rehearse() if self._writes else {}
        return self._due

    def _rehearse(self) -> Changes:
        outcomes = []
        for item, count in (self._items[0], 1), (self._items[-1], self._copies):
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
