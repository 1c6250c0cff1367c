"""Lightning's choices on a Mac, with its GPU only claimed to be there."""

import copy

import lightning as L
import pytest
import pytorch_lightning
from lightning.fabric.accelerators import MPSAccelerator

from lightning_persample import PerSampleStrategy
from tests.devices import DEVICE
from tests.plugin import parts

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="Lightning would choose CUDA")


@pytest.fixture(autouse=True)
def a_mac(monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(pytorch_lightning.accelerators.MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr("lightning_fabric.accelerators.MPSAccelerator.is_available", staticmethod(lambda: True))


@pytest.mark.parametrize("package", [L, pytorch_lightning])
def test_an_instance_is_taken_as_the_name_is(package):
    given = copy.deepcopy(PerSampleStrategy(micro_batch_size=3))
    assert given.micro_batch_size == 3
    for strategy in "per_sample", given:
        trainer = package.Trainer(strategy=strategy, logger=False)
        assert isinstance(trainer.strategy, PerSampleStrategy) and trainer.strategy.root_device.type == "mps"
    assert trainer.strategy is given and given.micro_batch_size == 3 and given.launcher is None


def test_an_instance_still_trains_on_the_cpu():
    fitted = parts.trainer(dp := parts.private(), strategy=PerSampleStrategy(micro_batch_size=2), max_steps=2)
    fitted.fit(parts.Net(), parts.loader())
    assert dp.steps == 2
