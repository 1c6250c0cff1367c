"""How the forward passes behind per-sample gradients are made."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_persample.gradients._graph import CheckedGraph
from lightning_persample.gradients._loop import loss_of_rows
from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients.graph._forward import Forward, run_forward
from lightning_persample.model._index import ModelIndex


class Passes:
    """Calls the loss as it is. Private training has a subclass that also traces each call."""

    refuses_mixing = False
    used = False  # Whether a pass has gone to the graph method, if that is kept track of.

    def together(self, objective: Objective, graph: CheckedGraph, samples: Sequence[Any], batch: Any) -> Forward | None:
        """A pass over a micro-batch for the graph method, or `None` if its samples have to run alone."""
        return run_forward(graph.objective(objective), ModelIndex.of(objective.model), batch, len(samples))

    def alone(self, objective: Objective, rows: Sequence[Any], batch: Any) -> Tensor | None:
        """The loss of one sample, or of the rows of one group, for the loop."""
        return loss_of_rows(objective, rows, batch)

    def finish(self) -> None:
        """The latest pass has been differentiated, or has been given up."""

    def check(self, objective: Objective, graph: CheckedGraph, samples: Sequence[Any]) -> None:
        """A routine check, which comes before a pass over these samples."""
        graph.check(objective, samples)
