"""Measures what a trained model gives away about its training set, from one run."""

import operator
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, IterableDataset, Subset, default_collate

from lightning_persample.data._logical_batch import moved
from lightning_persample.privacy._random import Randomness
from lightning_persample.privacy._settings import check_fraction, check_number

# The shares of the canaries that an attack guesses to be present, and absent. It abstains on the rest.
_GUESSES = ((0.5, 0.5), (0.2, 0.2), (0.05, 0.05), (0.2, 0.0), (0.02, 0.0))


@dataclass(frozen=True, eq=False)
class AuditResult:
    """How well the canaries that were trained on can be told from the others.

    Attributes:
        epsilon_lower_bound: At `confidence`, the training was not private with a smaller epsilon at `delta`.
        auroc: The chance that a present canary scores above an absent one. At 0.5 the attack has learned nothing.
        right: How many guesses were right, in the attack that gave the bound.
        guesses: How many it made.
        scores: Each canary's score, which is higher if it seems present.
        present: Whether each canary was.
    """

    epsilon_lower_bound: float
    auroc: float
    right: int
    guesses: int
    delta: float
    confidence: float
    scores: np.ndarray = field(repr=False)
    present: np.ndarray = field(repr=False)

    def tpr_at(self, fpr: float) -> float:
        """The share of present canaries that are found, while at most the share `fpr` of absent ones are accused."""
        check_number("fpr", fpr, lambda x: 0 <= x <= 1, "a number from 0 to 1")
        absent = np.sort(self.scores[~self.present])[::-1]
        accused = int(fpr * len(absent) + 1e-9)
        return 1.0 if accused == len(absent) else float(np.mean(self.scores[self.present] > absent[accused]))


class MembershipAudit:
    """Tests whether a model memorised its training data, by planting canaries and attacking the trained model.

    Each canary is trained on or not by the toss of a secret coin. The attack guesses the coins from the canaries'
    losses, and its right guesses give a lower bound on epsilon (Steinke, Nasr and Jagielski, arXiv 2305.08846). It
    suits any model and any training. A bound of 0 says that this attack failed, not that the model is private.
    Five choices of how many canaries to guess are tried, and share the chance of error.

    Args:
        canaries: Items in the form of the training set's. Unusual ones, such as mislabelled images or random
            text, give the best bounds, and it takes a hundred or more to show an epsilon of 3.
        seed: Fixes the coins. Ranks that each run the script need one, so that they build the same dataset.
    """

    def __init__(self, canaries: Any, *, seed: int | None = None) -> None:
        _check_indexable("canaries", canaries)
        if len(canaries) < 2:
            raise ValueError(f"An audit needs at least 2 canaries, and a hundred to be of use, found {len(canaries)}.")
        self.canaries = canaries
        randomness = Randomness(None if seed is None else operator.index(seed), rank=0)
        self._present = randomness.stream("canaries", 0).take(len(canaries)) < 128
        self._planted = False

    def mix_into(self, dataset: Any) -> Any:
        """`dataset`, followed by the canaries whose coins came up. A Hugging Face `Dataset` stays one.

        Every call adds the same canaries. Under `group_by`, give each canary a group of its own.
        """
        _check_indexable("dataset", dataset)
        chosen, datasets = np.flatnonzero(self._present).tolist(), sys.modules.get("datasets")
        if isinstance(dataset, getattr(datasets, "Dataset", ())):
            mixed = _with_rows(datasets, dataset, self.canaries, chosen)
        else:
            mixed = ConcatDataset([dataset, Subset(self.canaries, chosen)])
        self._planted = True
        return mixed

    def run(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any], Tensor],
        *,
        delta: float,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        confidence: float = 0.95,
    ) -> AuditResult:
        """Attack the trained `model`. A canary with a low loss is guessed to be present.

        `loss_fn(batch)` gets `collate_fn([canary])` on the model's device, with the model in evaluation mode.
        """
        self._check(delta, confidence)
        device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
        modes = {module: module.training for module in model.modules()}
        model.eval()
        try:
            with torch.no_grad():
                batches = ((collate_fn or default_collate)([self.canaries[at]]) for at in range(len(self._present)))
                losses = torch.stack([_one_loss(loss_fn(moved(batch, device))) for batch in batches])
        finally:
            for module, mode in modes.items():
                module.training = mode
        return self.evaluate(-losses, delta=delta, confidence=confidence)

    def evaluate(self, scores: Any, *, delta: float, confidence: float = 0.95) -> AuditResult:
        """Judge an attack of your own, from a score for each canary that is higher if it seems present."""
        from scipy import stats

        self._check(delta, confidence)
        present, count = self._present, len(self._present)
        scores = np.array(scores.detach().cpu().double().numpy() if isinstance(scores, Tensor) else scores, dtype=float)
        if scores.shape != (count,):
            raise ValueError(f"scores must hold one number for each of the {count} canaries, found {scores.shape}.")
        if np.isnan(scores).any():
            raise ValueError(f"The loss or score of canary {np.isnan(scores).argmax()} is NaN, so it has no rank.")
        if present.all() or not present.any():
            raise ValueError(f"All {count} coins fell alike, so there is nothing to tell apart. Use more canaries.")

        # The best attack is picked after the fact, so they share the chance of being wrong.
        ranked, chance = present[np.argsort(-scores, kind="stable")], (1 - confidence) / len(_GUESSES)
        attacks = []
        for shares in _GUESSES:
            top, bottom = (int(share * count) for share in shares)
            right = int(ranked[:top].sum() + (~ranked[count - bottom :]).sum())
            attacks.append((lower_bound(count, top + bottom, right, delta, chance), top + bottom, right))
        epsilon, guesses, right = max(attacks)
        members = int(present.sum())
        auroc = (stats.rankdata(scores)[present].mean() - (members + 1) / 2) / (count - members)
        return AuditResult(epsilon, float(auroc), right, guesses, delta, confidence, scores, present.copy())

    def _check(self, delta: float, confidence: float) -> None:
        check_number("delta", delta, lambda x: 0 <= x < 1, "a number from 0 to under 1")
        check_fraction("confidence", confidence)
        if not self._planted:
            raise RuntimeError("This audit's canaries were never planted. Train on audit.mix_into(dataset) first.")


def lower_bound(canaries: int, guesses: int, right: int, delta: float, chance: float) -> float:
    """The largest epsilon under which `right` right guesses out of `guesses` have at most this `chance`."""
    from scipy import optimize, special, stats

    shortfalls = np.arange(1, right + 1)

    def excess(epsilon: float) -> float:
        # Under (epsilon, 0)-privacy no guess is right more often than randomized response's. Delta adds a term.
        best = special.expit(epsilon)
        steepest = np.max(np.cumsum(stats.binom.pmf(right - shortfalls, guesses, best)) / shortfalls, initial=0)
        return float(stats.binom.sf(right - 1, guesses, best) + 2 * canaries * delta * steepest - chance)

    return 0.0 if excess(0) >= 0 else float(optimize.brentq(excess, 0, 50, xtol=1e-9))


def _check_indexable(name: str, items: Any) -> None:
    if isinstance(items, (str, Mapping, IterableDataset)) or not all(
        hasattr(items, a) for a in ("__len__", "__getitem__")
    ):
        raise TypeError(f"{name} must be a list or a dataset with a length and an index, found {type(items).__name__}.")


def _one_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"loss_fn must return a tensor with one loss for its batch of one canary, found {found}.")
    return loss.reshape(())


def _with_rows(datasets: Any, dataset: Any, canaries: Any, chosen: list[int]) -> Any:
    """A Hugging Face `dataset` with the chosen canaries after it, in its own format."""
    stored = canaries.with_format(None) if isinstance(canaries, datasets.Dataset) else canaries
    rows, names = [stored[at] for at in range(len(stored))], dataset.column_names
    for at, row in enumerate(rows):
        if not isinstance(row, Mapping) or set(row) != set(names):
            raise ValueError(f"Canary {at} must be a dict with just the dataset's columns: {', '.join(names)}.")
    added = datasets.Dataset.from_dict({name: [rows[at][name] for at in chosen] for name in names}, dataset.features)
    form = dict(dataset.format)
    options = form.pop("format_kwargs")
    return datasets.concatenate_datasets([dataset.with_format(None), added]).with_format(**form, **options)
