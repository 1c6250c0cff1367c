import json
import logging
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from lightning_persample.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str
    folder: Path | None

    def json(self, name="summary.json"):
        return json.loads((self.folder / name).read_text(), parse_constant=pytest.fail)


@pytest.fixture
def command(monkeypatch, capsys, request):
    """Runs the command in this process, which saves the seconds that importing torch takes.

    Figures are built, but rendered only for a test that also asks for `drawn`: that is a third of a job's time.
    """
    if "drawn" not in request.fixturenames:
        monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    # Hydra closes every log handler, and the one of absl would close the stream that pytest captures into.
    monkeypatch.setattr(logging, "shutdown", lambda handlers: None)

    def run(*arguments):
        before = set(Path.cwd().glob("*/*/*/"))
        monkeypatch.setattr(sys, "argv", ["lightning-persample", *map(str, arguments)])
        try:
            main()
            status = 0
        except SystemExit as stop:
            status = stop.code
        new = [path for path in set(Path.cwd().glob("*/*/*/")) - before if path.parts[-3] in ("outputs", "multirun")]
        assert len(new) <= 1
        return Outcome(status, *capsys.readouterr(), new[0] if new else None)

    return run


@pytest.fixture
def own(tmp_path):
    """A user's module and config folder in the current directory. Returns the arguments that choose them."""
    (tmp_path / "my_code.py").write_text(Path(__file__).with_name("own.py").read_text())
    files = {
        "model/mine": "_target_: my_code.Regression\nlr: 0.1\nfail_at: null\ndie_at: null\nbatch_norm: false",
        "data/mine": "_target_: my_code.Points",
        "experiment/mine": (
            "# @package _global_\n"
            "defaults: [override /model: mine, override /data: mine, override /logger: none]\n"
            "metric: val/error\n"
            "trainer: {max_epochs: 1, enable_progress_bar: false}\n"
            "privacy: {target_epsilon: null, noise_multiplier: 2.0}"
        ),
    }
    for name, text in files.items():
        path = tmp_path / "my_conf" / f"{name}.yaml"
        path.parent.mkdir(parents=True)
        path.write_text(text)
    return ["--config-dir", "my_conf", "experiment=mine"]
