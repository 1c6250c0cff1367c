"""Per-sample gradients without privacy, for the engine, the observer and the plain strategy."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from torch import nn

from lightning_persample.data._micro_batches import MicroBatch, collate, stacks
from lightning_persample.data._samples import copied
from lightning_persample.data._signature import taken_apart
from lightning_persample.data._units import Units, collated_alone, cut_from_stack
from lightning_persample.gradients._caller import Caller, start_lazy_layers
from lightning_persample.gradients._memory import require_room
from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients._result import SampleGradients
from lightning_persample.gradients._runner import Runner
from lightning_persample.gradients.forms._basic import Dense
from lightning_persample.gradients.forms._micro_batch import MicroBatchGradients
from lightning_persample.gradients.recording._recording import Recording, record


class OpenRunner:
    """Its calls of the loss leave nothing changed, so a caller that wants the side effects makes the real call itself.

    With `shares`, samples that BatchNorm couples each get their share of the batch's gradient.
    """

    def __init__(self, method: str, *, shares: bool = False, by_parameter: bool = False) -> None:
        self._runner, self._shares = Runner(method, by_parameter=by_parameter, compile=False), shares
        self._recorded = False
        self.has_effects = self.has_loss = False
        """Whether the loss changed anything in the latest batch, and whether some sample had one."""

    def explain(self, model: nn.Module) -> str:
        return self._runner.explain(model)

    def parts(
        self, objective: Objective, micros: Sequence[MicroBatch], units: Iterable[Units] | None = None
    ) -> Iterator[MicroBatchGradients]:
        """The samples' gradients, a few at a time. `units` stand in for the samples as they would be collated."""
        runner, example = self._runner, micros[0].samples[0]
        start_lazy_layers(objective, lambda: collate(objective.collate_fn, [copied(example)]), 1)
        runner.example, caller = example, Caller(objective, shares=self._shares)
        caller.inspect = lambda call: runner.remarks.of_tape(call.tape) if isinstance(call, Recording) else None
        with runner.batch(caller), caller.state.generators_put_back():
            if runner.asked == "loop" and not self._recorded:  # only for what there is to say about it
                self._recorded, signature = True, taken_apart(caller.collate([copied(example)]), 1)[0]
                caller.inspect(record(caller, signature, backward=lambda _: False))
            elif runner.asked != "loop":
                runner.shapes.learn_padding(caller, [sample for micro in micros for sample in micro.samples])
            for micro in micros if units is None else ():
                runner.sizing.usual = runner.sizing.most = max(len(micro.samples), 2)
                own = cut_from_stack if stacks(objective.collate_fn) else _alone(caller)
                yield from runner.gradients(own(micro))
            yield from runner.gradients(units or ())
        self.has_effects = caller.changed

    def gradients(
        self, objective: Objective, micros: Sequence[MicroBatch], units: Iterable[Units] | None = None
    ) -> SampleGradients:
        """The gradients of all these samples, kept together."""
        parts, left = list[MicroBatchGradients](), sum(len(micro.samples) for micro in micros)
        for part in self.parts(objective, micros, units):
            left -= len(part.positions)
            if len(parts) < 2 and all(type(form) is Dense for form in part.forms.values()):
                require_room(objective.trainable(), left, "Keeping the loop method's gradients")
            parts.append(part)
        self.has_loss = any(part.forms for part in parts)
        replayed = self._runner.replayed and not self._runner.hindered
        return SampleGradients(parts, objective.trainable(), "graph" if replayed else "loop")


def _alone(caller: Caller) -> partial[Iterator[Units]]:
    return partial(collated_alone, collate_alone=lambda rows: caller.collate(list(map(copied, rows)), real=True))
