"""Measures speed and memory, and writes results.md and speed.png."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import features, memory, overheads, ragged, sharded, speed, targets
from benchmarks.output import chart, markdown
from benchmarks.workloads import BESIDE_OPACUS, WORKLOADS

PARTS = (
    "targets speed compile poisson groups bands memory small-batches ragged scale long-run processes "
    "checkpointing long-text sharded-time sharded-memory"
).split()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", default="32-true", help="as in Lightning, such as bf16-mixed")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="by default, each part has its own")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-rivals", action="store_true", help="leave out Opacus and the loop method")
    parser.add_argument("--sentences", type=Path, help="a file with a sentence, a tab and a 0 or 1 on each line")
    parser.add_argument("--out", type=Path, default=Path("outputs/benchmarks"))
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda was given, but torch finds no GPU")

    options = dict(accelerator=given.device, precision=given.precision)
    names, rounds, rivals = given.workloads or BESIDE_OPACUS, given.rounds, not given.no_rivals
    hardware = torch.cuda.get_device_name() if given.device == "cuda" else f"{torch.get_num_threads()} CPU threads"

    def unequal_lengths() -> speed.Table:
        sentences = ragged.sentences(given.sentences, rounds, options) if given.sentences else {}
        return ragged.bags(rounds, options) | sentences

    def scaling() -> speed.Table:
        devices = torch.cuda.device_count() if given.device == "cuda" else 2
        return overheads.processes(names[-1], rounds, options) if devices > 1 else {}

    parts: dict[str, tuple[str, Callable[[], speed.Table]]] = {
        "targets": ("Time of a step", lambda: targets.table(given.workloads or list(WORKLOADS), rounds, options)),
        "speed": ("Time of a step, at one precision", lambda: speed.same_batch(names, rounds, rivals, options)),
        "compile": ("Time of a compiled step", lambda: speed.compiled(names, rounds, options)),
        "poisson": ("Time a sample, with draws of varying size", lambda: speed.poisson(names, rounds, options)),
        "memory": ("Peak memory", lambda: memory.peaks(names, rivals, options)),
        "small-batches": ("Peak memory, small batches", lambda: memory.peaks_at_small_batches(names[-1:], options)),
        "checkpointing": ("Peak memory, activation checkpointing", lambda: memory.peaks_with_checkpointing(options)),
        "long-text": ("Growth on ragged text", lambda: memory.growth_on_ragged_text(options)),
        "ragged": ("Ragged data", unequal_lengths),
        "scale": ("Scale", lambda: overheads.scale(names[0], rounds, options) | overheads.draw()),
        "long-run": ("Added over 1,000 steps", lambda: overheads.long_run(names[0], options)),
        "processes": ("Processes", scaling),
        "groups": ("Groups of rows", lambda: features.groups(names, rounds, options)),
        "bands": ("Correlated noise", lambda: features.bands((given.workloads or ["cnn"])[0], rounds, options)),
        "sharded-time": ("Time of a step under FSDP2", lambda: sharded.times(rounds, given.device)),
        "sharded-memory": ("Peak memory under FSDP2", lambda: sharded.peaks(given.device)),
    }
    given.out.mkdir(parents=True, exist_ok=True)
    text = f"# {hardware}, torch {torch.__version__}, {given.precision}\n"
    for part in given.only:
        title, measure = parts[part]
        table = measure()
        print(markdown(title, table), flush=True)
        text += "\n" + markdown(title, table)
        (given.out / "results.md").write_text(text, encoding="utf-8")
        if part == "speed":
            chart(table, hardware, given.out / "speed.png")
    print(f"Written to {given.out}")


if __name__ == "__main__":
    main()
