"""Per-sample gradients that each depend on their own sample alone, which is what makes clipping a bound."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning_persample.data._micro_batches import MicroBatch
from lightning_persample.gradients._errors import SamplesMixError
from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients._runner import Runner
from lightning_persample.gradients.forms._micro_batch import MicroBatchGradients
from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy.isolation._state_guard import StateGuard


class IsolatedGradients:
    """Gives a private step its gradients, and refuses with `PrivacyError` where samples would affect each other.

    Call `check` before the first step on a dataset. In each step call `begin_step`, `of` any number of times, and
    `end_step` before anything is released. `max_count` is the most samples that any call of the loss may get.
    """

    def __init__(self, objective: Objective, *, method: str, by_parameter: bool, max_count: int) -> None:
        self._runner = Runner(objective, method=method, mixing="raise", by_parameter=by_parameter)
        self._guard: StateGuard

    @property
    def method(self) -> str:
        """`"graph"` or `"loop"`."""
        return self._runner.method

    @property
    def isolation(self) -> str:
        """`"traced"`, `"checked"` or `"loop"`: how the latest step's samples are known not to affect each other."""
        return "checked" if self.method == "graph" else "loop"

    @property
    def compared(self) -> frozenset[str]:
        """Those of `"size"`, `"padding"` and `"state"` whose effect was ruled out by comparing values alone."""
        return frozenset({"size", "padding", "state"})

    @property
    def checks_passed(self) -> int:
        return self._runner.checks_passed

    @property
    def unsound(self) -> bool:
        """Whether the graph steps since the last good check have proved unsound."""
        return self._runner.mismatched

    def explain(self) -> str:
        return self._runner.explain()

    def check(self, objective: Objective, samples: Sequence[Any]) -> None:
        """Try the loss on these fixed items of the dataset, which are also kept for later dry runs."""
        self._runner.objective = objective
        self._guard = StateGuard(self._runner, samples)
        with _refusing():
            self._guard.begin_fit(samples)

    def begin_step(self, objective: Objective) -> None:
        """The loss and the set of trainable parameters may differ from the last step's."""
        self._runner.objective = objective
        self._guard.begin_step()

    def of(self, micro_batches: Iterable[MicroBatch]) -> Iterator[MicroBatchGradients]:
        """The gradients of these samples, a few at a time. Drop each before asking for the next."""
        with _refusing(), self._guard.holding() as held:
            for micro in micro_batches:
                for gradients in self._runner.parts(micro):
                    yield gradients
                    del gradients
                    self._guard.verify(held)

    def end_step(self) -> None:
        """Apply the writes that follow from the weights alone, such as spectral norm's."""
        self._guard.end_step()


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except SamplesMixError as error:
        raise PrivacyError(str(error)) from error
