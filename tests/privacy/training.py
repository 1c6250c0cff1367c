"""A real Trainer round small models, and the float64 loop that its results are compared with."""

import copy

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_persample import DifferentialPrivacy

MODES = ["flat", "per_layer", "automatic", "adaptive"]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def squared_error(net, batch):
    return F.mse_loss(net(batch[0]), batch[1])


class Module(L.LightningModule):
    """Keeps the gradient that the optimizer is given at each step."""

    def __init__(self, net, loss=squared_error, lr=0.1):
        super().__init__()
        self.net, self.loss, self.lr = net, loss, lr
        self.gradients = []

    def training_step(self, batch, index):
        return self.loss(self.net, batch)

    def on_before_optimizer_step(self, optimizer):
        self.gradients.append(flat(p.grad for p in self.parameters() if p.requires_grad))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


def flat(tensors):
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors])


def taken(spy):
    """What is in a `SimpleQueue`. Unlike a list, it keeps what each call of a loss has put there."""
    return [spy.get() for _ in range(spy.qsize())]


def private(**settings):
    noise = {} if "target_epsilon" in settings else {"noise_multiplier": 1.0}
    return DifferentialPrivacy(**{"delta": 1e-5, "max_grad_norm": 1.0} | noise | settings)


def fit(module, items, dp, steps, *, batch_size=None, resume=None, callbacks=(), **options):
    trainer = L.Trainer(max_steps=steps, callbacks=[dp, *callbacks], **{"accelerator": "cpu"} | QUIET | options)
    trainer.fit(module, DataLoader(items, batch_size=batch_size or len(items)), ckpt_path=resume)
    return trainer


def mlp():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2))


def regression(count):
    """Items whose gradient norms under `mlp` run from well below 1 to well above it."""
    generator = torch.Generator().manual_seed(2)
    scales = torch.logspace(-1, 1, count)
    return [(torch.randn(5, generator=generator), scale * torch.randn(2, generator=generator)) for scale in scales]


def own_gradients(net, items):
    """For each item, its float64 gradient for each parameter."""
    net = copy.deepcopy(net).double()
    losses = (squared_error(net, [tensor[None].double() for tensor in item]) for item in items)
    return [torch.autograd.grad(loss, list(net.parameters())) for loss in losses]


def clipped_mean(net, items, mode, bound):
    total = 0
    for gradient in own_gradients(net, items):
        norm = flat(gradient).norm()
        if mode == "per_layer":
            total += flat(g * min(1, bound / len(gradient) ** 0.5 / g.norm()) for g in gradient)
        else:
            total += flat(gradient) * (bound / (norm + 0.01 * bound) if mode == "automatic" else min(1, bound / norm))
    return total / len(items)


class Idle(nn.Module):
    """Its gradients are zero, and one parameter is never used, so whatever the optimizer is given is noise."""

    def __init__(self, width):
        super().__init__()
        self.used = nn.Linear(5, width // 5, bias=False)
        self.unused = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return self.used(x * 0).sum(1, keepdim=True).expand(-1, 2)
