"""Real processes. They are forked, so a group starts in a fraction of a second."""

import multiprocessing

import pytest
import torch

from lightning_persample import PerSampleStrategy
from tests.privacy.test_noise import assert_independent
from tests.privacy.training import MODES, Idle, Module, fit, flat, mlp, private, regression

pytestmark = [
    pytest.mark.filterwarnings("ignore:seed="),
    pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork"),
]


def on(devices):
    return {"devices": devices, "strategy": PerSampleStrategy(start_method="fork")} if devices > 1 else {}


class Saving(Module):
    def on_train_end(self):
        self.trainer.save_checkpoint(f"{self.trainer.world_size}-{self.global_step}.ckpt")


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_gives_one_result_on_one_device_and_resumed_from_two_on_three(mode):
    def run(devices, steps, resume=None):
        module = Saving(mlp())
        dp = private(noise_multiplier=0, clipping=mode, max_grad_norm=0.5, expected_batch_size=11)
        fit(module, regression(11), dp, steps, batch_size=4, resume=resume, **on(devices))
        return flat(module.parameters()), dp.report()

    expected, expected_report = run(1, 5)
    run(2, 2)
    weights, report = run(3, 5, "2-2.ckpt")
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-6)
    assert (report.steps, report.max_grad_norm) == (5, pytest.approx(expected_report.max_grad_norm))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [None, 3])
def test_ranks_add_independent_shares_of_the_noise(seed, monkeypatch):
    reduce = torch.distributed.all_reduce

    def recording(tensor, *args, **kwargs):
        if tensor.numel() >= 40_000:
            torch.save(tensor[:40_000].clone(), f"share{torch.distributed.get_rank()}.pt")
        return reduce(tensor, *args, **kwargs)

    monkeypatch.setattr(torch.distributed, "all_reduce", recording)
    module = Module(Idle(20_000), lr=1.0)
    before = flat(module.parameters())
    fit(module, regression(20), private(seed=seed, statistics="off"), 1, batch_size=2, **on(3))
    assert_independent(torch.load(f"share{rank}.pt") for rank in range(3))
    assert (flat(module.parameters()) - before).std() == pytest.approx(1 / 6, rel=0.02)
