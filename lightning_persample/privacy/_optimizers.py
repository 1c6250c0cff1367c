"""Keeping the data out of optimizers and schedulers, by any way but the noisy gradient."""

import gc
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_persample._torch import version_of
from lightning_persample.model._stand_in import original
from lightning_persample.privacy._errors import refuse, some

_CHANGED = (
    "is changed inside training_step or the loss function. That runs once for each micro-batch and never on an empty "
    "draw, so the learning rate and the optimizer's state would reveal the draw. Make the change between steps: with "
    'a scheduler of "interval": "step", in on_train_batch_start, or after draw.backward.'
)


def find_optimizers(model: nn.Module) -> list[Any]:
    """The optimizers that hold parameters of `model`, and their schedulers, among all objects of the process.

    A plain loop never hands them over. The search takes some hundredths of a second, so keep its result.
    """
    own = set(map(original, model.parameters()))
    kinds = {*_family(Optimizer), *_family(LRScheduler)}
    found = [each for each in gc.get_objects() if type(each) in kinds]
    optimizers = [each for each in found if isinstance(each, Optimizer) and not own.isdisjoint(_parameters(each))]
    schedulers = (each for each in found if isinstance(each, LRScheduler))
    return optimizers + [each for each in schedulers if vars(each).get("optimizer") in optimizers]


def _family(kind: type[object]) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _family(subclass)


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"])


def warn_of_unheld(trainable: Mapping[str, nn.Parameter], optimizers: Iterable[Any]) -> None:
    held = {parameter for optimizer in optimizers for parameter in _parameters(optimizer)}
    if held and (names := [name for name, parameter in trainable.items() if parameter not in held]):
        warnings.warn(
            f"No optimizer holds the trainable {some(names)}. Their gradients use up part of max_grad_norm, and "
            "train nothing. Call requires_grad_(False) on them, or give them to an optimizer.",
            stacklevel=2,
        )


@contextmanager
def optimizers_unchanged(optimizers: Sequence[Any], parameters: Iterable[Tensor]) -> Iterator[None]:
    """Put back and refuse what this block changes in these optimizers and schedulers.

    A step of any optimizer that holds one of `parameters` is refused before it is taken.
    """

    def before_step(optimizer: Optimizer, *_: Any) -> None:
        if not set(parameters).isdisjoint(_parameters(optimizer)):
            refuse([f"The optimizer {type(optimizer).__name__} {_CHANGED}"])

    kept = [(owner, _Kept(owner)) for owner in optimizers]
    hook = register_optimizer_step_pre_hook(before_step)
    try:
        yield
    finally:
        hook.remove()
        # This outranks an error in the block, which a scheduler that was stepped too often may have caused.
        refuse([f"The state of {type(owner).__name__} {_CHANGED}" for owner, state in kept if state.put_back()])


class _Kept:
    """An optimizer's settings and state, or a scheduler's attributes. Only the settings' tensors are copied."""

    def __init__(self, owner: Any) -> None:
        self._state: dict[Any, Any] = getattr(owner, "state", {}) if hasattr(owner, "param_groups") else {}
        settings: list[dict[Any, Any]] = getattr(owner, "param_groups", None) or [vars(owner)]
        tables = [*settings, self._state, *(entry for entry in self._state.values() if isinstance(entry, dict))]
        self._tables = [(table, dict(table)) for table in tables]
        tensors = (value for table in settings for value in table.values() if isinstance(value, Tensor))
        self._settings = [(tensor, version_of(tensor), tensor.clone()) for tensor in tensors]
        self._written = self._versions()

    def _versions(self) -> list[int]:
        entries = (entry for entry in self._state.values() if isinstance(entry, dict))
        return [version_of(value) for entry in entries for value in entry.values() if isinstance(value, Tensor)]

    def put_back(self) -> bool:
        """Returns whether anything had changed."""
        changed = False
        for table, before in self._tables:
            # Reading an optimizer's state adds an empty entry.
            added = [key for key in table.keys() - before.keys() if not _equal(table[key], {})]
            if added or not all(key in table and _equal(table[key], value) for key, value in before.items()):
                changed = True
                table.clear()
                table.update(before)
        for tensor, count, values in self._settings:
            if version_of(tensor) != count:
                changed = True
                tensor.detach().copy_(values)
        if self._versions() != self._written:
            # A copy at every step would double the optimizer's memory, so moments that were written to start afresh.
            changed = True
            self._state.clear()
        return changed


def _equal(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, dict) and isinstance(other, dict):
        return not one and not other
    return isinstance(one, (int, float, str)) and type(one) is type(other) and one == other
