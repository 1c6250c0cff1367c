"""A small classifier, and short fits of it that log."""

from pathlib import Path

import lightning as L
import torch
import wandb
from lightning.pytorch.loggers import WandbLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_persample


class Classifier(L.LightningModule):
    def __init__(self, features=4, hidden=8, classes=2, lr=0.1):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(features, hidden), nn.Tanh(), nn.Linear(hidden, classes))
        self.lr = lr

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val/accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


def private(**settings):
    return lightning_persample.DifferentialPrivacy(
        **{"noise_multiplier": 1.0, "delta": 1e-5, "max_grad_norm": 1.0, **settings}
    )


def wandb_logger(settings=None, **arguments):
    # An absolute folder, because W&B's background process keeps the working directory of its first run.
    quiet = {"x_disable_stats": True, "x_disable_meta": True, "disable_git": True, "console": "off"}
    return WandbLogger(save_dir=Path.cwd(), settings=wandb.Settings(**quiet, **(settings or {})), **arguments)


def quiet_trainer(*callbacks, **arguments):
    defaults = {"accelerator": "cpu", "logger": False, "max_epochs": 2, "log_every_n_steps": 2}
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    return L.Trainer(callbacks=list(callbacks), **{**defaults, **quiet, **arguments})


def fit(*callbacks, **arguments):
    """Two epochs of four steps on one device, each followed by validation."""
    loaders = [DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), batch_size=64) for x in torch.randn(2, 256, 4)]
    trainer = quiet_trainer(*callbacks, **arguments)
    trainer.fit(Classifier(), *loaders)
    return trainer
