"""With group_by, a person's rows are drawn together, and their gradient as one batch is what is clipped."""

import copy
import logging
import pickle
import queue
from itertools import pairwise
from operator import itemgetter
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset, default_collate

from lightning_persample import PrivacyError, PrivacyReport, PrivateTraining
from tests.plugin import parts
from tests.plugin.parts import Counter, Net, loader, private, trainer
from tests.privacy.training import taken

SIZES = [1, 9, 2, 1, 3, 14, 1, 2, 5, 1, 1]
IDS = np.random.default_rng(0).permutation(np.repeat(np.arange(len(SIZES)), SIZES))
CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0], dtype=torch.float64)


def table(*shape):
    return TensorDataset(torch.randn(len(IDS), *shape, dtype=torch.float64), torch.randint(3, (len(IDS),)))


def tokens():
    text = torch.randint(150, (len(IDS), 3))
    return TensorDataset(
        text, text.roll(1, 1).masked_fill((torch.rand(text.shape) < 0.4) & (torch.arange(3) > 0), -100)
    )


def mlp(*widths):
    return nn.Sequential(*[layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())])


def tied():
    net = nn.Sequential(nn.Embedding(150, 64), nn.LayerNorm(64), nn.Linear(64, 150, bias=False))
    net[2].weight = net[0].weight
    return net


def convolutions():
    return nn.Sequential(nn.Conv2d(2, 24, 2), nn.Tanh(), nn.Conv2d(24, 48, 2), nn.Flatten(), nn.Linear(96, 3))


def classify(net, batch, **options):
    return F.cross_entropy(net(batch[0]), batch[1], **options)


def next_token(net, batch):
    return F.cross_entropy(net(batch[0]).flatten(0, 1), batch[1].flatten())


def masked_mean(net, batch):
    kept = (batch[1] > 0) + 0.5
    return (classify(net, batch, reduction="none") * kept).sum() / kept.sum()


def in_batch_negatives(net, batch):
    out = net(batch[0])
    return F.cross_entropy(out @ out.T, torch.arange(len(out)))


def penalty(net):
    return 0.1 * net[0].weight.square().sum()


def small():
    return mlp(4, 6, 3), table(4)


# Each is a model with its data, and a loss.
CASES = {
    "mean": (small, classify),
    "sum": (small, lambda net, batch: classify(net, batch, reduction="sum")),
    "one loss a row": (small, lambda net, batch: classify(net, batch, reduction="none")),
    "class weights": (small, lambda net, batch: classify(net, batch, weight=CLASS_WEIGHTS)),
    "penalty": (small, lambda net, batch: classify(net, batch) + penalty(net)),
    "repeated wide layers": (lambda: (mlp(90, 90, 90, 90, 3), table(90)), classify),
    "convolutions": (lambda: (convolutions(), table(2, 4, 3)), classify),
    "tied table and ignored labels": (lambda: (tied(), tokens()), next_token),
    "sum and penalty": (small, lambda net, batch: classify(net, batch, reduction="sum") + penalty(net)),
    "ratio of sums": (small, masked_mean),
    "rows interact": (small, in_batch_negatives),
}


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def by_hand(net, data, ids, loss, bound, collate=default_collate):
    """The sum of each group's clipped gradient."""
    total = 0
    for group in np.unique(ids):
        batch = collate([data[row] for row in np.flatnonzero(ids == group)])
        gradient = flat(torch.autograd.grad(loss(net, batch).mean(), list(net.parameters()), materialize_grads=True))
        if gradient.isfinite().all():
            total = total + gradient * (bound / gradient.norm()).clamp(max=1)
    return total


def one_step(net, data, ids, loss, bound, loader_options=(), **options):
    """The sum that a step with every group and no noise releases, and its report."""
    count = len(np.unique(ids))
    settings = {"noise_multiplier": 0, "max_grad_norm": bound, "delta": 1e-5, "expected_batch_size": count} | options
    training = PrivateTraining(
        net, DataLoader(data, **{"batch_size": 64, **dict(loader_options)}), group_by=ids, **settings
    )
    (draw,) = training
    draw.backward(lambda batch: loss(net, batch))
    return count * flat(p.grad for p in net.parameters()), training.report()


def assert_as_by_hand(net, data, ids, loss, bound=1.0, **options):
    collate = options.get("loader_options", {}).get("collate_fn", default_collate)
    found, report = one_step(net, data, ids, loss, bound, **options)
    torch.testing.assert_close(found, by_hand(net, data, ids, loss, bound, collate), rtol=1e-6, atol=1e-8)
    return report


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.filterwarnings("ignore:The class weights")
@pytest.mark.parametrize("case", CASES)
def test_a_group_has_the_gradient_of_its_rows_as_one_batch(case):
    make, loss = CASES[case]
    net, data = make()
    assert assert_as_by_hand(net.double(), data, IDS, loss, bound=0.7).method == "graph"


@pytest.mark.parametrize("options", [{"micro_batch_size": 6}, {"micro_batch_size": 1}, {"method": "loop"}])
def test_speed_settings_do_not_change_the_result(options):
    net, data = small()
    assert_as_by_hand(net.double(), data, IDS, CASES["sum"][1], **options)


@pytest.mark.slow
def test_long_rows_through_a_tied_head_with_many_words():
    """The smallest groups keep their factors, and the others are multiplied out."""
    ids, net = np.repeat(range(5), [1, 3, 1, 2, 2]), nn.Sequential(nn.Embedding(20_000, 160), nn.Linear(160, 20_000))
    net[1].weight = net[0].weight
    data = TensorDataset(*torch.randint(20_000, (2, len(ids), 54)))
    assert assert_as_by_hand(net.double(), data, ids, next_token).method == "graph"


def test_groups_of_one_size_share_one_call_on_made_up_rows():
    (net, data), calls = small(), queue.SimpleQueue()
    training = PrivateTraining(
        net.double(), DataLoader(data, 40), group_by=IDS, epochs=3, noise_multiplier=1, max_grad_norm=1, delta=1e-5
    )

    def loss(batch):
        calls.put(batch[0])
        return classify(net, batch)

    for _ in range(3):
        taken(calls)
        next(iter(training)).backward(loss)
    batches = taken(calls)
    assert sorted(map(len, batches)) == sorted(set(SIZES))
    assert not torch.isin(torch.cat(batches), data.tensors[0]).any()


@pytest.mark.parametrize("clipping", ["flat", "per_layer"])
@pytest.mark.parametrize("kind", ["huge", "cancelling", "not finite"])
def test_an_outlier_moves_the_sum_by_the_bound_at_most(kind, clipping):
    net, x, y = nn.Sequential(nn.Linear(90, 90), nn.Linear(90, 1)), torch.randn(40, 90), torch.randn(40)
    rows = np.flatnonzero(IDS == 5)
    x[rows], y[rows] = x[rows[0]].clone(), {"huge": 1e6, "cancelling": 1e9, "not finite": 1}[kind]
    y[rows[::2]] *= {"huge": 1, "cancelling": -1 - 1e-6, "not finite": torch.nan}[kind]

    def step(kept):
        def loss(net, batch):
            return (net(batch[0])[:, 0] * batch[1]).mean()

        return one_step(net, TensorDataset(x[kept], y[kept]), IDS[kept], loss, 1.0, clipping=clipping)[0]

    moved = (step(IDS >= 0) - step(IDS != 5)).norm()
    assert moved < 1e-5 if kind == "not finite" else 0.5 < moved < 1 + 1e-4


@pytest.mark.slow
def test_a_person_with_ten_thousand_rows_works_or_is_refused_at_the_start():
    ids = np.concatenate([IDS, np.full(10_000, 99)])
    net, data = mlp(4, 6, 3).double(), TensorDataset(torch.randn(len(ids), 4).double(), torch.randint(3, (len(ids),)))
    assert_as_by_hand(net, data, ids, classify, bound=0.01)
    with (
        mock.patch("psutil.virtual_memory", return_value=mock.Mock(available=2**20)),
        pytest.raises(PrivacyError, match=r"largest group in group_by has 10,000 rows.*Keep at most"),
    ):
        one_step(net, data, ids, classify, 1.0)


@pytest.mark.slow
def test_padded_rows_and_workers():
    data, ids = [(x.double(), y) for x, y in parts.bags()], np.array([0, 1, 0, 2, 2, 2, 3, 1, 4, 0, 5])
    options = {"collate_fn": parts.pad, "batch_size": 3, "num_workers": 1}
    assert_as_by_hand(Net().double(), data, ids, Net.loss, loader_options=options)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_rows_that_cannot_be_one_batch_are_averaged(batch_size):
    net, data = Net().double(), [(x.double(), y) for x, y in parts.bags((2, 2, 3, 1, 3, 2, 2))]
    ids = np.array([0, 0, 1, 1, 1, 2, 3])

    def each_alone(net, rows):
        return torch.stack([net.loss(default_collate([row])) for row in rows])

    found, _ = one_step(net, data, ids, Net.loss, 0.8, {"batch_size": batch_size})
    torch.testing.assert_close(found, by_hand(net, data, ids, each_alone, 0.8, list))


@pytest.mark.slow
def test_groups_are_drawn_whole_at_the_rate_of_rows_and_an_epoch_keeps_its_length(caplog):
    model, dp = Counter(40), private(noise_multiplier=0, max_grad_norm=10, group_by=IDS, unit="patient")
    with caplog.at_level(logging.INFO):
        trainer(dp, max_epochs=25).fit(model, loader(range(40), batch_size=10))
    assert dp.steps == 100 and dp.report().sample_rate == 0.25 and dp.report().dataset_size == len(SIZES)
    assert "2.75 of 11 groups of rows, each one patient" in caplog.text
    draws = (model.weight.detach() * 2.75).numpy() * np.array(SIZES)[IDS]
    by_group = [set(draws[group == IDS].round(2)) for group in range(len(SIZES))]
    assert all(len(counts) == 1 and 5 < min(counts) < 50 for counts in by_group) and len(set(map(min, by_group))) > 3


NAMES = ["ann", "bo", "ann", "cy", "bo", "ann"]
NUMBERS = [7, 2**40, 7, -1, 2**40, 7]


@pytest.mark.parametrize(
    "ids",
    [
        NAMES,
        np.array(NAMES),
        pd.Series(NAMES, index=[5, 4, 3, 2, 1, 0]),
        pd.Series(NAMES, dtype="category"),
        pd.Series(NUMBERS, dtype="Int64"),
        torch.tensor(NUMBERS),
        torch.tensor(NUMBERS).float()[:, None],
        list(torch.tensor(NUMBERS)),
        list(zip(NAMES, NUMBERS, strict=True)),
        lambda item: torch.tensor(NUMBERS)[item],
    ],
)
def test_ids_of_every_kind(ids):
    model = Counter(6)
    settings = {"noise_multiplier": 0, "max_grad_norm": 1, "delta": 1e-5, "expected_batch_size": 3}
    for draw in PrivateTraining(model, loader(range(6)), group_by=ids, **settings):
        draw.backward(model.training_step)
    # A row has one over its group's size.
    torch.testing.assert_close(-3 * model.weight.grad, 1 / torch.tensor([3, 2, 3, 1, 2, 3]))


def start(ids, data=range(3), **options):
    settings = {"noise_multiplier": 1, "max_grad_norm": 1, "delta": 1e-5}
    return PrivateTraining(nn.Linear(1, 1), loader(data, **options), group_by=ids, **settings)


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        ([1, None, 2], "missing id.*position 1"),
        (np.array([1, 2, np.nan]), "missing id.*position 2"),
        (torch.tensor([torch.nan, 1, 1]), "missing id"),
        (pd.Series(["a", pd.NA, "b"], dtype="string"), "missing id"),
        (np.ma.masked_equal([1, 0, 2], 0), "missing id"),
        (["a", " ", "b"], "missing id"),
        (lambda item: item or None, "missing id.*position 0"),
        (itemgetter("patient"), "function in group_by failed"),
        ([1, 2], r"2 ids.*has 3 rows.*subset\.indices"),
        (np.zeros((3, 2)), r"shape \[3, 2\]"),
        ("abc", "found str"),
        ({0: 1, 1: 1, 2: 2}, "found dict"),
        ([object()] * 3, "a number or a string"),
    ],
)
def test_bad_ids(ids, words):
    with pytest.raises((ValueError, TypeError, PrivacyError), match=words):
        start(ids)


def test_ids_index_the_loaders_own_dataset(recwarn):
    assert start([4, 4], Subset(range(3), [2, 0])).report().dataset_size == 1
    assert start([4, 5, 4], sampler=SubsetRandomSampler([0, 2])).report().dataset_size == 1
    start([4, 5, 4], Subset(range(3), [0, 1, 2]))
    assert not recwarn
    with pytest.raises(PrivacyError, match="ambiguous"):
        start([4, 5, 4], Subset(range(3), [2, 0, 1]))


def test_the_unit_is_stored_and_kept_and_no_id_is(tmp_path):
    ids = [f"secret-{row // 3}" for row in range(12)]
    dp, model = private(group_by=ids, unit="patient"), Net()
    fit = trainer(dp, logger=CSVLogger(tmp_path), max_steps=2, log_every_n_steps=1)
    fit.fit(model, loader())
    fit.save_checkpoint(path := tmp_path / "two.ckpt")
    written = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert len(written) >= 2 and not any(b"secret-" in content for content in [*written, pickle.dumps(dp)])
    report = PrivacyReport.load(path)
    assert report == dp.report() and report.grouped
    assert all("one patient" in text and "how many a person has" in text for text in (str(report), report.markdown()))

    trainer(resumed := private(group_by=ids), max_steps=3).fit(copy.deepcopy(model), loader(), ckpt_path=path)
    assert (resumed.steps, resumed.report().unit) == (3, "patient")
    with pytest.raises(PrivacyError, match="were taken with group_by"):
        trainer(private(), max_steps=3).fit(Net(), loader(), ckpt_path=path)
    trainer(by_row := private()).fit(Net(), loader())
    with pytest.raises(PrivacyError, match="were taken without group_by"):
        private(group_by=ids, continues=by_row.report())
