"""Small classifiers for the digits and for bags of them."""

import math

import torch
import torch.nn.functional as F
from lightning import LightningModule
from torch import Tensor, nn
from torchmetrics.classification import MulticlassAccuracy

from lightning_persample.privacy._settings import check_count


class _Classifier(LightningModule):
    def __init__(self, classes: int, lr: float) -> None:
        super().__init__()
        if not (isinstance(lr, int | float) and 0 <= lr < math.inf):
            raise ValueError(f"lr must be a finite number, 0 or more; got {lr!r}.")
        self.lr = lr
        self.accuracy = MulticlassAccuracy(classes, average="micro")

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        inputs, labels = batch
        logits = self(inputs)
        loss = F.cross_entropy(logits, labels)
        # Under privacy these become noisy means. As a scalar, accuracy needs less noise than a metric's four states.
        self.log("train/loss", loss, batch_size=len(labels))
        self.log("train/accuracy", (logits.argmax(dim=1) == labels).float().mean(), batch_size=len(labels))
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        inputs, labels = batch
        logits = self(inputs)
        self.accuracy.update(logits, labels)
        self.log("val/accuracy", self.accuracy, prog_bar=True, batch_size=len(labels))
        self.log("val/loss", F.cross_entropy(logits, labels), sync_dist=True, batch_size=len(labels))


class DigitsCNN(_Classifier):
    """One tanh convolution and a linear head: ``[B, 1, 8, 8]`` to logits ``[B, 10]``."""

    def __init__(self, channels: int = 8, lr: float = 0.7) -> None:
        super().__init__(10, lr)
        self.save_hyperparameters()
        self.convolution = nn.Conv2d(1, check_count("channels", channels), 3)
        self.head = nn.Linear(channels * 6 * 6, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.convolution(images).tanh().flatten(1))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.lr)


class BagAttention(_Classifier):
    """Embeds each image, pools a bag by attention, and classifies it: ``[B, n, 1, 8, 8]`` to logits ``[B, 2]``."""

    def __init__(self, width: int = 16, lr: float = 0.02) -> None:
        super().__init__(2, lr)
        self.save_hyperparameters()
        self.embed = nn.Linear(64, check_count("width", width))
        self.score = nn.Linear(width, 1, bias=False)
        self.head = nn.Linear(width, 2)

    def forward(self, bags: Tensor) -> Tensor:
        features = self.embed(bags.flatten(2)).tanh()
        return self.head((self.score(features).softmax(dim=1) * features).sum(dim=1))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr)
