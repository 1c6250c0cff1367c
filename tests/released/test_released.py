"""What a release stored still opens and resumes, and its runs still spend the same."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from lightning_persample import PerSampleGradients
from tests.cli.conftest import command  # noqa: F401
from tests.plugin.parts import Net, loader, trainer, weights
from tests.released.runs import CHECKPOINTED, COMMAND, LENGTH, SAVED_AT, SEEDED, seeded_run

pytestmark = pytest.mark.parametrize("release", [Path(__file__).with_name("e12a5f4")], ids=lambda path: path.name)


def assert_as_recorded(release, name, dp):
    recorded = json.loads((release / "seeded.json").read_text())[name]
    assert dp.steps == LENGTH and dp.epsilon == pytest.approx(recorded["epsilon"], rel=1e-6)


@pytest.mark.parametrize("name", SEEDED)
def test_a_seeded_run(release, name):
    assert_as_recorded(release, name, seeded_run(name)[1])


@pytest.mark.parametrize("name", CHECKPOINTED)
def test_a_checkpoint_resumes_from_its_weights_and_bound_and_spends_as_if_unbroken(release, name):
    path = release / f"{name}.ckpt"
    stored = torch.load(path, weights_only=True)
    model, dp, _ = seeded_run(name, SAVED_AT, resume=path)
    torch.testing.assert_close(model.state_dict(), stored["state_dict"], atol=0, rtol=0)
    assert dp.steps == SAVED_AT
    if name == "adaptive":
        assert dp.max_grad_norm == stored["callbacks"]["DifferentialPrivacy"]["adaptive"]["bound"]

    resumed, dp, _ = seeded_run(name, resume=path)
    assert_as_recorded(release, name, dp)
    assert (weights(resumed) != weights(model)).any() and weights(resumed).isfinite().all()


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
