"""Layers that break the guarantee by their very type."""

from torch import nn

from lightning_persample import _torch
from lightning_persample.model._index import ModelIndex


def layer_problems(model: nn.Module) -> list[str]:
    """Each with its path and the fix. BatchNorm is not among them, as it is harmless where no sample reaches it."""
    modules = ModelIndex.of(model).modules.items()
    return [f"{_name(path, module)} {fault}" for path, module in modules if (fault := _fault(module))]


def _fault(module: nn.Module) -> str | None:
    if isinstance(module, _torch.InstanceNorm) and module.training and module.track_running_stats:
        return "keeps running statistics of the data, without noise. Build it with track_running_stats=False."
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        return f"has max_norm={module.max_norm}, which rescales just the rows that the data uses. Set max_norm=None."
    if any(p is not None and p.requires_grad and p.is_complex() for p in _torch.parameters_of(module).values()):
        return "has a complex parameter, for which no noise is defined here. Store it with torch.view_as_real."
    return None


def _name(path: str, module: nn.Module) -> str:
    return f"'{path}' ({type(module).__name__})" if path else f"The model ({type(module).__name__})"
