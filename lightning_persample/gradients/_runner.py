"""Choosing, for each unit, between the replay of a recorded program and the loop."""

import itertools
import math
import numbers
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_persample.data._signature import Signature
from lightning_persample.data._units import Units
from lightning_persample.gradients._caller import Caller, uncompiled
from lightning_persample.gradients._errors import OUR_LIMIT, Obstacle
from lightning_persample.gradients._explain import explanation
from lightning_persample.gradients._programs import Answers, Bound, Entry, Programs
from lightning_persample.gradients._remarks import Remarks
from lightning_persample.gradients._shapes import Shapes
from lightning_persample.gradients._sizing import Pool, Sizing
from lightning_persample.gradients.forms._basic import Dense
from lightning_persample.gradients.forms._micro_batch import LoopGradient, MicroBatchGradients
from lightning_persample.gradients.loop._alone import Loop
from lightning_persample.gradients.loop._backward import streams
from lightning_persample.gradients.replay._replay import Diverged, Draws, Replay, Replayed
from lightning_persample.gradients.replay._routines import Routines
from lightning_persample.model._index import ModelIndex

METHODS = ("auto", "graph", "loop")
_LOOP_ELEMENTS = 2**22  # Small gradients from the loop are stacked up to this size, and then measured together.
_ALIKE = 16  # So many units pay for a program.
_SCALE_STEP, _LEAST_SCALE = 2.0**-8, 2.0**-20
_BAD_SAMPLE = f"Look for an item that the step cannot take, such as one whose label is too large. If none: {OUR_LIMIT}"
_PADDED_BRANCH = Obstacle("padding changes the gradient on one of the step's branches", "Mask the padding there too.")

Gradients = Iterator[MicroBatchGradients]


def check_method(method: str) -> None:
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, METHODS))}, found {method!r}.")


class Runner:
    """Gives per-sample gradients, a few units at a time, within `batch`.

    Under privacy, a unit's method, padding and program depend on that unit and not on what else was drawn, and a unit
    whose gradient is not finite gets an infinite norm and no form.

    Args:
        by_parameter: Make each parameter's norm exact on its own.
        grouped: Whether units are groups of rows, for the messages.
        compile: Whether to compile programs. With None, if the model is compiled.
    """

    def __init__(
        self,
        method: str,
        *,
        sizing: Sizing | None = None,
        by_parameter: bool = False,
        grouped: bool = False,
        compile: bool | None = None,
    ) -> None:
        check_method(method)
        self.asked, self.sizing, self._by_parameter = method, sizing or Sizing(), by_parameter
        self.programs, self.shapes, self.remarks = (
            Programs(self.sizing.most),
            Shapes(),
            Remarks(method, grouped=grouped),
        )
        self.routines, self._compile = Routines(self.remarks.say), compile
        self.layout: Mapping[Hashable, int] = {}
        """The reported values that are wanted of each unit, with their numbers of elements."""
        self.example: Any = None
        """An uncollated sample, whose shapes the made-up ones take."""
        self.replayed = self.hindered = False
        """Whether some unit of this batch was replayed, and whether some unit could not be."""
        self.unrecordable = False
        """Whether the fixed made-up sample met an obstacle before any guard, so that no program is worth trying."""
        self._handling: dict[str, tuple[str, str]] = {}
        self._batches = self._outline = 0

    @contextmanager
    def batch(self, caller: Caller) -> Iterator[None]:
        self._caller, self._loop = caller, Loop(caller, lambda: self.example)
        self.replayed = self.hindered = self.unrecordable = False
        self._batches += 1
        self.programs.begin(caller)
        self.shapes.begin_batch()
        self.remarks.of_model(caller)
        self.routines.batch = self._batches
        self._compiling = ModelIndex.of(caller.objective.model).compiled if self._compile is None else self._compile
        try:
            with uncompiled():
                yield
        finally:
            self.programs.begin(None)
            del self._caller, self._loop

    def explain(self, model: torch.nn.Module) -> str:
        """A table of how each parameter is handled, and why."""
        why = 'method="loop" was asked for.' if self.asked == "loop" else None
        if (obstacle := self.remarks.obstacle) is not None:
            why = f"{obstacle.cause}.\nTo restore the graph method: {obstacle.remedy}"
        elif why is None and self._batches and not self.programs.recorded:
            why = "no two samples have had the same shapes."
        return explanation(model, self._handling, self.programs.recorded, why)

    def gradients(self, stream: Iterable[Units | list[Units]]) -> Gradients:
        """The gradients of these units. A list holds the rows of one unit that must run one by one."""
        pools: dict[Signature, Pool] = defaultdict(Pool)
        odd: list[Units | list[Units]] = []
        scale = self._caller.objective.scale
        for units in stream:
            if isinstance(units, list) or not self._has_program(units.signature):
                odd.append(units)
                if len(odd) >= self.sizing.usual:
                    yield from self._by_loop(odd, scale)
                    odd = []
                continue
            pool = pools[key := self.shapes.bucket_of(units.signature) or units.signature]
            pool.add(units)
            for piece in self.sizing.cut(key, pool, whole=False):
                yield from self._pooled(piece, scale)
        for key, pool in pools.items():
            if not self._pays(pool.parts):
                odd += pool.parts
                continue
            for piece in self.sizing.cut(key, pool, whole=True):
                yield from self._pooled(piece, scale)
        yield from self._by_loop(odd, scale)

    def prepare(self, signature: Signature, fixed: Entry) -> None:
        """Under privacy, call it in each batch with the entry of the fixed call."""
        self._outline = fixed.outline
        if fixed.obstacle is None:
            self.sizing.note(signature, fixed.program.unit_bytes)
        if not self.unrecordable:
            self.shapes.test_padding(self._caller, self._occasion(fixed))

    def _pads_soundly(self, bucket: Signature, scale: float) -> bool:
        """Whether a bucket's program may serve the units that are padded to it."""
        entry = self.programs.get(bucket, (), scale).entry
        # Only what comes before the first guard is the same whichever branch was served last.
        if entry.obstacle is not None and not entry.program.answers:
            return not entry.failed  # It fails if the bucket is longer than the model takes.
        if not (masked := self.shapes.is_masked(self._caller, bucket, self._occasion(entry))):
            self.remarks.of_padding()
        return masked

    def _spoiled_by_padding(self, units: Units, entry: Entry) -> list[int]:
        """The rows that were padded, if that matters on their branch, which made-up samples need not take."""
        answers, occasion = entry.program.answers, self._occasion(entry)
        rows = [row for row, batch in enumerate(units.batches) if batch in units.padded] if answers else []
        if not rows or self.shapes.is_masked_on(
            self._caller, units.signature, occasion, answers, entry.fields_behind_guards
        ):
            return []
        self.remarks.of_padding()
        return rows

    def _occasion(self, entry: Entry) -> Hashable:
        """Weights that start at zero can hide padding, so its test is repeated at growing gaps."""
        return self._outline if self._caller.private else entry.outline, self._batches.bit_length() // 2

    def _has_program(self, signature: Signature, *, padded: bool = True) -> bool:
        if self.asked != "auto":
            return self.asked == "graph"
        return not self._caller.private or (not self.unrecordable and self.shapes.is_usual(signature, padded=padded))

    def _repeats(self, own: Signature, bucket: Signature) -> bool:
        """Whether a batch is so large that it is likely to hold many units of these very lengths."""
        pairs = zip(itertools.chain(*own.shapes), itertools.chain(*bucket.shapes), strict=True)
        return own == bucket or self.sizing.usual >= _ALIKE * math.prod({ours for ours, its in pairs if ours != its})

    def _pays(self, pool: list[Units]) -> bool:
        """Without privacy, a unit that shares its signature with no other is quicker on the loop."""
        alone = len(pool) == len(pool[0]) == 1 and (self.replayed or self.hindered)
        return self._caller.private or self.asked == "graph" or not alone

    def _pooled(self, pool: list[Units], scale: float) -> Gradients:
        """Units that share a bucket. If that cannot be used, each runs under its own signature."""
        signature = self.shapes.bucket_of(pool[0].signature)
        if signature is not None and self._pads_soundly(signature, scale):
            yield from self._replayed(Units.joined([self.shapes.padded(units) for units in pool]), (), {}, scale)
            return
        alike: dict[Signature, list[Units]] = {}
        for units in pool:
            alike.setdefault(units.signature, []).append(units)
        for own, parts in alike.items():
            if self._has_program(own, padded=signature is None or self._repeats(own, signature)) and self._pays(parts):
                yield from self._replayed(Units.joined(parts), (), {}, scale)
            else:
                yield from self._by_loop(parts, scale)

    def _replayed(self, units: Units, known: Answers, draws: Draws, scale: float, continued: bool = False) -> Gradients:
        """Units that agree on the `known` answers. Where they then differ, they part for other programs."""
        caller, bound = self._caller, self.programs.get(units.signature, known, scale)
        entry, program = bound.entry, bound.entry.program
        if not caller.private:
            self.remarks.of_loss(caller, entry.outline, self.example, self.sizing.usual)
        replay = Replay(program, bound.outside, caller.device, len(known), draws, caller.state.call)
        found = None if len(units) > program.most else self._attempt(replay, units)
        if found is None or (isinstance(found, Obstacle) and len(units) > 1):
            # A unit that fails is found by halving, so that it changes no other's method.
            for piece in torch.arange(len(units)).tensor_split(max(-(-len(units) // program.most), 2)):
                yield from self._replayed(units.select(piece.tolist()), known, _of(draws, piece.tolist()), scale)
            return
        if isinstance(found, Obstacle):
            yield from self._hindered(units, scale, found, first=True)
            return
        if isinstance(found, Diverged):
            for place, answer in enumerate(distinct := dict.fromkeys(found.answers), 1):
                rows = [row for row, each in enumerate(found.answers) if each == answer]
                answers, more = (*program.answers[: found.guard], answer), continued or place < len(distinct)
                yield from self._replayed(units.select(rows), answers, _of(found.draws, rows), scale, more)
            return
        self.programs.served(units.signature, scale, bound)
        if entry.obstacle is not None:
            yield from self._hindered(units, scale, entry.obstacle, first=entry.failed or not caller.private)
            return
        if spoiled := self._spoiled_by_padding(units, entry):
            del found
            yield from self._hindered(units.select(spoiled), scale, _PADDED_BRANCH, first=False)
            if rows := [row for row in range(len(units)) if row not in spoiled]:
                yield from self._replayed(units.select(rows), program.answers, _of(replay.draws, rows), scale)
            return
        self.replayed = True
        self.sizing.note(units.signature, program.unit_bytes)
        held = [found.gradients or MicroBatchGradients(units.positions, caller.parameters, found.forms)]
        self._note_handling(bound, held[0])
        held[0].values, held[0].continued = self._values(len(units), found.outputs, bound.constants), continued
        del found
        for rows in (yield from self._finite(held, scale)):
            yield from self._replayed(units.select(rows), known, _of(draws, rows), scale * _SCALE_STEP)

    def _attempt(self, replay: Replay, units: Units) -> Replayed | Diverged | Obstacle | None:
        """None if there is no room for so many. If one is at fault, the loop will raise with the user's own line."""
        sizes = self.sizing.to_compile(units.signature) if self._compiling else []
        try:
            return self.routines.run(replay, units.positions, units.tensors, self._caller.parameters, sizes)
        except torch.OutOfMemoryError:
            if len(units) == 1:
                raise
            replay.program.most = len(units) // 2
            return None
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            # Its text may quote the sample, as for a label that is out of range.
            return Obstacle(f"a recorded operator raised {type(error).__name__} on a real sample", _BAD_SAMPLE)

    def _hindered(self, units: Units, scale: float, obstacle: Obstacle, *, first: bool) -> Gradients:
        """With `first` the loop runs before anything is said, since an error of the loss's own outranks a warning."""
        self.hindered = True
        if not first:
            self.remarks.of_obstacle(obstacle)
        yield from self._by_loop([units], scale)
        self.remarks.of_obstacle(obstacle)

    def _by_loop(self, stream: Sequence[Units | list[Units]], scale: float) -> Gradients:
        singles = [
            single
            for units in stream
            for single in (
                [(units[0].positions[0], [row.batches[0] for row in units], 1)]
                if isinstance(units, list)
                else [
                    (at, [batch], units.signature.rows)
                    for at, batch in zip(units.positions, units.batches, strict=True)
                ]
            )
        ]
        yield from self._singles(singles, scale) if singles else ()

    def _singles(self, singles: list[tuple[int, list[Any], int]], scale: float) -> Gradients:
        parameters = self._caller.parameters
        count = 1 if streams(parameters) else max(_LOOP_ELEMENTS // sum(p.numel() for p in parameters.values()), 1)
        for start in range(0, len(singles), count):
            some = singles[start : start + count]
            for rows in (yield from self._finite([self._stacked(some, scale)], scale)):
                yield from self._singles([some[row] for row in rows], scale * _SCALE_STEP)

    def _stacked(self, singles: list[tuple[int, list[Any], int]], scale: float) -> MicroBatchGradients:
        parameters, positions = self._caller.parameters, [position for position, _, _ in singles]
        part: MicroBatchGradients
        if streams(parameters):
            part, one = self._loop.streamed(*singles[0], scale)
            reported: Sequence[Any] = [one]
        else:
            with self._caller.state.in_a_row():
                found = [self._loop.gradient(batches, rows, scale) for _, batches, rows in singles]
            each, reported = zip(*found, strict=True)
            if len(each) == 1:
                part = LoopGradient(positions[0], parameters, each[0])
            else:
                used = {name: gradient for gradients in each for name, gradient in gradients.items()}
                rows = {
                    name: [own[name] if name in own else torch.zeros_like(used[name]) for own in each] for name in used
                }
                part = MicroBatchGradients(
                    positions, parameters, {name: Dense(torch.stack(rows[name])) for name in used}
                )
        if self.layout:
            part.values = torch.cat([self._values(1, {}, own) for own in reported])  # type: ignore[misc]
        return part

    def _finite(self, held: list[MicroBatchGradients], scale: float) -> Any:
        """Yield the part in `held`, measured. Returns the rows to run again at a lower scale, as a list of one list."""
        part = held.pop()
        part.scale = scale
        again = self._caller.objective.scale != 1 and scale * _SCALE_STEP >= _LEAST_SCALE
        if isinstance(part, LoopGradient):  # It adds nothing under a weight of zero, and so needs no wait.
            sound = not again or bool(part.squared_norms.sum() < math.inf)
        else:
            sound = part.measure(self._by_parameter) or not self._caller.private
        if sound:
            held.append(part)
            del part
            yield held.pop()  # With no reference kept, so that its activations go as soon as the caller is done.
            return []
        bad, finite = [], part.squared_norms.sum(1).isfinite().tolist()
        for good, run in itertools.groupby(range(len(finite)), finite.__getitem__):
            rows = list(run)
            piece = part.select(slice(rows[0], rows[-1] + 1))
            if good:
                piece.measure(self._by_parameter)
                yield piece
            elif again:
                bad += rows
            else:
                piece.forms, piece.squared_norms = {}, torch.full_like(piece.squared_norms, math.inf)
                yield piece
        return [bad] if bad else []

    def _values(
        self, count: int, stacks: Mapping[Hashable, Tensor], constants: Mapping[Hashable, Any]
    ) -> Tensor | None:
        """`[count, D]`, in the order of `layout`."""
        columns, device = [], self._caller.device
        for key, size in self.layout.items():
            value = stacks.get(key, constants.get(key))
            if isinstance(value, Tensor) and value.numel() == size * (count if key in stacks else 1):
                columns.append(value.to(device, torch.float32, non_blocking=True).reshape(-1, size).expand(count, size))
            else:
                number = float(value) if isinstance(value, numbers.Real) else math.nan
                columns.append(torch.full((count, size), number, dtype=torch.float32, device=device))
        return None if not columns else columns[0] if len(columns) == 1 else torch.cat(columns, 1)

    def _note_handling(self, bound: Bound, gradients: MicroBatchGradients) -> None:
        if not bound.entry.explained:
            bound.entry.explained = True
            for name, terms in bound.entry.program.terms.items():
                rule = bound.rules.get(self._caller.parameters[name])
                label = gradients.forms[name].label
                self._handling[name] = label, rule or ", ".join(dict.fromkeys(term.why for term in terms))


def _of(draws: Draws, rows: list[int]) -> Draws:
    return {key: [None if stack is None else stack[rows] for stack in stacks] for key, stacks in draws.items()}
