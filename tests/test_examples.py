"""Each example runs in its quick mode, as a user would run it, and prints its result."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoConfig

from tests.gradients.test_pretrained import download

EXAMPLES = Path(__file__).parents[1] / "examples"
ACCURACY = r"accuracy:? [01]\.\d+"
RESULTS = {
    "class_token": r"differ by (0\.0e\+00|\d\.\de-(0[6-9]|1\d))\n" + ACCURACY,
    "compare_settings": r"adaptive",
    "engine_alone": ACCURACY,
    "federated": ACCURACY,
    "mislabelled": r"AUROC 0\.9",
    "quick_start": r"differential privacy.*" + ACCURACY,
    "ragged_bags": ACCURACY,
    "user_level": ACCURACY,
}
ELSEWHERE = {"audit", "lora_generation", "text_classification"}  # The audit runs in tests/privacy, the others below.


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / f"{name}.py", *arguments, "--quick"]
    return subprocess.run(command, capture_output=True, text=True, timeout=900)


def assert_prints(result, pattern):
    assert result.returncode == 0, result.stderr
    assert re.search(pattern, result.stdout, re.DOTALL), result.stdout


def test_every_example_is_run():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == RESULTS.keys() | ELSEWHERE


@pytest.mark.parametrize("name", RESULTS)
def test_example(name):
    assert_prints(run(name), RESULTS[name])


@pytest.mark.hub
def test_lora_generation():
    download(AutoConfig, "distilbert/distilgpt2")
    result = run("lora_generation")
    assert_prints(result, r"Patient,.*perplexity \d")
    assert "slower loop" not in result.stderr


@pytest.mark.hub
def test_text_classification(tmp_path):
    download(AutoConfig, "sentence-transformers/all-MiniLM-L6-v2")
    lines = ["sentence\tlabel", "wonderful, a good film\t1", "", "boring and terrible\t0 ", "bad\t0", "so moving\t1"]
    saved = tmp_path / "as_windows_saves_it.tsv"
    saved.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    result = run("text_classification", saved, saved)
    assert_prints(result, ACCURACY)
    assert "slower loop" not in result.stderr

    saved.write_text("fine\t1\ndull,0\n")
    assert "line 2: expected a text, a tab and one of" in run("text_classification", saved, saved).stderr
    saved.write_text("sentence\tlabel\n")
    assert "has no line with a text" in run("text_classification", saved, saved).stderr
