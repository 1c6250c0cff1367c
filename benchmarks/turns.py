"""Trainers in separate processes that take one step each in turn, so that all meet the same load on the machine."""

import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

import lightning as L

from benchmarks.harness import Stopwatch

Job = Callable[[int, Stopwatch], Any]  # Fits for so many steps, with this stopwatch.

_SETTLE_SECONDS = 0.01  # For the other process's threads to stop spinning.


class _Turn(Stopwatch):
    """Hands over after each step, and leaves the wait out of the time."""

    def __init__(self, steps: int, own: Any, following: Any) -> None:
        super().__init__(steps)
        self.own, self.following, self.waited = own, following, 0.0

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, *_: Any) -> None:
        super().on_train_batch_end(trainer, module)
        start = time.perf_counter()
        self.marks[trainer.global_step - 1] -= self.waited
        self.following.release()
        self.own.acquire()
        time.sleep(_SETTLE_SECONDS)
        self.waited += time.perf_counter() - start


def _take_turns(job: Job, steps: int, own: Any, following: Any) -> Any:
    turn = _Turn(steps, own, following)
    own.acquire()
    try:
        return job(steps, turn)
    finally:
        for _ in turn.marks:  # After an error too, the others can finish.
            following.release()
        following.release()


@contextmanager
def turns(count: int) -> Iterator[Callable[[Sequence[Job], int], list[Any]]]:
    """A function that runs `count` jobs in turns for some steps, and returns their results."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:

        def run(jobs: Sequence[Job], steps: int) -> list[Any]:
            batons = [manager.Semaphore(int(i == 0)) for i in range(count)]
            started = [
                pool.submit(_take_turns, job, steps, batons[i], batons[(i + 1) % count]) for i, job in enumerate(jobs)
            ]
            return [each.result() for each in started]

        yield run
