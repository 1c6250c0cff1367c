"""The states of the global random generators."""

import pickle
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_TWISTER_WORDS = 624
GLOBAL_WORDS = 3 * _TWISTER_WORDS + 2
# Where the Mersenne Twister's words begin in torch.get_rng_state(), in units of 64 bits.
_TORCH_WORDS_OFFSET = 3
_AHEAD = 64


class GeneratorStates:
    """Those of torch, NumPy and `random`, and of torch on some accelerators, at one moment."""

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        self._torch = torch.get_rng_state()
        self._python, self._numpy = _outside_torch()
        self._devices = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in devices
            if device.type not in ("cpu", "meta")
        }

    def restore(self) -> bool:
        """Returns `drew_outside_torch`, as it was."""
        torch.set_rng_state(self._torch)
        if drew := self.drew_outside_torch():
            random.setstate(self._python)
            np.random.set_state(self._numpy)
        for device, state in self._devices.items():
            module = torch.get_device_module(device)
            # Setting CUDA's state, even to what it is, resets the dropout of cuDNN's recurrent layers.
            if not torch.equal(module.get_rng_state(device), state):
                module.set_rng_state(state, device)
        return drew

    @contextmanager
    def put_back(self) -> Iterator[None]:
        """Restore these states when the block ends."""
        try:
            yield
        finally:
            self.restore()

    def drew_outside_torch(self) -> bool:
        """Whether NumPy or `random` has drawn since."""
        python, numpy = _outside_torch()
        return python != self._python or _comparable(numpy) != _comparable(self._numpy)

    def drew(self) -> bool:
        """Whether any generator on the host has drawn since."""
        return not torch.equal(torch.get_rng_state(), self._torch) or self.drew_outside_torch()


class SeedWatch:
    """Keeps a seed that one call sets from deciding the draws of later ones. Make it once the generators are secret."""

    def __init__(self) -> None:
        self.source = secret_source()
        self._look_ahead(_AHEAD)

    def undo_any_seed(self) -> None:
        """For NumPy and `random` a seed cannot be told from a draw, so either brings new secret states."""
        if self._draw() != (expected := self._expected.pop()):
            torch.manual_seed(int(self.source.integers(2**63)))  # This reaches the accelerators too.
            reseed_global_generators(self.source.integers(2**32, size=GLOBAL_WORDS, dtype=np.uint32))
            expected = None
        if expected is None or not self._expected:
            self._look_ahead(1 if expected is None else _AHEAD)

    def _look_ahead(self, count: int) -> None:
        """To draw one number that is known in advance takes far less time than to read a generator's state."""
        python, numpy = _outside_torch()
        self._expected: list[Any] = [self._draw() for _ in range(count)][::-1]
        random.setstate(python)
        np.random.set_state(numpy)

    @staticmethod
    def _draw() -> tuple[int, float, float]:
        return torch.initial_seed(), random.random(), np.random.random_sample()


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return [*map(_comparable, state.values())]
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _outside_torch() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state(legacy=False)


def seed_global_generators(seed: int, devices: Iterable[torch.device]) -> None:
    """Only those that `GeneratorStates(devices)` puts back. `torch.manual_seed` would reach every accelerator."""
    torch.default_generator.manual_seed(seed), np.random.seed(seed), random.seed(seed)
    for device in devices:
        if device.type not in ("cpu", "meta"):
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)


def reseed_global_generators(words: np.ndarray) -> None:
    """Set the whole state of the torch, NumPy and `random` generators from `GLOBAL_WORDS` 32-bit integers."""
    for_torch, for_numpy, for_python = words[2:].reshape(3, -1)
    # The seed in this state is readable through torch.initial_seed(), and says nothing about the words.
    seed = int(words[0]) << 31 | int(words[1]) >> 1
    state = torch.Generator().manual_seed(seed).get_state()
    state.numpy().view(np.uint64)[_TORCH_WORDS_OFFSET:][:_TWISTER_WORDS] = for_torch
    torch.set_rng_state(state)
    np.random.seed(for_numpy)
    random.setstate((3, (*for_python.tolist(), _TWISTER_WORDS), None))


def read_generator(generator: Any) -> bytes:
    """The state of a generator of torch, NumPy or `random`, in a form that can be compared."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(generator.getstate() if isinstance(generator, random.Random) else generator.get_state(False))


def write_generator(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(pickle.loads(state))


def secret_source() -> np.random.Generator:
    """Seeded from torch's global generator, which is secret in private training."""
    return np.random.default_rng(torch.randint(2**32, (8,), device="cpu").tolist())


def reseed_generator(generator: Any, source: np.random.Generator) -> None:
    """It draws nothing from the global generators, which the user's code may have seeded, or may rewind."""
    words = source.integers(2**32, size=8).tolist()
    if isinstance(generator, torch.Generator):
        generator.manual_seed(words[0] << 31 | words[1] >> 1)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(words).state
    else:
        generator.seed(repr(words) if isinstance(generator, random.Random) else words)
