"""Attention pooling over bags of 2 to 12 digits, on two processes: does a bag hold a nine? One bag is one item.

python examples/ragged_bags.py [--quick] [--no-privacy]
"""

import argparse

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

from lightning_persample import DifferentialPrivacy, PerSampleStrategy


class AttentionPooling(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(64, 16), nn.Tanh())
        self.score = nn.Linear(16, 1)
        self.head = nn.Linear(16, 2)

    def forward(self, bags):  # [bags, digits, 64]
        rows = self.embed(bags)
        return self.head((self.score(rows).softmax(1) * rows).sum(1))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def bags_of(images, digits, count):
    chosen = [torch.randint(len(images), (size,)) for size in torch.randint(2, 13, (count,))]
    return [(images[rows], int((digits[rows] == 9).any())) for rows in chosen]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="40 steps, not 150")
    parser.add_argument("--no-privacy", action="store_true")
    arguments = parser.parse_args()
    L.seed_everything(0)

    images, digits = map(torch.tensor, load_digits(return_X_y=True))
    images = ((images - 5) / 6).float()
    train, test = bags_of(images[:1400], digits[:1400], 8000), bags_of(images[1400:], digits[1400:], 1000)

    dp = DifferentialPrivacy(target_epsilon=3.0, delta=1e-5, max_grad_norm=1.0)
    trainer = L.Trainer(
        max_steps=40 if arguments.quick else 150,
        callbacks=[] if arguments.no_privacy else [dp],
        strategy=PerSampleStrategy(),
        accelerator="cpu",
        devices=2,
    )
    model = AttentionPooling()
    trainer.fit(model, DataLoader(train, batch_size=256, shuffle=True))

    if trainer.is_global_zero:
        right = sum(model(bag[None]).argmax().item() == label for bag, label in test)
        print(f"accuracy {right / len(test):.3f}")


if __name__ == "__main__":
    main()
