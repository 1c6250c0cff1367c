"""The gradients of some samples of a logical batch, with their norms."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_persample.gradients._combined import Streamed
from lightning_persample.gradients._forms import Dense, Form
from lightning_persample.gradients._precision import full_precision, squared_norms, wide_dtype

_NORM_TOLERANCE = 1e-4  # The most that rounding may have done to a squared norm, in the worst case.
_SHORT_SUM = 2**14


class Part:
    """`squared_norms` is `[B, len(names)]`. A parameter with no form has a gradient of zero."""

    def __init__(self, positions: list[int], parameters: dict[str, nn.Parameter], forms: dict[str, Form]) -> None:
        self.positions = positions
        self.names = list(parameters)
        self.forms = forms
        first = next(iter(parameters.values()))
        self.squared_norms = first.new_zeros(len(positions), len(parameters), dtype=wide_dtype(first.dtype))

    def measure(self, by_parameter: bool) -> bool:
        """Fill in the norms, and say whether all are finite. It waits for the device once.

        A norm whose terms nearly cancel has lost its digits, and so has the weighted sum. Both are then taken from
        the gradients themselves. What counts as lost is relative to the parameter's norm, or to the whole model's.
        """
        with full_precision(self.squared_norms.device):
            zeros = self.squared_norms[:, 0]
            found = [self.forms[name].norms() if name in self.forms else (zeros, None) for name in self.names]
            squared = torch.stack([own.to(zeros.device) for own, _ in found], 1)
            terms = torch.stack([zeros if terms is None else terms.to(zeros.device) for _, terms in found], 1)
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
            for column, name in enumerate(self.names):
                if name in self.forms:
                    own = weights if weights.ndim == 1 else weights[:, column]
                    self.forms[name].add_to(totals[name], own.to(totals[name]))


class OnePart(Part):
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
        norms |= {name: squared_norms(gradients[name][None])[0].sqrt() for name in gradients.keys() - norms.keys()}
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
