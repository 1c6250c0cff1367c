"""Fitting a training step twice, with and without one item, to see how far that item moves the noiseless sum."""

import warnings
from dataclasses import dataclass

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_persample import PrivacyError, PrivacyReport
from tests.plugin.parts import private, trainer

WIDTH, CLASSES, BOUND = 8, 5, 0.5


class Model(L.LightningModule):
    """`step(model, *batch)` is the training step, and `transfer(model, batch)` a transfer hook."""

    def __init__(self, step, *, body=None, transfer=None, **state):
        super().__init__()
        torch.manual_seed(0)
        self.body = body() if body else nn.Sequential(nn.Linear(WIDTH, 16), nn.Tanh())
        self.head, self.step, self.sums = nn.Linear(16, CLASSES), step, []
        if transfer:
            self.on_after_batch_transfer = lambda batch, dataloader_idx: transfer(self, batch)
        for name, build in state.items():
            setattr(self, name, build())

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch):
        return self.step(self, *batch)

    def on_before_optimizer_step(self, optimizer):
        self.sums.append(torch.cat([p.grad.flatten().double() for p in self.parameters()]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


@dataclass
class Fit:
    total: torch.Tensor  # The last step's sum of clipped gradients.
    report: PrivacyReport
    warned: str


def fit(step, items, *, collate=None, steps=1, method="auto", batch_size=64, precision=None, dp=None, **parts):
    """With every item drawn, and no noise. `collate(model)` makes the collate function."""
    model = Model(step, **parts)
    dp = dp or private(noise_multiplier=0, max_grad_norm=BOUND, expected_batch_size=len(items), method=method)
    loader = DataLoader(items, batch_size=batch_size, collate_fn=collate and collate(model))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(dp, max_steps=steps, precision=precision).fit(model, loader)
    ours = [str(warning.message) for warning in caught if "lightning_persample" in warning.filename]
    return Fit(model.sums[-1].cpu() * len(items), dp.report(), " ".join(ours))


def moved(step, items, extra, at=31, **options):
    """In bounds, or `None` if either fit is refused."""
    try:
        without, with_it = (fit(step, each, **options) for each in (items, [*items[:at], extra, *items[at:]]))
    except PrivacyError:
        return None
    return float((with_it.total - without.total).norm()) / BOUND


def by_hand(step, items, collate=None, transfer=None, body=None):
    """The sum of the items' own gradients, each clipped."""
    model, total = Model(step, body=body), 0
    for item in items:
        batch = (collate(model) if collate else default_collate)([item])
        loss = step(model, *(transfer(model, batch) if transfer else batch))
        gradient = torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])
        total += gradient.double() * (BOUND / gradient.norm()).clamp(max=1)
    return total


def rows(classes=2, count=63):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(classes, (count,), generator=generator).tolist()
    return list(zip(torch.randn(count, WIDTH, generator=generator), labels, strict=True))
