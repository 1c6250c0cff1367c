"""A project that imports `pytorch_lightning` gets the same training, refusals and logs."""

import pickle

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from lightning_persample import PerSampleGradients, PerSampleStrategy, PrivacyError
from tests.plugin.parts import Net, bags, by_hand, loader, noiseless, private, rows, weights
from tests.tracking.offline import read_run


class Old(pl.LightningModule):
    forward, loss, training_step = Net.forward, Net.loss, Net.training_step
    configure_optimizers = Net.configure_optimizers

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 6), nn.Tanh()), nn.Linear(6, 3)

    def validation_step(self, batch):
        self.log("loss", self.loss(batch), batch_size=len(batch[1]), sync_dist=True)


class OwnStrategy(PerSampleStrategy):
    def on_train_start(self):
        self.lightning_module.started_by = type(self).__name__


def trainer(callbacks=None, **options):
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    return pl.Trainer(callbacks=callbacks, **{"accelerator": "cpu", "max_steps": 2, **quiet, **options})


@pytest.mark.parametrize("data", [rows(), bags()], ids=["rows", "ragged"])
@pytest.mark.parametrize("strategy", [lambda: "auto", lambda: "per_sample", PerSampleStrategy])
def test_private_steps_are_right(data, strategy):
    model, dp = Old(), noiseless(data)
    expected = by_hand(model, data, 0.5, steps=2)
    fitted = trainer(dp, strategy=strategy())
    held_out = [(-x, y) for x, y in data]
    fitted.fit(model, loader(data), loader(held_out))
    torch.testing.assert_close(weights(model), expected)
    mean = torch.stack([model.loss((x[None], torch.as_tensor(y)[None])) for x, y in held_out]).mean()
    torch.testing.assert_close(fitted.callback_metrics["loss"], mean.detach())
    assert dp.steps == 2 and isinstance(pickle.loads(pickle.dumps(fitted)), pl.Trainer)


def test_the_strategy_alone_and_the_observer():
    data, model, observer = bags(), Old(), PerSampleGradients(1)
    expected = by_hand(model, data, steps=2)
    trainer([observer], strategy=OwnStrategy(micro_batch_size=2)).fit(model, loader(data, batch_size=len(data)))
    torch.testing.assert_close(weights(model), expected)
    assert (observer.item_norms > 0).sum() == len(data) and model.started_by == "OwnStrategy"


def test_a_checkpoint_resumes_with_its_ledger():
    first, dp = trainer(private()), private()
    first.fit(Old(), loader())
    first.save_checkpoint("old.ckpt")
    trainer(dp, max_steps=5).fit(Old(), loader(), ckpt_path="old.ckpt")
    assert dp.steps == 5


@pytest.mark.parametrize(
    "other",
    [
        pl.callbacks.LearningRateFinder(),
        pl.callbacks.GradientAccumulationScheduler({1: 2}),
    ],
    ids=lambda other: type(other).__name__,
)
def test_its_own_callbacks_are_refused_alike(other):
    with pytest.raises(PrivacyError, match=type(other).__name__):
        trainer([private(), other]).fit(Old(), loader())


@pytest.mark.slow
def test_its_wandb_logger_gets_the_histogram(tmp_path):
    import wandb

    logger = pl.loggers.WandbLogger(offline=True, save_dir=tmp_path)
    trainer(private(), logger=logger, log_every_n_steps=1).fit(Old(), loader())
    wandb.finish()
    assert {"privacy/epsilon", "grad_norm/histogram"} <= read_run(tmp_path).keys


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [lambda: "ddp_fork", lambda: PerSampleStrategy(start_method="spawn")])
def test_two_ranks_train_as_one_and_return_their_ledger(strategy):
    data, model = bags(), Old()
    dp, expected = noiseless(data), by_hand(model, data, 0.5, steps=2)
    trainer(dp, strategy=strategy(), devices=2).fit(model, loader(data))
    torch.testing.assert_close(weights(model), expected)
    assert dp.steps == 2
