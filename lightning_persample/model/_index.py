"""One look at a model's modules, for everything that needs to know what the model holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from lightning_persample import _torch

_CACHED: dict[int, "ModelIndex"] = {}


class ModelIndex:
    """A model's modules by path. What can change without a module being added or removed is read afresh."""

    def __init__(self, model: nn.Module) -> None:
        self.modules: dict[str, nn.Module] = dict(model.named_modules())

    @classmethod
    def of(cls, model: nn.Module) -> "ModelIndex":
        return _CACHED.get(id(model)) or cls(model)

    @property
    def modes(self) -> list[bool]:
        """Whether each module is in training mode."""
        return [module.training for module in self.modules.values()]

    @property
    def batch_norms(self) -> list[str]:
        """The paths of the BatchNorm layers that use the batch's statistics."""
        return [path for path, norm in self._batch_norms.items() if norm.training or norm.running_mean is None]

    @property
    def trainable(self) -> dict[str, nn.Parameter]:
        """The parameters that require a gradient, named and ordered as by `named_parameters`."""
        found: dict[int, tuple[str, nn.Parameter]] = {}
        for prefix, table in self._parameter_tables:
            for name, parameter in table.items():
                if parameter is not None and parameter.requires_grad and id(parameter) not in found:
                    found[id(parameter)] = prefix + name, parameter
        return dict(found.values())

    @cached_property
    def devices(self) -> set[torch.device]:
        """Where the parameters are."""
        return {each.device for _, table in self._parameter_tables for _, each in table.items() if each is not None}

    @cached_property
    def recurrent(self) -> list[nn.Module]:
        return [module for module in self.modules.values() if isinstance(module, nn.RNNBase)]

    @cached_property
    def compiled(self) -> bool:
        return any(map(_torch.is_compiled, self.modules.values()))

    @cached_property
    def lazy(self) -> bool:
        return any(isinstance(module, LazyModuleMixin) for module in self.modules.values())

    @cached_property
    def _batch_norms(self) -> dict[str, _torch.BatchNorm]:
        return {path: module for path, module in self.modules.items() if isinstance(module, _torch.BatchNorm)}

    @cached_property
    def _parameter_tables(self) -> list[tuple[str, dict[str, nn.Parameter | None]]]:
        return [(f"{path}." if path else "", _torch.parameters_of(module)) for path, module in self.modules.items()]


@contextmanager
def indexed(model: nn.Module) -> Iterator[ModelIndex]:
    """Walk the modules once for this whole block, in which none is added or removed."""
    if id(model) in _CACHED:
        yield _CACHED[id(model)]
        return
    _CACHED[id(model)] = index = ModelIndex(model)
    try:
        yield index
    finally:
        del _CACHED[id(model)]
