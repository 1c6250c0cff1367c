"""The weighted mean of models, taken one model at a time."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from ._coordinates import Model, check_alike, coordinates, in_graph, rebuild, widened


def average(models: Iterable[Model], weights: Iterable[float] | Tensor | None = None) -> Model:
    """A new model: ``sum(w * m) / sum(w)``, with the structure and integer buffers of the first.

    The only memory taken is one running sum, in float32 or wider. ``models`` may be a generator, and then
    no model is kept once it has been added.
    """
    shares = None if weights is None else _shares(weights)
    graph = isinstance(models, Collection) and in_graph(*models)
    outline: Model | None = None
    totals: dict[str, Tensor] = {}
    count = 0
    for model in models:
        if outline is None:
            graph = graph or in_graph(model)
            outline = _outline(model)
            totals = {name: widened(torch.zeros_like(t)) for name, t in coordinates(model, graph=False).items()}
        check_alike(outline, model, f"models[{count}]")
        if shares is not None and count == len(shares):
            raise ValueError(f"Got {len(shares)} weights for more than {count} models: give one for each model.")
        _add(totals, coordinates(model, graph), torch.ones(()) if shares is None else shares[count])
        count += 1
        del model  # or it would stay alive while a generator makes the next
    if outline is None:
        raise ValueError("models is empty: there is nothing to average.")
    if shares is not None and count != len(shares):
        raise ValueError(f"Got {len(shares)} weights for {count} models: give one for each model.")
    return rebuild(outline, lambda name: totals.pop(name).div_(count if shares is None else 1), graph)


def _shares(weights: Iterable[float] | Tensor) -> Tensor:
    each = [torch.as_tensor(weight, dtype=torch.float64, device="cpu") for weight in weights]
    values = torch.stack(each) if each else torch.zeros(0)
    if values.ndim != 1 or not (values.isfinite().all() and (values >= 0).all() and values.sum() > 0):
        raise ValueError(f"weights must be finite numbers, none negative and not all zero; got {values.tolist()}.")
    return values / values.sum()


def _outline(model: Model) -> Model:
    """A copy of everything but the coordinates, which take no memory."""
    tensors = coordinates(model, graph=False)
    return rebuild(model, lambda name: tensors[name].new_zeros(()).expand_as(tensors[name]), graph=False)


def _add(totals: dict[str, Tensor], tensors: dict[str, Tensor], share: Tensor) -> None:
    if share == 0 and not share.requires_grad:
        return  # a client that diverged and was given no weight must not spread its NaN
    for name, total in totals.items():
        total.addcmul_(tensors[name].to(total), share.to(total))
