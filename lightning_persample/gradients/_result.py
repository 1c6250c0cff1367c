"""The public view of a batch's per-sample gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_persample.gradients._memory import require_room
from lightning_persample.gradients.forms._basic import Dense, Form
from lightning_persample.gradients.forms._micro_batch import MicroBatchGradients
from lightning_persample.gradients.forms._precision import full_precision, wide_dtype


class SampleGradients:
    """The gradients of `B` samples, in the order in which the samples were given.

    Results are float32 or wider. Those by name cover every trainable parameter, with zeros for an unused one.
    `method` is `"graph"` or `"loop"`. On the graph method only `materialize` needs room for all the gradients. On the
    loop this object holds them all.
    """

    def __init__(self, parts: list[MicroBatchGradients], parameters: dict[str, nn.Parameter], method: str) -> None:
        self.method = method
        self._parts = parts
        self._parameters = parameters
        # The model may move later, as Lightning moves it to the CPU after a fit. The gradients stay where they are.
        self._places = {name: (wide_dtype(p.dtype), p.device) for name, p in parameters.items()}
        squared = torch.cat([part.squared_norms for part in parts])
        self._order = torch.tensor([position for part in parts for position in part.positions]).argsort()
        self._squared = squared[self._order]

    def __len__(self) -> int:
        return len(self._squared)

    def __repr__(self) -> str:
        return f"SampleGradients(samples={len(self)}, parameters={len(self._parameters)}, method={self.method!r})"

    def norms(self) -> Tensor:
        """`[B]`: the L2 norm of each sample's whole gradient."""
        return self._squared.sum(1).sqrt()

    def norms_by_parameter(self) -> dict[str, Tensor]:
        """`[B]` for each parameter."""
        return dict(zip(self._parameters, self._squared.sqrt().unbind(1), strict=True))

    def weighted_sum(self, weights: Tensor | Sequence[float]) -> dict[str, Tensor]:
        """`sum_i weights[i] * gradient_i`, in the shape of each parameter."""
        weights = torch.as_tensor(weights, dtype=self._squared.dtype, device=self._squared.device).detach()
        if weights.shape != (len(self),):
            raise ValueError(f"weights must have shape [{len(self)}], one a sample, found {list(weights.shape)}.")
        totals = self._zeros()
        for part in self._parts:
            part.add_to(totals, weights[part.positions])
        return totals

    def materialize(self) -> dict[str, Tensor]:
        """`[B, *shape]` for each parameter. Raises `MemoryError`, with the size, if that cannot fit."""
        like = {name: self._like(name) for name in self._parameters}
        require_room(like, len(self), f"Materialising the gradients of {len(self)} samples")
        result = self._zeros(len(self))
        with full_precision(self._squared.device):
            for part in self._parts:
                for name, form in part.forms.items():
                    for samples, chunk in form.chunks():
                        result[name][part.positions[samples]] = chunk.to(result[name].dtype)
        return result

    def gram(self, other: "SampleGradients | None" = None) -> Tensor:
        """`[B, B]`: the inner product of each pair of gradients. With `other`, `[B, len(other)]`: of ours with its.

        `other` must come from a model with the same trainable parameters.
        """
        theirs = self if other is None else other
        if not isinstance(theirs, SampleGradients):
            raise TypeError(f"other must be SampleGradients, as an engine returns, found {type(other).__name__}.")
        if differing := self._shapes().items() ^ theirs._shapes().items():
            raise ValueError(
                f"The two sets of gradients differ in the parameter '{min(differing)[0]}'. Take both from one model, "
                "with the same parameters trainable."
            )
        if len(theirs) < len(self):  # The rows' gradients are the ones that are written out.
            return theirs.gram(self).T
        gram = self._squared.new_zeros(len(self), len(theirs))
        with full_precision(gram.device):
            for name in self._parameters:
                for index, (rows, form) in enumerate(self._forms(name)):
                    for columns, their in theirs._forms(name)[index if theirs is self else 0 :]:
                        place = torch.tensor(rows)[:, None], torch.tensor(columns)
                        gram[place] += _products(form, their).to(gram) * (0.5 if their is form else 1)
        return gram + gram.T if theirs is self else gram

    def _shapes(self) -> dict[str, torch.Size]:
        return {name: parameter.shape for name, parameter in self._parameters.items()}

    def _forms(self, name: str) -> list[tuple[list[int], Form]]:
        return [(part.positions, part.forms[name]) for part in self._parts if name in part.forms]

    def _like(self, name: str) -> Tensor:
        """A tensor that takes no memory, with the shape, type and device of this parameter's gradient."""
        dtype, device = self._places[name]
        return torch.empty((), dtype=dtype, device=device).expand(self._parameters[name].shape)

    def _zeros(self, *leading: int) -> dict[str, Tensor]:
        return {name: self._like(name).new_zeros((*leading, *p.shape)) for name, p in self._parameters.items()}


def _products(form: Form, other: Form) -> Tensor:
    if isinstance(form, Dense) and isinstance(other, Dense):
        left, right = form.dense(), other.dense()
        return left.reshape(len(left), -1) @ right.reshape(len(right), -1).T.to(left)
    return torch.stack([other.dot(one) for _, chunk in form.chunks() for one in chunk])
