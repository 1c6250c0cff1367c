"""The optimizers of a private model: which parameters they hold, and that none steps inside the loss."""

import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_persample.privacy._errors import refuse, some


class SteppedOptimizers:
    """Calling it gives the optimizers that have stepped since it was made. A plain loop never hands them over."""

    def __init__(self) -> None:
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        weakref.finalize(self, register_optimizer_step_pre_hook(partial(_note, self._seen)).remove)

    def __call__(self) -> list[Any]:
        return list(self._seen)


def _note(seen: Any, optimizer: Optimizer, *_: Any) -> None:
    seen.add(optimizer)


def held_by(optimizers: Iterable[Any]) -> set[Tensor]:
    groups = (group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ()))
    return {parameter for group in groups for parameter in group["params"]}


def warn_of_unheld(trainable: Mapping[str, nn.Parameter], held: set[Tensor], consequence: str) -> None:
    if names := [name for name, parameter in trainable.items() if parameter not in held]:
        warnings.warn(
            f"No optimizer holds the trainable {some(names)}. {consequence} Call requires_grad_(False) on them, or "
            "give them to an optimizer.",
            stacklevel=2,
        )


@contextmanager
def without_optimizer_steps(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Refuse the step of any optimizer that holds one of `parameters`, before it is taken."""

    def before_step(optimizer: Optimizer, *_: Any) -> None:
        if not held_by([optimizer]).isdisjoint(parameters):
            refuse(
                [
                    f"The optimizer {type(optimizer).__name__} is stepped inside training_step or the loss function, "
                    "where there is no private gradient yet. Step it between steps, as after draw.backward."
                ]
            )

    hook = register_optimizer_step_pre_hook(before_step)
    try:
        yield
    finally:
        hook.remove()
