"""Changes to the arguments of a kernel that runs on a made-up sample. The tape holds the call as it was made."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_persample import _torch

aten = torch.ops.aten


def _below(index: Tensor, bound: int, *, signed: bool = False) -> Tensor:
    return index.clamp(-bound if signed else 0, max(bound - 1, 0))


def _along_an_axis(table: Tensor, axis: int, index: Tensor, *rest: Any) -> tuple[Any, ...]:
    return table, axis, _below(index, table.shape[axis] if table.ndim else 1), *rest


def _class_of(scores: Tensor, target: Tensor, ignored: int) -> Tensor:
    return torch.where(target == ignored, target, _below(target, scores.shape[min(1, scores.ndim - 1)]))


def _advanced(table: Tensor, indices: list[Tensor | None], *rest: Any) -> tuple[Any, ...]:
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        return table, indices, *rest
    bounded = [i if i is None else _below(i, n, signed=True) for i, n in zip(indices, table.shape, strict=False)]
    return table, bounded, *rest


_IN_RANGE: dict[str, Callable[..., tuple[Any, ...]]] = {
    "embedding": lambda table, ids, *rest: (table, _below(ids, len(table)), *rest),
    "embedding_dense_backward": lambda grad, ids, count, *rest: (grad, _below(ids, count), count, *rest),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), lambda x, y, *r: (x, _class_of(x, y, r[2]), *r)),
    **dict.fromkeys(
        ("nll_loss_backward", "nll_loss2d_backward"), lambda g, x, y, *r: (g, x, _class_of(x, y, r[2]), *r)
    ),
    **dict.fromkeys(("index", "index_put", "_index_put_impl"), _advanced),
    **dict.fromkeys(
        "gather scatter scatter_add scatter_reduce index_select index_add index_copy index_fill index_reduce".split(),
        _along_an_axis,
    ),
}


@cache
def range_rule(op: Any) -> Callable[..., tuple[Any, ...]] | None:
    """What brings an operator's indices into range. A made-up one may not be, which on a GPU would end the process."""
    return _IN_RANGE.get(_torch.operation_name(op)) if getattr(op, "namespace", "") == "aten" else None


def held_still(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A random operator's result with nothing dropped, and with one constant for every draw."""
    names, name = [argument.name for argument in _torch.schema_of(op).arguments], _torch.operation_name(op)
    if rate := "dropout_p" if "dropout_p" in names else "p" if "dropout" in name else None:
        given = {**dict(zip(names, args, strict=False)), **kwargs, rate: 0.0}
        return op(**given)
    result = op(*args, **kwargs)
    if isinstance(result, Tensor) and name != "rrelu_with_noise":
        constant = 1 if name == "bernoulli" else 0.75 if result.is_floating_point() else 0
        return result if name == "randperm" else result.fill_(constant)
    return result
