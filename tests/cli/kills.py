"""Stops the command at random moments, and resumes it in its own folder each time. Prints a line of JSON a stop.

Run as `python kills.py COUNT ARGUMENTS...`. Each run is forked from this process, so torch is imported only once.
"""

import gc
import json
import multiprocessing
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import torch
from matplotlib.figure import Figure

from lightning_persample.cli import main

PATIENCE = 60  # seconds


def start(*arguments):
    """Returns once the command handles SIGTERM. Before that a signal would reach this script, and not the command."""
    sys.stdout.flush()
    waiting, ready = multiprocessing.Pipe(duplex=False)
    if child := os.fork():
        ready.close()
        waiting.poll(None)
        return child
    status, install = 1, signal.signal

    def install_and_tell(number, handler):
        before = install(number, handler)
        if number == signal.SIGTERM:
            ready.close()
        return before

    try:
        signal.signal = install_and_tell
        os.dup2(2, 1)
        sys.argv = ["lightning-persample", *arguments]
        main()
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)


def released():
    return Path("released").stat().st_size


def wait_for_a_step(child, before):
    deadline = time.monotonic() + PATIENCE
    while released() == before:
        assert os.waitpid(child, os.WNOHANG) == (0, 0), "the last checkpoint did not resume"
        if time.monotonic() > deadline:
            stop(child, signal.SIGKILL)
            raise TimeoutError("the resumed run took no step")
        time.sleep(0.002)


def stop(child, number):
    """Python drops a KeyboardInterrupt that lands in a finalizer, so Ctrl-C is pressed again, as a user would."""
    os.kill(child, number)
    for tick in range(1, 200 * PATIENCE):
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        if number == signal.SIGINT and tick % 600 == 0:
            os.kill(child, number)
        time.sleep(0.005)
    stop(child, signal.SIGKILL)
    raise TimeoutError(f"{number.name} did not stop the command")


def describe(name, status):
    """Reads the folder as the docs describe it, with none of the package's code."""
    record = json.loads(next(p for p in map(Path, ["run/progress.json", "run/summary.json"]) if p.exists()).read_text())
    recorded = sum(ledger["steps"] for ledger in (record["ledger"], record["discarded"]) if ledger)
    saved = torch.load("run/checkpoints/last.ckpt", weights_only=True)["global_step"]
    print(json.dumps(dict(signal=name, status=status, released=released(), recorded=recorded, saved=saved)))
    return saved


def run(count, arguments):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    Path("released").touch()
    sys.argv = ["lightning-persample", *arguments, "hydra.run.dir=run"]
    main()  # the first checkpoint, and the remaining imports
    Figure.savefig = lambda *_, **__: None  # It comes after the records, and takes longer than the rest of a run.
    gc.freeze()
    resumed = [*sys.argv[1:], "resume=run"]
    moments, start_up, saved = random.Random(0), 0.0, 0
    for number in [signal.SIGINT, signal.SIGTERM, signal.SIGKILL] * count:
        before, began = released(), time.monotonic()
        child = start(*resumed, "trainer.max_epochs=-1")
        if start_up and moments.random() < 0.2:
            time.sleep(moments.uniform(0, 1) * start_up)
        else:
            wait_for_a_step(child, before)
            start_up = time.monotonic() - began
            time.sleep(moments.uniform(0, 0.1))
        saved = describe(number.name, stop(child, number))
    child = start(*resumed, "trainer.max_epochs=-1", f"trainer.max_steps={saved + 2}")
    describe(None, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


if __name__ == "__main__":
    run(int(sys.argv[1]), sys.argv[2:])
