import math
import random
import weakref

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_persample import fmodule
from lightning_persample.fmodule import FModule
from tests.fmodule.models import Awkward, Stack, flat


def test_vector_space_laws(float64):
    rng = random.Random(0)
    for _ in range(15):
        width, s, t = rng.randint(1, 5), rng.uniform(-3, 3), rng.uniform(-3, 3)
        a, b, c = (Awkward(width) for _ in range(3))
        for left, right in [
            (a + b, b + a),
            ((a + b) + c, a + (b + c)),
            (a + a.zeros_like(), a),
            (a + -a, a.zeros_like()),
            (a - b, a + -1 * b),
            (s * (a + b), a * s + b * s),
            ((s + t) * a, s * a + t * a),
            (s * (t * a), (s * t) * a),
            (a * s / s, a),
            (sum([a, b, c]), a + b + c),
            (fmodule.log(fmodule.exp(a)), a),
            (fmodule.from_vector(fmodule.to_vector(a), b), a),
        ]:
            assert_close(flat(left), flat(right))
        assert_close(flat(s * a - b), s * flat(a) - flat(b))
        assert_close(fmodule.to_vector(a), flat(a))
        assert_close(a.dot(b), flat(a) @ flat(b))
        assert_close(a.cos_sim(b), torch.cosine_similarity(flat(a), flat(b), dim=0))
        assert_close(flat(fmodule.normalize(a)), flat(a) / flat(a).norm())
        assert_close(flat(fmodule.average([a, b, c], [1, 0, 3])), (flat(a) + 3 * flat(c)) / 4)
        for p in (1, 2, 3, math.inf):
            assert_close(a.norm(p), flat(a).norm(p))
            assert_close(a**p, flat(a).norm(p))


OPERATIONS = {
    "add": lambda a, b: a + b,
    "scale": lambda a, b: torch.tensor([2.0]) * a,
    "sum of one": lambda a, b: sum([a]),
    "identity": lambda a, b: fmodule.element_wise_func(a, lambda t: t),
    "in place": lambda a, b: fmodule.element_wise_func(a, torch.exp_),
    "average": lambda a, b: fmodule.average([a, b]),
    "from_vector": lambda a, b: fmodule.from_vector(fmodule.to_vector(b), a),
}


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_a_result_is_an_independent_model_shaped_as_the_first_operand(operation):
    a, b = Awkward(3).eval(), Awkward(3)
    a.gain.data, a.shift = a.gain.data.half(), a.shift.double()
    before, generator = flat(a), torch.get_rng_state()
    result = operation(a, b)
    assert torch.equal(torch.get_rng_state(), generator)
    assert type(result) is Awkward and not result.training and not result.ingraph
    assert result.decode.weight is result.encode.weight
    assert all(isinstance(p, nn.Parameter) for p in result.parameters())
    assert [p.requires_grad for p in result.parameters()] == [True, True, True, False]
    assert [t.dtype for t in result.state_dict().values()] == [t.dtype for t in a.state_dict().values()]
    assert result.calls == a.calls and torch.equal(result.table, a.table)
    for tensor in result.state_dict().values():
        tensor.zero_()
    assert torch.equal(flat(a), before) and a.calls > 0


def test_half_precision_is_summed_wide():
    a = Stack(nn.Linear(300, 300, bias=False)).half()
    nn.init.constant_(a[0].weight, -300)
    assert a.norm() == 90_000 and a.norm(1) == 27_000_000
    assert a.dot(a).item() == pytest.approx(8.1e9)
    assert fmodule.normalize(a).norm().item() == pytest.approx(1, abs=1e-3)
    assert torch.equal(fmodule.average([a] * 300)[0].weight, a[0].weight)


def test_layouts_infinities_complex_weights_and_numpy_scalars():
    a = Stack(nn.Conv2d(2, 3, 2))
    last = (np.float32(1) * a).to(memory_format=torch.channels_last)
    assert_close(last.dot(a), a.norm() ** 2)
    assert torch.equal(fmodule.to_vector(last), fmodule.to_vector(a))
    a[0].bias.data[0] = math.inf
    assert a.zeros_like().norm() == 0 and not a.has_nan() and (a - a).has_nan()
    assert last.cos_sim(a.zeros_like()) == 0
    assert_close(fmodule.average([a - a, last], [0, 2]).state_dict(), last.state_dict())
    mixed = Stack(nn.Linear(2, 2, dtype=torch.complex64), nn.Linear(2, 2))
    assert_close(mixed.dot(mixed), mixed.norm() ** 2)
    assert_close(fmodule.from_vector(2 * fmodule.to_vector(mixed), mixed).state_dict(), (mixed + mixed).state_dict())


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.GRU(3, 3),
        lambda: nn.utils.weight_norm(nn.Linear(3, 3)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
        pytest.param(
            lambda: torch.jit.script(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has dropped TorchScript"),
        ),
    ],
    ids=["recurrent", "hooked", "parametrized", "scripted"],
)
def test_plain_modules_compute_with_their_new_weights(build):
    a, b, expected = build(), build(), build()
    expected.load_state_dict({key: (value + b.state_dict()[key]) / 2 for key, value in a.state_dict().items()})
    x = torch.randn(4, 3)
    assert_close(fmodule.average([a, b])(x), expected(x))


def test_a_layer_may_be_called_norm():
    model = Stack()
    model.norm = nn.LayerNorm(4)
    assert (model + model).norm(torch.ones(4)).shape == (4,)
    assert model**2 == FModule.norm(model) == 2


class Fitted(FModule, L.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width))
        self.mean = MeanMetric()

    def training_step(self, batch):
        self.kept = {"losses": [self.layers(batch).sin().mean()]}
        self.mean(self.kept["losses"][0])
        self.log("mean", self.mean)
        return self.kept["losses"][0]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_a_fitted_lightning_module_can_be_combined_and_fitted_again():
    def fit(model):
        trainer = L.Trainer(max_steps=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer.fit(model, DataLoader(torch.randn(8, 3), batch_size=4))
        return trainer

    model = Fitted(3)
    trainer = fit(model)
    same = (model + model) / 2
    assert_close(same.state_dict(), model.state_dict())
    assert model.trainer is trainer and same.hparams.width == 3
    fit(same)
    assert (same - model).norm() > 0
    assert (same.layers[1].num_batches_tracked, model.layers[1].num_batches_tracked) == (4, 2)


def test_average_keeps_no_model_of_a_generator_and_lets_it_train():
    seen, vectors = [], []

    def client():
        assert torch.is_grad_enabled() and all(earlier() is None for earlier in seen)
        model = Awkward(3)
        seen.append(weakref.ref(model.gain))
        vectors.append(flat(model))
        return model

    assert_close(flat(fmodule.average(client() for _ in range(5))), torch.stack(vectors).mean(0), atol=1e-6, rtol=0)


def test_methods_in_place_and_queries(capsys):
    a, b = Awkward(3), Awkward(3)
    gain = a.gain
    a.load(b)
    assert torch.equal(flat(a), flat(b)) and a.calls == b.calls
    a.normalize()
    assert_close(flat(a), flat(b) / flat(b).norm(), atol=1e-6, rtol=0)
    a.zero_dict()
    assert a.gain is gain and not any(p.any() for p in a.parameters()) and a.shift.all()
    assert a.count_parameters(output=False) == 15 and capsys.readouterr().out == ""
    assert a.count_parameters() == 15 and "encode.weight" in capsys.readouterr().out
    a.freeze_grad()
    assert a.count_parameters(False) == 0
    a.enable_grad()
    assert a.count_parameters(False) == 18
    assert a.__sizeof__() == 4 * (18 + 3 + 3) + 8
    assert a.get_device() == torch.device("cpu")
    assert fmodule.get_module_from_model(nn.Sequential(a, nn.ReLU(), b.decode)) == [a.encode, a.decode, b.decode]
    assert fmodule.element_wise_func(None, torch.exp) is None


@pytest.mark.parametrize(
    "operation", [Awkward.__add__, Awkward.load, fmodule.dot, fmodule.cos_sim, lambda a, b: fmodule.average([a, a, b])]
)
def test_mismatched_models_name_the_key(operation):
    a, untied, extra = Awkward(3), Awkward(3), Awkward(3)
    untied.decode.weight = nn.Parameter(torch.zeros(3, 3))
    extra.head = nn.Linear(1, 1)
    before = flat(a)
    for other, message in [(Awkward(1), r"'gain'.*\(3,\).*\(1,\)"), (untied, "decode.weight"), (extra, "head.weight")]:
        with pytest.raises(ValueError, match=message):
            operation(a, other)
    assert torch.equal(flat(a), before)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a + 1, TypeError, "int"),
        (lambda a: a * a, TypeError, "Awkward"),
        (lambda a: a / 0, ZeroDivisionError, "by 0"),
        (lambda a: a * torch.ones(3), ValueError, r"\(3,\)"),
        (lambda a: a.norm(0), ValueError, "p=0"),
        (lambda a: a.zeros_like().normalize(), ValueError, "norm is 0"),
        (lambda a: fmodule.dot(a, a.state_dict()), TypeError, "OrderedDict"),
        (lambda a: fmodule.element_wise_func(a, torch.sum), ValueError, "'gain'"),
        (lambda a: fmodule.from_vector(torch.zeros(5), a), ValueError, r"\(21,\).*\(5,\)"),
        (lambda a: fmodule.average([]), ValueError, "empty"),
        (lambda a: fmodule.average([a, a], [1]), ValueError, "1 weights"),
        (lambda a: fmodule.average([a], [1, 1]), ValueError, "2 weights for 1"),
        (lambda a: fmodule.average([a, a], [2, -1]), ValueError, "-1"),
        (lambda a: fmodule.average([a, a], [1, math.nan]), ValueError, "nan"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(Awkward(3))
