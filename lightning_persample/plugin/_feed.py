"""Putting logical batches behind a Lightning loop, while it and the user still see ordinary loaders and batches."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from lightning_persample._twins import from_other_package, on_twin, twin_for, twins
from lightning_persample.data._loader import OpenLoader, why_closed
from lightning_persample.data._logical_batch import LogicalBatch, placeholder
from lightning_persample.plugin import _patches

Opener = Callable[[Any, Any], OpenLoader]
"""From a loader as the user gave it, and as Lightning prepared it, to its opened form."""
Show = Callable[[LogicalBatch, OpenLoader], Any]
"""From a logical batch and its loader to what Lightning gets."""


def first_micro_batch(logical: LogicalBatch, source: OpenLoader) -> Any:
    return logical.micros[0].batch if logical.micros else placeholder(source.collate_fn, source.example)


class Feed(CombinedLoader):
    """Yields the first micro-batch of each logical batch, and keeps the whole in :attr:`current`.

    The loaders are opened only for the loop's own iteration. So Lightning prepares them as always (distributed
    samplers, worker seeds, prediction indices), and ``trainer.train_dataloader`` yields what the user expects.
    """

    leads_to = ("iterables",)  # for the state that a step can reach

    def __init__(
        self, loaders: Any, mode: Any, opener: Callable[[Any, Any], Any], show: Show = first_micro_batch
    ) -> None:
        super().__init__(loaders, mode)
        self._given = list(self.flattened)
        self._kind, self._opener, self._show = mode, opener, show
        self._opened: list[Any] = []
        self._fetched: deque[tuple[LogicalBatch | None, int]] = deque()
        self._ahead = 0

    @classmethod
    def of(cls, trainer: Trainer, *arguments: Any) -> "Feed":
        """A feed that ``trainer`` takes for a ``CombinedLoader`` of its own package."""
        return (on_twin(cls, CombinedLoader) if from_other_package(trainer) else cls)(*arguments)

    @property
    def current(self) -> LogicalBatch | None:
        """What is behind the batch that the loop is working on; None if its loader could not be opened."""
        return self._fetched[0][0] if self._fetched else None

    @property
    def loader_index(self) -> int:
        return self._fetched[0][1]

    @property
    def source(self) -> OpenLoader:
        """The opened loader that :attr:`current` came from."""
        return self._opened[self.loader_index]

    def __iter__(self) -> "Feed":
        prepared = self.flattened
        self._opened = self._opened or [self._opener(*pair) for pair in zip(self._given, prepared, strict=True)]
        self.flattened = self._opened
        try:
            super().__iter__()
        finally:
            self.flattened = prepared
        self._fetched.clear()
        # Lightning reads one batch ahead when it cannot tell the last batch by its number.
        self._ahead = int(sized_len(self) is None)
        return self

    def __next__(self) -> tuple[Any, int, int]:
        if len(self._fetched) > self._ahead:
            self._fetched.popleft()
        batch, batch_index, loader_index = super().__next__()
        logical = batch if isinstance(batch, LogicalBatch) else None
        self._fetched.append((logical, loader_index))
        if logical is not None:
            batch = self._show(logical, self._opened[loader_index])
        return batch, batch_index, loader_index

    def __reduce__(self) -> tuple[Any, ...]:
        # A Trainer keeps its loaders after a run, and must stay as picklable as they are.
        return twin_for(self, CombinedLoader), (self.iterables, self._kind)

    def reset(self) -> None:
        super().reset()
        self.close()

    def close(self) -> None:
        """End the workers of the loaders that were opened."""
        for opened in self._opened:
            if isinstance(opened, OpenLoader):
                opened.close()
        self._opened = []
        self._fetched.clear()


class Intake:
    """Follows one loop's loaders through reloads, and opens those that can be opened."""

    def __init__(self, trainer: Trainer, stage: str, hook: str, opener: Opener) -> None:
        self._trainer, self._stage, self._hook, self._opener = trainer, stage, hook, opener
        self.feed: Feed | None = None
        self._closed = "the training data has not been loaded yet"

    @property
    def current(self) -> LogicalBatch | None:
        return None if self.feed is None else self.feed.current

    @property
    def unavailable(self) -> str:
        """Why :attr:`current` is None during a training batch."""
        return self._closed if self.feed is None else self.feed.source.why_stacked

    def attached(self) -> AbstractContextManager[None]:
        return _patches.intercept_loaders(self._trainer, self._stage, self._load)

    def _load(self, request: Callable[[], Any]) -> Any:
        loaders, training = request(), self._stage == "train"
        if self.feed is not None:
            self.feed.close()
        self.feed = None
        if takes_iterator(self._trainer, self._hook):
            self._closed = f"{self._hook} takes dataloader_iter"
        elif (training or isinstance(loaders, twins(CombinedLoader))) and (reason := why_closed(loaders)):
            self._closed = reason
        else:
            self.feed = Feed.of(self._trainer, loaders, "max_size_cycle" if training else "sequential", self._open)
        return loaders if self.feed is None else self.feed

    def _open(self, given: Any, prepared: Any) -> Any:
        return prepared if why_closed(prepared) else self._opener(given, prepared)


def takes_iterator(trainer: Trainer, hook: str) -> bool:
    """Whether the module's step fetches its own batches."""
    return is_param_in_hook_signature(getattr(trainer.lightning_module, hook), "dataloader_iter", explicit=True)
