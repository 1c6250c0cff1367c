"""The sum of a step's gradients, of which each rank holds only its own shard."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_persample._torch import add_each
from lightning_persample.distributed._buckets import Bucket, buckets_of, piece_size
from lightning_persample.distributed._collectives import all_gather, summed_row
from lightning_persample.distributed._exchange import Exchange
from lightning_persample.distributed._ranks import Ranks
from lightning_persample.distributed._sum import FlatSum, layout_of
from lightning_persample.gradients.forms._micro_batch import LoopGradient, MicroBatchGradients
from lightning_persample.gradients.forms._precision import wide_dtype
from lightning_persample.model._sharding import is_distributed

_NO_UNIT = -1


class ShardedSum(FlatSum):
    """A rank holds only what it owns: `totals` are its pieces, flat and padded. The first rank owns `extra`.

    A micro-batch's weighted sum is made for one bucket at a time, and sent to the owners at once. The sum for a
    parameter that FSDP does not shard is cut up all the same, and is put together when the step ends.

    Args:
        units: The FSDP unit of each sharded parameter.
        make_room: Frees the weights of a pass that has ended, before its sums take their place.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        ranks: Ranks,
        units: Mapping[nn.Parameter, int],
        exchange: Exchange,
        make_room: Callable[[], None],
        *,
        extra: int,
    ) -> None:
        pieces: dict[str, Any] = {
            name: torch.empty((), dtype=p.dtype, device=p.device).expand(piece_size(p, ranks.world_size))
            for name, p in parameters.items()
        }
        super().__init__(pieces, ranks, extra=extra)
        self.parameters, self.layout, self.owns_extra = parameters, layout_of(parameters), ranks.rank == 0
        self._exchange, self._make_room = exchange, make_room
        exchange.add_to(self)
        by_unit: dict[int, dict[str, tuple[Tensor, torch.dtype]]] = defaultdict(dict)
        for name, parameter in parameters.items():
            by_unit[units.get(parameter, _NO_UNIT)][name] = parameter, wide_dtype(parameter.dtype)
        self._buckets = [each for unit in sorted(by_unit) for each in buckets_of(unit, by_unit[unit], ranks.world_size)]
        self._bucket_of = {name: index for index, bucket in enumerate(self._buckets) for name in bucket.shapes}
        self._unsent: dict[int, Tensor] = {}
        self._held: list[tuple[MicroBatchGradients, Tensor]] = []
        self._whole: dict[str, Tensor] = {}

    def _owner(self) -> tuple[int, int]:
        return 0, 1

    def reusable_for(self, parameters: Mapping[str, nn.Parameter]) -> bool:
        return False  # There is no telling who has kept the local part of a gradient.

    def add(self, gradients: MicroBatchGradients, weights: Tensor) -> None:
        """The other ranks need not call this as often, nor with the same parameters.

        The parts of one micro-batch wait for each other, and are sent together.
        """
        if isinstance(gradients, LoopGradient):  # Its backward pass decides the order.
            self._add_held()
            gradients.one_by_one(reversed(self._bucket_of), weights, self._put)
            self._send()
            return
        self._held.append((gradients, weights))
        if not gradients.continued:
            self._make_room()
            self._add_held()

    def zero(self) -> None:
        self._held, self._unsent = [], {}
        super().zero()

    def _add_held(self) -> None:
        adders: dict[str, list[Callable[[Tensor], object]]] = defaultdict(list)
        while self._held:
            gradients, weights = self._held.pop()
            gradients.one_by_one(self._bucket_of, weights, lambda name, add_to: adders[name].append(add_to))
        for name in filter(adders.__contains__, reversed(self._bucket_of)):
            self._put(name, *adders[name])
        self._send()

    def _put(self, name: str, *adders: Callable[[Tensor], object]) -> None:
        bucket = self._buckets[index := self._bucket_of[name]]
        if any(self._buckets[other].unit != bucket.unit for other in self._unsent):
            self._send()
        shape, own = bucket.shapes[name], self.totals[name]
        pieces = own.new_zeros(self._ranks.world_size, len(own))
        for add_to in adders:
            add_to(pieces.view(-1)[: shape.numel()].view(shape))
        if len(bucket.shapes) == 1:
            self._exchange.add(index, pieces)
            return
        if index not in self._unsent:
            self._unsent[index] = self._empty(bucket)
        self._unsent[index][:, bucket.columns[name]] = pieces

    def _send(self) -> None:
        while self._unsent:
            self._exchange.add(index := max(self._unsent), self._unsent.pop(index))

    def _empty(self, bucket: Bucket) -> Tensor:
        return self.totals[next(iter(bucket.shapes))].new_zeros(self._ranks.world_size, bucket.width)

    def reduce_bucket(self, index: int, buffer: Tensor | None) -> None:
        """All ranks call this together. Those with nothing to add give no buffer."""
        bucket = self._buckets[index]
        row = summed_row(self._empty(bucket) if buffer is None else buffer)
        add_each([self.totals[name] for name in bucket.shapes], [row[at] for at in bucket.columns.values()])

    def collect(self) -> None:
        assert not self._held
        self._ranks.sum(self.extra)

    def distribute(self) -> None:
        self._ranks.copy_from_rank_zero([self.extra])
        for bucket in self._buckets:
            if bucket.unit == _NO_UNIT:
                buffer = self._empty(bucket)
                all_gather(buffer.view(-1), bucket.packed(self.totals))
                self._whole |= {name: bucket.whole(buffer, name) for name in bucket.shapes}

    def zero_row(self, name: str, row: int) -> None:
        if name in self._whole:
            self._whole[name][row].zero_()
        elif name in self.totals:
            rows = self.totals[name].view(-1, *self.parameters[name].shape[1:])
            if row // len(rows) == self._ranks.rank:
                rows[row % len(rows)].zero_()

    def by_parameter(self) -> dict[nn.Parameter, Tensor]:
        """Each total laid out as its parameter is."""
        gradients = {}
        parameter: Any
        for name, parameter in self.parameters.items():
            if not is_distributed(parameter):
                gradients[parameter] = torch.empty_like(parameter).copy_(self._whole[name])
                continue
            with torch.no_grad():
                shape = parameter.to_local().shape
            shard = self.totals[name][: shape.numel()].view(shape).to(parameter.dtype)
            gradients[parameter] = DTensor.from_local(
                shard, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
            )
        return gradients
