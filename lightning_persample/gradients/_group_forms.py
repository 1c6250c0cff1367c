"""From the gradients of rows to those of groups of neighbouring rows, still in compact forms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from lightning_persample.gradients.forms._basic import Common, Dense, Factored, Form, Rows
from lightning_persample.gradients.forms._combined import Combined, Streamed
from lightning_persample.gradients.forms._convolution import Patches
from lightning_persample.gradients.forms._micro_batch import MicroBatchGradients
from lightning_persample.gradients.forms._precision import full_precision, wide
from lightning_persample.gradients.forms._stacked import Stack, Stacked

_MOST_PADDING = 1.75  # Padded rows over real rows, in one bucket.
_WIDE_ROW = 2**20  # From this many elements a row, padding costs more than the calls for a bucket of each size.


class RowGroups:
    """Groups of neighbouring rows with these `sizes`, from row `start` on, in a micro-batch of `count` rows.

    Its methods take tensors `[K * count, ...]`, in which each of `K` parameters has all the rows.
    """

    def __init__(self, sizes: Sequence[int], device: torch.device, start: int = 0, count: int | None = None) -> None:
        self.sizes, self.device = sizes, device
        self._start, self._length = start, sum(sizes)
        self._count = count or self._length
        self._slots: dict[int, tuple[Tensor, Tensor]] = {}
        self._buckets: dict[float, list[RowGroups]] = {}

    @cached_property
    def lengths(self) -> Tensor:
        """`sizes`, on the device."""
        return self._on_device(np.array(self.sizes))

    @cached_property
    def owners(self) -> Tensor:
        """Each row's group."""
        return self._on_device(np.arange(len(self.sizes)).repeat(self.sizes))

    def buckets(self, most_padding: float) -> list["RowGroups"]:
        """Runs of groups that are near enough in size to be padded to one. They are few if the largest come first."""
        if most_padding not in self._buckets:
            self._buckets[most_padding] = self._find_buckets(most_padding)
        return self._buckets[most_padding]

    def _find_buckets(self, most_padding: float) -> list["RowGroups"]:
        runs: list[list[int]] = [[]]
        largest = real = 0
        for size in self.sizes:
            largest, real = max(largest, size), real + size
            if largest * (len(runs[-1]) + 1) > most_padding * real:
                runs.append([])
                largest = real = size
            runs[-1].append(size)
        starts = accumulate(map(sum, runs), initial=0)
        buckets = [RowGroups(run, self.device, start, self._count) for run, start in zip(runs, starts, strict=False)]
        return buckets if len(runs) > 1 else [self]

    def total(self, values: Tensor) -> Tensor:
        """`[K * groups, ...]`: the sum of each group's rows. A row that is not finite spoils its own group alone."""
        if len(values) == self._length:
            rows = wide(values)
            return rows.new_zeros(len(self.sizes), *rows.shape[1:]).index_add_(0, self.owners, rows)
        rows = wide(self._own(values))
        sums = rows.new_zeros(len(rows), len(self.sizes), *rows.shape[2:])
        return sums.index_add_(1, self.owners, rows).flatten(0, 1)

    def pooled(self, values: Tensor) -> Tensor:
        """For each row, the mean of `values`, `[count]`, over its group."""
        return (self.total(values) / self.lengths)[self.owners]

    def padded(self, values: Tensor, *, zeros: bool) -> Tensor:
        """`[K * groups, largest size, ...]`. A smaller group is filled up with zeros, or else with its own last row."""
        width, runs = max(self.sizes), len(values) // self._count
        if min(self.sizes) == width:
            rows = values if self._length == self._count else self._own(values)
            return rows.reshape(runs * len(self.sizes), width, *values.shape[1:])
        if runs not in self._slots:
            self._slots[runs] = self._find_slots(runs, width)
        index, filling = self._slots[runs]
        rows = values.index_select(0, index)
        return (rows.index_fill_(0, filling, 0) if zeros else rows).view(-1, width, *values.shape[1:])

    def _find_slots(self, runs: int, width: int) -> tuple[Tensor, Tensor]:
        """The row in each place of the padded groups, and the places that are filling."""
        sizes, places = np.array(self.sizes)[:, None], np.arange(width)
        firsts = self._start + sizes.cumsum(0) - sizes + self._count * np.arange(runs)[:, None, None]
        index = firsts + np.minimum(places, sizes - 1)
        return self._on_device(index.ravel()), self._on_device(np.flatnonzero(index != firsts + places))

    def _own(self, values: Tensor) -> Tensor:
        rows = values.unflatten(0, (-1, self._count))
        return rows if self._length == self._count else rows.narrow(1, self._start, self._length)

    def _on_device(self, numbers: np.ndarray) -> Tensor:
        return torch.from_numpy(numbers).to(self.device, non_blocking=True)


@dataclass
class Summed(Form):
    """Each group's sum of the gradients of its `rows`, as one form in `parts` for each of the `buckets`."""

    rows: Form
    groups: RowGroups
    buckets: list[RowGroups]
    parts: list[Form]

    @classmethod
    def of(cls, rows: Form, groups: RowGroups) -> Form:
        if isinstance(rows, (Dense, Common)):
            return _sum(rows, groups)
        buckets = groups.buckets(1 if _has_wide_rows(rows) else _MOST_PADDING)
        return cls(rows, groups, buckets, [_sum(rows, bucket) for bucket in buckets])

    @property
    def label(self) -> str:  # type: ignore[override]
        return self.rows.label

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    @cached_property
    def _runs(self) -> int:
        """The number of parameters that it holds, which is more than one in a `Stack`."""
        return len(self.rows) // sum(self.groups.sizes)

    @cached_property
    def _adds_rows(self) -> bool:
        """Factors are added without their padding. Where they cancel, their norms say so, as those of one row do."""
        return all(map(_is_factored, self.parts))

    @property
    def in_halves(self) -> bool:
        return any(part.in_halves for part in self.parts)

    def __len__(self) -> int:
        return self._runs * len(self.groups.sizes)

    def select(self, samples: slice) -> Form:
        sizes = list(self.groups.sizes) * self._runs
        start, chosen = sum(sizes[: samples.start or 0]), sizes[samples]
        return Summed.of(self.rows.select(slice(start, start + sum(chosen))), RowGroups(chosen, self.groups.device))

    def dense(self) -> Tensor:
        return self._joined([part.dense() for part in self.parts])

    def norms(self) -> tuple[Tensor, Tensor | None]:
        each = [part.norms() for part in self.parts]
        squared = self._joined([own for own, _ in each])
        if all(terms is None for _, terms in each):
            return squared, None
        return squared, self._joined([own if terms is None else terms for own, terms in each])

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        if self._adds_rows:
            self.rows.add_to(total, weights[self.groups.owners])
            return
        for part, own in zip(self.parts, self._by_bucket(weights), strict=True):
            part.add_to(total, own)

    def sums(self, weights: Tensor) -> Tensor:
        if self._adds_rows:
            return self.rows.sums(weights[:, self.groups.owners])
        first, *others = (part.sums(own) for part, own in zip(self.parts, self._by_bucket(weights), strict=True))
        return sum(others, first)

    def _by_bucket(self, weights: Tensor) -> Sequence[Tensor]:
        return weights.split([len(bucket.sizes) for bucket in self.buckets], -1)

    def _joined(self, by_part: list[Tensor]) -> Tensor:
        if len(by_part) == 1:
            return by_part[0]
        return torch.cat([values.unflatten(0, (self._runs, -1)) for values in by_part], 1).flatten(0, 1)


def _sum(form: Form, groups: RowGroups) -> Form:
    """A gradient that is a sum of terms, one for each token or patch, gets the terms of all the group's rows."""
    if isinstance(form, Factored):
        left, right = groups.padded(form.left, zeros=True), groups.padded(form.right, zeros=False)
        return Factored(_as_terms(left), _as_terms(right)).compact()
    if isinstance(form, Patches):
        grads, inputs = groups.padded(form.grads, zeros=True), groups.padded(form.inputs, zeros=False)
        return replace(form, grads=grads.flatten(1, 2), inputs=inputs.flatten(1, 2)).compact()
    if isinstance(form, Rows):
        indices, values = groups.padded(form.indices, zeros=False), groups.padded(form.values, zeros=True)
        return Rows(indices.flatten(1, 2), values.flatten(1, 2), form.height).compact()
    if isinstance(form, Combined):
        return Combined([(window, _sum(use, groups)) for window, use in form.uses], form.shape).compact()
    if isinstance(form, Streamed):
        return Streamed(_sum(form.source, groups)).compact()
    if isinstance(form, Common):
        return Common(groups.total(form.scales), form.tensor)
    return Dense(groups.total(form.dense()))


def _as_terms(factor: Tensor) -> Tensor:
    """`[B, rows, G, T, n]` to `[B, G, rows * T, n]`."""
    count, rows, blocks, terms, width = factor.shape
    return (factor if blocks == 1 else factor.transpose(1, 2)).reshape(count, blocks, rows * terms, width)


def _has_wide_rows(form: Form) -> bool:
    """As a language model's head has, with a gradient for each token and word."""
    if isinstance(form, Combined):
        return any(_has_wide_rows(use) for _, use in form.uses)
    return isinstance(form, Factored) and form.left.numel() + form.right.numel() >= _WIDE_ROW * len(form)


def _is_factored(form: Form) -> bool:
    if isinstance(form, Combined):
        return all(_is_factored(use) for _, use in form.uses)
    return isinstance(form, (Factored, Patches))


class GroupGradients(MicroBatchGradients):
    """Each group's gradient as the mean of its rows' `forms`, or with `summed` as their sum."""

    def __init__(
        self,
        positions: list[int],
        parameters: dict[str, nn.Parameter],
        forms: dict[str, Form],
        groups: RowGroups,
        *,
        summed: bool,
    ) -> None:
        stacks: dict[Stack, Stack] = {}

        def of_groups(form: Form) -> Form:
            if not isinstance(form, Stacked):
                return Summed.of(form, groups)
            if form.stack not in stacks:
                stacks[form.stack] = Stack(Summed.of(form.stack.form, groups), len(positions), form.shape)
            return Stacked(stacks[form.stack], form.index)

        with torch.no_grad(), full_precision(groups.device):
            super().__init__(positions, parameters, {name: of_groups(form) for name, form in forms.items()})
        # The forms hold sums, since dividing their factors would round those that are in half precision.
        self._divisors = None if summed else groups.lengths

    def measure(self, by_parameter: bool, alarm: Callable[[], Tensor] | None = None) -> bool:
        finite = super().measure(by_parameter, alarm)
        if self._divisors is not None:
            self.squared_norms = self.squared_norms / self._divisors.square()[:, None]
        return finite

    def add_to(self, totals: Mapping[str, Tensor], weights: Tensor) -> None:
        if self._divisors is not None:
            weights = weights / (self._divisors if weights.ndim == 1 else self._divisors[:, None])
        super().add_to(totals, weights)
