"""GroupNorm in place of BatchNorm, which mixes samples and keeps un-noised statistics of them."""

from typing import TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

_MOST_GROUPS = 32
# On [B, C] inputs a group of one channel is always zero, and a group of two only a sign.
_LEAST_CHANNELS = 4

Model = TypeVar("Model", bound=nn.Module)


def replace_batch_norm(model: Model) -> Model:
    """Swap each BatchNorm inside `model` for a GroupNorm, in place, and return `model`.

    The scale and shift are the same parameter objects as before, and the running statistics are dropped. There are at
    most 32 groups, of 4 channels or more where the layer has that many. A layer used in two places stays shared.
    """
    if isinstance(model, _BatchNorm):
        raise ValueError(f"A bare {type(model).__name__} cannot be replaced in place. Pass the module that holds it.")
    found = [(path, m) for path, m in model.named_modules(remove_duplicate=False) if isinstance(m, _BatchNorm)]
    swaps = {module: _group_norm(path, module) for path, module in found}
    for path, module in found:
        parent, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent), name, swaps[module])
    return model


def _group_norm(path: str, old: _BatchNorm) -> nn.GroupNorm:
    if isinstance(old, torch.nn.modules.lazy.LazyModuleMixin):
        raise ValueError(f"'{path}' ({type(old).__name__}) has no size yet. Run one forward pass first.")
    if type(old).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
        raise ValueError(
            f"'{path}' ({type(old).__name__}) has a forward of its own, which a GroupNorm would drop. "
            "Replace that layer by hand."
        )
    channels = old.num_features
    most = max(1, min(_MOST_GROUPS, channels // _LEAST_CHANNELS))
    groups = max(count for count in range(1, most + 1) if channels % count == 0)
    new = nn.GroupNorm(groups, channels, eps=old.eps, affine=old.affine)
    new.weight, new.bias = old.weight, old.bias
    return new.train(old.training)
