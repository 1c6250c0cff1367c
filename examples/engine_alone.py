"""Per-sample gradients in a plain torch loop: clipping each sample, and finding the two that agree most.

There is no noise here, and so no privacy.

python examples/engine_alone.py [--quick]
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

from lightning_persample import PerSampleEngine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="10 steps, not 200")
steps = 10 if parser.parse_args().quick else 200
torch.manual_seed(0)

images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = (images / 16).float()
order = torch.randperm(len(labels))
train, test = order[:1440], order[1440:]

model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
engine = PerSampleEngine(model, lambda batch: nn.functional.cross_entropy(model(batch[0]), batch[1]))

for _ in range(steps):
    chosen = train[torch.randperm(len(train))[:64]]
    gradients = engine([(images[i], labels[i]) for i in chosen])
    weights = (1 / gradients.norms()).clamp(max=1) / len(chosen)
    for name, gradient in gradients.weighted_sum(weights).items():
        model.get_parameter(name).grad = gradient
    optimizer.step()

print(engine.explain())
cosines = (gradients.gram() / gradients.norms().outer(gradients.norms())).fill_diagonal_(-1).nan_to_num(-1)
pair = chosen[torch.stack(torch.unravel_index(cosines.argmax(), cosines.shape))]
print(f"items {pair.tolist()}, with labels {labels[pair].tolist()}, agree most: cosine {cosines.max():.2f}")
print(f"accuracy {(model(images[test]).argmax(1) == labels[test]).float().mean():.3f}")
