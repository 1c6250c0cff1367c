"""Noticing, on made-up samples, a loss that was written for samples that meet in a batch.

Each sample is trained on the loss that it has alone, so such a loss is private, but it is not what its author meant.
A loss that keeps its samples apart is additive: changing two halves of a batch moves it by the sum of what each does.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from lightning_persample import _torch
from lightning_persample.data._made_up import Fill, made_up_sample
from lightning_persample.data._micro_batches import collate
from lightning_persample.data._samples import copied
from lightning_persample.gradients._caller import Caller
from lightning_persample.gradients._errors import users_line
from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients.loop._backward import map_gradient
from lightning_persample.model._generators import GeneratorStates, seed_global_generators

NOTHING_ALONE = (
    "The loss has a gradient of zero on one sample alone, as a Cox or InfoNCE loss does, so nothing would be learned "
    "from each sample's own gradient. Make one item of the dataset out of each risk set, or each group of negatives, "
    "and compute the loss within the item."
)
_ROWS, _SEEDS, _ROUNDING = 4, 8, 1e-4
_PIECE = 2**16  # Elements that are widened at a time.


class Interaction(NamedTuple):
    by_design: bool
    """Whether samples meet one by one, as in mixup, or only through sums over the batch, as in a Dice loss."""
    where: str


def interaction(caller: Caller, example: Any, most: int) -> Interaction | None:
    """How the samples of a batch affect each other, if they do. No call gets more than `most` of them."""
    count = min(_ROWS, most)
    if count < 2:
        return None
    pairs = [[made_up_sample(example, fill, row) for fill in (Fill.VARIED, Fill.OTHER)] for row in range(count)]
    corners = [[pair[(even, odd)[row % 2]] for row, pair in enumerate(pairs)] for even in (0, 1) for odd in (0, 1)]
    try:
        for seed in range(_SEEDS):
            found = [_loss(caller, samples, seed) for samples in corners]
            losses = [loss for loss, _ in found]
            if None not in losses and not _is_additive(losses, losses[0].dtype):  # type: ignore[arg-type, union-attr]
                return _diagnosis(caller, corners, seed)
            if not any(drew for _, drew in found):  # A coin may decide whether they mix.
                return None
    except torch.OutOfMemoryError:
        raise
    except Exception:  # The code need not run on a batch, nor on made-up data.
        return None
    return None


def learns_only_from_batches(caller: Caller, example: Any, most: int) -> bool:
    """Whether made-up samples have a gradient together and none alone."""

    def norm(samples: Sequence[Any]) -> float:
        with caller.calling():
            loss = caller.objective.evaluate(collate(caller.objective.collate_fn, samples), len(samples))
            norms = map_gradient(loss, caller.parameters, lambda _, gradient: gradient.abs().float().norm())
        return float(sum(each.cpu() for each in norms.values()))

    samples = [made_up_sample(example, Fill.VARIED, row) for row in range(min(2 * _ROWS, most))]
    try:
        if len(samples) < 2 or not norm(samples[:1]) <= _ROUNDING:
            return False
        together = _ROUNDING * norm(samples)
        return all(norm([each]) < together for each in samples)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return False


def is_a_sum(objective: Objective, example: Any) -> bool:
    """Whether the loss of a batch grows with its size, where a mean would not."""
    caller, pair = Caller(objective), [made_up_sample(example, Fill.VARIED, row) for row in range(2)]
    two, four = (_loss(caller, samples, 0)[0] for samples in (pair, pair * 2))
    return two is not None and four is not None and bool(four.abs() > 1.5 * two.abs())


def _loss(caller: Caller, samples: list[Any], seed: int, mode: Any = None) -> tuple[Tensor | None, bool]:
    """The loss under fixed draws, and whether the collate function, NumPy or `random` drew."""
    try:
        with saved_tensors_hooks(lambda _: None, _dropped):  # With its activations it could need more than a step does.
            return _evaluated(caller, samples, seed, mode)
    except RuntimeError:  # The loss takes a gradient of its own, or is at fault.
        return _evaluated(caller, samples, seed, mode)


def _dropped(_: None) -> Tensor:
    raise RuntimeError("This call kept nothing for a backward pass.")


def _evaluated(caller: Caller, samples: list[Any], seed: int, mode: Any) -> tuple[Tensor | None, bool]:
    with caller.calling():
        seed_global_generators(seed, caller.devices)
        generators = GeneratorStates()
        with mode or nullcontext():
            batch = collate(caller.objective.collate_fn, list(map(copied, samples)))
            tossed = generators.drew()
            loss = caller.objective.evaluate(batch, len(samples))
        return None if loss is None else loss.detach(), tossed or generators.drew_outside_torch()


def _is_additive(corners: Sequence[Tensor], dtype: torch.dtype, size: Any = None) -> bool:
    a, b, c, d = (each.cpu().double() for each in corners)
    size = max(abs(a), abs(b), abs(c), abs(d)) if size is None else size
    return not abs(a - b - c + d) > 40 * torch.finfo(dtype).eps * size


class _Checksums(_torch.DispatchMode):
    """For each operator's result a weighted sum, which is additive where the result is."""

    def __init__(self) -> None:
        super().__init__()
        self.results: dict[Any, tuple[Any, ...]] = {}
        self._counts: Counter[Any] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        first = result[0] if isinstance(result, tuple) and result else result
        skipped = op.is_view or "empty" in op.name() or type(first) is not Tensor or first.layout != torch.strided
        if not skipped and first.is_floating_point():
            total = squares = torch.zeros((), dtype=torch.float64, device="cpu")
            for number, piece in enumerate(first.detach().flatten().split(_PIECE)):
                places = torch.arange(len(piece), dtype=torch.float64, device="cpu").add_(number * _PIECE)
                terms = places.mul_(0.731).sin_().add_(2).mul_(piece.cpu().nan_to_num(0, 0, 0))
                total, squares = total + terms.sum(), squares + terms.dot(terms)
            scaled = any(isinstance(each, Tensor) and each.numel() == 1 for each in args)
            self._counts[op] += 1
            facts = total, squares.sqrt(), first.dtype, first.numel(), scaled, f"{op} at {users_line()}"
            self.results[op, self._counts[op]] = facts
        return result


def _diagnosis(caller: Caller, corners: list[list[Any]], seed: int) -> Interaction | None:
    """The first result that is not additive shows the kind: it has rows for the samples, or it is a sum over them."""
    *modes, smaller = (_Checksums() for _ in range(5))
    for samples, mode in zip([*corners, corners[0][: len(corners[0]) // 2]], [*modes, smaller], strict=True):
        _loss(caller, samples, seed, mode)
    narrowest = torch.float64
    for key, (_, size, dtype, elements, scaled, where) in modes[0].results.items():
        narrowest = max(narrowest, dtype, key=lambda each: torch.finfo(each).eps)
        if any(key not in mode.results for mode in modes):
            return Interaction(False, where)
        if not _is_additive([mode.results[key][0] for mode in modes], narrowest, size):
            grows = key in smaller.results and smaller.results[key][3] < elements
            return Interaction(grows and not scaled, where)
    return None
