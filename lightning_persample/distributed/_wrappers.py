"""Seeing through what users wrap round a model or a loader for distributed training."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import singledispatch
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_persample._patch import patch_method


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
    """The DataLoader inside a wrapper of a registered type. The plugin registers Fabric's."""
    return loader
