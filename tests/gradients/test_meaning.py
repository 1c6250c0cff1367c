"""Each sample gets the gradient that it has alone, and the engine says where a batch would have meant otherwise."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import default_collate

from lightning_persample import PerSampleEngine
from tests.gradients.cases import CASES, Case, Net, classifier, head, labelled, mlp, padded, sequences
from tests.gradients.oracle import assert_matches, engine_for, truth, with_own_draws

pytestmark = pytest.mark.usefixtures("float64")


def dropout():
    return classifier(
        nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.6), nn.Linear(8, 8), nn.AlphaDropout(), head(8)), labelled(5)
    )


def stochastic_depth():
    def forward(m, x):
        keep = (0.7 + torch.rand(len(x), 1)).floor() / 0.7
        return m.head(x + keep * m.block(x))

    return classifier(Net(forward, block=nn.Linear(5, 5), head=head(5)), labelled(5))


def variational_autoencoder():
    model = Net(None, encode=nn.Linear(5, 4), decode=nn.Linear(2, 5))

    def loss_fn(batch):
        mean, log_variance = model.encode(batch[0]).chunk(2, -1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return F.mse_loss(model.decode(code), batch[0], reduction="sum") + divergence

    return Case(model, loss_fn, labelled(5))


@pytest.mark.parametrize("build", [dropout, stochastic_depth, variational_autoencoder])
def test_random_models_stay_on_the_graph_and_are_right(build):
    case = build()
    engine = engine_for(case, method="graph")
    assert not torch.equal(engine(case.samples).norms(), engine(case.samples).norms())
    held = with_own_draws(case)
    assert_matches(engine_for(held, method="graph")(held.samples), truth(held))


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: torch.randn_like(x),
        lambda x: random.gauss(0, 1) * (random.random() < 0.5),
        lambda x: torch.from_numpy(np.random.randn(*x.shape)),
        lambda x: x.roll(int(torch.randint(5, ()))),
    ],
)
def test_a_random_collate_stays_on_the_graph(noise):
    case = classifier(mlp(), labelled(5), lambda samples: default_collate([(x + noise(x), y) for x, y in samples]))
    assert engine_for(case, method="graph")(case.samples).method == "graph"


PARTNERS = {
    "randperm": lambda n: torch.randperm(n),
    "argsort": lambda n: torch.rand(n).argsort(),
    "randint": lambda n: torch.randint(n, (n,)),
    "numpy": lambda n: torch.from_numpy(np.random.permutation(n)),
    "python": lambda n: torch.tensor(random.sample(range(n), n)),
}
COINS = {
    "always": lambda: True,
    "python": lambda: random.random() < 0.5,
    "numpy": lambda: np.random.rand() > 0.5,
    "torch": lambda: not torch.bernoulli(torch.tensor(0.5)),
}


def mixed(batch, partners):
    x, y = batch[0], F.one_hot(batch[1], 3).double()
    if partners is not None:
        share = np.random.beta(0.4, 0.4)
        x, y = (share * values + (1 - share) * values[partners] for values in (x, y))
    return x, y


@pytest.mark.parametrize("coin", COINS)
@pytest.mark.parametrize("partner", PARTNERS)
def test_mixup_is_found_on_made_up_samples(partner, coin):
    def collate(samples):
        return mixed(default_collate(samples), PARTNERS[partner](len(samples)) if COINS[coin]() else None)

    case = classifier(nn.Sequential(nn.Dropout(0.2), mlp()), labelled(5), collate)
    with pytest.raises(RuntimeError, match=r'affect each other.*method="loop"'):
        engine_for(case, method="graph")(case.samples)


def test_mixing_that_starts_later_is_caught_on_its_first_batch():
    model, mixing = mlp(), []

    def loss_fn(batch):
        x, y = mixed(batch, torch.arange(len(batch[0])).roll(1) if mixing else None)
        return F.cross_entropy(model(x), y)

    case = Case(model, loss_fn, labelled(5))
    engine = engine_for(case)
    assert [engine(case.samples).method for _ in range(3)] == ["graph"] * 3
    mixing.append(True)
    with pytest.warns(UserWarning, match="affect each other"):
        assert_matches(engine(case.samples), truth(case))


def test_mixing_that_changes_no_operation_reaches_no_gradient():
    model, strength = mlp(), torch.zeros(())
    case = Case(model, lambda b: F.cross_entropy(model(b[0] + strength * b[0].roll(1, 0)), b[1]), labelled(5))
    engine = engine_for(case, method="graph")
    engine(case.samples)
    strength.fill_(0.5)
    assert_matches(engine(case.samples), truth(case))


def test_in_batch_negatives_are_mixing():
    model = nn.Linear(5, 4)

    def loss_fn(batch):
        return F.cross_entropy(model(batch[0][:, 0]) @ model(batch[0][:, 1]).T, torch.arange(len(batch[0])))

    with pytest.raises(RuntimeError, match="affect each other"):
        PerSampleEngine(model, loss_fn, method="graph")(labelled(2, 5))


def test_a_mean_plus_a_sum_is_not_mixing():
    model = mlp()
    case = Case(model, lambda b: F.cross_entropy(model(b[0]), b[1]) + model(b[0]).square().sum(), labelled(5))
    assert_matches(engine_for(case, method="graph")(case.samples), truth(case))


def test_padding_that_first_appears_later_is_checked():
    case = CASES["pooling_that_sees_the_padding"]()
    engine = engine_for(case)
    assert engine([(torch.randn(4, 5), i % 3) for i in range(5)]).method == "graph"
    with pytest.warns(UserWarning, match="padding changes"):
        assert_matches(engine(case.samples), truth(case))


def test_a_mean_over_all_tokens_is_each_samples_own_with_a_warning():
    case = CASES["hand_written_mean_over_all_tokens"]()
    case.collate_fn = None
    uneven = list(zip(*padded(sequences(5)), strict=True))
    with pytest.warns(UserWarning, match="count of tokens"):
        assert_matches(engine_for(case)(uneven), truth(case, uneven))


def test_a_program_recorded_while_a_gradient_was_zero_still_holds():
    def forward(m, x):
        return m.head(m.up(m.down(x.transpose(0, 1).contiguous())).tanh().sum(0))

    model = Net(forward, down=nn.Linear(5, 2), up=nn.Linear(2, 5), head=head(5))
    nn.init.zeros_(model.up.weight)
    case = classifier(model, labelled(4, 5))
    engine = engine_for(case, method="graph")
    engine(case.samples)
    nn.init.normal_(model.up.weight)
    grads = engine(case.samples)
    assert grads.method == "graph"
    assert_matches(grads, truth(case))


def test_a_program_that_served_identical_samples_serves_others():
    case = CASES["sequence_first_as_long_as_the_batch"]()
    engine = engine_for(case, method="graph")
    engine([case.samples[0]] * 4)
    assert_matches(engine(case.samples), truth(case))


def test_data_summed_before_it_meets_a_parameter():
    model = Net(None, weight=nn.Parameter(torch.ones(5)))
    case = Case(model, lambda x: x.sum(0) @ model.weight, [torch.zeros(5)] * 9 + [torch.ones(5)])
    engine = engine_for(case)
    engine(case.samples[:9])
    assert_matches(engine(case.samples), truth(case))


def test_layers_thawed_later_are_included():
    case = classifier(mlp(), labelled(5))
    case.model[0].requires_grad_(False)
    engine = engine_for(case, method="graph")
    assert list(engine(case.samples).materialize()) == ["2.weight", "2.bias"]
    case.model[0].requires_grad_(True)
    assert_matches(engine(case.samples), truth(case))


def test_the_engine_leaves_the_state_that_one_ordinary_call_leaves():

    def state_after(call):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        model = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 3))
        holder = Net(None, model=model, accuracy=torchmetrics.Accuracy("multiclass", num_classes=3), losses=[], calls=0)
        holder.register_buffer("seen", torch.zeros(()))

        def loss_fn(batch):
            logits = model(batch[0])
            holder.accuracy(logits, batch[1])
            holder.seen += len(logits)
            holder.calls += 1
            holder.losses.append(logits.sum().item())
            return F.cross_entropy(logits, batch[1])

        call(holder, loss_fn, labelled(5))
        draws = torch.rand(()).item(), np.random.rand(), random.random()
        buffers = [buffer.tolist() for buffer in holder.buffers()]
        return (
            draws,
            buffers,
            holder.accuracy.compute().item(),
            holder.accuracy.update_count,
            holder.calls,
            holder.losses,
        )

    checked = state_after(lambda model, loss_fn, samples: PerSampleEngine(model, loss_fn, method="graph")(samples))
    assert checked == state_after(lambda model, loss_fn, samples: loss_fn(default_collate(samples)))


@pytest.mark.slow
def test_no_false_alarm_on_a_hundred_float32_cnns():
    torch.set_default_dtype(torch.float32)
    for _ in range(100):
        blocks = [each for width in (3, 16) for each in (nn.Conv2d(width, 16, 3), nn.ReLU(), nn.MaxPool2d(2))]
        case = classifier(nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64, 3)), labelled(3, 16, 16)[:2])
        assert engine_for(case)(case.samples).method == "graph"


def test_a_bad_sample_spoils_no_other():
    case = CASES["custom_autograd_function"]()
    case.samples[1] = (torch.full((5,), torch.inf), 0)
    engine = engine_for(case)
    norms, expected = engine(case.samples).norms(), truth(case)
    good = [0, 2, 3, 4, 5]
    assert norms[1].isnan()
    torch.testing.assert_close(norms[good], torch.cat([g[good].flatten(1) for g in expected.values()], 1).norm(dim=1))
    assert engine([case.samples[i] for i in good]).method == "graph"
