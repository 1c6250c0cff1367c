"""The benchmark command runs and writes its files. No test judges the figures."""

import re
import subprocess
from pathlib import Path

import matplotlib.image
import pytest

from tests import warm


@pytest.mark.slow
def test_the_benchmark_writes_a_table_and_a_chart(tmp_path):
    options = ["--only", "targets", "speed", "--workloads", "deep", "--rounds", "1", "--out", tmp_path]
    command = [warm.python(), "-m", "benchmarks", *options]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    table = (tmp_path / "results.md").read_text(encoding="utf-8")
    assert '| lightning-persample | method="loop" | Opacus hooks | Opacus ghost |' in table
    assert re.search(r"^\| deep( \| [\d.]+){5} \|$", table, re.MULTILINE)
    assert re.search(r"^\| deep, 32-true( \| [\d.]+){2} \| 1.80 \|$", table, re.MULTILINE)
    assert matplotlib.image.imread(tmp_path / "speed.png").std() > 0
