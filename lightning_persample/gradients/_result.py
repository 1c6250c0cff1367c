"""The public view of a batch's per-sample gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_persample.gradients._memory import require_room
from lightning_persample.gradients.forms._basic import Dense
from lightning_persample.gradients.forms._micro_batch import MicroBatchGradients
from lightning_persample.gradients.forms._precision import full_precision, wide_dtype


class SampleGradients:
    """The gradients of `B` samples, in the order in which the samples were given.

    Results are float32 or wider. Those by name cover every trainable parameter, with zeros for an unused one.
    `method` is `"graph"` or `"loop"`.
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

    def gram(self) -> Tensor:
        """`[B, B]`: the inner product of each pair of gradients."""
        gram = self._squared.new_zeros(len(self), len(self))
        with full_precision(gram.device):
            for name in self._parameters:
                forms = [(part.positions, part.forms[name]) for part in self._parts if name in part.forms]
                for index, (rows, form) in enumerate(forms):
                    for columns, other in forms[index:]:
                        if isinstance(form, Dense) and isinstance(other, Dense):
                            block = form.dense().reshape(len(rows), -1) @ other.dense().reshape(len(columns), -1).T
                        else:
                            block = torch.stack([other.dot(one) for _, chunk in form.chunks() for one in chunk])
                        place = torch.tensor(rows)[:, None], torch.tensor(columns)
                        gram[place] += block.to(gram) * (0.5 if other is form else 1)
        return gram + gram.T

    def _like(self, name: str) -> Tensor:
        """A tensor that takes no memory, with the shape, type and device of this parameter's gradient."""
        dtype, device = self._places[name]
        return torch.empty((), dtype=dtype, device=device).expand(self._parameters[name].shape)

    def _zeros(self, *leading: int) -> dict[str, Tensor]:
        return {name: self._like(name).new_zeros((*leading, *p.shape)) for name, p in self._parameters.items()}
