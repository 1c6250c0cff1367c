"""What is differentiated: a model, a collate function and a loss."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lightning_persample.model._index import ModelIndex

LOSS = ("returned", "loss")
"""The key under which each call reports its loss."""

_REPORTED: ContextVar[dict[Hashable, Any] | None] = ContextVar("reported", default=None)


def report(key: Hashable, value: Any) -> None:
    """Within a call of the loss: give a number or a tensor that is wanted for each sample, such as a logged one."""
    if (reported := _REPORTED.get()) is not None:
        reported[key] = value.detach().clone() if isinstance(value, Tensor) else value


@contextmanager
def reports(*, wanted: bool) -> Iterator[dict[Hashable, Any]]:
    """What is reported in this block, by key."""
    reported: dict[Hashable, Any] = {}
    token = _REPORTED.set(reported if wanted else None)
    try:
        yield reported
    finally:
        _REPORTED.reset(token)


@dataclass(frozen=True)
class Objective:
    """A unit's gradient is that of `loss(collate_fn(rows))`, which is a scalar, one loss a row, or `None` for zero."""

    model: nn.Module
    collate_fn: Callable[[list[Any]], Any]
    loss: Callable[[Any], Tensor | None]
    roots: tuple[Any, ...] = ()
    """The user's functions and objects that `loss` uses, where it does not lead to them itself."""
    data: tuple[Any, ...] = ()
    """Datasets, which may keep a cache, and so are not put back."""
    scale: float = 1.0
    """What the loss is multiplied by for the backward pass, so that small float16 gradients do not round to zero."""

    def trainable(self) -> dict[str, nn.Parameter]:
        """The parameters that require a gradient now, by name."""
        found = ModelIndex.of(self.model).trainable
        if not found:
            raise ValueError(
                f"{type(self.model).__name__} has no trainable parameter. Call requires_grad_() on those to train."
            )
        return found

    def evaluate(self, batch: Any, rows: int) -> Tensor | None:
        """The loss of a collated batch, as a scalar. Losses that come row by row are averaged."""
        loss = checked_loss(self.loss(batch), rows)
        if loss is not None:
            loss = loss.mean() if loss.ndim else loss
            report(LOSS, loss)
        return loss


def checked_loss(loss: Any, rows: int) -> Tensor | None:
    """What a loss function returned for `rows` rows, in the shape `[]` or `[rows]`."""
    if loss is None:
        return None
    if not isinstance(loss, Tensor):
        raise TypeError(f"The loss must be a tensor, found {loss.__class__.__name__}. Return the loss tensor itself.")
    if not loss.requires_grad:
        raise ValueError(
            "The loss is detached from the model's parameters. Compute it from the model's output, "
            "without .detach(), .item(), torch.tensor(...) or torch.no_grad()."
        )
    if loss.numel() == 1:
        return loss.reshape(()) if loss.ndim else loss
    if loss.numel() == len(loss) == rows:
        return loss.reshape(rows)
    raise ValueError(
        f"The loss has shape {list(loss.shape)} for a batch of {rows}. "
        f"Return a scalar, or one loss a sample, of shape [{rows}]."
    )
