"""Putting back whatever an extra forward pass changed."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# Hooks, parameters and submodules. A lazy module changes these once, and for good.
_STRUCTURE = frozenset(vars(nn.Module())) - {"_buffers", "training"}


class Snapshot:
    """A model's buffers, metric states and plain attributes, and the random generators that it can reach."""

    def __init__(self, model: nn.Module, *, generators: bool = True) -> None:
        self._undo: list[Callable[[], object]] = []
        self._generators = generators
        devices: set[torch.device] = set()
        for module in model.modules():
            devices.update(p.device for p in module._parameters.values() if p is not None and p.is_cuda)
            if not any(isinstance(p, nn.UninitializedParameter) for p in module._parameters.values()):
                self._undo.append(partial(_refill, vars(module), dict(vars(module))))
                parameters = [p for p in module._parameters.values() if type(p) is nn.Parameter]
                self._undo += [partial(_rebind, parameter, parameter.data) for parameter in parameters]
                for name, value in vars(module).items():
                    if name not in _STRUCTURE:
                        self._keep(value, depth=2)
        if generators:
            self._keep(torch.default_generator)
            self._undo.append(partial(random.setstate, random.getstate()))
            self._undo.append(partial(np.random.set_state, np.random.get_state(legacy=False)))
            for device in devices:
                self._keep(torch.cuda.default_generators[device.index])

    def restore(self) -> None:
        """Go back to the snapshot. It can be done any number of times."""
        for undo in self._undo:
            undo()

    def _keep(self, value: Any, depth: int = 0) -> None:
        if isinstance(value, Tensor):
            if not value.requires_grad and value.layout == torch.strided and not value.is_meta:
                self._undo.append(partial(_rewrite, value, value.clone()))
        elif type(value) in (list, dict, set) or isinstance(value, dict):
            if depth:
                self._undo.append(partial(_refill, value, dict(value) if isinstance(value, dict) else copy.copy(value)))
                # A list grows by appending. A dict's values are also changed in place, as running totals are.
                for item in value.values() if isinstance(value, dict) else ():
                    self._keep(item, depth - 1)
        elif not self._generators:
            return
        elif isinstance(value, (torch.Generator, np.random.RandomState)):
            self._undo.append(partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            self._undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif type(value) is random.Random:
            self._undo.append(partial(value.setstate, value.getstate()))


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
    elif isinstance(container, set):
        container &= contents
        container |= contents
    else:
        for key in container.keys() - contents.keys():
            del container[key]
        for key, value in contents.items():
            if key not in container or container[key] is not value:
                container[key] = value


def _rebind(parameter: Tensor, data: Tensor) -> None:
    if parameter.layout == torch.strided and not parameter.is_set_to(data):
        parameter.data = data


def _rewrite(tensor: Tensor, values: Tensor) -> None:
    # Through `.data`, so that a live graph which saved this tensor stays valid.
    if tensor.shape != values.shape or tensor.dtype != values.dtype:
        tensor.data = values.clone()
    elif not torch.equal(tensor, values):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(values)


@contextmanager
def untouched(model: nn.Module, *, generators: bool = True) -> Iterator[Snapshot]:
    """Leave the model's state, and by default the random generators, as they were on entry."""
    snapshot = Snapshot(model, generators=generators)
    try:
        yield snapshot
    finally:
        snapshot.restore()
