"""Where the tests run: on the CPU, or with `TEST_DEVICE=cuda` on a GPU, or on the stand-in where there is none.

Import this before torch.
"""

import os
import sys

import pytest

from tests import standin

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
if DEVICE not in ("cpu", "cuda"):
    raise ValueError(f"TEST_DEVICE must be cpu or cuda, found {DEVICE!r}.")


def _prepare():
    """Returns why the tests cannot run on `DEVICE`, if they cannot."""
    if DEVICE == "cpu":
        # Where a GPU is visible, a process that was forked after a backward pass cannot run one.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return None
    try:
        standin.install()
        sys.modules["bitsandbytes"] = None  # peft imports it if it can, and it would ask for real CUDA streams.
    except standin.Unavailable as reason:
        import torch

        if not torch.cuda.is_available():
            return f"there is no GPU, and {reason}"
        torch.backends.cudnn.allow_tf32 = False  # The tests' tolerances are those of float32.
    return None


MISSING = _prepare()

needs_a_device = pytest.mark.skipif(DEVICE == "cpu", reason="runs with TEST_DEVICE=cuda")
needs_the_standin = pytest.mark.skipif(standin.library is None, reason="counts on the stand-in device")


def send_trainers_to_the_device(monkeypatch):
    """Each Trainer that asks for the CPU gets the device. A test that wants several CPU processes is skipped."""
    from lightning import Trainer

    build = Trainer.__init__

    def on_the_device(self, **options):
        if options.get("accelerator", "cpu") == "cpu":
            if options.get("devices", 1) not in (1, "auto") or options.get("num_nodes", 1) > 1:
                pytest.skip("starts several processes on the CPU")
            options |= {"accelerator": DEVICE, "devices": 1}
        build(self, **options)

    monkeypatch.setattr(Trainer, "__init__", on_the_device)
