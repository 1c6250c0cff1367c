"""Two ways around BatchNorm, which mixes the samples of a batch and keeps statistics of them without noise."""

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

from lightning_persample._torch import BatchNorm
from lightning_persample.model._generators import GeneratorStates

_MOST_GROUPS = 32
# On [B, C] inputs a group of one channel is always zero, and a group of two only a sign.
_LEAST_CHANNELS = 4
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

Model = TypeVar("Model", bound=nn.Module)


def replace_batch_norm(model: Model, *, freeze: bool = False) -> Model:
    """Swap each BatchNorm inside `model` for a GroupNorm, or freeze its statistics, in place. Returns `model`.

    Either way the scale and shift are the same parameter objects as before, a layer used in two places stays shared,
    and a subclass keeps whatever else its `forward` does, such as the activation of timm's `BatchNormAct2d`. If one
    layer cannot be handled, none is changed.

    Args:
        model: The module that holds the layers.
        freeze: If False, the running statistics are dropped, and each sample is normalized by itself in at most 32
            groups, of 4 channels or more where the layer has that many (Wu and He, arXiv 1803.08494). If True, each
            layer keeps its statistics and `state_dict` keys, and stays in eval mode through `model.train()`. That
            suits a model that was pretrained on public data: epsilon does not cover the statistics.
    """
    if isinstance(model, BatchNorm) and not freeze:
        raise ValueError(f"A bare {type(model).__name__} cannot be replaced in place. Pass the module that holds it.")
    found = [(path, m) for path, m in model.named_modules(remove_duplicate=False) if isinstance(m, BatchNorm)]
    for path, layer in found:
        if obstacle := _obstacle(layer, freeze):
            raise ValueError(f"'{path}' ({type(layer).__name__}) {obstacle}")
    if freeze:
        for _, layer in found:
            layer.__class__ = _frozen_class(_unfrozen_class(layer))
            layer.training = False
        return model
    swaps = {layer: _group_norm(layer) for _, layer in found}
    for path, layer in found:
        parent, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent), name, swaps[layer])
    return model


def batch_norm_problems(modules: Iterable[tuple[str, nn.Module]]) -> list[str]:
    """The refusals for the BatchNorm layers among `modules`, which are given by path. Each names its layers once."""
    layers = {path: module for path, module in modules if isinstance(module, BatchNorm)}
    untracked = {path: m for path, m in layers.items() if m.running_mean is None}
    training = {path: m for path, m in layers.items() if m.training and path not in untracked}
    problems = []
    if training:
        problems.append(
            f"{_names(training)}: BatchNorm in training mode mixes the samples of a batch, even when its weights are "
            "frozen. Call lightning_persample.replace_batch_norm(model, freeze=True) to keep pretrained statistics "
            "fixed in eval mode, or replace_batch_norm(model) to swap in GroupNorm."
        )
    if untracked:
        problems.append(
            f"{_names(untracked)}: BatchNorm without running statistics mixes the samples of a batch, even in eval "
            "mode. Call lightning_persample.replace_batch_norm(model) to swap in GroupNorm."
        )
    return problems


def _names(layers: dict[str, Any]) -> str:
    by_type: dict[str, list[str]] = {}
    for path, layer in layers.items():
        by_type.setdefault(type(layer).__name__, []).append(f"'{path}'" if path else "The model")
    return " and ".join(f"{', '.join(paths)} ({kind})" for kind, paths in by_type.items())


def _obstacle(layer: BatchNorm, freeze: bool) -> str | None:
    if isinstance(layer, LazyModuleMixin):
        return "has no size yet. Run one forward pass first."
    if freeze:
        return "has no running statistics to freeze. Leave out freeze=True." if layer.running_mean is None else None
    if _has_own_forward(layer) and _normalizes_by_hand(layer):
        return (
            "has a forward that calls neither F.batch_norm nor super().forward, so there is no place for a GroupNorm "
            "in it. Pass freeze=True, or replace that layer by hand."
        )
    return None


def _has_own_forward(layer: BatchNorm) -> bool:
    return type(layer).forward not in (BatchNorm.forward, nn.SyncBatchNorm.forward)


def _normalizes_by_hand(layer: BatchNorm) -> bool:
    """Whether a copy takes some tensor of two to five axes, and never asks for a batch norm."""
    like = next(iter(layer.state_dict().values()), torch.ones(()))
    mode, ran = _BatchNormAsGroupNorm(1, layer.eps), False
    for axes in range(4):
        with suppress(Exception), GeneratorStates([like.device]).put_back():
            twin, x = copy.deepcopy(layer).eval(), like.new_ones(2, layer.num_features, *[2] * axes)
            with mode:
                twin.forward(x)
            ran = True
    return ran and not mode.asked


class _Frozen:
    """Keeps a BatchNorm in eval mode. Its children, such as a dropout, still follow `train()`."""

    def __setattr__(self, name: str, value: Any) -> None:
        # Here and not in train(), as Lightning sets the flag directly after a validation.
        super().__setattr__(name, False if name == "training" else value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The class is made at run time, so pickle cannot find it by name.
        return _new_frozen, (_unfrozen_class(self),), *super().__reduce_ex__(2)[2:]


@cache
def _frozen_class(kind: type) -> Any:
    return type(f"Frozen{kind.__name__}", (_Frozen, kind), {"__module__": __name__})


def _unfrozen_class(layer: object) -> Any:
    return type(layer).__bases__[1] if isinstance(layer, _Frozen) else type(layer)


def _new_frozen(kind: type) -> Any:
    return object.__new__(_frozen_class(kind))


def _group_norm(old: BatchNorm) -> nn.GroupNorm:
    channels = old.num_features
    most = max(1, min(_MOST_GROUPS, channels // _LEAST_CHANNELS))
    groups = max(count for count in range(1, most + 1) if channels % count == 0)
    if _has_own_forward(old):
        return GroupNormInForward(old, groups)
    new = nn.GroupNorm(groups, channels, eps=old.eps, affine=old.affine)
    new.weight, new.bias = old.weight, old.bias
    return new.train(old.training)


class GroupNormInForward(nn.GroupNorm):
    """Runs the `forward` of a BatchNorm subclass, with a group norm wherever that asks for a batch norm.

    It takes over the layer's parameters, children and attributes, and drops its running statistics.
    """

    def __init__(self, old: BatchNorm, groups: int) -> None:
        super().__init__(groups, old.num_features, eps=old.eps, affine=old.affine)
        vars(self).update(
            {name: value.copy() if isinstance(value, dict | set) else value for name, value in vars(old).items()}
        )
        for name in _STATISTICS:
            self.register_buffer(name, None)
        self.track_running_stats = False
        self._source = _unfrozen_class(old)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # An object of the old class with this module's attributes, since super() in its forward needs one.
        layer = object.__new__(self._source)
        # In training mode SyncBatchNorm would talk to the other ranks, and never reach F.batch_norm.
        layer.__dict__ = vars(self) | {"training": False} if isinstance(layer, nn.SyncBatchNorm) else vars(self)
        with _BatchNormAsGroupNorm(self.num_groups, self.eps):
            return layer.forward(*args, **kwargs)


class _BatchNormAsGroupNorm(TorchFunctionMode):
    def __init__(self, groups: int, eps: float) -> None:
        super().__init__()
        self._groups, self._eps, self.asked = groups, eps, False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            order = ("input", "running_mean", "running_var", "weight", "bias")
        elif func is torch.batch_norm:
            order = ("input", "weight", "bias", "running_mean", "running_var")
        else:
            return func(*args, **(kwargs or {}))
        self.asked = True
        given: dict[str, Tensor] = dict(zip(order, args, strict=False)) | (kwargs or {})
        return F.group_norm(given["input"], self._groups, given.get("weight"), given.get("bias"), self._eps)
