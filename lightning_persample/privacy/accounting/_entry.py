"""One line of the ledger."""

import math
from typing import NamedTuple

from lightning_persample.privacy._errors import PrivacyError

# Each band costs a pass over the parameters at every step.
_MOST_BANDS = 1024


class Entry(NamedTuple):
    """`steps` Gaussian releases of Poisson samples. With several `bands`, they share one run of correlated noise."""

    sample_rate: float
    noise_multiplier: float
    steps: int
    bands: int = 1

    def ordinary(self, group_size: int = 1) -> "Entry":
        """Steps with independent noise that cost as much (Choquette-Choo et al., arXiv 2306.08153, theorem 4).

        The members of a group have different turns, so a round of `bands` steps overlaps the next. The even rounds
        do not overlap, nor do the odd ones, and each set is given half of the noise's variance. That is then the
        mixture of Gaussians of Choquette-Choo et al., arXiv 2310.15526.
        """
        if self.bands == 1:
            return self
        noise = self.noise_multiplier if group_size == 1 else self.noise_multiplier / math.sqrt(2)
        return Entry(min(self.bands * self.sample_rate, 1.0), noise, -(-self.steps // self.bands))

    def plain(self) -> tuple[float, ...]:
        """As it is stored and reported. Code that knows nothing of bands fails on the fourth number, as it should."""
        return tuple(self[:3] if self.bands == 1 else self)


def most_bands(sample_rate: float) -> int:
    # 1 / (1 / 93) is just under 93.
    return int(min((1 + 1e-15) / sample_rate, _MOST_BANDS))


def refuse_too_many_bands(bands: int, sample_rate: float) -> None:
    if bands > most_bands(sample_rate):
        raise PrivacyError(
            f"bands={bands} is too many: a sample rate of {sample_rate:.4g} allows at most {most_bands(sample_rate)}. "
            f"Bands times the rate must not pass 1, and the bands must not pass {_MOST_BANDS}. Use fewer bands, "
            'bands="auto", or a smaller batch size.'
        )
