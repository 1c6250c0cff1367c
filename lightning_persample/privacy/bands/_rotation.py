"""Sampling in turns, so that no unit is drawn twice within as many steps as there are bands."""

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from lightning_persample.privacy._random import Randomness
from lightning_persample.privacy._sampling import PoissonSampler


class Rotation:
    """Gives each unit one of `bands` turns, uniformly and independently. Step `t` draws from turn `t % bands`.

    A unit's turn is a cipher of its number, so nothing is stored for each unit. With one band, it changes nothing.
    """

    def __init__(self, bands: int, randomness: Randomness, step: int) -> None:
        self.bands, self._randomness = bands, randomness
        self._key = randomness.stream("turns", step).take(16).tobytes()

    def draw(self, sampler: PoissonSampler, step: int, world_size: int) -> list[int]:
        """This rank's part of the draw for `step`: the units whose turn it is, each at `bands` times its rate."""
        if self.bands == 1:
            return sampler.draw(self._randomness, step, world_size)
        units = np.array(sampler.scaled(self.bands).draw(self._randomness, step, world_size), dtype=np.uint64)
        blocks = Cipher(algorithms.AES(self._key), modes.ECB()).encryptor().update(units.repeat(2).tobytes())
        turns = np.frombuffer(blocks, np.uint64)[::2] % np.uint64(self.bands)
        return units[turns == step % self.bands].tolist()
