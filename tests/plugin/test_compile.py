"""`compile=True`, and the listings that stand in for it by default, give the step that a plain replay gives."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from lightning_persample import PerSampleEngine, PrivateTraining
from lightning_persample.gradients.replay._replay import Replay
from lightning_persample.gradients.replay._routines import MOST_COMPILED
from tests.devices import DEVICE
from tests.plugin.parts import Counter, Net, by_hand, loader, noiseless, pad, private, rows, trainer, weights

STAND_IN = DEVICE != "cpu" and torch.version.cuda is None
needs_a_compiler = pytest.mark.skipif(STAND_IN, reason="torch.compile does not know the stand-in device.")
pytestmark = pytest.mark.filterwarnings("error:The step runs uncompiled")


@pytest.fixture
def compiled(monkeypatch, request):
    """The calls of each compiled function. Unless the test asks for it, the slow generation of code is left out."""
    calls, real = [], torch.compile

    def compile(function, *, options=None, **settings):
        if options is None:
            return real(function, **settings)
        calls.append(0)
        how = {"options": options} if getattr(request, "param", None) == "inductor" else {"backend": "aot_eager"}
        whole = function if STAND_IN else real(function, **how, **settings)
        return partial(counted, len(calls) - 1, whole)

    def counted(number, whole, *tensors):
        results = whole(*tensors)
        calls[number] += 1
        return results

    monkeypatch.setattr(torch, "compile", compile)
    return calls


def trained(data, *, model=Net, collate=None, steps=6, **options):
    torch.manual_seed(0)
    settings = dict(noise_multiplier=0.0, seed=1, expected_batch_size=6) | options
    trainer(private(**settings), max_steps=steps).fit(
        net := model(), loader(data, collate_fn=collate, batch_size=settings["expected_batch_size"])
    )
    return weights(net)


class Deeper(Net):
    """Layers of one shape are stacked, and a filled stack has to be cut."""

    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(6, 6), nn.ELU(inplace=True), nn.LayerNorm(6), nn.Linear(6, 6)))


class Text(Deeper):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(30, 4)

    def forward(self, ids):
        real = (ids != 0)[..., None]
        return self.head((self.body(self.table(ids)) * real).sum(1) / real.sum(1))


def texts(*lengths):
    return [(torch.arange(length) % 29 + 1, length % 3) for length in lengths]


@pytest.mark.slow
@needs_a_compiler
@pytest.mark.parametrize("compiled", ["inductor"], indirect=True)
def test_the_real_compiler_gives_the_same_step(compiled):
    data, options = texts(3, 5, 9, 2, 14, 7), dict(model=Text, collate=pad, steps=3)
    torch.testing.assert_close(trained(data, compile=True, **options), trained(data, method="loop", **options))
    assert compiled == [2]


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "cpu", reason="On a GPU, ordinary training ends the process too.")
@pytest.mark.parametrize(("token", "label"), [(30, 0), (-1, 0), (1, 3)])
def test_an_index_out_of_range_is_kept_from_compiled_code(token, label, compiled):
    model, data = Text(), TensorDataset(torch.ones(8, 5).long(), torch.ones(8).long())
    settings = dict(noise_multiplier=1.0, max_grad_norm=1.0, delta=1e-5, compile=True)
    private = PrivateTraining(model, loader(data, batch_size=8), **settings)
    for _ in range(2):
        next(iter(private)).backward(model.loss)
    data.tensors[0][3, 2], data.tensors[1][3] = token, label
    with pytest.raises(IndexError):
        next(iter(private)).backward(model.loss)
    assert compiled[0] >= 2  # It returned from the bad batch too.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "options"),
    [
        (rows(), dict(clipping="per_layer")),
        (texts(3, 20, 7, 18, 2, 25, 5, 3), dict(collate=pad, model=Text)),
        (rows(), dict(group_by=[0, 0, 1, 1, 2, 2, 3, 3, 4, 5, 6, 7])),
        (rows(24), dict(bands=2, noise_multiplier=0.01)),
    ],
    ids=["per layer", "ragged", "groups", "bands"],
)
def test_compiling_changes_no_step(data, options, compiled):
    options = dict(model=Deeper) | options
    found = trained(data, compile=True, **options)
    assert sum(compiled) >= 4
    cell = 1e-4 if "bands" in options else 1e-5  # Rounding may move a noisy sum into the next cell of the grid.
    torch.testing.assert_close(found, trained(data, method="loop", **options), atol=cell, rtol=1e-5)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_sample_that_is_not_finite_adds_nothing_and_spoils_no_other(compile, compiled):
    x, y = rows().tensors
    x[-1] = torch.inf  # The rows that fill a micro-batch repeat this one.
    data = TensorDataset(x, y)
    options = dict(model=Deeper, expected_batch_size=11)
    torch.testing.assert_close(trained(data, compile=compile, **options), trained(data, method="loop", **options))


@pytest.mark.slow
@needs_a_compiler
@pytest.mark.parametrize("whole", [False, True])
def test_it_follows_the_model(whole, compiled):
    model, data = Net(), rows()
    expected = by_hand(model, data, 0.5, steps=3)
    if not whole:
        model.body = torch.compile(model.body, backend="aot_eager")
    trainer(noiseless(data), max_steps=3).fit(torch.compile(model, backend="eager") if whole else model, loader(data))
    torch.testing.assert_close(weights(model), expected)
    assert compiled == [2]
    trainer(noiseless(data, compile=False), max_steps=3).fit(model, loader(data))
    assert compiled == [2]


@pytest.mark.slow
def test_draws_of_any_size_take_two_shapes(compiled):
    trained(rows(200), compile=True, expected_batch_size=30, steps=60, seed=None)
    assert len(compiled) == 2 and sum(compiled) >= 58


@pytest.mark.slow
def test_a_number_that_keeps_changing_is_never_stale_and_compiles_only_so_often(compiled, monkeypatch):
    class Annealed(Net):
        def training_step(self, batch):
            return self.loss(batch) / (1.0 + self.global_step // 2)

    monkeypatch.setattr("lightning_persample.gradients.replay._routines.MOST_COMPILED", most := MOST_COMPILED // 8)
    options = dict(model=Annealed, expected_batch_size=12, max_grad_norm=100.0, steps=8)
    with pytest.warns(UserWarning, match="keep that in a buffer"):
        found = trained(rows(), compile=True, **options)
    assert len(compiled) == most
    torch.testing.assert_close(found, trained(rows(), method="loop", **options))


@pytest.mark.slow
def test_with_no_compiler_it_says_so_once_and_trains():
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        found = trained(rows(), compile=True)
    assert sum("runs uncompiled" in str(each.message) for each in said) == (DEVICE == "cpu" or not torch.version.cuda)
    torch.testing.assert_close(found, trained(rows(), method="loop"))


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_constants_and_weights_keep_their_places_when_a_step_is_recorded_anew(compile, compiled):
    class Weighted(Counter):
        def training_step(self, batch):
            if self.global_step % 4 == 3:
                self.last_seen = self.global_step
            errors = batch[0] * self.weight - 1
            return (errors.square() * torch.tensor([1.0, 2.0, 3.0, 4.0], device=self.device)).mean()

    options = dict(model=partial(Weighted, 4), expected_batch_size=12)
    torch.testing.assert_close(trained(rows(), compile=compile, **options), trained(rows(), method="loop", **options))


def test_a_listing_keeps_a_block_in_float32_under_autocast():
    model, samples = nn.Linear(4, 3).to(DEVICE), list(torch.randn(6, 4, device=DEVICE))

    def loss(x):
        with torch.autocast(DEVICE, enabled=False):
            return model(x).square().mean()

    engine = PerSampleEngine(model, loss)
    with torch.autocast(DEVICE, torch.bfloat16):
        first, _, third = (engine(samples).norms() for _ in range(3))
    torch.testing.assert_close(third, first)


def test_a_wrong_value_is_named():
    with pytest.raises(TypeError, match="compile must be True, False or None"):
        private(compile="max-autotune")


def test_by_default_a_program_that_returns_is_not_interpreted_again(monkeypatch):
    interpreted, call = [], Replay._call
    monkeypatch.setattr(Replay, "_call", lambda *args: interpreted.append(private.steps) or call(*args))
    model = nn.Sequential(nn.Linear(4, 1), nn.Dropout(0.5)).to(DEVICE)
    settings = dict(noise_multiplier=0.0, max_grad_norm=100.0, delta=1e-5)
    private, kept = PrivateTraining(model, loader(torch.ones(64, 4), batch_size=64), **settings), set()
    for _ in range(8):
        next(iter(private)).backward(lambda x: F.relu(model(x).sum() + 100))
        kept.add(round(32 * float(model[0].bias.grad)))
    assert set(interpreted) == {0, 1}
    assert len(kept) > 2 and min(kept) > 12 and max(kept) < 52  # Each sample has its own mask, in each step.
