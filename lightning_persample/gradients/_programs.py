"""The cache of programs. Before a batch uses one, the user's code is run again, to show that it still holds."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_persample.data._made_up import Fill, made_up_batch
from lightning_persample.data._signature import Signature
from lightning_persample.gradients._caller import Caller
from lightning_persample.gradients._errors import OUR_LIMIT, Obstacle, users_line
from lightning_persample.gradients.forms._micro_batch import MicroBatchGradients
from lightning_persample.gradients.recording._doubts import EXTREMES, LADDER, float_obstacle, ladder_for, same_program
from lightning_persample.gradients.recording._recording import Recording, Style, agree, made_up_inputs, record, repeat
from lightning_persample.gradients.replay._program import Program
from lightning_persample.gradients.replay._replay import Replay, Replayed
from lightning_persample.model._generators import GeneratorStates

Answers = tuple[bool | int, ...]

STYLES = (Style(), Style(Fill.ZEROS), Style(Fill.VARIED), Style(numbers=False))
_PLAIN_STYLES = tuple(Style(fill, numbers=False, opaque=False) for fill in (Fill.USUAL, Fill.ZEROS))
_MOST_PROGRAMS, _MOST_CALLS, _MOST_FLIPS = 256, 100_000, 8
_UNSEEN = Obstacle(
    "the step computes with something that torch's operators do not show, such as a kernel of another package, a "
    "clock or a new random generator",
    "Use torch's own operators and generator, or register the kernel with torch.library.custom_op.",
)


@dataclass
class Entry:
    """With an `obstacle` or an `error`, the program only sorts samples by its guards, and the rest take the loop."""

    program: Program
    style: Style
    forward: Any
    outline: int
    reported: Any = None
    obstacle: Obstacle | None = None
    failed: bool = False
    explained: bool = False
    python_in_backward: bool = False
    repeatable: Recording | None = None
    fields_behind_guards: Sequence[set[int]] = ()


@dataclass
class Bound:
    """An entry that holds for this batch, with the tensors and the constants of this batch's call."""

    entry: Entry
    outside: dict[int, Tensor]
    constants: dict[Hashable, Any]
    rules: dict[Tensor, str]


class Programs:
    """Keeps the latest programs by signature and by the answers to their guards. Call `begin` for each batch.

    No test of a program replays more than the `most_rows` for which a micro-batch has room.
    """

    def __init__(self, most_rows: int) -> None:
        self._most_rows = most_rows
        self._entries: OrderedDict[tuple[Signature, float, Answers], Entry] = OrderedDict()
        self._verdicts: OrderedDict[int, Obstacle | None] = OrderedDict()
        self._bound: dict[tuple[Signature, float, Answers], Bound] = {}
        self._fixed: tuple[Style, Answers] = STYLES[0], ()
        self.recorded = 0

    def begin(self, caller: Caller | None) -> None:
        """With None, let go of the last batch's tensors."""
        self._caller: Any = caller
        self._bound = {}

    def get(self, signature: Signature, known: Answers, scale: float) -> Bound:
        """A program whose first answers are `known`. Its others are a guess, which costs only time if it is wrong."""
        keys = (
            key for key in reversed(self._entries) if key[2][: len(known)] == known and key[:2] == (signature, scale)
        )
        key = next(keys, (signature, scale, known))
        if key not in self._bound:
            entry, first = self._entries.get(key), None
            for style in STYLES if entry is None else [entry.style] if entry.failed else [entry.style, *STYLES]:
                recording = self._record(key, style, replayed=True)
                first = first or (recording, style)
                if recording.error is None or recording.obstacle is not None:
                    first = recording, style
                    break
            self._caller.inspect(first[0])  # type: ignore[index]
            self._bound[key] = self._bind(signature, scale, *first)  # type: ignore[misc]
        return self._bound[key]

    def served(self, signature: Signature, scale: float, bound: Bound) -> None:
        """Samples have had this program's answers, so it is the first guess from now on."""
        if (key := (signature, scale, bound.entry.program.answers)) in self._entries:
            self._entries.move_to_end(key)

    def fixed(self, signature: Signature, *, replayed: bool) -> tuple[Recording, Style]:
        """A whole call whose values and answers owe nothing to any real sample. It has an error if none succeeds."""
        first, scale = None, self._caller.objective.scale
        for style, answers in self._attempts():
            for _ in range(_MOST_FLIPS):
                recording = self._record((signature, scale, answers), style, replayed=replayed and style.opaque)
                first, given = first or recording, recording.tape.answers
                if recording.error is None:
                    self._fixed = style, tuple(given)
                    return recording, style
                if recording.obstacle or len(given) <= len(answers) or type(given[-1]) is not bool:
                    break
                answers = (*given[:-1], not given[-1])  # As after an assert on the input.
        return first, STYLES[0]  # type: ignore[return-value]

    def adopt(self, signature: Signature, recording: Recording, style: Style) -> Bound:
        """Let the fixed call serve the samples that share its answers."""
        scale = self._caller.objective.scale
        if style.opaque and recording.error is None:
            return self._bind(signature, scale, recording, style)
        return self.get(signature, tuple(recording.tape.answers) if style.opaque else (), scale)

    def _attempts(self) -> Iterator[tuple[Style, Answers]]:
        yield self._fixed
        yield from ((style, ()) for style in (*STYLES, *_PLAIN_STYLES) if (style, ()) != self._fixed)

    def _record(self, key: tuple[Signature, float, Answers], style: Style, *, replayed: bool) -> Recording:
        signature, scale, answers = key

        def backward(found: Recording) -> bool:
            entry = self._entries.get((signature, scale, tuple(found.tape.answers)))
            found.python_in_backward |= (
                entry is not None and entry.python_in_backward and entry.forward == found.forward
            )
            return found.python_in_backward or (replayed and (entry is None or entry.forward != found.forward))

        known = self._entries.get(key)
        if known is not None and known.repeatable is not None and known.style == style:
            if (repeated := repeat(self._caller, signature, style, known.repeatable)) is not None:
                return repeated
            known.repeatable = None
        return record(self._caller, signature, answers, style, backward=backward, scale=scale, scripted=replayed)

    def _bind(
        self, signature: Signature, scale: float, recording: Recording, style: Style, again: bool = False
    ) -> Bound:
        tape = recording.tape
        key = signature, scale, tuple(tape.answers)
        entry = self._entries.get(key)
        whole = (tape.calls, tape.layouts, recording.gradients) if recording.python_in_backward else None
        stopped = recording.obstacle is not None or recording.error is not None
        same = entry is not None and entry.forward == recording.forward and entry.reported == (recording.outputs, whole)
        if not same and not stopped and recording.gradients is None:  # Only what it reports has changed.
            recording = record(self._caller, signature, key[2], style, scale=scale)
            tape, stopped = recording.tape, recording.obstacle is not None or recording.error is not None
        if entry is not None and same and not stopped and entry.obstacle is None and recording.float_reads:
            recording.obstacle = float_obstacle(self._caller, signature, style, scale, recording, EXTREMES)
            stopped = recording.obstacle is not None
        if entry is None or not same or (stopped and entry.obstacle is None):
            entry = self._new_entry(signature, scale, recording, style)
            if entry.obstacle is _UNSEEN and not again:  # The first call may only have filled a library's cache.
                return self._bind(
                    signature, scale, record(self._caller, signature, key[2], style, scale=scale), style, True
                )
            entry.reported = recording.outputs, whole
            self._keep(key, entry)
        if entry.obstacle is None and entry.repeatable is None and entry.style == style:
            entry.repeatable = recording.for_repeating()
        bound = Bound(entry, tape.outside, recording.constants, recording.rules)
        self._bound[key] = bound
        return bound

    def _new_entry(self, signature: Signature, scale: float, recording: Recording, style: Style) -> Entry:
        tape, obstacle, outline = recording.tape, recording.obstacle, recording.tape.outline()
        calls, guards = recording.usable
        if obstacle is None and recording.error is not None:
            obstacle, calls, guards = self._blame(signature, recording.error), len(tape.calls), len(tape.answers)
        if obstacle is None and recording.float_reads:
            obstacle = float_obstacle(
                self._caller,
                signature,
                style,
                scale,
                recording,
                ladder_for(recording) if outline not in self._verdicts else LADDER,
            )
        if obstacle is None:
            program = Program(tape, recording.gradients or {}, recording.outputs)
            if outline not in self._verdicts:
                self._verdicts[outline] = self._verdict(signature, scale, recording, style, program)
                if len(self._verdicts) > _MOST_PROGRAMS:
                    self._verdicts.popitem(last=False)
            if (obstacle := self._verdicts[outline]) is None:
                self.recorded += 1
                entry = Entry(program, style, recording.forward, outline)
                entry.python_in_backward = recording.python_in_backward
                entry.fields_behind_guards = tape.fields_behind_guards()
                return entry
        sorter = Program.of_guards(replace(tape, calls=tape.calls[:calls], answers=tape.answers[:guards]))
        failed = recording.obstacle is None and recording.error is not None
        return Entry(sorter, style, recording.forward, outline, obstacle=obstacle, failed=failed)

    def _keep(self, key: tuple[Signature, float, Answers], entry: Entry) -> None:
        self._entries[key] = entry
        calls = sum(len(each.program.layouts) for each in self._entries.values())
        while len(self._entries) > _MOST_PROGRAMS or (calls > _MOST_CALLS and len(self._entries) > 8):
            calls -= len(self._entries.popitem(last=False)[1].program.layouts)

    def _verdict(
        self, signature: Signature, scale: float, recording: Recording, style: Style, program: Program
    ) -> Obstacle | None:
        """The program must give another made-up sample the gradient that the user's code gives it."""
        caller, fill = self._caller, Fill.VARIED if style.fill is Fill.ZEROS else Fill.TWIN
        twin = record(caller, signature, program.answers, style._replace(fill=fill), scale=scale, measure=True)
        if twin.error is not None:
            return None
        if twin.obstacle is not None or not same_program(recording, twin):
            return twin.obstacle or _UNSEEN
        # Only a stack of one repeats the call's own draws.
        count = 1 if program.random or program.coupled or 2 * signature.rows > self._most_rows else 2
        inputs = [tensor.expand(count, *tensor.shape).contiguous() for tensor in made_up_inputs(signature, fill)]
        replay = Replay(program, recording.tape.outside, caller.device, len(program.answers), strays=[])
        try:
            with GeneratorStates(caller.devices).put_back(), caller.calling():
                found = replay.run(count, inputs)
        except (RuntimeError, IndexError):  # If that is not down to the made-up values, real samples will show it.
            return None
        assert isinstance(found, Replayed)
        gradients = MicroBatchGradients(list(range(count)), caller.parameters, found.forms)
        gradients.measure(by_parameter=False)
        norms = dict(zip(gradients.names, gradients.squared_norms[-1].sqrt().cpu(), strict=True))
        expected = {name: norm for name, norm in twin.measures.items() if name}
        return _UNSEEN if agree(expected, norms, 5 * twin.tolerance) is False else None

    def _blame(self, signature: Signature, error: Exception) -> Obstacle:
        def told(error: Exception) -> str:
            return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}, at {users_line(error)}"

        try:
            with self._caller.calling():
                self._caller.objective.evaluate(made_up_batch(signature), signature.rows)
        except torch.OutOfMemoryError:
            raise
        except Exception as own:
            remedy = "Let it run on a sample of ones, and of real numbers between 0 and 1."
            return Obstacle(f"the step fails on made-up samples, with {told(own)}", remedy)
        return Obstacle(f"the recorder could not follow the step ({told(error)})", OUR_LIMIT)
