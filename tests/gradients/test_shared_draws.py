"""Under privacy, samples must not share a random draw."""

import random

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from lightning_persample import DifferentialPrivacy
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
        lambda x: x * 0 if torch.rand(()) < 0.1 else x,
        lambda x: x + torch.randn(5) + torch.randn_like(x),
        lambda x: x * F.dropout(torch.ones(5), 0.2),
        lambda x: x * (2 if random.random() < 0.001 else 1),
        lambda x: x * (2 if torch.rand(()) > 0.999 else 1),
        lambda x: x * random.choice([1, 2, 1, 1]),
    ],
)
def test_a_draw_for_the_whole_batch_moves_training_to_the_loop(augment):
    with pytest.warns(UserWarning, match="one random draw serves a whole batch"):
        assert method_with(Augmenting(augment)) == "loop"


def test_a_shared_draw_that_keeps_every_norm_is_found():
    class Signed(Augmenting):
        def training_step(self, batch):
            return super().training_step(batch) * random.choice([-1, 1])

    with pytest.warns(UserWarning, match="one random draw serves a whole batch"):
        assert method_with(Signed(lambda x: x)) == "loop"


@pytest.mark.slow
def test_a_shared_draw_that_starts_later_is_found_by_a_routine_check():
    module = Augmenting(lambda x: x * (random.uniform(0.5, 2) if module.global_step >= 2 else 1.0))
    with pytest.warns(UserWarning, match="one random draw serves a whole batch"):
        assert method_with(module, steps=30) == "loop"


@pytest.mark.parametrize(
    "augment",
    [
        lambda x: torch.stack([row.flip(-1) if random.random() < 0.5 else row for row in x]),
        lambda x: F.dropout(x + torch.randn_like(x), 0.2),
        lambda x: x * 0 if torch.rand(()) < 0 else F.dropout(x, 0.2),
    ],
)
def test_own_draws_and_unused_coins_stay_on_the_graph(augment):
    assert method_with(Augmenting(augment)) == "graph"
