"""Statistics of per-sample gradient norms. Every state has a fixed size and is summed across ranks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_persample.tracking._keys import QUANTILES


class _Summed(Metric):
    is_differentiable = False
    full_state_update = False

    def _add_sum(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> None:
        self.add_state(name, torch.zeros(shape, dtype=dtype), dist_reduce_fx="sum")


def _vector(norms: Tensor, name: str = "norms") -> Tensor:
    if norms.ndim != 1:
        raise ValueError(f"{name} must hold one value a sample, with shape [B]; found shape {list(norms.shape)}.")
    return norms.detach()


class _Binned(_Summed):
    counts: Tensor

    def __init__(self, low: float, high: float, bins_per_decade: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not 0 < low < high < math.inf:
            raise ValueError(f"The bins need 0 < low < high < inf; found low={low!r} and high={high!r}.")
        if not bins_per_decade >= 1:
            raise ValueError(f"bins_per_decade must be at least 1; found {bins_per_decade!r}.")
        self._low, self._bins_per_decade = low, bins_per_decade
        self._inner_bins = max(math.ceil(round(math.log10(high / low) * bins_per_decade, 6)), 1)
        self._add_sum("counts", self._inner_bins + 2, dtype=torch.long)

    @property
    def edges(self) -> Tensor:
        """`[bins + 1]`, on the CPU: 0, then `low` to `high` in equal ratios, then infinity."""
        inner = self._low * 10 ** (torch.arange(self._inner_bins + 1, dtype=torch.float64) / self._bins_per_decade)
        return torch.cat([inner.new_zeros(1), inner, inner.new_full((1,), math.inf)])

    def update(self, norms: Tensor) -> None:
        """Counts `norms` `[B]`. A non-finite norm counts in the top bin."""
        place = (_vector(norms).float().log10() - math.log10(self._low)) * self._bins_per_decade
        bins = place.nan_to_num(nan=self._inner_bins).clamp(-1, self._inner_bins).floor().long() + 1
        self.counts.index_add_(0, bins, torch.ones_like(bins))


class NormHistogram(_Binned):
    """Counts of norms in log-spaced bins from `low` to `high`, with one open bin on either side. See `edges`."""

    def __init__(self, low: float = 1e-12, high: float = 1e12, bins_per_decade: int = 10, **kwargs: Any) -> None:
        super().__init__(low, high, bins_per_decade, **kwargs)

    def compute(self) -> Tensor:
        """The counts, `[bins]`."""
        return self.counts


class NormQuantiles(_Binned):
    """Quantiles of all norms seen, within 0.6% of `torch.quantile`'s. Below 1e-12 is 0, and above 1e12 infinite."""

    def __init__(self, quantiles: Sequence[float] = QUANTILES, **kwargs: Any) -> None:
        super().__init__(1e-12, 1e12, 200, **kwargs)
        if not quantiles or not all(0 <= quantile <= 1 for quantile in quantiles):
            raise ValueError(f"quantiles must be one or more numbers from 0 to 1; found {quantiles!r}.")
        self.quantiles = tuple(quantiles)

    def compute(self) -> Tensor:
        """One value a quantile; NaN before any norm is seen."""
        seen = self.counts.cpu().cumsum(0)
        values = torch.full((len(self.quantiles),), math.nan)
        if seen[-1] > 0:
            edges = self.edges
            centres = (edges[:-1] * edges[1:]).sqrt()
            rank = torch.tensor(self.quantiles, dtype=torch.float64) * (seen[-1] - 1)
            below, above = (centres[torch.searchsorted(seen, r.long(), right=True)] for r in (rank, rank.ceil()))
            values = torch.where(below == above, below, below + rank.frac() * (above - below))
        return values.to(self.device, torch.float32)


class ClippedFraction(_Summed):
    """The share of norms that a bound of `max_grad_norm` would clip. A non-finite norm counts as clipped."""

    clipped: Tensor
    samples: Tensor

    def __init__(self, max_grad_norm: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not 0 < max_grad_norm < math.inf:
            raise ValueError(f"max_grad_norm must be positive and finite; found {max_grad_norm!r}.")
        self.max_grad_norm = max_grad_norm
        self._add_sum("clipped", dtype=torch.long)
        self._add_sum("samples", dtype=torch.long)

    def update(self, norms: Tensor) -> None:
        """Counts `norms` `[B]`."""
        self.clipped += (~(_vector(norms) <= self.max_grad_norm)).sum()
        self.samples += len(norms)

    def compute(self) -> Tensor:
        return self.clipped / self.samples


class MeanNormByLayer(_Summed):
    """The mean over samples of each layer's gradient norm. A layer is a module that owns parameters directly.

    `parameter_names` are as in `named_parameters()`. The model's own parameters are each a layer by themselves.
    A non-finite norm is left out of its layer's mean.
    """

    totals: Tensor
    samples: Tensor

    def __init__(self, parameter_names: Sequence[str], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        owners = {name: name.rpartition(".")[0] or name for name in parameter_names}
        places = {layer: place for place, layer in enumerate(dict.fromkeys(owners.values()))}
        self.layers = list(places)
        self._places = {name: places[layer] for name, layer in owners.items()}
        self._add_sum("totals", len(places))
        self._add_sum("samples", len(places), dtype=torch.long)

    def update(self, norms_by_parameter: Mapping[str, Tensor]) -> None:
        """Takes `[B]` norms by parameter name, as from `SampleGradients.norms_by_parameter()`."""
        if unknown := [name for name in norms_by_parameter if name not in self._places]:
            raise ValueError(f"Found norms for {unknown}, which were not among this metric's parameter_names.")
        if not norms_by_parameter:
            return
        squares = torch.stack([_vector(norms) for norms in norms_by_parameter.values()]).to(self.totals).square()
        places = torch.tensor([self._places[name] for name in norms_by_parameter], device=squares.device)
        norms = squares.new_zeros(len(self.layers), squares.shape[1]).index_add_(0, places, squares).sqrt()
        counted = norms.isfinite() & (torch.bincount(places, minlength=len(self.layers)) > 0)[:, None]
        self.totals += norms.where(counted, 0).sum(1)
        self.samples += counted.sum(1)

    def compute(self) -> dict[str, Tensor]:
        """A scalar by layer name; NaN for a layer not seen."""
        return dict(zip(self.layers, self.totals / self.samples, strict=True))


class MeanNormByItem(_Summed):
    """Each dataset item's mean gradient norm. A NaN norm counts as infinite, so that its item ranks first."""

    totals: Tensor
    visits: Tensor

    def __init__(self, dataset_size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not dataset_size >= 1:
            raise ValueError(f"dataset_size must be at least 1; found {dataset_size!r}.")
        self._add_sum("totals", dataset_size)
        self._add_sum("visits", dataset_size, dtype=torch.long)

    def update(self, norms: Tensor, indices: Tensor) -> None:
        """Takes `norms` `[B]` and the samples' dataset `indices` `[B]`, which may repeat."""
        if _vector(norms).shape != _vector(indices, "indices").shape:
            raise ValueError(f"Each norm needs an index; found {len(norms)} norms and {len(indices)} indices.")
        indices = indices.to(self.visits)
        self.totals.index_add_(0, indices, norms.detach().to(self.totals).nan_to_num(math.inf, math.inf))
        self.visits.index_add_(0, indices, torch.ones_like(indices))

    def compute(self) -> Tensor:
        """`[dataset_size]`; NaN for an item not seen."""
        return self.totals / self.visits


class GradientNoiseScale(_Summed):
    """The simple noise scale tr(Σ) / |G|², in samples: about the batch size beyond which larger batches gain little.

    G is the true gradient and Σ the covariance of the samples' gradients. |G|² is estimated without bias by the mean
    inner product of two different samples of one `update`. With `decay` below 1, each `update` first multiplies the
    past by it, which follows a changing model. An `update` with a non-finite value is left out.
    """

    full_state_update = True  # decay makes the state more than a sum over updates
    sums: Tensor

    def __init__(self, decay: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not 0 <= decay <= 1:
            raise ValueError(f"decay must be from 0 to 1; found {decay!r}.")
        self.decay = decay
        self._add_sum("sums", 4)

    def update(self, norms: Tensor, norm_of_sum: Tensor) -> None:
        """Takes the samples' `norms` `[B]` and the norm of the sum of those samples' gradients, a scalar."""
        count = len(_vector(norms))
        squares = norms.detach().to(self.sums).square().sum()
        products = norm_of_sum.detach().to(self.sums).square() - squares
        new = torch.stack([squares, squares.new_tensor(count), products, squares.new_tensor(count * (count - 1))])
        self.sums = torch.where(new.isfinite().all(), self.decay * self.sums + new, self.sums)

    def compute(self) -> Tensor:
        """A scalar: infinite while G cannot be told from zero, and NaN until an `update` has held two samples."""
        squares, samples, products, pairs = self.sums
        signal = (products / pairs).clamp(min=0).where(pairs > 0, math.nan)
        return (squares / samples - signal).clamp(min=0) / signal
