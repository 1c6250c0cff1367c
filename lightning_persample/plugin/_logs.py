"""Turning the ``self.log`` calls of several micro-batches, and of several ranks, into one call for each name."""

import inspect
import numbers
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from lightning_persample._patch import patch_attributes
from lightning_persample.plugin import _lightning

_OPTIONS = list(inspect.signature(LightningModule.log).parameters)[3:]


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
        reduction = self.options.get("reduce_fx", "mean")
        reduction = getattr(reduction, "__name__", reduction).lower()
        if self.metric is None and reduction in ("sum", "min", "max"):
            return getattr(torch, reduction)(values)
        return values @ values.new_tensor(self.counts) / sum(self.counts)


Shared = dict[str, tuple[dict[str, Any], float | None, int]]
"""By name: the options of the call, its value on one rank, and the number of samples behind that."""


class LogBuffer:
    """Holds what a step logs until all its micro-batches have run. A mean is weighted by their samples."""

    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self._entries: dict[str, _Entry] = {}
        self.names: set[str] = set()
        """Every name that was logged so far, in silenced calls too."""

    def recording(self, count: int) -> AbstractContextManager[None]:
        """Keep what the module logs as the values of ``count`` samples. With 0, drop it."""
        return patch_attributes(self._module, log=partial(self._record, self._module.log, count))

    def _record(self, log: Any, count: int, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        self.names.add(name)
        if not count:
            return
        if not (isinstance(value, (numbers.Number, Metric)) or (isinstance(value, Tensor) and value.numel() == 1)):
            log(name, value, *args, **kwargs)  # Lightning has the message for a value that cannot be logged.
            return
        entry = self._entries.setdefault(name, _Entry(dict(zip(_OPTIONS, args, strict=False)) | kwargs))
        if isinstance(value, Metric):
            entry.metric, value = value, _lightning.step_value(value)
            if not (isinstance(value, Tensor) and value.numel() == 1):
                return
        entry.values.append(value.detach().clone() if isinstance(value, Tensor) else value)
        entry.counts.append(count)

    def shared(self) -> Shared:
        """What the other ranks need: the synced values, and the metrics, which every rank must log to sync them."""
        shared: Shared = {}
        for name, entry in self._entries.items():
            options = {key: value for key, value in entry.options.items() if key != "sync_dist_group"}
            if entry.metric is not None and not options.get("metric_attribute"):
                paths = (path for path, module in self._module.named_modules() if module is entry.metric)
                options["metric_attribute"] = next(paths, None)
            if entry.metric is not None or entry.shares_value:
                value = entry.value(self._module.device) if entry.shares_value else None
                shared[name] = options, None if value is None else float(value), sum(entry.counts)
        return shared

    def flush(self, ranks: Sequence[Shared] = ()) -> None:
        """Log each name once. ``ranks`` holds every rank's :meth:`shared`, and then no collective follows."""
        entries, self._entries = self._entries, {}
        for name in dict.fromkeys(name for rank in ranks for name in rank):
            found = [rank[name] for rank in ranks if name in rank]
            options = found[0][0]
            path = options.get("metric_attribute")
            merged = _Entry(options, _find(self._module, path) if path else None)
            if merged.shares_value:
                merged.values = [value for _, value, _ in found if value is not None]
                merged.counts = [count for _, value, count in found if value is not None]
            elif name in entries:
                merged.metric = entries[name].metric
                merged.values, merged.counts = entries[name].values, entries[name].counts
            if merged.metric is None:
                # The value is the same on all ranks already. This option is how Lightning is told not to sync it.
                merged.options = options | {"rank_zero_only": True}
            entries[name] = merged
        for name, entry in entries.items():
            value = entry.value(self._module.device)
            if entry.metric is not None:
                _lightning.set_step_value(entry.metric, None if value is None else torch.as_tensor(value))
                value = entry.metric
            if value is not None:
                entry.options["batch_size"] = sum(entry.counts) or 1
                self._module.log(name, value, **entry.options)


def _find(module: LightningModule, path: str) -> Any:
    return dict(module.named_modules()).get(path)


@contextmanager
def local_metrics(module: LightningModule) -> Iterator[None]:
    """Keep the module's metrics from syncing, as ranks make different numbers of calls."""
    metrics = [child for child in module.modules() if isinstance(child, Metric)]
    with ExitStack() as stack:
        for metric in metrics:
            stack.enter_context(patch_attributes(metric, distributed_available_fn=_never))
            # A rank that kept a local result would skip the sync at the end of the epoch.
            stack.callback(_lightning.forget_computed, metric)
        yield


def _never() -> bool:
    return False
