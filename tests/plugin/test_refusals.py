"""Set-ups that are refused under privacy: by name, with the way out, and with the model left as it was."""

import copy

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn import functional as F
from torch.utils import data as D

from lightning_persample import PrivacyError
from tests.plugin.parts import Net, loader, noiseless, private, rows, trainer


def refused(*words, model=None, data=None, callbacks=(), dp=None, error=PrivacyError, **options):
    model, dp = model or Net(), dp or private()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error) as caught:
        trainer(dp, *callbacks, **options).fit(model, loader() if data is None else data)
    for word in words:
        assert word in str(caught.value)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert dp.steps == 0 and all(parameter.grad is None for parameter in model.parameters())


class Stream(D.IterableDataset):
    def __iter__(self):
        return iter(rows())


class Curriculum(D.SequentialSampler):
    pass


class Buckets(D.BatchSampler):
    pass


class Mixing(D.DataLoader):
    def __iter__(self):
        yield from super().__iter__()


ROWS = rows()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (loader(sampler=D.WeightedRandomSampler([1.0] * 3, 12)), ["3 weights", "12 items", "class_weights[labels]"]),
        (loader(sampler=Curriculum(ROWS)), ["Curriculum", "Subset", "WeightedRandomSampler"]),
        (loader(sampler=D.DistributedSampler(ROWS, 3, 0)), ["num_replicas=3", "Subset"]),
        (D.DataLoader(ROWS, batch_sampler=Buckets(range(12), 4, False)), ["Buckets", "batch_size="]),
        (D.DataLoader(ROWS, batch_sampler=[[0, 1], [2]]), ["batch sampler list"]),
        (loader(Stream()), ["Stream", "IterableDataset", "__getitem__"]),
        (loader(batch_size=None), ["batch_size=None"]),
        (Mixing(ROWS, batch_size=4), ["Mixing"]),
        ([loader(), loader()], ["list", "ConcatDataset"]),
        ({"a": loader(), "b": loader()}, ["dict", "ConcatDataset"]),
        (CombinedLoader([loader(), loader()]), ["CombinedLoader"]),
        (loader(sampler=D.SubsetRandomSampler([1, 2, 2])), ["SubsetRandomSampler", "item 2 appears 2 times"]),
        (loader(sampler=[11, -1]), ["item 11 appears 2 times"]),
        (loader(D.Subset(D.Subset(ROWS, [3, 4, 3]), [0, 2])), ["Subset", "item 3 appears 2 times"]),
        (loader(D.ConcatDataset([ROWS, D.Subset(ROWS, [5])])), ["ConcatDataset", "item 5 appears 2 times"]),
        (loader([]), ["empty"]),
    ],
)
def test_loaders(data, words):
    refused(*words, data=data)


def test_disjoint_subsets_of_one_dataset_are_not_repeats():
    dp = private()
    trainer(dp).fit(Net(), loader(D.ConcatDataset(D.random_split(ROWS, [5, 7]))))
    assert dp.report().dataset_size == 12


class Mixup(Net):
    chance = 1.0

    def training_step(self, batch, batch_idx):
        x, y = batch
        if torch.rand(()) < self.chance:
            x = 0.7 * x + 0.3 * x[torch.randperm(len(x))]
        return self.loss((x, y))


class SometimesMixup(Mixup):
    chance = 0.5


class MixupOnTransfer(Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 0.7 * batch[0] + 0.3 * batch[0].roll(1, 0), batch[1]


class Contrastive(Net):
    def training_step(self, batch, batch_idx):
        z = self(batch[0])
        return F.cross_entropy(z @ self(batch[0] + 0.1).T, torch.arange(len(z)))


@pytest.mark.parametrize("model", [Mixup, SometimesMixup, MixupOnTransfer])
def test_samples_that_affect_each_other(model):
    refused('method="loop"', model=model())


@pytest.mark.parametrize("method", ["auto", "loop"])
def test_a_loss_that_is_constant_on_one_sample_is_not_sent_to_the_loop(method):
    with pytest.raises(PrivacyError, match=r"gradient of zero on one sample.*group of negatives") as refusal:
        trainer(private(method=method)).fit(Contrastive(), loader())
    assert 'method="loop"' not in str(refusal.value)


def test_mixup_in_the_collate_function():
    def mixing(samples):
        x, y = D.default_collate(samples)
        return 0.5 * (x + x.flip(0)), y

    refused('method="loop"', data=loader(collate_fn=mixing))


def test_mixup_in_a_batch_hook():
    class InPlace(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            batch[0].lerp_(batch[0].flip(0), 0.3)

    refused("on_train_batch_start", "on_after_batch_transfer", callbacks=[InPlace()], dp=noiseless(ROWS))


def test_a_failure_on_a_batch_of_one_says_why_one_was_run():
    class Squeezing(Net):
        def training_step(self, batch, batch_idx):
            return F.binary_cross_entropy_with_logits(self(batch[0])[:, :1].squeeze(), batch[1].float())

    refused("batch of one", model=Squeezing(), error=Exception)


def test_batch_norm_even_when_frozen():
    refused("body.1", "replace_batch_norm", model=Net(nn.BatchNorm1d(6).requires_grad_(False)))


def test_embedding_with_max_norm():
    class Embedded(Net):
        def loss(self, batch):
            return super().loss((batch[0] + self.table(batch[1]), batch[1]))

    model = Embedded()
    model.table = nn.Embedding(3, 4, max_norm=0.1)
    refused("table", "max_norm", model=model)


@pytest.mark.parametrize("hook", ["training_step", "on_after_batch_transfer"])
def test_a_buffer_that_follows_the_data(hook):
    class Centring(Net):
        def note(self, where, batch):
            if where == hook:
                self.centre.lerp_(batch[0].mean(0), 0.1)
            return batch

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return self.note("on_after_batch_transfer", batch)

        def training_step(self, batch, batch_idx):
            return self.loss(self.note("training_step", batch))

    model = Centring()
    model.register_buffer("centre", torch.zeros(4))
    refused("centre", model=model, dp=noiseless(ROWS))


def test_wandb_watch():
    import wandb

    model, logger = Net(), WandbLogger(offline=True, settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True))
    try:
        logger.watch(model, log_graph=False)
        refused("body.0.weight", "WandbLogger.watch", model=model, logger=logger)
    finally:
        wandb.finish()


@pytest.mark.parametrize("kind", ["register_hook", "register_post_accumulate_grad_hook", "register_full_backward_hook"])
def test_gradient_hooks_that_come_later(kind):
    seen = []

    class Hooking(Net):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                getattr(self.head if "full" in kind else self.head.bias, kind)(lambda *args: seen.append(args))

    dp = private()
    with pytest.raises(PrivacyError, match="hooks on 'head"):
        trainer(dp, max_epochs=2).fit(Hooking(), loader())
    assert dp.steps == 3 and not seen


class Logging(Net):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), on_step=True, on_epoch=True)
        return loss


class Plateau(Logging):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "not_private/loss_step"}


def test_monitors_of_values_without_noise():
    stop, best = EarlyStopping("not_private/loss"), ModelCheckpoint(monitor="not_private/loss_epoch")
    refused("EarlyStopping", "without that prefix", model=Logging(), callbacks=[stop], dp=private(statistics="exact"))
    refused("ModelCheckpoint", "loss_epoch", model=Logging(), callbacks=[best], enable_checkpointing=True)
    refused("ReduceLROnPlateau", "loss_step", model=Plateau())


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


def optimized_by(make):
    model = Net()
    model.configure_optimizers = lambda: make(list(model.parameters()))
    return model


class Polyak(torch.optim.SGD):
    def step(self, closure):
        self.param_groups[0]["lr"] = 0.1 * closure()
        super().step()


class Twice(torch.optim.SGD):
    def step(self, closure):
        closure()
        super().step(closure)


def test_training_loops_and_optimizers():
    class Fetching(Net):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    refused("Manual", "manual optimization", model=Manual())
    refused("dataloader_iter", model=Fetching())
    refused("overfit_batches", "Subset", overfit_batches=1)
    refused("LBFGS", "Adam", model=optimized_by(torch.optim.LBFGS))
    refused("not a parameter", model=optimized_by(lambda ps: torch.optim.SGD([*ps, nn.Parameter(torch.ones(1))])))
    refused("GradientAccumulationScheduler", callbacks=[GradientAccumulationScheduler({1: 2})])
    refused("more than one", "DifferentialPrivacy", callbacks=[private()], error=RuntimeError)


@pytest.mark.parametrize(("optimizer", "words"), [(Polyak, "value of the loss"), (Twice, "more than once")])
def test_optimizers_that_want_more_than_one_gradient(optimizer, words):
    model = optimized_by(optimizer)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(PrivacyError, match=f"{optimizer.__name__} .*{words}"):
        trainer(private()).fit(model, loader())
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_accumulation_changed_by_a_hook():
    class Changing(Net):
        def on_train_epoch_start(self):
            self.trainer.accumulate_grad_batches = 1 + self.current_epoch

    with pytest.raises(PrivacyError, match="accumulate_grad_batches"):
        trainer(private(), max_epochs=2).fit(Changing(), loader())


@pytest.mark.parametrize(
    ("search", "name"), [("lr_find", "LearningRateFinder"), ("scale_batch_size", "BatchSizeFinder")]
)
def test_the_tuner(search, name):
    class Tunable(Net):
        lr, batch_size = 0.1, 4

        def train_dataloader(self):
            return loader(batch_size=self.batch_size)

    with pytest.raises(PrivacyError, match=name):
        getattr(Tuner(trainer(private())), search)(Tunable())


@pytest.mark.parametrize(("kind", "name"), [(FSDPStrategy, "FSDP1"), (DeepSpeedStrategy, "DeepSpeed")])
def test_another_way_to_shard(kind, name):
    """Neither starts on a CPU, so the Trainer gets a plain strategy that passes for one."""
    fit, dp = trainer(strategy="ddp", devices=1), private()
    fit.strategy.connect(model := Net())
    fit.strategy.__class__, fit.strategy._precision_plugin = kind, None
    with pytest.raises(PrivacyError, match=f"{name}.*PerSampleStrategy.*fully_shard"):
        dp.setup(fit, model, "fit")


@pytest.mark.parametrize(
    "length", [{"max_epochs": None}, {"max_epochs": -1}, {"max_epochs": None, "max_time": "00:00:01:00"}]
)
def test_a_target_with_no_set_length(length):
    refused("max_epochs", dp=private(target_epsilon=3.0), **length)


def test_problems_at_the_start_are_listed_together():
    model = Logging(nn.BatchNorm1d(6))
    model.head.bias.register_hook(print)
    callbacks = [EarlyStopping("not_private/loss"), GradientAccumulationScheduler({1: 2})]
    words = ["body.1", "head.bias", "GradientAccumulationScheduler"]
    dp = private(target_epsilon=1.0)
    refused(*words, "EarlyStopping", "set length", model=model, callbacks=callbacks, dp=dp, max_epochs=-1)
    refused(*words, "Curriculum", model=model, callbacks=callbacks, data=loader(sampler=Curriculum(ROWS)))
