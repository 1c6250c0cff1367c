"""An ordinary Lightning script on handwritten digits, plus one callback.

python examples/quick_start.py [--quick] [--no-privacy]
"""

import argparse

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_persample import DifferentialPrivacy


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(1, 16, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16 * 6 * 6, 10))

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def test_step(self, batch):
        images, labels = batch
        self.log("accuracy", (self.net(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="2 epochs, not 30")
parser.add_argument("--no-privacy", action="store_true")
arguments = parser.parse_args()
L.seed_everything(0)

digits = load_digits()
data = TensorDataset(torch.tensor(digits.images[:, None] / 8 - 1).float(), torch.tensor(digits.target))
train, test = random_split(data, [0.8, 0.2])

dp = DifferentialPrivacy(target_epsilon=3.0, delta=1e-5, max_grad_norm=1.0)
trainer = L.Trainer(max_epochs=2 if arguments.quick else 30, callbacks=[] if arguments.no_privacy else [dp], devices=1)
model = Classifier()
trainer.fit(model, DataLoader(train, batch_size=256, shuffle=True))
(result,) = trainer.test(model, DataLoader(test, batch_size=256), verbose=False)

if not arguments.no_privacy:
    print(dp.report())
print(f"accuracy {result['accuracy']:.3f}")
