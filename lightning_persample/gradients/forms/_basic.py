"""Forms: compact ways to hold the gradients of `B` samples with respect to one tensor."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_persample.gradients.forms._precision import pieces_to_widen, squared_norms, wide, wide_dtype
from lightning_persample.gradients.forms._products import (
    add_matrix_product,
    add_product,
    exact_product,
    gram,
    multiplies_halves,
    rounds_quickly,
)

CHUNK_ELEMENTS = 2**22  # How much is materialised at a time, where a form has to be.
PASS_COST = 13  # Multiply-adds of a matrix product that take as long as reading or writing one element.
_ROUNDED_GROWTH = 1.5  # How many times the memory of its factors a rounded gradient may take.
_FEW_ELEMENTS = 2**18  # Up to here, a float32 copy costs a device less than the launches that would spare it.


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

    def sums(self, weights: Tensor) -> Tensor:
        """`[K, *shape]`: the weighted sums of `K` runs of `B` gradients each, for weights `[K, B]`."""
        totals, count = weights.new_zeros(len(weights), *self.shape), weights.shape[1]
        for run, (total, own) in enumerate(zip(totals, weights, strict=True)):
            self.select(slice(run * count, (run + 1) * count)).add_to(total, own)
        return totals

    def dot(self, other: Tensor) -> Tensor:
        """`[B]`: each gradient's inner product with one tensor of this shape."""
        return torch.cat(
            [chunk.reshape(len(chunk), -1) @ other.reshape(-1).to(chunk.dtype) for _, chunk in self.chunks()]
        )

    def compact(self) -> "Form":
        """The cheapest form of these gradients."""
        return self

    def compact_rounded(self) -> "Form":
        """The same, but a dense form may be rounded to half precision, as an ordinary weight gradient is.

        Its norm and its weighted sum both see the rounded numbers, so the clipping bound is kept.
        """
        return self.compact()

    @property
    def in_halves(self) -> bool:
        """Whether the weighted sum may multiply half-precision matrices, and so be off by `SPLIT_ERROR`."""
        return False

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

    @property
    def in_halves(self) -> bool:
        values = self.values
        return values.is_cuda and values.dtype == torch.bfloat16 and values.numel() > _FEW_ELEMENTS

    def norms(self) -> tuple[Tensor, None]:
        return squared_norms(self._as_stored(self.values)[0]), None

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        count = len(self)
        if count == 1:
            total.addcmul_(self.values[0], weights[0])
            return
        if self.values.ndim == 2 and self.values.dtype == total.dtype:
            total.addmv_(self.values.T, weights)
            return
        values, total = self._as_stored(self.values, total[None])
        if values.dtype == total.dtype and total.is_contiguous():
            total.view(1, -1).addmm_(weights[None], values.reshape(count, -1))
        else:
            total.add_(Dense(values).sums(weights[None]).view(total.shape))

    def sums(self, weights: Tensor) -> Tensor:
        values = self.values.reshape(*weights.shape, -1)
        if self.in_halves and weights.dtype == torch.float32:
            high = weights.to(values.dtype)
            found = exact_product(torch.stack([high, (weights - high).to(values.dtype)], 1), values).sum(1)
        else:
            each = [weights[:, None] @ values[..., piece].to(weights.dtype) for piece in pieces_to_widen(values, 2)]
            found = each[0] if len(each) == 1 else torch.cat(each, 2)
        return found.view(-1, *self.shape)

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
    """`left[i, g].T @ right[i, g]` for each group `g`: `[B, G, T, m]` and `[B, G, T, n]` give `[G, m, n]`.

    Taking the norm from the factors, with no gradient ever formed, is what the field calls ghost clipping (Li et al.,
    arXiv 2110.05679).
    """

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
        return exact_product(self.left.mT, self.right)

    @property
    def pays(self) -> bool:
        """Whether the factors are cheaper than the gradients themselves."""
        rows, (_, height, width) = self.left.shape[2], self.shape
        stored = rows * (height + width)
        return factoring_pays(rows, height * width, stored, rows * stored)

    @property
    def is_small(self) -> bool:
        """Whether the factors take no more than twice the memory of the gradients."""
        rows, (_, height, width) = self.left.shape[2], self.shape
        return rows * (height + width) < 2 * height * width

    def compact(self) -> Form:
        return self if self.pays else Dense(self.dense())

    @property
    def rounding_pays(self) -> bool:
        """Whether the gradients are best multiplied out in half precision."""
        if not rounds_quickly(self.left) or self.left.dtype != self.right.dtype:
            return False
        # Most CPUs multiply halves quickly only into a rounded result, so factors would cost a float32 product.
        rows, (_, height, width) = self.left.shape[2], self.shape
        return not self.pays or (not self.in_halves and height * width < _ROUNDED_GROWTH * rows * (height + width))

    def compact_rounded(self) -> Form:
        return Dense(self.left.mT @ self.right) if self.rounding_pays else self.compact()

    @property
    def in_halves(self) -> bool:
        return multiplies_halves(self.left) or multiplies_halves(self.right)

    def norms(self) -> tuple[Tensor, Tensor | None]:
        if self.left.shape[1:3] == (1, 1):
            return squared_norms(self.left).mul_(squared_norms(self.right)), None
        return gram_norms(gram(self.left).mul_(gram(self.right)))

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        left, right = self.left, self.right
        if left.shape[1] > 1 or not left.dtype == right.dtype == total.dtype:
            self._add_runs(total, weights[None])
        elif left.shape[3] < right.shape[3]:  # The commonest case, in the fewest calls.
            add_matrix_product(total[0], (left * weights.view(-1, 1, 1, 1)).flatten(0, 2), right.flatten(0, 2))
        else:
            add_matrix_product(total[0], left.flatten(0, 2), (right * weights.view(-1, 1, 1, 1)).flatten(0, 2))

    def sums(self, weights: Tensor) -> Tensor:
        total = weights.new_zeros(weights.shape[0], *self.shape)
        self._add_runs(total.flatten(0, 1), weights)
        return total

    def _add_runs(self, total: Tensor, weights: Tensor) -> None:
        (runs, count), (_, groups, rows, _) = weights.shape, self.left.shape
        left, right = self.left, self.right
        if left.shape[3] < right.shape[3]:  # The narrower side takes the weights.
            left, right, total = right, left, total.mT
        if groups > 1:
            left, right = (factor.unflatten(0, (runs, count)).transpose(1, 2) for factor in (left, right))
        shape = runs * groups, count * rows
        by_row = weights[:, None, :, None].expand(runs, groups, count, rows).reshape(*shape, 1)
        add_product(total, left.reshape(*shape, left.shape[-1]), right.reshape(*shape, right.shape[-1]), by_row)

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
        return type(self)(self.indices[samples], self.values[samples], self.height)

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
