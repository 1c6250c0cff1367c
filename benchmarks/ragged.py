"""Samples of unequal length."""

import statistics
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.harness import WARM_UP, Task, fit, interleaved, private
from benchmarks.speed import Table

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class AttentionPooling(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(512, 256), nn.ReLU())
        self.score = nn.Sequential(nn.Linear(256, 128), nn.Tanh(), nn.Linear(128, 1))
        self.head = nn.Linear(256, 2)

    def forward(self, bags: Tensor) -> Tensor:
        rows = self.embed(bags)
        return self.head((self.score(rows).softmax(1) * rows).sum(1))


def bags(rounds: int, options: dict[str, Any]) -> Table:
    """64 bags of 11 to 8,000 rows, spaced evenly on a log scale, against a hand-written loop with no privacy."""
    lengths = torch.logspace(0, 1, 64, base=8000 / 11).mul(11).round().long()[torch.randperm(64)]
    samples = [(torch.randn(int(rows), 512), i % 2) for i, rows in enumerate(lengths)]
    model, steps, device = AttentionPooling(), 4, torch.device(options["accelerator"])

    def by_hand() -> list[float]:
        optimizer, times = torch.optim.SGD(model.to(device).parameters(), lr=1e-4), []
        for _ in range(steps + WARM_UP):
            start = time.perf_counter()
            optimizer.zero_grad()
            for bag, label in samples:
                logits = model(bag[None].to(device))
                (F.cross_entropy(logits, torch.tensor([label], device=device)) / len(samples)).backward()
            optimizer.step()
            model.head.bias.sum().item()  # Waits for the device.
            times.append(time.perf_counter() - start)
        return times[WARM_UP:]

    loader = DataLoader(samples, batch_size=64)  # type: ignore[arg-type]
    times = interleaved(
        {"hand": by_hand, "ours": lambda: fit(Task(model), loader, steps, private(), **options)}, rounds
    )
    return {"64 bags, over a hand-written loop": {"ratio": times["ours"] / times["hand"]}}


def sentences(path: Path, rounds: int, options: dict[str, Any]) -> Table:
    """256 sentences a step, against ordinary training on four padded batches of 64."""
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    lines = [line.rsplit("\t", 1) for line in path.read_text(encoding="utf-8").splitlines()]
    samples = [{**tokenizer(text), "labels": int(label)} for text, label in lines]
    loader = DataLoader(samples, 64, shuffle=True, collate_fn=lambda some: tokenizer.pad(some, return_tensors="pt"))  # type: ignore[arg-type]
    task = Task(
        AutoModelForSequenceClassification.from_pretrained(ENCODER).train(), lambda model, batch: model(**batch).loss
    )
    contenders = {
        "ordinary": lambda: [4 * seconds for seconds in fit(task, loader, 12, **options)],
        "ours": lambda: fit(task, loader, 3, private(expected_batch_size=256), **options),
    }
    times = interleaved(contenders, rounds, statistics.mean)
    return {"256 sentences, over four padded batches of 64": {"ratio": times["ours"] / times["ordinary"]}}
