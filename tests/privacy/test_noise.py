import multiprocessing
import random

import lightning as L
import numpy as np
import pytest
import torch
from scipy import stats

from lightning_persample.privacy._noise import add_noise, fill_normal
from lightning_persample.privacy._random import Randomness
from tests.privacy.training import MODES, Idle, Module, fit, flat, private, regression

pytestmark = pytest.mark.filterwarnings("ignore:seed=")

CHANCE = 1e-6
cuda = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))


def assert_independent(rows):
    """No two rows are correlated, in value or in size."""
    rows = torch.stack(list(rows)).double()
    for values in rows, rows.abs():
        correlations = torch.corrcoef(values).fill_diagonal_(0)
        assert correlations.abs().max() < stats.norm.isf(CHANCE / len(rows) ** 2) / rows.shape[1] ** 0.5


def noise_of(dp, steps, **options):
    module = Module(Idle(10_000))
    trainer = fit(module, regression(20), dp, steps, batch_size=4, **options)
    return module.gradients, trainer


def normal(count, dtype=torch.float32, device="cpu", secure=False, randomness=None):
    out = torch.full((count,), torch.nan, dtype=dtype, device=device)
    fill_normal(out, 3.0, (randomness or Randomness(None, 0)).stream("noise", 0), secure=secure)
    return out.cpu() / 3


@pytest.mark.parametrize("statistics", ["private", "off"])
def test_every_weight_walks_by_the_noise_over_the_expected_size(statistics):
    walks = []
    for _ in range(2):
        L.seed_everything(0, workers=True)
        module = Module(Idle(20_000), lr=1.0)
        before = flat(module.parameters())
        dp = private(noise_multiplier=1.5, max_grad_norm=2.0, expected_batch_size=0.25, statistics=statistics)
        fit(module, regression(20), dp, 25)
        walks.append(flat(module.parameters()) - before)
        # The histogram's share of the budget makes the gradient's noise 1% larger.
        due = 1.5 * 2.0 / 0.25 * (1 if statistics == "off" else (1 - 1 / 49) ** -0.5)
        for noise in torch.stack(module.gradients).chunk(2, dim=1):
            assert noise.std() == pytest.approx(due, rel=0.005)
        for walk in walks[-1].chunk(2):
            assert walk.std() == pytest.approx(due * 25**0.5, rel=0.026)
    assert_independent(walks)


@pytest.mark.parametrize("mode", MODES)
def test_the_noise_follows_the_bound_in_every_mode(mode):
    dp, bounds = private(clipping=mode, max_grad_norm=3.0, noise_multiplier=0.1), [3.0]
    note = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda *_: bounds.append(dp.report().max_grad_norm))
    gradients, _ = noise_of(dp, 4, callbacks=[note])
    for gradient, bound in zip(gradients, bounds, strict=False):
        assert gradient.std() == pytest.approx(1.01 * 0.1 * bound / 4, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [None, 11])
def test_noise_is_independent_across_parameters_steps_resumes_and_fits(seed):
    first, trainer = noise_of(private(seed=seed), 3)
    trainer.save_checkpoint("three.ckpt")
    dp = private(seed=seed)
    resumed, _ = noise_of(dp, 6, resume="three.ckpt")
    again, _ = noise_of(dp, 6, resume="three.ckpt")
    further, _ = noise_of(dp, 3)
    steps = first + resumed + again + further
    assert len(steps) == 12
    assert_independent(half for step in steps for half in step.chunk(2))
    assert stats.kstest(torch.cat(steps) * 4 * (1 - 1 / 49) ** 0.5, "norm").pvalue > CHANCE


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", cuda])
@pytest.mark.parametrize(("dtype", "secure"), [(torch.float32, False), (torch.float64, True)])
def test_distribution_and_tails(device, dtype, secure):
    values = normal(8_000_001, dtype, device, secure)
    assert stats.kstest(values[::8], "norm").pvalue > CHANCE
    for cut in 1, 2, 3, 4, 4.5:
        low, high = stats.binom(len(values), stats.norm.sf(cut)).interval(1 - CHANCE)
        assert low <= (values > cut).sum() <= high
        assert low <= (values < -cut).sum() <= high
    # Rows as long as half a chunk, so that the two values of each Box-Muller pair meet.
    assert_independent(values[: 1 << 20].view(8, -1))


def test_added_noise_is_gaussian_and_the_sum_lies_on_a_grid():
    values = torch.full((200, 100), 0.1, dtype=torch.float64)
    add_noise(values, 3.0, Randomness(None, 0).stream("noise", 0))
    assert stats.kstest((values.flatten() - 0.1) / 3, "norm").pvalue > CHANCE
    assert not (values * 256).frac().any()


@pytest.mark.parametrize("count", [1, 2, 3, 64])
def test_short_buffers_are_filled(count):
    assert normal(count).isfinite().all()


@pytest.mark.parametrize("integer", [0, 1, 2**10, 2**40, -(2**62), 2**63 - 1])
def test_the_radius_uses_all_64_bits(integer):
    class Fixed:
        def take(self, size):
            return np.frombuffer(bytearray(np.int64(integer).tobytes() + bytes(4)), np.uint8)

    out = torch.empty(2)
    fill_normal(out, 1.0, Fixed(), secure=True)
    assert out[0] == pytest.approx(np.sqrt(-np.log((float(integer) ** 2 + 1) * 2.0**-126)), abs=1e-5)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_processes_get_their_own_noise():
    context, randomness = multiprocessing.get_context("fork"), Randomness(None, 0)
    before, results = normal(5000, randomness=randomness), context.Queue()
    children = [context.Process(target=lambda: results.put(normal(5000, randomness=randomness).tolist())) for _ in "ab"]
    for child in children:
        child.start()
    forked = [torch.tensor(results.get(timeout=60)) for _ in children]
    for child in children:
        child.join()
    assert_independent([before, normal(5000, randomness=randomness), *forked])


def test_a_seeded_stream_depends_on_seed_rank_purpose_and_step():
    def first(seed, rank, purpose, step):
        return int(Randomness(seed, rank).stream(purpose, step).integers(1)[0])

    keys = [(1, 0, "a", 0), (2, 0, "a", 0), (1 + 2**64, 0, "a", 0), (1, 1, "a", 0), (1, 0, "b", 0), (1, 0, "a", 1)]
    assert len({first(*key) for key in keys}) == len(keys)
    assert first(*keys[0]) == first(*keys[0])


def test_no_seed_that_can_be_read_back_gives_the_scrambled_generator():
    Randomness(None, 0).reseed_secretly("model", 0)
    values = torch.rand(5000)
    torch.manual_seed(torch.initial_seed())
    assert_independent([values, torch.rand(5000)])
    assert stats.kstest(values, "uniform").pvalue > CHANCE


def test_dropout_is_secret_even_if_the_module_reseeds_each_epoch():
    class Reseeding(Module):
        def on_train_epoch_start(self):
            L.seed_everything(0)

        def on_before_optimizer_step(self, optimizer):
            self.gradients.append((torch.rand(()).item(), np.random.rand(), random.random()))

    module = Reseeding(Idle(10))
    fit(module, regression(4), private(), 3)
    assert [len(set(values)) for values in zip(*module.gradients, strict=True)] == [3, 3, 3]
