"""Ways in which a GPU's kernels differ from a CPU's, each of which once broke a private fit."""

import copy
import ctypes
import gc
import warnings

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, default_collate

from lightning_persample import PerSampleEngine, PrivacyError
from lightning_persample.gradients.forms import _products
from tests import standin
from tests.device.fits import Task, fit, private, table
from tests.devices import needs_a_device, needs_the_standin

pytestmark = [needs_a_device, pytest.mark.filterwarnings("ignore")]

METHODS = ["auto", "loop"]


def flat(tensors):
    return torch.cat([tensor.detach().flatten().cpu().double() for tensor in tensors])


def clipped_sum(task, items, **settings):
    """That of one noiseless step in which every item is drawn, and the callback."""
    twin, dp = copy.deepcopy(task), private(noise_multiplier=0.0, **settings)
    sums = []
    keep = L.pytorch.callbacks.LambdaCallback(
        on_before_optimizer_step=lambda *_: sums.append(len(items) * flat(p.grad for p in twin.parameters()))
    )
    fit(twin, DataLoader(items, len(items)), dp, keep, max_steps=1)
    return sums[0], dp


# Writes that no version counter shows


def with_an_average(width):
    """A large model's writes are watched, and a small one is copied back."""
    net = nn.ModuleDict({"model": nn.Linear(5, 3), "average": nn.Linear(5, 3), "more": nn.Embedding(width, width)})
    net.average.requires_grad_(False), net.more.requires_grad_(False)
    return net


@pytest.mark.parametrize("width", [1, 1500])
@pytest.mark.parametrize("method", METHODS)
def test_a_foreach_average_of_the_weights_is_updated_once_a_step(method, width):
    def loss(net, batch):
        average, weights = ([p.data for p in net[name].parameters()] for name in ("average", "model"))
        torch._foreach_lerp_(average, weights, 0.5)
        return F.cross_entropy(net.model(batch[0]), batch[1])

    net = with_an_average(width)
    gap = flat(net.average.parameters()) - flat(net.model.parameters())
    fit(Task(net, loss, lr=0.0), table(5), private(method=method), max_steps=3)
    torch.testing.assert_close(
        flat(net.average.parameters()) - flat(net.model.parameters()), gap / 8, atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("width", [1, 1500])
@pytest.mark.parametrize("method", METHODS)
def test_a_foreach_write_of_the_batch_mean_into_a_parameter_is_refused_and_undone(method, width):
    def loss(net, batch):
        torch._foreach_copy_([net.average.bias.data], [batch[0].mean(0)[:3]])
        return F.cross_entropy(net.model(batch[0]), batch[1])

    net = with_an_average(width)
    before = net.average.bias.clone()
    with pytest.raises(PrivacyError, match=r"average\.bias.*depends on the data"):
        fit(Task(net, loss), table(5), private(method=method))
    assert torch.equal(net.average.bias.cpu(), before)


# Kernels that torch does not see


@needs_the_standin
@pytest.mark.parametrize("make", [torch.empty, torch.zeros])
def test_a_maximum_over_the_batch_behind_a_pybind_kernel_keeps_the_bound(make):
    def loss(net, batch):
        source, copied = batch[0].contiguous(), make(batch[0].shape, device="cuda")
        with torch._C.DisableTorchFunction():
            ctypes.memmove(copied.data_ptr(), source.data_ptr(), source.nbytes)
        return F.cross_entropy(net(batch[0] / (1 + copied.abs().max())), batch[1])

    task, items = Task(nn.Linear(5, 3), loss), [(torch.ones(5), 0)] * 15
    usual, _ = clipped_sum(task, items)
    with_outlier, dp = clipped_sum(task, [*items, (torch.full((5,), 1e4), 1)])
    assert dp.report().method == "loop"
    assert 0.5 < (with_outlier - usual).norm() <= 1 + 1e-4


# Memory


class Decoder(nn.Module):
    """Narrow and deep, so that nearly all of its memory is activations."""

    def __init__(self, width=32):
        super().__init__()
        self.table, self.head = nn.Embedding(500, width), nn.Linear(width, 500)
        block = nn.TransformerEncoderLayer(width, 2, 4 * width, 0.0, batch_first=True, norm_first=True)
        self.blocks = nn.Sequential(*(copy.deepcopy(block) for _ in range(2)))

    def forward(self, ids):
        """A mean over the batch's tokens, which makes the first step look for samples that affect each other."""
        return F.cross_entropy(self.head(self.blocks(self.table(ids))).flatten(0, 1), ids.flatten(), ignore_index=0)


def peaks_by_step(task, loader, *callbacks, **options):
    """The most bytes that tensors hold before the end of each step, from the allocator's own events."""

    def mark(*_):
        with torch.profiler.record_function("end of a step"):
            pass

    gc.collect()  # What earlier fits have left would count against this one's.
    marking = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=mark)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        fit(task, loader, *callbacks, marking, **options)
    held, peaks = 0, [0]
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            held += event.nbytes()
            peaks[-1] = max(peaks[-1], held)
        elif event.name() == "end of a step":
            peaks.append(0)
    return peaks[:-1]


@pytest.mark.parametrize(("method", "count"), [("auto", 1), ("auto", 2), ("auto", 4), ("loop", 4)])
def test_the_first_step_needs_little_more_memory_than_later_ones(method, count):
    loader = DataLoader(list(torch.randint(500, (count, 256))), count)
    task = Task(Decoder(), lambda net, ids: net(ids))
    first, later = peaks_by_step(task, loader, private(method=method), precision="bf16-mixed", max_steps=2)
    assert first <= 1.1 * later


def test_a_recording_does_not_free_a_graph_that_is_older_than_it():
    layer, samples = nn.Linear(5, 5, bias=False).cuda(), list(torch.randn(3, 5))
    shared = layer.weight.tanh()
    detached = shared.detach()

    def loss(x):
        return (x.cuda() @ detached @ shared).square().mean()

    found = PerSampleEngine(layer, loss)(samples).materialize()["weight"]
    expected = [torch.autograd.grad(loss(x[None]), layer.weight, retain_graph=True)[0] for x in samples]
    torch.testing.assert_close(found, torch.stack(expected))


# TF32


@pytest.fixture
def tf32():
    """On for convolutions, as it is by default, and for products, as Lightning advises."""
    switch = standin.variable("tf32") if standin.library else ctypes.c_int64()
    before, torch.backends.cudnn.allow_tf32, switch.value = torch.backends.cudnn.allow_tf32, True, 1
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32, switch.value = before, 0


class Residual(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(2, width), nn.ReLU())

    def forward(self, x):
        return x + super().forward(x)


def resnet():
    blocks = (Residual(16) for _ in range(4))
    return nn.Sequential(nn.Conv2d(3, 16, 3), *blocks, nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 3))


def test_tf32_raises_no_alarm_and_moves_the_step_only_by_its_rounding(tf32):
    task, items = Task(resnet()), list(table(3, 6, 6, count=8).dataset)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found, dp = clipped_sum(task, items, max_grad_norm=0.1)
    assert dp.report().method == "graph"
    assert not [str(each.message) for each in caught if "sample" in str(each.message)]
    expected, exact = 0, task.double()
    for x, label in items:
        gradient = flat(
            torch.autograd.grad(exact.training_step(default_collate([(x.double(), label)])), exact.parameters())
        )
        expected += gradient * min(1, 0.1 / gradient.norm())
    assert 1e-5 < (found - expected).norm() / expected.norm() < 0.1


def test_norms_and_sums_keep_float32_under_tf32(tf32):
    net = resnet().cuda()
    engine = PerSampleEngine(net, lambda batch: F.cross_entropy(net(batch[0].cuda()), batch[1].cuda()), method="graph")
    gradients = engine(list(table(3, 6, 6, count=5).dataset))
    for own in torch.eye(5, device="cuda"):
        assert abs(flat(gradients.weighted_sum(own / gradients.norms()).values()).norm() - 1) < 1e-5


# Older GPUs


class BeforeAmpere(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._overloadname.startswith("dtype") and "mm" in func._opname and args[-2].dtype == torch.bfloat16:
            raise AssertionError("cuBLAS has no such product below compute capability 8.0.")
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("rows", [4, 600])
def test_bfloat16_below_compute_capability_8(rows, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 5))
    monkeypatch.setattr(_products, "_gpu_has_bfloat16", _products._gpu_has_bfloat16.__wrapped__)  # Without its cache.
    net = nn.Linear(256, 256).cuda()

    def loss(x):
        with torch.autocast("cuda", torch.bfloat16):
            return net(x.cuda()).float().square().mean()

    with BeforeAmpere():
        gradients = PerSampleEngine(net, loss, method="graph")(list(torch.randn(5, rows, 256)))
        clipped = gradients.weighted_sum(torch.eye(5, device="cuda")[0] / gradients.norms())
    assert 0.99 < flat(clipped.values()).norm() <= 1 + 1e-4
