"""A private step over an ordinary step."""

import statistics
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from benchmarks.harness import WARM_UP, Task, fit, interleaved, private, workload
from benchmarks.rivals import WithOpacus

Table = dict[str, dict[str, float]]
OURS = "lightning-persample"

_SECONDS = 1.5  # Of ordinary training, in each round.


def _steps_for(task: Task, loader: Any, options: dict[str, Any]) -> int:
    return max(4, round(_SECONDS / statistics.median(fit(task, loader, 2, **options))))


def same_batch(names: Sequence[str], rounds: int, rivals: bool, options: dict[str, Any]) -> Table:
    """Every step of every contender takes the same batch."""

    def row(name: str) -> dict[str, float]:
        model, loader = workload(name)
        task = Task(model)
        steps = _steps_for(task, loader, options)
        contenders = {
            "ordinary": lambda: fit(task, loader, steps, **options),
            OURS: lambda: fit(task, loader, steps, private(), **options),
        }
        times = interleaved(contenders, rounds)
        ratios = {"ordinary step, ms": 1000 * times["ordinary"], OURS: times[OURS] / times["ordinary"]}
        if rivals:  # These are slow, and get fewer steps.
            times = interleaved(
                {
                    "ordinary": contenders["ordinary"],
                    'method="loop"': lambda: fit(task, loader, 2, private(method="loop"), **options),
                    "Opacus hooks": lambda: fit(WithOpacus(model, loader, "hooks"), loader, 2, **options),
                    "Opacus ghost": lambda: fit(WithOpacus(model, loader, "ghost"), loader, 2, **options),
                },
                rounds=2,
            )
            ordinary = times.pop("ordinary")
            ratios |= {contender: seconds / ordinary for contender, seconds in times.items()}
        return ratios

    return {name: row(name) for name in names}


class _Counting(Task):
    """Counts the samples in the timed steps. The engine undoes what its checks add."""

    samples = 0

    def training_step(self, batch: Any) -> Tensor:
        self.samples += len(batch[1]) if self.global_step >= WARM_UP else 0
        return super().training_step(batch)


def poisson(names: Sequence[str], rounds: int, options: dict[str, Any]) -> Table:
    """Draws from 40 batches of data. About half exceed the batch size, and so take two micro-batches."""

    def row(name: str) -> dict[str, float]:
        model, loader = workload(name, 40)
        task = _Counting(model)

        def per_sample(*callbacks: Any) -> list[float]:
            task.samples = 0
            seconds = fit(task, loader, steps, *callbacks, **options)
            return [sum(seconds) / task.samples]

        steps = 2 * _steps_for(task, loader, options)
        times = interleaved({"ordinary": per_sample, OURS: lambda: per_sample(private())}, rounds)
        return {OURS: times[OURS] / times["ordinary"]}

    return {name: row(name) for name in names}
