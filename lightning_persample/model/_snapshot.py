"""Putting back whatever an extra forward pass changed."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_persample.model._generators import GeneratorStates
from lightning_persample.model._held import HeldState, HeldTensor
from lightning_persample.model._index import ModelIndex

# Hooks, parameters and submodules. A lazy module changes these once, and for good.
_STRUCTURE = frozenset(vars(nn.Module())) - {"training"}
# Objects of these packages lead to the whole run, and no step keeps its own state in them.
_FRAMEWORKS = frozenset("builtins torch lightning pytorch_lightning lightning_persample logging wandb".split())
_MOST_ITEMS = 10_000  # Of a container in an object, beyond which it is taken for a dataset's.


class Snapshot:
    """A model's parameters, buffers, metric states and plain attributes, and the random generators it can reach."""

    def __init__(self, model: nn.Module, *, generators: bool = True) -> None:
        self._undo: list[Callable[[], object]] = []
        self._generators = generators
        index = ModelIndex.of(model)
        for module in index.modules.values():
            if not (index.lazy and any(map(nn.parameter.is_lazy, module.parameters(recurse=False)))):
                self._undo.append(partial(_refill, vars(module), dict(vars(module))))
                for name in vars(module).keys() - _STRUCTURE:
                    self._keep(vars(module)[name], depth=2)
        self._held = HeldState(model)
        if generators:
            self._undo.append(GeneratorStates({p.device for p in index.trainable.values()}).restore)

    def restore(self) -> None:
        """Go back to the snapshot. It can be done any number of times."""
        for undo in self._undo:
            undo()
        # Freezing and thawing stay, as a step that does so from its first call means them to.
        for parameter in {getattr(*place) for place in self._held.undo()[1]}:
            parameter.requires_grad_(not parameter.requires_grad)

    def _keep(self, value: Any, depth: int) -> None:
        if value is None or type(value) in (bool, int, float, str, tuple):
            return
        if isinstance(value, Tensor):
            if not value.requires_grad and value.layout == torch.strided and not value.is_meta:
                self._undo.append(HeldTensor(value, share=False).put_back)
        elif isinstance(value, (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)):
            self._undo += (
                [_generator_undo(value)] if self._generators and type(value) is not random.SystemRandom else []
            )
        elif not depth:
            return
        elif type(value) in (list, set, deque) or isinstance(value, dict):
            self._undo.append(partial(_refill, value, dict(value) if isinstance(value, dict) else list(value)))
            # A list grows by appending. A dict's values are also changed in place, as running totals are.
            for item in value.values() if isinstance(value, dict) else ():
                self._keep(item, depth - 1)
        elif _is_the_users_own(value):
            self._undo.append(partial(_refill, vars(value), dict(vars(value))))
            for item in vars(value).values():
                size = (
                    item.numel()
                    if isinstance(item, Tensor)
                    else len(item)
                    if isinstance(item, (list, set, dict))
                    else 0
                )
                if size < _MOST_ITEMS:
                    self._keep(item, depth - 1)


def _is_the_users_own(value: Any) -> bool:
    """Whether it is a plain object in which a step may count, such as a meter."""
    plain = isinstance(getattr(value, "__dict__", None), dict) and not isinstance(value, (nn.Module, type))
    return plain and (type(value) is SimpleNamespace or type(value).__module__.partition(".")[0] not in _FRAMEWORKS)


def _generator_undo(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, dict):
        for key in container.keys() - contents.keys():
            del container[key]
        for key, value in contents.items():
            if key not in container or container[key] is not value:
                container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


@contextmanager
def untouched(model: nn.Module, *, generators: bool = True) -> Iterator[Snapshot]:
    """Leave the model's state, and by default the random generators, as they were on entry."""
    snapshot = Snapshot(model, generators=generators)
    try:
        yield snapshot
    finally:
        snapshot.restore()
