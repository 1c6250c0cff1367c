"""A Poisson draw as the user gets it, and what is set for the length of its backward pass."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lightning_persample.gradients._objective import Objective
from lightning_persample.privacy._errors import PrivacyError

LossFunction = Callable[[Any], Tensor | None]
Parameters = Iterable[Tensor] | Tensor | None

# Each sample's own gradient is far larger than a batch's mean, so it needs less room than a GradScaler leaves.
FLOAT16_LOSS_SCALE = 64.0

_TWO_LINES = """is a Draw and not a batch: only a loss function may see its samples. Write

    draw.backward(loss_fn)  # loss_fn(batch) returns the loss, and this sets each p.grad
    optimizer.step()"""


class _NotABatchError(PrivacyError, TypeError):
    pass


class _NoSuchAttributeError(PrivacyError, AttributeError):
    pass


class Draw:
    """One step's Poisson sample. It shows neither its samples nor its size.

    It comes from iterating over `PrivateTraining`, or as the batch of a `training_step` that optimizes by hand under
    `DifferentialPrivacy`. Each serves once, in the order in which they came.
    """

    def __init__(self, backward: Callable[[LossFunction, Parameters], None], origin: str = "This") -> None:
        self._backward: Callable[[LossFunction, Parameters], None] | None = backward
        self._origin = origin

    def backward(self, loss_fn: LossFunction, *, parameters: Parameters = None) -> None:
        """Set each `p.grad` to the samples' clipped gradients and the noise, over the expected size, and account it.

        Autocast works around this call, with no `GradScaler`. If `loss_fn` raises on a real sample, the step counts as
        spent, and the next draw works.

        Args:
            loss_fn: From a collated batch to a scalar, to one loss a sample, or to None for zero. It is called on
                made-up samples, and on real ones only if it cannot be recorded. Its side effects happen once a step.
            parameters: Those to train in this step. By default, all that require a gradient. The others keep their
                `.grad`. A new gradient replaces the old one, and is not added to it.
        """
        if not callable(loss_fn):
            raise TypeError(
                f"loss_fn must be a function of a collated batch, found {type(loss_fn).__name__}. "
                "Pass the function itself, as in draw.backward(lambda batch: ...)."
            )
        backward, self._backward = self._backward, None
        if backward is None:
            raise PrivacyError(
                "This draw has been used already, and a second gradient of the same samples would reveal more than is "
                "accounted. Take a new draw for each backward, or add the losses up in one loss_fn."
            )
        backward(loss_fn, parameters)

    def __repr__(self) -> str:
        return "Draw()"

    def _not_a_batch(self, *args: Any) -> NoReturn:
        raise _NotABatchError(f"{self._origin} {_TWO_LINES}")

    __iter__ = __getitem__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _not_a_batch
    __truediv__ = __matmul__ = _not_a_batch

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        # Python would put its own message in the place of an AttributeError from `**draw`.
        raise (_NotABatchError if name == "keys" else _NoSuchAttributeError)(f"{self._origin} {_TWO_LINES}")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        origin = next((value._origin for value in args if isinstance(value, cls)), "This")
        raise PrivacyError(f"{origin} {_TWO_LINES}")


@contextmanager
def training_only(model: nn.Module, parameters: Parameters) -> Iterator[None]:
    """Freeze all of the model's other parameters in this block."""
    others = []
    if parameters is not None:
        chosen, own = {parameters} if isinstance(parameters, Tensor) else set(parameters), set(model.parameters())
        if strangers := chosen - own:
            raise ValueError(
                f"parameters= must hold parameters of the model, but {len(strangers)} of them are not, such as a "
                f"{type(strangers.pop()).__name__}. Pass, for example, model.head.parameters()."
            )
        others = [parameter for parameter in own - chosen if parameter.requires_grad]
    try:
        for parameter in others:
            parameter.requires_grad = False
        yield
    finally:
        for parameter in others:
            parameter.requires_grad = True


@contextmanager
def autocast_in_the_loss(objective: Objective, device: torch.device) -> Iterator[Objective]:
    """Confine the caller's autocast to the loss, as a backward pass must run without."""
    if not torch.is_autocast_enabled(device.type):
        yield objective
        return
    dtype = torch.get_autocast_dtype(device.type)

    def loss(batch: Any) -> Tensor | None:
        with torch.autocast(device.type, dtype, cache_enabled=False):
            return objective.loss(batch)

    with torch.autocast(device.type, enabled=False):
        yield replace(objective, loss=loss, scale=FLOAT16_LOSS_SCALE if dtype == torch.float16 else 1.0)
