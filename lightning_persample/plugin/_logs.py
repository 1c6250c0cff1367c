"""Turning the ``self.log`` calls of several micro-batches, and of several ranks, into one call for each name."""

import inspect
import numbers
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from lightning_persample.distributed._ranks import Ranks
from lightning_persample.model._index import ModelIndex
from lightning_persample.plugin import _lightning, _patches

OPTIONS = list(inspect.signature(LightningModule.log).parameters)[3:]
_LOCAL_OPTIONS = ("sync_dist_group", "batch_size")


def reduction_of(options: dict[str, Any]) -> str:
    """The name of the ``reduce_fx`` among the options of a call to ``self.log``."""
    reduction = options.get("reduce_fx", "mean")
    return str(getattr(reduction, "__name__", reduction)).lower()


@dataclass
class _Entry:
    options: dict[str, Any]
    metric: Metric | None = None
    values: list[Any] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)

    @property
    def shares_value(self) -> bool:
        if self.metric is not None:
            return bool(self.metric.dist_sync_on_step)
        return bool(self.options.get("sync_dist")) and not self.options.get("rank_zero_only")

    def value(self, device: torch.device) -> Any:
        if len(self.values) <= 1:
            return self.values[0] if self.values else None
        values = torch.stack([torch.as_tensor(value, device=device).reshape(()) for value in self.values])
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        if self.metric is None and (reduction := reduction_of(self.options)) in ("sum", "min", "max"):
            return getattr(torch, reduction)(values)
        return values @ values.new_tensor(self.counts) / sum(self.counts)


Shared = dict[str, dict[str, Any]]
"""By name, the options of a call. It holds no value, so it is the same from step to step."""


class LogBuffer:
    """Holds what a step logs until all its micro-batches have run. A mean is weighted by their samples."""

    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self._entries: dict[str, _Entry] = {}

    def recording(self, count: int) -> AbstractContextManager[None]:
        """Keep what the module logs as the values of ``count`` samples. With 0, drop it."""
        return _patches.take_over_log(self._module, partial(self._record, count))

    def _record(self, count: int, log: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if not count:
            return
        if not (isinstance(value, (numbers.Number, Metric)) or (isinstance(value, Tensor) and value.numel() == 1)):
            log(name, value, *args, **kwargs)  # Lightning has the message for a value that cannot be logged.
            return
        entry = self._entries.setdefault(name, _Entry(dict(zip(OPTIONS, args, strict=False)) | kwargs))
        if isinstance(value, Metric):
            entry.metric, value = value, _lightning.step_value(value)
            if not (isinstance(value, Tensor) and value.numel() == 1):
                return
        entry.values.append(value.detach().clone() if isinstance(value, Tensor) else value)
        entry.counts.append(count)

    def shared(self) -> Shared:
        """What every rank must log, even with no sample: the synced values, and the metrics."""
        shared: Shared = {}
        for name, entry in self._entries.items():
            if entry.metric is not None or entry.shares_value:
                shared[name] = {key: value for key, value in entry.options.items() if key not in _LOCAL_OPTIONS}
            if entry.metric is not None and not entry.options.get("metric_attribute"):
                modules = ModelIndex.of(self._module).modules.items()
                shared[name]["metric_attribute"] = next((path for path, m in modules if m is entry.metric), None)
        return shared

    def merge(self, shared: Sequence[Shared], ranks: Ranks) -> None:
        """Take in every rank's :meth:`shared` and synced values, so that :meth:`flush` needs no collective."""
        merged: dict[str, _Entry] = {}
        for name, options in (item for rank in shared for item in rank.items()):
            if name not in merged:
                path = options.get("metric_attribute")
                metric: Any = ModelIndex.of(self._module).modules.get(path) if path else None
                merged[name] = _Entry(dict(options), metric)
        if synced := [name for name, entry in merged.items() if entry.shares_value]:
            table = ranks.stack(torch.stack([self._value_and_count(name) for name in synced])).transpose(0, 1)
            for name, rows in zip(synced, table.tolist(), strict=True):
                merged[name].values = [value for value, count in rows if count]
                merged[name].counts = [int(count) for _, count in rows if count]
        for name, entry in merged.items():
            if name not in synced and (own := self._entries.get(name)) is not None:
                entry.metric, entry.values, entry.counts = own.metric, own.values, own.counts
            if entry.metric is None:
                # The value is the same on all ranks already. This option is how Lightning is told not to sync it.
                entry.options["rank_zero_only"] = True
        self._entries |= merged

    def _value_and_count(self, name: str) -> Tensor:
        pair = torch.zeros(2, dtype=torch.float64, device=self._module.device)
        if (entry := self._entries.get(name)) is not None and entry.values:
            value = entry.value(pair.device)
            pair[0], pair[1] = value.reshape(()) if isinstance(value, Tensor) else value, sum(entry.counts)
        return pair

    def flush(self) -> None:
        """Log each name once."""
        entries, self._entries = self._entries, {}
        for name, entry in entries.items():
            value = entry.value(self._module.device)
            if entry.metric is not None:
                _lightning.set_step_value(entry.metric, None if value is None else torch.as_tensor(value))
                value = entry.metric
            if value is not None:
                entry.options["batch_size"] = sum(entry.counts) or 1
                self._module.log(name, value, **entry.options)
