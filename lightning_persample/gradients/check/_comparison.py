"""Comparing the graph method's numbers with ordinary gradients, one sample at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_persample import _torch
from lightning_persample.gradients._errors import Mismatch
from lightning_persample.gradients.check._sandbox import Sandbox
from lightning_persample.gradients.forms._micro_batch import MicroBatchGradients
from lightning_persample.gradients.forms._precision import full_precision, squared_norms, wide_dtype
from lightning_persample.gradients.graph._backward import Outcome
from lightning_persample.gradients.graph._classify import ClassifiedGraph

TOLERANCE = 1e-4  # Relative to each parameter's gradient.
_ROUNDING = 2e-6  # Relative to the sample's whole gradient: some parameters' gradients are zero but for rounding.
VISIBLE = 10 * _ROUNDING  # A gradient below this share of the whole could be wrong and still pass.
_IN_FULL_PRECISION, _IN_HALF_PRECISION = 2e-3, 0.1  # Relative to the sample's whole gradient, with no widening.


@dataclass
class Run:
    """The graph method's result on some samples."""

    classified: ClassifiedGraph
    outcome: Outcome
    part: MicroBatchGradients
    finite: bool


def _references(
    run: Run, samples: Sequence[Any], shares: bool, summed: bool
) -> Iterator[tuple[slice, float, list[Any]]]:
    """Batches, each with the rows of the run, and their weight, that should add up to its ordinary gradient."""
    positions = run.part.positions
    if shares:
        weight = 1.0 if summed or run.classified.loss.ndim else 1 / len(positions)
        yield slice(None), weight, [samples[i] for i in positions]
    else:
        for row, position in enumerate(positions):
            yield slice(row, row + 1), 1.0, [samples[position]]


def first_mismatch(
    sandbox: Sandbox, run: Run, samples: Sequence[Any], shares: bool, summed: bool
) -> tuple[int, Mismatch] | None:
    """How many parameters differ, and the worst. It tests what training uses: the norms and the weighted sums."""
    part = run.part
    if run.outcome.mixed:
        return 0, Mismatch("some rows of the graph belong to several samples", "Keep the samples apart.")
    for rows, weight, batch in _references(run, samples, shares, summed):
        expected, error = errors_of(sandbox, part, batch, rows, weight)
        if not bool(expected.isfinite().all()):
            continue
        excess = error / (TOLERANCE * expected + _ROUNDING * expected.norm()).clamp_(min=torch.finfo(error.dtype).tiny)
        if not shares:
            off = (part.squared_norms[rows][0].sum().sqrt() - expected.norm()).abs()
            excess = excess if off <= 10 * TOLERANCE * expected.norm() else excess.clamp(min=2)
        wrong = ~(excess <= 1)
        if bool(wrong.any()):
            name = part.names[int(excess.nan_to_num(torch.inf).argmax())]
            how = "; ".join(run.outcome.notes.get(name, ["it is not in the graph"]))
            remedy = "Correct or remove that grad sampler." if "grad sampler" in how else "Please report this model."
            return int(wrong.sum()), Mismatch(f"the gradient of '{name}' differs from the loop's ({how})", remedy)
    return None


def roughly_agrees(sandbox: Sandbox, sketch: Tensor, sample: Any) -> bool:
    """Whether this is the sketch of the sample's ordinary gradient, as far as the precision of training can tell."""
    tolerance = _IN_HALF_PRECISION if sandbox.ran_in_half_precision else _IN_FULL_PRECISION
    expected = sandbox.sketch([sample])
    return not expected.norm().isfinite() or bool((sketch - expected).norm() <= tolerance * expected.norm())


def errors_of(
    sandbox: Sandbox, part: MicroBatchGradients, batch: Sequence[Any], rows: slice, weight: float
) -> tuple[Tensor, Tensor]:
    """For each parameter: the norm of the batch's ordinary gradient, and how far these weighted rows are from that."""
    like, parameters = part.squared_norms, sandbox.objective.trainable()

    def compare(name: str, gradient: Tensor) -> Tensor:
        with full_precision(like.device):
            residual = gradient.to(wide_dtype(gradient.dtype), memory_format=torch.contiguous_format, copy=True)
            expected = squared_norms(residual[None])
            if name in part.forms:
                form = part.forms[name].select(rows)
                form.add_to(residual, residual.new_full((len(form),), -weight))
            return torch.cat([expected, squared_norms(residual[None])]).to(like)

    found = sandbox.map_gradient(batch, compare)
    with _torch.without_dispatch_modes():
        found |= {name: compare(name, torch.zeros_like(parameters[name])) for name in part.forms if name not in found}
        zeros = like.new_zeros(2)
        expected, error = torch.stack([found.get(name, zeros) for name in part.names], 1).sqrt()
    return expected, error
