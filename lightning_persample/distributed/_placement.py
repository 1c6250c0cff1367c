"""Where a model's weights, and so the sum of its gradients, live."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from torch import nn

from lightning_persample.distributed._ranks import Ranks
from lightning_persample.distributed._sum import FlatSum
from lightning_persample.model._sharding import fsdp_modules

T = TypeVar("T")


class Placement:
    """Every rank holds the whole model, so there is little to do. `Sharded` is the other kind."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks

    def settle(self) -> None:
        """Make the modules hold the parameters that the optimizer does."""

    def knows(self, sharded: list[nn.Parameter]) -> bool:
        """Whether the model's sharded parameters are still those that it had when this was made."""
        return not sharded

    def serving(self, work: Callable[[], T]) -> Callable[[], T]:
        """`work` as all ranks must call it together, if it runs the model or adds to a sum."""
        return work

    def readable(self) -> AbstractContextManager[None]:
        """Within that work: a block in which the model is an ordinary one, which this rank can run as it likes."""
        return nullcontext()

    def new_sum(self, parameters: Mapping[str, nn.Parameter], *, extra: int) -> FlatSum:
        return FlatSum(parameters, self._ranks, extra=extra)


def placement_of(model: nn.Module, ranks: Ranks, error: type[Exception]) -> Placement:
    """For a model with no `sharding_problems`. `error` is raised for what its loss must not do."""
    if not fsdp_modules(model):
        return Placement(ranks)
    from lightning_persample.distributed._sharded import Sharded  # DTensor is slow to import.

    return Sharded(model, ranks, error)
