"""A program is never stale, whatever has changed since it was recorded, and equal layers are exact in one stack."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from tests.gradients.cases import Case, Net, parameter
from tests.gradients.oracle import assert_matches, engine_for, truth

pytestmark = pytest.mark.usefixtures("float64")


def case_of(model, *shape):
    samples = [(torch.randn(shape), i % 3) for i in range(5)]
    return Case(model, lambda batch: F.cross_entropy(model(batch[0]), batch[1]), samples)


def pooled(x):
    return x.tanh().flatten(1)[:, :3]


# Each takes `k`, which changes from call to call and leaves the wiring as it is.
CHANGES = {
    "slice": lambda m, x, k: x @ m.wide[:, k : k + 4],
    "selected matrix": lambda m, x, k: x @ m.several[k],
    "transposed axes": lambda m, x, k: x @ m.several[0].transpose(0, k % 2),
    "parameter": lambda m, x, k: (x @ m.layers[k].weight).tanh() @ m.layers[1 - k % 2].weight,
    "factor": lambda m, x, k: torch.add(torch.add(x, m.layers[0].bias, alpha=k + 1), m.layers[1].bias, alpha=2),
    "number of axes": lambda m, x, k: x.reshape(len(x), *[(3,), (1, 3), (3, 1)][k], 4) * m.layers[0].bias,
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_same_wiring_with_other_arguments(name):
    layers, now = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), [0]
    parts = {"wide": parameter(4, 8), "several": parameter(3, 4, 4), "layers": layers}
    case = case_of(Net(lambda m, x: pooled(CHANGES[name](m, x, now[0])), **parts), 3, 4)
    engine = engine_for(case, method="graph")
    for now[0] in 0, 0, 1, 2, 0, 1:
        assert_matches(engine(case.samples), truth(case))


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("rows", [1, 2])
def test_equal_layers_and_repeated_layers(rows, batch_first):
    def forward(m, x):
        x = x if batch_first else x.transpose(0, 1).contiguous()
        for block in m.blocks:
            x = m.again(x + block(x).tanh())
        return pooled(x if batch_first else x.transpose(0, 1))

    blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6)) for _ in range(5))
    blocks[2][1].weight.requires_grad_(False)
    case = case_of(Net(forward, blocks=blocks, again=nn.Linear(6, 6)), rows, 6)
    engine = engine_for(case, method="graph")
    for samples in case.samples, case.samples[:3], case.samples:
        assert_matches(engine(samples), truth(case, samples))


def test_one_of_several_equal_layers_loses_its_digits():
    torch.set_default_dtype(torch.float32)
    signs = torch.tensor([[1e4], [-1e4]])

    def forward(m, x):
        return (m.a(x[:, :1] + 1e-3 * x) * signs.to(x.device)).sum(1)[:, :3] + pooled(m.b(x)) + pooled(m.c(x))

    model = Net(forward, **{name: nn.Linear(32, 32, bias=False) for name in "abc"})
    case = case_of(model, 2, 32)
    case.loss_fn = Case(model, lambda batch: model(batch[0]).sum(1), []).loss_fn
    assert_matches(engine_for(case, method="graph")(case.samples), truth(case), 1e-3)


def test_ctc_with_its_lengths_in_tensors_takes_the_loop():
    def collate(samples):
        frames, labels = zip(*samples, strict=True)
        lengths = [torch.tensor([*map(len, each)]) for each in (frames, labels)]
        return pad_sequence(frames), pad_sequence(labels, batch_first=True), *lengths

    model = nn.Linear(6, 5)
    samples = [(torch.randn(8 + i, 6), torch.randint(1, 5, (2 + i % 2,))) for i in range(5)]
    case = Case(model, lambda batch: F.ctc_loss(model(batch[0]).log_softmax(-1), *batch[1:]), samples, collate)
    if not model.weight.is_cpu:
        pytest.skip("the stand-in has no CTC kernel for lengths on the device")
    with pytest.warns(UserWarning, match="ctc_loss reads the sample's lengths"):
        grads = engine_for(case)(samples)
    assert grads.method == "loop"
    assert_matches(grads, truth(case))
