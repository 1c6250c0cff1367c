"""Extra passes over real samples, which can be compared with each other and leave no trace."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_persample import _torch
from lightning_persample.data._micro_batches import collate, stacks
from lightning_persample.data._samples import copied
from lightning_persample.gradients._loop import map_gradient
from lightning_persample.gradients._objective import Objective, dry_run
from lightning_persample.gradients.check._fixed_randomness import FixedRandomness
from lightning_persample.gradients.forms._micro_batch import MicroBatchGradients
from lightning_persample.gradients.forms._precision import (
    Widened,
    full_precision,
    wide_dtype,
    widened_parameters,
    without_tf32,
)
from lightning_persample.gradients.graph._forward import Forward, plain_operations, run_forward
from lightning_persample.gradients.trace._call import Call
from lightning_persample.gradients.trace._collation import Collation
from lightning_persample.gradients.trace._tracer import Trace
from lightning_persample.gradients.trace._values import Memory
from lightning_persample.model._index import ModelIndex
from lightning_persample.model._snapshot import Snapshot, untouched

T = TypeVar("T")

_SKETCH = 1021  # A prime, so that it does not line up with any layer's width.


class Sandbox:
    """Passes that all start from the same state, with random operations held at one level."""

    def __init__(
        self, objective: Objective, snapshot: Snapshot, randomness: FixedRandomness, widened: Widened | None
    ) -> None:
        self.objective = objective
        self.index = ModelIndex.of(objective.model)
        self.randomness = randomness
        self._snapshot = snapshot
        self._widened = widened

    @property
    def was_widened(self) -> bool:
        """Whether the model would have run in a lower precision."""
        return self._widened is not None and self._widened.changed

    @property
    def ran_in_half_precision(self) -> bool:
        return self.randomness.saw_half_precision

    def forward(self, samples: Sequence[Any]) -> Forward:
        return self._forward(self.objective, samples, self._collated(samples))

    def _collated(self, samples: Sequence[Any]) -> Any:
        self._snapshot.restore()
        with self.randomness.python_and_numpy(len(samples), afresh=True):
            return collate(self.objective.collate_fn, [copied(sample) for sample in samples])

    def _forward(self, objective: Objective, samples: Sequence[Any], batch: Any) -> Forward:
        torch.clear_autocast_cache()
        with self.randomness.python_and_numpy(len(samples)):
            return run_forward(objective, self.index, batch, len(samples))

    def collation(self, samples: Sequence[Any]) -> tuple[Any, Collation]:
        """The collated batch, and how the samples lie in it."""
        batch, collate_fn = self._collated(samples), self.objective.collate_fn
        return batch, Collation.of(collate_fn if stacks(collate_fn) else self._collated, samples, batch)

    def trace(self, samples: Sequence[Any]) -> Trace:
        """Where the samples' data flows in a pass over them."""
        batch, collation = self.collation(samples)
        call = Call.tracing(Memory(), collation, self.objective)
        trace = call.trace(self._forward(call.watched(self.objective), samples, batch).loss, backward=True)
        assert trace is not None
        return trace

    def loss_at(self, samples: Sequence[Any], moves: dict[str, Tensor]) -> float:
        """The mean loss of these samples, once some parameters have been moved by these amounts."""
        batch, parameters = self._collated(samples), self.objective.trainable()
        for name, move in moves.items():
            parameters[name].data.add_(move)
        loss = self._forward(self.objective, samples, batch).loss
        return 0.0 if loss is None else float(loss.detach().mean())

    def gradient(self, samples: Sequence[Any]) -> dict[str, Tensor]:
        """The ordinary gradient of these samples as one batch."""
        return self.map_gradient(samples, lambda _, gradient: gradient)

    def map_gradient(self, samples: Sequence[Any], function: Callable[[str, Tensor], T]) -> dict[str, T]:
        """`function(name, gradient)` for each parameter's part of that, since a sharded model's must not be held."""

        def unseen(name: str, gradient: Tensor) -> T:
            with _torch.without_dispatch_modes():
                return function(name, gradient)

        forward = self.forward(samples)
        with plain_operations(self.index):
            return map_gradient(forward.loss, forward.parameters, unseen)

    def sketch(self, samples: Sequence[Any]) -> Tensor:
        """That gradient, folded to a bounded length. Folding is linear, so sums and weights survive it."""
        return self._joined(self.map_gradient(samples, lambda _, gradient: _folded(gradient)))

    def sketch_of_row(self, part: MicroBatchGradients, row: int) -> Tensor:
        """The same for one row of the graph method's result, from the weighted sum that training uses."""
        parameters = self.objective.trainable()

        def folded(name: str) -> Tensor:
            like = parameters[name]
            total = torch.zeros(like.shape, dtype=wide_dtype(like.dtype), device=like.device)
            part.forms[name].select(slice(row, row + 1)).add_to(total, total.new_ones(1))
            return _folded(total)

        with _torch.without_dispatch_modes(), full_precision(part.squared_norms.device):
            return self._joined({name: folded(name) for name in part.forms})

    def _joined(self, pieces: dict[str, Tensor]) -> Tensor:
        zeros = torch.zeros(_SKETCH, dtype=torch.float64, device="cpu")
        return torch.cat([pieces.get(name, zeros[: p.numel()]) for name, p in self.objective.trainable().items()])


def _folded(gradient: Tensor) -> Tensor:
    values, whole = gradient.flatten(), gradient.numel() // _SKETCH * _SKETCH
    total = values[:whole].view(whole // _SKETCH, _SKETCH).sum(0, dtype=wide_dtype(values.dtype))
    total[: len(values) - whole] += values[whole:]
    return total[: len(values)].cpu().double()


@contextmanager
def sandbox(objective: Objective, level: float, dtype: torch.dtype | None) -> Iterator[Sandbox]:
    """Run everything in at least `dtype`, or with `None` in the precision of training."""
    with ExitStack() as stack:
        stack.enter_context(dry_run())
        stack.callback(torch.clear_autocast_cache)
        if dtype is not None:
            stack.enter_context(without_tf32(next(iter(objective.trainable().values())).device))
            stack.enter_context(widened_parameters(objective.model, dtype))
        snapshot = stack.enter_context(untouched(objective.model))
        widened = None if dtype is None else stack.enter_context(Widened(dtype))
        yield Sandbox(objective, snapshot, stack.enter_context(FixedRandomness(level)), widened)
