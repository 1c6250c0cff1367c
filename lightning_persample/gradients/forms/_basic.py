"""Forms: compact ways to hold the gradients of `B` samples with respect to one tensor."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_persample.gradients.forms._precision import squared_norms, wide, wide_dtype

CHUNK_ELEMENTS = 2**22  # How much is materialised at a time, where a form has to be.
PASS_COST = 13  # Multiply-adds of a matrix product that take as long as reading or writing one element.


class Form(ABC):
    """`B` gradients of one `shape`. Results are float32 or wider; call the methods under `full_precision`."""

    label: str

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def select(self, samples: slice) -> "Form": ...

    @abstractmethod
    def dense(self) -> Tensor:
        """`[B, *shape]`. It may be the form's own storage, so do not change it."""

    def norms(self) -> tuple[Tensor, Tensor | None]:
        """Squared norms `[B]`, and, if they are sums in which terms can cancel, how large those terms are."""
        return torch.cat([squared_norms(chunk) for _, chunk in self.chunks()]), None

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        """`total += sum_i weights[i] * gradient_i`, where `weights` has the type of `total`."""
        for samples, chunk in self.chunks():
            Dense(chunk).add_to(total, weights[samples])

    def dot(self, other: Tensor) -> Tensor:
        """`[B]`: each gradient's inner product with one tensor of this shape."""
        return torch.cat(
            [chunk.reshape(len(chunk), -1) @ other.reshape(-1).to(chunk.dtype) for _, chunk in self.chunks()]
        )

    def compact(self) -> "Form":
        """The cheapest form of these gradients."""
        return self

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        step = max(1, CHUNK_ELEMENTS // max(1, torch.Size(self.shape).numel()))
        for start in range(0, len(self), step):
            yield slice(start, start + step), self.select(slice(start, start + step)).dense()


@dataclass
class Dense(Form):
    """The gradients themselves, `[B, *shape]`."""

    values: Tensor
    label = "dense"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape[1:])

    def __len__(self) -> int:
        return self.values.shape[0]

    def select(self, samples: slice) -> "Dense":
        return Dense(self.values[samples])

    def dense(self) -> Tensor:
        return wide(self.values)

    def norms(self) -> tuple[Tensor, None]:
        return squared_norms(self._as_stored(self.values)[0]), None

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        if len(self) == 1:
            total.addcmul_(self.values[0], weights[0])
            return
        values, total = self._as_stored(self.values.to(total.dtype), total[None])
        if total.is_contiguous():
            total.view(1, -1).addmm_(weights[None], values.reshape(len(values), -1))
        else:
            total.add_((weights @ values.reshape(len(values), -1)).view(total.shape))

    def _as_stored(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """The tensors with their axes in the order in which the values lie in memory, which saves a copy."""
        if self.values.is_contiguous():
            return tensors
        order = sorted(range(1, self.values.ndim), key=self.values.stride, reverse=True)
        return tuple(tensor.permute(0, *order) for tensor in tensors)


def factoring_pays(rows: int, matrix: int, stored: int, gram_cost: int) -> bool:
    """Whether `rows` outer products are better kept apart than added into a matrix of `matrix` elements.

    Apart, they hold `stored` elements, and their norm takes `gram_cost` multiply-adds. The matrix is written once and
    read twice. Where it is large, half the cost of multiplying it out is a fair price for its memory.
    """
    return gram_cost < matrix * max(3 * PASS_COST, rows / 2) and stored < 2 * matrix


def gram_norms(products: Tensor) -> tuple[Tensor, Tensor]:
    """`Form.norms` from the inner products `[B, G, T, T]` of the `T` terms that add up to each group's gradient."""
    return products.sum((1, 2, 3)), products.diagonal(dim1=2, dim2=3).sqrt().sum(2).square_().sum(1)


@dataclass
class Factored(Form):
    """`left[i, g].T @ right[i, g]` for each group `g`: `[B, G, T, m]` and `[B, G, T, n]` give `[G, m, n]`."""

    left: Tensor
    right: Tensor
    label = "factored"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.left.shape[1], self.left.shape[3], self.right.shape[3]

    def __len__(self) -> int:
        return self.left.shape[0]

    def select(self, samples: slice) -> "Factored":
        return Factored(self.left[samples], self.right[samples])

    def dense(self) -> Tensor:
        return wide(self.left).mT @ wide(self.right)

    def compact(self) -> Form:
        rows, (_, height, width) = self.left.shape[2], self.shape
        stored = rows * (height + width)
        return self if factoring_pays(rows, height * width, stored, rows * stored) else Dense(self.dense())

    def norms(self) -> tuple[Tensor, Tensor | None]:
        left, right = wide(self.left), wide(self.right)
        if left.shape[1:3] == (1, 1):
            return squared_norms(left) * squared_norms(right), None
        return gram_norms((left @ left.mT).mul_(right @ right.mT))

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        left, right, weights = self.left.to(total.dtype), self.right.to(total.dtype), weights.view(-1, 1, 1, 1)
        if left.shape[3] < right.shape[3]:
            left = left * weights
        else:
            right = right * weights
        if len(total) == 1:
            total[0].addmm_(left.flatten(0, 2).T, right.flatten(0, 2))
        else:
            total.baddbmm_(left.transpose(0, 1).flatten(1, 2).mT, right.transpose(0, 1).flatten(1, 2))

    def dot(self, other: Tensor) -> Tensor:
        left = wide(self.left)
        return (torch.einsum("bgtm,gmn->bgtn", left, other.to(left.dtype)) * self.right).sum((1, 2, 3))


@dataclass
class Rows(Form):
    """Rows `values[i, t]`, `[B, T, n]`, added at `indices[i, t]` of a `[height, n]` table of zeros."""

    indices: Tensor
    values: Tensor
    height: int
    label = "rows"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.height, self.values.shape[2]

    def __len__(self) -> int:
        return self.values.shape[0]

    def select(self, samples: slice) -> "Rows":
        return Rows(self.indices[samples], self.values[samples], self.height)

    def dense(self) -> Tensor:
        return self._gathered(self.indices, self.height)

    def compact(self) -> Form:
        """With no index twice in a sample, so that the norm and the sum see the very same numbers."""
        rows = self.indices.shape[1]
        if self.height <= rows:
            return Dense(self.dense())
        ordered, order = self.indices.sort(1)
        ranks = (ordered.diff(dim=1, prepend=ordered[:, :1]) != 0).cumsum(1)
        places = torch.empty_like(ranks).scatter_(1, order, ranks)
        return DistinctRows(
            torch.zeros_like(ordered).scatter_(1, ranks, ordered), self._gathered(places, rows), self.height
        )

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        total.index_add_(
            0, self.indices.flatten(), (self.values * weights.view(-1, 1, 1)).flatten(0, 1).to(total.dtype)
        )

    def dot(self, other: Tensor) -> Tensor:
        return (other[self.indices] * wide(self.values)).sum((1, 2))

    def _gathered(self, places: Tensor, height: int) -> Tensor:
        count, _, width = self.values.shape
        flat = places + height * torch.arange(count, device=places.device)[:, None]
        table = self.values.new_zeros(count * height, width, dtype=wide_dtype(self.values.dtype))
        return table.index_add_(0, flat.flatten(), wide(self.values).flatten(0, 1)).view(count, height, width)


class DistinctRows(Rows):
    """Rows whose indices repeat within a sample only beside rows of zeros."""

    def compact(self) -> Form:
        return self

    def norms(self) -> tuple[Tensor, None]:
        return squared_norms(self.values), None


@dataclass
class Common(Form):
    """`scales[i] * tensor`: one gradient that all samples share, such as that of a weight penalty."""

    scales: Tensor
    tensor: Tensor
    label = "common to all samples"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def __len__(self) -> int:
        return self.scales.shape[0]

    def select(self, samples: slice) -> "Common":
        return Common(self.scales[samples], self.tensor)

    def dense(self) -> Tensor:
        return self.scales.view(-1, *[1] * self.tensor.ndim) * wide(self.tensor)

    def norms(self) -> tuple[Tensor, None]:
        return self.scales.square() * squared_norms(self.tensor[None]), None

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        total.addcmul_(self.tensor, (weights * self.scales).sum())

    def dot(self, other: Tensor) -> Tensor:
        return self.scales * (wide(self.tensor) * other).sum()
