"""Batches that share a draw run as even micro-batches, unless the step can tell them apart."""

import multiprocessing

import lightning as L
import pytest
import torch
import torch.nn.functional as F

from lightning_persample.gradients.replay._routines import Routines
from tests.plugin.parts import Counter, Net, by_hand, loader, noiseless, private, rows, trainer, weights


@pytest.fixture
def sizes(monkeypatch):
    """Of each micro-batch."""
    found, run = [], Routines.run
    monkeypatch.setattr(
        Routines, "run", lambda self, replay, at, *rest: found.append(len(at)) or run(self, replay, at, *rest)
    )
    return found


@pytest.mark.parametrize(("count", "expected"), [(32, [8, 8, 8, 8]), (33, [8, 8, 8, 5, 4]), (30, [8, 8, 7, 7])])
def test_a_whole_draw_is_cut_with_no_small_spill(count, expected, sizes):
    model, data = Net(), rows(count)
    after = by_hand(model, data, 0.5)
    dp = noiseless(data, micro_batch_size=8)
    trainer(dp, accumulate_grad_batches=4).fit(model, loader(data, batch_size=8))
    assert sizes == expected
    torch.testing.assert_close(weights(model), after)


def test_a_large_model_keeps_near_the_loaders_batch_size(sizes):
    class Wide(Net):
        def training_step(self, batch):
            return self.loss(batch) + self(batch[0]).repeat(1, 2**16).sin().mean()

    data = rows(35)
    trainer(noiseless(data), accumulate_grad_batches=2).fit(Wide(), loader(data, batch_size=16))
    assert sizes == [16, 10, 9]


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_every_item_counts_once_over_more_batches_than_are_fetched_ahead(workers):
    model, data = Counter(40), list(range(40))
    dp = noiseless(data, max_grad_norm=1.0)
    trainer(dp, accumulate_grad_batches=20, max_steps=2).fit(model, loader(data, batch_size=1, num_workers=workers))
    torch.testing.assert_close(model.weight.detach(), torch.full((40,), 2 / 40))


class Signed(Counter):
    """An item's weight rises if its batch's `sign` is 1, and falls otherwise."""

    def __init__(self, sign):
        super().__init__(64)
        self.sign, self.index = sign, 0

    def training_step(self, batch, batch_idx):
        return -self.sign(self, batch_idx) * (F.one_hot(batch, 64) * self.weight).sum()


class Telling(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        module.index = batch_idx


def caught(module, index):
    try:
        return 1 - 2 * index
    except BaseException:
        return 1


@pytest.mark.parametrize(
    ("sign", "callbacks"),
    [
        (lambda module, index: -1 if index % 2 else 1, []),
        (lambda module, index: [1, -1][index], []),
        (lambda module, index: {0: 1, 1: -1}.get(index), []),
        (lambda module, index: 1 if isinstance(index, int) and index == 0 else -1, []),
        (lambda module, index: 1 - 2 * torch.tensor(index), []),
        (caught, []),
        (lambda module, index: 1 - 2 * module.index, [Telling()]),
    ],
)
def test_batches_that_differ_keep_their_own_loss(sign, callbacks):
    model, data = Signed(sign), list(range(64))
    dp = noiseless(data, max_grad_norm=1.0)
    trainer(dp, *callbacks, accumulate_grad_batches=2).fit(model, loader(data, batch_size=32))
    assert (model.weight.abs() == 1 / 64).all() and 8 < (model.weight > 0).sum() < 56
    assert dp.report().method == "graph"


def test_a_branch_that_uses_the_index_gets_its_own_batchs():
    class Rare(Signed):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx if batch[0] > 1 else 0)

    model, data = Rare(lambda module, index: 1 - 2 * index), list(range(64))
    trainer(noiseless(data, max_grad_norm=1.0), accumulate_grad_batches=2).fit(model, loader(data, batch_size=32))
    assert 8 < (model.weight > 0).sum() < 56


@pytest.mark.slow
def test_no_worker_outlives_a_fit_that_stops_within_an_epoch():
    before, dp = set(multiprocessing.active_children()), private()
    trainer(dp, accumulate_grad_batches=2).fit(Net(), loader(rows(64), num_workers=1))
    assert set(multiprocessing.active_children()) <= before and dp.steps == 1


def test_an_index_that_is_only_stored_is_a_real_one():
    model = Signed(lambda module, index: setattr(module, "seen", [index]) or 1)
    trainer(private(), accumulate_grad_batches=2).fit(model, loader(list(range(64)), batch_size=32))
    assert model.seen == [1]
