"""A tiny language model that holds what is hard to shard, and clipping by hand to compare with."""

import copy
import math

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate

from lightning_persample import PrivateTraining
from tests.plugin.parts import trainer

TOKENS, WIDTH, BOUND = 11, 6, 3.0


class Block(nn.Module):
    """Its 13 rows divide by no number of ranks."""

    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width + 1), nn.Linear(2 * width + 1, width)

    def forward(self, x):
        x = x + self.mix(self.norm(x)).mean(1, keepdim=True)
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    """With a head that is tied to the table, a class token of which most ranks hold nothing, and a reused block."""

    def __init__(self, width=WIDTH, depth=3, reentrant=None, reuse=True, block=Block):
        super().__init__()
        self.table, self.token = nn.Embedding(TOKENS, width), nn.Parameter(torch.randn(1, 1, width))
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))
        self.head = nn.Linear(width, TOKENS, bias=False)
        self.head.weight, self.reentrant, self.reuse = self.table.weight, reentrant, reuse

    def forward(self, tokens):
        x = torch.cat([self.token.expand(len(tokens), -1, -1), self.table(tokens)], 1)
        for block in [*self.blocks, *self.blocks[: self.reuse]]:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x[:, :-1])


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.adapter = nn.Sequential(nn.Linear(base.in_features, 2, False), nn.Linear(2, base.out_features, False))

    def forward(self, x):
        return self.base(x) + self.adapter(x)


def with_lora(**options):
    net = Net(**options).requires_grad_(False)
    for block in net.blocks:
        block.up = Adapted(block.up)
    return net


def next_token(net, tokens):
    return F.cross_entropy(net(tokens).float().flatten(0, 1), tokens.flatten())


def texts(lengths=(4, 4, 4, 4, 2, 4, 4, 3, 4)):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(TOKENS, (length,), generator=generator) for length in lengths]


def shard(net, **options):
    for block in getattr(net, "blocks", None) or net.children():
        fully_shard(block, **options)
    return fully_shard(net, **options)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def flat(tensors):
    return torch.cat([whole(tensor).flatten().double() for tensor in tensors])


def trainable(net):
    return [parameter for parameter in net.parameters() if parameter.requires_grad]


def clipped_mean(net, items, loss=next_token, clipping="flat", bound=BOUND):
    total = 0
    for item in items:
        net.zero_grad()
        loss(net, default_collate([item])).backward()
        parts = [torch.zeros_like(each) if each.grad is None else each.grad for each in trainable(net)]
        norm = flat(parts).norm()
        if clipping == "per_layer":
            total += flat(part * (bound / math.sqrt(len(parts)) / part.norm()).clamp(max=1) for part in parts)
        elif norm.isfinite():
            total += flat(parts) * (bound / (norm + 0.01 * bound) if clipping == "automatic" else min(bound / norm, 1))
    net.zero_grad()
    return total / len(items)


def noiseless(items):
    return {"noise_multiplier": 0, "max_grad_norm": BOUND, "delta": 1e-5, "expected_batch_size": len(items)}


def training(net, items, **settings):
    """Every item is in every draw, and by default there is no noise."""
    return PrivateTraining(net, DataLoader(items, batch_size=4), **noiseless(items) | settings)


def gradient(private, net, loss=next_token):
    next(iter(private)).backward(lambda batch: loss(net, batch))
    return flat(parameter.grad for parameter in trainable(net))


def assert_near(found, expected, tolerance=2e-5):
    error = float((found - expected).norm() / expected.norm())
    assert error <= tolerance, error


def assert_as_by_hand(net, items=None, loss=next_token, *, shard=shard, tolerance=2e-5, isolation=None, **settings):
    """Two steps, so that the second reads weights that the first has changed."""
    items, reference = items or texts(), copy.deepcopy(net)
    shard(net)
    optimizer, private = torch.optim.SGD(trainable(net), lr=0.02), training(net, items, **settings)
    for _ in range(2):
        reference.load_state_dict({name: whole(value) for name, value in net.state_dict().items()})
        expected = clipped_mean(reference, items, loss, settings.get("clipping", "flat"), private.max_grad_norm)
        assert_near(gradient(private, net, loss), expected, tolerance)
        optimizer.step()
    isolation = isolation or ("loop" if settings.get("method") == "loop" else "traced")
    assert private.report().isolation == isolation, private.explain()


class Task(L.LightningModule):
    def __init__(self, net=None, optimizer=torch.optim.SGD, **sharding):
        super().__init__()
        self.net, self.optimizer, self.sharding = net or Net(), optimizer, sharding

    def configure_model(self):
        if not isinstance(self.net.token, DTensor):
            shard(self.net, mesh=self.device_mesh["data_parallel"], **self.sharding)

    def training_step(self, batch):
        loss = next_token(self.net, batch)
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch):
        next_token(self.net, batch)

    def configure_optimizers(self):
        return self.optimizer(trainable(self), lr=0.02)


def sharded_trainer(*callbacks, single_file=False, **options):
    size = dist.get_world_size()
    strategy = ModelParallelStrategy(size, 1, save_distributed_checkpoint=not single_file)
    return trainer(*callbacks, **{"devices": size, "strategy": strategy} | options)
