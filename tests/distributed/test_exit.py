"""A rank that has finished exits with status 0, however late Gloo's threads get their turn."""

import subprocess
import sys

import pytest

# The imports are paid for once: each round is a fork, which then shuts down like any script.
SCRIPT = """
import os, pathlib, sys, time
import torch.distributed as dist
import lightning_persample

for _ in range(3):
    if not os.fork():
        break
    if status := os.wait()[1]:
        sys.exit(f"A rank ended with {os.waitstatus_to_exitcode(status)}")
else:
    os._exit(0)

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
workers = []
while len(workers) < 2:
    time.sleep(0.01)
    workers = [task for task in pathlib.Path("/proc/self/task").iterdir() if "runloop" in (task / "comm").read_text()]
# As on a busy machine, the workers run only while this thread waits.
for worker in workers:
    os.sched_setscheduler(int(worker.name), os.SCHED_IDLE, os.sched_param(0))
sys.setswitchinterval(1)
dist.all_gather_object([None], "an object")
dist.barrier()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
def test_a_rank_does_not_abort_after_its_last_collective():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
