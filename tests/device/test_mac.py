"""Lightning's choices on a Mac, with its GPU only claimed to be there."""

import lightning as L
import pytest
from lightning.fabric.accelerators import MPSAccelerator

from lightning_persample import PerSampleStrategy
from tests.devices import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="Lightning would choose CUDA")


@pytest.fixture(autouse=True)
def a_mac(monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))


def test_the_refusal_of_an_instance_names_the_way_that_works():
    with pytest.raises(ValueError, match='pass strategy="per_sample"'):
        L.Trainer(strategy=PerSampleStrategy(), logger=False)
    trainer = L.Trainer(strategy="per_sample", logger=False)
    assert isinstance(trainer.strategy, PerSampleStrategy) and trainer.strategy.root_device.type == "mps"
