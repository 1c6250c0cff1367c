"""Fine-tunes all-MiniLM-L6-v2 on sentences of varying length, at epsilon 3.

Each file has a text, a tab and a label on each line. For SST-2, take train.tsv and dev.tsv from data/SST2 of
github.com/clairett/pytorch-sentiment-classification.

python examples/text_classification.py train.tsv dev.tsv [--quick] [--no-privacy]
"""

import argparse
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

from lightning_persample import DifferentialPrivacy

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SENTIMENTS = ["0=a bad, boring, terrible movie", "1=a good, moving, wonderful movie"]


class Classifier(L.LightningModule):
    def __init__(self, descriptions, rate):
        super().__init__()
        self.rate = rate
        self.encoder = AutoModel.from_pretrained(ENCODER, add_pooling_layer=False)
        self.encoder.embeddings.requires_grad_(False)
        # Privacy allows few steps. A head that starts from descriptions of the labels makes the first ones count.
        with torch.no_grad():
            anchors = self.embed(descriptions)
        self.head = nn.Linear(anchors.shape[1], len(anchors))
        self.head.weight.data = F.normalize(anchors - anchors.mean(0))
        nn.init.zeros_(self.head.bias)

    def embed(self, tokens):
        states = self.encoder(**tokens).last_hidden_state
        return F.normalize((states * tokens["attention_mask"][..., None]).sum(1))

    def forward(self, tokens):
        return 5 * self.head(self.embed(tokens))

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch):
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean(), batch_size=len(batch[1]))

    def configure_optimizers(self):
        groups = [
            {"params": self.encoder.parameters(), "lr": self.rate},
            {"params": self.head.parameters(), "lr": 3e-3},
        ]
        optimizer = torch.optim.Adam(groups)
        decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


def read(path, labels):
    samples = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        text, tab, label = line.strip().rpartition("\t")
        if tab and label.strip() in labels:
            samples.append((text.strip(), labels.index(label.strip())))
        elif label and not (number == 1 and label.lower() == "label"):
            raise SystemExit(f"{path}, line {number}: expected a text, a tab and one of {labels}, found {line!r}.")
    if not samples:
        raise SystemExit(f"{path} has no line with a text, a tab and a label.")
    return samples


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train", type=Path)
parser.add_argument("test", type=Path)
parser.add_argument("--labels", nargs="+", default=SENTIMENTS, metavar="LABEL=DESCRIPTION")
parser.add_argument("--quick", action="store_true", help="2 steps on 32 sentences")
parser.add_argument("--no-privacy", action="store_true")
arguments = parser.parse_args()
L.seed_everything(0)

labels, _, descriptions = zip(*(given.partition("=") for given in arguments.labels), strict=True)
train, test = (read(path, labels)[: 32 if arguments.quick else None] for path in (arguments.train, arguments.test))
tokenizer = AutoTokenizer.from_pretrained(ENCODER)


def tokenize(texts):
    return dict(tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt"))


def collate(samples):
    texts, classes = zip(*samples, strict=True)
    return tokenize(texts), torch.tensor(classes)


dp = DifferentialPrivacy(target_epsilon=3.0, delta=1e-5, max_grad_norm=0.5, expected_batch_size=min(1024, len(train)))
if arguments.no_privacy:
    trainer, rate = L.Trainer(max_steps=2 if arguments.quick else 60, devices=1), 1e-4
else:
    trainer, rate = L.Trainer(max_steps=2 if arguments.quick else 40, callbacks=[dp], devices=1), 1e-3
model = Classifier(tokenize(descriptions), rate)
trainer.fit(model, DataLoader(train, batch_size=64, shuffle=True, collate_fn=collate))
(result,) = trainer.test(model, DataLoader(test, batch_size=64, collate_fn=collate), verbose=False)
print(f"accuracy {result['accuracy']:.3f}")
