"""Protects a person and not a record, by making one item of all of a person's records.

The item's gradient is that of the mean loss over its records, and is clipped as a whole, so the guarantee covers
adding or removing the person. Several augmented views of one image work the same way: return them as one item.
The people here are simulated: each owns 1 to 5 of scikit-learn's digits.

python examples/user_level.py [--quick] [--no-privacy]
"""

import argparse

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

from lightning_persample import DifferentialPrivacy, PerSampleStrategy


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(64, 10)

    def training_step(self, batch):
        records, labels = batch  # [people, records, 64] and [people, records]
        return nn.functional.cross_entropy(self.net(records).flatten(0, 1), labels.flatten())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="2 epochs, not 20")
parser.add_argument("--no-privacy", action="store_true")
arguments = parser.parse_args()
L.seed_everything(0)

images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = ((images - 5) / 6).float()
order = torch.randperm(len(labels))
train, test = order[:1440], order[1440:]
people = [(images[own], labels[own]) for own in train.split([1, 2, 3, 4, 5] * 96)]

dp = DifferentialPrivacy(target_epsilon=3.0, delta=1e-5, max_grad_norm=1.0)
trainer = L.Trainer(
    max_epochs=2 if arguments.quick else 20,
    callbacks=[] if arguments.no_privacy else [dp],
    strategy=PerSampleStrategy(),  # The callback takes ragged items by itself. The run without privacy needs this.
    devices=1,
)
model = Classifier()
trainer.fit(model, DataLoader(people, batch_size=120, shuffle=True))

print(f"{len(people)} people with {len(train)} records")
print(f"accuracy {(model.net(images[test]).argmax(1) == labels[test]).float().mean():.3f}")
