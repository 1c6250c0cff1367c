"""Takes the loss out of a `training_step` that optimizes by hand, without letting it optimize."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_persample._patch import patch_attributes


class _Backward(BaseException):
    """Ends the step at its first backward. Not an Exception, so that the step's own handlers let it through."""

    def __init__(self, loss: Tensor) -> None:
        self.loss = loss


def first_backward_loss(module: LightningModule, run_step: Callable[[], object]) -> Tensor | None:
    """Runs the step up to its first backward and returns the loss given to it, or None if there is no backward.

    What follows that backward never runs, and before it optimizers, schedulers and `zero_grad` do nothing.
    """
    trainable = {parameter: parameter.requires_grad for parameter in module.parameters()}
    wrappers = module.optimizers()
    optimizers = [*(wrappers if isinstance(wrappers, list) else [wrappers]), *module.trainer.optimizers]
    with ExitStack() as stack:
        stack.enter_context(patch_attributes(module, manual_backward=_stop, zero_grad=_nothing))
        stack.enter_context(patch_attributes(torch.autograd, backward=_stop))  # for a plain loss.backward()
        for optimizer in optimizers:
            stack.enter_context(patch_attributes(optimizer, step=_only_closure, zero_grad=_nothing))
        for config in module.trainer.lr_scheduler_configs:
            stack.enter_context(patch_attributes(config.scheduler, step=_nothing))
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


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _only_closure(closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
    return closure() if closure else None
