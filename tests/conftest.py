import os
import sys

import pytest

from tests import devices

import torch  # isort: skip

# Set at import, so that the processes which tests start inherit them.
os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items if devices.MISSING else ():
        item.add_marker(pytest.mark.skip(reason=devices.MISSING))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test runs in its own folder from a fixed seed, and leaves the environment as it found it."""
    environment = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    if devices.DEVICE != "cpu":
        devices.send_trainers_to_the_device(monkeypatch)
    yield
    torch.set_default_dtype(torch.float32)
    if "wandb" in sys.modules:  # Its service process would keep this test's folder and environment.
        sys.modules["wandb"].teardown()
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)


@pytest.fixture
def drawn(monkeypatch):
    """The figures that were saved."""
    from matplotlib.figure import Figure

    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (figures.append(self), save(self, *a, **k)))
    return figures
