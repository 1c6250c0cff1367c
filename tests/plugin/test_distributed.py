"""Real processes, through each of Lightning's launchers. The fits themselves are in ranks.py."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

from tests import warm
from tests.plugin.parts import Net, loader, private, rows, trainer
from tests.plugin.ranks import SCENARIOS

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def run(*commands, environments=None, python=None):
    """Runs the commands side by side. Returns their exit codes and output once every process of theirs is gone."""
    processes = [
        subprocess.Popen(
            [python or warm.python(), *command],
            env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=os.setpgrp,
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


def script(names, devices, nodes=1, accelerator="cpu"):
    return ["-m", "tests.plugin.ranks", ",".join(names), str(devices), str(nodes), accelerator]


@contextmanager
def reserved_port():
    """Linux gives it to no other process meanwhile, yet lets the first rank listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def torchrun(names, devices, nodes):
    with reserved_port() as port:
        launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
        launcher += [f"--nproc-per-node={devices}", f"--nnodes={nodes}"]
        return run(*[[*launcher, f"--node-rank={node}", *script(names, devices, nodes)] for node in range(nodes)])


def two_slurm_nodes(names):
    with reserved_port() as port:
        job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_NNODES": "2", "SLURM_JOB_NAME": "test"}
        job |= {"SLURM_LOCALID": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        tasks = [job | {"SLURM_PROCID": node, "SLURM_NODEID": node} for node in "01"]
        return run(*[script(names, 1, 2)] * 2, environments=tasks)


# Each is its scenarios, the number of ranks that report, and a way to run some of them.
LAUNCHES = {
    # In new interpreters, which differ in their hash seeds and addresses.
    "two": ("all", 2, lambda names: run(script(names, 2), python=sys.executable)),
    "three": ("all", 3, lambda names: run(script(names, 3))),
    "children": ("parent", 1, lambda names: run(script(names, 2))),
    "torchrun": ("plain", 2, lambda names: torchrun(names, 2, 1)),
    "nodes": ("updates", 2, lambda names: torchrun(names, 1, 2)),
    "slurm": ("updates", 2, two_slurm_nodes),
    "nccl": ("updates", 2, lambda names: run(script(names, 2, accelerator="cuda"))),
}
CASES = [(launch, scenario.__name__) for launch, (group, *_) in LAUNCHES.items() for scenario in SCENARIOS[group]]


@pytest.fixture(scope="module")
def outcomes():
    """By launch and scenario: the folder that it ran in, and the output if it failed."""
    return {}


@pytest.mark.parametrize(
    ("launch", "scenario"), [pytest.param(*case, marks=pytest.mark.xdist_group(case[0])) for case in CASES]
)
def test_scenario(launch, scenario, outcomes, request):
    """One run serves this scenario and the selected ones after it. If one fails, the next starts a new run."""
    if launch == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    if (launch, scenario) not in outcomes:
        selected = [
            item.callspec.params for item in request.session.items if getattr(item, "function", None) is test_scenario
        ]
        later = [case["scenario"] for case in selected if case["launch"] == launch and case["scenario"] != scenario]
        names = [scenario, *(name for name in later if (launch, name) not in outcomes)]
        _, ranks, start = LAUNCHES[launch]
        codes, output = start(names)
        files = [Path(f"passed-{rank}") for rank in range(ranks)]
        passed = min(len(file.read_text().split()) if file.exists() else 0 for file in files)
        outcomes.update({(launch, name): (Path.cwd(), None) for name in names[:passed]})
        if passed < len(names) or any(codes):
            outcomes[launch, names[min(passed, len(names) - 1)]] = Path.cwd(), output[-6000:] or f"status {codes}"
    folder, failure = outcomes[launch, scenario]
    if failure is not None:
        pytest.fail(failure, pytrace=False)
    if scenario == "checkpoint":
        assert_resumes_on_one_device(folder / "ten.ckpt")


def assert_resumes_on_one_device(path):
    resumed, whole = private(expected_batch_size=4), private(expected_batch_size=4)
    trainer(resumed, max_steps=20).fit(Net(), loader(rows(28)), ckpt_path=path)
    trainer(whole, max_steps=20).fit(Net(), loader(rows(28)))
    assert resumed.steps == 20 and resumed.epsilon == whole.epsilon


@pytest.mark.parametrize("death", ["error 0", "error 1", "killed 0", "killed 1"])
def test_the_run_ends_when_a_rank_does(death):
    (code,), output = run(script(["death"], 2), environments=[{"DEATH": death}])
    waited = time.time() - Path("died").stat().st_mtime
    print(f"the run ended {waited:.1f} s after the fault")
    # The process group's time-out is half an hour.
    assert code and waited < 60
    assert "the cause" in output if "error" in death else "by peer" in output or "terminated with code -9" in output
