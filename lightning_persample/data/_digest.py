"""A short stand-in for an item's contents, with which items are compared."""

import pickle
import zlib
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

_OBJECT_DEPTH = 3  # An object may point back to itself.


def digest(value: Any, depth: int = 0) -> Hashable:
    """Equal for items with equal contents, NaN included. It keeps nothing that a later write could change."""
    if isinstance(value, (int, str, bytes, type(None))):
        return value
    if isinstance(value, Tensor):
        return _of_tensor(value.detach())
    if isinstance(value, (tuple, list, Mapping)):
        return tuple([digest(each, depth) for each in (value.items() if isinstance(value, Mapping) else value)])
    if callable(value) or isinstance(value, Dataset):
        return type(value).__name__
    if isinstance(value, float) or hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        return digest(array.tolist(), depth) if array.dtype.hasobject else (array.shape, zlib.crc32(array.tobytes()))
    if hasattr(value, "__dict__"):
        return digest(vars(value), depth + 1) if depth < _OBJECT_DEPTH else type(value).__name__
    with suppress(TypeError, AttributeError, pickle.PicklingError):
        return zlib.crc32(pickle.dumps(value))
    return type(value).__name__


def _of_tensor(tensor: Tensor) -> Hashable:
    if tensor.is_nested:
        return digest(tensor.unbind())
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse().coalesce()
        return digest((sparse.indices(), sparse.values()))
    try:
        return digest(tensor.numpy(force=True))
    except TypeError:  # NumPy has no bfloat16.
        return digest(tensor.dequantize() if tensor.is_quantized else tensor.float())
