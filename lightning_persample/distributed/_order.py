"""Which weights will be read next, from the order in which they were read before."""

from itertools import cycle, islice, takewhile

_REMEMBERED, _LONGEST_MATCH = 4096, 256
_START = -1


class ReadOrder:
    """A program reads its units in the same order each time, from its recording on. A wrong guess costs only time."""

    def __init__(self) -> None:
        self._reads = [_START]
        self._echo = 1  # The reads from here on are expected to come again.

    def restart(self) -> None:
        self.note(_START)

    def note(self, unit: int) -> bool:
        """Returns whether the last read was of another unit."""
        reads = self._reads
        if unit == reads[-1]:
            return False
        expected = reads[self._echo : self._echo + 1] == [unit]
        reads.append(unit)
        if len(reads) > 2 * _REMEMBERED:
            del reads[:_REMEMBERED]
            expected = False
        if expected:
            self._echo += 1
        else:
            earlier = (place for place in reversed(range(len(reads) - 1)) if reads[place] == unit)
            self._echo = 1 + max(earlier, key=self._matching, default=len(reads) - 1)
        return True

    def coming(self, count: int) -> list[int]:
        """Up to `count` reads: those that followed when the latest reads were last made in this order."""
        reads = islice(cycle(self._reads[self._echo : self._echo + count]), count)
        return [unit for unit in reads if unit != _START]

    def _matching(self, place: int) -> int:
        """How many reads up to this place are the same as the latest."""
        reads, steps = self._reads, range(min(place + 1, _LONGEST_MATCH))
        return sum(1 for _ in takewhile(lambda back: reads[place - back] == reads[-1 - back], steps))
