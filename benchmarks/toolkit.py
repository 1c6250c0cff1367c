"""unfold3d against Opacus's, and the memory of averaging 100 models: python -m benchmarks.toolkit"""

import functools
import statistics
import time

import torch
from opacus.utils.tensor_utils import unfold3d as opacus_unfold3d
from torch import nn

from lightning_persample.fmodule import average
from lightning_persample.tensor_utils import unfold3d

UNFOLDS = [
    ((3, 4, 5, 6, 7), {"kernel_size": 2}),
    ((8, 8, 16, 16, 16), {"kernel_size": 3, "padding": 1}),
    ((8, 8, 16, 32, 32), {"kernel_size": 3, "stride": 2}),
    ((8, 8, 16, 16, 16), {"kernel_size": 3, "dilation": 2, "padding": "same"}),
    ((8, 3, 16, 64, 64), {"kernel_size": (2, 16, 16), "stride": (2, 16, 16)}),
    ((8, 64, 4, 4, 4), {"kernel_size": 3}),
    ((8, 32, 16, 16, 16), {"kernel_size": 1}),
]


def median_milliseconds(calls, repeats=21):
    """The calls take turns, so that a change in the machine's load falls on all of them."""
    times = [[] for _ in calls]
    for _ in range(repeats):
        for call, record in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            record.append(time.perf_counter() - start)
    return [1000 * statistics.median(record) for record in times]


def peak_bytes(call):
    """The most tensor memory held at once beyond what was held before, from the allocator's own events."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


def report_unfold3d():
    print("| Input | Options | Layout | Ours, ms | Opacus, ms | Ratio |\n|---|---|---|---|---|---|")
    for shape, options in UNFOLDS:
        for name, layout in [("contiguous", torch.contiguous_format), ("channels last", torch.channels_last_3d)]:
            x = torch.randn(shape).contiguous(memory_format=layout)
            calls = [functools.partial(unfold, x, **options) for unfold in (unfold3d, opacus_unfold3d)]
            ours, theirs = median_milliseconds(calls)
            described = ", ".join(f"{key}={value}" for key, value in options.items())
            print(f"| {shape} | {described} | {name} | {ours:.3f} | {theirs:.3f} | {ours / theirs:.2f} |")


def report_average(count=100):
    def build(dtype):
        return nn.Sequential(*(nn.Linear(256, 256, dtype=dtype) for _ in range(16)))

    print(f"\n| Averaging {count} models of 1.05M weights | Extra peak memory, in models |\n|---|---|")
    for dtype in (torch.float32, torch.bfloat16):
        models = [build(dtype) for _ in range(count)]
        size = sum(p.nbytes for p in models[0].parameters())
        for name, source in [("a list", models), ("a generator, with its model", (build(dtype) for _ in range(count)))]:
            print(f"| {dtype}, from {name} | {peak_bytes(functools.partial(average, source)) / size:.2f} |")


def main():
    report_unfold3d()
    report_average()


if __name__ == "__main__":
    main()
