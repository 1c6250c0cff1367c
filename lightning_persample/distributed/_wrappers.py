"""Seeing through what users wrap round a model or a loader for distributed training."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import singledispatch
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from lightning_persample._patch import patch_method

_LOADER_OPTIONS = (
    *("collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("num_workers", "prefetch_factor", "persistent_workers"),
)


def _forward_alone(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    return wrapper.module(*args, **kwargs)


# Each is a class, a method and what stands in for it. The plugin adds Fabric's.
BYPASSES: list[tuple[type, str, Callable[..., Any]]] = [(DistributedDataParallel, "forward", _forward_alone)]


@contextmanager
def bypassing_wrappers() -> Iterator[None]:
    """Keep a model's wrappers from waiting for other ranks, and from expecting an ordinary backward pass."""
    with ExitStack() as stack:
        for bypass in BYPASSES:
            stack.enter_context(patch_method(*bypass))
        yield


@singledispatch
def unwrapped_loader(loader: Any) -> Any:
    """The DataLoader inside Accelerate's wrapper, or one of a registered type. The plugin registers Fabric's."""
    accelerate = sys.modules.get("accelerate.data_loader")
    if accelerate is None or type(loader) not in (accelerate.DataLoaderShard, accelerate.DataLoaderDispatcher):
        return loader
    batches, ranks = loader.batch_sampler, 1
    if isinstance(batches, accelerate.BatchSamplerShard):  # Every rank draws from the whole dataset.
        batches, ranks = batches.batch_sampler, batches.num_processes if batches.split_batches else 1
    elif type(loader) is accelerate.DataLoaderDispatcher and loader.split_batches:
        ranks = loader.state.num_processes
    if type(batches) is not BatchSampler:
        return loader.base_dataloader  # It is refused for what it is.
    sampler: Any = batches.sampler
    if type(sampler) is accelerate.SeedableRandomSampler:
        sampler = RandomSampler(sampler.data_source)
    batches = BatchSampler(sampler, max(batches.batch_size // ranks, 1), batches.drop_last)
    return DataLoader(
        loader.dataset, batch_sampler=batches, **{name: getattr(loader, name) for name in _LOADER_OPTIONS}
    )
