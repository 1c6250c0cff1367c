"""The noisy means of logged values, from a real mechanism on chosen values."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from lightning_persample.distributed._ranks import Ranks
from lightning_persample.distributed._sum import FlatSum
from lightning_persample.privacy._clipping import Flat
from lightning_persample.privacy._curves import Curves
from lightning_persample.privacy._histogram import NormCounter
from lightning_persample.privacy._mechanism import Mechanism
from lightning_persample.privacy._noise import IndependentNoise
from lightning_persample.privacy._random import Randomness
from lightning_persample.privacy._sampling import PoissonSampler
from lightning_persample.privacy.bands._coefficients import coefficients
from lightning_persample.privacy.bands._noise import BandedNoise
from tests import standin
from tests.devices import DEVICE, needs_the_standin

RANKS = Ranks(0, 1, torch.device(DEVICE))


class Run:
    """Steps on a data set that is given as each key's `[items]` or `[items, size]` values."""

    def __init__(self, multiplier=1.0, batch=256, *, seed=0, histogram=True, bands=1, weights=1, exact=True):
        self.curves, self.batch, self.steps = Curves(exact=exact), batch, 0
        self.noise = IndependentNoise(multiplier, True)
        if bands > 1:
            self.noise = BandedNoise(multiplier, True, coefficients(bands, 100))
        self.histogram, self.randomness = NormCounter(1.0, histogram, False), Randomness(seed, 0)
        self.draws, self.weights = (
            torch.Generator().manual_seed(seed),
            {"w": nn.Parameter(torch.zeros(weights, device=DEVICE))},
        )

    def open(self, data):
        columns = [values.reshape(len(values), -1) for values in data.values()]
        table = torch.cat(columns, 1).to(DEVICE) if data else torch.empty(1000, 0)
        sums = self.curves.sums(
            {key: each.shape[1] for key, each in zip(data, columns, strict=True)}, torch.device(DEVICE)
        )
        self.mechanism = Mechanism(PoissonSampler(len(table), self.batch), Flat(1.0), self.noise, self.histogram, sums)
        self.total = FlatSum(self.weights, RANKS, extra=self.mechanism.extra_size)
        self.mechanism.start(self.total, self.randomness, self.steps, RANKS)
        return table

    def step(self, data, steps=1):
        for _ in range(steps):
            table = self.open(data)
            self.drawn = table[torch.rand(len(table), generator=self.draws) < self.batch / len(table)]
            self.mechanism.count(self.total.extra, [], self.drawn.split(100))
            self.mechanism.finish(self.total, self.randomness, self.steps, RANKS)
            self.curves.push(self.mechanism, self.total.extra)
            self.steps += 1
        return self.curves.means()


def normal(*shape):
    return torch.randn(*shape or (4096,), generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("bands", [1, 4])
@pytest.mark.parametrize("mean", [1e-9, 1e-4, 1.0, 3300.0, -5.0, 2e9])
def test_values_of_any_scale_and_sign_are_found_in_three_steps(mean, bands):
    values = mean * (1 + 0.2 * normal())
    assert float(Run(bands=bands).step({"x": values}, 3)["x"]) == pytest.approx(mean, rel=0.15)


@pytest.mark.parametrize("outlier", [3e6, -3e6, 3e38, math.inf])
def test_an_outlier_moves_nothing(outlier):
    values = normal(512).abs() + 0.5
    usual, values[7], run = float(values.mean()), outlier, Run(batch=512, histogram=False)
    run.step({"loss": values}, 40)
    late = torch.cat([run.step({"loss": values})["loss"] for _ in range(20)])
    assert len(late.unique()) > 10 and float(late.mean()) == pytest.approx(usual, rel=0.1)


@pytest.mark.parametrize("values", [normal().square(), normal().exp(), normal() + 1], ids=["square", "exp", "signed"])
def test_skewed_and_signed_values_have_little_bias(values):
    run = Run(batch=1024)
    run.step({"x": values}, 20)
    late = torch.cat([run.step({"x": values})["x"] for _ in range(60)])
    assert float(late.mean()) == pytest.approx(float(values.mean()), rel=0.05)


@pytest.mark.parametrize(("later", "steps"), [(3300.0, 8), (-3.0, 8), (1e-4, 60)])
def test_a_range_follows_a_jump(later, steps):
    run, values = Run(), 1 + 0.2 * normal()
    run.step({"x": values}, 30)
    assert float(run.step({"x": later * values}, steps)["x"]) == pytest.approx(later, rel=0.15)


def test_a_mean_is_over_the_samples_that_have_the_key():
    some = torch.where(torch.arange(4096) % 4 == 0, 5 + normal(), torch.nan)
    pairs = torch.stack([some, torch.full((4096,), 2.0)], 1)
    run = Run(batch=1024)
    means = run.step({"some": some, "none": some * torch.nan, "pairs": pairs, "zeros": torch.zeros(4096)}, 60)
    assert means.keys() == {"some", "pairs", "zeros"}
    assert float(means["some"]) == pytest.approx(5, rel=0.15) and 0 <= means["zeros"] < 0.02
    assert means["pairs"].tolist() == pytest.approx([5, 2], abs=0.7)
    assert run.curves.exact_means()["pairs"].tolist() == pytest.approx([5, 2], abs=0.1)


def test_keys_come_and_go_and_change_their_size():
    run, ones = Run(), torch.ones(4096)
    assert run.step({}) == {} and run.mechanism.extra_size == NormCounter.SIZE
    for _ in range(6):
        run.step({"a": 3 * ones})
        means = run.step({"b": -ones, ("metric", "state"): torch.eye(4).repeat(1024, 1)})
    assert [float(means[key].mean()) for key in means] == pytest.approx([3, -1, 0.25], rel=0.15)
    assert run.step({"a": torch.ones(4096, 2)}, 4)["a"].tolist() == pytest.approx([1, 1], rel=0.2)


def test_the_exact_means_are_over_the_same_window_and_a_group_shares_one():
    run, drawn = Run(1.0), []
    for step in range(30):
        run.step({"often": (normal() > -1).float(), "falling": normal().square() / (1 + step / 10)})
        drawn.append(run.drawn)
    lengths = run.curves.window_lengths()
    assert lengths["often"] < lengths["falling"]
    for column, (key, mean) in enumerate(run.curves.exact_means().items()):
        assert float(mean) == pytest.approx(float(torch.cat(drawn[-lengths[key] :])[:, column].mean()), rel=1e-5)
    assert len(set(run.curves.window_lengths([["often", "falling"]]).values())) == 1


def test_without_noise_a_mean_is_exact_and_of_one_step():
    run, values = Run(0.0, 8, exact=False), normal(64, 3) * torch.tensor([1e-4, 1, 1e7])
    values[::2, 0] = torch.nan
    for _ in range(6):
        means = run.step({"a": values[:, 0], "b": values[:, 1:]})
        torch.testing.assert_close(torch.cat(list(means.values())).float(), run.drawn.nanmean(0).cpu())


def test_by_default_nothing_exact_is_summed():
    run = Run(exact=False)
    run.step({"x": normal()}, 3)
    assert not run.total.extra[NormCounter.SIZE + run.mechanism.sums.noisy_size :].any()
    with pytest.raises(ValueError, match="exact=True"):
        run.curves.exact_means()


def test_reading_the_means_does_not_change_the_ranges():
    """Only rank zero may read them, and all ranks must clip alike."""
    read, unread, data = Run(3.0), Run(3.0), {"x": normal().exp(), "y": normal()}
    unread.curves.means = dict
    for run in read, unread:
        run.step(data, 30)
    torch.testing.assert_close(read.curves.means(), Curves.means(unread.curves), rtol=0, atol=0)


@pytest.mark.parametrize("steps", [0, 2, 12])
@pytest.mark.parametrize("vectors", [False, True])
@pytest.mark.parametrize("histogram", [False, True])
def test_all_parts_together_are_one_gaussian_mechanism(histogram, vectors, steps):
    """What one sample moves, each part over its measured noise, has a norm of at most 1 over the multiplier."""
    data = {"a": normal().exp(), "b": -normal().abs(), "zeros": torch.zeros(4096)}
    data |= {"vector": normal(4096, 5)} if vectors else {}
    run = Run(2.0, 2048, histogram=histogram, weights=200_000)
    run.step(data, steps)
    width, mechanism = run.open(data).shape[1], run.mechanism
    noisy = slice(NormCounter.SIZE // 2, NormCounter.SIZE + mechanism.sums.noisy_size)

    odd = torch.tensor([0, 1e-44, 1e-3, 0.5, 1, 4, 4.1, 50, 1e20, 3e38, math.inf, math.nan])
    moves = []
    for row in torch.cat([odd, -odd])[torch.randint(24, (150, width))]:
        mechanism.count(extra := torch.zeros_like(run.total.extra), [torch.ones(1, 1)], [row[None]])
        moves.append(float(extra[noisy].square().sum()))
    spent = max(moves) / (7 * 2.0) ** 2 + mechanism.gradient_multiplier**-2
    assert all(map(math.isfinite, moves)) and 0.995 < spent * 2.0**2 <= 1 + 1e-6

    mechanism.finish(run.total, run.randomness, run.steps, RANKS)
    assert float(run.total.totals["w"].std()) * 2048 == pytest.approx(mechanism.gradient_multiplier, rel=0.007)
    assert float(run.total.extra[NormCounter.SIZE : noisy.stop].std()) == pytest.approx(7 * 2.0, rel=0.15)
    assert run.total.extra[NormCounter.SIZE : noisy.stop].ne(0).float().mean() > 0.98
    assert not (run.total.extra[noisy] * 32).frac().any()
    assert 1 < mechanism.gradient_multiplier / run.histogram.split(2.0)[0] < 1.01


@pytest.mark.slow
def test_a_run_like_the_demo_stays_within_a_tenth():
    """Its size, noise and length, with a loss that falls from 2.3 to 0.15 and grows ever more skewed."""
    margins, close = normal(1437), []
    # The true class's log-odds in one run of the demo, at the steps below.
    middles, spreads = [-2.17, -1.29, -0.37, 1.44, 3.28, 4.68, 5.4], [0.33, 0.42, 0.82, 1.75, 2.5, 3.0, 3.3]
    for seed in range(20):
        run = Run(3.49, seed=seed)
        for step in range(180):
            middle, spread = (np.interp(step, [0, 6, 12, 24, 48, 96, 179], each) for each in (middles, spreads))
            logits = middle + spread * margins
            means = run.step({"loss": nn.functional.softplus(-logits), "accuracy": (logits > -1.6).float()})
            if step >= 6 and step % 3 == 0:
                close.append(
                    [abs(float(means[key] / mean) - 1) < 0.1 for key, mean in run.curves.exact_means().items()]
                )
    assert (torch.tensor(close).float().mean(0) >= 0.9).all()


@needs_the_standin
def test_a_steady_step_launches_little_and_seldom_waits():
    run, data = Run(exact=False), {"loss": normal().square(), "accuracy": torch.ones(4096)}
    run.step(data, 20)
    values, before = torch.ones(256, 2, device=DEVICE), [standin.variable(name).value for name in ("launches", "waits")]
    for step in range(8):
        sums = run.curves.sums(dict.fromkeys(data, 1), torch.device(DEVICE))
        mechanism = replace(run.mechanism, sums=sums)
        mechanism.start(run.total, run.randomness, step, RANKS)
        mechanism.count(run.total.extra, [], [values])
        mechanism.finish(run.total, run.randomness, step, RANKS)
        run.curves.push(mechanism, run.total.extra)
    launches, waits = (standin.variable(name).value - n for name, n in zip(("launches", "waits"), before, strict=True))
    assert launches <= 8 * 40 and waits <= 2
