"""Running a method on its owner's device."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

Method = TypeVar("Method", bound=Callable[..., Any])


def device_of(model: nn.Module) -> torch.device:
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if first is None else first.device


def with_multi_gpus(method: Method) -> Method:
    """Decorate ``method(self, model, ...)`` so that it runs on ``self.device``.

    The model goes there, with the tensors and modules among the arguments, however nested. Afterwards, also on
    an exception, each module returns to where it was. The results go to the model's device.
    """

    @functools.wraps(method)
    def on_own_device(self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        home = device_of(model)
        origins: dict[nn.Module, torch.device] = {}
        try:
            _move(model, self.device, origins)
            moved_args = [_move(value, self.device, origins) for value in args]
            moved_kwargs = {key: _move(value, self.device, origins) for key, value in kwargs.items()}
            return _move(method(self, model, *moved_args, **moved_kwargs), home, {})
        finally:
            for module, origin in origins.items():
                module.to(origin)

    return cast(Method, on_own_device)


def _move(value: Any, device: torch.device | str, origins: dict[nn.Module, torch.device]) -> Any:
    """``value`` on ``device``, noting in ``origins`` where each module came from."""
    copied = False

    def move(item: Tensor | nn.Module) -> Tensor | nn.Module:
        nonlocal copied
        if isinstance(item, nn.Module):
            origins.setdefault(item, device_of(item))
        moved = item.to(device)
        copied = copied or moved is not item
        return moved

    result = apply_to_collection(value, (Tensor, nn.Module), move, allow_frozen=True)
    # A container with nothing to replace stays the caller's own, so that the method can append to it.
    return result if copied else value
