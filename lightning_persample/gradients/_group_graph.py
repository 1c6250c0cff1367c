"""The graph method for groups of rows, each with the gradient of its rows run as one batch.

The rows stay the samples of the pass, so all that shows samples to be isolated applies as it is. Isolated rows add up:
a group's gradient is the mean of theirs, or the sum, once the rows of a mean cross-entropy share their group's count
of targets. Where that does not give the group's own gradient, it is run alone.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from lightning_persample.data._group_batches import rows_by_group
from lightning_persample.data._micro_batches import MicroBatch
from lightning_persample.gradients._errors import Mismatch, Unplanned, Unsupported
from lightning_persample.gradients._graph import CheckedGraph
from lightning_persample.gradients._group_forms import GroupGradients, RowGroups
from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients.check._fixed_randomness import USUAL_LEVEL
from lightning_persample.gradients.check._sample_choice import pick
from lightning_persample.gradients.check._sandbox import Sandbox, sandbox
from lightning_persample.gradients.forms._micro_batch import MicroBatchGradients
from lightning_persample.gradients.graph._backward import Outcome, backward
from lightning_persample.gradients.graph._classify import ClassifiedGraph

_COMPARED_ROWS = 3
_TOLERANCE = 2e-4  # Relative to the norms of the rows' gradients, as their sum may cancel.


class GroupGraph(CheckedGraph):
    """Takes micro-batches in which the rows of a group are neighbours, and have the group's position."""

    def adapt(self, failure: Unsupported) -> bool:
        """What is done for sums over the batch, or for padding, gives a row the value that it has without its group."""
        return False

    def check(self, objective: Objective, samples: Sequence[Any], until: Callable[[], bool] = lambda: True) -> None:
        super().check(objective, samples, until)
        rows = pick(samples, objective.collate_fn, min(_COMPARED_ROWS, self._max_count or _COMPARED_ROWS))
        for dtype in torch.float32, torch.float64:  # Rounding can flip a ReLU or a tie, so a mismatch is confirmed.
            try:
                with sandbox(objective, USUAL_LEVEL, dtype) as wide:
                    if len(rows) < 2 or self._adds_up(wide, rows):
                        return
            except (RuntimeError, TypeError):  # Not every model runs in float64.
                break
        raise Mismatch(
            "the gradient of several rows as one batch is neither the mean nor the sum of their own",
            "Return the mean of one loss for each row, with any penalty on the weights added to that.",
        )

    def _backward(
        self, graph: ClassifiedGraph, micro: MicroBatch, *, summed: bool, checked: Container[int], shares: bool
    ) -> tuple[Outcome, MicroBatchGradients]:
        parameters, members = graph.forward.parameters, rows_by_group(micro)
        groups = RowGroups(list(map(len, members)), next(iter(parameters.values())).device)
        outcome = backward(graph, summed=summed, checked=checked, pooled=groups.pooled)
        positions, summed = [micro.positions[rows[0]] for rows in members], summed and not graph.loss.ndim
        return outcome, GroupGradients(positions, parameters, outcome.forms, groups, summed=summed)

    def _adds_up(self, box: Sandbox, rows: list[Any]) -> bool:
        """Whether the first two rows, as a group beside the others, get the norm and gradient of their own batch."""
        forward = box.forward(rows)
        if forward.loss is None:
            return True
        try:
            graph = self.checker.plan.read(forward)
        except Unplanned:  # No check has covered such a pass, so the graph method does not run it.
            return True
        micro, summed = MicroBatch([0, 0, *range(1, len(rows) - 1)], rows), bool(self.checker.coverage.summed)
        _, found = self._backward(graph, micro, summed=summed, checked=(), shares=False)
        if not found.measure(self._by_parameter):
            return True
        share, weights = 0.5 if forward.loss.ndim else 1.0, torch.zeros_like(found.squared_norms[:, 0])
        weights.index_fill_(0, weights.new_zeros(1, dtype=torch.long), -1)

        def compare(name: str, gradient: torch.Tensor) -> torch.Tensor:
            residual = gradient.contiguous() * share
            size = residual.square().sum()
            found.one_by_one([name], weights, lambda _, add: add(residual))
            return torch.stack([size, residual.square().sum()]).to(weights)

        squares = box.map_gradient(rows[:2], compare)
        unused = (name for name in found.forms if name not in squares)
        squares |= {name: compare(name, torch.zeros_like(forward.parameters[name])) for name in unused}
        size, error = sum(squares.values(), weights.new_zeros(2)).sqrt().tolist()
        allowed = _TOLERANCE * sum(_norm(box, row) for row in rows[:2])
        return max(error, abs(float(found.squared_norms[0].sum().sqrt()) - size)) <= allowed


def _norm(box: Sandbox, row: Any) -> float:
    return sum(box.map_gradient([row], lambda _, gradient: float(gradient.square().sum())).values()) ** 0.5
