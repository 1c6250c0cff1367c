"""The workloads that have a speed target, each at its own precision."""

from functools import partial
from typing import Any

from benchmarks.speed import ORDINARY, OURS, Table, job
from benchmarks.turns import turns
from benchmarks.workloads import WORKLOADS

# A workload, its precision, and the most that a private step should take, over an ordinary one.
TARGETS = [
    ("deep", "32-true", 1.8),
    ("tabular", "32-true", 2.0),
    ("bert", "bf16-mixed", 1.35),
    ("gpt2", "bf16-mixed", 1.35),
    ("vit", "bf16-mixed", 1.35),
    ("vit", "32-true", 1.25),
    ("mlp", "32-true", 1.4),
    ("cnn", "32-true", 1.3),
    ("bert", "32-true", 1.2),
    ("gpt2", "32-true", 1.15),
    ("token-mean", "32-true", 1.2),
    ("names", "32-true", 3.0),
]


def table(names: list[str], rounds: int, options: dict[str, Any]) -> Table:
    found = {}
    with turns(2) as run:
        for name, precision, target in TARGETS:
            if name in names:
                jobs = [partial(job, name, each, 1, options | {"precision": precision}) for each in (ORDINARY, OURS)]
                ordinary, ours = run(jobs, rounds * WORKLOADS[name].steps)
                row = {"ordinary step, ms": 1000 * ordinary, OURS: ours / ordinary, "target": target}
                found[f"{name}, {precision}"] = row
    return found
