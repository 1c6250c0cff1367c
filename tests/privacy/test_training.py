"""`PrivateTraining` in a plain loop and under Fabric."""

import copy
import io
import queue
import random

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_persample import PrivacyError, PrivateTraining
from tests.plugin.parts import Net, bags, by_hand, loader, pad, private, rows, trainer, weights
from tests.privacy.training import MODES, Idle, clipped_mean, flat, mlp, regression, squared_error, taken

pytestmark = pytest.mark.filterwarnings("ignore:seed=")


def training(model, data=None, **options):
    noise = {} if "target_epsilon" in options else {"noise_multiplier": 1.0}
    return PrivateTraining(
        model, loader() if data is None else data, **{"delta": 1e-5, "max_grad_norm": 0.5} | noise | options
    )


def exact(model, data, **options):
    """Every item in every draw, and no noise."""
    return training(model, data, noise_multiplier=0.0, expected_batch_size=len(data.dataset), **options)


def train(private, model, steps, loss=None, optimizer=None):
    optimizer, end = optimizer or torch.optim.SGD(model.parameters(), lr=1.0), private.steps + steps
    while private.steps < end:
        for draw in private:
            draw.backward(loss or model.loss)
            optimizer.step()
            if private.steps == end:
                break


@pytest.mark.parametrize("method", ["graph", "loop"])
@pytest.mark.parametrize("mode", MODES)
def test_a_draw_gives_the_clipped_mean(mode, method):
    net, items = mlp(), regression(9)
    (draw,) = exact(net, DataLoader(items, batch_size=4), clipping=mode, method=method)
    assert draw.backward(lambda batch: squared_error(net, batch)) is None
    torch.testing.assert_close(
        flat(p.grad for p in net.parameters()), clipped_mean(net, items, mode, 0.5), atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("options", [{}, {"collate_fn": pad}, {"num_workers": 1}])
def test_ragged_samples(options):
    model = Net()
    expected = by_hand(model, bags(), 0.5, steps=2)
    train(exact(model, loader(bags(), **options)), model, 2)
    torch.testing.assert_close(weights(model), expected)


def test_a_seeded_run_equals_the_callbacks():
    model = Net(nn.Dropout())
    twin, settings = copy.deepcopy(model), {"target_epsilon": 3.0, "seed": 7, "clipping": "adaptive"}
    trainer(dp := private(**settings), max_epochs=2).fit(twin, loader())
    train(ours := training(model, epochs=2, **settings), model, 6)
    assert torch.equal(weights(model), weights(twin))
    assert ours.report() == dp.report() and "head.weight" in ours.explain()


@pytest.mark.slow
def test_a_resume_equals_an_unbroken_run():
    model, stored = Net(nn.Dropout()), io.BytesIO()
    twin, settings = copy.deepcopy(model), {"target_epsilon": 3.0, "epochs": 3, "seed": 7}
    train(whole := training(twin, **settings), twin, 9)
    train(first := training(model, **settings), model, 4)
    torch.save(first.state_dict(), stored)
    second = training(model, **settings)
    second.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
    train(second, model, 5)
    assert torch.equal(weights(model), weights(twin)) and second.epsilon == whole.epsilon


def test_the_noise_has_its_size_on_empty_draws_too():
    net, calls = Idle(20_000), []
    ours = training(
        net, DataLoader(regression(40), batch_size=4), noise_multiplier=3.0, expected_batch_size=0.01, statistics="off"
    )
    for draw, _ in zip(ours, range(3), strict=False):
        draw.backward(lambda batch: calls.append(ours.steps) or squared_error(net, batch))
        # The share of the noisy logs makes the noise 1% larger.
        assert net.unused.grad.std().item() == pytest.approx(1.01 * 3.0 * 0.5 / 0.01, rel=0.03)
    assert ours.steps == 3 and calls == [0, 1, 2]  # A side effect does not show that the draw was empty.


def test_a_draw_serves_once_and_in_order():
    model = Net()
    ours = training(model)
    first, second, third = ours
    stale = next(iter(ours))
    first.backward(model.loss)
    for draw, words in (first, "used already"), (third, "out of order"), (stale, "out of order"):
        with pytest.raises(PrivacyError, match=words):
            draw.backward(model.loss)
    second.backward(model.loss)
    assert ours.steps == 2


def test_a_draw_past_the_budget_raises():
    model = Net()
    ours = training(model, target_epsilon=2.0, epochs=2)
    assert ours.noise_multiplier > 0 and len(ours) == 3 and ours.epsilon == 0
    train(ours, model, 6)
    with pytest.raises(PrivacyError, match="used up"):
        next(iter(ours)).backward(model.loss)
    assert ours.steps == 6 and 1.97 < ours.epsilon <= 2
    with pytest.raises(PrivacyError, match="epochs or total_steps"):
        training(model, target_epsilon=2.0)


@pytest.mark.parametrize(
    "misuse",
    [tuple, lambda d: d["x"], lambda d: d.to("cpu"), nn.Linear(4, 1), lambda d: dict(**d), lambda d: d / 255],
)
def test_a_draw_is_not_a_batch(misuse):
    draw = next(iter(training(Net())))
    with pytest.raises(PrivacyError, match=r"draw\.backward\(loss_fn\).*\n *optimizer\.step\(\)"):
        misuse(draw)
    assert [name for name in dir(draw) if name[0] != "_"] == ["backward"] and not hasattr(draw, "samples")


def test_parameters_chooses_what_is_clipped_and_set():
    model = Net()
    frozen = copy.deepcopy(model)
    frozen.body.requires_grad_(False)
    model.body[0].bias.grad = earlier = torch.ones(6)
    ours = exact(model, loader())
    next(iter(ours)).backward(model.loss, parameters=model.head.parameters())
    assert model.body[0].bias.grad is earlier and model.body[0].weight.grad is None
    assert all(parameter.requires_grad for parameter in model.parameters())
    torch.optim.SGD(model.head.parameters(), lr=1.0).step()
    torch.testing.assert_close(weights(model), by_hand(frozen, rows(), 0.5))

    expected = by_hand(model, rows(), 0.5)
    train(ours, model, 1)
    torch.testing.assert_close(weights(model), expected)
    with pytest.raises(ValueError, match="parameters of the model"):
        next(iter(ours)).backward(model.loss, parameters=frozen.parameters())


def test_a_gradient_that_was_kept_is_not_overwritten():
    model, kept = Net(), []
    for draw in training(model):
        draw.backward(model.loss)
        kept.append((model.head.bias.grad, model.head.bias.grad.clone()))
    assert all(torch.equal(*pair) for pair in kept)


def test_a_backward_inside_the_loss_leaves_nothing():
    def loss(batch):
        model.loss(batch).backward()
        return model.loss(batch)

    model = Net()
    expected = by_hand(model, rows(), 0.5)
    train(exact(model, loader(), method="loop"), model, 1, loss)
    torch.testing.assert_close(weights(model), expected)


def test_the_users_generators_are_left_alone_and_the_loss_gets_secret_ones():
    def draws():
        return torch.rand(1).item(), np.random.rand(), random.random()

    def drawn_in_the_loss():
        L.seed_everything(0)
        inside = queue.SimpleQueue()
        train(exact(model, loader(), method="loop"), model, 1, lambda b: inside.put(draws()) or model.loss(b))
        assert draws() == untouched
        return {value for drawn in taken(inside)[-12:] for value in drawn}  # The last calls have the real samples.

    model = Net()
    L.seed_everything(0)
    untouched = draws()
    first, second = drawn_in_the_loss(), drawn_in_the_loss()
    assert len(first | second) == 2 * 12 * 3


@pytest.mark.slow
def test_the_refusals_of_the_callback():
    def refused(words, model, loss=None):
        ours, before = training(model), weights(model)
        with pytest.raises(PrivacyError, match=words):
            train(ours, model, 1, loss)
        assert ours.steps == 0 and torch.equal(weights(model), before)

    refused("replace_batch_norm", Net(nn.BatchNorm1d(6)))
    model = Net()
    refused("other samples|mix", model, lambda batch: F.cross_entropy(model(batch[0] - batch[0].mean(0)), batch[1]))
    model.register_buffer("centre", torch.zeros(4))
    refused("centre", model, lambda batch: (model.centre.lerp_(batch[0].mean(0), 0.1), model.loss(batch))[1])
    model.head.bias.register_hook(print)
    refused("hooks on 'head.bias'", model)
    with pytest.raises(PrivacyError, match="repeats indices"):
        training(Net(), loader(sampler=[1, 1]))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_fabric(precision):
    fabric, net = L.Fabric(accelerator="cpu", precision=precision), Net()
    expected = by_hand(net, rows(), 0.5, steps=2)
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=1.0))
    ours = exact(model, fabric.setup_dataloaders(loader()), method="graph")
    train(ours, model, 2, lambda batch: F.cross_entropy(model(batch[0]), batch[1]), optimizer)
    torch.testing.assert_close(weights(net), expected, atol=1e-6 if precision == "32-true" else 5e-3, rtol=0)
