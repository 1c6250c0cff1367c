"""Gathers what the observer saw from all ranks, and logs it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_persample.gradients._result import SampleGradients
from lightning_persample.tracking import (
    GradientNoiseScale,
    MeanNormByItem,
    MeanNormByLayer,
    NormHistogram,
    NormQuantiles,
)
from lightning_persample.tracking import _keys as keys
from lightning_persample.tracking._output import log_row, log_table

STATE_VERSION = 1
TABLE_ROWS = 100
NOISE_SCALE_DECAY = 0.9  # one step's estimate of the true gradient is too noisy to divide by

# Every rank is given every rank's norms, so the metrics have nothing left to sync.
_LOCAL: dict[str, Any] = {"sync_on_compute": False}


class HardestItems(NamedTuple):
    """Places in the dataset, and those items' mean gradient norms, the largest first."""

    indices: Tensor
    norms: Tensor


@dataclass(frozen=True)
class _Batch:
    """One rank's batch, on the CPU."""

    indices: Tensor | None
    dataset_size: int
    norms: Tensor
    by_parameter: dict[str, Tensor]


class ObservedStatistics:
    """The statistics of one fit. After `finish_step` they are the same on every rank."""

    def __init__(self) -> None:
        self._batches: list[_Batch] = []
        self._sums: dict[str, Tensor] = {}
        self._histogram = NormHistogram(**_LOCAL)
        self._quantiles = NormQuantiles(**_LOCAL)
        self._noise_scale = GradientNoiseScale(NOISE_SCALE_DECAY, **_LOCAL)
        self._layers: MeanNormByLayer | None = None
        self._items: MeanNormByItem | None = None
        self._table_is_stale = False

    def add(self, gradients: SampleGradients, indices: Sequence[Any] | None, dataset_size: int) -> None:
        """Takes one batch of the optimizer step in progress."""
        norms, by_parameter = gradients.norms(), gradients.norms_by_parameter()
        for name, total in gradients.weighted_sum(torch.ones_like(norms)).items():
            self._sums[name] = self._sums[name] + total if name in self._sums else total.float()
        rows = torch.stack([norms, *by_parameter.values()]).float().cpu()
        positions = _positions(indices, dataset_size)
        self._batches.append(_Batch(positions, dataset_size, rows[0], dict(zip(by_parameter, rows[1:], strict=True))))

    def finish_step(self, trainer: Trainer) -> None:
        """Joins the step's batches across accumulation and ranks. Every rank must call it, with batches or without."""
        batches, sums = self._batches, self._sums
        self._batches, self._sums = [], {}
        module = trainer.lightning_module
        if trainer.world_size > 1:
            by_rank: list[Any] = [None] * trainer.world_size
            torch.distributed.all_gather_object(by_rank, batches)
            batches = [batch for share in by_rank for batch in share]
        if not batches:
            return
        parameters = dict(module.named_parameters())
        names = list(dict.fromkeys(name for batch in batches for name in batch.by_parameter))
        flat = torch.cat(
            [
                sums[name].flatten() if name in sums else torch.zeros(parameters[name].numel(), device=module.device)
                for name in names
            ]
        )
        norms = torch.cat([batch.norms for batch in batches])
        self._noise_scale.update(norms, trainer.strategy.reduce(flat, reduce_op="sum").square().sum().sqrt())
        self._histogram.update(norms)
        self._quantiles.update(norms)
        if self._layers is None:
            self._layers = MeanNormByLayer(list(parameters), **_LOCAL)
        for batch in batches:
            self._layers.update(batch.by_parameter)
            if batch.indices is not None:
                if self._items is None or len(self._items.totals) != batch.dataset_size:
                    self._items = MeanNormByItem(batch.dataset_size, **_LOCAL)
                self._items.update(batch.norms, batch.indices)
                self._table_is_stale = True

    def log(self, trainer: Trainer, step: int) -> None:
        """Logs the steps finished since the last row."""
        if self._layers is None:
            return
        quantiles = dict(zip(keys.QUANTILES, self._quantiles.compute().tolist(), strict=True))
        statistics = keys.NormStatistics(self._histogram.edges.tolist(), self._histogram.compute().tolist(), quantiles)
        scalars = {keys.LAYER + layer: float(mean) for layer, mean in self._layers.compute().items()}
        scalars[keys.NOISE_SCALE] = float(self._noise_scale.compute())
        log_row(trainer, {**statistics.row(), **{k: v for k, v in scalars.items() if math.isfinite(v)}}, step)
        self._histogram.reset()
        self._quantiles.reset()
        self._layers = None

    def log_largest(self, trainer: Trainer, step: int) -> None:
        """Logs the items with the largest mean norms, if they may have changed."""
        if self._items is None or not self._table_is_stale:
            return
        self._table_is_stale = False
        indices, means = self.hardest(TABLE_ROWS)
        rows = list(zip(indices.tolist(), means.tolist(), self._items.visits[indices].tolist(), strict=True))
        log_table(trainer, keys.LARGEST, ["index", "mean_norm", "observations"], rows, step)

    def hardest(self, count: int) -> HardestItems:
        if (norms := self.item_norms()) is None:
            raise RuntimeError(
                "No item has been observed. Fit with this callback for at least every_n_steps steps, on a dataset that "
                "is indexed by position."
            )
        (observed,) = (~norms.isnan()).nonzero(as_tuple=True)
        largest = norms[observed].topk(min(count, len(observed)))
        return HardestItems(observed[largest.indices], largest.values)

    def item_norms(self) -> Tensor | None:
        return None if self._items is None else self._items.totals / self._items.visits

    def state_dict(self) -> dict[str, Any]:
        items = None if self._items is None else {"totals": self._items.totals, "visits": self._items.visits}
        return {"version": STATE_VERSION, "items": items}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != STATE_VERSION:
            raise ValueError(
                f"The checkpoint holds PerSampleGradients state of version {state.get('version')!r}, but this release "
                f"reads version {STATE_VERSION}. Upgrade lightning-persample, or resume without the callback."
            )
        self._items = None
        if (items := state["items"]) is not None:
            self._items = MeanNormByItem(len(items["totals"]), **_LOCAL)
            self._items.totals.copy_(items["totals"])
            self._items.visits.copy_(items["visits"])


def _positions(indices: Sequence[Any] | None, dataset_size: int) -> Tensor | None:
    """The indices as places in the dataset; None where it is a stream, or is indexed by keys of its own."""
    if indices is None:
        return None
    plain: list[Any] = [index.tolist() if isinstance(index, Tensor) else index for index in indices]
    if not all(isinstance(index, Integral) and 0 <= int(index) < dataset_size for index in plain):
        return None
    return torch.tensor([int(index) for index in plain], dtype=torch.long)
