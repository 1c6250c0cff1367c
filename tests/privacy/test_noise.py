import multiprocessing
import random

import lightning as L
import numpy as np
import pytest
import torch
from scipy import special, stats

from lightning_persample.privacy._noise import add_noise
from lightning_persample.privacy._random import Randomness, Stream
from tests.privacy.training import MODES, Idle, Module, fit, flat, private, regression

pytestmark = pytest.mark.filterwarnings("ignore:seed=")

CHANCE = 1e-6
CELL = 2.0**-7  # of the grid, at a deviation of 3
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
    out = torch.zeros(count, dtype=dtype, device=device)
    add_noise(out, 3.0, (randomness or Randomness(None, 0)).stream("noise", 0), secure=secure)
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
        # The histogram's share of the budget makes the gradient's noise 1% larger, and so does the loss's.
        due = 1.5 * 2.0 / 0.25 * (1 - (statistics == "private") / 49 - 7.25**-2) ** -0.5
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
        assert gradient.std() == pytest.approx(1.02 * 0.1 * bound / 4, rel=0.03)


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
    assert stats.kstest(torch.cat(steps) * 4 * (1 - 1 / 49 - 7.25**-2) ** 0.5, "norm").pvalue > CHANCE


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", cuda])
@pytest.mark.parametrize(("dtype", "secure"), [(torch.float32, False), (torch.float64, True)])
def test_distribution_and_tails(device, dtype, secure):
    values = normal(8_000_001, dtype, device, secure)
    assert stats.kstest(values[::8] + (torch.rand(len(values[::8])) - 0.5) * CELL / 3, "norm").pvalue > CHANCE
    for cut in 1, 2, 3, 4, 4.5:
        low, high = stats.binom(len(values), stats.norm.sf(cut + CELL / 6)).interval(1 - CHANCE)
        assert low <= (values > cut).sum() <= high
        assert low <= (values < -cut).sum() <= high
    # Rows as long as a chunk.
    assert_independent(values[: 1 << 20].view(8, -1))


@pytest.mark.parametrize("count", [3000, 20_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_added_noise_is_gaussian_and_the_sum_lies_on_a_grid(count, dtype):
    values = torch.full((count // 100, 100), 0.7, dtype=dtype)
    add_noise(values, 3.0, Randomness(None, 0).stream("noise", 0))
    assert stats.kstest((values.flatten() - 0.7) / 3, "norm").pvalue > CHANCE
    assert not (values / CELL).frac().any() and (values / CELL / 2).frac().any()
    assert not values[values == 0].signbit().any()


@pytest.mark.parametrize("deviation", [1e-40, 1e-25, 1e36])
@pytest.mark.parametrize("count", [1, 5000])
def test_extreme_deviations_give_finite_sums(deviation, count):
    values = torch.full((count,), 0.3)
    add_noise(values, deviation, Randomness(None, 0).stream("noise", 0))
    assert ((values - 0.3).abs() <= 7 * deviation).all()


def test_zero_noise_rounds_nothing():
    values = torch.rand(100)
    add_noise(same := values.clone(), 0.0, Randomness(None, 0).stream("noise", 0))
    assert torch.equal(same, values)


class Given:
    """A stream of chosen 32-bit words, each continued by the same further bits."""

    def __init__(self, words, further):
        self.left, self.further = words.astype(np.int32).view(np.uint8), further

    def take(self, size):
        taken, self.left = self.left[:size], self.left[size:]
        return taken

    def blocks_at(self, positions):
        return np.full((len(positions), 2), self.further, np.uint64)


@pytest.mark.parametrize("further", [0, 2**64 - 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [0.0, 3.0, 1e5])
def test_every_sum_lands_in_the_cell_that_float64_gives(size, dtype, further):
    random, ends = np.random.default_rng(0), np.arange(50_000)
    words = np.concatenate([random.integers(-(2**31), 2**31, 400_000), 2**31 - 1 - ends, ends - 2**31, ends - 25_000])
    values = torch.from_numpy(random.normal(0, size, len(words))).to(dtype)
    beyond = np.where(words < 0, words + 2**31, 2**31 - 1 - words) + max(further * 2.0**-64, 2.0**-129)
    normals = torch.from_numpy(np.copysign(special.ndtri(beyond * 2.0**-32), words + 0.5))
    expected = ((values + 3.9 * normals).to(dtype) / CELL).round() * CELL

    unrounded = torch.ones_like(values)
    add_noise(values, 3.9, Given(words, further), unrounded=unrounded)
    assert torch.equal(values, expected)
    errors = (unrounded - 1 - normals).abs()
    assert errors.max() < 1e-4 and errors[:400_000].mean() < 2e-7


def test_the_tails_are_long_enough_for_a_billion_weights_and_100_000_steps():
    class Zeros(Stream):
        def _fill(self, buffer, size):
            buffer[:] = 0

    few, many = torch.zeros(1), torch.zeros(5000)
    add_noise(few, 1.0, Zeros(bytes(16)))
    add_noise(many, 1.0, Given(np.full(5000, 2**31 - 1), 0))
    assert few > 13 and many.min() > 14.6
    assert 1e9 * 1e5 * 2 * stats.norm.sf(13) < 1e-23


def test_a_value_s_noise_does_not_depend_on_the_other_values():
    first, second = torch.zeros(2, 300_000)
    second[::2] = torch.rand(150_000)
    for values in first, second:
        add_noise(values, 1.0, Randomness(3, 0).stream("noise", 0))
    assert torch.equal(first[1::2], second[1::2])


def test_words_made_ahead_are_used_once_and_then_more_are_made():
    stream, cpu = Randomness(None, 0).stream("noise", 0), torch.device("cpu")
    stream.run_ahead(600_000, cpu)
    words = torch.cat([stream.words(count, cpu) for count in (1, 590_000, 20_000, 9999, 5)])
    assert len(words.unique()) == len(words) == 620_005


@pytest.mark.parametrize("settings", [{"clipping": mode} for mode in MODES] + [{"bands": 3}, {"statistics": "off"}])
def test_what_is_released_lies_on_the_grid(settings):
    dp = private(noise_multiplier=3.0, **settings)
    gradients, _ = noise_of(dp, 1 if settings.get("clipping") == "adaptive" else 4)
    assert not (torch.stack(gradients) * 2**9).frac().any()
    if dp.report().statistics == "private":
        assert not (torch.tensor(dp._state.statistics().counts) * 2**4).frac().any()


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
