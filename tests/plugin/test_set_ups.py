"""Set-ups that people use and that must work under privacy. Those that are refused are in test_refusals.py."""

import copy
import resource
from dataclasses import dataclass

import pytest
import torch
from scipy.stats import binom
from torch import nn
from torch.nn import functional as F
from torch.utils import data as D

from tests.plugin.parts import (
    Counter,
    Net,
    assert_trains_as_by_hand,
    bags,
    by_hand,
    loader,
    noiseless,
    pad,
    private,
    rows,
    trainer,
    weights,
)

ITEMS = list(range(12))
SUBSET = [9, 2, 4, 7, 11, 0]


@pytest.mark.parametrize(
    ("options", "members"),
    [
        ({"shuffle": True, "drop_last": True}, ITEMS),
        ({"sampler": D.DistributedSampler(ITEMS, 1, 0)}, ITEMS),
        ({"sampler": D.RandomSampler(ITEMS, replacement=True, num_samples=40)}, ITEMS),
        ({"batch_size": 1, "batch_sampler": D.BatchSampler(D.SequentialSampler(ITEMS), 4, False)}, ITEMS),
        ({"sampler": D.SubsetRandomSampler(SUBSET)}, SUBSET),
        ({"sampler": D.SubsetRandomSampler(torch.tensor(SUBSET))}, SUBSET),
        ({"sampler": SUBSET}, SUBSET),
        ({"sampler": D.RandomSampler(range(8))}, ITEMS[:8]),
    ],
)
def test_plain_samplers_become_poisson_draws_of_their_items(options, members):
    model, dp, steps = Counter(12), private(noise_multiplier=0.0, max_grad_norm=2.0), 60
    sizes = []
    model.on_before_optimizer_step = lambda _: sizes.append(round(-4 * model.weight.grad.sum().item()))
    trainer(dp, max_steps=steps).fit(model, loader(ITEMS, **options))
    rate, counts = 4 / len(members), (model.weight.detach() * 4).round()
    low, high = binom.interval(1 - 1e-7, steps, rate)
    assert dp.report().sample_rate == rate and len(set(sizes)) > 2
    assert all(low <= counts[i] <= high if i in members else counts[i] == 0 for i in ITEMS)


class Opened(D.Dataset):
    """Can be read only in a worker that has opened it, and only by batches."""

    opened = False

    def __len__(self):
        return 12

    def __getitems__(self, indices):
        assert self.opened and indices
        return list(indices)


def open_dataset(worker_id):
    dataset = D.get_worker_info().dataset
    assert isinstance(dataset, Opened)
    dataset.opened = True


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_their_init_and_getitems_are_kept(persistent):
    model = Counter(12)
    data = loader(Opened(), num_workers=1, worker_init_fn=open_dataset, persistent_workers=persistent, pin_memory=True)
    trainer(noiseless(ITEMS, max_grad_norm=2.0), max_epochs=3).fit(model, data)
    torch.testing.assert_close(model.weight.detach(), torch.full((12,), 3 / 12))
    dp = private(expected_batch_size=0.3)
    trainer(dp, max_steps=10).fit(model, data)
    assert dp.steps == 10


@dataclass(frozen=True)
class Item:
    x: torch.Tensor
    y: int


class Items:
    def __init__(self, items):
        self.x, self.y = pad([(item.x, item.y) for item in items])


class ReadsObjects(Net):
    def loss(self, batch):
        return super().loss((batch.x, batch.y))


class ReadsDicts(Net):
    def loss(self, batch):
        assert all(isinstance(name, str) for name in batch["name"])
        return super().loss((batch["x"], batch["y"]))


def popping(samples):
    labels = torch.tensor([sample.pop("y") for sample in samples])
    return {"x": pad([(s["x"], 0) for s in samples])[0], "y": labels, "name": [s["name"] for s in samples]}


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ["dicts", "popped dicts", "objects"])
def test_dicts_strings_and_objects(kind, workers):
    dicts = [{"x": x, "y": y, "name": f"bag {len(x)}"} for x, y in bags()]
    model, data, collate = {
        "dicts": (ReadsDicts(), dicts, D.default_collate),
        "popped dicts": (ReadsDicts(), dicts, popping),
        "objects": (ReadsObjects(), [Item(x, y) for x, y in bags()], Items),
    }[kind]
    expected = by_hand(model, data, 0.5, collate=lambda samples: collate(copy.deepcopy(samples)))
    trainer(noiseless(data)).fit(model, loader(data, collate_fn=collate, num_workers=workers))
    torch.testing.assert_close(weights(model), expected)
    dp = private(expected_batch_size=0.4)
    trainer(dp, max_steps=15).fit(model, loader(data, collate_fn=collate, num_workers=workers))
    assert dp.steps == 15


@pytest.mark.slow
def test_thousands_of_ragged_samples_in_workers_within_the_usual_limit_of_open_files():
    data = bags([1 + index % 600 for index in range(2400)])
    model = Net()
    expected = by_hand(model, data, 0.5)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        trainer(noiseless(data)).fit(model, loader(data, num_workers=1, timeout=100))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    torch.testing.assert_close(weights(model), expected)


class BagByBag(Net):
    def loss(self, batch):
        x, y = batch
        return F.cross_entropy(self.head(self.body(x.squeeze(0)).mean(0, keepdim=True)), y)


def test_code_that_only_takes_one_bag_at_a_time():
    assert_trains_as_by_hand(BagByBag(), bags(), loader_options={"batch_size": 1})
    with pytest.warns(UserWarning, match="expected_batch_size"):
        trainer(private(), max_steps=5).fit(BagByBag(), loader(bags(), batch_size=1))


@pytest.mark.parametrize("options", [{}, {"target_epsilon": 5.0}])
def test_a_reloaded_loader_gets_a_new_ledger_entry(options):
    class Growing(Net):
        def train_dataloader(self):
            return loader(rows(12 if self.current_epoch == 0 else 20))

    dp = private(**options)
    trainer(dp, max_epochs=2, reload_dataloaders_every_n_epochs=1).fit(Growing())
    assert [(rate, steps) for rate, _, steps in dp.report().entries] == [(4 / 12, 3), (4 / 20, 5)]
    assert not options or 4.9 < dp.epsilon <= 5


class Losses(Net):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.register_buffer("anchor", torch.randn(3, 6))

    def loss(self, batch):
        x, y = batch
        if self.kind in ("sum", "none"):
            return F.cross_entropy(self(x), y, reduction=self.kind)
        if self.kind == "weighted":
            return F.cross_entropy(self(x), y, weight=torch.tensor([1.0, 2.0, 5.0]))
        centre = self.anchor if self.kind == "proximal" else 0
        return super().loss(batch) + 0.1 * (self.head.weight - centre).square().sum()


@pytest.mark.parametrize("kind", ["sum", "none", "penalty", "proximal"])
def test_losses_are_those_of_batches_of_one(kind):
    assert_trains_as_by_hand(Losses(kind), rows())


def test_class_weights_in_a_mean_loss_cancel_with_a_warning():
    with pytest.warns(UserWarning, match='reduction="none"'):
        assert_trains_as_by_hand(Losses("weighted"), rows())


class SeesPadding(Net):
    def __init__(self, recurrent):
        super().__init__()
        self.recurrent = nn.GRU(6, 6, batch_first=True) if recurrent else None

    def forward(self, x):
        hidden = self.body(x)
        return self.head(self.recurrent(hidden)[0][:, -1] if self.recurrent else hidden.mean(1))


@pytest.mark.slow
@pytest.mark.parametrize("recurrent", [False, True])
def test_a_model_that_sees_padding_gets_unpadded_samples(recurrent):
    with pytest.warns(UserWarning, match="padd"):
        assert_trains_as_by_hand(SeesPadding(recurrent), bags(), pad)


def test_batch_norm_that_a_hook_keeps_in_eval_mode():
    class Frozen(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.body.eval()

    model, data = Frozen(nn.BatchNorm1d(6)), rows()
    expected = by_hand(copy.deepcopy(model).eval(), data, 0.5)
    trainer(noiseless(data)).fit(model, loader(data))
    torch.testing.assert_close(weights(model), expected)


class Thawing(Net):
    def on_train_epoch_start(self):
        self.body.requires_grad_(self.current_epoch > 0)


def test_thawed_layers_are_clipped_from_then_on():
    model, data = Thawing(), rows()
    halfway = copy.deepcopy(model)
    halfway.body.requires_grad_(False)
    nn.utils.vector_to_parameters(by_hand(halfway, data, 0.5), halfway.parameters())
    expected = by_hand(halfway.requires_grad_(), data, 0.5)
    trainer(noiseless(data), max_epochs=2).fit(model, loader(data))
    torch.testing.assert_close(weights(model), expected)


def test_thawed_layers_are_noised_from_then_on():
    model, data, moves = Thawing(), rows(), []
    start = weights(model.body)
    model.on_train_epoch_end = lambda: moves.append((weights(model.body) - start).norm())
    trainer(private(noise_multiplier=1000.0, expected_batch_size=12), max_epochs=2).fit(model, loader(data))
    assert moves[0] == 0 and moves[1] > 20


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16-mixed", 0.01), ("bf16-true", 0.02), ("64-true", 1e-6)])
def test_precisions(precision, tolerance):
    model, data, norms = Net(), rows(), []
    expected = by_hand(model, data, 0.5)
    trainer(noiseless(data), precision=precision).fit(model, loader(data))
    torch.testing.assert_close(weights(model).float(), expected, atol=tolerance, rtol=0)

    model, one = Net(), [(1000 * data[0][0], data[0][1])]
    model.on_before_optimizer_step = lambda _: norms.extend(p.grad.double().norm() for p in model.parameters())
    trainer(noiseless(one, max_grad_norm=0.01), precision=precision).fit(model, loader(one))
    # A bf16 gradient is rounded after the noise is added, which is post-processing.
    assert 0.0095 < torch.stack(norms).norm() <= 0.01 * (1.004 if precision == "bf16-true" else 1 + 1e-6)


@pytest.mark.parametrize("target", [0.1, 50.0])
def test_extreme_targets_are_met(target):
    dp = private(target_epsilon=target)
    trainer(dp, max_epochs=1).fit(Net(), loader(rows(40)))
    assert 0.98 * target < dp.epsilon <= target


def test_gradient_clip_val_warns():
    with pytest.warns(UserWarning, match="gradient_clip_val"):
        trainer(private(), gradient_clip_val=1.0).fit(Net(), loader())
