"""Choosing between the graph method and the loop for each micro-batch."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch

from lightning_persample.data._group_batches import RowByRow, rows_by_group
from lightning_persample.data._micro_batches import NOT_COLLATED, MicroBatch, collate, stacks
from lightning_persample.data._samples import copied
from lightning_persample.gradients._errors import MethodError, Mixing, SamplesMixError, Unsupported, WrongAlone
from lightning_persample.gradients._explain import explanation
from lightning_persample.gradients._graph import CheckedGraph, Outdated
from lightning_persample.gradients._group_graph import GroupGraph
from lightning_persample.gradients._loop import (
    learns_only_from_batches,
    loss_alone,
    sample_gradient,
    streams,
    warn_of_class_weights,
)
from lightning_persample.gradients._memory import require_room
from lightning_persample.gradients._objective import Objective, dry_run
from lightning_persample.gradients._passes import Passes
from lightning_persample.gradients._result import SampleGradients
from lightning_persample.gradients.check._checker import traits_of
from lightning_persample.gradients.check._fixed_randomness import USUAL_LEVEL
from lightning_persample.gradients.check._sample_choice import pick
from lightning_persample.gradients.check._sandbox import sandbox
from lightning_persample.gradients.forms._micro_batch import LoopGradient, MicroBatchGradients
from lightning_persample.gradients.graph._forward import plain_operations, uncompiled
from lightning_persample.model._index import ModelIndex
from lightning_persample.model._snapshot import untouched

METHODS = ("auto", "graph", "loop")
NOTHING_ALONE = (
    "The loss has a gradient of zero on one sample alone, as a Cox or InfoNCE loss does, so nothing would be learned "
    "from each sample's own gradient. Make one item of the dataset out of each risk set, or each group of negatives, "
    "and compute the loss within the item."
)
_FEW = 8


def check_method(method: str) -> None:
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, METHODS))}, found {method!r}.")


def _is_single(micro: MicroBatch) -> bool:
    """Whether it holds one sample, which may be a group of rows."""
    return micro.positions[0] == micro.positions[-1]


class Runner:
    """Gives each micro-batch's per-sample gradients, by the graph method where that is right and else by the loop.

    With `mixing="share"`, samples that BatchNorm couples each get their share of the batch's gradient. `by_parameter`
    makes each parameter's norm exact on its own. `max_count` is the most samples that a check may run at once.
    With `grouped`, neighbours that share a position in a micro-batch are the rows of one sample, and run as one batch.
    """

    def __init__(
        self,
        objective: Objective,
        *,
        method: str = "auto",
        mixing: Literal["loop", "share"] = "loop",
        by_parameter: bool = False,
        max_count: int | None = None,
        passes: Passes | None = None,
        grouped: bool = False,
    ) -> None:
        check_method(method)
        self.objective = objective
        self._asked, self._shares, self._max_count = method, mixing == "share", max_count
        self._grouped, kind = grouped, GroupGraph if grouped else CheckedGraph
        self._graph = kind(by_parameter=by_parameter, shares=self._shares, max_count=max_count)
        self._passes = passes or Passes()
        self._fallback: Unsupported | None = None
        self._said: set[str] = set()
        self._only_singles = False

    @property
    def method(self) -> str:
        return "loop" if self._looping or (self._only_singles and not self.checks_passed) else "graph"

    @property
    def checks_passed(self) -> int:
        return self._graph.checker.passed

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
        return explanation(self.objective.model, self._graph.checker.coverage.handling, self.checks_passed, why_loop)

    def check(self, samples: Sequence[Any]) -> None:
        """Check on a few of these uncollated samples now."""
        self._remark(samples[0])
        while not self._looping:
            try:
                self._passes.check(self.objective, self._graph, samples)
                self._only_singles |= not self.checks_passed
                return
            except Unsupported as failure:
                self._recover(failure, samples)

    def gradients(self, micro_batches: Iterable[MicroBatch]) -> SampleGradients:
        """The gradients of all these samples, kept together."""
        micro_batches, parts, parameters = list(micro_batches), list[MicroBatchGradients](), self.objective.trainable()
        count, looped, room = sum(len(micro.samples) for micro in micro_batches), False, False
        for micro in micro_batches:
            for part in self.parts(micro):
                if isinstance(part, LoopGradient):
                    looped |= len(micro.samples) > 1 and not (self._graph.unpadded and not self._looping)
                    if not room and (self._looping or len(micro_batches) == count):
                        require_room(parameters, count - len(parts) - 1, "Keeping the loop method's gradients")
                        room = True
                parts.append(part)
        looped |= all(isinstance(part, LoopGradient) for part in parts)
        return SampleGradients(parts, self.objective.trainable(), "loop" if looped else "graph")

    def parts(self, micro: MicroBatch) -> Iterator[MicroBatchGradients]:
        """The micro-batch's gradients, made as they are asked for: on the loop, one sample's at a time."""
        self._remark(micro.samples[0])
        if not _is_single(micro) and not self._looping and self._graph.due():
            self.check(micro.samples)
        self._only_singles |= _is_single(micro)
        return self._parts(micro, again=False)

    def _parts(self, micro: MicroBatch, *, again: bool, may_redo: bool = True) -> Iterator[MicroBatchGradients]:
        """`again` says that these samples have had their one real call."""
        if _is_single(micro) or self._looping:
            yield from self._by_loop(micro, again)
            return
        pieces = self._graph.pieces(micro)
        if len(pieces) > 1:
            for piece in pieces:
                yield from self._parts(piece, again=again)
            return
        everyone = list(range(len(micro.samples)))
        try:
            with self._calling(again):
                found, suspects = self._by_graph(micro)
        except (Outdated, Unsupported) as failure:
            self._passes.finish()
            if isinstance(failure, Unsupported):
                self._recover(failure, micro.samples)
            yield from self._parts(micro.select(everyone), again=True)
            return
        if found:
            yield found.pop()  # Holding no reference, so that the caller can free it before the next is made.
            self._passes.finish()
            return
        self._passes.finish()

        # Without its bad samples the rest goes by the graph method again, since the loop rounds it differently.
        bad, rows = list[int](), rows_by_group(micro)
        for suspect in suspects if may_redo else ():
            for gradient in self._by_loop(micro.select(rows[suspect]), again=True):
                if not 0 < float(gradient.squared_norms.sum()) < math.inf:
                    bad += rows[suspect]
                    yield gradient
                del gradient
        rest = micro.select([row for row in everyone if row not in bad])
        yield from self._parts(rest, again=True, may_redo=False) if bad and rest.samples else self._by_loop(rest, True)

    def _by_graph(self, micro: MicroBatch) -> tuple[list[MicroBatchGradients], Sequence[int]]:
        """The gradients if the graph method gave them, and else the samples that may have spoiled the pass."""
        objective, samples = self.objective, micro.samples
        batch = collate(objective.collate_fn, samples) if micro.batch is NOT_COLLATED else micro.batch
        traits = traits_of(samples, batch, stacked=stacks(objective.collate_fn))
        forward = self._passes.together(objective, self._graph, samples, batch)
        if forward is None:
            return [], ()
        if forward.loss is None:  # One sample may be the reason, and must not silence the others.
            return [], range(len(set(micro.positions)))
        gradients, finite = self._graph.gradients(objective, forward, micro, traits) or (None, False)
        if gradients is None or finite:
            return [gradients] if gradients else [], ()
        return [], (~gradients.squared_norms.sum(1).isfinite()).nonzero().flatten().tolist()

    def _by_loop(self, micro: MicroBatch, again: bool) -> Iterator[MicroBatchGradients]:
        if isinstance(micro, RowByRow):
            yield self._mean_of_rows(micro, again)
            return
        parameters = None
        for one in [micro] if _is_single(micro) else map(micro.select, rows_by_group(micro)):
            with self._calling(again), uncompiled():
                loss = self._loss_of(one)
                parameters = parameters or self.objective.trainable()
                found = [sample_gradient(one.positions[0], loss, parameters)]
                del loss
            yield found.pop()
            self._passes.finish()

    def _loss_of(self, one: MicroBatch) -> torch.Tensor | None:
        if not isinstance(self._fallback, WrongAlone) or len(one.samples) > 1:
            return self._passes.alone(self.objective, one.samples, one.batch)
        loss = self._passes.alone(self.objective, [one.samples[0], copied(one.samples[0])], NOT_COLLATED)
        return None if loss is None else loss / self._fallback.copies

    def _mean_of_rows(self, group: RowByRow, again: bool) -> LoopGradient:
        if streams(parameters := self.objective.trainable()):  # No mean can be kept, so the rows' graphs are.
            losses = []
            for one in group.pieces:
                with self._calling(again), uncompiled():
                    losses.append(self._passes.alone(self.objective, one.samples, one.batch))
                self._passes.finish()
            terms = [loss / len(group.pieces) for loss in losses if loss is not None]
            with uncompiled():
                return sample_gradient(group.positions[0], torch.stack(terms).sum() if terms else None, parameters)
        mean: dict[str, torch.Tensor] = {}
        for piece in group.pieces:
            for row in self._by_loop(piece, again):
                for name, form in row.forms.items():
                    share = form.dense()[0] / len(group.pieces)
                    mean[name] = mean[name].add_(share) if name in mean else share
        return LoopGradient(group.positions[0], self.objective.trainable(), mean)

    def _calling(self, again: bool) -> AbstractContextManager[None]:
        return self._again() if again else nullcontext()

    @contextmanager
    def _again(self) -> Iterator[None]:
        with dry_run(), untouched(self.objective.model, generators=False):
            yield

    def _recover(self, failure: Unsupported, samples: Sequence[Any]) -> None:
        """Adapt the graph method to a failure, or leave it for the loop, or raise."""
        if self._graph.adapt(failure):
            return
        if not (self._shares and ModelIndex.of(self.objective.model).batch_norms):
            with dry_run(), untouched(self.objective.model):  # An error of the model's own outranks any fall-back.
                loss_alone(self.objective, copied(samples[0]))
        # On the loop the rows of a group still meet, so that is no loss, unless earlier passes are now in doubt.
        refused = self._asked == "graph" or (self._passes.refuses_mixing and (self._passes.used or not self._grouped))
        if isinstance(failure, Mixing) and refused:
            offer = 'Or pass method="loop", which runs each sample alone, and so trains without that interaction.'
            advice = NOTHING_ALONE if self.learns_nothing_alone(samples) else f"{failure.remedy} {offer}"
            raise SamplesMixError(f"Per-sample gradients cannot be taken from this batch: {failure.cause}. {advice}")
        if self._asked == "graph":
            raise MethodError(
                f'method="graph" cannot be used: {failure.cause}. {failure.remedy} Or pass method="auto" or "loop".'
            )
        self._fallback = failure
        warnings.warn(
            f"Using the slower loop method, one {'group' if self._grouped else 'sample'} at a time, because "
            f"{failure.cause}. To restore the graph method: {failure.remedy}",
            stacklevel=2,
        )

    def learns_nothing_alone(self, samples: Sequence[Any]) -> bool:
        """Whether the loop would get a gradient of zero from samples that have one as a batch."""
        few = pick(samples, self.objective.collate_fn, min(_FEW, self._max_count or _FEW))
        return bool(few) and not self._grouped and learns_only_from_batches(self.objective, few)

    def start_lazy_layers(self, sample: Any) -> None:
        """Give lazy layers their first weights, which in a check would be constant draws."""
        index = ModelIndex.of(self.objective.model)
        if index.lazy and self._is_new("lazy"):
            count = 1 + (self._shares and bool(index.batch_norms))
            with dry_run(), untouched(self.objective.model), torch.enable_grad():
                self.objective.evaluate(collate(self.objective.collate_fn, [copied(sample)] * count), count)

    def _remark(self, sample: Any) -> None:
        """What is done once for a model, and what the user should know about it."""
        self.start_lazy_layers(sample)
        index = ModelIndex.of(self.objective.model)
        shares = self._shares and bool(index.batch_norms)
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
