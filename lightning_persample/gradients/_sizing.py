"""How many units run together. That decides time and memory, and never a unit's gradient."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from lightning_persample.data._signature import Signature
from lightning_persample.data._units import Units

_LITTLE_MEMORY = 2**25  # Bytes of activations that need no cutting up.
_LITTLE_WORK = 2**21  # Bytes of activations that are not worth another compilation.
_MOST_SIGNATURES = 1024


class Pool:
    """Units that wait to run together."""

    def __init__(self) -> None:
        self.parts: list[Units] = []
        self.count = 0

    def add(self, units: Units) -> None:
        self.parts.append(units)
        self.count += len(units)

    def take(self, count: int) -> list[Units]:
        parts, whole, self.count = self.parts, 0, self.count - count
        while whole < len(parts) and len(parts[whole]) <= count:
            count, whole = count - len(parts[whole]), whole + 1
        taken, self.parts = parts[:whole], parts[whole:]
        if count:
            taken.append(parts[whole].select(range(count)))
            self.parts[0] = parts[whole].select(range(count, len(parts[whole])))
        return taken


@dataclass
class Sizing:
    """All in rows. A micro-batch holds `usual` of them, or up to `most` where that saves one.

    Attributes:
        draw: The expected size of a step's draw, if a small model may take all of it at once.
    """

    usual: int = 2**62
    most: int = 2**62
    draw: int | None = None
    _bytes: dict[Signature, int] = field(default_factory=dict)

    def note(self, signature: Signature, unit_bytes: int) -> None:
        if len(self._bytes) > _MOST_SIGNATURES:
            self._bytes.clear()
        self._bytes[signature] = unit_bytes

    def units(self, signature: Signature) -> tuple[int, int]:
        """`usual` and `most`, in units of this signature."""
        usual, most = self.usual, self.most
        if self.draw is not None:
            large_draw = self.draw + 3 * math.isqrt(self.draw)
            if self._bytes.get(signature, math.inf) * large_draw <= _LITTLE_MEMORY * signature.rows:
                usual, most = self.draw, large_draw
        return max(usual // signature.rows, 1), max(most // signature.rows, 1)

    def to_compile(self, signature: Signature) -> list[int]:
        """A few numbers of units, in rising order, up to which a micro-batch is filled so that it can be compiled."""
        usual, most = self.units(signature)
        sizes = [usual]
        for size in (-(-usual * quarters // 4) for quarters in (3, 2, 1)):
            if (sizes[0] - size) * self._bytes.get(signature, 0) >= _LITTLE_WORK:
                sizes.insert(0, size)
        return [*sizes, most]

    def cut(self, signature: Signature, pool: Pool, *, whole: bool) -> Iterator[list[Units]]:
        """Take micro-batches out of `pool`. Until it is `whole`, enough stays to make the last two even."""
        usual, most = self.units(signature)
        while (left := pool.count) > (0 if whole else usual + most):
            yield pool.take(usual if left > usual + most else left if left <= most else -(-left // 2))
