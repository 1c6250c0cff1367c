"""The gradients of some samples of a logical batch, with their norms."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_persample.gradients.forms._basic import Dense, Form
from lightning_persample.gradients.forms._combined import Streamed
from lightning_persample.gradients.forms._precision import full_precision, wide, wide_dtype

_NORM_TOLERANCE = 1e-4  # The most that rounding may have done to a squared norm, in the worst case.
_SHORT_SUM = 2**14
_SMALL = 2**12  # Up to this many elements a sample, a copy costs less than the calls that it saves.


@dataclass
class _Stack:
    """The dense gradients `[K, B, n]` of `K` small parameters of one size, for which one operation does the work."""

    columns: list[int]
    values: Tensor


class MicroBatchGradients:
    """`squared_norms` is `[B, len(names)]`. A parameter with no form has a gradient of zero."""

    def __init__(self, positions: list[int], parameters: dict[str, nn.Parameter], forms: dict[str, Form]) -> None:
        self.positions = positions
        self.names = list(parameters)
        self.forms = forms
        first = next(iter(parameters.values()))
        self.squared_norms = first.new_zeros(len(positions), len(parameters), dtype=wide_dtype(first.dtype))
        self._stacks: list[_Stack] = []

    def measure(self, by_parameter: bool) -> bool:
        """Fill in the norms, and say whether all are finite. It waits for the device once.

        A norm whose terms nearly cancel has lost its digits, and so has the weighted sum. Both are then taken from
        the gradients themselves. What counts as lost is relative to the parameter's norm, or to the whole model's.
        """
        with full_precision(self.squared_norms.device):
            zeros = self.squared_norms[:, 0]
            self._stacks = self._stacked()
            found = {column: self.forms[name].norms() for column, name in self._unstacked()}
            for stack in self._stacks:
                rows = torch.linalg.vector_norm(stack.values, dim=2).square_()
                found |= {column: (row, None) for column, row in zip(stack.columns, rows.unbind(), strict=True)}
            ordered = [found.get(column, (zeros, None)) for column in range(len(self.names))]
            squared = torch.stack([own.to(zeros.device) for own, _ in ordered], 1)
            terms = torch.stack([zeros if terms is None else terms.to(zeros.device) for _, terms in ordered], 1)
            reference = squared if by_parameter else squared.sum(1, keepdim=True)
            lost = (terms * torch.finfo(squared.dtype).eps > _NORM_TOLERANCE * reference).any(0)
            *flags, finite = torch.cat([lost, squared.sum(1).isfinite().all()[None]]).tolist()
            for column, name in enumerate(self.names):
                if flags[column] and finite:
                    self.forms[name] = Streamed(self.forms[name]).compact()
                    squared[:, column] = self.forms[name].norms()[0]
            self.squared_norms = squared.clamp_(min=0)
        return bool(finite)

    def add_to(self, totals: Mapping[str, Tensor], weights: Tensor) -> None:
        """`totals[name] += sum_i weights[i] * gradient_i`. Weights are `[B]`, or `[B, len(names)]`."""
        with full_precision(weights.device):
            each = [weights] * len(self.names) if weights.ndim == 1 else weights.unbind(1)
            for column, name in self._unstacked():
                self.forms[name].add_to(totals[name], each[column].to(totals[name]))
            for stack in self._stacks:
                own = torch.stack([each[column] for column in stack.columns]).to(stack.values)
                sums = torch.bmm(own[:, None], stack.values)
                targets = [totals[self.names[column]] for column in stack.columns]
                torch._foreach_add_(targets, sums.view(len(targets), *targets[0].shape).unbind())

    def _stacked(self) -> list[_Stack]:
        alike: dict[Hashable, dict[int, Tensor]] = {}
        for column, name in enumerate(self.names):
            form = self.forms.get(name)
            if isinstance(form, Dense) and 0 < (values := form.values).numel() <= _SMALL * len(form):
                alike.setdefault((values.shape, values.dtype, values.device), {})[column] = values
        return [
            _Stack(
                list(members), wide(torch.stack(list(members.values()))).reshape(len(members), len(self.positions), -1)
            )
            for members in alike.values()
            if len(members) > 1
        ]

    def _unstacked(self) -> list[tuple[int, str]]:
        stacked = {column for stack in self._stacks for column in stack.columns}
        return [(i, name) for i, name in enumerate(self.names) if name in self.forms and i not in stacked]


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
        norms = dict(zip(short, torch._foreach_norm([gradients[name] for name in short]) if short else (), strict=True))
        norms |= {name: self.forms[name].norms()[0][0].sqrt_() for name in gradients.keys() - norms.keys()}
        zero = self.squared_norms[0, 0]
        self.squared_norms = torch.stack([norms.get(name, zero).to(zero.device) for name in self.names]).square_()[None]

    def add_to(self, totals: Mapping[str, Tensor], weights: Tensor) -> None:
        columns = [column for column, name in enumerate(self.names) if name in self._gradients]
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
