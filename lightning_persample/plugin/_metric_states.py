"""Keeping metrics that collect lists, such as AUROC, fit to be gathered when ranks see different numbers of samples.

TorchMetrics gathers a list entry by entry, after joining it if its reduction is ``"cat"``. The ranks' entries must
agree in number, type and axes, which they do not where a rank has had no sample. Entries with no rows make up for that.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_persample.model._index import ModelIndex
from lightning_persample.plugin import _lightning


class ListState(NamedTuple):
    entries: int
    """How many will be gathered."""
    dtype: torch.dtype
    row_shape: tuple[int, ...]


ListStates = dict[tuple[str, str], ListState]
"""By a metric's path and the state's name."""


def list_states(model: nn.Module) -> ListStates:
    """What other ranks need to know of this rank's lists."""
    return {
        key: ListState(1 if joined else len(state), state[-1].dtype, tuple(state[-1].shape[1:]))
        for key, _, state, joined in _lists(model)
        if state and isinstance(state[-1], Tensor) and (joined or state[-1].ndim)
    }


def even_out(model: nn.Module, ranks: Sequence[ListStates]) -> None:
    """Given every rank's :func:`list_states`."""
    for key, metric, state, joined in _lists(model) if any(ranks) else ():
        longest = max((rank[key] for rank in ranks if key in rank), key=lambda kind: kind.entries, default=None)
        if longest is not None:
            lone_scalar = joined and len(state) == 1 and not state[0].ndim  # It gets its axis only by being joined.
            device = "cpu" if metric.compute_on_cpu else metric.device
            for _ in range(longest.entries + lone_scalar - len(state)):
                state.append(torch.empty(0, *longest.row_shape, dtype=longest.dtype, device=device))


def _lists(model: nn.Module) -> Iterator[tuple[tuple[str, str], Metric, list[Any], bool]]:
    for path, module in ModelIndex.of(model).modules.items():
        if isinstance(module, Metric):
            for name, state in module.metric_state.items():
                if isinstance(state, list):
                    yield (path, name), module, state, _lightning.is_concatenated(module, name)
