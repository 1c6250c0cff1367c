"""What a release stored still opens and resumes, and its seeded runs still come out the same."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from lightning_persample import PerSampleGradients
from tests.cli.conftest import command  # noqa: F401
from tests.plugin.parts import Net, loader, trainer, weights
from tests.released.runs import CHECKPOINTED, COMMAND, LENGTH, SEEDED, seeded_run

pytestmark = pytest.mark.parametrize("release", [Path(__file__).with_name("e12a5f4")], ids=lambda path: path.name)
ROUNDING = 1e-5  # Another processor rounds differently. On the one that recorded them, the runs are equal bit for bit.


def assert_as_recorded(release, name, model, dp):
    recorded = json.loads((release / "seeded.json").read_text())[name]
    torch.testing.assert_close(weights(model), torch.tensor(recorded["weights"]), atol=ROUNDING, rtol=0)
    assert dp.steps == LENGTH and dp.epsilon == pytest.approx(recorded["epsilon"], rel=1e-6)


@pytest.mark.parametrize("name", SEEDED)
def test_a_seeded_run(release, name):
    assert_as_recorded(release, name, *seeded_run(name)[:2])


@pytest.mark.parametrize("name", CHECKPOINTED)
def test_a_checkpoint_resumes_as_if_unbroken(release, name):
    assert_as_recorded(release, name, *seeded_run(name, resume=release / f"{name}.ckpt")[:2])


def test_the_observer_keeps_its_norms(release):
    stored = torch.load(release / "observer.ckpt", weights_only=True)["callbacks"]["PerSampleGradients"]["items"]
    observer = PerSampleGradients(100)
    trainer(observer, max_epochs=2).fit(Net(), loader(), ckpt_path=release / "observer.ckpt")
    torch.testing.assert_close(observer.item_norms, stored["totals"] / stored["visits"])


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "record"), [("run", "summary.json"), ("killed", "progress.json")])
def test_a_run_folder_resumes(release, folder, record, command):  # noqa: F811
    shutil.copytree(release / folder, "earlier")
    before = json.loads(Path("earlier", record).read_text())["ledger"]
    outcome = command(*COMMAND, "resume=earlier", "trainer.max_epochs=2", "privacy.target_epsilon=5")
    assert outcome.status == 0, outcome.err
    after = outcome.json()
    assert after["steps"] >= 12 and 4.9 < after["epsilon"] <= 5
    assert after["ledger"]["entries"][0][:2] == before["entries"][0][:2]
