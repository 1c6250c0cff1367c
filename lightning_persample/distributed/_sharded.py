"""A model under FSDP2 (Zhao et al., arXiv 2304.11277), made to look like an ordinary one for a private step.

FSDP's own hooks need all ranks to run the same passes, and average gradients before they can be clipped. So they rest
during the step, and each sharded parameter gives way to a stand-in. When an operator reads one, its unit is gathered:
the parameters of one call of `fully_shard`. A rank keeps those that it read last, in the room of the two largest.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_persample import _torch
from lightning_persample._patch import patch_method
from lightning_persample.distributed._buckets import buckets_of
from lightning_persample.distributed._exchange import Exchange, all_gather
from lightning_persample.distributed._placement import Placement
from lightning_persample.distributed._ranks import Ranks
from lightning_persample.distributed._sharded_sum import ShardedSum
from lightning_persample.gradients._memory import return_freed_memory
from lightning_persample.model._index import ModelIndex
from lightning_persample.model._sharding import fsdp_modules, local, reshard
from lightning_persample.model._stand_in import Source, StandIn

T = TypeVar("T")

_READS_NO_VALUE = frozenset(
    "__get__ __set__ __hash__ __len__ dim element_size is_complex is_floating_point is_inference numel size "
    "stride".split()
)
_KEPT_SHARD = (
    "The loss uses a sharded tensor (a DTensor) that it did not get from the model, such as one from an optimizer or "
    "from a list of parameters that was made earlier. Its gradient would be lost. Call model.parameters() within the "
    "loss, which gives whole weights there, or use the optimizer's weight_decay."
)


class Sharded(Placement):
    """A model that `fully_shard` has spread over all ranks."""

    def __init__(self, model: nn.Module, ranks: Ranks, error: type[Exception]) -> None:
        super().__init__(ranks)
        self._model, self._error = model, error
        self._modules = fsdp_modules(model)
        self.settle()
        names = {parameter: name for name, parameter in model.named_parameters()}
        # Modules that were sharded in one call share their group.
        groups = {group.parameters: group for module in self._modules for group in _torch.fsdp_groups(module)}
        self._unit_of: dict[nn.Parameter, int] = {}
        self._stand_ins: dict[nn.Parameter, Any] = {}
        self._buckets = []
        for unit, group in enumerate(groups.values()):
            members = {
                names[p]: (p, group.dtype if group.dtype and p.is_floating_point() else p.dtype)
                for p in group.parameters
                if p in names
            }
            self._buckets.append(buckets_of(unit, members, ranks.world_size))
            for name, (parameter, dtype) in members.items():
                self._unit_of[parameter] = unit
                source = Source(partial(self._fetch, unit, name), partial(self._refuse, name), parameter)
                like = torch.empty(parameter.shape, dtype=dtype, device="meta")
                self._stand_ins[parameter] = nn.Parameter(StandIn(source, like, parameter.device), requires_grad=False)
        self._dtypes = {parameter: parameter.dtype for parameter in self._stand_ins}
        self._sizes = [sum(bucket.width * bucket.dtype.itemsize for bucket in unit) for unit in self._buckets]
        self._room = sum(sorted(self._sizes)[-2:])
        self._names = {parameter: names[parameter] for parameter in self._stand_ins}
        self._exchange = Exchange(ranks, self._gather, error)
        self._shards: dict[str, Tensor] = {}  # Filled while the ranks serve each other.
        self._gathered: dict[int, dict[str, Tensor]] = {}  # The latest comes last.

    def settle(self) -> None:
        """A forward pass with no backward pass, as in validation, leaves the outermost unit gathered."""
        reshard(self._modules)

    def knows(self, sharded: list[nn.Parameter]) -> bool:
        return self._dtypes == {parameter: parameter.dtype for parameter in sharded}

    def serving(self, work: Callable[[], T]) -> Callable[[], T]:
        def served() -> Any:
            self._shards = {name: local(parameter) for parameter, name in self._names.items()}
            try:
                return self._exchange.run(work)
            finally:
                self._shards, self._gathered = {}, {}

        return served

    @contextmanager
    def readable(self) -> Iterator[None]:
        _copy_requires_grad(self._stand_ins.keys(), self._stand_ins.values())
        with ExitStack() as stack:
            stack.callback(_copy_requires_grad, self._stand_ins.values(), self._stand_ins.keys())
            for module in ModelIndex.of(self._model).modules.values():
                table = _torch.parameters_of(module)
                for name, parameter in list(table.items()):
                    if parameter in self._stand_ins:
                        stack.callback(table.__setitem__, name, parameter)
                        table[name] = self._stand_ins[parameter]
            for module in self._modules:
                stack.enter_context(_torch.fsdp_only_casting(module))
            stack.enter_context(self._without_dtensors())
            yield

    def new_sum(self, parameters: Mapping[str, nn.Parameter], *, extra: int) -> ShardedSum:
        return ShardedSum(parameters, self._ranks, self._unit_of, self._exchange, extra=extra)

    def _fetch(self, unit: int, name: str) -> Tensor:
        if not self._shards:
            self._refuse(name, "is read after the step, through a reference that the loss kept. Keep a clone() of it")
        if unit not in self._gathered:
            while sum(self._sizes[each] for each in (unit, *self._gathered)) > self._room:
                del self._gathered[next(iter(self._gathered))]
            if self._shards[name].is_cpu:
                return_freed_memory()
            self._exchange.gather(unit)
        self._gathered[unit] = weights = self._gathered.pop(unit)
        return weights[name]

    def _gather(self, unit: int, keep: bool) -> None:
        """All ranks call this together. Those that only serve the others do not `keep` the weights."""
        weights: dict[str, Tensor] = {}
        for bucket in self._buckets[unit]:
            row = bucket.packed(self._shards)
            buffer = row.new_empty(self._ranks.world_size, bucket.width)
            all_gather(buffer.view(-1).view(torch.uint8), row.view(torch.uint8))
            weights |= {name: bucket.whole(buffer, name) for name in bucket.shapes if keep}
        if keep:
            self._gathered[unit] = weights

    def _refuse(self, name: str, fault: str) -> NoReturn:
        raise self._error(f"The sharded parameter '{name}' {fault}.")

    @contextmanager
    def _without_dtensors(self) -> Iterator[None]:
        """A real parameter in the loss would get no gradient, and its collectives would wait for ever."""
        thread = threading.get_ident()  # Another may be writing a checkpoint.

        def guarded(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                if threading.get_ident() == thread:
                    raise self._error(_KEPT_SHARD)
                return method(*args, **kwargs)

            return call

        def torch_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            with _torch.without_function_modes():
                return (func if func.__name__ in _READS_NO_VALUE else guarded(func))(*args, **kwargs or {})

        with (
            patch_method(DTensor, "__torch_function__", classmethod(torch_function)),
            patch_method(DTensor, "to_local", guarded(DTensor.to_local)),
            patch_method(DTensor, "redistribute", guarded(DTensor.redistribute)),
        ):
            yield


def _copy_requires_grad(sources: Iterable[Tensor], targets: Iterable[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.requires_grad = source.requires_grad
