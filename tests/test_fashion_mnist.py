"""The Fashion-MNIST example, on tiny files of that format."""

import gzip
import re
import runpy
import struct
import sys
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[1] / "examples" / "fashion_mnist.py"


def write(path, values):
    header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
    path.write_bytes(gzip.compress(header + values.byte().numpy().tobytes()))


@pytest.fixture
def folder(tmp_path):
    """Class 0 is bright at the top, and class 1 at the bottom."""
    for part, count in ("train", 256), ("t10k", 16):
        labels = torch.arange(count) % 2
        write(tmp_path / f"{part}-labels-idx1-ubyte.gz", labels)
        bright = torch.arange(28)[:, None] // 14 == labels[:, None, None]
        write(tmp_path / f"{part}-images-idx3-ubyte.gz", 255 * bright.expand(-1, -1, 28))
    return tmp_path


@pytest.fixture
def run(folder, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(folder), *arguments])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--model mlp --bands 4", "--model cnn"])
def test_it_learns(run, options):
    printed = run(*options.split(), *["--epochs", "3", "--batch-size", "64", "--lr", "0.5", "--epsilon", "20"])
    assert re.search(r"epsilon (19\.9|20\.0).*1\.0000 with averaged weights", printed, re.DOTALL), printed


@pytest.mark.parametrize(
    "damage, words",
    [
        (Path.unlink, "Cannot read"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "Cannot read"),
        (lambda path: path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes())[:-1])), "not a whole IDX"),
        (lambda path: write(path, torch.zeros(255)), "each with a label"),
        (lambda path: write(path, torch.full([256], 10)), "from 0 to 9"),
    ],
)
def test_a_bad_file_is_named(run, folder, damage, words):
    damage(folder / "train-labels-idx1-ubyte.gz")
    with pytest.raises(SystemExit, match=words):
        run()
