"""A whole study within one budget: standardise, count, tune, train, stop early, evaluate, and write the page to sign.

The hospital is simulated: 30,000 patients with 1 to 8 visits each, of which about 4% end in a readmission.

python examples/study.py [--quick] [--no-privacy]
"""

import argparse
import tempfile
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from torchmetrics.classification import BinaryAUROC

from lightning_persample import DifferentialPrivacy, PrivacyBudget

# What each column can be is medical knowledge, and not taken from the data. Then: the simulation's mean and deviation.
COLUMNS = {
    "age": (18, 100, 62, 14),
    "systolic pressure": (60, 240, 132, 20),
    "heart rate": (30, 200, 80, 15),
    "creatinine": (0, 6, 1.3, 0.4),
    "haemoglobin": (4, 20, 12.5, 1.8),
    "days in hospital": (0, 30, 7, 2.5),
}
LOW, HIGH, MEAN, DEVIATION = torch.tensor([*COLUMNS.values()]).T
WARDS = ["cardiology", "surgery", "oncology", "geriatrics", "a ward with one patient"]


def hospital(patients):
    """For each visit: the measurements, of which a tenth are missing, the ward, the outcome and the patient."""
    patient = torch.arange(patients).repeat_interleave(torch.randint(1, 9, (patients,)))
    z = 0.8 * torch.randn(patients, len(COLUMNS))[patient] + 0.6 * torch.randn(len(patient), len(COLUMNS))
    ward = torch.randint(4, (len(patient),)).where(patient > 0, 4)
    risk = z @ torch.tensor([0.6, 0, 0.4, 0.7, -0.5, 0.3]) + 0.4 * z[:, 1] ** 2 + 0.8 * (ward == 2) - 4.6
    values = (MEAN + DEVIATION * z).where(torch.rand(z.shape) > 0.1, torch.nan)
    return values, [WARDS[number] for number in ward], torch.bernoulli(risk.sigmoid()), patient


class Readmission(L.LightningModule):
    def __init__(self, features, lr):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(features, 16), nn.ReLU(), nn.Linear(16, 1), nn.Flatten(0))
        self.auroc = BinaryAUROC()

    def training_step(self, batch):
        return nn.functional.binary_cross_entropy_with_logits(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.auroc.update(self.net(batch[0]).sigmoid(), batch[1].long())
        self.log("val/auroc", self.auroc)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


class NoPrivacy:
    """The same calls as a budget's, answered exactly."""

    def mean(self, x, **_):
        return x.nanmean(0)

    def std(self, x, **_):
        return (x - x.nanmean(0)).square().nanmean(0).sqrt()

    def counts(self, labels, **_):
        return {label: labels.count(label) for label in sorted(set(labels))}

    def evaluate(self, metric, scores, labels, group_by, **_):
        return roc_auc_score(labels, scores, sample_weight=1 / group_by.bincount()[group_by])  # A patient weighs 1.


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--quick", action="store_true", help="fewer patients, epochs and learning rates")
parser.add_argument("--no-privacy", action="store_true")
arguments = parser.parse_args()
private, quick = not arguments.no_privacy, arguments.quick
L.seed_everything(0)
folder = Path(tempfile.mkdtemp(prefix="study-", dir="."))
budget = PrivacyBudget(folder / "study.json", epsilon=3, delta=1e-5, unit="patient") if private else NoPrivacy()

values, wards, outcome, patient = hospital(12_000 if quick else 30_000)
train, validation, test = patient % 10 < 6, patient % 10 >= 8, (patient % 10 >= 6) & (patient % 10 < 8)

# Standardise and count. Each call is paid for by its share.
centre = budget.mean(values, bounds=(LOW, HIGH), group_by=patient, share=0.01, name="feature means")
scale = budget.std(values, bounds=(LOW, HIGH), group_by=patient, share=0.01, name="feature deviations")
named_wards = [*budget.counts(wards, group_by=patient, share=0.005, name="wards")]
classes = budget.counts(outcome.tolist(), categories=[0, 1], group_by=patient, share=0.005, name="outcomes")
print(f"wards: {', '.join(named_wards)}; readmitted: {classes[1] / (classes[0] + classes[1]):.1%}")
in_ward = torch.tensor([[ward == name for name in named_wards] for ward in wards])
features = torch.cat([((values - centre) / scale).nan_to_num(), in_ward], dim=1)
weight = torch.where(outcome == 1, (classes[0] / classes[1]) ** 0.5, 1.0)


def fit(lr, epochs, callbacks, validate=False, **shares):
    if private:
        shares |= {"validation_group_by": patient[validation]} if validate else {}
        callbacks = [*callbacks, DifferentialPrivacy(budget=budget, max_grad_norm=1, group_by=patient[train], **shares)]
    sampler = WeightedRandomSampler(weight[train], int(train.sum()))
    loader = DataLoader(TensorDataset(features[train], outcome[train]), batch_size=2048, sampler=sampler)
    held_out = DataLoader(TensorDataset(features[validation], outcome[validation]), batch_size=2048)
    trainer = L.Trainer(
        max_epochs=epochs,
        check_val_every_n_epoch=2,
        limit_val_batches=None if validate else 0,
        callbacks=callbacks,
        devices=1,
        logger=False,
        enable_checkpointing=validate,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Readmission(features.shape[1], lr)
    trainer.fit(model, loader, held_out)
    return model.cpu()


def auroc(model, rows, source=budget, **release):
    scores = model.net(features[rows]).sigmoid().detach()
    return float(source.evaluate(BinaryAUROC(), scores, outcome[rows].long(), group_by=patient[rows], **release))


# Tune with short fits.
scores = {
    lr: auroc(fit(lr, 2, [], share=0.07), validation, share=0.03, name=f"AUROC at learning rate {lr}")
    for lr in ([0.02] if quick else [0.001, 0.02])
}
lr = max(scores, key=scores.get)
print(f"learning rate {lr}, from {', '.join(f'{each}: {score:.3f}' for each, score in scores.items())}")

# Train, and stop early. Both callbacks see the noisy AUROC.
best = ModelCheckpoint(folder / "checkpoints", monitor="val/auroc", mode="max")
stop = EarlyStopping("val/auroc", mode="max", patience=2)
fit(lr, 2 if quick else 12, [best, stop], validate=True, share=0.47, validation_share=0.2)
model = Readmission.load_from_checkpoint(best.best_model_path, map_location="cpu")

print(f"test AUROC {auroc(model, test, share=0.1, name='test AUROC'):.3f}")
if private:
    print(f"(exactly {auroc(model, test, NoPrivacy()):.3f}, which only a simulation may show)")
    (folder / "privacy.md").write_text(budget.report().markdown(), encoding="utf-8")
    print(f"{budget.report()}\nThe page to sign is {folder / 'privacy.md'}")
