"""How Poisson draws look to Lightning's loop and to the user's hooks."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.privacy._poisson_loader import PoissonLoader


class LoaderView:
    """What Lightning and the user see as the training loader: the user's own, with a private epoch's length.

    Not being a DataLoader, it gets no distributed sampler.
    """

    leads_to = ("_loader",)  # for the state that a step can reach

    def __init__(self, loader: DataLoader, length: int) -> None:
        self._loader, self._length = loader, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    # With these, Lightning does not warn that a resumed epoch may repeat data. Independent draws have no position.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class UntilUsed:
    """Offers a draw again until it has been used, as a step that optimizes by hand may do without it."""

    def __init__(self, loader: PoissonLoader, steps: Callable[[], int]) -> None:
        self._loader, self._steps = loader, steps

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[LogicalBatch]:
        batches, batch = iter(self._loader), None
        for _ in self._loader.batching.positions():
            if batch is None or batch.tag.step < self._steps():
                batch = next(batches)
            yield batch
