"""One line of the ledger."""

from typing import NamedTuple


class Entry(NamedTuple):
    """`steps` Gaussian releases, each of a fresh Poisson sample."""

    sample_rate: float
    noise_multiplier: float
    steps: int
