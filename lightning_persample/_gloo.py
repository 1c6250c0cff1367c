"""Keeps a rank that has finished from aborting as it exits.

A collective returns to its caller before Gloo's worker thread has freed the tensors, for which the thread needs the
GIL. If Python has begun to shut down by then, it ends the thread inside a C++ destructor, and the process aborts with
"terminate called without an active exception". On a busy machine that can follow any collective, Lightning's too.

`destroy_process_group` is no cure: the threads live while anything refers to the group, as a device mesh does, or the
default arguments in `torch.distributed.nn`.
"""

import time
from contextlib import suppress
from pathlib import Path

_MOST_SECONDS = 30.0


def wait_for_gloo_threads() -> None:
    """Return once all of Gloo's worker threads sleep. Does nothing where there is no `/proc` to tell."""
    deadline = time.monotonic() + _MOST_SECONDS
    while any(map(_is_at_work, Path("/proc/self/task").glob("*"))) and time.monotonic() < deadline:
        time.sleep(0.001)


def _is_at_work(thread: Path) -> bool:
    # Reading releases the GIL, which wakes a thread that waits for it, so such a thread counts as running.
    with suppress(OSError):  # The thread has ended.
        name, _, state = (thread / "stat").read_bytes().rpartition(b") ")
        return name.endswith(b"(pt_gloo_runloop") and not state.startswith(b"S")
    return False
