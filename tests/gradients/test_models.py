"""The engine is exact on models as they come, and stays on the graph method."""

import random
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from lightning_persample.gradients.replay._folded import FOLDED
from tests.devices import DEVICE
from tests.gradients.architectures import ARCHITECTURES, EXPERTS, TEXT, built
from tests.gradients.cases import CASES, Case, Net, language_model, parameter
from tests.gradients.oracle import assert_matches, engine_for, truth

ALL = CASES | ARCHITECTURES
ON_THE_LOOP = {"mixtral"}  # Its eager experts read into Python which tokens each of them has.
PARTLY_FLOAT32 = 1e-6  # transformers computes some parts in float32 whatever the model's type.

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("name", ALL)
def test_matches_batches_of_one(name):
    case = ALL[name]()
    engine = engine_for(case)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        grads = engine(case.samples)
    assert grads.method == ("loop" if name in ON_THE_LOOP else "graph"), engine.explain()
    assert sum("slower loop" in str(warning.message) for warning in caught) == (name in ON_THE_LOOP)
    assert all(p.grad is None for p in case.model.parameters())
    assert_matches(grads, truth(case), PARTLY_FLOAT32)
    # Another size, and other lengths, from the programs of the first batch.
    later = [case.samples[i] for i in (4, 0, 3, 5, 0)]
    assert_matches(engine(later), truth(case, later), PARTLY_FLOAT32)


@pytest.mark.parametrize("name", ["class_token", "gpt2_tied_and_padded", "reentrant_activation_checkpointing"])
def test_the_loop_matches_batches_of_one(name):
    case = ALL[name]()
    grads = engine_for(case, method="loop")(case.samples)
    assert grads.method == "loop"
    assert_matches(grads, truth(case))


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "cpu", reason="on CUDA, this product takes only bfloat16")
def test_experts_behind_a_grouped_product():
    torch.set_default_dtype(torch.float32)
    case = language_model(built(hf.AutoModelForCausalLM, "mixtral", **TEXT, **EXPERTS, num_local_experts=4))
    engine = engine_for(case, method="graph")
    assert_matches(engine(case.samples), truth(case), 1e-4)


@pytest.mark.slow
def test_many_samples_that_are_routed_in_many_ways():
    case = ALL["routed_experts"]()
    case.samples = [(torch.randn(4, 5), i % 3) for i in range(24)]
    assert_matches(engine_for(case, method="graph")(case.samples), truth(case))


def rarer_operations():
    def forward(m, x, ids):
        rows = torch.addmv(m.offset, x.flatten(0, 1), m.vector).view(len(x), 4, 1)
        x = torch.addcmul(x, m.left, x) + m.table.index_select(0, ids.flatten()).view(x.shape)
        x = torch.where(x > 0, x, m.fill) + (m.gain * x - (m.centre - x) / 2) + m.top / (2 + x.square()) + rows
        x = torch.addmm(m.bias, m.matrix, x.flatten(0, 1).T, alpha=2, beta=3).T.reshape(x.shape) + (m.shift + x)
        steps = x.transpose(0, 1)
        x = torch.baddbmm(m.step_bias, steps, m.by_step) + torch.baddbmm(steps.mT, m.by_step, steps.mT).mT
        x = x + torch.bmm(m.by_step, steps.mT).mT
        return (m.matrix @ x.flatten(0, 1).T).T.reshape(x.shape).tanh().mean(0)

    shapes = dict(offset=(1,), table=(7, 5), bias=(5, 1), matrix=(5, 5), by_step=(4, 5, 5), step_bias=(4, 1, 5))
    shapes |= dict.fromkeys(("vector", "left", "fill", "gain", "centre", "top", "shift"), (5,))
    model = Net(forward, **{name: nn.Parameter(0.2 * torch.randn(shape)) for name, shape in shapes.items()})
    samples = [(torch.randn(4, 5), torch.randint(7, (4,)), i % 3) for i in range(5)]
    return Case(model, lambda batch: F.cross_entropy(model(*batch[:2]), batch[2]), samples)


def fused_on_cuda():
    def forward(m, x):
        return m.gru(m.lstm(m.norm(x))[0])[0][:, -1]

    lstm, gru = nn.LSTM(5, 4, batch_first=True), nn.GRU(4, 3, batch_first=True)
    model = Net(forward, norm=nn.RMSNorm(5), lstm=lstm, gru=gru)
    samples = [(torch.randn(4, 5), i % 3) for i in range(5)]
    return Case(model, lambda batch: F.cross_entropy(model(batch[0]), batch[1]), samples)


WITNESSES = [
    rarer_operations,
    fused_on_cuda,
    *map(ALL.get, ("class_token", "convolutions_channels_last", "embedding_with_padding_and_repeats")),
    *map(ALL.get, ("embedding_bag_with_repeats", "bilinear_and_einsum", "parameters_written_into_the_input")),
    *map(ALL.get, ("learned_queries", "in_place_residual_with_eval_batch_norm", "layer_called_twice")),
]


@pytest.mark.parametrize("folded", [True, False])
@pytest.mark.parametrize("build", WITNESSES)
def test_folded_kernels_are_exact_and_so_is_vmap_without_them(build, folded, monkeypatch):
    for op in [] if folded else [op for op in FOLDED if op is not torch.ops.aten.as_strided.default]:
        monkeypatch.delitem(FOLDED, op)
    case = build()
    assert_matches(engine_for(case, method="graph")(case.samples), truth(case))


def random_case(rng):
    """Layers from [B, T, D] to [B, T, D], some used twice or frozen, under a random loss."""
    width, length, count = rng.choice([2, 4, 6, 32]), rng.randint(1, 6), rng.randint(2, 7)

    def channels(layer):
        return Net(lambda m, x: m.layer(x.mT).mT, layer=layer)

    def sequence_first(layer):
        return Net(lambda m, x: m.layer(x.transpose(0, 1).contiguous()).transpose(0, 1), layer=layer)

    makers = [
        lambda: nn.Linear(width, width, bias=rng.random() < 0.7),
        lambda: sequence_first(nn.Linear(width, width)),
        lambda: nn.LayerNorm(width, eps=0.1),
        lambda: nn.RMSNorm(width, eps=0.1),
        lambda: channels(nn.GroupNorm(rng.choice([1, 2]), width + 0, eps=0.1)) if width > 2 else nn.PReLU(),
        lambda: channels(
            nn.Conv1d(width, width, 3, padding="same", dilation=rng.randint(1, 2), groups=rng.choice([1, 2]))
        ),
        lambda: channels(nn.ConvTranspose1d(width, width, 3, padding=1)),
        lambda: Net(
            lambda m, x: m.rnn(x)[0], rnn=rng.choice([nn.GRU, nn.LSTM, nn.RNN])(width, width, batch_first=True)
        ),
        lambda: Net(lambda m, x: m.mix(x, x, x)[0], mix=nn.MultiheadAttention(width, 2, batch_first=True)),
        lambda: Net(lambda m, x: x * m.gain + m.places[:length], gain=parameter(width), places=parameter(8, width)),
        lambda: Net(lambda m, x: m.inner(x).tanh() @ m.inner.weight, inner=nn.Linear(width, 3)),
        lambda: Net(lambda m, x: x + m.table(torch.arange(length)), table=nn.Embedding(8, width)),
        lambda: Net(lambda m, x: x @ (m.down @ m.up).tanh(), down=parameter(width, 2), up=parameter(2, width)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(width, width)),
    ]
    layers = [rng.choice(makers)() for _ in range(rng.randint(1, 4))]
    layers += rng.sample(layers, rng.randint(0, 1))
    rng.shuffle(layers)
    table = nn.Embedding(9, width, padding_idx=rng.choice([None, 0]))

    def forward(m, ids):
        x = m.table(ids)
        for layer in m.layers:
            x = x + layer(x).tanh()
        return x @ m.table.weight.T

    model = Net(forward, table=table, layers=nn.ModuleList(layers))
    for p in model.parameters():
        p.requires_grad_(p is table.weight or rng.random() < 0.85)
    loss = rng.choice(
        [
            lambda out, y: F.cross_entropy(out.flatten(0, 1), y.flatten(), ignore_index=1),
            lambda out, y: F.cross_entropy(out.transpose(0, 1).flatten(0, 1), y.T.flatten(), ignore_index=1),
            lambda out, y: F.cross_entropy(out.mT, y, weight=torch.arange(1.0, 10)),
            lambda out, y: F.cross_entropy(out.mean(1), y[:, 0], reduction="sum", label_smoothing=0.1),
            lambda out, y: F.cross_entropy(out[:, -1], y[:, 0], reduction="none"),
            lambda out, y: F.mse_loss(out[..., 0], y.double()) + 0.1 * table.weight.norm(),
            lambda out, y: out.mean(),
        ]
    )
    samples = [(torch.randint(9, (length,)), torch.randint(9, (length,))) for _ in range(count)]
    return Case(model, lambda batch: loss(model(batch[0]), batch[1]), samples)


@pytest.mark.filterwarnings("ignore:The class weights")
@pytest.mark.parametrize("seed", range(60))
def test_random_compositions(seed):
    torch.manual_seed(seed)
    case = random_case(random.Random(seed))
    assert_matches(engine_for(case, method="graph")(case.samples), truth(case), 1e-8)
