"""A vision transformer on the digits. Its class token needs no rule, and a registered rule gives the same gradients.

python examples/class_token.py [--quick] [--no-privacy]
"""

import argparse

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_persample import DifferentialPrivacy, PerSampleEngine, register_grad_sampler


class PrependToken(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.token = nn.Parameter(torch.zeros(1, 1, width))

    def forward(self, patches):
        return torch.cat([self.token.expand(len(patches), -1, -1), patches], 1)


class VisionTransformer(L.LightningModule):
    def __init__(self, width=32):
        super().__init__()
        self.patches = nn.Conv2d(1, width, 6, stride=2)
        self.prepend = PrependToken(width)
        self.positions = nn.Parameter(0.5 * torch.randn(1, 5, width))
        self.encoder = nn.TransformerEncoderLayer(width, 4, width, dropout=0.0, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        tokens = self.prepend(self.patches(images).flatten(2).mT) + self.positions
        return self.head(self.encoder(tokens)[:, 0])

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=5e-3)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="8 epochs, not 30")
parser.add_argument("--no-privacy", action="store_true")
arguments = parser.parse_args()
L.seed_everything(0)

digits = load_digits()
data = TensorDataset(torch.tensor((digits.images[:, None] - 5) / 6).float(), torch.tensor(digits.target))
train, test = random_split(data, [0.8, 0.2])
model = VisionTransformer()

dp = DifferentialPrivacy(target_epsilon=3.0, delta=1e-5, max_grad_norm=1.0)
trainer = L.Trainer(max_epochs=8 if arguments.quick else 30, callbacks=[] if arguments.no_privacy else [dp], devices=1)
trainer.fit(model, DataLoader(train, batch_size=256, shuffle=True))

samples = [test[i] for i in range(8)]
bare = PerSampleEngine(model, model.training_step)(samples).materialize()["prepend.token"]


@register_grad_sampler(PrependToken)
def token_gradients(module, activations, backprops):
    return {module.token: backprops[:, None, :1]}


engine = PerSampleEngine(model, model.training_step)
ruled = engine(samples).materialize()["prepend.token"]
print(engine.explain())
print(f"the rule and the bare parameter differ by {(ruled - bare).abs().max():.1e}")

images, labels = test[:]
print(f"accuracy {(model(images).argmax(1) == labels).float().mean():.3f}")
