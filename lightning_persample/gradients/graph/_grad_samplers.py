"""Users' own rules for modules, in Opacus's convention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn

from lightning_persample.gradients.forms._basic import Dense
from lightning_persample.gradients.graph._layout import Axis
from lightning_persample.gradients.graph._walk import Edge

Sampler = Callable[[Any, list[Any], Tensor], dict[nn.Parameter, Tensor]]
SAMPLERS: dict[type, Sampler] = {}

_Sampler = TypeVar("_Sampler", bound=Sampler)


def register_grad_sampler(classes: type[nn.Module] | Sequence[type[nn.Module]]) -> Callable[[_Sampler], _Sampler]:
    """Decorate a function that computes per-sample gradients for modules of exactly these classes.

    It gets `(module, activations, backprops)`: the list of the module's positional inputs, and the gradient of each
    sample's own loss at its output, both batch first. It returns `{parameter: tensor of [B, *shape]}`. No model
    needs one. The engine checks it against batches of one, as it does its own rules.
    """
    chosen = list(classes) if isinstance(classes, (list, tuple)) else [classes]
    for cls in chosen:
        if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
            raise TypeError(f"register_grad_sampler takes a subclass of nn.Module or a list of them, found {cls!r}.")

    def register(sampler: _Sampler) -> _Sampler:
        SAMPLERS.update(dict.fromkeys(chosen, sampler))  # type: ignore[arg-type]
        return sampler

    return register


@dataclass(eq=False)
class Call:
    """One call of a module that has a grad sampler."""

    path: str
    module: nn.Module
    inputs: list[Any]
    output: Edge
    nodes: range  # The sequence numbers of the autograd nodes that the call made.

    @property
    def description(self) -> str:
        return f"the grad sampler registered for {type(self.module).__name__}"

    def gradients(self, grad: Tensor, axis: Axis) -> dict[nn.Parameter, Dense]:
        """What the sampler returns for the trainable parameters, summed over each sample's rows."""
        rows = grad.shape[axis.dim]

        def batch_first(value: Any) -> Any:
            along = isinstance(value, Tensor) and value.shape[axis.dim : axis.dim + 1] == (rows,)
            return value.detach().movedim(axis.dim, 0) if along else value

        found = SAMPLERS[type(self.module)](self.module, list(map(batch_first, self.inputs)), batch_first(grad))
        forms = {}
        for parameter, values in found.items():
            if values.shape != (rows, *parameter.shape):
                raise ValueError(
                    f"{self.description} returned shape {list(values.shape)} at '{self.path}', "
                    f"where {[rows, *parameter.shape]} is due: one gradient for each row of the batch."
                )
            if parameter.requires_grad:
                each = axis.split(values, 0)
                forms[parameter] = Dense(each[:, 0] if each.shape[1] == 1 else each.sum(1))
        return forms
