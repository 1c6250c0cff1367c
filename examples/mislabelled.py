"""Finds wrong labels: an item that the model keeps struggling with has a large gradient norm.

Flips 5% of the labels of scikit-learn's digits, trains as usual, and ranks the items by their mean norm.
"""

import argparse

import lightning as L
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_persample import PerSampleGradients


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for 5 epochs, not 20")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    L.seed_everything(arguments.seed)

    digits = load_digits()
    images, truth = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
    flipped = torch.randperm(len(truth)) < 0.05 * len(truth)
    labels = torch.where(flipped, (truth + torch.randint_like(truth, 1, 10)) % 10, truth)
    loader = DataLoader(TensorDataset(images, labels), batch_size=64, shuffle=True)

    observer = PerSampleGradients(every_n_steps=1)
    epochs = 5 if arguments.quick else 20
    trainer = L.Trainer(max_epochs=epochs, devices=1, callbacks=[observer], logger=False, enable_checkpointing=False)
    trainer.fit(Classifier(), loader)

    norms = observer.item_norms
    print("item  mean norm  label  true digit")
    for item in norms.topk(10).indices:
        print(f"{item:4d}  {norms[item]:9.2f}  {labels[item]:5d}  {truth[item]:10d}")
    count = int(flipped.sum())
    print(f"{flipped[norms.topk(count).indices].sum()} of the {count} largest norms belong to flipped labels")
    print(f"AUROC {roc_auc_score(flipped, norms):.4f}")


if __name__ == "__main__":
    main()
