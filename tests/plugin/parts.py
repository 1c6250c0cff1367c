"""Small models, data and by-hand references for the plugin's tests."""

import copy

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_persample import DifferentialPrivacy


def trainer(*callbacks, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    length = {} if {"max_steps", "max_epochs"} & options.keys() else {"max_steps": 1}
    return L.Trainer(callbacks=list(callbacks), **{"accelerator": "cpu", **quiet, **length, **options})


def private(**options):
    noise = {} if "target_epsilon" in options else {"noise_multiplier": 1.0}
    return DifferentialPrivacy(**{"delta": 1e-5, "max_grad_norm": 0.5, **noise, **options})


def noiseless(data, **options):
    """Every item in every step, and no noise: the step is then the mean of the clipped gradients."""
    return private(noise_multiplier=0.0, expected_batch_size=len(data), **options)


def rows(count=12, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(torch.randn(count, 4, generator=generator), torch.randint(3, (count,), generator=generator))


def bags(lengths=(3, 1, 7, 3, 2, 7, 5, 3, 9, 1, 4)):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(length, 4, generator=generator), index % 3) for index, length in enumerate(lengths)]


def pad(samples):
    return nn.utils.rnn.pad_sequence([x for x, _ in samples], batch_first=True), torch.tensor([y for _, y in samples])


def loader(data=None, **options):
    return DataLoader(rows() if data is None else data, **{"batch_size": 4, **options})


class Net(L.LightningModule):
    """A classifier of rows, or of bags of rows, in which a row of zeros is padding."""

    def __init__(self, middle=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6), middle or nn.Tanh())
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        hidden = self.body(x)
        if x.ndim == 3:
            real = (x != 0).any(-1, keepdim=True)
            hidden = (hidden * real).sum(1) / real.sum(1).clamp(min=1)
        return self.head(hidden)

    def loss(self, batch):
        x, y = batch
        return F.cross_entropy(self(x), y)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


class Counter(L.LightningModule):
    """Item ``i`` has gradient ``-e_i``. Without noise, each weight counts its item's draws, over the expected size."""

    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size))

    def training_step(self, batch):
        return -(F.one_hot(batch, len(self.weight)) * self.weight).sum(1).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def drained(queue):
    """All that was put in a ``SimpleQueue``. Unlike a list, it is not put back after each call of the loss."""
    return [queue.get() for _ in range(queue.qsize())]


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def by_hand(model, data, bound=None, steps=1, collate=default_collate):
    """The weights after SGD steps on the mean of the samples' own gradients, each clipped to ``bound``."""
    model = copy.deepcopy(model)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for _ in range(steps):
        total = [torch.zeros_like(parameter) for parameter in parameters]
        for index in range(len(data)):
            loss = model.loss(collate([data[index]])).sum()
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
            scale = 1.0 if bound is None else min(1.0, bound / norm.item())
            total = [so_far + scale * gradient for so_far, gradient in zip(total, gradients, strict=True)]
        with torch.no_grad():
            for parameter, gradient in zip(parameters, total, strict=True):
                parameter -= gradient / len(data)
    return weights(model)


def assert_trains_as_by_hand(model, data, collate=default_collate, loader_options=None, **options):
    expected = by_hand(model, data, 0.5, steps=2, collate=collate)
    dp = noiseless(data, **options)
    trainer(dp, max_steps=2).fit(model, loader(data, collate_fn=collate, **loader_options or {}))
    torch.testing.assert_close(weights(model), expected)
    return dp
