"""Real processes. They are forked, so a group starts in a fraction of a second."""

import multiprocessing
import random
from contextlib import nullcontext

import pytest
import torch
from torch.utils.data import Dataset

from lightning_persample import PerSampleStrategy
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
def test_each_rank_adds_its_own_noise_and_all_release_the_same_sum_on_the_grid(seed):
    class Keeping(Module):
        def on_train_end(self):
            torch.save((self.gradients[0], dp.state_dict()["adaptive"]["window"][0]), f"rank{self.global_rank}.pt")

    dp = private(seed=seed, clipping="adaptive")
    fit(Keeping(Idle(20_000)), regression(20), dp, 1, batch_size=2, **on(3))
    (noise, counts), *others = (torch.load(f"rank{rank}.pt") for rank in range(3))
    assert all(torch.equal(noise, theirs) and counts == their_counts for theirs, their_counts in others)
    assert not (noise * 2**11).frac().any() and not (torch.tensor(counts[:-2]) * 2**6).frac().any()
    assert 3 < torch.tensor(counts[:-2]).std() < 12
    for piece in noise.chunk(6):
        assert piece.std() == pytest.approx(1.02 / 6, rel=0.05)  # 1% each for the counts and the noisy logs
    # No stretch of one rank's noise comes again in another's.
    overlaps = torch.fft.irfft(torch.fft.rfft(noise).abs().square()) / noise.square().sum()
    assert overlaps[1:].abs().max() < 0.04


class Augmented(Dataset):
    """No part of an item is the same twice, and the second rank may hold two of them the other way round."""

    def __init__(self, generator, swapped):
        self.items, self.generator, self.swap = regression(12), generator, {3: 7, 7: 3} if swapped else {}

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        item = self.items[self.swap.get(index, index) if torch.distributed.get_rank() else index]
        return tuple(part + self.generator.random() for part in item)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("generator", "swapped", "refusal"),
    [
        (random.Random(), False, None),
        (random.Random(), True, "differ in their data"),
        (random.SystemRandom(), False, "cannot be compared between the ranks"),
    ],
)
def test_the_order_of_the_items_is_checked_or_the_fit_is_refused(generator, swapped, refusal):
    dp = private()
    with pytest.raises(Exception, match=f"(?s)PrivacyError.*{refusal}") if refusal else nullcontext():
        fit(Module(mlp()), Augmented(generator, swapped), dp, 1, batch_size=2, **on(2))
    assert dp.steps == (0 if refusal else 1)
