"""The hard cases of recording a step on a made-up sample. Each is exact, on the graph method or else on the loop."""

import ctypes
import math
import re
import time
import warnings
from collections import UserDict, namedtuple
from dataclasses import dataclass
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate

from lightning_persample import PerSampleEngine, PrivacyError, PrivateTraining
from lightning_persample.gradients import _programs
from lightning_persample.gradients.forms._basic import Rows
from lightning_persample.gradients.replay._replay import Replay
from tests.gradients.cases import Case, Net, labelled, mlp, padded, parameter
from tests.gradients.oracle import assert_matches, engine_for, flat, truth

pytestmark = pytest.mark.usefixtures("float64")
HERE = rf"{re.escape(__file__)}:\d+"


def case_of(change, **parts):
    """`change(model, x)` lies between two layers. One sample is far larger than any made-up one."""
    model = Net(lambda m, x: m.last(change(m, m.first(x))), first=nn.Linear(5, 5), last=mlp(), **parts)
    samples = labelled(5)
    samples[3] = 300 * samples[3][0], 0
    return Case(model, lambda batch: F.cross_entropy(model(batch[0]), batch[1]), samples)


def into_a_fresh_tensor(m, x):
    out = torch.zeros(len(x), 2, 5)
    out[:, 0] = x
    out[:, 1, :2] += x[:, 3:].sin()
    return out.view(len(x), 10)[:, 2:7] * out.sum(1)


def into_a_fresh_constant(m, x):
    total = torch.tensor([[0.5, 1.0, 1.5, 2.0, 2.5]])
    return x * total.add_(x.detach().sum(0, keepdim=True).tanh())


def by_assignment(m, x):
    out = x.clone()
    out[x > 0] = x[x > 0].sqrt()
    out[x < -1] = 0.25
    return out


def with_a_gradient_penalty(m, x):
    (slope,) = torch.autograd.grad(m.last(x).square().sum(), x, create_graph=True)
    return x + slope


def marked_for_a_profiler(m, x):
    with torch.profiler.record_function("block"):
        return x.tanh()


def with_a_fallback(m, x):
    try:
        return x * torch.linalg.cholesky(x[:, :1, None].abs() - 50)[:, 0].cos()
    except torch.linalg.LinAlgError:
        return x


ON_THE_GRAPH = {
    "a write into a fresh tensor": into_a_fresh_tensor,
    "a write into a fresh constant": into_a_fresh_constant,
    "a change of shape in place": lambda m, x: x.clone().unsqueeze_(0).transpose_(0, 1).squeeze_(1),
    "strides": lambda m, x: x.repeat(1, 2).as_strided((len(x), 5), (10, 2), 1),
    "a selection": lambda m, x: x * x[x > 0].sum().cos(),
    "an assignment by a mask": by_assignment,
    "nonzero": lambda m, x: x + (x > 0).nonzero()[:, 1].sum(),
    "masked_select": lambda m, x: x * x.masked_select(x > 0).square().sum().sin(),
    "masked_scatter": lambda m, x: x.masked_scatter(x > 0, x.flip(1)),
    "unique": lambda m, x: x * len(x.sign().unique()) + x.round().unique(return_counts=True)[1].max(),
    "bincount": lambda m, x: x * (x > 0).long().flatten().bincount()[0],
    "repeat_interleave": lambda m, x: x * x.flatten().repeat_interleave((x > 0).long().flatten() + 1).mean(),
    "a branch": lambda m, x: x / 255 if x.abs().max() > 100 else x,
    "a branch on a float": lambda m, x: -x if 3 * x.abs().max().item() - 1 > 100 else x,
    "an integer as an index": lambda m, x: x * x[:, x.argmax().item() % 5, None].tanh(),
    "equality": lambda m, x: x if torch.equal(x, x.clamp(-50, 50)) else x.sin(),
    "an inert float": lambda m, x: (math.exp(min(float(x.sum()), 1)), f"{x.mean():.3f}", x)[2],
    "an assert that made-up values fail": lambda m, x: x if x.abs().max() > 1e-3 else 1 / 0,
    "a gradient penalty": with_a_gradient_penalty,
    "a Fourier transform": lambda m, x: torch.fft.irfft(torch.fft.rfft(x).conj() * torch.fft.rfft(m.first.bias), 5),
    "an operator without a batching rule": lambda m, x: x + x.detach().histc(5, -3, 3),
    "an index that made-up values get wrong": lambda m, x: x * m.first.weight[(x[:, 0] > 1e9).long() * 99],
    "a profiler's mark": marked_for_a_profiler,
    "integers in a new tensor": lambda m, x: x * torch.LongTensor([*(x[:, 0] > 0).long()]).to(x).add(2)[:, None],
    "instance norm": lambda m, x: F.instance_norm(x[:, None].repeat(1, 2, 1) ** torch.tensor([[1], [2]])).sum(1),
}


@pytest.mark.filterwarnings("ignore:The loss is a function of sums", "ignore:Each sample gets the gradient")
@pytest.mark.parametrize("name", ON_THE_GRAPH)
def test_stays_on_the_graph(name):
    case = case_of(ON_THE_GRAPH[name])
    engine = engine_for(case)
    for _ in range(2):
        grads = engine(case.samples)
        assert grads.method == "graph", engine.explain()
        assert_matches(grads, truth(case))


def hidden_kernel(make):
    """As a pybind or Triton kernel, it reads and writes through addresses, which torch does not see it take."""

    def kernel(m, x):
        source, out = x.detach().contiguous(), make(x)
        with torch._C.DisableTorchFunction():
            ctypes.memmove(out.data_ptr(), source.data_ptr(), source.nbytes)
        return x * out.tanh()

    return kernel


ON_THE_LOOP = {
    "item": (lambda m, x: x / x.abs().max().item(), "goes back into a tensor"),
    "float": (lambda m, x: x / max(float(x.abs().max()), 50), "a float that Python reads"),
    "a float in a band": (lambda m, x: x * (1 + (3 < abs(float(x[0, 0])) < 1000)), "a float that Python reads"),
    "a float through math": (lambda m, x: x * math.tanh(x.sum().item()), "a float that Python reads"),
    "a float in a new tensor": (lambda m, x: x * torch.tensor([x.sum().item()]).tanh(), "goes back into a tensor"),
    "tensors in a new tensor": (lambda m, x: x * torch.tensor([x.sum().detach()]).tanh(), "reads a list"),
    "tolist": (lambda m, x: x * math.tanh(x.tolist()[0][0]), "tolist"),
    "numpy": (lambda m, x: x * torch.from_numpy(np.tanh(x.detach().numpy())), "numpy"),
    "data_ptr": (lambda m, x: x * (1 + 0 * x.data_ptr()), "data_ptr"),
    "a kernel that fills a blank tensor": (hidden_kernel(torch.empty_like), "a kernel outside torch's"),
    "a float as a key": (lambda m, x: x * {1.0: 3}.get((x[0, 0] > 0).double().item(), 1), "serves as a key"),
    "an error that is caught": (with_a_fallback, "catches an error"),
    "a dynamic shape": (lambda m, x: x * len(x.sign().flatten().unique_consecutive()), "shape of the result"),
}


@pytest.mark.filterwarnings("ignore:The loss is a function of sums", "ignore:Each sample gets the gradient")
@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize("name", ON_THE_LOOP)
def test_takes_the_loop_from_the_step_at_which_it_starts_and_names_the_line(name, start):
    change, cause = ON_THE_LOOP[name]
    case = case_of(lambda m, x: change(m, x) if m.steps >= start else x, steps=0)
    engine = engine_for(case)
    for case.model.steps in range(start):
        assert engine(case.samples).method == "graph"
    case.model.steps = start
    with pytest.warns(UserWarning, match=rf"slower loop.*{cause}.* at {HERE}.*To restore the graph method: \w"):
        assert_matches(engine(case.samples), truth(case))


@pytest.mark.parametrize(
    "change",
    [hidden_kernel(torch.zeros_like), lambda m, x: x + 1e-30 * time.perf_counter_ns()],
    ids=["kernel", "clock"],
)
def test_what_leaves_no_mark_on_the_tape_is_found_on_a_second_made_up_sample(change):
    case = case_of(change)
    with pytest.warns(UserWarning, match="something that torch's operators do not show"):
        assert_matches(engine_for(case)(case.samples), truth(case))


def test_a_fault_of_the_recorder_is_not_blamed_on_the_loss():
    def change(m, x):
        if torch.utils._python_dispatch.is_in_torch_dispatch_mode():
            raise NotImplementedError("no dispatch mode, please")
        return x

    case = case_of(change)
    with pytest.warns(UserWarning, match="recorder could not follow.*Your code is not at fault"):
        assert_matches(engine_for(case)(case.samples), truth(case))


def test_an_error_that_one_real_sample_causes_comes_from_the_users_line():
    case = case_of(lambda m, x: x)
    case.samples[2] = case.samples[2][0], 7
    with pytest.raises(IndexError, match="Target 7 is out of bounds"):
        engine_for(case)(case.samples)


def test_a_stack_that_runs_out_of_memory_is_halved_for_good(monkeypatch):
    def run(replay, count, inputs, **options):
        counts.append(count)
        if count > 2:
            raise torch.OutOfMemoryError
        return replay_all(replay, count, inputs, **options)

    case, counts, replay_all = case_of(lambda m, x: x), [], Replay.run
    monkeypatch.setattr(Replay, "run", run)
    loader = DataLoader(case.samples, len(case.samples))
    private = PrivateTraining(case.model, loader, noise_multiplier=0, max_grad_norm=1e9, delta=1e-5, method="graph")
    for _ in range(2):
        next(iter(private)).backward(case.loss_fn)
    found = flat({name: p.grad for name, p in case.model.named_parameters()}, 0) * len(case.samples)
    torch.testing.assert_close(found, flat(truth(case)).sum(0))
    assert counts.count(len(case.samples)) == 1


# Stale programs


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, owner):
        ctx.owner = owner
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.owner.k * grad, None


def hooked(m, x):
    if m.k > 1:
        x.register_hook(lambda grad: m.k * grad)
    return x


CHANGES = {
    "a number": lambda m, x: x * (1 + m.k / 7),
    "a new constant": lambda m, x: x * torch.tensor(1 + m.k / 7),
    "a tensor that is replaced": lambda m, x: x * m.scales[m.k],
    "a branch": lambda m, x: x.tanh() if m.k % 2 else x.sigmoid(),
    "which layer": lambda m, x: m.layers[m.k % 2](x),
    "what is detached": lambda m, x: [x, x.detach()][m.k % 2] * x.tanh(),
    "a number in a custom backward": lambda m, x: Reverse.apply(x, m),
    "a hook": hooked,
    "a constant under checkpointing": lambda m, x: checkpoint(
        lambda x: x.sin() / torch.tensor(1.0 + m.k), x, use_reentrant=False
    ),
    "an option": lambda m, x: F.gelu(x, approximate=["none", "tanh"][m.k // 2]),
    "an index": lambda m, x: x * x[:, m.k, None],
    "gradient mode": lambda m, x: x * torch.set_grad_enabled(m.k < 2)(torch.tanh)(x),
    "a cast of the weights": lambda m, x: x @ m.first.weight.float().double(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_no_program_goes_stale(name):
    layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(2))
    case = case_of(CHANGES[name], k=0, scales=list(torch.randn(4, 5)), layers=layers)
    engine = engine_for(case, method="graph")
    for case.model.k in 0, 0, 0, 1, 1, 2, 2, 3, 0:
        case.model.first.weight.data += 0.1
        assert_matches(engine(case.samples), truth(case), 1e-6)


def test_autocast_keeps_no_cast_of_old_weights():
    torch.set_default_dtype(torch.float32)
    case = case_of(lambda m, x: x.tanh())
    engine = engine_for(case, method="graph")
    with torch.autocast("cpu"):
        engine(case.samples)
        case.model.last[0].weight.data.neg_()
        found = engine(case.samples)
    assert_matches(found, truth(case), 0.05)


def test_the_cache_is_bounded_and_a_changed_number_takes_no_room_in_it(monkeypatch):
    monkeypatch.setattr(_programs, "_MOST_PROGRAMS", 5)
    model = Net(None, weight=parameter(3), k=0)
    engine = PerSampleEngine(model, lambda x: (x[..., None] * model.weight).sum() * (0.5 + model.k), method="graph")
    cache = engine._runner._runner.programs._entries
    for model.k in range(4):
        engine([torch.ones(2)] * 2)
    assert len(cache) == 1
    for length in range(1, 12):
        assert engine([torch.ones(length)] * 2).norms()[0].item() == pytest.approx(3.5 * length * 3**0.5)
    assert len(cache) == 5


# Random draws


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_activation_checkpointing_draws_its_masks_again(reentrant):
    """The gradient of `x @ inner` shows the mask of the second pass, and that of `outer` the mask of the first."""
    model = Net(None, inner=nn.Parameter(torch.ones(64)), outer=nn.Parameter(torch.ones(64)))

    def loss_fn(x):
        hidden = checkpoint(lambda h: F.dropout(h, 0.5).square(), x * model.inner, use_reentrant=reentrant)
        return (F.dropout(torch.ones(()), 0.0) * hidden * model.outer).sum()

    found = PerSampleEngine(model, loss_fn, method="graph")([torch.ones(64)] * 8).materialize()
    assert torch.equal(found["inner"], 2 * found["outer"]) and len(found["inner"].unique(dim=0)) == 8


# Operators from outside ATen


def test_a_custom_operator_gets_one_sample_at_a_time_from_the_same_state():
    state, seen = SimpleNamespace(top=1.0), SimpleQueue()

    @torch.library.custom_op("recording_tests::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        seen.put(len(x))
        state.top = max(state.top, float(x.abs().max()))
        return x / state.top

    def reference(m, x):
        return x * (x / x.abs().max().clamp(min=1)).detach()

    case = case_of(lambda m, x: x * scaled(x.detach()))
    twin = case_of(reference)
    twin.model.load_state_dict(case.model.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = engine_for(case)(case.samples)
    assert found.method == "graph"
    assert_matches(found, truth(twin, case.samples))


# What a batch holds


Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True, slots=True)
class Slotted:
    x: torch.Tensor
    y: torch.Tensor


class Graph:
    def __init__(self, x, y):
        self.x, self.y, self.store = x, y, SimpleNamespace(owner=self, weights=torch.ones(2))


class Encoding(UserDict):
    def __getattr__(self, name):
        if name not in ("x", "y"):
            raise AttributeError(name)
        return self[name]


@pytest.mark.parametrize("container", [Pair, Slotted, Graph, lambda x, y: Encoding(x=x, y=y)])
def test_containers_of_any_kind(container):
    model = mlp()
    case = Case(
        model, lambda b: F.cross_entropy(model(b.x), b.y), labelled(5), lambda s: container(*default_collate(s))
    )
    assert_matches(engine_for(case, method="graph")(case.samples), truth(case))


@pytest.mark.parametrize(
    ("extra", "use", "method"),
    [
        (lambda i: f"note {i}", lambda extra: isinstance(extra[0], str), "graph"),
        (lambda i: f"note {i}", lambda extra: extra[0].endswith("3"), "loop"),
        (lambda i: f"note {i}", lambda extra: bool(re.search("3", extra[0])), "loop"),
        (lambda i: f"note {i}", lambda extra: "3" in "".join(extra), "loop"),
        (lambda i: f"note {i}", lambda extra: {"note 3": 2}.get(extra[0], 1), "loop"),
        (lambda i: np.arange(i, i + 2), lambda extra: 1, "graph"),
        (lambda i: np.arange(i, i + 2), lambda extra: float(extra[0].sum()), "loop"),
        (lambda i: i, lambda extra: extra[0] % 3, "graph"),
        (lambda i: i / 3, lambda extra: extra[0] > 1, "graph"),
        (lambda i: i / 3, lambda extra: extra[0], "loop"),
    ],
)
def test_python_values_in_the_batch_take_the_loop_only_if_they_must(extra, use, method):
    def collate(samples):
        return *default_collate([sample[:2] for sample in samples]), [sample[2] for sample in samples]

    model, samples = mlp(), [(x, y, extra(i)) for i, (x, y) in enumerate(labelled(5))]
    case = Case(model, lambda b: F.cross_entropy(model(b[0]), b[1]) * (1 + use(b[2])), samples, collate)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = engine_for(case)(samples)
    assert found.method == method
    assert_matches(found, truth(case))


def test_a_tensor_that_the_batch_holds_twice():
    def loss_fn(batch):
        batch[1].mul_(2)
        return model(batch[0]).square().mean()

    model = mlp()
    case = Case(model, loss_fn, labelled(5), lambda samples: (default_collate(samples)[0],) * 2)
    assert_matches(engine_for(case, method="graph")(case.samples), truth(case))


def test_metrics_of_any_kind_leave_the_step_on_the_graph():
    kinds = [torchmetrics.Accuracy, torchmetrics.F1Score, torchmetrics.AUROC, torchmetrics.ConfusionMatrix]
    metrics = torchmetrics.MetricCollection([kind("multiclass", num_classes=3) for kind in kinds], compute_groups=False)
    model = Net(None, body=mlp(), metrics=metrics)

    def loss_fn(batch):
        model.metrics.update(scores := model.body(batch[0]), batch[1])
        return F.cross_entropy(scores, batch[1])

    assert PerSampleEngine(model, loss_fn)(labelled(5)).method == "graph"
    assert metrics["MulticlassConfusionMatrix"].compute().sum() == 6


# Under privacy


def private_step(model, loss_fn, samples, collate_fn=None, **options):
    """The noiseless sum of the gradients, none of which is clipped."""
    loader = DataLoader(samples, len(samples), collate_fn=collate_fn)
    private = PrivateTraining(model, loader, noise_multiplier=0, max_grad_norm=1e6, delta=1e-5, **options)
    next(iter(private)).backward(loss_fn)
    return flat({name: p.grad for name, p in model.named_parameters()}, 0) * len(samples), private


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_units_are_recorded_and_python_sees_none_of_them(side):
    def collate(samples):
        x, mask, y = padded([(x.flip(0) if side == "left" else x, y) for x, y in samples])
        return (x.flip(1), mask.flip(1), y) if side == "left" else (x, mask, y)

    def loss_fn(batch):
        seen.put(batch[0].detach().clone())
        return F.cross_entropy((model(batch[0]) * batch[1][..., None]).sum(1), batch[2])

    model, seen = mlp(), SimpleQueue()
    samples = [
        (torch.full((length, 5), 77.0) + torch.randn(length, 1).round(), length % 3) for length in range(1, 70, 3)
    ]
    found, private = private_step(model, loss_fn, samples, collate)
    batches = [seen.get() for _ in range(seen.qsize())]
    assert not any(((x > 70) & (x < 84) & (x == x.round())).any() for x in batches)
    assert {16, 32, 48, 64, 96} <= {x.shape[1] for x in batches} and private.report().method == "graph"
    torch.testing.assert_close(found, flat(truth(Case(model, loss_fn, samples, collate))).sum(0))


def test_a_bucket_that_is_longer_than_the_model_takes():
    model = Net(None, body=mlp(), places=nn.Embedding(20, 5))

    def loss_fn(batch):
        x = batch[0] + model.places(torch.arange(batch[0].shape[1]))
        return F.cross_entropy((model.body(x) * batch[1][..., None]).sum(1), batch[2])

    samples = [(torch.randn(length, 5), length % 3) for length in range(1, 21)]
    found, _ = private_step(model, loss_fn, samples, padded)
    torch.testing.assert_close(found, flat(truth(Case(model, loss_fn, samples, padded))).sum(0))


def test_batch_norm_is_refused_only_where_a_sample_reaches_it():
    model = Net(None, body=mlp(), maker=nn.Sequential(nn.Linear(2, 5), nn.BatchNorm1d(5)), norm=nn.BatchNorm1d(5))

    def critic(batch):
        return model.body(model.maker(torch.randn(8, 2))).mean() - model.body(batch[0]).mean()

    assert private_step(model, critic, labelled(5))[1].report().method == "graph"
    assert model.maker[1].num_batches_tracked == 1
    with pytest.raises(PrivacyError, match=r"^[^']*'norm' \(BatchNorm1d\): BatchNorm in training mode"):
        private_step(model, lambda batch: critic([model.norm(batch[0])]), labelled(5))


def test_float16_runs_an_overflowing_sample_again_at_a_lower_scale():
    torch.set_default_dtype(torch.float32)
    model, samples = nn.Linear(5, 1), [(torch.randn(5), torch.tensor([target])) for target in (1e-2, 1.0, 3e3, 1e6)]

    def loss_fn(batch):
        return F.mse_loss(model(batch[0]).float(), batch[1])

    rows = flat(truth(Case(model, loss_fn, samples)))
    for method in "graph", "loop":
        private = PrivateTraining(
            model, DataLoader(samples, 4), noise_multiplier=0, max_grad_norm=1e-3, delta=1e-5, method=method
        )
        with torch.autocast("cpu", torch.float16):
            next(iter(private)).backward(loss_fn)
        found = flat({name: p.grad for name, p in model.named_parameters()}, 0)
        torch.testing.assert_close(found, 1e-3 * F.normalize(rows).mean(0), rtol=0, atol=1e-5)


def test_a_tied_embedding_needs_no_table_for_each_sample(monkeypatch):
    model = Net(None, table=nn.Embedding(5000, 16))
    texts = [torch.tensor([3, 7, 3, 499]) - shift for shift in range(3)]
    case = Case(model, lambda ids: F.cross_entropy((model.table(ids) @ model.table.weight.T).mT, ids), texts)
    with monkeypatch.context() as patch:
        patch.setattr(Rows, "dense", None)
        found = engine_for(case, method="graph")(texts)
        found.norms()
    assert_matches(found, truth(case))
