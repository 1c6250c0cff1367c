"""The ledger through checkpoints, second fits and faults."""

import copy
import gc
import random
import signal
import sys

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_persample import PrivacyError
from tests.plugin.parts import Net, by_hand, loader, noiseless, private, rows, trainer, weights


class Stop(L.Callback):
    """Saves a checkpoint after a number of batches, and dies at the next."""

    def __init__(self, batches):
        self.left = batches

    def on_train_batch_end(self, trainer, *_):
        self.left -= 1
        if self.left == 0:
            trainer.save_checkpoint("stopped.ckpt")

    def on_train_batch_start(self, *_):
        if self.left == 0:
            raise InterruptedError


@pytest.mark.slow
@pytest.mark.parametrize("items", [20, 28])
def test_ten_steps_and_ten_more_spend_twenty(items):
    data, whole, first, second = loader(rows(items)), private(), private(), private()
    trainer(whole, max_steps=20).fit(Net(), data)
    fit = trainer(first, max_steps=10)
    fit.fit(Net(), data)
    fit.save_checkpoint("ten.ckpt")
    assert "DifferentialPrivacy" in torch.load("ten.ckpt", weights_only=True)["callbacks"]
    trainer(second, max_steps=20).fit(Net(), data, ckpt_path="ten.ckpt")
    assert second.steps == 20 and second.epsilon == whole.epsilon > first.epsilon


class Jittered(torch.utils.data.Dataset):
    rows = rows(20)

    def __len__(self):
        return 20

    def __getitem__(self, index):
        x, y = self.rows[index]
        return x + 0.1 * torch.randn(4) + 0.1 * (random.random() + np.random.rand()), y


class Random(Net):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Dropout(0.2))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + 0.1 * torch.randn_like(batch[0]), batch[1]

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:seed=")
@pytest.mark.parametrize(
    ("batches", "workers", "validated", "options", "settings"),
    [
        (7, 0, False, {}, {"target_epsilon": 4.0}),
        (5, 0, False, {}, {"target_epsilon": 4.0}),
        (5, 0, True, {}, {}),
        (7, 1, True, {}, {"clipping": "adaptive"}),
        (7, 0, False, {"accumulate_grad_batches": 2}, {"clipping": "per_layer"}),
        (10, 0, False, {"max_steps": 13}, {"clipping": "automatic"}),
    ],
)
def test_a_seeded_run_resumes_bit_for_bit(batches, workers, validated, options, settings):
    def run(*callbacks, **fit_options):
        model, dp = Random(), private(seed=7, **settings)
        data = loader(Jittered(), num_workers=workers), loader() if validated else None
        trainer(dp, *callbacks, max_epochs=3, **options).fit(model, *data, **fit_options)
        return weights(model).tolist(), dp.steps, dp.epsilon

    unbroken = run()
    with pytest.raises(InterruptedError):
        run(Stop(batches))
    assert run(ckpt_path="stopped.ckpt") == unbroken


@pytest.mark.slow
@pytest.mark.parametrize(("batches", "accumulate", "epochs"), [(7, 1, 3), (7, 1, 5), (6, 2, 3)])
def test_a_killed_run_ends_within_its_target(batches, accumulate, epochs):
    data, dp = loader(rows(20)), private(target_epsilon=3.0)
    with pytest.raises(InterruptedError):
        trainer(private(target_epsilon=3.0), Stop(batches), max_epochs=3, accumulate_grad_batches=accumulate).fit(
            Net(), data
        )
    fit = trainer(dp, max_epochs=epochs, accumulate_grad_batches=accumulate)
    fit.fit(Net(), data, ckpt_path="stopped.ckpt")
    assert dp.steps == fit.global_step == epochs * -(-5 // accumulate)
    assert 2.95 < dp.epsilon <= 3


@pytest.mark.slow
def test_resuming_the_checkpoint_of_an_epochs_end():
    data, dp = loader(rows(20)), private(target_epsilon=3.0)
    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    trainer(private(target_epsilon=3.0), saver, max_epochs=3, enable_checkpointing=True).fit(Net(), data)
    trainer(dp, max_epochs=3).fit(Net(), data, ckpt_path="epoch=0.ckpt")
    assert dp.steps == 15 and len(dp.report().entries) == 1 and 2.95 < dp.epsilon <= 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:seed=")
@pytest.mark.parametrize("options", [{"val_check_interval": 2}, {"reload_dataloaders_every_n_epochs": 1}])
def test_resuming_a_checkpoint_saved_by_validation(options):
    def run(*callbacks, **fit_options):
        model = Random()
        fit = trainer(private(seed=1), *callbacks, max_epochs=2, enable_checkpointing=bool(callbacks), **options)
        fit.fit(model, loader(Jittered()), loader(), **fit_options)
        return weights(model).tolist()

    saver = ModelCheckpoint(".", monitor="epoch", save_on_train_epoch_end=False)
    assert run(saver) == run(ckpt_path=saver.best_model_path)


def test_a_private_checkpoint_can_be_resumed_without_privacy():
    fit = trainer(private(), max_steps=2)
    fit.fit(Net(), loader())
    fit.save_checkpoint("two.ckpt")
    with pytest.warns(UserWarning, match="DifferentialPrivacy"):
        (fit := trainer(max_steps=4)).fit(Net(), loader(), ckpt_path="two.ckpt")
    assert fit.global_step == 4


def test_testing_the_best_checkpoint_does_not_lower_epsilon():
    class Worsening(Net):
        def validation_step(self, batch):
            self.log("score", float(self.current_epoch))

        test_step = validation_step

    dp, saver = private(), ModelCheckpoint(monitor="score")
    fit = trainer(dp, saver, max_epochs=3, enable_checkpointing=True)
    fit.fit(Worsening(), loader(), loader(rows(seed=1)))
    epsilon = dp.epsilon
    fit.test(dataloaders=loader(), ckpt_path="best", verbose=False)
    assert "epoch=0" in saver.best_model_path and (dp.steps, dp.epsilon) == (9, epsilon)


@pytest.mark.slow
def test_rounds_with_one_callback_share_its_target():
    model, dp, spent = Net(), private(target_epsilon=3.0, total_steps=9), []
    for _ in range(3):
        trainer(dp, max_epochs=1).fit(model, loader())
        spent.append(dp.epsilon)
    assert spent[0] < spent[1] < spent[2] <= 3 and dp.steps == 9
    with pytest.raises(PrivacyError, match="total_steps"):
        trainer(dp, max_epochs=1).fit(model, loader())


def test_a_second_fit_of_one_trainer_goes_on():
    model, dp = Net(), private()
    fit = trainer(dp, max_epochs=1)
    fit.fit(model, loader())
    fit.fit_loop.max_epochs = 3
    fit.fit(model, loader())
    assert dp.steps == fit.global_step == 9


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda callbacks: callbacks.clear(), "no privacy ledger.*weights alone"),
        (lambda callbacks: callbacks["DifferentialPrivacy"].clear(), "ledger"),
        (lambda callbacks: callbacks["DifferentialPrivacy"].update(version=99), "99"),
        (lambda callbacks: callbacks["DifferentialPrivacy"]["ledger"].update(entries=[[0.1, 1.0, -5]]), "ledger"),
    ],
)
def test_a_checkpoint_without_a_good_ledger_is_refused_by_name(damage, words):
    fit = trainer(private())
    fit.fit(Net(), loader())
    fit.save_checkpoint("bad.ckpt")
    checkpoint = torch.load("bad.ckpt", weights_only=True)
    damage(checkpoint["callbacks"])
    torch.save(checkpoint, "bad.ckpt")
    model = Net()
    before = weights(model)
    with pytest.raises(PrivacyError, match=rf"bad\.ckpt.*{words}"):
        trainer(private(), max_steps=2).fit(model, loader(), ckpt_path="bad.ckpt")
    assert torch.equal(weights(model), before)


class Faulty(Net):
    """Fails in the second step, after some of its samples have been added."""

    fault = where = None

    def strike(self, where):
        if where == self.where and self.global_step == 1:
            raise self.fault

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        if (batch[0] == rows()[11][0]).all(1).any():
            self.strike("forward")
            logits.register_hook(lambda _: self.strike("backward"))
        return nn.functional.cross_entropy(logits, batch[1])

    def on_before_optimizer_step(self, optimizer):
        self.strike("optimizer")


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(
    ("fault", "where"),
    [
        (ValueError, "forward"),
        (KeyboardInterrupt, "forward"),
        (torch.OutOfMemoryError, "backward"),
        (MemoryError, "optimizer"),
    ],
)
def test_after_a_fault_nothing_is_left_and_a_new_fit_works(fault, where, accumulate):
    model, data = Faulty(), rows()
    one_step, two_steps = by_hand(model, data, 0.5), by_hand(model, data, 0.5, steps=2)
    model.fault, model.where = fault, where
    dp = noiseless(data)
    fit = trainer(dp, max_steps=3, accumulate_grad_batches=accumulate)
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit if fault is KeyboardInterrupt else fault):
        fit.fit(model, loader(data))
    signal.signal(signal.SIGINT, handler)

    torch.testing.assert_close(weights(model), one_step)
    assert all(p.grad is None and not p._backward_hooks for p in model.parameters())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    for owner in model, fit.strategy:
        assert not any(callable(getattr(type(owner), name, None)) for name in vars(owner))
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[2]
    assert (np.random.get_state()[1] == states[1]).all()
    assert dp.steps == (2 if where == "optimizer" else 1)

    model.where = None
    plain = copy.deepcopy(model)
    trainer(dp).fit(model, loader(data))
    torch.testing.assert_close(weights(model), two_steps)
    expected = by_hand(plain, data)
    trainer().fit(plain, loader(data, batch_size=12))
    torch.testing.assert_close(weights(plain), expected)


@pytest.mark.slow
def test_memory_is_flat_over_5000_steps():
    class Census(L.Callback):
        def __init__(self):
            self.counts = []

        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step in (1000, 5000):
                gc.collect()
                objects = gc.get_objects()
                tensors = [value for value in objects if type(value) is torch.Tensor]
                self.counts.append((len(objects), len(tensors), sys.getallocatedblocks()))

    class Logging(Net):
        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.loss(batch), on_epoch=True)
            return {"loss": loss, "labels": batch[1]}

    census = Census()
    trainer(private(), census, max_steps=5000).fit(Logging(), loader(rows(400), batch_size=2))
    # Anything that was kept at each step would add 4,000.
    assert all(late - early < 2000 for early, late in zip(*census.counts, strict=True)), census.counts
