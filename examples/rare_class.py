"""Ways to train privately on a rare class, at epsilon 3: finding the eights among scikit-learn's digits.

Only 3% of the training items are eights. The weights come from noisy counts, which share one budget with the fit.

python examples/rare_class.py [--quick]
"""

import argparse
import statistics
import tempfile
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning_persample import PrivacyBudget, PrivateTraining

SHARE, BATCH_SIZE = 0.03, 64
ODDS = (1 - SHARE) / SHARE
STRIDES = (0.1, 0.3, 1.0)  # The learning rate times the bound. Each way is shown at its best.


@dataclass(frozen=True)
class Way:
    """The weights of an eight are given as powers of the odds against it."""

    name: str
    loss_power: float = 0.0
    sampler_power: float = 0.0
    bound: float = 1.0


WAYS = [
    Way("Nothing"),
    Way("`pos_weight=32`", loss_power=1),
    Way("`pos_weight=32`, bound 30", loss_power=1, bound=30.0),
    Way("Sampler weight 6", sampler_power=0.5),
    Way("Sampler weight 32", sampler_power=1),
    Way("Sampler weight 6, `pos_weight=6`, bound 5", 0.5, 0.5, 5.0),
]


def split():
    """Training items with few eights, and held-out items with all of theirs."""
    images, digits = map(torch.tensor, load_digits(return_X_y=True))
    images, labels = ((images - 5) / 6).float(), (digits == 8).float()
    train, test = torch.randperm(len(labels)).split([1300, 497])
    common, rare = train[labels[train] == 0], train[labels[train] == 1]
    train = torch.cat([common, rare[: round(len(common) / ODDS)]])
    return (images[train], labels[train]), (images[test], labels[test])


def run(way, stride, epochs, seed, budget):
    """Returns the recall of eights, the share of other digits that are taken for eights, and the AUROC."""
    torch.manual_seed(seed)
    (images, labels), (held_out, truth) = split()
    model = nn.Sequential(nn.Linear(64, 1), nn.Flatten(0))
    counts = budget.counts(labels, categories=[0, 1], share=0.05, name="class counts")
    odds = counts[0] / max(counts[1], 10)
    sampler = WeightedRandomSampler(torch.where(labels == 1, odds**way.sampler_power, 1.0), len(labels))
    loader = DataLoader(list(zip(images, labels, strict=True)), BATCH_SIZE, sampler=sampler)
    private = PrivateTraining(model, loader, epochs=epochs, budget=budget, share=0.95, max_grad_norm=way.bound)
    optimizer, weight = torch.optim.SGD(model.parameters(), lr=stride / way.bound), torch.tensor(odds**way.loss_power)
    for _ in range(epochs):
        for draw in private:
            draw.backward(
                lambda batch: F.binary_cross_entropy_with_logits(model(batch[0]), batch[1], pos_weight=weight)
            )
            optimizer.step()
    scores = model(held_out).detach()
    found = (scores > 0).float()
    return float(found[truth == 1].mean()), float(found[truth == 0].mean()), roc_auc_score(truth, scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="one run at one learning rate, not ten at three")
    strides, seeds = (STRIDES[1:2], range(1)) if parser.parse_args().quick else (STRIDES, range(10))
    print("| Way | Learning rate times bound | Recall | False positives | AUROC |")
    print("|---" * 5 + "|")
    for way in WAYS:
        means = {}
        for stride in strides:
            with tempfile.TemporaryDirectory() as folder:  # Each run stands for a study of its own.
                budgets = [PrivacyBudget(f"{folder}/{seed}.json", epsilon=3, delta=1e-5) for seed in seeds]
                runs = [run(way, stride, 5, seed, budgets[seed]) for seed in seeds]
            means[stride] = [statistics.mean(column) for column in zip(*runs, strict=True)]
        best = max(means, key=lambda stride: (round(means[stride][0] - means[stride][1], 2), means[stride][2]))
        print(f"| {way.name} | {best:g} | {' | '.join(f'{value:.2f}' for value in means[best])} |", flush=True)


if __name__ == "__main__":
    main()
