"""The check: the graph method against the loop, on real samples."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_persample.data._micro_batches import collate
from lightning_persample.data._samples import copied, differing_leaves, extents, has_uneven_masks, variant
from lightning_persample.gradients._errors import Mismatch, Unheld, Unplanned, Unsupported
from lightning_persample.gradients._memory import return_freed_memory
from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients.check._comparison import VISIBLE, Run, first_mismatch, roughly_agrees
from lightning_persample.gradients.check._diagnosis import explained
from lightning_persample.gradients.check._fixed_randomness import EXTREME_LEVELS, OTHER_LEVELS, USUAL_LEVEL
from lightning_persample.gradients.check._sandbox import Sandbox, sandbox
from lightning_persample.gradients.forms._micro_batch import MicroBatchGradients, indices_on
from lightning_persample.gradients.graph._backward import Outcome, backward
from lightning_persample.gradients.graph._classify import ClassifiedGraph, GraphPlan, ParameterUse
from lightning_persample.gradients.graph._probe import learn

BatchTraits = frozenset[Hashable]

_MOST_PROBES = 6


def traits_of(samples: Sequence[Any], batch: Any, *, stacked: bool) -> BatchTraits:
    """The ways in which a micro-batch's samples differ. A check covers only those that it saw."""
    uneven = {"masks": has_uneven_masks(batch), "sizes": not stacked and len(set(map(extents, samples))) > 1}
    return frozenset({way for way, found in uneven.items() if found} | differing_leaves(samples))


def visible_uses(
    classified: ClassifiedGraph, uses: list[ParameterUse], part: MicroBatchGradients, share: float
) -> set[int]:
    """The keys of those uses that reach a parameter with more than this share of some sample's gradient."""
    if not uses:
        return set()
    names = {name for name, flag in zip(part.names, _visible(part, share).tolist(), strict=True) if flag}
    return {use.key for use in uses if classified.parameters_of(use) & names}


def any_visible(classified: ClassifiedGraph, outcome: Outcome, part: MicroBatchGradients, share: float) -> Tensor:
    """Whether `visible_uses` would find any of the live ones, as a flag on the device."""
    columns = {name: column for column, name in enumerate(part.names)}
    pairs = [(flag, columns[name]) for use, flag in outcome.unchecked for name in sorted(classified.parameters_of(use))]
    visible = _visible(part, share)
    if not pairs:
        return visible.new_zeros(())
    flags, chosen = zip(*pairs, strict=True)
    return (torch.stack(flags) & visible.index_select(0, indices_on(chosen, visible.device))).any()


def _visible(part: MicroBatchGradients, share: float) -> Tensor:
    squared = part.squared_norms
    return (squared > share**2 * squared.sum(1, keepdim=True)).any(0)


@dataclass
class Coverage:
    """What good checks have shown so far."""

    features: set[Hashable] = field(default_factory=set)
    uses: dict[BatchTraits, set[int]] = field(default_factory=dict)
    samplers: set[int] = field(default_factory=set)  # Uses that were compared while their gradient was not zero.
    summed: bool | None = None  # Whether a scalar loss is a sum and not a mean.
    handling: dict[str, tuple[str, str]] = field(default_factory=dict)  # For explain().

    def checked(self, traits: BatchTraits) -> set[int]:
        return {key for seen, keys in self.uses.items() if traits <= seen for key in keys}


class Checker:
    """Builds up a plan, and compares what it gives with the loop."""

    def __init__(self, by_parameter: bool, shares: bool, max_count: int | None) -> None:
        self.plan = GraphPlan()
        self.coverage = Coverage()
        self.passed = 0
        self._by_parameter = by_parameter
        self._shares = shares
        self._max_count = max_count

    def forget_coverage(self) -> None:
        """Passes are about to be made in another way, of which the checks so far say nothing."""
        self.coverage = Coverage()

    def check_at_size(self, objective: Objective, samples: Sequence[Any]) -> None:
        """Run a whole micro-batch as training does, and compare its first, middle and last rows with the loop."""
        rows = list(dict.fromkeys((len(samples) - 1, 0, len(samples) // 2)))
        if not self.plan.keys:
            return
        return_freed_memory()
        with suppress(Unplanned, Unsupported), sandbox(objective, USUAL_LEVEL, None) as native:
            run = self._run(native, samples, bool(self.coverage.summed))
            if run is None or not run.finite:
                return
            return_freed_memory()
            sketches = {row: native.sketch_of_row(run.part, row) for row in rows}
            del run  # A whole micro-batch's forms and an ordinary gradient would not fit where training does.
            return_freed_memory()
            if all(roughly_agrees(native, sketch, samples[row]) for row, sketch in sketches.items()):
                return
        self._check_at(objective, samples, USUAL_LEVEL)

    def check(
        self,
        objective: Objective,
        few: Sequence[Any],
        everyone: Sequence[Any],
        until: Callable[[], bool],
    ) -> None:
        """Check on a few samples, and go on to other random draws and to `everyone` until what is sought is seen.

        Raises `Unsupported`, with the best explanation, if the graph method is wrong or cannot run.
        """
        for samples in (few, everyone) if len(everyone) > len(few) else (few,):
            if self._check_at(objective, samples, USUAL_LEVEL):
                for level in *EXTREME_LEVELS, OTHER_LEVELS[self.passed % len(OTHER_LEVELS)]:
                    self._check_at(objective, samples, level)
                for level in OTHER_LEVELS:
                    if not until():
                        self._check_at(objective, samples, level)
            if until():
                break

    def _check_at(self, objective: Objective, samples: Sequence[Any], level: float) -> bool:
        """Returns True if the step made a random draw that could change its control flow.

        Rounding can flip a ReLU or a tie, so a mismatch is confirmed before it is raised.
        """
        try:
            return self._compare(objective, samples, level, torch.float32)
        except Unsupported as first:
            failure = first
        # Where the model cannot run in float64, samples with other content have to tell.
        for others, dtype in (samples, torch.float64), ([*map(variant, samples)], torch.float32):
            if not isinstance(failure, Mismatch):
                break
            try:
                return self._compare(objective, others, level, dtype)
            except Mismatch as confirmed:
                failure = confirmed
                break
            except Unsupported:
                continue
        failure = explained(objective, samples, level, failure)
        # Some of NumPy's samplers reject an extreme level over and over. Such a pass covers nothing.
        if level == USUAL_LEVEL or not isinstance(failure, Unheld):
            raise failure
        return True

    def _compare(self, objective: Objective, samples: Sequence[Any], level: float, dtype: torch.dtype) -> bool:
        try:
            with sandbox(objective, level, dtype) as wide:
                run = self._agreeing_run(wide, samples)
            if run is None:
                return wide.randomness.branching
            samples = [samples[position] for position in run.part.positions]
            with sandbox(objective, level, None) as native:
                if wide.was_widened:
                    # Other kernels, and so other nodes, may run in the precision of training.
                    run = self._run(native, samples, bool(self.coverage.summed)) or run
                traits = traits_of(samples, collate(objective.collate_fn, list(map(copied, samples))), stacked=False)
        except (Unsupported, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise Unsupported(
                f"the graph method's check failed with {type(error).__name__}: {error}",
                "Make the step give the same result when it is run again, on any few samples.",
            ) from error
        self._record(run, traits)
        return wide.randomness.branching

    def _record(self, run: Run, traits: BatchTraits) -> None:
        coverage, live = self.coverage, run.outcome.live
        coverage.features |= run.classified.features
        coverage.uses.setdefault(traits, set()).update(visible_uses(run.classified, live, run.part, VISIBLE))
        coverage.samplers.update(use.key for use in live)
        coverage.handling |= run.outcome.handling()
        self.passed += 1

    def _agreeing_run(self, sandbox: Sandbox, samples: Sequence[Any]) -> Run | None:
        """The graph method's result, once it has matched; `None` if these samples can show nothing."""
        shares = self._shares and bool(sandbox.index.batch_norms)
        known = self.coverage.summed
        if known is None and shares:
            single, double = (sandbox.forward([*samples] * copies).loss for copies in (1, 2))
            known = single is not None and double is not None and bool(double.sum() / single.sum() > 1.5)
        positions = list(range(len(samples)))
        mismatches = []
        for summed in (False, True) if known is None else (known,):
            run = self._run(sandbox, [samples[i] for i in positions], summed)
            if run is not None and not run.finite:
                # One bad sample can spoil the rest, so compare without those that are bad on their own.
                positions = [
                    i
                    for i in positions
                    if all(sandbox.map_gradient([samples[i]], lambda _, g: g.isfinite().all()).values())
                ]
                run = self._run(sandbox, [samples[i] for i in positions], summed) if len(positions) > 1 else None
            if run is None:
                return None
            run.part.positions = positions
            mismatch = first_mismatch(sandbox, run, samples, shares, summed)
            if mismatch is None:
                if not run.classified.loss.ndim and bool(run.part.squared_norms.any()):
                    self.coverage.summed = summed
                return run
            mismatches.append(mismatch)
            if run.classified.loss.ndim:
                break
            del run
        raise min(mismatches, key=lambda mismatch: mismatch[0])[1]

    def _run(self, sandbox: Sandbox, samples: Sequence[Any], summed: bool) -> Run | None:
        """The graph method on these samples, probing with more of them while the plan falls short."""
        shares = self._shares and bool(sandbox.index.batch_norms)
        pairs = [(samples[i - 1], samples[i]) for i in range(len(samples))]
        pairs = ([pair for pair in pairs if differing_leaves(pair)] or pairs[:1])[:_MOST_PROBES][::-1]
        while True:
            if self.plan.keys:
                forward = sandbox.forward(samples)
                if forward.loss is None:
                    return None
                try:
                    classified = self.plan.read(forward)
                except Unplanned:
                    if not pairs:
                        raise Unsupported(
                            "the graph changes with the batch in a way that probes of two and three samples miss",
                            "Keep the model's control flow independent of the batch size.",
                        ) from None
                else:
                    outcome = backward(classified, summed=summed, shares=shares)
                    guessed = any(layout and not layout.settled for use in outcome.live for layout in use.layouts)
                    if not (guessed and pairs):
                        part = MicroBatchGradients(list(range(len(samples))), forward.parameters, outcome.forms)
                        return Run(classified, outcome, part, part.measure(self._by_parameter) and not outcome.mixed)
                    del classified, outcome
                del forward
            if not pairs:
                return None
            a, b = pairs.pop()
            traced = self.plan.traced
            self._probe(sandbox, a, b)
            if self.plan.traced and not traced:  # Each sample may take other routes.
                for one, other in *pairs, (a, b):
                    self._probe(sandbox, one, other)

    def _probe(self, sandbox: Sandbox, a: Any, b: Any) -> None:
        first = [] if self._max_count == 2 else [a]
        learn(self.plan, sandbox.forward([*first, b]), sandbox.forward([*first, b, b]))
