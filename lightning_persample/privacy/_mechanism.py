"""All that the guarantee of one step depends on."""

from dataclasses import dataclass, field

from torch import Tensor

from lightning_persample.distributed._ranks import Ranks
from lightning_persample.distributed._sum import FlatSum
from lightning_persample.privacy._clipping import Clipper
from lightning_persample.privacy._histogram import NormCounter
from lightning_persample.privacy._noise import IndependentNoise, add_noise
from lightning_persample.privacy._random import Randomness, Stream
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
    _streams: dict[int, Stream] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def entry(self) -> Entry:
        """What one step adds to the ledger."""
        return Entry(self.sampler.rate, self.noise.multiplier, 1, self.noise.bands)

    def start(self, total: FlatSum, randomness: Randomness, step: int, ranks: Ranks) -> None:
        """Empty `total`. For an accelerator, the host starts to make the step's random bits."""
        total.zero()
        self._streams[step] = stream = randomness.stream("noise", step)
        sent = [share.values for share in total.shares if share.values.device.type not in ("cpu", "mps")]
        if sent and self.noise.secure and self.noise.multiplier:
            stream.run_ahead(sum(map(len, sent)), sent[0].device)

    def finish(self, total: FlatSum, randomness: Randomness, step: int, ranks: Ranks) -> None:
        """Turn this rank's `total` into what is released: the sum over all ranks, with noise, on a public grid."""
        stream = self._streams.pop(step)
        for_sum, for_counts = self.histogram.split(self.noise.multiplier)
        total.collect()
        self.noise.add(total, for_sum * self.clipper.bound / self.sampler.expected_size, stream, step)
        if total.owns_extra:
            add_noise(self.histogram.halves(total.extra)[0], for_counts, stream, secure=self.noise.secure)
        total.distribute()

    def weights(self, squared_norms: Tensor) -> Tensor:
        """Each sample's weight in the released mean. The divisor is the draw's expected size, never its real one."""
        return self.clipper.weights(squared_norms) / self.sampler.expected_size
