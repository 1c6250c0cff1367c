"""Secret randomness, which never comes from the global seed because users log that."""

import hashlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

from lightning_persample.model._generators import GLOBAL_WORDS, GeneratorStates, reseed_global_generators

T = TypeVar("T")

_KEY_BYTES = 16
_BLOCK_BYTES = 16
_ZEROS = memoryview(bytes(1 << 22))
_MOST_AHEAD = 1 << 27  # words, or 1 GiB of pinned memory


class Stream:
    """The AES-CTR keystream of one key. It cannot be pickled, so it cannot reach a checkpoint."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(_BLOCK_BYTES))).encryptor()
        self._buffer = np.empty(_BLOCK_BYTES, np.uint8)
        self._ahead: tuple[Tensor, Future[None]] | None = None

    def _fill(self, buffer: np.ndarray, size: int) -> None:
        """`buffer` holds bytes, and the cipher wants it a block longer than `size`."""
        for start in range(0, size, len(_ZEROS)):
            self._cipher.update_into(_ZEROS[: size - start], buffer[start:].data)

    def take(self, size: int) -> np.ndarray:
        """The next `size` bytes as uint8, in a buffer that the next call overwrites."""
        if size + _BLOCK_BYTES > len(self._buffer):
            self._buffer = np.empty(size + _BLOCK_BYTES, np.uint8)
        self._fill(self._buffer, size)
        return self._buffer[:size]

    def integers(self, count: int) -> np.ndarray:
        """`count` uniform uint64 values."""
        return self.take(8 * count).view(np.uint64).copy()

    def words(self, count: int, device: torch.device) -> Tensor:
        """`count` uniform int64 values on `device`, which is not waited for."""
        if self._ahead is not None and count <= len(self._ahead[0]):
            words, made = self._ahead
            made.result()
            self._ahead = words[count:], made
        else:
            words = _host_words(count, device)
            self._fill(words.numpy().view(np.uint8), 8 * count)
        return words[:count].to(device, non_blocking=device.type == "cuda")

    def run_ahead(self, count: int, device: torch.device) -> None:
        """Start a thread that makes the next `count` of `words`, while the device computes."""
        count = min(count, _MOST_AHEAD)
        words, pool = _host_words(count, device), ThreadPoolExecutor(1)
        fill = Stream(self.take(_KEY_BYTES).tobytes())._fill
        self._ahead = words[:count], pool.submit(fill, words.numpy().view(np.uint8), 8 * count)
        pool.shutdown(wait=False)

    def blocks_at(self, positions: np.ndarray) -> np.ndarray:
        """Two uniform uint64 values for each position, which do not depend on what other positions are asked for."""
        counters = np.zeros((len(positions), 2), np.uint64)
        counters[:, 0] = positions
        # This is counter mode under a new key, for the chosen counters alone.
        cipher = Cipher(algorithms.AES(self.take(_KEY_BYTES).tobytes()), modes.ECB()).encryptor()
        return np.frombuffer(cipher.update(counters.tobytes()), np.uint64).reshape(-1, 2)


def _host_words(count: int, device: torch.device) -> Tensor:
    return torch.empty(count + _BLOCK_BYTES // 8, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")


@dataclass(frozen=True)
class Randomness:
    """One rank's source of streams. It keeps no key and no position, so a fork or a copy cannot repeat a stream."""

    seed: int | None = field(repr=False)
    rank: int

    def stream(self, purpose: str, step: int) -> Stream:
        """Keyed by the operating system at each call or, with a seed, by the seed, rank, purpose and step."""
        if self.seed is None:
            return Stream(os.urandom(_KEY_BYTES))
        return Stream(hashlib.sha256(f"{self.seed}/{self.rank}/{step}/{purpose}".encode()).digest()[:_KEY_BYTES])

    def reseed_secretly(self, purpose: str, step: int, device: torch.device | None = None) -> None:
        """Set the whole state of the torch, NumPy and `random` generators, and of `device`'s.

        With a known state, one added sample would shift the other samples' dropout masks and augmentations in a known
        way, and so move the sum by more than the bound. Seeding is not enough: torch keeps 32 bits of a seed.
        """
        stream = self.stream(purpose, step)
        device_seed, offset = stream.integers(2).tolist()
        reseed_global_generators(stream.take(4 * GLOBAL_WORDS).view(np.uint32))
        if device is not None and device.type != "cpu":
            generator = keyed_generator(device, device_seed, offset)
            torch.get_device_module(device).set_rng_state(generator.get_state(), device)


def keyed_generator(device: torch.device, seed: int, offset: int) -> torch.Generator:
    """A new generator for an accelerator, from two 64-bit integers. CUDA's whole state is such a pair."""
    generator = torch.Generator(device).manual_seed(seed)
    if device.type == "cuda":
        generator.set_offset((offset >> 4) << 2)  # a multiple of 4, with room to advance
    return generator


class UserGenerators:
    """Keeps the states of the global generators as the user seeded them, while secret ones are in their place."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._states: GeneratorStates | None = None

    def put_aside(self) -> None:
        self._states = GeneratorStates([self._device])

    def restore(self) -> None:
        if self._states is not None:
            self._states.restore()
            self._states = None

    @contextmanager
    def aside(self) -> Iterator[None]:
        self.put_aside()
        try:
            yield
        finally:
            self.restore()

    def call(self, function: Callable[[], T]) -> T:
        """Run `function` on the user's generators, so that a `random_split` in it is the same on all ranks."""
        if self._states is None:
            return function()
        secret = GeneratorStates([self._device])
        self.restore()
        try:
            return function()
        finally:
            self.put_aside()
            secret.restore()
