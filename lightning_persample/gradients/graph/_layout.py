"""Where the samples lie in a batched tensor."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Axis(Protocol):
    """The axis of a batched tensor along which the samples lie, and which rows are whose."""

    @property
    def dim(self) -> int: ...

    @property
    def count(self) -> int: ...

    def split(self, tensor: Tensor, dim: int | None = None) -> Tensor:
        """`[B, *shape]`, where entry `i` has only sample `i`'s rows along the axis, and perhaps rows of zeros."""

    def owners(self, rows: int, device: torch.device) -> Tensor:
        """`[rows]`: the sample that each row belongs to, or `count` for none."""


@dataclass(frozen=True)
class Layout:
    """An axis of length `outer * B * inner`. A factor of `None` may change from batch to batch.

    With both `None`, the rows are in no fixed order (routed, packed or selected), and are traced in each batch.
    A layout is not `settled` while it is a guess, made when its gradient was zero.
    """

    dim: int
    outer: int | None
    inner: int | None
    settled: bool = True

    @property
    def scattered(self) -> bool:
        return self.outer is None and self.inner is None

    def fit(self, shape: tuple[int, ...], count: int) -> "Strided | None":
        """The axis in a tensor of this shape, if the layout can hold there."""
        each, extra = divmod(shape[self.dim], count)
        outer = each // (self.inner or 1) if self.outer is None else self.outer
        inner = each // outer if self.inner is None and outer else self.inner or 0
        return Strided(self.dim, count, outer, inner) if not extra and outer * inner == each else None


@dataclass(frozen=True)
class Strided:
    """Rows in the order `[outer, count, inner]`."""

    dim: int
    count: int
    outer: int
    inner: int

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return self.dim, self.count, self.outer, self.inner

    def split(self, tensor: Tensor, dim: int | None = None) -> Tensor:
        dim = self.dim if dim is None else dim
        if self.outer == 1:
            rows = torch.unflatten(tensor, dim, (self.count, self.inner))
            return rows.movedim(dim, 0) if dim else rows
        return (
            torch.unflatten(tensor, dim, (self.outer, self.count, self.inner))
            .movedim(dim + 1, 0)
            .flatten(dim + 1, dim + 2)
        )

    def owners(self, rows: int, device: torch.device) -> Tensor:
        return torch.arange(rows, device=device) // self.inner % self.count


class Scattered:
    """Rows in any order, with their owners given."""

    def __init__(self, dim: int, count: int, owners: Tensor) -> None:
        self.dim = dim
        self.count = count
        self._owners = owners
        sizes = torch.bincount(owners, minlength=count + 1)[:count]
        slots = torch.arange(max(1, int(sizes.max())), device=owners.device)
        self._empty = slots >= sizes[:, None]
        order = torch.cat([owners.argsort(stable=True), owners.new_zeros(1)])
        self._rows = order[((sizes.cumsum(0) - sizes)[:, None] + slots).masked_fill_(self._empty, len(owners))]

    def split(self, tensor: Tensor, dim: int | None = None) -> Tensor:
        dim = self.dim if dim is None else dim
        rows = tensor.movedim(dim, 0)
        if not len(rows):
            rows = rows.new_zeros(1, *rows.shape[1:])
        rows = rows[self._rows]
        return rows.masked_fill_(self._empty.view(*self._empty.shape, *[1] * (rows.ndim - 2)), 0).movedim(1, dim + 1)

    def owners(self, rows: int, device: torch.device) -> Tensor:
        return self._owners


def scaled_rows(tensor: Tensor, axis: Axis, factors: Tensor) -> Tensor:
    """`tensor` with each sample's rows multiplied by its entry of `factors`, `[B]`."""
    if isinstance(axis, Strided):
        rows = torch.unflatten(tensor, axis.dim, (axis.outer, axis.count, axis.inner))
        rows = rows * factors[: axis.count].view(-1, *[1] * (tensor.ndim - axis.dim))
        return rows.flatten(axis.dim, axis.dim + 2).to(tensor.dtype)
    by_row = factors[axis.owners(tensor.shape[axis.dim], tensor.device)]
    return (tensor * by_row.view(-1, *[1] * (tensor.ndim - axis.dim - 1))).to(tensor.dtype)
