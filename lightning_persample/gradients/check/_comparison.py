"""Comparing the graph method's numbers with ordinary gradients, one sample at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_persample import _torch
from lightning_persample.gradients._errors import Mismatch
from lightning_persample.gradients.check._sandbox import Sandbox
from lightning_persample.gradients.forms._micro_batch import LoopGradient, MicroBatchGradients
from lightning_persample.gradients.forms._precision import full_precision, squared_norms, wide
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
    sandbox: Sandbox, run: Run, samples: Sequence[Any], shares: bool, summed: bool
) -> Iterator[tuple[slice, float, dict[str, Tensor]]]:
    """Ordinary gradients, each with the rows of the run, and their weight, that should add up to it."""
    positions = run.part.positions
    if shares:
        weight = 1.0 if summed or run.classified.loss.ndim else 1 / len(positions)
        yield slice(None), weight, sandbox.gradient([samples[i] for i in positions])
    else:
        for row, position in enumerate(positions):
            yield slice(row, row + 1), 1.0, sandbox.gradient([samples[position]])


def first_mismatch(
    sandbox: Sandbox, run: Run, samples: Sequence[Any], shares: bool, summed: bool
) -> tuple[int, Mismatch] | None:
    """How many parameters differ, and the worst. It tests what training uses: the norms and the weighted sums."""
    part = run.part
    if run.outcome.mixed:
        return 0, Mismatch("some rows of the graph belong to several samples", "Keep the samples apart.")
    for rows, weight, gradients in _references(sandbox, run, samples, shares, summed):
        expected, error = _errors(run, gradients, rows, weight)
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


def roughly_agrees(sandbox: Sandbox, run: Run, samples: Sequence[Any], rows: Sequence[int]) -> bool:
    """Whether these rows' gradients are the loop's, as far as the precision of training can tell."""
    tolerance = _IN_HALF_PRECISION if sandbox.ran_in_half_precision else _IN_FULL_PRECISION
    for row in rows:
        expected, error = _errors(run, sandbox.gradient([samples[row]]), slice(row, row + 1), 1.0)
        if bool(expected.norm().isfinite() & ~(error.norm() <= tolerance * expected.norm())):
            return False
    return not run.outcome.mixed


def _errors(run: Run, gradients: dict[str, Tensor], rows: slice, weight: float) -> tuple[Tensor, Tensor]:
    """For each parameter: the norm of its ordinary gradient, and how far the weighted rows of a run are from that."""
    parameters = run.classified.forward.parameters
    with _torch.without_dispatch_modes(), full_precision(run.part.squared_norms.device):
        expected = LoopGradient(0, parameters, gradients).squared_norms[0].sqrt()
        return expected, torch.stack([_residual(run, name, gradients, rows, weight) for name in parameters])


def _residual(run: Run, name: str, gradients: dict[str, Tensor], rows: slice, weight: float) -> Tensor:
    residual, like = gradients.pop(name, None), run.part.squared_norms
    if name in run.part.forms:
        residual = torch.zeros_like(run.classified.forward.parameters[name]) if residual is None else residual
        residual = wide(residual).clone(memory_format=torch.contiguous_format)
        form = run.part.forms[name].select(rows)
        form.add_to(residual, residual.new_full((len(form),), -weight))
    return like.new_zeros(()) if residual is None else squared_norms(residual[None])[0].sqrt().to(like)
