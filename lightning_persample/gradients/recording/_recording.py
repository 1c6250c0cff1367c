"""One call of the loss on a made-up sample, and all that it showed."""

import numbers
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_persample import _torch
from lightning_persample.data._made_up import Fill, as_given, made_up_tensor, made_up_value
from lightning_persample.data._micro_batches import is_our_own
from lightning_persample.data._signature import Field, Signature, Unreadable
from lightning_persample.gradients._autograd import has_custom_function, nodes_behind
from lightning_persample.gradients._caller import Caller, Effects
from lightning_persample.gradients._errors import Obstacle, users_line
from lightning_persample.gradients._memory import without_collections
from lightning_persample.gradients.forms._precision import squared_norms
from lightning_persample.gradients.loop._backward import map_gradient
from lightning_persample.gradients.loop._changes import Change
from lightning_persample.gradients.loop._reach import contents_of
from lightning_persample.gradients.recording._functions import Functions
from lightning_persample.gradients.recording._proxies import Number, Opaque, Proxy
from lightning_persample.gradients.recording._recorder import Recorder
from lightning_persample.gradients.recording._samplers import with_samplers
from lightning_persample.gradients.recording._script import Differs, Follower, Script, ScriptWriter
from lightning_persample.gradients.recording._tape import Tape

_OTHER_GENERATOR = Obstacle(
    "the step draws from NumPy, from `random` or from its own generator, and one such draw would serve all samples",
    "Draw with torch's functions, as in torch.rand(()) < 0.5, or move the draw into the dataset.",
)


class Style(NamedTuple):
    """How a sample is made up. Code that fails on one style may run on another."""

    fill: Fill = Fill.USUAL
    numbers: bool = True
    """Whether `.item()` gives a `Number`."""
    opaque: bool = True
    """Whether the batch's strings and Python numbers are proxies. If not, the call cannot be replayed."""


@dataclass
class Recording:
    tape: Tape
    forward: Any = None
    """Equal for two calls whose forward passes are the same, and so have the same backward pass."""
    loss: int | None = None
    gradients: dict[str, list[int]] | None = None
    """The slots that add up to each parameter's gradient, if the backward pass was run."""
    outputs: dict[Hashable, int] = field(default_factory=dict)
    constants: dict[Hashable, Any] = field(default_factory=dict)
    """What was reported: by slot if it depends on the sample's tensors, and otherwise as it was given."""
    notes: dict[Hashable, Any] = field(default_factory=dict)
    """What was reported and is no number."""
    measures: dict[str, Tensor] = field(default_factory=dict)
    """If asked for: the loss, under an empty name, and the norm of each parameter's gradient."""
    effects: Effects = field(default_factory=Effects)
    from_sample: list[Change] = field(default_factory=list)
    """Those of the changes in which a tensor or a proxy carries the sample."""
    rules: dict[Tensor, str] = field(default_factory=dict)
    obstacle: Obstacle | None = None
    usable: tuple[int, int] = (0, 0)
    error: Exception | None = None
    escaped: bool = False
    float_reads: dict[float, tuple[int, str]] = field(default_factory=dict)
    python_in_backward: bool = False
    normalized: list[Tensor | None] = field(default_factory=list)
    script: Script | None = None
    counts: tuple[int, int] = (0, 0)
    """Of the changes, and of those from the sample."""

    def for_repeating(self) -> "Recording | None":
        """What `repeat` needs, with no tensor of this call."""
        tape = replace(self.tape, outside={})
        light = Recording(tape, self.forward, self.loss, outputs=self.outputs, script=self.script, counts=self.counts)
        return None if self.script is None else light

    @property
    def reads_numbers(self) -> bool:
        """Whether Python has held numbers of the sample that nothing follows."""
        return self.escaped or bool(self.float_reads) or any(type(each) is int for each in self.tape.answers)

    @property
    def tolerance(self) -> float:
        """How far rounding may move one of the `measures`, as a share of it."""
        dtypes = {layout.dtype for layout in self.tape.layouts}
        if not dtypes.isdisjoint((torch.float16, torch.bfloat16)):
            return 0.1
        on_cpu = all(device.type == "cpu" for device in self.tape.devices)
        exact = on_cpu and torch.get_float32_matmul_precision() == "highest"
        return (1e-3 if exact else 0.05) if torch.float32 in dtypes else 1e-7


def plain_answer(read: int) -> float:
    """What Python gets for a float of the sample's. Each read's is its own, which tells it apart if it is logged."""
    return 0.6180339887 * (1 + read / 1024)


def made_up_inputs(signature: Signature, fill: Fill) -> list[Tensor]:
    inputs: list[Tensor] = []
    signature.build(lambda field, shape: inputs.append(made_up_tensor(field, shape, fill, len(inputs))), lambda _: None)
    return inputs


@without_collections()
def record(
    caller: Caller,
    signature: Signature,
    answers: Sequence[bool | int] = (),
    style: Style = Style(),  # noqa: B008
    *,
    backward: Callable[[Recording], bool] = lambda recording: True,
    scale: float = 1.0,
    floats: Callable[[int], float] | None = plain_answer,
    inputs: Sequence[Tensor] | None = None,
    measure: bool = False,
    still: bool = False,
    before: Callable[[], None] | None = None,
    scripted: bool = False,
) -> Recording:
    """Run the loss on a made-up unit, and then its backward pass if `backward` says so. An error is kept, not raised.

    `inputs` replace the made-up fields, `before()` runs first, and with `scripted` it notes a `Script`.
    `Recorder` explains the other arguments.
    """
    recorder = Recorder(answers, floats, caller.state.before_write, caller.names, still=still)
    found = Recording(recorder.tape, python_in_backward=caller.has_hooks)
    tensors = made_up_inputs(signature, style.fill) if inputs is None else [tensor.clone() for tensor in inputs]
    batch, options = _batch(signature, tensors, style, recorder), {"numbers": style.numbers, "shares": caller.shares}
    try:
        with caller.calling(watched=True, placeholder=_placeholder(recorder, style)) as found.effects:
            recorder.start(tensors, caller.devices)
            recorder.escaped = not style.opaque
            writer = ScriptWriter(recorder, tensors, caller.names, _kinds(caller), **options) if scripted else None
            samplers = with_samplers(caller.objective.model, recorder, found.rules)
            with samplers, recorder, writer or Functions(recorder, **options):
                try:
                    if before is not None:
                        before()
                    loss = caller.objective.evaluate(batch, signature.rows)
                    _note_forward(recorder, found, loss, writer, measure)
                    if backward(found):
                        _run_backward(caller, recorder, found, loss, scale, measure)
                except Exception as error:
                    if isinstance(error, torch.OutOfMemoryError) or is_our_own(error):
                        raise
                    found.error = error
                if recorder.failure is not None and found.error is None:
                    cause = f"the step catches an error that made-up values cause, at {users_line(recorder.failure)}"
                    found.obstacle = Obstacle(cause, "Test for that case with a branch on a tensor, in place of try.")
        _note_effects(recorder, found)
    finally:
        recorder.close()
    if found.obstacle is None:
        found.obstacle, found.usable = recorder.obstacle, recorder.usable
    if found.effects.drew and found.obstacle is None:
        found.obstacle = _OTHER_GENERATOR
    found.escaped, found.float_reads, found.normalized = recorder.escaped, recorder.float_reads, recorder.normalized
    if found.obstacle or found.error or found.float_reads or found.python_in_backward or recorder.wrote_outside:
        found.script = None
    return found


def repeat(caller: Caller, signature: Signature, style: Style, earlier: Recording) -> Recording | None:
    """Run the loss along the script of an earlier recording. None unless it does just what it did then."""
    if earlier.script is None or caller.has_hooks:
        return None
    follower: Any = Follower(earlier.script, len(signature.shapes), caller.names, _kinds(caller))
    batch = _batch(signature, follower.inputs, style, follower)
    found = Recording(earlier.tape, earlier.forward, earlier.loss, script=earlier.script)
    try:
        with caller.calling(watched=True, placeholder=_placeholder(follower, style)) as found.effects, follower:
            loss = caller.objective.evaluate(batch, signature.rows)
        found.tape = replace(earlier.tape, outside=follower.finish())
        _note_effects(follower, found)
        same = (None if loss is None else follower.slot_of(loss)) == earlier.loss and not found.effects.drew
    except (Differs, Exception):
        return None
    alike = found.outputs == earlier.outputs and found.counts == earlier.counts
    return found if same and alike else None


def _batch(signature: Signature, tensors: Sequence[Tensor], style: Style, recorder: Recorder) -> Any:
    fields = iter(tensors)

    def field(kind: Field, _: Any) -> Any:
        is_proxy = style.opaque and kind.kind in (int, float)
        return Number(recorder, next(fields)) if is_proxy else as_given(kind, next(fields))

    def unreadable(what: Unreadable) -> Any:
        if style.opaque:
            return Opaque(recorder, what.kind, f"a {what.kind.__name__} of the batch")
        return made_up_value(what, signature.rows, style.fill)

    return signature.build(field, unreadable)


def _placeholder(recorder: Recorder, style: Style) -> Callable[[], Any] | None:
    return partial(Opaque, recorder, Opaque, "the value of a metric") if style.opaque else None


def _kinds(caller: Caller) -> tuple[str, ...]:
    return tuple(sorted({device.type for device in caller.devices}))


def _note_forward(recorder: Recorder, found: Recording, loss: Tensor | None, writer: Any, measure: bool) -> None:
    tape, found.script = found.tape, writer and writer.finish(loss)
    found.python_in_backward |= recorder.python_in_backward
    if loss is not None:
        found.loss = recorder.slot_of(loss)
        with _torch.without_function_modes():
            found.python_in_backward |= has_custom_function(nodes_behind(loss))
        if measure:
            _measure(found, "", loss)
    found.forward = found.loss, tape.calls.copy(), tape.layouts.copy(), tape.tracked.copy()


def _run_backward(
    caller: Caller, recorder: Recorder, found: Recording, loss: Tensor | None, scale: float, measure: bool
) -> None:
    gradients: dict[str, list[int]] = {}

    def arrived(name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            gradients.setdefault(name, []).append(recorder.slot_of(gradient))

    with ExitStack() as stack:
        with _torch.without_function_modes():
            for name, parameter in caller.parameters.items():
                stack.enter_context(parameter.register_hook(partial(arrived, name)))
        # An ordinary backward pass runs without autocast.
        stack.enter_context(torch.autocast(caller.device.type, enabled=False))
        visit = partial(_measure, found) if measure else lambda *_: None
        # Freeing the graph on the way keeps this call's memory to that of one replayed sample.
        map_gradient(loss, caller.parameters, visit, scale, keep=found.python_in_backward or recorder.older_graph)
    found.gradients = gradients
    # A block that is computed again may make constants of its own, which only another backward pass can bring.
    found.python_in_backward |= any(number >= len(found.forward[2]) for number in found.tape.outside)


def _measure(found: Recording, name: str, tensor: Tensor) -> None:
    with _torch.without_dispatch_modes(), _torch.without_function_modes(), torch.no_grad():
        values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        found.measures[name] = squared_norms(values[None])[0].sqrt() if name else values.detach().clone()


def _note_effects(recorder: Recorder, found: Recording) -> None:
    for key, value in found.effects.reported.items():
        tensor = value.tensor if type(value) is Number else value
        if recorder.is_own(tensor):
            found.outputs[key] = recorder.slot_of(tensor)
        elif type(value) is float and value in recorder.float_reads:
            found.outputs[key] = recorder.float_reads[value][0]
        elif not issubclass(type(value), Proxy):
            (found.constants if isinstance(value, (Tensor, numbers.Number)) else found.notes)[key] = value
    for change in found.effects.changes:
        held = contents_of(change.appended or change.after)
        tensors = [*held.tensors, *([change.holder] if isinstance(change.after, Tensor) else [])]
        read = any(type(each) is float and each in recorder.float_reads for each in change.appended or [change.after])
        if read or any(map(recorder.is_data, tensors)) or any(isinstance(each, Proxy) for each in held.ours):
            found.from_sample.append(change)
    found.counts = len(found.effects.changes), len(found.from_sample)


def agree(one: dict[str, Tensor], other: dict[str, Tensor], tolerance: float) -> bool | None:
    """Whether two sets of `measures` are equal but for rounding. None if one is not finite."""
    names = list(one | other)
    if not names:
        return True
    zero = torch.zeros((), dtype=torch.float64, device="cpu")
    left, right = (torch.stack([each.get(name, zero).cpu().double() for name in names]) for each in (one, other))
    if not (left.isfinite().all() and right.isfinite().all()):
        return None
    gradients = left[[bool(name) for name in names]].norm()
    return bool(((left - right).abs() <= tolerance * (left.abs() + 0.05 * gradients) + 1e-12).all())
