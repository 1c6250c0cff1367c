"""What is differentiated: a model, a collate function and a loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lightning_persample.model._index import ModelIndex

_DRY_RUN = ContextVar("dry_run", default=False)


@contextmanager
def dry_run() -> Iterator[None]:
    """Mark the calls of a loss in this block as extra ones, such as a check's."""
    token = _DRY_RUN.set(True)
    try:
        yield
    finally:
        _DRY_RUN.reset(token)


def is_dry_run() -> bool:
    """Whether the loss is being called again on samples that have their one real call elsewhere."""
    return _DRY_RUN.get()


@dataclass(frozen=True)
class Objective:
    """A sample's gradient is that of `loss(collate_fn([sample]), 1)`.

    `loss(batch, sample_count)` returns a scalar, one loss a sample, or `None` for zero. Each sample is in exactly one
    real call. The others are dry runs, and whatever they log should be dropped.
    """

    model: nn.Module
    collate_fn: Callable[[list[Any]], Any]
    loss: Callable[[Any, int], Tensor | None]

    def trainable(self) -> dict[str, nn.Parameter]:
        """The parameters that require a gradient now, by name."""
        found = ModelIndex.of(self.model).trainable
        if not found:
            raise ValueError(
                f"{type(self.model).__name__} has no trainable parameter. Call requires_grad_() on those to train."
            )
        return found

    def evaluate(self, batch: Any, count: int) -> Tensor | None:
        """The loss of a collated batch, of shape `[]` or `[count]`."""
        loss = self.loss(batch, count)
        if loss is None:
            return None
        if not isinstance(loss, Tensor):
            raise TypeError(f"The loss must be a tensor, found {type(loss).__name__}. Return the loss tensor itself.")
        if not loss.requires_grad:
            raise ValueError(
                "The loss is detached from the model's parameters. Compute it from the model's output, "
                "without .detach(), .item(), torch.tensor(...) or torch.no_grad()."
            )
        if loss.numel() == 1:
            return loss.reshape(()) if loss.ndim else loss
        if loss.numel() == len(loss) == count:
            return loss.reshape(count)
        raise ValueError(
            f"The loss has shape {list(loss.shape)} for a batch of {count}. "
            f"Return a scalar, or one loss a sample, of shape [{count}]."
        )
