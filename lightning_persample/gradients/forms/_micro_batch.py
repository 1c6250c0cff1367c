"""The gradients of some samples of a logical batch, with their norms."""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_persample import _torch
from lightning_persample.gradients.forms._basic import Dense, Factored, Form
from lightning_persample.gradients.forms._combined import Combined, ParameterView, Streamed
from lightning_persample.gradients.forms._precision import full_precision, wide_dtype
from lightning_persample.gradients.forms._products import SPLIT_ERROR

# The most that rounding may have done to a squared norm, in the worst case. Half-precision operands are allowed more,
# as their norms are raised by that worst case, and their gradients have few digits to begin with.
_NORM_TOLERANCE, _HALF_NORM_TOLERANCE = 1e-4, 2e-3
_TRUNCATION = 2.0**-11  # Tensor cores round their float32 sums towards zero, and so understate a long one.
_SHORT_SUM = 2**14
_SMALL = 2**12  # Up to this many elements a sample, a copy costs less than the calls that it saves.

Put = Callable[[str, Callable[[Tensor], object]], object]
"""Takes a parameter's name, and a function that adds its weighted sum to a tensor of its shape."""


Stack = tuple[Form, tuple[int, ...], list[int]]
"""`K` parameters of one shape as a form of `K * B` gradients, so that one operation serves all; and their columns."""
Groups = tuple[dict[int, Form], list[Stack]]
"""The forms that stand alone, by column, and stacks of the small ones."""


class MicroBatchGradients:
    """The gradients of one micro-batch's samples: a form for each parameter, or none where the gradient is zero.

    `squared_norms` is `[B, len(names)]`, once it has been measured. What `add_to` adds for a sample is no longer than
    its weight times its norm.
    """

    def __init__(self, positions: list[int], parameters: dict[str, nn.Parameter], forms: dict[str, Form]) -> None:
        self.positions = positions
        self.names = list(parameters)
        self.forms = forms
        first = next(iter(parameters.values()))
        self.squared_norms = first.new_zeros(len(positions), len(parameters), dtype=wide_dtype(first.dtype))
        self._groups: Groups | None = None
        self._lost: Tensor | None = None
        self.scale = 1.0
        """The forms and their norms hold the gradients times this."""
        self.values: Tensor | None = None
        """`[B, D]`: what each sample's call has reported, with NaN where it has not."""
        self.continued = False
        """Whether other samples of the same micro-batch follow, which a guard has sent to another program."""

    def select(self, samples: slice) -> "MicroBatchGradients":
        """Some neighbouring samples, whose norms are still to be measured."""
        part = copy.copy(self)
        part.positions, part.squared_norms = self.positions[samples], self.squared_norms[samples]
        part.forms, part._groups = {name: form.select(samples) for name, form in self.forms.items()}, None
        part.values = None if self.values is None else self.values[samples]
        return part

    def _measure_on_device(self, by_parameter: bool) -> Tensor:
        """Fill in the norms without waiting for the device, and return one flag there: whether they can be used.

        If it is false, a norm is not finite or has lost its digits.
        """
        with full_precision(self.squared_norms.device):
            squared, terms, in_halves = self._norms()
            totals = squared.sum(1, keepdim=True)
            sound, self._lost = totals.amax() < torch.inf, None
            if terms is not None:
                rounding = terms * torch.finfo(squared.dtype).eps
                tolerance = _HALF_NORM_TOLERANCE if in_halves else _NORM_TOLERANCE
                self._lost = (rounding > tolerance * (squared if by_parameter else totals)).any(0)
                sound &= ~self._lost.any()
                squared.clamp_(min=0)
                if in_halves:
                    squared = squared.add_(rounding).sqrt_().add_(terms.sqrt(), alpha=SPLIT_ERROR).square_()
            self.squared_norms = squared.mul_((1 + _TRUNCATION) ** 2) if in_halves else squared
        return sound

    def measure(self, by_parameter: bool) -> bool:
        """Fill in the norms, and return whether all are finite. It waits for the device once if they are sound.

        A norm whose terms nearly cancel has lost its digits, and so has the weighted sum. Both are then taken from
        the gradients themselves. What counts as lost is relative to the parameter's norm, or to the whole model's.
        """
        if self._measure_on_device(by_parameter):
            return True
        if not self.squared_norms.sum(1).isfinite().all():
            return False
        assert self._lost is not None
        with full_precision(self.squared_norms.device):
            for column in self._lost.nonzero()[:, 0].tolist():
                if (name := self.names[column]) in self.forms:
                    self.forms[name] = Streamed(self.forms[name]).compact()
                    self.squared_norms[:, column] = self.forms[name].norms()[0]
        self._groups = None
        return True

    def add_to(self, totals: Mapping[str, Tensor], weights: Tensor) -> None:
        """`totals[name] += sum_i weights[i] * gradient_i`, for contiguous totals. Weights are `[B]` or `[B, names]`."""
        singles, stacks = self._grouped()
        with full_precision(weights.device):
            for column, form in singles.items():
                total = totals[self.names[column]]
                form.add_to(total, (weights if weights.ndim == 1 else weights[:, column]).to(total))
            for form, shape, columns in stacks:
                targets = [totals[self.names[column]] for column in columns]
                if weights.ndim == 1:
                    own = weights.expand(len(columns), -1)
                else:
                    own = weights.T.index_select(0, indices_on(tuple(columns), weights.device))
                sums = form.sums(own.to(targets[0]))
                _torch.add_each(targets, sums.view(len(columns), *shape).unbind())

    def one_by_one(self, order: Iterable[str], weights: Tensor, put: Put) -> None:
        """`add_to`, where there is no room for all the totals. It keeps to the `order` of names if it can."""
        for name in filter(self.forms.__contains__, order):
            put(name, partial(self._add_one, name, weights))

    def _add_one(self, name: str, weights: Tensor, total: Tensor) -> None:
        part = copy.copy(self)
        part.forms, part._groups = {name: self.forms[name]}, None
        part.add_to({name: total}, weights)

    def _norms(self) -> tuple[Tensor, Tensor | None, bool]:
        """`Form.norms` for all parameters as `[B, len(names)]`, and whether any form is `in_halves`."""
        singles, stacks = self._grouped()
        forms = [*singles.values(), *(form for form, _, _ in stacks)]
        columns = [[column] for column in singles] + [columns for _, _, columns in stacks]
        found = [(own, *form.norms()) for own, form in zip(columns, forms, strict=True)]
        cancelling = [(own, terms) for own, _, terms in found if terms is not None]
        squared = self._table([(own, squared) for own, squared, _ in found])
        return squared, self._table(cancelling) if cancelling else None, any(form.in_halves for form in forms)

    def _table(self, blocks: list[tuple[list[int], Tensor]]) -> Tensor:
        """`[B, len(names)]` from the values `[K * B]` of `K` columns at a time, with zeros in the other columns."""
        like = self.squared_norms
        table = torch.zeros_like(like)
        if blocks:
            rows = torch.cat([values.to(like) for _, values in blocks]).view(-1, like.shape[0])
            table.index_copy_(1, indices_on(tuple([c for columns, _ in blocks for c in columns]), like.device), rows.T)
        return table

    def _grouped(self) -> Groups:
        if self._groups is None:
            self._groups = grouped(self.names, self.forms)
        return self._groups


class StackedGradients(MicroBatchGradients):
    """Made from its groups. Each parameter's own form is cut out of those only if it is asked for."""

    def __init__(self, positions: list[int], parameters: dict[str, nn.Parameter], groups: Groups) -> None:
        super().__init__(positions, parameters, {})
        self._groups = groups
        del self.forms

    @cached_property
    def forms(self) -> dict[str, Form]:  # type: ignore[override]
        (singles, stacks), count = self._grouped(), len(self.positions)
        found = dict(singles)
        for form, shape, columns in stacks:
            for run, column in enumerate(columns):
                own = form.select(slice(run * count, (run + 1) * count))
                found[column] = own if type(own) is Dense else Combined([(ParameterView.whole(own.shape), own)], shape)
        return {self.names[column]: form for column, form in found.items()}


def grouped(names: list[str], forms: Mapping[str, Form]) -> Groups:
    singles: dict[int, Form] = {}
    stacks: list[Stack] = []
    alike: dict[Hashable, dict[int, Form]] = {}
    for column, name in enumerate(names):
        if (form := forms.get(name)) is not None:
            kind = _kind_to_stack(form)
            (singles if kind is None else alike.setdefault(kind, {}))[column] = form
    for each in alike.values():
        if len(each) == 1:
            singles |= each
        else:
            stacks.append((_joined(list(each.values())), next(iter(each.values())).shape, list(each)))
    return singles, stacks


def _kind_to_stack(form: Any) -> Hashable:
    """Equal for small forms that can be joined end to end, and None for any other."""
    if type(form) is Dense:
        tensors = [form.values]
    elif type(form) is Combined and len(form.uses) == 1 and type(use := form.uses[0][1]) is Factored:
        if form.uses[0][0] != ParameterView.whole(use.shape) or math.prod(use.shape) != math.prod(form.shape):
            return None
        tensors = [use.left, use.right]
    else:
        return None
    if not all(0 < each.numel() <= _SMALL * len(each) for each in tensors):
        return None
    return form.shape, *[(each.shape, each.dtype, each.device) for each in tensors]


def _joined(forms: list[Any]) -> Form:
    if type(forms[0]) is Dense:
        return Dense(torch.cat([form.values for form in forms]))
    uses = [form.uses[0][1] for form in forms]
    return Factored(torch.cat([use.left for use in uses]), torch.cat([use.right for use in uses]))


@lru_cache(256)
def indices_on(columns: tuple[int, ...], device: torch.device) -> Tensor:
    """Kept from step to step, as a copy to the device waits for it."""
    with torch.inference_mode(False):
        return torch.tensor(columns, device=device)


class LoopGradient(MicroBatchGradients):
    """One sample's ordinary gradient. With a weight of zero it adds nothing, even if it is not finite."""

    def __init__(self, position: int, parameters: dict[str, nn.Parameter], gradients: dict[str, Tensor]) -> None:
        super().__init__([position], parameters, {name: Dense(gradient[None]) for name, gradient in gradients.items()})
        self._gradients = gradients
        short = [
            name
            for name, gradient in gradients.items()
            if gradient.dtype == self.squared_norms.dtype and (gradient.numel() <= _SHORT_SUM or not gradient.is_cpu)
        ]
        norms = dict(zip(short, _torch.norm_each([gradients[name] for name in short]) if short else (), strict=True))
        norms |= {name: self.forms[name].norms()[0][0].sqrt_() for name in gradients.keys() - norms.keys()}
        zero = self.squared_norms[0, 0]
        self.squared_norms = torch.stack([norms.get(name, zero).to(zero.device) for name in self.names]).square_()[None]

    def add_to(self, totals: Mapping[str, Tensor], weights: Tensor) -> None:
        columns = [column for column, name in enumerate(self.names) if name in self.forms]
        each = weights[0].expand(len(self.names))
        with torch.no_grad():
            if weights.is_cpu:
                factors = each.tolist()
                for column in columns:
                    if factors[column]:
                        name = self.names[column]
                        totals[name].add_(self._gradients[name], alpha=factors[column])
                return
            unused = each == 0
            for column in columns:
                name = self.names[column]
                totals[name].addcmul_(self._gradients[name].masked_fill(unused[column], 0), each[column])
