"""Under privacy, samples must not share a random draw."""

import random
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from lightning_persample import DifferentialPrivacy, PrivateTraining
from tests.gradients.cases import labelled, mlp


class Augmenting(L.LightningModule):
    def __init__(self, augment):
        super().__init__()
        self.net, self.augment = mlp(), augment

    def training_step(self, batch):
        return F.cross_entropy(self.net(self.augment(batch[0])), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def method_with(module, steps=2):
    dp = DifferentialPrivacy(noise_multiplier=1.0, delta=1e-5, max_grad_norm=1.0)
    trainer = L.Trainer(max_steps=steps, callbacks=[dp], devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(module, DataLoader(labelled(5), batch_size=6))
    return dp.report().method


@pytest.mark.parametrize(
    "augment",
    [
        lambda x: x.flip(-1) if random.random() < 0.5 else x,
        lambda x: x * np.random.uniform(0.5, 2),
        lambda x: x * (2 if random.random() < 0.001 else 1),
        lambda x: x * random.choice([1, 2, 1, 1]),
    ],
)
def test_a_draw_outside_torch_moves_training_to_the_loop(augment):
    with pytest.warns(UserWarning, match="one such draw would serve all samples"):
        assert method_with(Augmenting(augment)) == "loop"


def test_such_a_draw_is_found_at_the_step_where_it_starts():
    module = Augmenting(lambda x: x * (random.uniform(0.5, 2) if module.global_step >= 2 else 1.0))
    with pytest.warns(UserWarning, match="one such draw would serve all samples"):
        assert method_with(module, steps=3) == "loop"


@pytest.mark.parametrize(
    "augment",
    [
        lambda x: x * 0 if torch.rand(()) < 0.1 else x,
        lambda x: x + torch.randn(5) + torch.randn_like(x),
        lambda x: x * F.dropout(torch.ones(5), 0.2),
        lambda x: x * (2 if torch.rand(()) > 0.999 else 1),
        lambda x: F.dropout(x + torch.randn_like(x), 0.2),
    ],
)
def test_torchs_draws_stay_on_the_graph(augment):
    assert method_with(Augmenting(augment)) == "graph"


def factors(draw, count=2000):
    """What `draw()` gave each of many samples in one private step, as its gradient shows."""
    model = torch.nn.Embedding(count, 1)
    private = PrivateTraining(model, DataLoader(range(count), count), noise_multiplier=0, max_grad_norm=1e3, delta=1e-5)
    next(iter(private)).backward(lambda ids: model(ids).sum() * draw())
    return model.weight.grad[:, 0] * count, private.report().method


def test_each_sample_keeps_its_own_coins_when_it_moves_to_another_program():
    def layer_drop():
        return sum(weight for weight in (1, 2, 4) if torch.rand(()) < 0.3) + torch.zeros(())

    found, method = factors(layer_drop)
    shares = found.round().long().bincount(minlength=8) / len(found)
    due = torch.tensor([0.3 ** path.bit_count() * 0.7 ** (3 - path.bit_count()) for path in range(8)])
    assert method == "graph" and ((shares - due).abs() < 5 * (due / len(found)).sqrt()).all()


def test_a_draw_that_decides_a_branch_is_the_one_that_the_branch_uses():
    found, method = factors(lambda: value if (value := torch.rand(())) > 0.5 else -value)
    assert method == "graph" and ((found > 0.5) | ((found <= 0) & (found >= -0.5))).all()
    assert len(found.unique()) > 1900


@pytest.mark.filterwarnings("ignore:Using the slower loop")
@pytest.mark.parametrize(
    "make",
    [
        lambda: np.random.default_rng(0).random,
        lambda: np.random.RandomState(0).rand,
        lambda: random.Random(0).random,
        lambda: partial(torch.rand, (), generator=torch.Generator().manual_seed(0)),
        lambda: lambda: np.random.default_rng().random(),
    ],
)
def test_a_generator_of_ones_own_gives_each_sample_a_secret_draw(make):
    (first, method), (second, _) = factors(make(), 50), factors(make(), 50)
    assert method == "loop" and len({*first.tolist(), *second.tolist()}) > 95


def test_a_seed_that_the_step_sets_gives_what_it_gives_without_privacy():
    def projection():
        with torch.random.fork_rng():
            torch.manual_seed(3)
            return torch.rand(())

    with pytest.warns(UserWarning, match="sets the seed"):
        torch.testing.assert_close(factors(projection, 8)[0], projection().expand(8))
