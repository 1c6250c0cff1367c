"""A tensor that holds no values, and fetches them whenever an operator reads it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lightning_persample import _torch

_WRITTEN = (
    "or a cast of it is changed in place by the loss. Work on a clone() of it, or change it between steps, as in "
    "on_train_batch_end"
)


@dataclass
class Source:
    """Where the values of a stand-in, and of its views, come from.

    Attributes:
        fetch: Returns the values, which must not be changed and may be dropped at once.
        refuse: Raises, given what was done to the weight that cannot be.
        parameter: The parameter that is stood in for, unless this is a cast of it.
    """

    fetch: Callable[[], Tensor]
    refuse: Callable[[str], NoReturn]
    parameter: nn.Parameter | None = None


class StandIn(Tensor):
    """Takes the place of a weight that is too large to keep whole.

    Its views and its casts are stand-ins too. So an autograd graph saves no copy of the weight, and any of its nodes
    can run at any time: in a backward pass, in a recomputed block or by hand. None of them can be written to.
    """

    source: Source
    _like: Tensor

    @staticmethod
    def __new__(cls, source: Source, like: Tensor, device: torch.device) -> "StandIn":
        """`like` is a tensor on the meta device, which gives the dtype and the place within the source's values."""
        tensor = _torch.hollow_tensor(cls, like, device)
        tensor.source, tensor._like = source, like
        return tensor

    def __init__(self, source: Source, like: Tensor, device: torch.device) -> None:
        pass

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"StandIn(shape={list(self.shape)}, dtype={self.dtype})"

    def full_tensor(self) -> Tensor:
        """For code that was written for a `DTensor`."""
        return self

    def tolist(self) -> Any:
        return self.clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def data_ptr(self) -> NoReturn:
        self.source.refuse("is handed to a kernel by its address. Use torch's own operators on it")

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with _torch.without_function_modes():
            if args and isinstance(args[0], cls):
                result = args[0]._without_values(func, args[1:], kwargs)
                if result is not NotImplemented:
                    return result
            for target in _torch.written_tensors(func, args, kwargs):
                if isinstance(target, cls):
                    target.source.refuse(_WRITTEN)
            return func(*_fetched(args), **{name: _fetched(value) for name, value in kwargs.items()})

    def _without_values(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operator that need not read this tensor yet, or else `NotImplemented`."""
        name, like, device = _torch.operation_name(func), self._like, self.device
        if func.is_view:
            if (result := func.decompose(self, *args, **kwargs)) is not NotImplemented:
                return result
            with torch.inference_mode(self.is_inference()):  # A view is of its base's kind, wherever it is taken.
                views = func(like, *args, **kwargs)
                if not isinstance(views, Tensor):
                    return [StandIn(self.source, view, device) for view in views]
                return StandIn(self.source, views, device) if views.dtype == like.dtype else NotImplemented
        if name == "_to_copy" and kwargs.get("device") in (None, device):
            cast, plain = func(like, **kwargs | {"device": like.device}), StandIn(self.source, like, device)
            return StandIn(Source(lambda: func(plain._values(), **kwargs), self.source.refuse), cast, device)
        if name.startswith("new_") or name.endswith("_like"):
            return func(torch.empty((), dtype=like.dtype, device=device).expand(like.shape), *args, **kwargs)
        return NotImplemented

    def _values(self) -> Tensor:
        values, like = self.source.fetch(), self._like
        return values.as_strided(like.shape, like.stride(), values.storage_offset() + like.storage_offset())


def _fetched(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return [_fetched(each) for each in value]
    return value._values() if isinstance(value, StandIn) else value


def original(parameter: Tensor) -> Tensor:
    """The parameter as an optimizer holds it."""
    stood_for = parameter.source.parameter if isinstance(parameter, StandIn) else None
    return parameter if stood_for is None else stood_for
