"""A parameter's gradients as the sum of its uses, with their cross terms."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_persample.gradients.forms._basic import Common, Dense, Factored, Form, Rows
from lightning_persample.gradients.forms._precision import wide
from lightning_persample.gradients.forms._products import exact_product


class ParameterView(NamedTuple):
    """A view of a contiguous parameter in which no element appears twice: a transpose, slice or reshape."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, view: Tensor) -> "ParameterView":
        strides = tuple(0 if length == 1 else stride for length, stride in zip(view.shape, view.stride(), strict=True))
        return cls(tuple(view.shape), strides, int(view.storage_offset()))

    @staticmethod
    @lru_cache(4096)
    def whole(shape: tuple[int, ...]) -> "ParameterView":
        """All of the parameter, in this shape."""
        return ParameterView.of(torch.empty(shape, device="meta"))

    def on(self, tensor: Tensor) -> Tensor:
        # Any stride serves an axis of length one, and these keep a contiguous window contiguous for BLAS.
        strides = [stride or max(1, torch.Size(self.shape[i + 1 :]).numel()) for i, stride in enumerate(self.strides)]
        return tensor.as_strided(self.shape, strides, tensor.storage_offset() + self.offset)

    def on_each(self, tensors: Tensor) -> Tensor:
        return tensors.as_strided((len(tensors), *self.shape), (tensors.stride(0), *self.strides), self.offset)

    def squeezed(self) -> tuple[tuple[tuple[int, int], ...], int]:
        return tuple(axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] != 1), self.offset

    def ends_before(self, other: "ParameterView") -> bool:
        reach = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + reach < other.offset


Use = tuple[ParameterView, Form]


@dataclass
class Combined(Form):
    """The sum of several forms, each in a window of the parameter."""

    uses: list[Use]
    parameter_shape: tuple[int, ...]

    @property
    def label(self) -> str:  # type: ignore[override]
        return " + ".join(dict.fromkeys(form.label for _, form in self.uses))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parameter_shape

    def __len__(self) -> int:
        return len(self.uses[0][1])

    def select(self, samples: slice) -> "Combined":
        return Combined([(window, form.select(samples)) for window, form in self.uses], self.shape)

    def dense(self) -> Tensor:
        total = None
        for window, form in self.uses:
            values = form.dense()
            total = values.new_zeros(len(values), *self.shape) if total is None else total
            window.on_each(total).add_(values)
        assert total is not None
        return total

    def compact(self) -> Form:
        """With the uses of each window joined, and streamed if a cross term has no formula."""
        alike: dict[tuple[ParameterView, type], list[Form]] = {}
        for window, form in self.uses:
            alike.setdefault((window, Rows if isinstance(form, Rows) else type(form)), []).append(form)
        joined = Combined([(key[0], form) for key, forms in alike.items() for form in _joined(forms)], self.shape)
        if all(_has_formula(one, other) for one, other in combinations(joined.uses, 2)):
            return joined
        return Streamed(joined).compact()

    @property
    def in_halves(self) -> bool:
        return any(form.in_halves for _, form in self.uses)

    def norms(self) -> tuple[Tensor, Tensor | None]:
        each = [form.norms() for _, form in self.uses]
        if len(each) == 1:
            return each[0]
        squared = torch.stack([own for own, _ in each]).sum(0)
        for one, other in combinations(self.uses, 2):
            if not _apart(one[0], other[0]):
                squared = squared + 2 * _cross_term(one, other)
        return squared, torch.stack([own if terms is None else terms for own, terms in each]).sqrt().sum(0).square()

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        for window, form in self.uses:
            form.add_to(window.on(total), weights)

    def dot(self, other: Tensor) -> Tensor:
        other = other.contiguous()
        return torch.stack([form.dot(window.on(other)) for window, form in self.uses]).sum(0)


@dataclass
class Streamed(Form):
    """A form whose norms and sums both come from its gradients, materialised a few at a time.

    They then agree with each other however much cancels on the way.
    """

    source: Form

    @property
    def label(self) -> str:  # type: ignore[override]
        return f"{self.source.label}, a few samples at a time"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def __len__(self) -> int:
        return len(self.source)

    def select(self, samples: slice) -> "Streamed":
        return Streamed(self.source.select(samples))

    def dense(self) -> Tensor:
        return self.source.dense()

    def compact(self) -> Form:
        return Dense(self.dense()) if len(self) * torch.Size(self.shape).numel() <= _KEEP_ELEMENTS else self


_KEEP_ELEMENTS = 2**20
_SMALL_TABLE = 2**16  # Up to here, building each table costs less than the launches that would spare it.


def _joined(forms: list[Form]) -> list[Form]:
    """Forms of one type in one window, as one where the type allows it."""
    if len(forms) == 1:  # The norm of rows that are not distinct would take a whole table for each sample.
        large = isinstance(forms[0], Rows) and torch.Size(forms[0].shape).numel() > _SMALL_TABLE
        return [forms[0].compact()] if large else forms
    if factored := [form for form in forms if isinstance(form, Factored)]:
        left, right = torch.cat([form.left for form in factored], 2), torch.cat([form.right for form in factored], 2)
        return [Factored(left, right).compact()]
    if rows := [form for form in forms if isinstance(form, Rows)]:
        indices, values = torch.cat([form.indices for form in rows], 1), torch.cat([form.values for form in rows], 1)
        return [Rows(indices, values, rows[0].height).compact()]
    return forms


def _apart(one: ParameterView, other: ParameterView) -> bool:
    return one.ends_before(other) or other.ends_before(one)


def _has_formula(one: Use, other: Use) -> bool:
    if _apart(one[0], other[0]) or isinstance(one[1], Common) or isinstance(other[1], Common):
        return True
    return any(
        isinstance(table, Rows)
        and isinstance(matrix, (Factored, Dense))
        and matrix.shape in (table.shape, (1, *table.shape))
        for table, matrix in ((one[1], other[1]), (other[1], one[1]))
    ) and (one[0].squeezed() == other[0].squeezed())


def _cross_term(one: Use, other: Use) -> Tensor:
    """`[B]`: the inner products of two uses. A common form always covers its whole parameter."""
    (_, first), (window, second) = one, other
    if isinstance(first, Common):
        return first.scales * second.dot(window.on(wide(first.tensor).contiguous()))
    if isinstance(first, Rows) and isinstance(second, Factored):
        left, right = second.left[:, 0], second.right[:, 0]
        picked = left.gather(2, first.indices[:, None].expand(-1, left.shape[1], -1))
        return exact_product(right, first.values.mT).mul_(picked).sum((1, 2))
    if isinstance(first, Rows) and isinstance(second, Dense):
        matrices = second.values if second.shape == first.shape else second.values[:, 0]
        picked = matrices.gather(1, first.indices[..., None].expand(-1, -1, matrices.shape[2]))
        return (wide(picked) * wide(first.values)).sum((1, 2))
    return _cross_term(other, one)
