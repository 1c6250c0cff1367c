"""Fine-tunes all-MiniLM-L6-v2 on sentences of varying length, at epsilon 3.

Each file is a UTF-8 TSV. With a header, its columns "label" and "text" (or "sentence") are read, in any order. Without
one, it has just a text and a label on each line. For SST-2, take train.tsv and dev.tsv from data/SST2 of
github.com/clairett/pytorch-sentiment-classification.

python examples/text_classification.py train.tsv dev.tsv [--quick] [--no-privacy]
"""

import argparse
import csv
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
        # Large logits give a sentence that is already right a gradient below the bound, so the wrong ones lead.
        return 15 * self.head(self.embed(tokens))

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch):
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean(), batch_size=len(batch[1]))

    def configure_optimizers(self):
        groups = [
            {"params": self.encoder.parameters(), "lr": self.rate},
            {"params": self.head.parameters(), "lr": 3e-3},
        ]
        optimizer = torch.optim.Adam(groups, betas=(0.5, 0.999))  # The usual 0.9 lags in a run of 40 steps.
        decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


def read(path, labels, quoting=csv.QUOTE_MINIMAL):
    """Returns each row's text, with the index of its label."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, "excel-tab", quoting=quoting)
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except (OSError, UnicodeError, csv.Error) as error:
        raise SystemExit(f"{path} cannot be read as a UTF-8 TSV: {error}") from error
    names = [name.lower() for name in rows[0][1]] if rows else []
    if "label" in names:
        others = [name for name in names if name and name != "label"]
        texts = others if len(others) == 1 else [name for name in others if name in ("text", "sentence")]
        if len(texts) != 1 or names.count("label") != 1:
            raise SystemExit(f'{path} needs one column "label" and one "text" or "sentence"; it has {names}.')
        text, label, width, rows = names.index(texts[0]), names.index("label"), len(names), rows[1:]
    else:
        label_first = bool(rows) and rows[0][1][0] in labels and rows[0][1][-1] not in labels
        text, label, width = int(label_first), int(not label_first), 2
    for number, row in rows:
        if any("\t" in cell and {"\n", "\r"} & set(cell) for cell in row):
            raise SystemExit(f"{path}, line {number}: a quotation mark spans rows. If it is text, pass --no-quoting.")
        if len(row) <= max(text, label) or any(row[width:]) or row[label] not in labels:
            raise SystemExit(
                f"{path}, line {number}: expected a text, a tab and one of {labels}, found {row}. "
                "Other columns need a header."
            )
    if not rows:
        raise SystemExit(f"{path} has no line with a text, a tab and a label.")
    return [(row[text], labels.index(row[label])) for _, row in rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--labels", nargs="+", default=SENTIMENTS, metavar="LABEL=DESCRIPTION")
    parser.add_argument("--quick", action="store_true", help="2 steps on 32 sentences")
    parser.add_argument("--no-privacy", action="store_true")
    parser.add_argument("--no-quoting", action="store_true", help="read quotation marks as part of the text")
    arguments = parser.parse_args()
    L.seed_everything(0)

    labels, _, descriptions = zip(*(given.partition("=") for given in arguments.labels), strict=True)
    quoting, limit = csv.QUOTE_NONE if arguments.no_quoting else csv.QUOTE_MINIMAL, 32 if arguments.quick else None
    train, test = (read(path, labels, quoting)[:limit] for path in (arguments.train, arguments.test))
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)

    def tokenize(texts):
        return dict(tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt"))

    def collate(samples):
        texts, classes = zip(*samples, strict=True)
        return tokenize(texts), torch.tensor(classes)

    dp = DifferentialPrivacy(
        target_epsilon=3.0, delta=1e-5, max_grad_norm=1.5, expected_batch_size=min(1024, len(train))
    )
    if arguments.no_privacy:
        trainer, rate = L.Trainer(max_steps=2 if arguments.quick else 320, devices=1), 1e-4
    else:
        trainer, rate = L.Trainer(max_steps=2 if arguments.quick else 40, callbacks=[dp], devices=1), 3e-3
    model = Classifier(tokenize(descriptions), rate)
    trainer.fit(model, DataLoader(train, batch_size=64, shuffle=True, collate_fn=collate))
    (result,) = trainer.test(model, DataLoader(test, batch_size=64, collate_fn=collate), verbose=False)
    print(f"accuracy {result['accuracy']:.3f}")


if __name__ == "__main__":
    main()
