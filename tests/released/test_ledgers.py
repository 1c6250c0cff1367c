"""Ledgers of version 2 still open and resume, and their reports still say how those steps ran."""

from pathlib import Path

import pytest

from lightning_persample import PrivacyReport
from tests.plugin.parts import private
from tests.released.ledgers import RUNS, run

FOLDER = Path(__file__).with_name("a110d95")
EPSILONS = {"graph": 2.2178641, "loop": 5.1179559, "grouped": 5.1179559, "banded": 5.5560711}


@pytest.mark.parametrize("name", RUNS)
def test_a_ledger_opens_resumes_and_keeps_its_caveat(name):
    path = FOLDER / f"ledger_{name}.ckpt"
    stored = PrivacyReport.load(path)
    assert stored.steps == 4 and stored.epsilon == pytest.approx(EPSILONS[name], rel=1e-6)
    dp, fitted = run(name, 8, resume=path)
    fitted.save_checkpoint("later.ckpt")
    later = PrivacyReport.load("later.ckpt")
    assert later.steps == 8 and stored.epsilon < later.epsilon == dp.epsilon
    for report in stored, later, private(**RUNS[name], continues="later.ckpt").report():
        for text in str(report), report.markdown():
            assert "evidence and not proof" in text and "floating-point" in text and "made-up" not in text
