"""Takes the loss out of a `training_step` that optimizes by hand, without letting it optimize."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_persample.plugin import _patches


class _Backward(BaseException):
    """Ends the step at its first backward. Not an Exception, so that the step's own handlers let it through."""

    def __init__(self, loss: Tensor) -> None:
        self.loss = loss


def first_backward_loss(module: LightningModule, run_step: Callable[[], object]) -> Tensor | None:
    """Runs the step up to its first backward and returns the loss given to it, or None if there is no backward.

    What follows that backward never runs, and before it optimizers, schedulers and `zero_grad` do nothing.
    """
    trainable = {parameter: parameter.requires_grad for parameter in module.parameters()}
    with _patches.stop_at_backward(module, _stop):
        try:
            run_step()
        except _Backward as backward:
            return backward.loss
        finally:
            for parameter, flag in trainable.items():  # toggle_optimizer was cut off from its untoggle
                parameter.requires_grad_(flag)
    return None


def _stop(loss: Tensor, *args: Any, **kwargs: Any) -> None:
    raise _Backward(loss)
