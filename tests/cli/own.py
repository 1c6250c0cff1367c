"""A user's own code, which the tests name through `_target_`."""

import os
import signal

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader


class Regression(L.LightningModule):
    def __init__(self, lr=0.1, fail_at=None, die_at=None, batch_norm=False, die_of="SIGKILL"):
        super().__init__()
        self.lr, self.fail_at, self.die_at, self.die_of = lr, fail_at, die_at, die_of
        self.layers = nn.Sequential(nn.Linear(3, 1), nn.BatchNorm1d(1) if batch_norm else nn.Identity())

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == self.fail_at:
            raise OSError("the disk is full")
        if self.global_step == self.die_at:
            os.kill(os.getpid(), signal.Signals[self.die_of])

    def training_step(self, batch):
        return (self.layers(batch) - batch.sum(1, keepdim=True)).square().mean()

    def validation_step(self, batch):
        self.log("val/error", self.training_step(batch), sync_dist=True)
        for name in ("min", "max"):
            self.log(f"lr/{name}", self.lr, reduce_fx=name, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


class MeansOnly(Regression):
    def validation_step(self, batch):
        self.log("val/error", self.training_step(batch))


class Witnessed(Regression):
    """Adds a byte to the file `released` for each gradient that it gets, and spends much of its time saving."""

    def on_before_optimizer_step(self, optimizer):
        with open("released", "ab") as file:
            file.write(b".")

    def on_save_checkpoint(self, checkpoint):
        checkpoint["ballast"] = torch.zeros(2**20)


class Points(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(torch.randn(32, 3, generator=torch.Generator().manual_seed(0)), batch_size=8)

    def val_dataloader(self):
        return DataLoader(-self.train_dataloader().dataset, batch_size=8)
