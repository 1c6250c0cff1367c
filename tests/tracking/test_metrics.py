import math

import pytest
import torch
import torch.distributed as dist

from lightning_persample.tracking import (
    ClippedFraction,
    GradientNoiseScale,
    MeanNormByItem,
    MeanNormByLayer,
    NormHistogram,
    NormQuantiles,
)

NAMES = ["token", "body.0.weight", "body.0.bias", "head.weight"]


def test_histogram_counts_each_norm_once_in_its_bin():
    metric = NormHistogram(low=0.1, high=100, bins_per_decade=1)
    metric.update(torch.tensor([0.0, 0.05, 0.5, 2.0]))
    metric.update(torch.tensor([3.0, 1e9, math.inf, math.nan]))
    assert metric.edges.tolist() == pytest.approx([0, 0.1, 1, 10, 100, math.inf])
    assert metric.compute().tolist() == [2, 1, 2, 0, 3]


@pytest.mark.parametrize("count", [1, 2, 7, 5000])
@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e5])
def test_quantiles_follow_torch(count, scale):
    quantiles = (0, 0.1, 0.5, 0.99, 1)
    norms = scale * (2 * torch.randn(count)).exp()
    metric = NormQuantiles(quantiles)
    for chunk in norms.split(64):
        metric.update(chunk)
    torch.testing.assert_close(metric.compute(), norms.quantile(torch.tensor(quantiles)), rtol=0.006, atol=0)


def test_quantiles_of_zero_infinite_and_no_norms():
    assert NormQuantiles((0, 1))(torch.tensor([0.0, 1.0, math.nan])).tolist() == [0, math.inf]
    assert NormQuantiles()(torch.zeros(0)).isnan().all()


def test_clipped_fraction():
    assert ClippedFraction(1.0)(torch.tensor([0.5, 1.0, 1.5, math.nan])) == 0.5


def test_a_layer_joins_its_parameters():
    metric = MeanNormByLayer(NAMES)
    metric.update({"body.0.weight": torch.tensor([3.0, 6.0]), "body.0.bias": torch.tensor([4.0, 8.0])})
    metric.update({"token": torch.tensor([2.0, math.inf])})
    means = {layer: float(mean) for layer, mean in metric.compute().items()}
    assert means == pytest.approx({"token": 2, "body.0": 7.5, "head": math.nan}, nan_ok=True)


def test_items_are_averaged_over_their_visits():
    metric = MeanNormByItem(4)
    metric.update(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 1]))
    metric.update(torch.tensor([8.0, math.nan]), torch.tensor([0, 3]))
    assert metric.compute().tolist() == pytest.approx([4, 5, math.nan, math.inf], nan_ok=True)


def add_gradients(metric, gradients):
    metric.update(gradients.norm(dim=1), gradients.sum(0).norm())


@pytest.mark.slow
@pytest.mark.parametrize("batch", [4, 64])
def test_noise_scale_is_unbiased_at_any_batch_size(batch):
    # |G|² = 10 and tr(Σ) = 10 * 2², so the scale is 4. The estimate's deviation is under 2%.
    metric = GradientNoiseScale()
    for gradients in (1 + 2 * torch.randn(16000, 10)).split(batch):
        add_gradients(metric, gradients)
    assert metric.compute() == pytest.approx(4, rel=0.1)


def test_noise_scale_at_its_limits():
    metric = GradientNoiseScale(decay=0)
    add_gradients(metric, torch.ones(1, 3))
    assert metric.compute().isnan()
    add_gradients(metric, torch.tensor([[1.0], [-1.0]]))
    assert metric.compute() == math.inf
    add_gradients(metric, torch.tensor([[1.0], [3.0]]))
    add_gradients(metric, torch.tensor([[1.0], [math.nan]]))
    assert metric.compute() == pytest.approx(2 / 3)


def all_metrics(batches):
    plain = [NormHistogram(), NormQuantiles(), ClippedFraction(2.0)]
    layers, items, scale = MeanNormByLayer(NAMES), MeanNormByItem(5), GradientNoiseScale()
    for seed, size in batches:
        gradients = 1 + torch.randn(size, len(NAMES), generator=torch.Generator().manual_seed(seed))
        for metric in plain:
            metric.update(gradients.norm(dim=1))
        layers.update(dict(zip(NAMES, gradients.abs().T, strict=True)))
        items.update(gradients.norm(dim=1), torch.arange(size) % 5)
        add_gradients(scale, gradients)
    return [*plain, layers, items, scale]


def test_state_does_not_grow():
    def shapes(batches):
        return [[state.shape for state in metric.metric_state.values()] for metric in all_metrics(batches)]

    assert shapes([(0, 2)]) == shapes([(seed, 100) for seed in range(5)])


SHARES = [[(0, 9), (1, 3)], [(2, 6)], []]


def compute_on_rank(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=len(SHARES))
    torch.save([metric.compute() for metric in all_metrics(SHARES[rank])], f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_ranks_with_unequal_work_or_none_agree_with_one_process(tmp_path):
    torch.multiprocessing.spawn(compute_on_rank, (f"file://{tmp_path}/store",), nprocs=len(SHARES))
    expected = [metric.compute() for metric in all_metrics([batch for share in SHARES for batch in share])]
    for rank in range(len(SHARES)):
        torch.testing.assert_close(torch.load(f"{rank}.pt"), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: NormHistogram(low=0), "low=0"),
        (lambda: NormHistogram(bins_per_decade=0), "bins_per_decade"),
        (lambda: NormQuantiles([50]), r"\[50\]"),
        (lambda: ClippedFraction(math.nan), "nan"),
        (lambda: GradientNoiseScale(decay=2), "decay"),
        (lambda: MeanNormByItem(0), "dataset_size"),
        (lambda: NormHistogram().update(torch.ones(2, 3)), r"\[2, 3\]"),
        (lambda: MeanNormByItem(3).update(torch.ones(2), torch.zeros(1)), "2 norms and 1 indices"),
        (lambda: MeanNormByLayer(NAMES).update({"tail.bias": torch.ones(2)}), "tail.bias"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
