"""Real processes, through each of Lightning's launchers. The fits themselves are in ranks.py."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from tests.plugin.parts import Net, loader, private, rows, trainer
from tests.plugin.ranks import SCENARIOS

ROOT = Path(__file__).parents[2]


def run(*commands, environments=None):
    """Runs the commands side by side. Returns their exit codes and output once every process of theirs is gone."""
    processes = [
        subprocess.Popen(
            [sys.executable, *command],
            env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        for command, environment in zip(commands, environments or [{}] * len(commands), strict=True)
    ]
    with ThreadPoolExecutor(len(processes)) as pool:
        try:
            # The ranks inherit the pipe, so this waits for them too.
            outputs = list(pool.map(lambda process: process.communicate(timeout=600)[0], processes))
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    return [process.returncode for process in processes], "\n".join(outputs)


def script(name, devices, nodes=1, accelerator="cpu"):
    return ["-m", "tests.plugin.ranks", name, str(devices), str(nodes), accelerator]


def assert_passes(name, ranks, *commands, **options):
    codes, output = run(*commands, **options)
    assert not any(codes), output[-6000:]
    for rank in range(ranks):
        assert Path(f"passed-{rank}").read_text().split() == [scenario.__name__ for scenario in SCENARIOS[name]]


@pytest.mark.parametrize("devices", [2, 3])
def test_subprocesses_and_then_a_resume_on_one_device(devices):
    assert_passes("all", devices, script("all", devices))
    resumed, whole = private(expected_batch_size=4), private(expected_batch_size=4)
    trainer(resumed, max_steps=20).fit(Net(), loader(rows(28)), ckpt_path="ten.ckpt")
    trainer(whole, max_steps=20).fit(Net(), loader(rows(28)))
    assert resumed.steps == 20 and resumed.epsilon == whole.epsilon


def test_spawn_and_fork_bring_the_ledger_to_the_parent():
    assert_passes("parent", 1, script("parent", 2))


def test_two_torchrun_nodes_on_loopback():
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={find_free_network_port()}")
    assert_passes("updates", 2, *[[*torchrun, f"--node-rank={node}", *script("updates", 1, 2)] for node in range(2)])


def test_two_nodes_with_the_variables_that_srun_sets():
    job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_NNODES": "2", "SLURM_JOB_NAME": "test"}
    job |= {"SLURM_LOCALID": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}
    tasks = [job | {"SLURM_PROCID": node, "SLURM_NODEID": node} for node in "01"]
    assert_passes("updates", 2, *[script("updates", 1, 2)] * 2, environments=tasks)


@pytest.mark.parametrize("death", ["error 0", "error 1", "killed 0", "killed 1"])
def test_the_run_ends_when_a_rank_does(death):
    (code,), output = run(script("death", 2), environments=[{"DEATH": death}])
    waited = time.time() - Path("died").stat().st_mtime
    print(f"the run ended {waited:.1f} s after the fault")
    # The process group's time-out is half an hour.
    assert code and waited < 60
    assert "the cause" in output if "error" in death else "by peer" in output or "terminated with code -9" in output


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_nccl():
    assert_passes("updates", 2, script("updates", 2, accelerator="cuda"))
