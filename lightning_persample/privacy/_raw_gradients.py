"""Keeping gradients that were not clipped and noised away from the optimizer, wherever a backward pass is run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_persample._torch import around_backward, version_of
from lightning_persample.privacy._errors import refuse

_RAW = (
    "would step on gradients from a backward() of your own, as in on_after_backward or on_before_optimizer_step, "
    "which have no clipping or noise. Add that term to the loss that training_step returns. For gradients that are "
    "only to be looked at, use torch.autograd.grad."
)


class GradientGuard:
    """Notes each `.grad` that a backward pass changes, and refuses the step of any optimizer that would use it.

    Changing `.grad` in other ways, as by clipping or masking it, is post-processing and is left alone.
    """

    def __init__(self) -> None:
        self._parameters: Sequence[nn.Parameter] = ()
        self._raw: set[Tensor] = set()
        self._before: list[tuple[Tensor | None, int]] | None = None  # Set during a backward pass.

    @contextmanager
    def watching(self) -> Iterator[None]:
        hook = register_optimizer_step_pre_hook(self._before_step)
        try:
            with around_backward(self._noting):
                yield
        finally:
            hook.remove()

    def clear(self, parameters: Sequence[nn.Parameter]) -> None:
        """Drop the gradients of all the model's `parameters`, and watch those from now on."""
        self._parameters, self._raw = parameters, set()
        for parameter in parameters:
            parameter.grad = None

    def write(self, gradients: Mapping[nn.Parameter, Tensor]) -> None:
        """Set private gradients. It may be called from within a backward pass."""
        self._note()
        self._raw = {parameter for parameter in self._raw if parameter.grad is not None}
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        if self._before is not None:
            self._before = self._marks()

    @contextmanager
    def _noting(self) -> Iterator[None]:
        if self._before is not None:
            yield
            return
        self._before = self._marks()
        try:
            yield
        finally:
            self._note()
            self._before = None

    def _marks(self) -> list[tuple[Tensor | None, int]]:
        gradients = (parameter.grad for parameter in self._parameters)
        return [(gradient, 0 if gradient is None else version_of(gradient)) for gradient in gradients]

    def _note(self) -> None:
        if self._before is not None:
            for parameter, before, now in zip(self._parameters, self._before, self._marks(), strict=True):
                if now[0] is not before[0] or now[1] != before[1]:
                    self._raw.add(parameter)

    def _before_step(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict] | None:
        def verify() -> None:
            held = (parameter for group in optimizer.param_groups for parameter in group["params"])
            if self._raw and any(parameter in self._raw and parameter.grad is not None for parameter in held):
                self.clear(self._parameters)
                refuse([f"The optimizer {type(optimizer).__name__} {_RAW}"])

        def verified(closure: Callable[[], Any]) -> Any:
            result = closure()
            verify()
            return result

        # A closure makes the gradients, so they are known only once it has run.
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": partial(verified, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], partial(verified, args[1]), *args[2:]), kwargs
        verify()
        return None
