"""Opening a user's DataLoader: the same dataset, workers and collate, yielding logical batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from lightning_persample._torch import batches_of, end_workers
from lightning_persample.data._group_batches import spans_of
from lightning_persample.data._logical_batch import LogicalBatch
from lightning_persample.data._micro_batches import NOT_COLLATED, collate, stacks
from lightning_persample.data._transport import Packed, Packer

Split = Callable[..., list[list[int]]]
"""From samples, and from their request's ``sizes`` if it has any, to the positions of each micro-batch."""
CollateUnits = Callable[[list[Any], list[int] | None], tuple[list[list[int]], list[Any]]]
"""From samples, and their request's ``sizes``, to the positions of each unit and its collated batch."""
Guard = Callable[[Callable[[], Any], list[Any], Callable[[str], None]], Any]
"""Is given a function that fetches a request's samples, their indices and the request's ``prepare``, and runs both."""

_OPTIONS = (
    *("num_workers", "persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout", "in_order"),
    *("pin_memory", "pin_memory_device", "generator"),
)


@dataclass(frozen=True)
class Request:
    """One logical batch to fetch."""

    indices: list[Any]
    prepare: Callable[[str], None] | None = None
    """Runs before the phases ``"fetch"`` and ``"collate"``, in the process that fetches."""
    tag: Any = None
    sizes: list[int] | None = None
    """If the indices come group after group, the number in each group."""
    apart: bool = False
    """Whether the dataset must never be asked for two units at once, as it might pad one to the other."""


def why_closed(loader: Any) -> str | None:
    """Why the samples behind this loader's batches are out of reach, if they are."""
    name = type(loader).__name__
    if not isinstance(loader, DataLoader):
        return f"the training data is a {name}, not a single torch.utils.data.DataLoader"
    if any(getattr(type(loader), hook) is not getattr(DataLoader, hook) for hook in ("__iter__", "_get_iterator")):
        return f"the loader class {name} has its own way of iterating"
    if loader.batch_sampler is None:
        return "the loader has batch_size=None, so its items are whole batches"
    return None


class OpenLoader:
    """Iterates as ``loader`` would, or over ``requests``, and yields :class:`LogicalBatch`.

    Workers collate the micro-batches. Without workers only the first is collated here, and the others when their
    turn comes. ``keep_samples=False`` spares the workers from sending the uncollated samples too. With
    ``collate_units`` in place of ``split``, each micro-batch is one unit, and has no uncollated samples.
    """

    def __init__(
        self,
        loader: DataLoader,
        split: Split,
        requests: Iterable[Request] | None = None,
        *,
        keep_samples: bool = True,
        collate_units: CollateUnits | None = None,
        guard: Guard | None = None,
        **overrides: Any,
    ) -> None:
        self.loader = loader
        self.collate_fn: Callable[[list[Any]], Any] = loader.collate_fn
        self._assemble = _Assemble(self.collate_fn, split, loader.pin_memory, keep_samples, collate_units)
        self._requests = SampledRequests(loader) if requests is None else requests
        self._guard, self._overrides = guard or _unguarded, overrides

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[LogicalBatch]:
        # Not a generator: a DataLoader draws its workers' seed in iter(), and ordinary training must see it there.
        return map(_received, batches_of(self._inner))

    def close(self) -> None:
        """End any persistent workers. They are not the user's loader's, so nothing else would."""
        if (inner := vars(self).pop("_inner", None)) is not None:
            end_workers(inner)

    def fetch(self, indices: list[Any]) -> list[Any]:
        """Some uncollated items, from a worker if the dataset is used to one."""
        return self.fetch_each([Request(indices)])[0]

    def fetch_each(self, requests: Sequence[Request | Callable[[Any], Any]]) -> list[Any]:
        """The items of each request. A function in its place is called on the guard, in the process that fetches."""
        read = _Reader(self.loader.dataset, _Assemble(self.collate_fn, _no_groups, False, True), self._guard)
        options = self._options()
        options.update(num_workers=min(1, self.loader.num_workers), persistent_workers=False, pin_memory=False)
        loader = DataLoader(read, batch_size=None, sampler=requests, collate_fn=_same, **options)
        answers = map(_received, batches_of(loader))
        found = []
        for request, answer in zip(requests, list(answers), strict=True):
            if isinstance(request, Request) and not isinstance(answer, LogicalBatch):
                raise TypeError(f"Cannot fetch samples: {self.why_stacked}. Return a list, and stack it in collate_fn.")
            found.append(answer.samples if isinstance(request, Request) else answer)
        return found

    @property
    def why_stacked(self) -> str:
        """The reason why a batch came without its samples."""
        return f"{type(self.loader.dataset).__name__}.__getitems__ does not return a list with a sample for each index"

    @cached_property
    def example(self) -> Any:
        """An item from which to make placeholders."""
        return self.fetch([0])[0]

    @cached_property
    def _inner(self) -> DataLoader:
        loader = self.loader
        if isinstance(loader.dataset, IterableDataset):
            batching: dict[str, Any] = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
            return DataLoader(loader.dataset, collate_fn=self._assemble, **batching, **self._options())
        read = _Reader(loader.dataset, self._assemble, self._guard)
        return DataLoader(read, batch_size=None, sampler=self._requests, collate_fn=_same, **self._options())

    def _options(self) -> dict[str, Any]:
        options = {name: getattr(self.loader, name) for name in _OPTIONS}
        return options | {"worker_init_fn": partial(_start_worker, self.loader.worker_init_fn)} | self._overrides


@dataclass(frozen=True)
class SampledRequests:
    """The loader's own batches of indices, cut off after ``limit`` indices in an epoch."""

    loader: DataLoader
    limit: int | None = None

    def __iter__(self) -> Iterator[Request]:
        return self._requests(iter(self.loader.batch_sampler))  # type: ignore[arg-type]

    def _requests(self, batches: Iterator[Iterable[Any]]) -> Iterator[Request]:
        left = self.limit
        for batch in batches:
            indices = list(batch)[:left]
            left = None if left is None else left - len(indices)
            yield Request(indices)


@dataclass(frozen=True)
class _Assemble:
    collate_fn: Callable[[list[Any]], Any]
    split: Split
    pinned: bool
    keep_samples: bool
    collate_units: CollateUnits | None = None

    def __call__(self, samples: list[Any], request: Request | None = None) -> Any:
        indices, tag, sizes = (request.indices, request.tag, request.sizes) if request else (None, None, None)
        if self.collate_units is not None:
            (groups, batches), blanks = self.collate_units(samples, sizes), [None] * len(samples)
            if get_worker_info() is None:
                return LogicalBatch.of(indices, blanks, groups, batches, tag, sizes)
            packer = Packer()
            for each in blanks, *batches:
                packer.add(each)
            return _PackedBatch(packer.pack(), indices, groups, list(range(len(groups))), tag, sizes)
        groups = [] if not samples else self.split(samples) if sizes is None else self.split(samples, sizes)
        collated = partial(self._collate, samples)
        if get_worker_info() is None:
            batches = [collated(g) if self.pinned or n == 0 else NOT_COLLATED for n, g in enumerate(groups)]
            return LogicalBatch.of(indices, samples, groups, batches, tag, sizes)
        # Stacking a lone sample is only a copy, and sending both would double the memory that ragged samples take.
        spare = self.keep_samples and not self.pinned and stacks(self.collate_fn)
        sent = [n for n, g in enumerate(groups) if n == 0 or len(g) > 1 or not spare]
        packer = Packer()
        packer.add(samples if self.keep_samples else [None] * len(samples))
        for n in sent:
            packer.add(collated(groups[n]))
        return _PackedBatch(packer.pack(), indices, groups, sent, tag, sizes)

    def _collate(self, samples: list[Any], positions: list[int]) -> Any:
        return collate(self.collate_fn, [samples[i] for i in positions])


@dataclass
class _PackedBatch:
    """A logical batch on its way from a worker."""

    packed: Packed
    indices: list[Any] | None
    groups: list[list[int]]
    collated: list[int]
    tag: Any
    sizes: list[int] | None

    def open(self) -> LogicalBatch:
        samples, *batches = self.packed.unpack()
        by_group = dict(zip(self.collated, batches, strict=True))
        batches = [by_group.get(n, NOT_COLLATED) for n in range(len(self.groups))]
        return LogicalBatch.of(self.indices, samples, self.groups, batches, self.tag, self.sizes)

    def pin_memory(self) -> LogicalBatch:
        return self.open().pin_memory()


@dataclass(frozen=True)
class _Reader(Dataset):
    dataset: Any
    assemble: _Assemble
    guard: Guard

    def __getitem__(self, request: Request | Callable[[Any], Any]) -> Any:
        if not isinstance(request, Request):
            return request(self.guard)
        samples = self.guard(partial(self._samples, request), request.indices, request.prepare or _same)
        if not isinstance(samples, list) or len(samples) != len(request.indices):
            # The dataset stacks its own batches, so there are no samples to keep.
            return self.assemble.collate_fn(samples)
        return self.assemble(samples, request)

    def _samples(self, request: Request) -> Any:
        if not (request.indices and getattr(self.dataset, "__getitems__", None)):
            return [self.dataset[index] for index in request.indices]
        if not request.apart:
            return self.dataset.__getitems__(request.indices)
        samples: list[Any] = []
        for span in spans_of(request.sizes or [1] * len(request.indices)):
            rows = self.dataset.__getitems__(request.indices[span.start : span.stop])
            if not isinstance(rows, list) or len(rows) != len(span):
                return rows
            samples += rows
        return samples


def _unguarded(read: Callable[[], Any], indices: list[Any], prepare: Callable[[str], None]) -> Any:
    prepare("fetch")
    samples = read()
    prepare("collate")  # The dataset may have seeded the generators.
    return samples


def _start_worker(user_init: Callable[[int], None] | None, worker_id: int) -> None:
    info: Any = get_worker_info()
    if isinstance(info.dataset, _Reader):
        # A worker_init_fn expects to find the user's own dataset there.
        object.__setattr__(info, "dataset", info.dataset.dataset)
    if user_init is not None:
        user_init(worker_id)


def _received(batch: Any) -> Any:
    return batch.open() if isinstance(batch, _PackedBatch) else batch


def _same(batch: Any) -> Any:
    return batch


def _no_groups(samples: list[Any]) -> list[list[int]]:
    return []
