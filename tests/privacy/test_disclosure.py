"""What a fit says beyond its own steps: values without noise, and what its starting weights had spent."""

import copy
import pickle
import warnings
from contextlib import contextmanager

import pytest
import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import SaveConfigCallback
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_persample import PrivacyError, PrivacyReport, PrivateTraining, plan_privacy
from tests.privacy.training import QUIET, Module, fit, mlp, private, regression, squared_error

ITEMS = regression(40)


@contextmanager
def told(words):
    """The warnings that hold these words, in a list that is filled when the block ends."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(warning.message) for warning in caught if words in str(warning.message)]


def run(module, dp, steps=3, **options):
    return fit(module, ITEMS, dp, steps, batch_size=4, **options)


def cost(steps):
    return plan_privacy(dataset_size=40, expected_batch_size=4, delta=1e-5, steps=steps, noise_multiplier=1).epsilon


def loop(net, **settings):
    settings = {"delta": 1e-5, "max_grad_norm": 1} | (settings or {"noise_multiplier": 1})
    training = PrivateTraining(net, DataLoader(ITEMS, batch_size=4), **settings)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for draw in training:
        draw.backward(lambda batch: squared_error(net, batch))
        optimizer.step()
    return training


def test_weights_only_checkpoints_hold_the_report_during_the_fit_and_after_it():
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_weights_only=True)
    dp, module = private(), Module(mlp())
    trainer = run(module, dp, callbacks=[saver], enable_checkpointing=True)
    trainer.save_checkpoint("end.ckpt", weights_only=True)
    early, final = PrivacyReport.load("step=2.ckpt"), PrivacyReport.load("end.ckpt")
    assert (early.steps, early.epsilon) == (2, cost(2)) and final == dp.report()
    assert early.weights_hash != final.weights_hash == dp.report().weights_hash
    assert "optimizer_states" not in torch.load("end.ckpt", weights_only=True)
    assert torch.equal(Module.load_from_checkpoint("end.ckpt", net=mlp()).net[0].weight, module.net[0].weight)
    pickle.loads(pickle.dumps(trainer))


class Logging(Module):
    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        self.log_dict({"train/loss": loss, "train/x": batch[0].mean()})
        return loss

    def on_train_epoch_end(self):
        self.log("late", 1.0)

    def validation_step(self, batch):
        self.log("val/loss", self.loss(self.net, batch))

    def val_dataloader(self):
        return DataLoader([(x + 1, y) for x, y in ITEMS[:2]])


def test_logged_keys_need_no_caveat():
    dp = private()
    with told("without noise") as found:
        (trainer := fit(Logging(mlp()), regression(400), dp, 12)).save_checkpoint("logged.ckpt")
    assert not found and {"train/loss", "train/x", "late"} <= trainer.callback_metrics.keys()
    report = PrivacyReport.load("logged.ckpt")
    assert report.raw_logs == dp.report().raw_logs == () and "logged without noise" not in str(report)


class Storing(Module):
    def __init__(self, net):
        super().__init__(net)
        self.kept, self.dropped = MeanMetric(), MeanMetric()
        self.kept.persistent(True)

    def get_extra_state(self):
        return 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["worst_loss"] = 2.0


@pytest.mark.parametrize("weights_only", [False, True])
def test_state_without_noise_is_listed_in_the_checkpoint_that_holds_it(weights_only):
    with told("without noise") as found:
        trainer = run(Storing(mlp()), private())
        for _ in range(2):
            trainer.save_checkpoint("raw.ckpt", weights_only=weights_only)
    assert len(found) == 2 and "'kept.mean_value'" in found[0] and "'worst_loss'" in found[1]
    assert PrivacyReport.load("raw.ckpt").raw_state == ("_extra_state", "kept.mean_value", "kept.weight", "worst_loss")


class Standardising(LightningDataModule):
    def train_dataloader(self):
        return DataLoader(ITEMS, batch_size=4)

    def state_dict(self):
        return {"mean": torch.stack([x for x, _ in ITEMS]).mean(0)}


def test_the_state_of_a_data_module_is_listed():
    trainer = Trainer(max_steps=1, callbacks=[private()], accelerator="cpu", **QUIET)
    trainer.fit(Module(mlp()), datamodule=Standardising())
    with pytest.warns(UserWarning, match="Checkpoints hold 'Standardising' without noise"):
        trainer.save_checkpoint("raw.ckpt", weights_only=True)
    assert PrivacyReport.load("raw.ckpt").raw_state == ("Standardising",)


def with_a_new_head(module):
    return Module(nn.Sequential(copy.deepcopy(module.net[0]), nn.Linear(7, 2)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reuse", "steps"),
    [
        (lambda module: module, 3),
        (with_a_new_head, 3),
        (lambda _: Module.load_from_checkpoint("step=2.ckpt", net=mlp()), 2),
    ],
)
def test_a_second_fit_says_what_its_starting_weights_had_spent(reuse, steps):
    module, second, third = Module(mlp()), private(), private()
    run(module, private(), callbacks=[ModelCheckpoint(".", "{step}", every_n_train_steps=2)], enable_checkpointing=True)
    module = reuse(module)
    with told("continues=") as found:
        run(module, second).save_checkpoint("second.ckpt")
        run(module, second)
    assert len(found) == 1 and second.epsilon == cost(6)
    report = PrivacyReport.load("second.ckpt")
    assert report.starting_epsilon == cost(steps) and "had already spent" in report.markdown()
    assert cost(steps + 3) <= float(str(report).split("both, epsilon is ")[1][:4]) <= 1.01 * cost(steps + 3)
    with told("continues="):
        run(module, third)
    assert third.report().starting_epsilon == pytest.approx(cost(steps + 6))


@pytest.mark.slow
def test_fresh_frozen_resumed_and_averaged_weights_bring_no_warning():
    with told("already spent") as found:
        first, second, clients = Module(mlp()), Module(mlp()), [private(), private()]
        first.net[0].requires_grad_(False)
        run(first, clients[0]).save_checkpoint("first.ckpt")
        run(second, clients[1])
        run(copy.deepcopy(first), private(), 5, resume="first.ckpt")
        mean = {name: (value + second.state_dict()[name]) / 2 for name, value in first.state_dict().items()}
        for client in clients:
            second.load_state_dict(mean)
            run(second, client)
        run(second, clients[0])
    assert not found and [client.epsilon for client in clients] == [cost(9), cost(6)]
    assert [client.report().starting_epsilon for client in clients] == [None, None]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:seed=")
@pytest.mark.parametrize("source", ["path", "report"])
def test_continues_adds_the_earlier_run_in(source):
    module, first = Module(mlp()), private(max_grad_norm=0.5, seed=1)
    run(module, first).save_checkpoint("first.ckpt", weights_only=True)
    earlier = "first.ckpt" if source == "path" else first.report()
    with told("already spent") as found:
        run(module, second := private(continues=earlier), 2)
    report = second.report()
    assert not found and (report.steps, report.epsilon, report.starting_epsilon) == (5, cost(5), None)
    assert report.seeded and [(phase.steps, phase.max_grad_norm) for phase in report.phases] == [(3, 0.5), (2, 1)]
    run(module, aimed := private(target_epsilon=3, continues=earlier), 2)
    assert 2.99 < aimed.epsilon <= 3 and aimed.steps == 5 and first.steps == 3
    with pytest.raises(PrivacyError, match="used up"):
        run(module, private(target_epsilon=3, continues=aimed.report()))


def test_continues_refuses_what_is_not_a_run():
    with pytest.raises(FileNotFoundError, match=r"missing\.ckpt"):
        private(continues="missing.ckpt")
    with pytest.raises(TypeError, match=r"continues must be .* found DifferentialPrivacy"):
        private(continues=private())


@pytest.mark.slow
def test_a_plain_loop_is_recognised_stored_and_continued():
    net = mlp()
    first = loop(net)
    torch.save({"model": net.state_dict(), "privacy": first.state_dict()}, "loop.pt")
    stored = PrivacyReport.load("loop.pt")
    assert stored == first.report() and stored.weights_hash == first.report().weights_hash is not None
    with told("continues=") as found:
        assert loop(copy.deepcopy(net)).report().starting_epsilon == cost(10)
        continued = loop(net, target_epsilon=4, epochs=1, continues="loop.pt")
    assert len(found) == 1 and continued.steps == 20 and 3.99 < continued.epsilon <= 4


@pytest.mark.slow
def test_spawned_ranks_know_their_parents_weights_and_tell_it_theirs():
    module, second, third = Module(mlp()), private(), private()
    run(module, private())
    run(module, second, strategy="ddp_spawn", devices=1).save_checkpoint("parent.ckpt", weights_only=True)
    assert PrivacyReport.load("parent.ckpt") == second.report() and second.report().starting_epsilon == cost(3)
    with told("continues="):
        run(module, third)
    assert third.report().starting_epsilon == pytest.approx(cost(6))


class SavedConfig(SaveConfigCallback):
    """Without the parser, which needs jsonargparse."""

    def __init__(self):
        pass

    def setup(self, *arguments, **keywords):
        pass


@pytest.mark.parametrize(("seed", "saves", "warned"), [(7, True, 1), (None, True, 0), (7, False, 0)])
def test_a_seed_that_lightning_cli_saves_is_warned_of(seed, saves, warned):
    with told("config.yaml") as found:
        run(Module(mlp()), private(seed=seed), 1, callbacks=[SavedConfig()] * saves)
    assert len(found) == warned
