"""The runs behind the ledgers in `a110d95`. With that commit's package first on the path, this module writes them."""

import sys
from pathlib import Path

import torch

from tests.plugin.parts import Net, loader, private, trainer
from tests.released.runs import forget_folders

RUNS = {
    "graph": dict(target_epsilon=3.0, total_steps=8),
    "loop": dict(method="loop", clipping="adaptive"),
    "grouped": dict(group_by=[row // 2 for row in range(12)], unit="visit"),
    "banded": dict(bands=2),
}


def run(name, steps, resume=None, **changes):
    torch.manual_seed(0)
    dp = private(**RUNS[name] | changes)
    fitted = trainer(dp, max_steps=steps)
    fitted.fit(Net(), loader(), ckpt_path=resume)
    return dp, fitted


if __name__ == "__main__":
    for name in RUNS:
        path = Path(sys.argv[1], f"ledger_{name}.ckpt")
        dp, fitted = run(name, 4)
        fitted.save_checkpoint(path)
        forget_folders(path)
        print(name, dp.epsilon)
