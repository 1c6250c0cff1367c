"""Tracing one call of the loss, and saying what the flow of its data shows."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_persample import _torch
from lightning_persample.data._micro_batches import Collate, collate
from lightning_persample.data._samples import copied, leaves
from lightning_persample.gradients.graph._parameter_uses import input_gradients
from lightning_persample.gradients.graph._walk import kind, walk
from lightning_persample.gradients.trace._collation import UNEXPLAINED, Collation
from lightning_persample.gradients.trace._findings import Finding, Kind
from lightning_persample.gradients.trace._flow import Flow, tensors_in
from lightning_persample.gradients.trace._labels import (
    FINDINGS,
    LOOSE_DRAW,
    MOST_SAMPLES,
    OWNER,
    POOLED,
    REAL_VALUED,
    THIS_PASS,
    Words,
    joined,
    owner_words,
    sample_axis,
    several,
)
from lightning_persample.gradients.trace._own_sums import Sums, sum_site
from lightning_persample.gradients.trace._reads import Read, Use, sound_outcome
from lightning_persample.gradients.trace._values import DATA, Memory, Value
from lightning_persample.gradients.trace._watch import Watch
from lightning_persample.model._generators import GeneratorStates

# These read their arguments inside, but only to check them or to find each sample's own rows.
_READ_INSIDE = frozenset("ctc_loss gaussian_nll_loss embedding_bag repeat_interleave _pack_padded_sequence".split())


@dataclass
class Trace:
    """What reached the loss of one call. With no finding worse than `Kind.PADDING`, its samples are isolated."""

    findings: list[Finding]
    this_pass_only: bool  # Another call of the same structure could send the data elsewhere.
    uneven_rows: bool  # A weight met rows that do not lie evenly by sample.
    loose_draws: bool
    custom_functions: bool
    sums: Sums = field(default_factory=dict)

    def first(self, kind: Kind) -> Finding | None:
        return next((finding for finding in self.findings if finding.kind is kind), None)

    @property
    def worst(self) -> Finding | None:
        """The earliest finding of the worst kind."""
        return max(self.findings, key=lambda finding: (finding.kind.value, finding.with_gradient), default=None)


class Tracer(Watch):
    """A watch that also follows the data through the operators behind each function."""

    def __init__(self, memory: Memory, collation: Collation, collate_fn: Collate) -> None:
        super().__init__(memory, collation)
        self._flow = Flow(collation.count)
        self._collate_fn = collate_fn
        self._read_labels: dict[int, int] = {}  # By the id of the value that was read.
        self._edges: dict[tuple[Any, int], tuple[Words, Tensor]] = {}
        self._sums: Sums = {}
        self._uneven_rows = self._lost_track = False
        self._clean, self._total, self._size_reads = False, 0, 0  # Of the function that is running.
        for position, tensor in enumerate(collation.tensors if collation.count <= MOST_SAMPLES else ()):
            words = collation.labels(position) | (REAL_VALUED if tensor.is_floating_point() else 0)
            if collation.accounts[position] is UNEXPLAINED:
                operation, place = self._collate_finding
                words = words | self._flow.note(Kind.MIX, operation, place=place)
            if tensor.layout == torch.strided:
                # Two tensors of a batch can be views of one memory.
                self._flow.labels.write(tensor, words | self._flow.labels.read(tensor))
            else:
                self._flow.failures.append(Finding(Kind.UNDECIDED, f"a {tensor.layout} tensor", "the batch"))
        if collation.count > MOST_SAMPLES:
            self._flow.failures.append(Finding(Kind.UNDECIDED, f"over {MOST_SAMPLES} samples", "one micro-batch"))

    def __enter__(self) -> "Tracer":
        self._flow.__enter__()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._flow.__exit__(*exception)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outer, self._flow.function, self._size_reads = self._flow.function, "", len(self.reads)
        try:
            return super().__torch_function__(func, types, args, kwargs)
        finally:
            self._flow.function = outer

    def _unknown(self, tensor: Tensor) -> Value:
        if tensor.grad_fn is None and not self._flow.labels.read(tensor).any():
            return super()._unknown(tensor)
        self._lost_track = True  # It was made where Python's calls do not show, as in TorchScript.
        return Value("hidden", self.memory.number("hidden"), 0, DATA, [], [])

    def _call(self, name: str, function: Any, args: Any, kwargs: Any, inputs: list[Value]) -> Any:
        flow, tensors = self._flow, tensors_in([*args, *kwargs.values()])
        given = [flow.labels.read(tensor) for tensor in tensors]
        totals = [joined(words) for words in given]
        total = joined(np.array(totals, np.int64))
        for tensor, words in zip(tensors, given, strict=True):
            if tensor.grad_fn is not None:
                self._edges[tensor.grad_fn, tensor.output_nr] = words, torch.empty_like(tensor, device="meta")
        flow.function, flow.read, self._clean, self._total = name, False, not total & (FINDINGS | POOLED), total
        result = function(*args, **kwargs)
        outputs = tensors_in([result]) or tensors[: name == "setitem"]
        checks_only = name in _READ_INSIDE or (name == "one_hot" and [*args, *kwargs.values(), -1][1] != -1)
        if flow.read and outputs and not checks_only and len(self.reads) == self._size_reads:
            mark = flow.note(Kind.UNDECIDED, f"{name}, which reads a value into Python,")
            for output in outputs:
                flow.labels.write(output, flow.labels.read(output) | mark)
        if name == "sort" and _called_from("torch.nn.utils.rnn"):
            # Packing sorts the lengths to arrange the rows, and torch's own layers undo that.
            flow.labels.write(result[0], np.broadcast_to(given[0], result[1].shape)[result[1].cpu().numpy()])
            flow.labels.write(result[1], np.zeros(1, np.int64))
        if outputs and total & OWNER:
            self._look_at(name, flow.labels.read(outputs[0]), tensors, given, totals)
        return result

    def _look_at(self, name: str, words: Words, tensors: list[Tensor], given: list[Words], totals: list[int]) -> None:
        selects = name == "getitem" and len(tensors) == 2 and tensors[1].dtype == torch.bool
        if (selects or joined(words) & POOLED) and not any(total & POOLED for total in totals):
            axes = [
                sample_axis(each, self.count) if total & OWNER else ()
                for each, total in zip(given, totals, strict=True)
            ]
            if None not in axes:
                self._sums[sum_site(name, tensors)] = tuple(axis or None for axis in axes)
        elif any(tensor.requires_grad and not total for tensor, total in zip(tensors, totals, strict=True)):
            self._uneven_rows |= bool(joined(words) & THIS_PASS) and sample_axis(words, self.count) is None

    def _computed(self, *arguments: Any) -> Value:
        value = super()._computed(*arguments)
        value.clean = self._clean
        return value

    def _read(self, name: str, value: Value, result: Any) -> Any:
        tensor = value.tensor() if value.tensor else None
        self._read_labels[id(value)] = self._total if tensor is None else joined(self._flow.labels.read(tensor))
        value.clean |= tensor is None and self._clean
        return super()._read(name, value, result)

    def trace(self, loss: Tensor | None, steering: list[Read]) -> Trace:
        """What was found, given the loss and those reads that may have steered it."""
        flow = self._flow
        word = 0 if loss is None else joined(flow.labels.read(loss))
        findings = [*flow.findings(word), *flow.failures, *filter(None, map(self._judged, steering))]
        findings += [Finding(Kind.UNDECIDED, "a hook on a tensor's gradient", place) for place in self.hooks]
        if word & LOOSE_DRAW and word & (OWNER | POOLED):
            findings.append(Finding(Kind.SHARED_DRAW, "a random draw", "the loss"))
        if self._collation.unexplained:
            findings.append(Finding(Kind.UNDECIDED, *self._collate_finding))
        this_pass = bool(word & THIS_PASS) or flow.unwatched or self._lost_track
        custom = any(isinstance(node, torch.autograd.function.BackwardCFunction) for node, _ in self._edges)
        return Trace(findings, this_pass, self._uneven_rows, flow.loose_draws, custom, self._sums)

    def _judged(self, read: Read) -> Finding | None:
        word, sound = self._read_labels[id(read.value)], sound_outcome(read.value)
        if not word & ~THIS_PASS or (sound is not None and read.outcome is sound):
            return None
        ragged = self._collation.ragged
        if read.about_padding and (ragged or not word & REAL_VALUED):
            return Finding(Kind.PADDING, "a test of the padding", read.place)
        if sound is not None and read.outcome is not None:
            return Finding(Kind.RARE_BRANCH, "a test of the whole batch", read.place)
        how = {"bool": "a test", "array": "a conversion to NumPy"}.get(read.name, read.name)
        return Finding(Kind.UNDECIDED, f"{how}, which reads a value into Python,", read.place)

    def backward_findings(self, loss: Tensor) -> list[Finding]:
        """Run the backward of each custom `autograd.Function` on labelled gradients. It is torch's code elsewhere."""
        findings = []
        if loss.grad_fn is not None:
            self._edges[loss.grad_fn, loss.output_nr] = self._flow.labels.read(loss), loss
        for node, edges in walk(loss).items():
            custom = isinstance(node, torch.autograd.function.BackwardCFunction)
            if (
                custom
                and not kind(node).startswith("CheckpointFunction")
                and not self._keeps_apart(node, edges, loss.device)
            ):
                code = _torch.function_of(node).backward.__code__
                findings.append(Finding(Kind.UNDECIDED, kind(node), f"{code.co_filename}:{code.co_firstlineno}"))
        return findings

    def forget_graph(self) -> None:
        """Let go of the autograd graph, which holds the pass's activations."""
        self._edges.clear()

    def _keeps_apart(self, node: Any, edges: Any, device: torch.device) -> bool:
        flow, reads, failures = self._flow, len(self.reads), len(self._flow.failures)
        grads: list[Tensor | None] = []
        for output in range(len(_torch.outputs_of(node))):
            words, like = self._edges.get((node, output), (np.zeros((), np.int64), None))
            grads.append(None if like is None else torch.ones_like(like, device=device))
            if (grad := grads[-1]) is not None:
                flow.labels.write(grad, words & OWNER)
                self._keep(grad, Value("a gradient", 0, 0, DATA, [], []))
        slots = [(slot, edge) for slot, edge in enumerate(edges) if edge[0] is not None]
        with self, torch.no_grad():
            results = input_gradients(node, slots, grads)
        for (_, edge), result in zip(slots, results, strict=True):
            words = flow.labels.read(result)
            own = self._edges[edge][0] & OWNER if edge in self._edges else np.zeros((), np.int64)
            if any(each.kind is not Kind.SUM for each in flow.findings(joined(words))):
                return False
            if several(words | own).any() or (own.any() and joined(words) & POOLED):
                return False
        return len(flow.failures) == failures and all(read.use is Use.SHOWN for read in self.reads[reads:])

    @cached_property
    def _collate_finding(self) -> tuple[str, str]:
        """The operation in the collate function at which samples meet, or else that function, and its place."""
        flow, samples = Flow(self.count), [copied(sample) for sample in self._collation.samples]
        for number, sample in enumerate(samples):
            for tensor in tensors_in(leaves(sample)):
                flow.labels.write(tensor, owner_words(number).reshape((1,) * tensor.ndim))
        with GeneratorStates().put_back(), flow:
            batch = collate(self._collate_fn, samples)
        word = joined(np.array([joined(flow.labels.read(tensor)) for tensor in tensors_in(leaves(batch))], np.int64))
        for finding in flow.findings(word):
            if finding.kind is not Kind.SUM:
                return finding.operation, finding.place
        return "the collate function", definition(self._collate_fn)


def definition(function: Callable[..., Any]) -> str:
    """The file and line at which a function, or a callable object's method, is written."""
    function = getattr(function, "func", function)
    candidates = (
        function,
        getattr(function, "__init__", None) if isinstance(function, type) else type(function).__call__,
    )
    code = next(filter(None, (getattr(each, "__code__", None) for each in candidates)), None)
    return repr(function) if code is None else f"{code.co_filename}:{code.co_firstlineno}"


def _called_from(module: str) -> bool:
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith(__name__.partition(".")[0]):
        frame = frame.f_back
    return frame.f_globals.get("__name__") == module
