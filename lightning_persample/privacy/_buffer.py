"""The memory in which a step's noisy sums are built, reused from step to step."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_persample.privacy._histogram import BINS

_ALIGNMENT = 64  # elements; matrix kernels are fastest on aligned outputs
_TAIL = [BINS, BINS, 2]


class SumBuffer:
    """One flat tensor for each device and dtype, which for most models means one, so ranks reduce once a step.

    `totals` are views in each parameter's shape, float32 or wider, that together fill `gradients`. `noisy_counts` and
    `exact_counts` `[BINS]` are views too, for bins laid out around the norm `center`. So are `flags` `[2]`, by which
    a rank tells the others that it is on the graph method, and that a check has failed. Only buffers with the same
    `digest` can be summed.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], center: float) -> None:
        self.parameters = parameters
        self.center = center
        self._layout = _layout(parameters)
        self.digest = hashlib.sha256(repr([(n, p.shape, p.dtype) for n, p in parameters.items()]).encode()).digest()
        groups: dict[tuple[torch.device, torch.dtype], dict[str, nn.Parameter]] = defaultdict(dict)
        for name, parameter in parameters.items():
            groups[parameter.device, torch.promote_types(parameter.dtype, torch.float32)][name] = parameter
        self.flats: list[Tensor] = []
        self.gradients: list[Tensor] = []
        self.totals: dict[str, Tensor] = {}
        for (device, dtype), members in groups.items():
            sizes = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in members.values()]
            flat = torch.zeros(sum(sizes) + sum(_TAIL), device=device, dtype=dtype)
            self.flats.append(flat)
            self.gradients.append(flat[: sum(sizes)])
            for (name, parameter), slot in zip(members.items(), self.gradients[-1].split(sizes), strict=True):
                self.totals[name] = slot[: parameter.numel()].view(parameter.shape)
        self.noisy_counts, self.exact_counts, self.flags = self.flats[0][-sum(_TAIL) :].split(_TAIL)

    def fits(self, parameters: Mapping[str, nn.Parameter]) -> bool:
        return _layout(parameters) == self._layout

    def by_parameter(self) -> dict[nn.Parameter, Tensor]:
        """Each total in its parameter's dtype and strides, as fused optimizers need: a view if those already agree."""
        return {parameter: self._gradient(name, parameter) for name, parameter in self.parameters.items()}

    def _gradient(self, name: str, parameter: nn.Parameter) -> Tensor:
        total = self.totals[name]
        if total.dtype == parameter.dtype and parameter.is_contiguous():
            return total.detach()
        return torch.empty_like(parameter).copy_(total)


def _layout(parameters: Mapping[str, nn.Parameter]) -> list[tuple]:
    return [(name, id(p), p.shape, p.dtype, p.device) for name, p in parameters.items()]
