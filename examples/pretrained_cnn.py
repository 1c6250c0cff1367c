"""Fine-tunes an ImageNet ResNet-18 on the digits at epsilon 3, with its BatchNorm frozen or swapped for GroupNorm.

The weights are those of timm/resnet18.a1_in1k. With timm installed, timm.create_model gives the same network.

python examples/pretrained_cnn.py [--swap] [--quick] [--no-privacy]
"""

import argparse
from collections import OrderedDict

import lightning as L
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_persample import DifferentialPrivacy, replace_batch_norm


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, after // before, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        halving = [nn.Conv2d(before, after, 1, 2, bias=False), nn.BatchNorm2d(after)] if after > before else []
        self.downsample = nn.Sequential(*halving)

    def forward(self, x):
        return F.relu(self.downsample(x) + self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))))


def pretrained_resnet18():
    layers = OrderedDict(conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(64), act1=nn.ReLU())
    layers["maxpool"] = nn.MaxPool2d(3, 2, 1)
    for number, (before, after) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        layers[f"layer{number}"] = nn.Sequential(Block(before, after), Block(after, after))
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, 1000))
    resnet = nn.Sequential(layers)
    resnet.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return resnet


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.features, self.head = pretrained_resnet18()[:-1], nn.Linear(512, 10)
        nn.init.zeros_(self.head.weight)

    def forward(self, images):
        return self.head(self.features(images))

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch):
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        groups = [{"params": self.features.parameters(), "lr": 3e-4}, {"params": self.head.parameters(), "lr": 1e-2}]
        return torch.optim.Adam(groups)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--swap", action="store_true", help="use GroupNorm, and not the pretrained statistics")
parser.add_argument("--quick", action="store_true", help="3 steps, not 24")
parser.add_argument("--no-privacy", action="store_true")
arguments = parser.parse_args()
L.seed_everything(0)

digits = load_digits()
images = F.interpolate(torch.tensor((digits.images[:, None] - 5) / 6).float(), 32, mode="bilinear")
train, test = random_split(TensorDataset(images.expand(-1, 3, -1, -1), torch.tensor(digits.target)), [0.8, 0.2])

model = replace_batch_norm(Classifier(), freeze=not arguments.swap)
dp = DifferentialPrivacy(target_epsilon=3.0, delta=1e-5, max_grad_norm=1.0, micro_batch_size=64)
callbacks = [] if arguments.no_privacy else [dp]
trainer = L.Trainer(max_steps=3 if arguments.quick else 24, callbacks=callbacks, devices=1, enable_checkpointing=False)
trainer.fit(model, DataLoader(train, batch_size=256, shuffle=True))
(result,) = trainer.test(model, DataLoader(test, batch_size=256), verbose=False)
print(f"accuracy {result['accuracy']:.3f}")
