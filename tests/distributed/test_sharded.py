"""Private training under FSDP2, on real ranks. The scenarios are in scenarios.py, and each fails on its own."""

import json
import os
import subprocess
from functools import cache
from pathlib import Path

import pytest

from tests import warm
from tests.distributed.scenarios import SCENARIOS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sharded")]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """For a number of ranks: how each scenario went on each rank, and their output."""
    folder = tmp_path_factory.mktemp("sharded")

    @cache
    def launch(size):
        if size == 3:  # They resume what two ranks saved.
            launch(2)
        output = subprocess.run(
            [warm.python(), "-m", "tests.distributed.launch", str(size)],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ).stdout
        files = [folder / f"{size}-{rank}.json" for rank in range(size)]
        return [json.loads(file.read_text()) if file.exists() else {} for file in files], output

    return launch


@pytest.mark.parametrize(("ranks", "scenario"), [(size, name) for size, names in SCENARIOS.items() for name in names])
def test_scenario(ranks, scenario, launched):
    outcomes, output = launched(ranks)
    for rank, outcome in enumerate(outcomes):
        if (failure := outcome.get(scenario, f"It did not finish.\n{output[-4000:]}")) is not None:
            pytest.fail(f"On rank {rank}: {failure}", pytrace=False)
