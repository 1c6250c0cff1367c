"""How many draws fit into ``max_steps`` under manual optimization, where Lightning counts each optimizer's steps."""

import math

_SLACK = 1.02  # A plan is kept while it is at most this much longer than the estimate.


class Pace:
    """Estimates the private step at which a fit will end, from the optimizer steps between the draws so far.

    At first each of the ``optimizers`` is taken to step once for each draw. The estimate is revised after 1, 2, 4, ...
    draws, since each revision sets the noise anew.
    """

    def __init__(self, optimizers: int) -> None:
        self._guess = max(optimizers, 1)
        self._first: tuple[int, int] | None = None
        self._latest, self._gaps = (0, 0), set[int]()
        self._last_step = 0

    def last_step(self, steps: int, global_step: int, max_steps: int) -> int:
        """Call it before each private step, with the number of those that have been taken."""
        left = max_steps - global_step
        if self._first is None or (steps == self._first[0] and global_step != self._first[1]):
            self._first = self._latest = steps, global_step
            # Two steps at the least, so that a wrong guess leaves some of the budget.
            self._last_step = steps + min(left, max(math.ceil(left / self._guess), 2))
        elif steps != self._latest[0]:
            gap, draws = global_step - self._latest[1], steps - self._first[0]
            slower = gap < min(self._gaps, default=0)
            self._latest = steps, global_step
            self._gaps.add(gap)
            if slower or draws.bit_count() == 1:
                # Where the gaps vary, as when a generator steps after every fifth draw, err towards more draws.
                spread = max(self._gaps) - min(self._gaps)
                pace = max((global_step - self._first[1] - spread) / draws, min(self._gaps), 1)
                needed = math.ceil(left / pace)
                if not needed <= self._last_step - steps <= _SLACK * needed:
                    self._last_step = steps + needed
        return self._last_step
