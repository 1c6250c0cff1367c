"""The loop method: a sample's gradient by its definition."""

import warnings
from typing import Any

import torch
from torch import Tensor

from lightning_persample.data._micro_batches import NOT_COLLATED, collate
from lightning_persample.data._samples import copied
from lightning_persample.gradients._objective import Objective, dry_run
from lightning_persample.gradients.graph._classify import MEAN_LOSSES
from lightning_persample.gradients.graph._walk import kind, leaf_of, walk
from lightning_persample.model._index import ModelIndex
from lightning_persample.model._snapshot import untouched


def gradient_of(loss: Tensor | None, parameters: dict[str, torch.nn.Parameter]) -> dict[str, Tensor]:
    """The ordinary gradient of a loss, for the parameters that it uses. No `.grad` is left changed."""
    if loss is None:
        return {}
    found: list[Tensor | None]
    graph, seed = walk(loss), torch.ones_like(loss)
    if not any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in graph):
        found = list(torch.autograd.grad(loss, list(parameters.values()), seed, allow_unused=True))
    else:
        # A custom Function may run a backward pass of its own, as reentrant checkpointing does, and the
        # parameters inside it are then reached only through `.grad`.
        leaves = {*parameters.values(), *(leaf for leaf in map(leaf_of, graph) if leaf is not None)}
        before = {leaf: leaf.grad for leaf in leaves}
        try:
            for leaf in leaves:
                leaf.grad = None
            loss.backward(seed)
            found = [parameter.grad for parameter in parameters.values()]
        finally:
            for leaf, grad in before.items():
                leaf.grad = grad
    return {name: grad.to_dense() for name, grad in zip(parameters, found, strict=True) if grad is not None}


def loss_alone(objective: Objective, sample: Any, batch: Any = NOT_COLLATED) -> Tensor | None:
    """The loss of one sample. If only a batch of one fails, the error says why one was run."""
    try:
        batch = collate(objective.collate_fn, [sample]) if batch is NOT_COLLATED else batch
        with torch.enable_grad():
            return objective.evaluate(batch, 1)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if not _runs_on_two(objective, sample):
            raise
        norms = ModelIndex.of(objective.model).batch_norms
        fix = (
            f"BatchNorm in training mode ('{norms[0]}') needs more: use replace_batch_norm(model) or eval mode."
            if norms
            else "Make it work on one sample: use squeeze(dim) for squeeze(), and compute metrics at the epoch's end."
        )
        raise RuntimeError(
            f"The loss failed on a batch of one sample, with {type(error).__name__}: {error}\n"
            "A batch of one was run because it defines a sample's own gradient, for the loop method and for "
            f"the check of the graph method. {fix}"
        ) from error


def _runs_on_two(objective: Objective, sample: Any) -> bool:
    try:
        with dry_run(), untouched(objective.model), torch.enable_grad():
            objective.evaluate(collate(objective.collate_fn, [copied(sample), copied(sample)]), 2)
    except Exception:
        return False
    return True


def warn_of_class_weights(loss: Tensor | None) -> None:
    """Given one sample's loss."""
    for node in walk(loss) if loss is not None else ():
        weighted_mean = kind(node) in MEAN_LOSSES and node._saved_reduction == 1 and node._saved_weight is not None
        if weighted_mean and node._saved_target.numel() == 1:
            warnings.warn(
                "The class weights of this mean loss have no effect: on one sample, a weighted mean divides by "
                'the very weight that it multiplied by. Use reduction="none", and take the plain mean of that.',
                stacklevel=2,
            )
            return
