"""A model under FSDP2 (Zhao et al., arXiv 2304.11277), made to look like an ordinary one for a private step.

FSDP's own hooks need all ranks to run the same passes, and average gradients before they can be clipped. So they rest
during the step, and each sharded parameter gives way to a stand-in. When an operator reads one, its unit is gathered:
the parameters of one call of `fully_shard`.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_persample import _torch
from lightning_persample._patch import patch_method
from lightning_persample.distributed._buckets import buckets_of
from lightning_persample.distributed._exchange import Exchange
from lightning_persample.distributed._gathered import Gathered
from lightning_persample.distributed._placement import Placement
from lightning_persample.distributed._ranks import Ranks
from lightning_persample.distributed._sharded_sum import ShardedSum
from lightning_persample.gradients.recording._functions import without_fused_recurrence
from lightning_persample.model._index import ModelIndex
from lightning_persample.model._sharding import fsdp_modules, local, reshard
from lightning_persample.model._stand_in import Source, StandIn

T = TypeVar("T")

_READS_NO_VALUE = frozenset(
    "__get__ __set__ __hash__ __len__ dim element_size is_complex is_floating_point is_inference numel size "
    "stride".split()
)
_READS_ADDRESSES = (nn.RNNBase, "flatten_parameters"), (nn.RNN, "forward"), (nn.LSTM, "forward"), (nn.GRU, "forward")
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
        buckets = []
        for unit, group in enumerate(groups.values()):
            members = {
                names[p]: (p, group.dtype if group.dtype and p.is_floating_point() else p.dtype)
                for p in group.parameters
                if p in names
            }
            buckets.append(buckets_of(unit, members, ranks.world_size))
            for name, (parameter, dtype) in members.items():
                self._unit_of[parameter] = unit
                source = Source(partial(self._fetch, unit, name), partial(self._refuse, name), parameter)
                like = torch.empty(parameter.shape, dtype=dtype, device="meta")
                self._stand_ins[parameter] = nn.Parameter(StandIn(source, like, parameter.device), requires_grad=False)
        self._dtypes = {parameter: parameter.dtype for parameter in self._stand_ins}
        self._names = {parameter: names[parameter] for parameter in self._stand_ins}
        self._gathered = Gathered(buckets, ranks.world_size, lambda unit: self._exchange.gather(unit))
        self._exchange: Exchange = Exchange(ranks, self._gathered.start, error)

    def settle(self) -> None:
        """A forward pass with no backward pass, as in validation, leaves the outermost unit gathered."""
        reshard(self._modules)

    def knows(self, sharded: list[nn.Parameter]) -> bool:
        return self._dtypes == {parameter: parameter.dtype for parameter in sharded}

    def serving(self, work: Callable[[], T]) -> Callable[[], T]:
        def finished() -> T:
            result = work()
            self._gathered.wait()
            return result

        def served() -> Any:
            self._gathered.open({name: local(parameter) for parameter, name in self._names.items()})
            try:
                return self._exchange.run(finished)
            finally:
                self._gathered.close()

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
            for kind, method in _READS_ADDRESSES:
                stack.enter_context(patch_method(kind, method, _unfused_if_sharded(getattr(kind, method))))
            stack.enter_context(self._without_dtensors())
            yield

    def new_sum(self, parameters: Mapping[str, nn.Parameter], *, extra: int) -> ShardedSum:
        return ShardedSum(
            parameters, self._ranks, self._unit_of, self._exchange, self._gathered.drop_inner_units, extra=extra
        )

    def _fetch(self, unit: int, name: str) -> Tensor:
        if not self._gathered.shards:
            self._refuse(name, "is read after the step, through a reference that the loss kept. Keep a clone() of it")
        return self._gathered.read(unit)[name]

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


def _unfused_if_sharded(method: Callable[..., T]) -> Callable[..., T]:
    """cuDNN's recurrent kernels find their weights by address, and a stand-in has none."""

    def call(layer: nn.Module, *args: Any, **kwargs: Any) -> T:
        sharded = any(isinstance(each, StandIn) for each in layer.parameters())
        with without_fused_recurrence() if sharded else nullcontext():
            return method(layer, *args, **kwargs)

    return call


def _copy_requires_grad(sources: Iterable[Tensor], targets: Iterable[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.requires_grad = source.requires_grad
