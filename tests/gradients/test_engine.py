"""The engine's interface: results, explanations, precision, memory and errors."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_persample import PerSampleEngine
from tests.gradients.architectures import ARCHITECTURES
from tests.gradients.cases import CASES, Case, Net, classifier, head, labelled, mlp, padded, sequences
from tests.gradients.oracle import assert_matches, engine_for, flat, truth


def row(table, name):
    return next(line for line in table.splitlines() if line.startswith(name + " "))


def test_explain_says_how_each_parameter_is_handled():
    case = CASES["unused_head_and_frozen_weight"]()
    engine = engine_for(case)
    assert "no step has been recorded" in row(engine.explain(), "body.2.weight")
    engine(case.samples)
    table = engine.explain()
    assert table.startswith("Method: graph")
    assert "frozen" in row(table, "body.0.weight")
    assert "factored" in row(table, "body.2.weight") and "from mm" in row(table, "body.2.weight")
    assert "not used" in row(table, "spare.bias")


def test_explain_names_the_cause_of_a_fall_back_and_the_fix():
    case = classifier(Net(lambda m, x: m.body(torch.from_numpy(x.cpu().numpy()).to(x)), body=mlp()), labelled(5))
    engine = engine_for(case)
    with pytest.warns(UserWarning, match=r"numpy\(\), at .*test_engine.py:\d+.*torch's own operators"):
        engine(case.samples)
    assert "loop, because the values" in engine.explain() and "To restore the graph method" in engine.explain()
    with pytest.raises(RuntimeError, match=r'method="graph" cannot be used: the values'):
        engine_for(case, method="graph")(case.samples)


@pytest.mark.usefixtures("float64")
def test_ragged_samples_come_back_in_their_order():
    case = CASES["transformer_encoder_with_padding"]()
    case.samples = [(torch.randn(n, 8), n % 3) for n in (90, 2, 40, 3, 300, 41, 2, 88)]
    assert_matches(engine_for(case, method="graph")(case.samples), truth(case))


@pytest.mark.usefixtures("float64")
def test_results_outlast_the_optimizers_step():
    case = CASES["weight_norm"]()
    expected, grads = truth(case), engine_for(case)(case.samples)
    with torch.no_grad():
        for p in case.model.parameters():
            p.add_(1)
    assert_matches(grads, expected)


def test_nothing_is_left_on_the_model():
    case = CASES["bidirectional_lstm"]()
    case.model.run = None
    model = case.model
    PerSampleEngine(model, lambda batch: model.head(model.rnn(batch[0])[0][:, -1]).mean())(case.samples)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert not nn.modules.module._global_forward_pre_hooks
    assert torch.backends.mkldnn.enabled
    assert pickle.loads(pickle.dumps(copy.deepcopy(model))).state_dict().keys() == model.state_dict().keys()


def test_lazy_layers_get_their_usual_random_weights():
    case = classifier(nn.Sequential(nn.LazyLinear(8), head(8)), labelled(5))
    grads = engine_for(case, method="graph")(case.samples)
    assert len(case.model[0].weight.unique()) == 40
    assert_matches(grads, truth(case), 1e-5)


def test_lowered_matmul_precision_is_set_aside_and_put_back():
    case = CASES["class_token"]()
    expected = truth(case)
    torch.set_float32_matmul_precision("medium")
    try:
        assert_matches(engine_for(case, method="graph")(case.samples), expected, 1e-2)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.slow
def test_a_compiled_model_runs_uncompiled():
    case = classifier(torch.compile(mlp(), backend="aot_eager"), labelled(5))
    with pytest.warns(UserWarning, match="torch.compile"):
        grads = engine_for(case, method="graph")(case.samples)
    assert_matches(grads, truth(case), 1e-5)


def test_class_weights_that_cancel_get_a_warning():
    case = CASES["class_weighted_loss"]()
    with pytest.warns(UserWarning, match='reduction="none"'):
        engine_for(case, method="loop")(case.samples)


@pytest.mark.parametrize(
    "name", ["class_token", "gpt2_tied_and_padded", "convolutions_1d_and_3d", "bidirectional_lstm"]
)
@pytest.mark.parametrize("precision", ["autocast", "bfloat16"])
def test_half_precision_stays_on_the_graph_with_wide_results(name, precision):
    case = CASES[name]()
    expected = flat(truth(case)).norm(dim=1)
    if precision == "bfloat16":
        case.model.bfloat16()
        case.samples = [(x.bfloat16() if x.is_floating_point() else x, y) for x, y in case.samples]
    with torch.autocast("cpu", enabled=precision == "autocast"):
        grads = engine_for(case, method="graph")(case.samples)
    assert grads.method == "graph" and grads.norms().dtype == torch.float32
    torch.testing.assert_close(grads.norms().double(), expected, rtol=0.1, atol=0)
    torch.testing.assert_close(grads.norms().double(), flat(grads.materialize()).norm(dim=1), rtol=1e-5, atol=0)


def test_a_norm_whose_terms_nearly_cancel_is_that_of_what_is_summed():
    model = nn.Linear(64, 64, bias=False)
    direction = torch.randn(64)

    def loss_fn(x):
        return (model(x[:, :1].expand(-1, 2, -1) + x[:, 1:]) @ direction) @ torch.tensor([1.0, -1.0])

    samples = [torch.randn(3, 64) for _ in range(4)]
    engine = PerSampleEngine(model, loss_fn, method="graph")
    engine(samples)
    samples[2][0] *= 1e5
    grads = engine(samples)
    alone = grads.weighted_sum(torch.eye(4)[2])["weight"]
    torch.testing.assert_close(grads.norms()[2], alone.norm(), rtol=1e-5, atol=0)


def test_the_norm_of_a_huge_parameter_is_not_understated():
    model = Net(None, weight=nn.Parameter(torch.zeros(2**24)))
    grads = PerSampleEngine(model, lambda x: (model.weight * x).sum())([torch.tensor([0.1])])
    assert grads.norms().item() == pytest.approx(0.1 * 2**12, rel=1e-5)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and not out.is_meta:
            self.elements = max(self.elements, out.untyped_storage().nbytes() // out.element_size())
        return out


def test_only_materialize_needs_room_for_every_gradient():
    def forward(m, ids):
        return m.normed(m.table(ids)).tanh().mean(1) @ m.table.weight.T

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(512, 512))
    model = Net(forward, table=nn.Embedding(2048, 512), normed=normed)
    samples = [(torch.randint(2048, (3,)), i) for i in range(48)]
    engine = PerSampleEngine(model, lambda b: F.cross_entropy(model(b[0]), b[1]) + 1e-3 * model.table.weight.norm())
    with Largest() as largest:
        grads = engine(samples)
        grads.norms(), grads.norms_by_parameter(), grads.weighted_sum(torch.ones(48))
    assert grads.method == "graph"
    assert largest.elements < len(samples) * 512 * 512 / 2


@pytest.mark.parametrize("method", ["graph", "loop"])
def test_a_result_that_cannot_fit_says_its_size(method):
    model = nn.Embedding(2**19, 16)
    engine = PerSampleEngine(model, lambda ids: model(ids).square().mean(), method=method)
    with pytest.raises(MemoryError, match=r"would take 1,0(23|24)\.\d GiB"):
        engine(list(torch.arange(2**15)[:, None])).materialize()


@pytest.mark.usefixtures("float64")
def test_a_collate_that_only_stacks_gets_equal_shapes():
    case = CASES["ragged_bags_without_a_collate_function"]()
    case.collate_fn = lambda samples: (torch.stack([x for x, _ in samples]), torch.tensor([y for _, y in samples]))
    assert_matches(engine_for(case, method="graph")(case.samples), truth(case))


def failing_collate(samples):
    raise KeyError("labels")


BAD = {
    "no samples": (dict(samples=[]), ValueError, "no samples"),
    "collated": (dict(samples={"x": torch.ones(2, 5)}), TypeError, "list of uncollated"),
    "frozen": (dict(model=mlp().requires_grad_(False)), ValueError, "no trainable parameter"),
    "detached": (dict(loss=lambda out: out.sum().detach()), ValueError, "detached"),
    "number": (dict(loss=lambda out: out.sum().item()), TypeError, "found float"),
    "shape": (dict(loss=lambda out: out), ValueError, r"shape \[1, 3\] for a batch of 1"),
    "collate": (dict(collate_fn=failing_collate), RuntimeError, "failing_collate failed with KeyError"),
    "squeeze": (dict(loss=lambda out: out.squeeze()[:, 0]), RuntimeError, "A batch of one was run because"),
    "batch norm": (dict(model=nn.Sequential(mlp(), nn.BatchNorm1d(3))), RuntimeError, r"BatchNorm .* \('1'\)"),
    "method": (dict(method="hooks"), ValueError, "found 'hooks'"),
}


@pytest.mark.parametrize("method", ["auto", "loop"])
@pytest.mark.parametrize("name", BAD)
def test_bad_input_names_its_cause(name, method):
    changes, error, message = BAD[name]
    given = dict(model=mlp(), loss=torch.sum, samples=labelled(5), collate_fn=None, method=method) | changes
    model = given["model"]
    with pytest.raises(error, match=message):
        options = dict(collate_fn=given["collate_fn"], method=given["method"])
        PerSampleEngine(model, lambda batch: given["loss"](model(batch[0])), **options)(given["samples"])


def test_weights_of_the_wrong_length_are_refused():
    case = classifier(mlp(), labelled(5))
    with pytest.raises(ValueError, match=r"shape \[6\], one a sample, found \[5\]"):
        engine_for(case)(case.samples).weighted_sum(torch.ones(5))


@pytest.mark.usefixtures("float64")
def test_a_collate_and_a_loss_may_change_what_they_are_given():
    def collate(samples):
        return padded([(sample.pop("x"), sample.pop("y")) for sample in samples])

    model = Net(lambda m, x, mask: m.head((m.body(x.mul_(2)) * mask[..., None]).sum(1)), body=mlp(), head=head(3))
    case = classifier(model, sequences(5), padded)
    grads = PerSampleEngine(model, case.loss_fn, collate_fn=collate)([dict(x=x, y=y) for x, y in case.samples])
    assert_matches(grads, truth(case))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("name", ["class_token", "bidirectional_lstm", "convolutions_1d_and_3d", "bert_padded", "t5"])
def test_on_cuda(name):
    case = (CASES | ARCHITECTURES)[name]()
    on_cuda = Case(case.model, lambda batch: case.loss_fn([x.cuda() for x in batch]), case.samples, case.collate_fn)
    expected = {key: values.cuda() for key, values in truth(case).items()}
    case.model.cuda()
    assert_matches(engine_for(on_cuda, method="graph")(case.samples), expected, 1e-2)
