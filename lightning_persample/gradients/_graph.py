"""The graph method, run only on what a check has covered."""

import random
import warnings
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_persample.data._micro_batches import MicroBatch
from lightning_persample.data._samples import extents
from lightning_persample.gradients._errors import FunctionOfSums, SeesPadding, Unplanned, Unsupported
from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients.check._checker import BatchTraits, Checker, any_visible, visible_uses
from lightning_persample.gradients.check._comparison import VISIBLE
from lightning_persample.gradients.check._sample_choice import pick
from lightning_persample.gradients.forms._micro_batch import MicroBatchGradients
from lightning_persample.gradients.graph._backward import Outcome, backward
from lightning_persample.gradients.graph._classify import ClassifiedGraph
from lightning_persample.gradients.graph._forward import Forward
from lightning_persample.gradients.trace._own_sums import Sums, with_own_sums

_FIRST_SAMPLES, _LATER_SAMPLES = 4, 3
_SHORTEST_GAP, _LONGEST_GAP = 16, 200  # The mean number of micro-batches between routine checks grows between these.
_MOST_MISSES = 5
_SAME_LOSS = 0.02  # Half precision rounds a loss by less.


class Outdated(Exception):
    """A check has corrected what this pass relied on, so it has to be made again."""


class CheckedGraph:
    """Turns a forward pass into per-sample gradients, checking first whatever in it is new.

    Its methods raise `Unsupported` where the graph method is wrong or cannot run. With `shares`, samples that BatchNorm
    couples each get their share of the batch's gradient. No check runs more than `max_count` samples at once.
    """

    def __init__(self, *, by_parameter: bool, shares: bool, max_count: int | None) -> None:
        self._by_parameter, self._shares, self._max_count = by_parameter, shares, max_count
        self.checker = Checker(by_parameter, shares, max_count)
        self.sums: Sums = {}
        self.unpadded = False
        self._schedule = random.Random(0)  # Ranks check at the same steps, as their passes may hold collectives.
        self._calls = self._next_check = self._misses = 0
        self._sums_where: str | None = None

    def adapt(self, failure: Unsupported) -> bool:
        """Change how passes are made so as to avoid this failure. Returns False if nothing would."""
        if isinstance(failure, FunctionOfSums) and not failure.sums.items() <= self.sums.items():
            if self.sums.keys() & failure.sums.keys() and any(
                self.sums.get(k, v) != v for k, v in failure.sums.items()
            ):
                return False
            self._sums_where = self._sums_where if self.sums else failure.where
            self.sums = self.sums | failure.sums
        elif isinstance(failure, SeesPadding) and not self.unpadded:
            self.unpadded = True
            warnings.warn(
                f"Per-sample gradients are taken in groups of equal length, with no padding, because {failure.cause}. "
                "Validation and prediction are still padded, so a model that is trained on these gradients can score "
                f"far worse than it deserves. {failure.remedy}",
                stacklevel=2,
            )
        else:
            return False
        self.checker.forget_coverage()
        self._next_check = 0
        return True

    def pieces(self, micro: MicroBatch) -> list[MicroBatch]:
        """The parts of a micro-batch that can each run as one batch."""
        alike: dict[Any, list[int]] = {}
        for row, sample in enumerate(micro.samples if self.unpadded else ()):
            alike.setdefault(extents(sample), []).append(row)
        return [micro.select(rows) for rows in alike.values()] if len(alike) > 1 else [micro]

    def objective(self, objective: Objective) -> Objective:
        """The objective as the graph method runs it."""
        return with_own_sums(objective, self.sums)

    def due(self) -> bool:
        """Count one micro-batch, and say whether a routine check should come before it."""
        self._calls += 1
        return self._calls > self._next_check

    def check(self, objective: Objective, samples: Sequence[Any], until: Callable[[], bool] = lambda: True) -> None:
        """Compare with the loop on a few of these samples."""
        count = min(_LATER_SAMPLES if self.checker.passed else _FIRST_SAMPLES, self._max_count or len(samples))
        few = pick(samples, objective.collate_fn, count, unpadded=self.unpadded)
        if len(few) > 1:
            self.checker.check(with_own_sums(objective, self.sums, self._compare_losses), few, samples, until)
            gap = min(max(2 * self._calls, _SHORTEST_GAP), _LONGEST_GAP)
            self._next_check = self._calls + self._schedule.randint(gap // 2, 3 * gap // 2)

    def check_at_size(self, objective: Objective, samples: Sequence[Any]) -> None:
        """Compare some rows of this very micro-batch with the loop, as its size or a row's place may matter."""
        self.checker.check_at_size(with_own_sums(objective, self.sums, self._compare_losses), samples)

    def _compare_losses(self, whole: Tensor, own: Tensor) -> None:
        total = float(own.detach().float().sum())
        gap = min(abs(float(whole.detach()) - each) / (abs(each) or 1) for each in (total, total / len(own)))
        if self._sums_where is not None and gap > _SAME_LOSS:
            warnings.warn(
                f"The loss is a function of sums over the batch ({self._sums_where}), as when it divides by the "
                "batch's count of tokens. Each sample is trained on the value that it has alone, which weighs the "
                "samples otherwise than a batch does. To train alike with and without per-sample gradients, "
                "compute one loss for each sample, and return their mean.",
                stacklevel=2,
            )
            self._sums_where = None

    def gradients(
        self, objective: Objective, forward: Forward, micro: MicroBatch, traits: BatchTraits
    ) -> tuple[MicroBatchGradients, bool] | None:
        """The gradients and whether all are finite, or `None` if the loop has to do this micro-batch."""
        plan, coverage, samples = self.checker.plan, self.checker.coverage, micro.samples
        graph = self._read(forward)
        if graph is None and self._verify(objective, samples, lambda: self._read(forward) is not None):
            graph = self._read(forward)
        if graph is None:
            return None
        shares = self._shares and bool(forward.index.batch_norms)
        summed, corrections = bool(coverage.summed), plan.corrections
        outcome, gradients = self._backward(
            graph, micro, summed=summed, checked=coverage.checked(traits), shares=shares
        )

        def needs_a_check() -> Tensor:
            new = [flag for use, flag in outcome.unchecked if use.call and use.key not in coverage.samplers]
            return torch.stack([any_visible(graph, outcome, gradients, 5 * VISIBLE), *new]).any()

        if not (gradients.measure(self._by_parameter, needs_a_check if outcome.unchecked else None) or shares):
            return gradients, False
        if outcome.mixed:
            return None
        if gradients.all_clear:
            return gradients, True

        # A use of a parameter that had no gradient, or too little to compare, is checked as soon as it has enough.
        due = visible_uses(graph, outcome.live, gradients, 5 * VISIBLE)
        samplers = {use.key for use in outcome.live if use.call} - coverage.samplers
        if due or samplers:
            if not self._verify(
                objective, samples, lambda: due <= coverage.checked(traits) and samplers <= coverage.samplers
            ):
                return None
            if (summed, corrections) != (bool(coverage.summed), plan.corrections):
                raise Outdated
        return gradients, True

    def _backward(
        self, graph: ClassifiedGraph, micro: MicroBatch, *, summed: bool, checked: Container[int], shares: bool
    ) -> tuple[Outcome, MicroBatchGradients]:
        outcome = backward(graph, summed=summed, checked=checked, shares=shares)
        return outcome, MicroBatchGradients(micro.positions, graph.forward.parameters, outcome.forms)

    def covers(self, forward: Forward, traits: BatchTraits) -> bool:
        """Whether passes like this one have been through a check."""
        return self._read(forward) is not None and bool(self.checker.coverage.checked(traits))

    def _read(self, forward: Forward) -> ClassifiedGraph | None:
        """The classified graph, if everything in it has been through a check."""
        try:
            graph = self.checker.plan.read(forward)
        except (Unplanned, Unsupported):
            return None
        return graph if graph.features <= self.checker.coverage.features else None

    def _verify(self, objective: Objective, samples: Sequence[Any], seen: Callable[[], bool]) -> bool:
        """Run checks until `seen()` holds. Returns False if this micro-batch needs the loop."""
        passed = self.checker.passed
        self.check(objective, samples, seen)
        if seen():
            return True
        self._misses += self.checker.passed > passed
        if self._misses == _MOST_MISSES:
            cause = "training keeps running operations that its checks do not, so they cannot be checked"
            raise Unsupported(cause, "Make the step take the same path when it is run again.")
        return False
