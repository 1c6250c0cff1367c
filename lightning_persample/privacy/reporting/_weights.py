"""Recognising weights: a hash for the page to sign, and marks that tell weights which this process has trained."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_persample.model._sharding import local
from lightning_persample.privacy.accounting._entry import Entry

_VALUES_IN_A_MARK = 16
_MARKS_IN_A_RECORD = 32
_MOST_MARKS = 1 << 16

trained: dict[str, tuple[Entry, ...]] = {}
"""By mark, all that a tensor had spent when a private fit in this process ended or was saved."""


def weights_hash(state_dict: Mapping[str, Any]) -> str | None:
    """The SHA-256 of each tensor's name, type, shape and bytes, in the order of the names.

    It is `None` unless every tensor is a plain and whole one, as a shard says nothing about the rest.
    """
    tensors = {name: value for name, value in state_dict.items() if isinstance(value, Tensor)}
    if not tensors or not all(map(_is_plain, tensors.values())):
        return None
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
        flat.view(tensor.shape).copy_(tensor.detach())
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def marks(parameters: Iterable[Tensor]) -> list[str]:
    """A short digest of a few values of each tensor. Noise moves every value, so it tells one step from all others.

    Going by values and by single tensors follows weights through copies, checkpoints and a change of head.
    """
    samples = []
    for tensor in map(local, parameters):
        if _is_plain(tensor) and tensor.is_floating_point() and tensor.numel():
            places = torch.arange(_VALUES_IN_A_MARK, device=tensor.device) * tensor.numel() // _VALUES_IN_A_MARK
            samples.append(tensor.detach().take(places).float())
    if not samples:
        return []
    rows = torch.stack([sample.to(samples[0].device) for sample in samples]).cpu().numpy()
    # Any number of models have a tensor that is all zeros or all ones.
    return [hashlib.sha256(row.tobytes()).hexdigest()[:16] for row in rows if row.min() < row.max()]


def remember(changed: list[str], entries: tuple[Entry, ...]) -> None:
    """The tensors with these marks have spent `entries`."""
    trained.update(dict.fromkeys(changed[:: len(changed) // _MARKS_IN_A_RECORD + 1], entries))
    while len(trained) > _MOST_MARKS:
        del trained[next(iter(trained))]


def unnoised_state(model: nn.Module) -> list[str]:
    """The keys of the model's `state_dict` that training does not set: persistent metrics, and extra state."""
    keys = []
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        if hasattr(type(module), "metric_state"):  # a Metric of TorchMetrics
            keys += [prefix + name for name in module.state_dict() if name in module.metric_state]
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            keys.append(f"{prefix}_extra_state")
    return keys


def _is_plain(tensor: Tensor) -> bool:
    special = tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized
    return type(tensor) in (Tensor, nn.Parameter) and not special
