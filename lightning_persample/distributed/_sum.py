"""Where the sum of a step's gradients lives, and how the ranks add theirs up."""

import hashlib
import math
import weakref
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_persample.distributed._ranks import Ranks
from lightning_persample.gradients.forms._micro_batch import MicroBatchGradients
from lightning_persample.model._sharding import is_distributed

_ALIGNMENT = 64  # elements; matrix kernels are fastest on aligned outputs


class FlatSum:
    """A sum that every rank holds whole, in one flat tensor for each device and dtype, so most models reduce once.

    It starts at zero. `ShardedSum` is the other kind.

    Attributes:
        totals: A view in each parameter's shape, float32 or wider.
        owned: Flat views that together cover this rank's part of the totals.
        noise_share: The part of the noise's deviation that this rank must add to `owned`.
        extra: `extra` further numbers, which are summed over all ranks along with the totals.
        layout: Equal on two ranks if their sums can be added.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], ranks: Ranks, *, extra: int) -> None:
        self.parameters, self._ranks = parameters, ranks
        self._identity = _identity(parameters)
        self._handed_out: list[weakref.ref[Tensor]] = []
        self.layout = layout_of(parameters)
        self.noise_share = 1 / math.sqrt(ranks.world_size)
        groups: dict[tuple[torch.device, torch.dtype], dict[str, nn.Parameter]] = defaultdict(dict)
        for name, parameter in parameters.items():
            groups[parameter.device, torch.promote_types(parameter.dtype, torch.float32)][name] = parameter
        self.flats: list[Tensor] = []
        self.owned: list[Tensor] = []
        self.totals: dict[str, Tensor] = {}
        for (device, dtype), members in groups.items():
            sizes = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in members.values()]
            self.flats.append(torch.zeros(sum(sizes) + extra, device=device, dtype=dtype))
            self.owned.append(self.flats[-1][: sum(sizes)])
            for (name, parameter), slot in zip(members.items(), self.owned[-1].split(sizes), strict=True):
                self.totals[name] = slot[: parameter.numel()].view(parameter.shape)
        self.extra = self.flats[0][len(self.owned[0]) :]

    def reusable_for(self, parameters: Mapping[str, nn.Parameter]) -> bool:
        """Whether these are its parameters, and nobody has kept a gradient that the next sum would overwrite."""
        return _identity(parameters) == self._identity and all(kept() is None for kept in self._handed_out)

    def add(self, gradients: MicroBatchGradients, weights: Tensor) -> None:
        """Add the samples' gradients, with weights `[B]` or `[B, parameters]`."""
        gradients.add_to(self.totals, weights)

    def reduce(self) -> None:
        for flat in self.flats:
            self._ranks.sum(flat)

    def zero_row(self, name: str, row: int) -> None:
        if name in self.totals:
            self.totals[name][row].zero_()

    def by_parameter(self) -> dict[nn.Parameter, Tensor]:
        """Each total in its parameter's dtype and strides, as fused optimizers need: a view if those already agree."""
        gradients, self._handed_out = {}, []
        for name, parameter in self.parameters.items():
            total = self.totals[name]
            if total.dtype == parameter.dtype and total.stride() == parameter.stride():
                gradients[parameter] = total.detach()
                self._handed_out.append(weakref.ref(gradients[parameter]))
            else:
                gradients[parameter] = torch.empty_like(parameter).copy_(total)
        return gradients


def layout_of(parameters: Mapping[str, nn.Parameter]) -> str:
    described = repr([(name, p.shape, p.dtype) for name, p in parameters.items()])
    return f"{len(parameters)} tensors ({hashlib.sha256(described.encode()).hexdigest()[:16]})"


def _identity(parameters: Mapping[str, nn.Parameter]) -> list[tuple]:
    return [(name, id(p), p.shape, p.dtype, p.device) for name, p in parameters.items()]


@torch.no_grad()
def average_gradients(model: nn.Module, ranks: Ranks) -> None:
    """Replace each `.grad` by its mean over the ranks, as `DistributedDataParallel` does after a backward pass."""
    if ranks.world_size == 1:
        return
    # FSDP averages its own.
    parameters = {name: p for name, p in model.named_parameters() if not is_distributed(p)}
    used = ranks.run(lambda: [name for name, parameter in parameters.items() if parameter.grad is not None])
    if names := dict.fromkeys(name for rank in used for name in rank):
        total = FlatSum({name: parameters[name] for name in names}, ranks, extra=0)
        for name in used[ranks.rank]:
            total.totals[name].add_(parameters[name].grad, alpha=1 / ranks.world_size)  # type: ignore[arg-type]
        total.reduce()
        for parameter, gradient in total.by_parameter().items():
            parameter.grad = gradient
