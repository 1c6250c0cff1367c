"""The callback on one device: what the user's module, hooks and logs see."""

import copy
import logging
import pickle
import random
from collections import Counter as Tally

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, StochasticWeightAveraging
from torch import nn
from torch.nn import functional as F

from lightning_persample import DifferentialPrivacy, PerSampleStrategy
from lightning_persample.gradients.replay._replay import Replay
from tests.plugin.parts import (
    Counter,
    Net,
    assert_trains_as_by_hand,
    by_hand,
    loader,
    noiseless,
    private,
    rows,
    trainer,
    weights,
)


@pytest.mark.parametrize("accumulate", [1, 2, 5])
def test_accumulated_batches_share_one_draw(accumulate):
    model, data = Net(), rows()
    expected, dp = by_hand(model, data, 0.5, steps=3), noiseless(data)
    trainer(dp, max_epochs=3, accumulate_grad_batches=accumulate).fit(model, loader(data))
    torch.testing.assert_close(weights(model), expected)
    assert dp.steps == 3


@pytest.mark.parametrize("source", ["datamodule", "module"])
def test_loaders_from_hooks(source):
    data = rows()

    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return loader(data)

    class Own(Net):
        def train_dataloader(self):
            return loader(data)

    model = Own()
    expected = by_hand(model, data, 0.5)
    trainer(noiseless(data)).fit(model, datamodule=Data() if source == "datamodule" else None)
    torch.testing.assert_close(weights(model), expected)


class Hooks(L.Callback):
    def __init__(self):
        self.calls = Tally()
        for name in ("train_batch_start", "train_batch_end", "before_backward", "after_backward", "validation_end"):
            setattr(self, f"on_{name}", lambda *_, name=name: self.calls.update([name]))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        assert all(parameter.grad is not None for parameter in module.parameters())
        self.calls.update(["step"])


class Scheduled(Net):
    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches, len(self.trainer.train_dataloader)
        optimizer = super().configure_optimizers()
        self.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        return [optimizer], [{"scheduler": self.scheduler, "interval": "step"}]


@pytest.mark.parametrize(
    ("options", "loader_options"),
    [
        ({}, {}),
        ({}, {"drop_last": True, "shuffle": True}),
        ({"accumulate_grad_batches": 4, "val_check_interval": 3}, {}),
        ({"limit_train_batches": 3, "accumulate_grad_batches": 2}, {}),
        ({"limit_train_batches": 0.5, "val_check_interval": 0.5}, {}),
        ({"fast_dev_run": True}, {}),
        ({"max_steps": 8, "reload_dataloaders_every_n_epochs": 1}, {}),
    ],
)
def test_hooks_and_schedulers_run_as_often_as_without_privacy(options, loader_options):
    seen = []
    dp = private(micro_batch_size=2)
    for callbacks in [], [dp]:
        model, hooks = Scheduled(), Hooks()
        fit = trainer(hooks, *callbacks, max_epochs=2, **options)
        fit.fit(model, loader(rows(22), **loader_options), loader())
        seen.append((hooks.calls, fit.global_step, model.estimate, model.scheduler.last_epoch))
    assert seen[0] == seen[1]
    assert dp.steps == fit.global_step


def test_expected_batch_size_sets_the_epoch_and_the_rate():
    dp = private(expected_batch_size=5)
    trainer(dp, max_epochs=2, accumulate_grad_batches=3).fit(Net(), loader(rows(22)))
    assert (dp.steps, dp.report().sample_rate) == (10, 5 / 22)


def test_accumulation_multiplies_the_default_rate():
    dp = private()
    trainer(dp, accumulate_grad_batches=3).fit(Net(), loader(rows(24)))
    assert dp.report().sample_rate == 0.5


@pytest.mark.parametrize(("own", "strategys", "most"), [(None, None, 12), (3, None, 3), (None, 2, 2), (6, 2, 6)])
def test_micro_batch_size(own, strategys, most, monkeypatch):
    sizes, run = [], Replay.run
    monkeypatch.setattr(Replay, "run", lambda self, size, inputs: sizes.append(size) or run(self, size, inputs))
    data = rows()
    strategy = PerSampleStrategy(micro_batch_size=strategys)
    trainer(noiseless(data, micro_batch_size=own), strategy=strategy).fit(Net(), loader(data))
    assert max(sizes) == most and sizes[-12 // most :] == [most] * (12 // most)


def test_hooks_get_the_same_made_up_batch_whatever_is_drawn():
    class Watching(Net):
        def training_step(self, batch, batch_idx):
            self.log("first", batch[0][:, 0].mean())
            return {"loss": self.loss(batch), "labels": batch[1]}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert outputs["labels"].shape == (0,) and torch.equal(batch[0], self.first)

        def on_train_batch_start(self, batch, batch_idx):
            self.first = getattr(self, "first", batch[0])

    model, logger, logged = Watching(), L.pytorch.loggers.CSVLogger("."), []
    logger.log_metrics = lambda metrics, step: logged.extend([metrics["first"]] if "first" in metrics else [])
    dp = private(noise_multiplier=0.0, expected_batch_size=0.5)
    with pytest.warns(UserWarning, match="expected_batch_size"):
        trainer(dp, max_steps=48, logger=logger, log_every_n_steps=1).fit(model, loader())
    assert model.first.shape == (1, 4) and not torch.isin(model.first.cpu(), rows().tensors[0]).any()
    # Without noise, an empty draw has no mean.
    assert dp.steps == 48 and 0 < len(logged) < 48


@pytest.mark.parametrize("method", ["graph", "loop"])
def test_none_counts_as_zero(method):
    class Skipping(Counter):
        def training_step(self, batch):
            return None if batch[0] % 2 else super().training_step(batch)

    model, data = Skipping(4), list(range(4))
    trainer(noiseless(data, max_grad_norm=1.0, method=method)).fit(model, loader(data))
    assert model.weight.tolist() == pytest.approx([0.25, 0, 0.25, 0], abs=1e-5)


@pytest.mark.parametrize("method", ["auto", "loop"])
def test_transfer_hooks_reach_each_sample_once(method):
    class Doubling(Net):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            batch[0] += 1
            return batch

        def on_after_batch_transfer(self, batch, dataloader_idx):
            batch[0].mul_(2)
            return batch

    model, data = Doubling(), rows()
    expected = by_hand(model, [((x + 1) * 2, y) for x, y in data], 0.5, steps=2)
    trainer(noiseless(data, method=method), max_steps=2).fit(model, loader(data))
    torch.testing.assert_close(weights(model), expected)


def test_zero_grad_that_keeps_its_tensors():
    class Keeping(Net):
        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=False)

    assert_trains_as_by_hand(Keeping(), rows())


def test_a_backward_of_the_users_own_does_not_reach_the_update():
    class Saliency(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.loss(batch).backward()

    model, data = Saliency(), rows()
    expected = by_hand(model, data, 0.5)
    trainer(noiseless(data), accumulate_grad_batches=3).fit(model, loader(data))
    torch.testing.assert_close(weights(model), expected)


def test_the_module_can_be_copied_and_pickled_during_and_after_the_fit():
    class Copying(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            self.copies = copy.deepcopy(module), pickle.loads(pickle.dumps(module)), copy.deepcopy(dp)

    model, copying, dp = Net(), Copying(), private()
    keys = list(model.state_dict())
    trainer(dp, copying, StochasticWeightAveraging(0.1, 1), max_epochs=2).fit(model, loader())
    (fit := trainer(private())).fit(Net(), loader())
    assert pickle.loads(pickle.dumps(fit)).callbacks[0].steps == 1
    assert list(copying.copies[1].state_dict()) == keys and "log" not in vars(copying.copies[0])
    assert pickle.loads(pickle.dumps(dp)).epsilon == copying.copies[2].epsilon == dp.epsilon > 0


def test_it_says_what_it_will_do_and_shows_epsilon(caplog, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
    dp = private(target_epsilon=4.0)
    fit = trainer(dp, L.pytorch.callbacks.TQDMProgressBar(), max_epochs=2, enable_progress_bar=True)
    with caplog.at_level(logging.INFO):
        fit.fit(Net(), loader())
    for fact in ("6 steps", "sample rate 0.3333", f"noise multiplier {dp.noise_multiplier:.4g}", "graph method"):
        assert fact in caplog.text
    assert "epsilon=" in capsys.readouterr().out
    assert 3.9 < fit.progress_bar_metrics["epsilon"] == dp.epsilon <= 4
    assert "head.weight" in dp.explain()


def test_training_can_stop_on_epsilon():
    dp = private()
    stop = EarlyStopping("privacy/epsilon", mode="max", stopping_threshold=6.0, check_on_train_epoch_end=True)
    trainer(dp, stop, max_epochs=50).fit(Net(), loader())
    assert 5.5 < dp.epsilon < 8


def test_the_users_view_of_the_loader_is_their_own():
    class Reading(Net):
        def on_train_epoch_end(self):
            self.read = torch.cat([x for x, _ in self.trainer.train_dataloader])
            self.dataset = self.trainer.train_dataloader.dataset

    model, data = Reading(), rows()
    trainer(private(), max_epochs=2).fit(model, loader(data))
    assert model.dataset is data and torch.equal(model.read, data.tensors[0])


def generator_draws():
    return torch.rand(1).item(), np.random.rand(), random.random()


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor([*generator_draws(), 1.0]), 0


@pytest.mark.parametrize("workers", [0, 1])
def test_dropout_and_augmentation_are_secret_and_the_users_generators_come_back(workers):
    class Reseeding(Net):
        def on_train_epoch_start(self):
            L.seed_everything(1)

        def training_step(self, batch, batch_idx):
            masked = (F.dropout(batch[0].new_ones(64)) * self.probe[3:]).sum()
            return (batch[0][:, :3] * self.probe[:3]).sum(1).mean() + masked

        def configure_optimizers(self):
            self.probe = nn.Parameter(torch.zeros(67, device=self.device))
            return super().configure_optimizers()

    L.seed_everything(0)
    models = [Reseeding(), Reseeding()]
    L.seed_everything(5)
    after = generator_draws()
    for model in models:
        L.seed_everything(5, workers=True)
        data = loader(Augmented(), num_workers=workers, worker_init_fn=L.seed_everything)
        trainer(noiseless(Augmented(), max_grad_norm=100.0)).fit(model, data)
        assert generator_draws() == after
    # The probe holds the mean of the augmented values, and that of the masks.
    differs = models[0].probe != models[1].probe
    assert differs[:3].all() and differs[3:].any()


@pytest.mark.slow
def test_loader_hooks_run_on_the_users_generators():
    class Splitting(Net):
        def train_dataloader(self):
            splits.append(torch.randperm(100).tolist())
            return loader()

    splits = []
    for _ in range(2):
        L.seed_everything(0)
        trainer(private(), max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(Splitting(nn.Dropout()))
    assert splits[:3] == splits[3:] and splits[0] != splits[1]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({}, "target_epsilon=None"),
        ({"target_epsilon": 1, "noise_multiplier": 2}, "noise_multiplier=2"),
        ({"target_epsilon": float("nan")}, "nan"),
        ({"noise_multiplier": 1, "max_grad_norm": -1}, "-1"),
        ({"noise_multiplier": 1, "delta": 1.5}, "1.5"),
        ({"noise_multiplier": 1, "clipping": "flot"}, "flot"),
        ({"noise_multiplier": 1, "method": "ghost"}, "ghost"),
        ({"noise_multiplier": 1, "micro_batch_size": 0}, "micro_batch_size.* 0"),
    ],
)
def test_a_wrong_argument_is_named(arguments, named):
    with pytest.raises(ValueError, match=named):
        DifferentialPrivacy(**{"delta": 1e-5, "max_grad_norm": 1.0, **arguments})
