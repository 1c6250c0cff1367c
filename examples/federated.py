"""Federated averaging on handwritten digits, where each client trains with its own privacy budget.

python examples/federated.py [--quick]
"""

import argparse
import copy
import logging

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_persample import DifferentialPrivacy
from lightning_persample.fmodule import average


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(64, elementwise_affine=False), nn.Linear(64, 10))

    def training_step(self, batch):
        pixels, digits = batch
        return nn.functional.cross_entropy(self.layers(pixels), digits)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def train_locally(server_model, data, callbacks, steps):
    model = copy.deepcopy(server_model)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = L.Trainer(max_steps=steps, callbacks=callbacks, accelerator="cpu", **quiet)
    trainer.fit(model, DataLoader(data, batch_size=90, shuffle=True))
    return model


def federate(clients, callbacks, rounds, steps):
    model = Classifier()
    for _ in range(rounds):
        updates = (train_locally(model, data, own, steps) for data, own in zip(clients, callbacks, strict=True))
        model = average(updates, weights=[len(data) for data in clients])
    return model


def accuracy(model, data):
    pixels, digits = data[:]
    return (model.layers(pixels).argmax(1) == digits).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="two clients and two rounds")
    count, rounds = (2, 2) if parser.parse_args().quick else (4, 10)
    steps = 8
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    L.seed_everything(0, verbose=False)

    pixels, digits = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(pixels, dtype=torch.float32), torch.tensor(digits))
    train, held_out = random_split(data, [0.8, 0.2])
    clients = random_split(train, [1 / count] * count)

    # A client keeps its callback, and so its ledger, from round to round. total_steps spreads the budget over them all.
    budgets = [
        DifferentialPrivacy(target_epsilon=3.0, delta=1e-5, max_grad_norm=1.0, total_steps=rounds * steps)
        for _ in clients
    ]
    private = federate(clients, [[budget] for budget in budgets], rounds, steps)
    ordinary = federate(clients, [[] for _ in clients], rounds, steps)

    for number, (client, budget) in enumerate(zip(clients, budgets, strict=True)):
        print(f"client {number}: {len(client)} digits, {budget.steps} steps, epsilon {budget.epsilon:.3f}")
    print(f"accuracy: {accuracy(private, held_out):.3f} private, {accuracy(ordinary, held_out):.3f} without privacy")


if __name__ == "__main__":
    main()
