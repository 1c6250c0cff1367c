"""Weighted samplers, data on disk, and what workers hold."""

import logging
from multiprocessing import active_children
from unittest import mock

import datasets
import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, WeightedRandomSampler

from lightning_persample import PerSampleGradients, PrivacyError, PrivacyReport, PrivateTraining, plan_privacy
from lightning_persample.data._dataset_indices import read_indices
from tests.plugin.parts import Counter, Net, by_hand, loader, noiseless, private, rows, trainer, weights

WEIGHTS = np.array([8, 4, 1, 1, 1, 1, 0, 4] * 2)


def weighted(values=WEIGHTS, samples=16):
    return loader(range(len(values)), sampler=WeightedRandomSampler(values.tolist(), samples))


def training(model, data, **options):
    return PrivateTraining(model, data, **{"noise_multiplier": 0, "max_grad_norm": 10, "delta": 1e-5} | options)


@pytest.mark.slow
def test_a_weighted_sampler_sets_each_rate_and_the_largest_is_accounted():
    model, drawn = Counter(16), torch.zeros(16)
    run = training(model, weighted(samples=1200))
    for draw in run:
        draw.backward(model.training_step)
        assert set((-4 * model.weight.grad).tolist()) <= {0, 1}
        drawn -= 4 * model.weight.grad
    low, high = stats.binom(300, WEIGHTS / 10).interval(1 - 1e-7)
    assert (low <= drawn.numpy()).all() and (drawn.numpy() <= high).all()
    assert run.report().entries == ((0.8, 0, 300),)


def test_a_target_is_met_at_the_largest_rate_and_the_weights_are_said_to_be_public(caplog):
    dp = private(target_epsilon=2.0)
    with caplog.at_level(logging.INFO):
        (fit := trainer(dp, max_epochs=1)).fit(Counter(16), weighted())
    assert "largest sample rate of 0.8" in caplog.text and "weights that are taken as public" in caplog.text
    plan = plan_privacy(dataset_size=10, expected_batch_size=8, steps=4, delta=1e-5, target_epsilon=2.0)
    assert (dp.noise_multiplier, dp.epsilon) == (plan.noise_multiplier, plan.epsilon)
    fit.save_checkpoint("weighted.ckpt")
    report = PrivacyReport.load("weighted.ckpt")
    assert report.sample_rate == 0.8
    assert all("weights are taken as public" in text for text in (str(report), report.markdown()))


def test_a_group_has_the_mean_weight_of_its_rows():
    report = training(Counter(16), weighted(), group_by=[0, 0, *range(1, 7), 7, 7, *range(8, 14)]).report()
    assert report.dataset_size == 14 and report.sample_rate == pytest.approx(4 * 6 / 40)


@pytest.mark.parametrize("values", [[1, -1], [0, 0], [1, np.nan], [1, np.inf]])
def test_weights_that_are_no_chances_are_refused(values):
    with pytest.raises(PrivacyError, match="finite, 0 or more, and not all 0"):
        training(Counter(2), weighted(np.array(values)))


@pytest.mark.slow
def test_a_stream_is_refused_and_the_way_out_trains_from_disk(tmp_path):
    x, y = rows().tensors
    stream = datasets.Dataset.from_dict({"x": x, "y": y, "person": list("aabbbcdeeffg")}).to_iterable_dataset()
    with pytest.raises(PrivacyError, match=r"Dataset\.from_generator.*files on disk"):
        training(Net(), loader(stream))
    data = datasets.Dataset.from_generator(lambda: (yield from stream.take(12)), cache_dir=tmp_path).with_format(
        "torch"
    )
    assert isinstance(data.data, datasets.table.MemoryMappedTable)

    model = Net()
    model.training_step = lambda batch: model.loss((batch["x"], batch["y"]))
    expected = by_hand(model, rows(), 0.5)
    trainer(noiseless(data)).fit(model, loader(data, num_workers=1))
    torch.testing.assert_close(weights(model), expected)
    for ids in data["person"], lambda item: item["person"]:
        assert training(model, loader(data), group_by=ids).report().dataset_size == 7


class Validated(Net):
    def validation_step(self, batch):
        self.loss(batch)


@pytest.mark.slow
@pytest.mark.parametrize("reloads", [0, 1])
@pytest.mark.parametrize("kind", ["callback", "observer", "strategy"])
def test_persistent_workers_last_through_the_epochs_and_end_with_the_fit(kind, reloads):
    before, seen = set(active_children()), []
    model, data = Validated(), [loader(rows(4), num_workers=1, persistent_workers=True) for _ in range(2)]
    model.on_train_epoch_end = lambda: seen.append(set(active_children()) - before)
    callbacks = {"callback": [private()], "observer": [PerSampleGradients()], "strategy": []}[kind]
    strategy = "per_sample" if kind == "strategy" else "auto"
    fit = trainer(*callbacks, strategy=strategy, max_epochs=2, reload_dataloaders_every_n_epochs=reloads)
    fit.fit(model, *data)
    assert list(map(len, seen)) == [2, 2] and (reloads or seen[0] == seen[1])
    assert set(active_children()) <= before


@pytest.mark.slow
def test_persistent_workers_end_with_a_private_training():
    before, model = set(active_children()), Net()
    run = training(model, loader(num_workers=1, persistent_workers=True))
    next(iter(run)).backward(model.loss)
    assert set(active_children()) - before
    del run
    assert set(active_children()) <= before


@pytest.mark.slow
def test_workers_send_a_large_draw_a_few_micro_batches_at_a_time():
    model, sizes = Counter(100), []
    run = training(model, loader(range(100), num_workers=2, persistent_workers=True), expected_batch_size=100)
    opened = torch.frombuffer

    def count(memory, **options):
        sizes.append(len(memory))
        return opened(memory, **options)

    with mock.patch.object(torch, "frombuffer", count):
        (draw,) = run
        draw.backward(model.training_step)
    torch.testing.assert_close(model.weight.grad, torch.full((100,), -0.01))
    assert len(sizes) >= 25 and max(sizes) <= 2 * 64  # two micro-batches, each in one aligned block


@pytest.mark.slow
def test_the_parts_of_draws_are_never_mixed_up():
    model = Counter(40)
    run = training(
        model, loader(range(40), batch_size=2, num_workers=1, persistent_workers=True), expected_batch_size=39.9
    )
    for draw in list(run):
        draw.backward(model.training_step)
        assert set((-39.9 * model.weight.grad).round().tolist()) <= {0, 1} and model.weight.grad.sum() < -0.85
    abandoned, _ = next(iter(run)), next(iter(run))
    with pytest.raises(PrivacyError, match="an earlier iteration"):
        abandoned.backward(model.training_step)


def test_many_parts_cost_no_pass_over_the_dataset_each():
    huge = ConcatDataset([range(10**9 + part) for part in range(1000)])
    assert training(nn.Linear(1, 1), DataLoader(huge, 10**6)).report().dataset_size == len(huge)

    def fingerprint(indices):
        items, problems = read_indices(loader(Subset(ConcatDataset([[0, 1], [], [2, 3, 4]]), indices)), 1)
        return problems or items.fingerprint

    assert fingerprint([4, 0, 2]) == fingerprint([-1, 0, 2]) != fingerprint([2, 0, 4])
    assert "item 2 appears 2 times" in fingerprint([4, 1, -1])[0]
