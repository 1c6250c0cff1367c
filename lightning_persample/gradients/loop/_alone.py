"""The loop method: a unit's gradient by its definition, from one call of the user's code on that unit alone."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_persample.data._made_up import Fill, made_up_sample
from lightning_persample.data._micro_batches import collate, is_our_own
from lightning_persample.data._samples import copied
from lightning_persample.gradients._caller import Caller
from lightning_persample.gradients.forms._micro_batch import LoopGradient, Put
from lightning_persample.gradients.forms._precision import squared_norms, without_autocast
from lightning_persample.gradients.loop._backward import gradient_of, map_gradient
from lightning_persample.gradients.loop._snapshot import LARGEST_ARRAY
from lightning_persample.model._index import ModelIndex

Reported = dict[Hashable, Any]


class Loop:
    """`example()` gives an uncollated sample, whose shapes serve to explain an error."""

    def __init__(self, caller: Caller, example: Callable[[], Any]) -> None:
        self._caller, self._example = caller, example

    def gradient(
        self, batches: Sequence[Callable[[], Any]], rows: int, scale: float
    ) -> tuple[dict[str, Tensor], Reported]:
        """`scale` times the mean gradient of these batches, of which a unit has one unless it runs row by row."""
        total: dict[str, Tensor] = {}
        for batch in batches:
            gradient, reported = self._call(batch, rows, lambda loss: self._backward(loss, scale / len(batches)))
            total |= {name: total[name] + each if name in total else each for name, each in gradient.items()}
        return total, reported

    def streamed(
        self, position: int, batches: Sequence[Callable[[], Any]], rows: int, scale: float
    ) -> tuple[LoopGradient, Reported]:
        """The same on a sharded model, where no sample's gradient can be held whole."""
        calls = [self._call(batch, rows, lambda loss: loss) for batch in batches]
        if not (losses := [loss for loss, _ in calls if loss is not None]):
            return LoopGradient(position, self._caller.parameters, {}), calls[-1][1]
        return _Streamed(position, self._caller, torch.stack(losses).sum(), scale / len(batches)), calls[-1][1]

    def _backward(self, loss: Tensor | None, scale: float) -> dict[str, Tensor]:
        with without_autocast(self._caller.device):
            return gradient_of(loss, self._caller.parameters, scale)

    def _call(self, batch: Callable[[], Any], rows: int, then: Callable[[Tensor | None], Any]) -> tuple[Any, Reported]:
        caller = self._caller
        try:
            with caller.calling(real=True) as effects:
                # A sample that overflows float16 is run again, and the loss may change its batch in place.
                result = then(
                    caller.objective.evaluate(batch() if caller.objective.scale == 1 else copied(batch()), rows)
                )
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if rows > 1 or is_our_own(error) or (advice := self._advice(error)) is None:
                raise
            raise RuntimeError(advice) from error
        if effects.changes:
            caller.inspect(effects)
        return result, effects.reported

    def _advice(self, error: Exception) -> str | None:
        failure = f"{type(error).__name__}: {error}"
        if isinstance(error, ValueError) and "read-only" in str(error):
            return (
                f"The loss failed with {failure}\nEach call starts from the same state, so a NumPy array of more than "
                f"{LARGEST_ARRAY:,} elements is read-only while it runs. Keep what it writes in a tensor."
            )
        if not (self._runs_on(1) is False and (self._runs_on(2) or self._runs_on(_A_PACK))):
            return None
        if norms := ModelIndex.of(self._caller.objective.model).batch_norms:
            fix = f"BatchNorm in training mode ('{norms[0]}') needs more: use replace_batch_norm(model) or eval mode."
        elif self._runs_on(2) and self._runs_on(3):
            fix = "Make it work on one sample: use squeeze(dim) for squeeze(), and compute metrics at the epoch's end."
        else:
            fix = "If it joins rows on purpose, as a critic that takes packs does, make one item of each pack."
        return (
            f"The loss failed on a batch of one sample, with {failure}\n"
            f"A batch of one was run because it defines a sample's own gradient. {fix}"
        )

    def _runs_on(self, count: int) -> bool:
        caller, samples = self._caller, [made_up_sample(self._example(), Fill.VARIED, seed) for seed in range(count)]
        try:
            with caller.calling():
                caller.objective.evaluate(collate(caller.objective.collate_fn, samples), count)
        except Exception:
            return False
        return True


_A_PACK = 40  # Rows that packs of 2, 4, 5, 8 or 10 divide.


class _Streamed(LoopGradient):
    """One backward pass takes the norms, and a second one adds the gradient."""

    def __init__(self, position: int, caller: Caller, loss: Tensor, scale: float) -> None:
        super().__init__(position, caller.parameters, {})
        self._caller, self._loss, self._loss_scale = caller, loss, scale
        self._squared = self._map(lambda _, gradient: squared_norms(gradient[None])[0])
        zero = self.squared_norms[0, 0]
        self.squared_norms = torch.stack([self._squared.get(name, zero).to(zero) for name in self.names])[None]

    def _map(self, function: Callable[[str, Tensor], Any]) -> dict[str, Any]:
        with self._caller.calling(real=True), without_autocast(self._caller.device):
            return map_gradient(self._loss, self._caller.parameters, function, self._loss_scale)

    def one_by_one(self, order: Iterable[str], weights: Tensor, put: Put) -> None:
        """A backward pass need not repeat itself, so each gradient is held to the norm that was measured."""
        if not weights.any():
            return
        factors = dict(zip(self.names, weights[0].expand(len(self.names)), strict=True))

        def visit(name: str, gradient: Tensor) -> None:
            if name in self._squared:
                gradient = gradient.nan_to_num(0, 0, 0)
                measured, now = self._squared[name], squared_norms(gradient[None])[0]
                factor = factors[name] * torch.where(now > measured, (measured / now).sqrt(), 1)
                put(name, lambda total: total.addcmul_(gradient, factor.to(total)))

        self._map(visit)

    def add_to(self, totals: Mapping[str, Tensor], weights: Tensor) -> None:
        self.one_by_one((), weights, lambda name, add: add(totals[name]))
