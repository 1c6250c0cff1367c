"""Attack the whole pipeline, and see how much of the reported epsilon can be shown to be spent.

    python examples/audit.py

A digit classifier trains through a real Trainer beside canary items, each present by the toss of a coin. A present
canary pushes on a weight of its own, far harder than the bound allows. The attack reads the final weights and guesses
the coins. Its count of right guesses gives a lower bound on epsilon, by the one-run method of Steinke, Nasr and
Jagielski (arXiv:2305.08846). Deliberate faults show that the audit can fail.

One fault is in the training code: a clamp on the batch's loss, which lets one outlier silence every other item. The
library must keep the samples apart all the same.
"""

import argparse
import logging
import math
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from scipy import optimize, special, stats
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_persample import DifferentialPrivacy
from lightning_persample.privacy import _clipping, _noise
from lightning_persample.privacy.bands import _noise as _banded

PUSH = 100.0  # the norm of a canary's gradient; the bound is 1
GUESSED = 0.05  # the share of canaries guessed present, and the share guessed absent
RATE = 0.25
FAULTS = ("none", "no clipping", "a tenth of the noise")
BANDED_FAULTS = ("none", "a wrong normalisation")
CLAMP_FAULTS = ("a clamped loss",)
CROWD = 600  # the ordinary items beside the clamp's canaries
ROUNDS = 4  # with bands, how many turns each item has


class Marked(L.LightningModule):
    def __init__(self, canaries):
        super().__init__()
        self.classifier = nn.Linear(64, 10)
        self.marks = nn.Embedding.from_pretrained(torch.zeros(canaries, 1), freeze=False)

    def training_step(self, batch, index):
        pixels, labels, is_digit, mark, push = batch
        losses = F.cross_entropy(self.classifier(pixels), labels, reduction="none")
        return (is_digit * losses - push * self.marks(mark)[:, 0]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def guess(self):
        """The canaries that the attack is surest of, and whether it takes each to be present."""
        ranked = self.marks.weight.detach()[:, 0].argsort()
        each = int(GUESSED * len(ranked))
        return torch.cat([ranked[:each], ranked[-each:]]), torch.arange(2 * each) >= each


class Clamped(Marked):
    """In step `t` every item pushes on weight `t`, and canary `t`, if it is present, has an enormous loss.

    The attack reads each step's released gradient, which the guarantee covers as it does the final weights.
    """

    def __init__(self, canaries):
        super().__init__(canaries)
        self.pushes = []

    def training_step(self, batch, index):
        (turn,) = batch
        losses = 1e9 * (turn == self.global_step) - self.marks(torch.full_like(turn, self.global_step))[:, 0]
        return losses.mean().clamp(max=100)

    def on_before_optimizer_step(self, optimizer):
        self.pushes.append(-float(self.marks.weight.grad[self.global_step]))

    def guess(self):
        return torch.arange(len(self.pushes)), torch.tensor(self.pushes) < 0.5


def dataset(present):
    """The digits, then the canaries. An absent one has no gradient, which keeps the dataset's public size fixed."""
    pixels, labels = (torch.as_tensor(array) for array in load_digits(return_X_y=True))
    digits, canaries = len(labels), len(present)
    return TensorDataset(
        F.pad(pixels.float() / 16, (0, 0, 0, canaries)),
        F.pad(labels, (0, canaries)),
        F.pad(torch.ones(digits), (0, canaries)),
        F.pad(torch.arange(canaries), (digits, 0)),
        F.pad(PUSH * present, (digits, 0)),
    )


def broken(fault):
    """Damages the library's private internals for as long as the block lasts."""
    if fault == "no clipping":
        return mock.patch.object(_clipping.Clipper, "weights", lambda _, norms: norms.new_ones(len(norms)))
    if fault == "a tenth of the noise":
        add = _noise.add_noise
        return mock.patch.object(_noise, "add_noise", lambda sums, due, *a, **k: add(sums, due / 10, *a, **k))
    if fault == "a wrong normalisation":  # The squares of the coefficients have a mean of 1, not a sum of 1.
        init = _banded.BandedNoise.__init__

        def too_large(self, multiplier, secure, column):
            init(self, multiplier, secure, [value * math.sqrt(len(column)) for value in column])

        return mock.patch.object(_banded.BandedNoise, "__init__", too_large)
    return nullcontext()


def lower_bound(canaries, guesses, right, delta, confidence):
    """The largest epsilon that `right` right guesses out of `guesses` rule out, at `confidence`."""

    def excess_chance(epsilon):
        # Under (epsilon, 0)-privacy no guess is right more often than randomized response's. Delta adds a term.
        best = stats.binom(guesses, special.expit(epsilon))
        shortfalls = np.arange(1, right + 1)
        steepest = np.max(np.cumsum(best.pmf(right - shortfalls)) / shortfalls, initial=0)
        return best.sf(right - 1) + 2 * canaries * delta * steepest - (1 - confidence)

    return 0.0 if excess_chance(0) >= 0 else optimize.brentq(excess_chance, 0, 50)


@dataclass(frozen=True)
class Audit:
    reported: float
    lower_bound: float
    right: int
    guesses: int


def audit(*, epsilon, delta, canaries, steps, confidence, fault="none", clipping="flat", bands=1):
    present = torch.as_tensor(np.random.default_rng().random(canaries) < 0.5)
    if fault in CLAMP_FAULTS:  # Each canary has one step, so every step draws every item.
        turns = F.pad(torch.arange(canaries).where(present, -1), (CROWD, 0), value=-1)
        items, model, rate = TensorDataset(turns), Clamped(canaries), 1
    else:
        items, model, rate = dataset(present), Marked(canaries), RATE
    dp = DifferentialPrivacy(target_epsilon=epsilon, delta=delta, max_grad_norm=1.0, clipping=clipping, bands=bands)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(max_steps=steps, callbacks=[dp], accelerator="cpu", enable_model_summary=False, **quiet)
    with broken(fault):
        trainer.fit(model, DataLoader(items, batch_size=min(math.ceil(rate * len(items)), len(items) // bands)))

    guessed, guesses = model.guess()
    right = int((present[guessed] == guesses).sum())
    return Audit(dp.epsilon, lower_bound(canaries, len(guesses), right, delta, confidence), right, len(guesses))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epsilons", type=float, nargs="+", default=[1.0, 3.0])
    parser.add_argument("--delta", type=float, default=1e-6)
    parser.add_argument("--canaries", type=int, default=20_000)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--confidence", type=float, default=0.99)
    parser.add_argument("--clipping", default="flat")
    parser.add_argument("--bands", type=int, default=64, help="for the runs with correlated noise")
    parser.add_argument("--clamp-steps", type=int, default=200, help="for the runs with a clamp, one canary each")
    options = vars(parser.parse_args())
    if options["canaries"] * GUESSED < 1 or not 0 < options["confidence"] < 1:
        parser.error(f"--canaries must be {1 / GUESSED:.0f} or more, and --confidence between 0 and 1")
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")

    wrong = False
    print("| Bands | Fault | Reported epsilon | Right guesses | Lower bound |\n|---|---|---|---|---|")
    bands, steps, canaries, turns = (options.pop(name) for name in ("bands", "steps", "canaries", "clamp_steps"))
    runs = [(1, steps, canaries, fault) for fault in FAULTS] + [(1, turns, turns, fault) for fault in CLAMP_FAULTS]
    runs += [(bands, ROUNDS * bands, canaries, fault) for fault in BANDED_FAULTS]
    for epsilon in options.pop("epsilons"):
        for bands, steps, canaries, fault in runs:
            result = audit(epsilon=epsilon, fault=fault, bands=bands, steps=steps, canaries=canaries, **options)
            right = f"{result.right} of {result.guesses}"
            print(f"| {bands} | {fault} | {result.reported:.2f} | {right} | {result.lower_bound:.2f} |")
            wrong |= fault in ("none", "a clamped loss") and result.lower_bound > result.reported
    if wrong:
        raise SystemExit("The audit exceeded the reported epsilon with no fault put into the library.")


if __name__ == "__main__":
    main()
