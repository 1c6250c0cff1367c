"""A sharded step on one rank, which makes every collective that several do. Those are in tests/distributed."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from lightning_persample import PrivateTraining
from lightning_persample.distributed._gathered import Gathered
from lightning_persample.distributed._sharded_sum import ShardedSum
from tests import standin
from tests.devices import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore")

BOUND, METHODS = 0.1, ["auto", "loop"]


@pytest.fixture
def shard():
    if standin.library:
        import torch.testing._internal.distributed.fake_pg  # noqa: F401
    backend = "fake" if standin.library else "gloo" if DEVICE == "cpu" else "nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh(DEVICE, (1,))
    yield lambda net: [fully_shard(module, mesh=mesh) for module in (*net.blocks, net)]
    dist.destroy_process_group()


class Net(nn.Module):
    """The outermost unit is the largest, and is read first and last."""

    def __init__(self, blocks, order):
        super().__init__()
        self.table, self.blocks, self.order = nn.Embedding(200, 4), nn.ModuleList(blocks), order

    def forward(self, ids):
        x = self.table(ids.to(DEVICE))
        for index in self.order:
            x = self.blocks[index](x).tanh()
        return (x @ self.table.weight.T).logsumexp(-1).mean()


def steps_as_by_hand(net, shard, method):
    items, total = list(torch.arange(12).view(4, 3)), 0
    for item in items:
        gradient = torch.cat([each.flatten() for each in torch.autograd.grad(net(item[None]), net.parameters())])
        total += gradient * min(1, BOUND / gradient.norm()) / len(items)
    shard(net)
    settings = dict(noise_multiplier=0, max_grad_norm=BOUND, delta=1e-5, method=method)
    private = PrivateTraining(net, DataLoader(items, 4), **settings)
    while True:
        net.zero_grad()
        next(iter(private)).backward(net)
        found = torch.cat([parameter.grad.to_local().flatten() for parameter in net.parameters()])
        assert (found - total).norm() < 1e-4 * total.norm()
        assert private.report().method == method.replace("auto", "graph")
        yield


@pytest.mark.parametrize("order", [range(6), [0, 1, 2, 3, 4, 5, 0, 1, 2]], ids=["each once", "some twice"])
@pytest.mark.parametrize("method", METHODS)
def test_each_unit_is_on_its_way_before_it_is_read(method, order, shard, monkeypatch):
    steps = steps_as_by_hand(Net([nn.Linear(4, 4) for _ in range(6)], order).to(DEVICE), shard, method)
    reading, gathers, late, read, start = [], [], [], Gathered.read, Gathered.start

    def note_start(self, unit, keep):
        gathers.append(unit)
        late.extend([unit] if unit == reading[-1] else [])
        start(self, unit, keep)

    monkeypatch.setattr(Gathered, "read", lambda self, unit: reading.append(unit) or read(self, unit))
    monkeypatch.setattr(Gathered, "start", note_start)
    for _ in range(3):
        reading.clear(), gathers.clear(), late.clear()
        next(steps)
    outermost = reading[0]
    assert late == [outermost] and gathers.count(outermost) == 1
    assert 6 < len(gathers) <= 2 * len(order) * (1 if method == "auto" else 9)


def test_a_micro_batch_that_a_branch_splits_is_sent_once(shard, monkeypatch):
    class Branching(Net):
        def forward(self, ids):
            return super().forward(ids) * (2 if ids[0, 0] % 2 else -1)

    sent, send = [], ShardedSum.reduce_bucket
    monkeypatch.setattr(ShardedSum, "reduce_bucket", lambda self, *args: sent.append(args[0]) or send(self, *args))
    next(steps_as_by_hand(Branching([nn.Linear(4, 4)], [0]).to(DEVICE), shard, "auto"))
    assert sorted(sent) == [0, 1]


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(4, 4, batch_first=True)

    def forward(self, x):
        self.layer.flatten_parameters()
        return self.layer(x)[0]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("method", METHODS)
def test_a_recurrent_layer_is_not_asked_for_its_address(method, kind, shard, monkeypatch):
    def shard_under_cudnn(net):
        shard(net)
        monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda x: x.is_cuda and torch.backends.cudnn.enabled)

    steps = steps_as_by_hand(Net([Recurrent(kind)], [0]).to(DEVICE), shard_under_cudnn, method)
    next(steps), next(steps)
