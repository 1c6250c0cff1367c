"""Runs scenarios on real ranks, which are forked so that the imports are paid for once.

python -m tests.distributed.launch RANKS [PATTERN]

Each rank writes how each scenario went to `RANKS-RANK.json` in the current folder.
"""

import faulthandler
import gc
import json
import logging
import multiprocessing
import os
import re
import sys
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist

from tests.distributed.scenarios import SCENARIOS

_MOST_SECONDS = 300  # for one scenario


def run_rank(rank, size, pattern):
    # With these, Lightning takes the process for one that torchrun started.
    os.environ.update(LOCAL_RANK=str(rank), NODE_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    store = dist.FileStore(f"store-{os.getppid()}", size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=_MOST_SECONDS))
    outcomes = {}
    for name, scenario in SCENARIOS[size].items():
        if re.search(pattern, name):
            faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
            torch.manual_seed(0)
            start, failure = time.process_time(), None
            try:
                scenario()
            except BaseException:
                failure = traceback.format_exc()
            outcomes[name] = failure
            Path(f"{size}-{rank}.json").write_text(json.dumps(outcomes))
            if failure or not rank:
                print(f"rank {rank}, {name}, {time.process_time() - start:.1f} s: {failure or 'passed'}", flush=True)
    dist.destroy_process_group()


def main(size, pattern=""):
    torch.set_num_threads(1)
    gc.freeze()  # Or else each rank's collections would walk, and so copy, all that is imported.
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(rank, int(size), pattern)) for rank in range(int(size))]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
