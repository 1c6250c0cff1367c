"""Choosing between the graph method and the loop for each micro-batch, and checking when that is due."""

import random
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import torch

from lightning_persample.data._micro_batches import NOT_COLLATED, MicroBatch, collate, stacks
from lightning_persample.data._samples import copied
from lightning_persample.gradients._errors import Mixing, SamplesMixError, Unplanned, Unsupported
from lightning_persample.gradients._explain import explanation
from lightning_persample.gradients._loop import gradient_of, loss_alone, warn_of_class_weights
from lightning_persample.gradients._memory import require_room
from lightning_persample.gradients._objective import Objective, dry_run, is_dry_run
from lightning_persample.gradients._result import SampleGradients
from lightning_persample.gradients.check._checker import Checker, traits_of, visible_taps
from lightning_persample.gradients.check._comparison import VISIBLE
from lightning_persample.gradients.check._fixed_randomness import USUAL_LEVEL
from lightning_persample.gradients.check._sample_choice import pick
from lightning_persample.gradients.check._sandbox import sandbox
from lightning_persample.gradients.check._shared_draws import refuse_shared_draws
from lightning_persample.gradients.forms._micro_batch import LoopGradient, MicroBatchGradients
from lightning_persample.gradients.graph._backward import backward
from lightning_persample.gradients.graph._classify import ClassifiedGraph
from lightning_persample.gradients.graph._forward import Forward, plain_operations, run_forward, uncompiled
from lightning_persample.model._index import ModelIndex
from lightning_persample.model._snapshot import untouched

METHODS = ("auto", "graph", "loop")

_FIRST_SAMPLES, _LATER_SAMPLES = 4, 3
_SHORTEST_GAP, _LONGEST_GAP = 16, 200  # The mean number of micro-batches between routine checks grows between these.
_MOST_MISSES = 5


def check_method(method: str) -> None:
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, METHODS))}, found {method!r}.")


class Runner:
    """Gives each micro-batch's per-sample gradients. The graph method runs only on what a check has vouched for.

    `mixing` says what to do when samples affect each other: use the `"loop"`, `"raise"`, or, for BatchNorm alone,
    give each sample's `"share"` of the batch's gradient. `by_parameter` makes each parameter's norm exact on its own.
    """

    def __init__(
        self,
        objective: Objective,
        *,
        method: str = "auto",
        mixing: Literal["loop", "raise", "share"] = "loop",
        by_parameter: bool = False,
    ) -> None:
        check_method(method)
        self.objective = objective
        self.mismatched = False
        self._asked = method
        self._mixing = mixing
        self._by_parameter = by_parameter
        self._checker = Checker(by_parameter, shares=mixing == "share")
        self._fallback: Unsupported | None = None
        self._said: set[str] = set()
        self._only_singles = False
        self._draws_seen: set[Hashable] = set()  # The kinds of step that were searched for shared draws in full.
        self._coin = random.Random()
        self._calls = self._next_check = self._misses = 0

    @property
    def method(self) -> str:
        return "loop" if self._looping or (self._only_singles and not self.checks_passed) else "graph"

    @property
    def checks_passed(self) -> int:
        return self._checker.passed

    @property
    def _looping(self) -> bool:
        return self._asked == "loop" or self._fallback is not None

    def explain(self) -> str:
        """A table of how each parameter is handled, and why."""
        why_loop = None
        if self._fallback is not None:
            why_loop = f"{self._fallback.cause}.\nTo restore the graph method: {self._fallback.remedy}"
        elif self.method == "loop":
            why_loop = 'method="loop" was asked for.' if self._looping else "no two samples have shared a micro-batch."
        return explanation(self.objective.model, self._checker.coverage.handling, self.checks_passed, why_loop)

    def check(self, samples: Sequence[Any]) -> None:
        """Check on a few of these uncollated samples now."""
        self._remark(ModelIndex.of(self.objective.model), samples[0])
        self._check(samples, _FIRST_SAMPLES)

    def gradients(self, micro_batches: Iterable[MicroBatch]) -> SampleGradients:
        """The gradients of all these samples, kept together."""
        micro_batches, parts, parameters = list(micro_batches), list[MicroBatchGradients](), self.objective.trainable()
        count, looped, room = sum(len(micro.samples) for micro in micro_batches), False, False
        for micro in micro_batches:
            for part in self.parts(micro):
                if isinstance(part, LoopGradient):
                    looped |= len(micro.samples) > 1
                    if not room and (self._looping or len(micro_batches) == count):
                        require_room(parameters, count - len(parts) - 1, "Keeping the loop method's gradients")
                        room = True
                parts.append(part)
        looped |= all(isinstance(part, LoopGradient) for part in parts)
        return SampleGradients(parts, self.objective.trainable(), "loop" if looped else "graph")

    def parts(self, micro: MicroBatch) -> Iterator[MicroBatchGradients]:
        """One part on the graph method, and on the loop one a sample, made as it is asked for."""
        index = ModelIndex.of(self.objective.model)
        self._remark(index, micro.samples[0])
        again = False
        if len(micro.samples) > 1 and not self._looping:
            self._calls += 1
            if self._calls > self._next_check:
                self._check(micro.samples, _LATER_SAMPLES if self.checks_passed else _FIRST_SAMPLES)
        if len(micro.samples) > 1 and not self._looping:
            if part := self._graph_part(micro, index):
                yield part
                return
            again = True
        self._only_singles |= len(micro.samples) == 1
        parameters = None
        for position, sample in zip(micro.positions, micro.samples, strict=True):
            batch = micro.batch if len(micro.samples) == 1 else NOT_COLLATED
            with self._again() if again else nullcontext():
                with uncompiled():
                    loss = loss_alone(self.objective, sample, batch)
                    parameters = parameters or self.objective.trainable()
                    parts = [LoopGradient(position, parameters, gradient_of(loss, parameters))]
                del loss
            yield parts.pop()  # Holding no reference, so that the caller can free it before the next is made.

    @contextmanager
    def _again(self) -> Iterator[None]:
        with dry_run(), untouched(self.objective.model, generators=False):
            yield

    def _graph_part(self, micro: MicroBatch, index: ModelIndex) -> MicroBatchGradients | None:
        """The graph method's result, or `None` if the loop has to do this micro-batch again."""
        objective, plan, coverage, samples = self.objective, self._checker.plan, self._checker.coverage, micro.samples
        batch = (
            micro.batch
            if not is_dry_run() and micro.batch is not NOT_COLLATED
            else collate(objective.collate_fn, samples)
        )
        traits = traits_of(samples, batch, stacked=stacks(objective.collate_fn))
        forward = run_forward(objective, index, batch, len(samples))
        if forward.loss is None:  # One sample may be the reason, and must not silence the others.
            return None
        reading = self._read(forward)
        if reading is None and self._verify(samples, lambda: self._read(forward) is not None):
            reading = self._read(forward)
        if reading is None:
            return None

        shares = self._mixing == "share" and bool(index.batch_norms)
        summed, corrections = bool(coverage.summed), plan.corrections
        try:
            outcome = backward(reading, summed=summed, checked=coverage.checked(traits), shares=shares)
        except Unsupported as failure:
            self._fall_back(failure)
            return None
        part = MicroBatchGradients(micro.positions, forward.parameters, outcome.forms)
        if not (part.measure(self._by_parameter) or shares) or outcome.mixed:
            return None

        # A tap that had no gradient, or too little to compare, is checked as soon as it has enough.
        due = visible_taps(reading, outcome.live, part, 5 * VISIBLE)
        samplers = {tap.key for tap in outcome.live if tap.call} - coverage.samplers
        if due or samplers:
            if not self._verify(samples, lambda: due <= coverage.checked(traits) and samplers <= coverage.samplers):
                return None
            if (summed, corrections) != (bool(coverage.summed), plan.corrections):
                with self._again():
                    return self._graph_part(micro, index)
        return part

    def _read(self, forward: Forward) -> ClassifiedGraph | None:
        """The graph, if everything in it has been through a check."""
        try:
            reading = self._checker.plan.read(forward)
        except (Unplanned, Unsupported):
            return None
        return reading if reading.features <= self._checker.coverage.features else None

    def _verify(self, samples: Sequence[Any], seen: Callable[[], bool]) -> bool:
        """Check until something new has been seen, and say whether it was."""
        passed = self.checks_passed
        self._check(samples, _FIRST_SAMPLES, until=seen)
        if self._looping or seen():
            return not self._looping
        self._misses += self.checks_passed > passed
        if self._misses == _MOST_MISSES:
            cause = "training keeps running operations that its checks do not, so they cannot be checked"
            self._fall_back(Unsupported(cause, "Make the step take the same path when it is run again."))
        return False

    def _check(self, samples: Sequence[Any], count: int, *, until: Callable[[], bool] | None = None) -> None:
        if self._looping:
            return
        few = pick(samples, self.objective.collate_fn, count)
        if len(few) < 2:
            self._only_singles = True
            return
        try:
            self._checker.check(self.objective, few, everyone=samples, until=until or (lambda: True))
            if self._mixing == "raise":
                features = self._checker.coverage.features
                refuse_shared_draws(self.objective, few, thorough=features != self._draws_seen)
                self._draws_seen = set(features)
        except Unsupported as failure:
            if not (self._mixing == "share" and ModelIndex.of(self.objective.model).batch_norms):
                with dry_run(), untouched(self.objective.model):  # An error of the model's own outranks any fall-back.
                    loss_alone(self.objective, copied(few[0]))
            self._fall_back(failure)
        gap = min(max(2 * self._calls, _SHORTEST_GAP), _LONGEST_GAP)
        self._next_check = self._calls + self._coin.randint(gap // 2, 3 * gap // 2)

    def _fall_back(self, failure: Unsupported) -> None:
        self.mismatched = True
        if isinstance(failure, Mixing) and (self._mixing == "raise" or self._asked == "graph"):
            raise SamplesMixError(
                f"Per-sample gradients cannot be taken from this batch: {failure.cause}. {failure.remedy} "
                'Or pass method="loop", which runs each sample alone, and so trains without that interaction.'
            )
        if self._asked == "graph":
            raise RuntimeError(
                f'method="graph" cannot be used: {failure.cause}. {failure.remedy} Or pass method="auto" or "loop".'
            )
        self._fallback = failure
        warnings.warn(
            f"Using the slower loop method, one sample at a time, because {failure.cause}. "
            f"To restore the graph method: {failure.remedy}",
            stacklevel=2,
        )

    def _remark(self, index: ModelIndex, sample: Any) -> None:
        """What is done once for a model, and what the user should know about it."""
        shares = self._mixing == "share" and bool(index.batch_norms)
        if index.lazy and self._is_new("lazy"):  # In a check, they would get constant draws for weights.
            with dry_run(), untouched(self.objective.model), torch.enable_grad():
                self.objective.evaluate(collate(self.objective.collate_fn, [copied(sample)] * (1 + shares)), 1 + shares)
        if index.compiled and self._is_new("compiled"):
            warnings.warn(
                "The model is under torch.compile, which hides its operations, so it runs uncompiled while "
                "per-sample gradients are taken.",
                stacklevel=2,
            )
        if shares and self._is_new("shares"):
            warnings.warn(
                f"BatchNorm in training mode ('{index.batch_norms[0]}') couples the samples, so each gradient is "
                "that sample's share of the batch's gradient, not the gradient that it would have alone.",
                stacklevel=2,
            )
        if not shares and self._is_new("class weights"):
            with sandbox(self.objective, USUAL_LEVEL, None), plain_operations(index):
                warn_of_class_weights(loss_alone(self.objective, copied(sample)))

    def _is_new(self, remark: str) -> bool:
        new = remark not in self._said
        self._said.add(remark)
        return new
