"""Opacus's two fastest modes, inside a Trainer, with the changes that each needs from the model."""

from typing import Any

import lightning as L
import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.workloads import Logits


class WithOpacus(L.LightningModule):
    def __init__(self, model: nn.Module, loader: DataLoader, mode: str) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model, self.loader, self.mode = model, loader, mode
        if isinstance(self.model, Logits):
            self.model.explicit_positions = True
            if mode == "ghost" and (head := self.model.model.get_output_embeddings()) is not None:
                head.weight = nn.Parameter(head.weight.detach().clone())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.wrapped, optimizer, *rest = PrivacyEngine().make_private(
            module=self.model,
            optimizer=torch.optim.SGD(self.model.parameters(), lr=1e-4),
            criterion=nn.CrossEntropyLoss(),
            data_loader=self.loader,
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            poisson_sampling=False,
            grad_sample_mode=self.mode,
        )
        self.criterion = rest[0] if self.mode == "ghost" else nn.CrossEntropyLoss()
        return optimizer

    def training_step(self, batch: Any) -> None:
        optimizer = self.optimizers()
        optimizer.zero_grad()
        logits = self.wrapped(batch[0])
        by_token = dict(shape=logits.shape) if self.mode == "ghost" and logits.ndim > 2 else {}
        self.criterion(logits.flatten(0, -2), batch[1].flatten(), **by_token).backward()
        optimizer.step()
