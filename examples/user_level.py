"""Protects a person and not a record. `group_by` is the only change: the dataset, loader and module stay as they are.

The people here are simulated: each owns 1 to 5 of scikit-learn's digits.

python examples/user_level.py [--quick] [--no-privacy]
"""

import argparse

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_persample import DifferentialPrivacy


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(64, 10)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="2 epochs, not 20")
parser.add_argument("--no-privacy", action="store_true")
arguments = parser.parse_args()
L.seed_everything(0)

images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = ((images - 5) / 6).float()
train, test = torch.randperm(len(labels)).split([1440, 357])
person_of_row = torch.arange(480).repeat_interleave(torch.tensor([1, 2, 3, 4, 5] * 96))

dp = DifferentialPrivacy(target_epsilon=3.0, delta=1e-5, max_grad_norm=1.0, group_by=person_of_row, unit="person")
trainer = L.Trainer(max_epochs=2 if arguments.quick else 20, callbacks=[] if arguments.no_privacy else [dp], devices=1)
model = Classifier()
trainer.fit(model, DataLoader(TensorDataset(images[train], labels[train]), batch_size=360, shuffle=True))

if not arguments.no_privacy:
    print(dp.report())
print(f"accuracy {(model.net(images[test]).argmax(1) == labels[test]).float().mean():.3f}")
