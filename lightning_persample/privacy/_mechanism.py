"""All that the guarantee of one step depends on."""

from dataclasses import dataclass

from torch import Tensor

from lightning_persample.distributed._ranks import Ranks
from lightning_persample.distributed._sum import FlatSum
from lightning_persample.privacy._clipping import Clipper
from lightning_persample.privacy._histogram import NormCounter
from lightning_persample.privacy._noise import IndependentNoise
from lightning_persample.privacy._random import Randomness
from lightning_persample.privacy._sampling import PoissonSampler
from lightning_persample.privacy.accounting._entry import Entry
from lightning_persample.privacy.bands._noise import BandedNoise


@dataclass(frozen=True)
class Mechanism:
    """The subsampled Gaussian mechanism of DP-SGD (Abadi et al., arXiv 1607.00133).

    One item moves the sum by at most `clipper.bound`, and the histogram by 1. Both come from the same draw, and share
    `noise.multiplier` so that together they cost what the sum alone would at that multiplier.
    """

    sampler: PoissonSampler
    clipper: Clipper
    noise: IndependentNoise | BandedNoise
    histogram: NormCounter

    @property
    def entry(self) -> Entry:
        """What one step adds to the ledger."""
        return Entry(self.sampler.rate, self.noise.multiplier, 1, self.noise.bands)

    def start(self, total: FlatSum, randomness: Randomness, step: int, ranks: Ranks) -> None:
        """Overwrite `total` with this rank's noise. So it never holds a sum without any, and needs no zeroing."""
        stream = randomness.stream("noise", step)
        for_sum, _ = self.histogram.split(self.noise.multiplier)
        deviation = total.noise_share * for_sum * self.clipper.bound / self.sampler.expected_size
        self.noise.start(total, deviation, stream, step)
        independent = IndependentNoise(self.noise.multiplier, self.noise.secure)
        self.histogram.start(total.extra, independent, stream, ranks.world_size)

    def finish(self, total: FlatSum, randomness: Randomness, step: int, ranks: Ranks) -> None:
        """Turn this rank's `total` into what is released: the noisy sum over all ranks."""
        total.reduce()

    def weights(self, squared_norms: Tensor) -> Tensor:
        """Each sample's weight in the released mean. The divisor is the draw's expected size, never its real one."""
        return self.clipper.weights(squared_norms) / self.sampler.expected_size
