"""Losses that are a function of sums over the batch, such as a mean over tokens, Dice or RMSE.

Beside each such sum, the same reduction is taken of each sample's own rows, and whatever the step then does to the sum
is done to those too. The loss becomes one a sample, each with the value that the sample has alone. The step itself
still sees, and logs, the batch's values.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients.trace._findings import calling_frames
from lightning_persample.gradients.trace._flow import tensors_in
from lightning_persample.gradients.trace._watch import describe

Rows = tuple[int, bool]
"""The axis along which a tensor's samples lie, and whether each sample's rows are adjacent."""

Sums = dict[tuple[str, Hashable], tuple[Rows | None, ...]]
"""For each call that reduces over the batch: how the samples lie in each of its tensors."""


def sum_site(name: str, tensors: list[Tensor]) -> tuple[str, Hashable]:
    """Tells the running call of a function from the step's other calls."""
    return name, (*((frame.f_code, frame.f_lasti) for frame in calling_frames()), *(each.ndim for each in tensors))


def with_own_sums(objective: Objective, sums: Sums, seen: Callable[[Tensor, Tensor], None] | None = None) -> Objective:
    """The objective with one loss a sample, wherever its loss comes from these sums alone.

    `seen` is then called with the batch's loss and the samples' own.
    """

    def loss(batch: Any, count: int) -> Tensor | None:
        if count == 1:
            return objective.loss(batch, count)
        with _BySample(sums, count) as mode:
            whole = objective.loss(batch, count)
        if whole is None or id(whole) not in mode.own or whole.numel() != 1:
            return whole
        own = mode.own[id(whole)][1].reshape(count)
        if seen is not None:
            seen(whole, own)
        return own

    return replace(objective, loss=loss) if sums else objective


class _BySample(TorchFunctionMode):
    def __init__(self, sums: Sums, count: int) -> None:
        super().__init__()
        self._sums, self._names, self._count = sums, {name for name, _ in sums}, count
        self.own: dict[int, tuple[Tensor, Tensor]] = {}  # By a tensor's id: it, and its `[count, ...]` own values.
        self._selected: dict[int, tuple[Tensor, Tensor]] = {}  # The same for rows that a mask chose, with their owners.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, _, in_place, _ = describe(func)
        if not (self.own or self._selected or name in self._names):
            return func(*args, **kwargs)
        tensors = tensors_in([*args, *kwargs.values()])
        if name == "getitem" and isinstance(args[1], Tensor) and args[1].dtype == torch.bool:
            return self._select(func(*args), tensors)
        if chosen := [self._selected[id(tensor)][1] for tensor in tensors if id(tensor) in self._selected]:
            return self._on_selected(name, func, args, kwargs, chosen[0])
        split: dict[int, tuple[Tensor, int]] = {id(t): (self.own[id(t)][1], 0) for t in tensors if id(t) in self.own}
        if not split and name in self._names:
            for tensor, rows in zip(tensors, self._sums.get(sum_site(name, tensors), ()), strict=False):
                if rows is not None and not tensor.shape[rows[0]] % self._count:
                    axis, adjacent = rows
                    sizes = (self._count, -1) if adjacent else (-1, self._count)
                    split[id(tensor)] = tensor.unflatten(axis, sizes), axis + (not adjacent)
        if split and in_place and id(args[0]) not in split:
            split[id(args[0])] = args[0].clone().expand(self._count, *args[0].shape), 0
        result = func(*args, **kwargs)
        target = args[0] if in_place else result
        if split and isinstance(target, Tensor):
            self.own.pop(id(target), None)
            own = _for_each(func, args, kwargs, split, in_place)
            if own is not None and own.shape[1:] == target.shape:
                self.own[id(target)] = target, own
        return result

    def _select(self, result: Tensor, tensors: list[Tensor]) -> Tensor:
        source, mask = tensors
        rows = next(filter(None, self._sums.get(sum_site("getitem", tensors), ())), None)
        if rows is not None and rows[0] < mask.ndim and not (length := source.shape[rows[0]]) % self._count:
            places = torch.arange(length, device=mask.device)
            owners = places // (length // self._count) if rows[1] else places % self._count
            self._selected[id(result)] = result, owners[mask.nonzero()[:, rows[0]]].to(result.device)
        return result

    def _on_selected(self, name: str, function: Any, args: Any, kwargs: Any, owners: Tensor) -> Any:
        """Carry the owners along, and take a sum or a mean for each owner too."""
        result = function(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        if result.shape[:1] == owners.shape:
            self._selected[id(result)] = result, owners
            return result
        reduction = name if name in ("sum", "mean") else kwargs.get("reduction")
        if result.ndim or reduction not in ("sum", "mean") or kwargs.get("weight") is not None:
            return result
        terms = args[0] if reduction == name else function(*args, **kwargs | {"reduction": "none"})
        counted = torch.ones_like(terms)
        if "ignore_index" in kwargs and not args[1].is_floating_point():
            counted = args[1] != kwargs["ignore_index"]
        total, number = (
            result.new_zeros(self._count).index_add(0, owners, each.to(result.dtype).unsqueeze(-1).flatten(1).sum(1))
            for each in (terms, counted)
        )
        self.own[id(result)] = result, total if reduction == "sum" else total / number.clamp(min=1)
        return result


def _for_each(function: Any, args: Any, kwargs: Any, split: dict[int, tuple[Tensor, int]], in_place: bool) -> Any:
    """The function's result for each sample, or `None` if it cannot run that way. A trace then finds the sum again."""

    def one(*pieces: Tensor) -> Any:
        own = dict(zip(split, pieces, strict=True))
        if in_place:
            own[id(args[0])] = own[id(args[0])].clone()

        def swapped(value: Any) -> Any:
            return type(value)(map(swapped, value)) if type(value) in (list, tuple) else own.get(id(value), value)

        result = function(*swapped(tuple(args)), **{key: swapped(value) for key, value in kwargs.items()})
        return own[id(args[0])] if in_place else result

    tensors, axes = zip(*split.values(), strict=True)
    try:
        return torch.vmap(one, axes)(*tensors)
    except (RuntimeError, ValueError):
        return None
