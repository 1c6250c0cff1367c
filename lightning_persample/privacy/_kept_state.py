"""State that a call takes from its sample. It is always put back, so privacy does not rest on anything here.

Putting it back changes what the code computes if a later call would have read it. That is refused, since the user then
meant something else. Any other such state is withheld, and named once.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_persample import _torch
from lightning_persample.data._made_up import Fill, made_up_sample
from lightning_persample.data._micro_batches import collate, stacks
from lightning_persample.data._samples import same_leaves
from lightning_persample.data._signature import Signature
from lightning_persample.gradients._caller import Caller
from lightning_persample.gradients._remarks import Remarks
from lightning_persample.gradients.loop._changes import CONTENTS, Change
from lightning_persample.gradients.loop._reach import contents_of
from lightning_persample.gradients.recording._proxies import Number
from lightning_persample.gradients.recording._recording import Recording, Style, agree, record
from lightning_persample.model._index import ModelIndex
from lightning_persample.privacy._batch_norm import batch_norm_problems
from lightning_persample.privacy._errors import refuse, some
from lightning_persample.privacy._side_effects import differences

THAWED = (
    "is frozen or thawed in the middle of a step, after the step's noise was drawn. "
    "Set requires_grad between optimizer steps, as in on_train_epoch_start, and not in training_step."
)
_FROM_DATA = (
    "is changed by the forward pass in a way that depends on the data, and would reveal it without noise. "
    "Remove the update, make it from public data before the fit, or put the module in eval mode if that stops it."
)
_KEPT = (
    "What {} gives for a sample depends on the samples before it, through {}, so one item could move the gradients of "
    "many. Keep no running statistic or queue there: take such values from public data."
)
_BOTH_SIGNS = Fill.VARIED, Fill.NEGATIVE
_PLAIN = Style(Fill.VARIED, numbers=False, opaque=False)


class KeptState:
    """Judges the changes that stem from a sample, each place once. `signature` is that of the fixed made-up sample."""

    def __init__(self, signature: Signature, remarks: Remarks) -> None:
        self._signature, self._remarks = signature, remarks
        self._judged: set[tuple[str, int]] = set()

    def judge(
        self, caller: Caller, changes: Sequence[Change], tables: Sequence[Change] = (), noisy: Sequence[Change] = ()
    ) -> None:
        """Refuse these changes, or say that they are withheld.

        Nothing is said of those that get `noisy` values, nor of `tables`, whose tensors owe nothing to a sample's
        values, as a cache of positions that grows with the length does.
        """
        changes = _without_gradients(changes)
        # A greatest value so far may matter only once it has grown.
        sizes = (math.frexp(each.after)[1] if type(each.after) in (int, float) else 0 for each in changes)
        if (places := set(zip(map(caller.state.name, changes), sizes, strict=True))) <= self._judged:
            return
        self._refuse(caller, changes, tables)
        new = {name for name, _ in places} - {name for name, _ in self._judged}
        self._judged |= places
        named = {caller.state.name(change) for change in changes if change not in (*tables, *noisy)} & new
        if named := {name for name in named if not _of_a_metric(name, caller.state.reach.metrics)}:
            self._remarks.say(
                repr(sorted(named)),
                f"The step writes to {some(sorted(named))} from its samples. Epsilon would not cover that, so it is "
                "put back after each call. Scalars that the step logs, returns or appends to a list get noisy means. "
                "If it is another thread that writes there, let it use a queue.Queue, which is left alone.",
            )

    def try_outliers(self, caller: Caller, example: Any) -> None:
        """A running maximum moves only for a rare item, so give the code a huge made-up one before it meets any."""
        before, huge = self._measure(caller), self._measure(caller, Fill.HUGE)
        varying = differences(caller, huge, before)
        changes = [
            each for each in huge.effects.changes if each in huge.from_sample or caller.state.name(each) in varying
        ]
        self._refuse(caller, _without_gradients(changes))
        after = self._measure(caller)
        if _differ(before, after) and not _differ(after, self._measure(caller)):
            refuse([_KEPT.format("the loss", "state outside Python's objects, which cannot be put back")])
        if not stacks(caller.objective.collate_fn):
            self._try_collate(caller, example)

    def _refuse(self, caller: Caller, changes: Sequence[Change], tables: Sequence[Change] = ()) -> None:
        refuse(model_problems(caller.objective.model, changes))
        if changes and any(self._reach_the_loss(caller, changes, tables, fill) for fill in _BOTH_SIGNS):
            refuse([_KEPT.format("the loss", some(sorted(set(map(caller.state.name, changes)))))])

    def _try_collate(self, caller: Caller, example: Any) -> None:
        def collated(fill: Fill, changes: Sequence[Change] = ()) -> tuple[Any, list[Change]]:
            with caller.calling() as effects:
                for change in changes:
                    change.redo()
                return collate(caller.objective.collate_fn, [made_up_sample(example, fill)]), effects.changes

        try:
            changes = collated(Fill.HUGE)[1]
            found = [[collated(fill, each)[0] for each in ((), (), changes)] for fill in _BOTH_SIGNS if changes]
        except RuntimeError:  # Not every collate function takes made-up data.
            return
        if any(same_leaves(usual, again) and not same_leaves(usual, after) for usual, again, after in found):
            refuse([_KEPT.format("the collate function", some(list(map(caller.state.name, changes))))])

    def _reach_the_loss(self, caller: Caller, changes: Sequence[Change], tables: Sequence[Change], fill: Fill) -> bool:
        """Whether a made-up sample's loss is another after these changes, or after them with far larger values."""

        def redo(inflated: bool) -> None:
            for change in changes:
                change.redo()
            from_values = [change for change in changes if change not in tables]
            held = contents_of(*(change.appended or change.after for change in from_values))
            tensors = [tensor for tensor in held.tensors if id(tensor) not in known]
            tensors += [change.holder for change in from_values if isinstance(change.holder, Tensor)]
            tensors += [each.tensor for each in held.ours if type(each) is Number]
            for tensor in tensors if inflated else ():
                if tensor.is_floating_point():
                    tensor.data.mul_(1000).add_(1000)

        known, usual = set(map(id, caller.state.reach.tensors)), self._measure(caller, fill)
        measure = partial(self._measure, caller, fill, backward=usual.gradients is not None)
        if usual.error is not None or _differ(usual, measure()):
            return False
        return any(_differ(usual, measure(partial(redo, each))) for each in (False, True))

    def _measure(
        self, caller: Caller, fill: Fill = Fill.VARIED, before: Any = None, *, backward: bool | None = None
    ) -> Recording:
        def wanted(found: Recording) -> bool:
            return found.python_in_backward if backward is None else backward

        style = _PLAIN._replace(fill=fill)
        return record(caller, self._signature, (), style, backward=wanted, floats=None, measure=True, before=before)


def tables_in(recording: Recording) -> list[Change]:
    """The changes that store tensors into which no value of the sample has gone."""
    plain = [] if recording.reads_numbers else [c for c in recording.effects.changes if c not in recording.from_sample]
    return [change for change in plain if contents_of(change.after).tensors]


def _without_gradients(changes: Sequence[Change]) -> list[Change]:
    return [change for change in changes if not (isinstance(change.holder, Tensor) and change.key == "grad")]


def _differ(one: Recording, other: Recording) -> bool:
    if one.error is not None or other.error is not None:
        return one.error is None and other.error is not None
    verdict = agree(one.measures, other.measures, one.tolerance)
    return verdict is False or (verdict is None and agree(one.measures, one.measures, 0) is True)


def _of_a_metric(name: str, metrics: Sequence[Metric]) -> bool:
    return any(name.startswith(f"{type(metric).__name__}.") for metric in metrics)


def model_problems(model: nn.Module, changes: Sequence[Change], *, from_data: bool = True) -> list[str]:
    """The changes that freeze or thaw a parameter and, if `from_data`, those to what the model would save."""
    problems = []
    for path, module in ModelIndex.of(model).modules.items() if changes else ():
        for table in _torch.parameters_of(module), _torch.buffers_of(module):
            for name, tensor in table.items():
                where = f"'{path}.{name}'".replace("'.", "'", 1) + f" (in {type(module).__name__})"
                saved = table is _torch.parameters_of(module) or _torch.is_persistent(module, name)
                for change in changes:
                    if change.holder is tensor and change.key == "requires_grad":
                        problems.append(f"{where} {THAWED}")
                    elif (change.holder is tensor and change.key is CONTENTS) or (
                        change.holder is table and change.key == name
                    ):
                        problems += [f"{where} {_FROM_DATA}"] if from_data and saved else []
    return list(dict.fromkeys(problems))


def refuse_batch_norm(model: nn.Module, recording: Recording) -> None:
    """Refuse each BatchNorm in training mode that the recording's sample has reached."""
    if recording.normalized:
        marks, modules = set(map(id, recording.normalized)), ModelIndex.of(model).modules.items()
        norms = [(path, each) for path, each in modules if isinstance(each, _torch.BatchNorm)]
        reached = [
            (path, each)
            for path, each in norms
            if id(each.weight if each.running_mean is None else each.running_mean) in marks
        ]
        refuse(batch_norm_problems(reached) or ["F.batch_norm with training=True mixes the samples. Use F.group_norm."])
