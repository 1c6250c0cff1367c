"""Where the sum of a step's gradients lives, and how the ranks add theirs up."""

import hashlib
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_persample.distributed._collectives import all_gather, reduce_scatter
from lightning_persample.distributed._ranks import Ranks
from lightning_persample.gradients.forms._micro_batch import MicroBatchGradients
from lightning_persample.model._sharding import is_distributed

_ALIGNMENT = 64  # elements; matrix kernels are fastest on aligned outputs


class Part(NamedTuple):
    """A run of one parameter's elements."""

    name: str
    start: int
    size: int
    device: torch.device
    dtype: torch.dtype


class Share(NamedTuple):
    """The values of one flat tensor that a rank owns, and where in them each part lies."""

    values: Tensor
    places: dict[Part, slice]


class FlatSum:
    """A sum that every rank holds whole, in one flat tensor for each device and dtype, so most models reduce once.

    It starts at zero. `ShardedSum` is the other kind. Each element has one owner: `collect` brings it the sum over all
    ranks, it may change that, and `distribute` gives the result to the others.

    Attributes:
        totals: A view in each parameter's shape, float32 or wider.
        owned: Flat views that together cover the totals that this rank holds.
        shares: The values that this rank owns, without `extra`.
        extra: `extra` further numbers, which are summed over all ranks along with the totals. The last rank owns them.
        layout: Equal on two ranks if their sums can be added.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], ranks: Ranks, *, extra: int) -> None:
        self.parameters, self._ranks = parameters, ranks
        self._identity = _identity(parameters)
        self._handed_out: list[weakref.ref[Tensor]] = []
        self.layout = layout_of(parameters)
        groups: dict[tuple[torch.device, torch.dtype], dict[str, nn.Parameter]] = defaultdict(dict)
        for name, parameter in parameters.items():
            groups[parameter.device, torch.promote_types(parameter.dtype, torch.float32)][name] = parameter
        self.flats: list[Tensor] = []
        self.owned: list[Tensor] = []
        self.totals: dict[str, Tensor] = {}
        self.shares: list[Share] = []
        rank, owners = self._owner()
        for (device, dtype), members in groups.items():
            sizes = [_aligned(parameter.numel()) for parameter in members.values()]
            piece = _aligned(max(-(-(sum(sizes) + extra) // owners), extra))
            self.flats.append(torch.zeros(piece * owners, device=device, dtype=dtype))
            self.owned.append(self.flats[-1][: sum(sizes)])
            self.shares.append(Share(self.owned[-1][rank * piece : (rank + 1) * piece], {}))
            offset = -rank * piece  # of a parameter within the share
            for (name, parameter), slot in zip(members.items(), self.owned[-1].split(sizes), strict=True):
                self.totals[name] = slot[: parameter.numel()].view(parameter.shape)
                start, stop = max(offset, 0), min(offset + parameter.numel(), piece)
                if start < stop:
                    self.shares[-1].places[Part(name, start - offset, stop - start, device, dtype)] = slice(start, stop)
                offset += len(slot)
        self.extra = self.flats[0][len(self.flats[0]) - extra :]
        self.owns_extra = ranks.rank == ranks.world_size - 1

    def _owner(self) -> tuple[int, int]:
        """Which piece of each flat tensor this rank owns, and of how many."""
        return self._ranks.rank, self._ranks.world_size

    def reusable_for(self, parameters: Mapping[str, nn.Parameter]) -> bool:
        """Whether these are its parameters, and nobody has kept a gradient that the next sum would overwrite."""
        return _identity(parameters) == self._identity and all(kept() is None for kept in self._handed_out)

    def add(self, gradients: MicroBatchGradients, weights: Tensor) -> None:
        """Add the samples' gradients, with weights `[B]` or `[B, parameters]`."""
        gradients.add_to(self.totals, weights)

    def zero(self) -> None:
        for flat in self.flats:
            flat.zero_()

    def collect(self) -> None:
        if self._ranks.world_size > 1:
            for flat in self.flats:
                reduce_scatter(flat.chunk(self._ranks.world_size)[self._ranks.rank], flat)

    def distribute(self) -> None:
        if self._ranks.world_size > 1:
            for flat in self.flats:
                all_gather(flat, flat.chunk(self._ranks.world_size)[self._ranks.rank])

    def reduce(self) -> None:
        """Sum over the ranks in one collective, where owners have nothing to change. Not for a `ShardedSum`."""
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


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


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
