"""Operators that read a sample's values, written with guards and with shapes that are then fixed.

For `x[mask]`, Python learns the count, which is a guard, and the selection is an index of that length.
Each function gets the recorder and the operator's arguments, and returns `NotImplemented` to leave the call as it is.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_persample import _torch

if TYPE_CHECKING:
    from lightning_persample.gradients.recording._recorder import Recorder

aten = torch.ops.aten


def _nonzero(recorder: "Recorder", values: Tensor) -> Tensor:
    """The backward pass of a selection uses the same mask, and needs no second guard."""
    key = recorder.slot_of(values), _torch.version_of(values)
    if key not in recorder.counts:
        flat = (values if values.dtype == torch.bool else values != 0).reshape(-1)
        count = max(min(recorder.read(flat.sum()), len(flat)), 0)
        places = flat.logical_not().to(torch.uint8).sort(stable=True).indices[:count]
        columns = []
        for length in reversed(values.shape[1:]):
            columns.append(places % length)
            places = places.div(length, rounding_mode="floor")
        recorder.counts[key] = torch.stack([places, *reversed(columns)], 1)[:, : values.ndim]
    return recorder.counts[key].clone()


def _is_own_mask(recorder: "Recorder", index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8) and recorder.is_own(index)


def _as_integers(recorder: "Recorder", indices: list[Any]) -> list[Any]:
    return [
        column
        for index in indices
        for column in (_nonzero(recorder, index).unbind(1) if _is_own_mask(recorder, index) else [index])
    ]


def _index(recorder: "Recorder", table: Tensor, indices: list[Any]) -> Any:
    if not any(_is_own_mask(recorder, index) for index in indices):
        return NotImplemented
    return aten.index(table, _as_integers(recorder, indices))


def _index_put(op: Any) -> Callable[..., Any]:
    def put(recorder: "Recorder", table: Tensor, indices: list[Any], values: Tensor, *rest: Any, **named: Any) -> Any:
        if not any(_is_own_mask(recorder, index) for index in indices):
            return NotImplemented
        if len(indices) == 1 and not values.ndim and not any([*rest[:1], named.get("accumulate")]):
            mask = indices[0].bool().reshape(*indices[0].shape, *[1] * (table.ndim - indices[0].ndim))
            filled = torch.where(mask, values.to(table.dtype), table)
            return table.copy_(filled) if _torch.schema_of(op).is_mutable else filled
        return op(table, _as_integers(recorder, indices), values, *rest, **named)

    return put


def _masked_select(recorder: "Recorder", table: Tensor, mask: Tensor) -> Tensor:
    table, mask = torch.broadcast_tensors(table, mask)
    return aten.index(table.reshape(-1), [mask.reshape(-1)])


def _masked_scatter(recorder: "Recorder", table: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    table, mask = torch.broadcast_tensors(table, mask)
    if not source.numel():
        return table.clone()
    places = (mask.reshape(-1).cumsum(0) - 1).clamp(0, source.numel() - 1)
    return torch.where(mask, source.reshape(-1).index_select(0, places).view(table.shape), table)


def _unique(
    recorder: "Recorder", values: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    ordered = values.reshape(-1).sort().values
    firsts = torch.cat([torch.ones_like(ordered[:1], dtype=torch.bool), ordered[1:] != ordered[:-1]])
    distinct, nothing = aten.index(ordered, [firsts]), torch.zeros(0, dtype=torch.long, device=values.device)
    inverse = torch.searchsorted(distinct, values.contiguous()) if return_inverse or return_counts else nothing
    counts = (ordered == distinct[:, None]).sum(1) if return_counts else nothing
    return distinct, inverse, counts


def _bincount(recorder: "Recorder", values: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    length = max(recorder.read((values.max() + 1).clamp(min=minlength)), 1) if values.numel() else minlength
    each = torch.ones_like(values, dtype=torch.long) if weights is None else weights
    return torch.zeros(length, dtype=each.dtype, device=each.device).scatter_add(0, values.long(), each)


def _repeat_interleave(recorder: "Recorder", repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    ends = repeats.cumsum(0)
    length = max(recorder.read(repeats.sum()), 0) if output_size is None else output_size
    return (torch.arange(length, device=repeats.device)[:, None] >= ends[:-1]).sum(1).to(repeats.dtype)


FIXED_SHAPES: dict[Any, Callable[..., Any]] = {
    aten._local_scalar_dense.default: lambda recorder, value: recorder.read(value),
    aten.equal.default: lambda recorder, a, b: a.shape == b.shape and recorder.read((a == b).all()),
    aten.allclose.default: lambda recorder, *args, **named: recorder.read(torch.isclose(*args, **named).all()),
    aten.nonzero.default: _nonzero,
    aten.index.Tensor: _index,
    **{op: _index_put(op) for op in (aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)},
    aten.masked_select.default: _masked_select,
    aten.masked_scatter.default: _masked_scatter,
    aten.masked_scatter_.default: lambda recorder, table, *rest: table.copy_(_masked_scatter(recorder, table, *rest)),
    aten._unique2.default: _unique,
    aten.bincount.default: _bincount,
    aten.repeat_interleave.Tensor: _repeat_interleave,
}
