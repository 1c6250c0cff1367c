"""Attack the whole pipeline, and see how much of the reported epsilon can be shown to be spent.

    python examples/audit.py

A digit classifier trains through a real Trainer beside canary items, each present by the toss of a coin. A present
canary pushes on a weight of its own, far harder than the bound allows. The attack reads the final weights and guesses
the coins, and `MembershipAudit` turns its right guesses into a lower bound on epsilon. Deliberate faults show that the
audit can fail.

Two more attacks read the released gradients. One has a clamp on the batch's loss in the training code, which would let
one outlier silence every other item. The other looks at the low bits of one noisy gradient.
"""

import argparse
import logging
import math
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_persample import DifferentialPrivacy, MembershipAudit
from lightning_persample.privacy import _clipping, _noise
from lightning_persample.privacy.bands import _noise as _banded

PUSH = 100.0  # the norm of a canary's gradient; the bound is 1
RATE = 0.25
FAULTS = ("none", "no clipping", "a tenth of the noise")
BANDED_FAULTS = ("none", "a wrong normalisation")
CLAMP_FAULTS = ("a clamped loss",)
LOW_BITS_FAULTS = ("low bits, on the grid", "low bits, with no grid")
SOUND = ("none", "a clamped loss", "low bits, on the grid")
ROW = 1 << 16  # the weights that a canary of the low-bits attack pushes on
CROWD = 600  # the ordinary items beside the clamp's canaries
ROUNDS = 4  # with bands, how many turns each item has


class Marked(L.LightningModule):
    def __init__(self, canaries, width=1):
        super().__init__()
        self.classifier = nn.Linear(64, 10)
        self.marks = nn.Embedding.from_pretrained(torch.zeros(canaries, width), freeze=False)

    def training_step(self, batch, index):
        pixels, labels, is_digit, mark, push = batch
        losses = F.cross_entropy(self.classifier(pixels), labels, reduction="none")
        return (is_digit * losses - push * self.marks(mark).sum(1)).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def attack(self, audit, **terms):
        return audit.run(self, lambda batch: self.training_step(batch, 0), **terms)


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

    def attack(self, audit, **terms):
        return audit.evaluate(-torch.tensor(self.pushes), **terms)


class LowBits(Marked):
    """One step, in which a present canary adds `push` to each of its many weights' gradients.

    Where noise nearly cancels the push, their float32 sum is exact, and so a multiple of the push's last bit. Noise
    alone has finer bits there. The attack takes a canary to be absent if it finds those.
    """

    def __init__(self, canaries, batch_size):
        super().__init__(canaries, ROW)
        self.push = 1 / math.sqrt(ROW) / batch_size

    def on_before_optimizer_step(self, optimizer):
        self.released = self.marks.weight.grad.clone()

    def attack(self, audit, **terms):
        small = 0.45 * self.push
        last_bit = 2.0 ** (math.floor(math.log2(small)) - 23)
        finer = (self.released.abs() < small) & ((self.released / last_bit).frac() != 0)
        return audit.evaluate(-finer.sum(1), **terms)


def digits_and_canaries(canaries):
    pixels, labels = (torch.as_tensor(array) for array in load_digits(return_X_y=True))
    ones, zeros = torch.ones(len(labels)), torch.zeros_like(labels)
    digits = TensorDataset(pixels.float() / 16, labels, ones, zeros, 0 * ones)
    marks, blank = torch.arange(canaries), torch.zeros(canaries, 64)
    return digits, TensorDataset(blank, 0 * marks, blank[:, 0], marks, torch.full((canaries,), PUSH))


def broken(fault):
    """Damages the library's private internals for as long as the block lasts."""
    if fault == "no clipping":
        return mock.patch.object(_clipping.Clipper, "weights", lambda _, norms: norms.new_ones(len(norms)))
    if fault == "a tenth of the noise":
        add = _noise.add_noise
        return mock.patch.object(_noise, "add_noise", lambda sums, due, *a, **k: add(sums, due / 10, *a, **k))
    if fault == "low bits, with no grid":
        return mock.patch.object(
            _noise, "add_noise", lambda sums, due, *_, **__: sums.add_(due * torch.randn(len(sums)))
        )
    if fault == "a wrong normalisation":  # The squares of the coefficients have a mean of 1, not a sum of 1.
        init = _banded.BandedNoise.__init__

        def too_large(self, multiplier, secure, column):
            init(self, multiplier, secure, [value * math.sqrt(len(column)) for value in column])

        return mock.patch.object(_banded.BandedNoise, "__init__", too_large)
    return nullcontext()


@dataclass(frozen=True)
class Audit:
    reported: float
    lower_bound: float
    right: int
    guesses: int


def audit(*, epsilon, delta, canaries, steps, confidence, fault="none", clipping="flat", bands=1):
    ordinary, planted = digits_and_canaries(canaries)
    if fault in CLAMP_FAULTS:
        ordinary, planted = TensorDataset(torch.full((CROWD,), -1)), TensorDataset(torch.arange(canaries))
    elif fault in LOW_BITS_FAULTS:
        ordinary = Subset(ordinary, range(32))
    membership = MembershipAudit(planted)
    items = membership.mix_into(ordinary)
    if fault in CLAMP_FAULTS:  # Each canary has one step, so every step draws every item.
        model, rate = Clamped(canaries), 1
    elif fault in LOW_BITS_FAULTS:
        model, rate = LowBits(canaries, len(items)), 1
    else:
        model, rate = Marked(canaries), RATE
    dp = DifferentialPrivacy(target_epsilon=epsilon, delta=delta, max_grad_norm=1.0, clipping=clipping, bands=bands)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(max_steps=steps, callbacks=[dp], accelerator="cpu", enable_model_summary=False, **quiet)
    with broken(fault):
        trainer.fit(model, DataLoader(items, batch_size=min(math.ceil(rate * len(items)), len(items) // bands)))

    result = model.attack(membership, delta=delta, confidence=confidence)
    return Audit(dp.epsilon, result.epsilon_lower_bound, result.right, result.guesses)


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
    if options["canaries"] < 20 or not 0 < options["confidence"] < 1:
        parser.error("--canaries must be 20 or more, and --confidence between 0 and 1")
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")

    wrong = False
    print("| Bands | Fault | Reported epsilon | Right guesses | Lower bound |\n|---|---|---|---|---|")
    bands, steps, canaries, turns = (options.pop(name) for name in ("bands", "steps", "canaries", "clamp_steps"))
    runs = [(1, steps, canaries, fault) for fault in FAULTS] + [(1, turns, turns, fault) for fault in CLAMP_FAULTS]
    runs += [(1, 1, 200, fault) for fault in LOW_BITS_FAULTS]
    runs += [(bands, ROUNDS * bands, canaries, fault) for fault in BANDED_FAULTS]
    for epsilon in options.pop("epsilons"):
        for bands, steps, canaries, fault in runs:
            result = audit(epsilon=epsilon, fault=fault, bands=bands, steps=steps, canaries=canaries, **options)
            right = f"{result.right} of {result.guesses}"
            print(f"| {bands} | {fault} | {result.reported:.2f} | {right} | {result.lower_bound:.2f} |")
            wrong |= fault in SOUND and result.lower_bound > result.reported
    if wrong:
        raise SystemExit("The audit exceeded the reported epsilon with no fault put into the library.")


if __name__ == "__main__":
    main()
