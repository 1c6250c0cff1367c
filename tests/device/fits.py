"""A real Trainer on the device."""

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from lightning_persample import DifferentialPrivacy

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Task(L.LightningModule):
    def __init__(self, net, loss=lambda net, batch: F.cross_entropy(net(batch[0]), batch[1]), lr=0.1):
        super().__init__()
        self.net, self.loss, self.lr = net, loss, lr

    def training_step(self, batch):
        return self.loss(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def private(**options):
    return DifferentialPrivacy(**{"noise_multiplier": 1.0, "max_grad_norm": 1.0, "delta": 1e-5} | options)


def table(*shape, count=16):
    """One batch, so every private step draws all of it."""
    return DataLoader([(torch.randn(shape), i % 3) for i in range(count)], batch_size=count)


def fit(task, loader, *callbacks, **options):
    options = {"accelerator": "cuda", "devices": 1, "max_steps": 3} | QUIET | options
    L.Trainer(callbacks=list(callbacks), **options).fit(task, loader)
    return task
