import gc
import multiprocessing
import os
import sys
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from functools import cache
from importlib.metadata import entry_points

import pytest

from tests import devices, heap, warm

import torch  # isort: skip

# Set at import, so that the processes which tests start inherit them.
os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--two-cases", action="store_true", help="run only the first and the last case of each test")


def pytest_configure(config):
    # The workers of pytest-xdist share one server. CUDA does not survive a fork.
    if devices.DEVICE == "cpu" and not hasattr(config, "workerinput"):
        config.add_cleanup((stack := ExitStack()).close)
        stack.enter_context(warm.serving())
    multiprocessing.set_executable(warm.python())


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make a million lasting objects, which every full garbage collection would otherwise walk again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)
        gc.enable()


@pytest.hookimpl(trylast=True)  # After -m and -k have chosen.
def pytest_collection_modifyitems(config, items):
    if config.getoption("--two-cases"):
        cases = defaultdict(list)
        for item in items:
            cases[item.parent, item.originalname].append(item)
        left_out = {item for each in cases.values() for item in each[1:-1]}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    for item in items if devices.MISSING else ():
        item.add_marker(pytest.mark.skip(reason=devices.MISSING))


@pytest.fixture(autouse=True, scope="session")
def plugins_looked_up_once():
    """Each new Trainer would read the metadata of every installed package."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightning.fabric.utilities.registry.entry_points", cache(entry_points))
        yield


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


@pytest.fixture(autouse=True)
def large_models(request):
    with heap.reusing_memory() if request.node.get_closest_marker("hub") else nullcontext():
        yield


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
