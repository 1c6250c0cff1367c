"""In half precision, what is added for a sample is no longer than its weight times its norm, rounding included."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_persample import PerSampleEngine
from lightning_persample.gradients.forms import _products
from tests.devices import DEVICE
from tests.gradients.cases import Net
from tests.gradients.oracle import flat

WIDTH, COUNT = 96, 6
HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True, params=["usual", "other hardware"])
def products(request, monkeypatch):
    """The other hardware is a CPU with AMX tiles, or CUDA under a torch whose half products have half results."""
    if request.param != "usual":
        monkeypatch.setattr(_products, "_cpu_has_tiles", lambda: True)
        monkeypatch.setattr(_products, "_has_float32_results", lambda: False)


def linear():
    return nn.Linear(WIDTH, WIDTH, bias=False)


MODELS = {
    "one layer": linear,
    "equal layers": lambda: Net(lambda m, x: m.a(x) + m.b(x.flip(-1)) + m.c(-x), a=linear(), b=linear(), c=linear()),
    "a layer used twice": lambda: Net(lambda m, x: m.a(x) + m.a(x.flip(-1)), a=linear()),
    "convolution": lambda: Net(lambda m, x: m.a(x.mT).mT, a=nn.Conv1d(WIDTH, WIDTH, 3, padding=1)),
}


def gradients(model, samples, dtype):
    """Each sample is an input and the gradient at the output, so the model rounds alike in any batch."""
    model.to(DEVICE)

    def loss(batch):
        with torch.autocast(DEVICE, dtype):
            return (model(batch[0].to(DEVICE)).float() * batch[1].to(DEVICE)).sum((1, 2))

    grads = PerSampleEngine(model, loss, method="graph")(samples)
    assert grads.method == "graph"
    return grads


def ordinary(rows, scale=1.0):
    return torch.randn(rows, WIDTH) / scale, torch.randn(rows, WIDTH) * scale


def cancelling(rows, nearness):
    """Nearly equal positions with opposite gradients: the norm is a small difference of large terms."""
    signs = torch.tensor([1.0, -1.0]).repeat(rows)[:rows, None]
    return torch.randn(WIDTH) + nearness * torch.randn(rows, WIDTH), signs * torch.randn(WIDTH)


def rounded_one_way(rows):
    """Every element is the same, so every rounding error has the same sign."""
    return torch.full((rows, WIDTH), 1.0), torch.full((rows, WIDTH), 1.0)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("rows", [1, 8, 600])
@pytest.mark.parametrize("name", MODELS)
def test_a_clipped_sample_is_within_the_bound(name, rows, dtype):
    samples = [ordinary(rows), ordinary(rows, 1e3), ordinary(rows, 1e-3), rounded_one_way(rows)]
    samples += [cancelling(rows, 0.05), cancelling(rows, 0.003)]
    grads = gradients(MODELS[name](), samples, dtype)
    # Float32 sums are not exact either, and on a CPU their rounding is not added to the norm.
    allowed = 1 + 1e-4
    for bound in 1.004, 1e-7:
        for own in torch.eye(COUNT, device=DEVICE):
            added = flat(grads.weighted_sum(own * bound / grads.norms()), 0).norm() / bound
            assert 0.99 <= added <= allowed


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("rows", [1, 8])
def test_an_outlier_does_not_change_what_the_others_add(rows, dtype):
    """One sample has tiny inputs and huge gradients, and the others the reverse."""
    samples = [ordinary(rows, 1e-4) for _ in range(COUNT - 1)] + [ordinary(rows, 1e4)]
    grads = gradients(linear(), samples, dtype)
    weights, last = 1 / grads.norms(), torch.eye(COUNT, device=DEVICE)[-1]
    everyone, others, outlier = (flat(grads.weighted_sum(weights * chosen), 0) for chosen in (1, 1 - last, last))
    assert (everyone - others - outlier).norm() < 1e-5


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("rows", [8, 600])
@pytest.mark.parametrize("name", MODELS)
def test_sums_have_float32_accuracy(name, rows, dtype):
    grads = gradients(MODELS[name](), [ordinary(rows) for _ in range(COUNT)], dtype)
    weights, each = torch.rand(COUNT, device=DEVICE), flat(grads.materialize())
    expected = weights.double() @ each
    assert (flat(grads.weighted_sum(weights), 0) - expected).norm() < 2e-5 * expected.norm()
    torch.testing.assert_close(grads.norms().double(), each.norm(dim=1), rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_the_norm_of_a_tied_head(dtype):
    """The table's rows have float32 gradients, and the head's factors are in half precision."""
    table = nn.Embedding(300, WIDTH)
    model = Net(lambda m, x: F.linear(m.table((9 * x[..., 0].abs()).long()), m.table.weight)[..., :WIDTH], table=table)
    grads = gradients(model, [ordinary(8) for _ in range(COUNT)], dtype)
    excess = grads.norms() / flat(grads.materialize()).norm(dim=1) - 1
    assert excess.min() > -1e-5 and excess.max() < 1e-3 and excess.max() - excess.min() < 2e-5


def test_a_tied_head_stays_factored_at_long_lengths():
    model = Net(lambda m, ids: F.linear(m.table(ids).tanh(), m.table.weight), table=nn.Embedding(2000, 128)).to(DEVICE)

    def loss(ids):
        return F.cross_entropy(model(ids.to(DEVICE)).flatten(0, 1), ids.flatten().to(DEVICE))

    engine, samples = PerSampleEngine(model, loss), list(torch.randint(2000, (3, 160)))
    norms = engine(samples).norms()
    assert "factored" in engine.explain() and "at a time" not in engine.explain()
    expected = [torch.autograd.grad(loss(ids[None]), model.table.weight)[0].norm() for ids in samples]
    torch.testing.assert_close(norms, torch.stack(expected), rtol=1e-4, atol=0)


def test_the_precision_that_the_user_chose_is_left_as_it_was():
    torch.set_float32_matmul_precision("high")
    try:
        before = torch.backends.cudnn.allow_tf32
        gradients(linear(), [ordinary(8) for _ in range(COUNT)], torch.bfloat16).weighted_sum(torch.ones(COUNT))
        assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == ("high", before)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", [None, *HALVES], ids=str)
def test_a_tied_head_that_is_multiplied_out_keeps_the_bound_where_its_uses_cancel(dtype):
    table = nn.Embedding(3000, 64).to(DEVICE)

    def loss(batch):
        ids, states, opposed = (part.to(DEVICE) for part in batch)
        with torch.autocast(table.weight.device.type, dtype, enabled=dtype is not None):
            head = F.linear(states, table.weight).float().gather(2, ids[..., None])
        return head.sum((1, 2)) - (table(ids) * states * opposed).sum((1, 2))

    engine = PerSampleEngine(table, loss)
    for shares in [-1.0, 0.3, 2.0], [-1.0, 0.9, 0.999]:
        samples = [(torch.randint(3000, (400,)), torch.randn(400, 64), torch.full((1, 1), each)) for each in shares]
        grads = engine(samples)
        for own in torch.eye(3, device=DEVICE):
            assert 0.99 <= flat(grads.weighted_sum(own / grads.norms()), 0).norm() <= 1 + 1e-4
        assert "dense" in engine.explain() and "rows" in engine.explain() and "at a time" not in engine.explain()


@pytest.mark.skipif(DEVICE != "cpu" or not torch.backends.mkldnn.is_available(), reason="needs oneDNN on a CPU")
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sizes", [(160, 2100), (2100, 160)])
def test_large_sums_keep_float32_whatever_precision_the_user_chose(sizes, dtype, monkeypatch):
    monkeypatch.setattr(_products, "_onednn_is_quicker", lambda: True)
    layer = nn.Linear(*sizes, bias=False)
    samples = [tuple(torch.randn(20, size).bfloat16().float() for size in sizes) for _ in range(COUNT)]

    def loss(batch):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            return (layer(batch[0]).float() * batch[1]).sum((1, 2))

    weights = torch.rand(COUNT)
    torch.set_float32_matmul_precision("medium")
    try:
        found = PerSampleEngine(layer, loss, method="graph")(samples).weighted_sum(weights)["weight"]
    finally:
        torch.set_float32_matmul_precision("highest")
    expected = sum(weight * out.double().T @ x.double() for weight, (x, out) in zip(weights, samples, strict=True))
    assert (found - expected).norm() < 2e-5 * expected.norm()
