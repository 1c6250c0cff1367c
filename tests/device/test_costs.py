"""What a steady private step asks of a device: launches, waits and float32 products. Nothing here is timed."""

import copy

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from benchmarks import workloads
from lightning_persample import PerSampleEngine
from tests import standin
from tests.device.fits import Task, fit, private, table
from tests.devices import needs_a_device, needs_the_standin

pytestmark = [needs_a_device, pytest.mark.filterwarnings("ignore")]


def counts(task, loader, *callbacks, **options):
    """The launches and waits of the cheapest step."""
    marks = []

    def note(*_):
        marks.append([standin.variable(name).value for name in ("launches", "waits")])

    noting = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=note)
    fit(copy.deepcopy(task), loader, *callbacks, noting, max_steps=5, **options)
    return torch.tensor(marks).diff(dim=0).amin(0).tolist()


def deep():
    task = Task(workloads.deep(), lambda net, batch: workloads.loss(net(batch[0]), batch[1]))
    return task, DataLoader(list(zip(*workloads.phrases(4), strict=True)), batch_size=4)


def recurrent(layer):
    task = Task(layer(5, 3, batch_first=True), lambda net, batch: F.cross_entropy(net(batch[0])[0][:, -1], batch[1]))
    return task, table(20, 5)


@needs_the_standin
@pytest.mark.parametrize(
    ("build", "precision"),
    [(deep, "bf16-mixed"), (lambda: recurrent(nn.LSTM), "32-true"), (lambda: recurrent(nn.GRU), "32-true")],
    ids=["deep", "lstm", "gru"],
)
def test_launches_and_waits(build, precision):
    task, loader = build()
    launches, waits = counts(task, loader, precision=precision)
    our_launches, our_waits = counts(task, loader, private(), precision=precision)
    assert our_launches <= 1.3 * launches
    assert our_waits <= waits + 1


@needs_the_standin
@pytest.mark.parametrize("scale", [0.0, 1e-9])
def test_a_layer_with_too_little_gradient_to_check_costs_no_wait(scale):
    def loss(net, batch):
        return F.cross_entropy(net[0](batch[0]) + scale * net[1](batch[0]), batch[1])

    task = Task(nn.ModuleList([nn.Linear(5, 3), nn.Linear(5, 3)]), loss)
    assert counts(task, table(5), private())[1] <= counts(task, table(5))[1] + 1


class Float32Products(TorchDispatchMode):
    """Counts the multiply-adds of matrix products and convolutions, in plain float32 and otherwise."""

    def __init__(self):
        super().__init__()
        self.plain = self.fast = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name, work = func._opname.rstrip("_"), 0
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            operand = args[name.startswith(("add", "badd"))]
            work = result.numel() * operand.shape[-1]
        elif name == "convolution_backward":
            operand, work = args[0], args[0].numel() * args[2][0].numel()
        if work and operand.dtype == torch.float32 and not torch.backends.cuda.matmul.allow_tf32:
            self.plain += work
        else:
            self.fast += work
        return result


class Tokens(nn.Module):
    """A tied head, equal layers, a narrow layer whose gradient is dense, and convolutions of both forms."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1000, 128)
        self.layers = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128), nn.Linear(128, 8))
        self.convolutions = nn.Sequential(nn.Conv1d(8, 128, 3, padding=1), nn.Conv1d(128, 128, 3, padding=1))

    def forward(self, ids):
        return F.linear(self.convolutions(self.layers(self.table(ids)).mT).mT, self.table.weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("length", [32, 192])
def test_no_large_product_runs_in_plain_float32(length, dtype):
    model, samples = Tokens().cuda(), list(torch.randint(1000, (4, length)))

    def loss(ids):
        with torch.autocast("cuda", dtype):
            return 256 * workloads.loss(model(ids.cuda()), ids.cuda())

    engine = PerSampleEngine(model, loss, method="graph")
    engine(samples)
    with Float32Products() as products:
        engine(samples).weighted_sum(torch.rand(4))
    # What remains are products of a row of weights with dense gradients, which memory bounds and not arithmetic.
    assert products.plain < 0.01 * products.fast
