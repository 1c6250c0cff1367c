"""All that the guarantee of one step depends on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_persample.distributed._ranks import Ranks
from lightning_persample.distributed._sum import FlatSum
from lightning_persample.privacy._clipped_sums import SUM_NOISE_RATIO, ClippedSums
from lightning_persample.privacy._clipping import Clipper
from lightning_persample.privacy._histogram import BINS, COUNT_NOISE_RATIO, NormCounter
from lightning_persample.privacy._noise import IndependentNoise, add_noise
from lightning_persample.privacy._random import Randomness, Stream
from lightning_persample.privacy._sampling import PoissonSampler
from lightning_persample.privacy.accounting._entry import Entry
from lightning_persample.privacy.bands._noise import BandedNoise

# Stored at this scale, the sums take the same noise as the counts, in one call.
_SUMS_SCALE = COUNT_NOISE_RATIO / SUM_NOISE_RATIO


@dataclass(frozen=True)
class Mechanism:
    """The subsampled Gaussian mechanism of DP-SGD (Abadi et al., arXiv 1607.00133).

    One item moves the sum of gradients by at most `clipper.bound`, and the histogram and the sums of logged values by
    1 each. All come from the same draw, and share `noise.multiplier` so that together they cost what the gradients
    alone would at that multiplier. The histogram and then the sums lie in the `extra` of the step's `FlatSum`.
    """

    sampler: PoissonSampler
    clipper: Clipper
    noise: IndependentNoise | BandedNoise
    histogram: NormCounter
    sums: ClippedSums = field(default_factory=ClippedSums)
    _streams: dict[int, Stream] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def entry(self) -> Entry:
        """What one step adds to the ledger."""
        return Entry(self.sampler.rate, self.noise.multiplier, 1, self.noise.bands)

    @property
    def extra_size(self) -> int:
        return NormCounter.SIZE + self.sums.size

    @property
    def gradient_multiplier(self) -> float:
        """The inverse squares of this, the counts' multiplier and the sums' add up to that of `noise.multiplier`."""
        others = self.histogram.noisy / COUNT_NOISE_RATIO**2 + bool(self.sums.ranges) / SUM_NOISE_RATIO**2
        return self.noise.multiplier / math.sqrt(1 - others)

    def start(self, total: FlatSum, randomness: Randomness, step: int, ranks: Ranks) -> None:
        """Empty `total`. For an accelerator, the host starts to make the step's random bits."""
        total.zero()
        self._streams[step] = stream = randomness.stream("noise", step)
        sent = [share.values for share in total.shares if share.values.device.type not in ("cpu", "mps")]
        if sent and self.noise.secure and self.noise.multiplier:
            stream.run_ahead(sum(map(len, sent)), sent[0].device)

    def count(self, extra: Tensor, squared_norms: list[Tensor], values: Sequence[Tensor] = ()) -> None:
        """Add samples to the histogram and the sums, from lists of `[B, parameters]` and `[B, columns]` tensors."""
        self.histogram.add(extra, squared_norms)
        if self.sums.ranges and values:
            rows = values[0] if len(values) == 1 else torch.cat(list(values))
            self.sums.add(extra[NormCounter.SIZE :], rows, noisy=self.noise.multiplier > 0, scale=_SUMS_SCALE)

    def released_sums(self, extra: Tensor) -> tuple[Tensor, float, float]:
        """The block of `sums`, the deviation of its noisy part at unit scale, and that part's scale."""
        return extra[NormCounter.SIZE :], SUM_NOISE_RATIO * self.noise.multiplier, _SUMS_SCALE

    def finish(self, total: FlatSum, randomness: Randomness, step: int, ranks: Ranks) -> None:
        """Turn this rank's `total` into what is released: the sum over all ranks, with noise, on a public grid."""
        if len(total.extra) != self.extra_size:
            raise ValueError(f"The sum has {len(total.extra)} extra values, and the mechanism needs {self.extra_size}.")
        stream = self._streams.pop(step)
        total.collect()
        self.noise.add(total, self.gradient_multiplier * self.clipper.bound / self.sampler.expected_size, stream, step)
        if total.owns_extra:
            noisy = total.extra[
                NormCounter.SIZE - BINS * self.histogram.noisy : NormCounter.SIZE + self.sums.noisy_size
            ]
            add_noise(noisy, COUNT_NOISE_RATIO * self.noise.multiplier, stream, secure=self.noise.secure)
        total.distribute()

    def weights(self, squared_norms: Tensor, names: Sequence[str] = ()) -> Tensor:
        """Each sample's weight in the released mean. The divisor is the draw's expected size, never its real one."""
        return self.clipper.over(names).weights(squared_norms) / self.sampler.expected_size
