"""Several ranks spend once and get one answer, however they were started."""

import json
import subprocess
from pathlib import Path

import pytest

from lightning_persample import PrivacyBudget, PrivacyError
from tests import warm

SCRIPT = """
import json, pathlib
import lightning as L, torch
from lightning_persample import PrivacyBudget, PrivacyError

def refused():
    try:
        budget.mean(torch.zeros(9), bounds=(0, 1), share=1)
    except PrivacyError as error:
        return "is left" in str(error)

budget = PrivacyBudget("study.json", epsilon=3, delta=1e-5)
answers = [budget.mean(torch.zeros(500, 4), bounds=(-1, 1), share=0.25).tolist(), refused()]
fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
answers += [budget.counts(["a"] * 500, share=0.5), refused()]
try:
    budget.mean(torch.zeros(9 + fabric.global_rank), bounds=(0, 1), share=0.1)
except PrivacyError as error:
    answers.append("whole data" in str(error))
pathlib.Path(f"{fabric.global_rank}.json").write_text(json.dumps(answers))
fabric.barrier()
"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["lightning", "torchrun"])
def test_releases_before_and_after_the_ranks_meet(launcher):
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run([warm.python(), *launcher, "script.py"], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    first, second = (json.loads(Path(f"{rank}.json").read_text()) for rank in range(2))
    assert first == second and [first[1], *first[3:]] == [True] * 3
    assert PrivacyBudget.open("study.json").remaining == 0.25


@pytest.mark.parametrize("environment", [{"SLURM_STEP_NUM_TASKS": "2"}, {"RANK": "0", "WORLD_SIZE": "2"}])
def test_ranks_that_cannot_reach_each_other_are_refused(new_budget, monkeypatch, environment):
    budget = new_budget()
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(PrivacyError, match="several ranks"):
        budget.mean([0.5], bounds=(0, 1), share=0.5)
    assert budget.remaining == 1
