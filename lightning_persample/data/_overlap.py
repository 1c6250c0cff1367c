"""Whether a validation loader shows items, or people, that a training loader draws from."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from lightning_persample.data._dataset_indices import places, visited
from lightning_persample.data._groups import GroupBy, Groups, read_items

_COMPARED_ITEMS = 8


def overlap(training: DataLoader, other: Any, group_by: GroupBy | None, groups: Groups | None) -> str | None:
    """What the loader `other` shares with `training`, in words. Copies in another order or form cannot be seen."""
    ours, theirs = visited(training), visited(other)
    if ours is None or theirs is None:
        return None
    for first, here in places(training.dataset, ours):
        for second, there in places(other.dataset, theirs):
            if count := _shared(training, first, np.asarray(here), second, np.asarray(there)):
                return f"{count} of its items are training items"
    count = 0 if group_by is None or groups is None else group_by.count_rows_in(groups, training, other, theirs)
    return f"{count} of its rows have the id of a training group" if count else None


def _shared(loader: DataLoader, first: Any, here: np.ndarray, second: Any, there: np.ndarray) -> int:
    if first is not second and (count := int(np.isin(_addresses(second, there), _addresses(first, here)).sum())):
        return count
    if type(first) is not type(second) or len(first) != len(second):
        return 0
    both = np.intersect1d(here, there)
    if first is second or not len(both):
        return len(both)
    # Two datasets of one class and length may be one dataset made twice.
    tried = both[np.linspace(0, len(both) - 1, min(len(both), _COMPARED_ITEMS), dtype=np.int64)]
    ours, theirs = (read_items(loader, dataset, tried, _content) for dataset in (first, second))
    return len(both) if ours == theirs and len(set(ours)) > _COMPARED_ITEMS // 2 else 0


def _addresses(dataset: Any, indices: np.ndarray) -> np.ndarray:
    """Where the items of a dataset in memory lie. A slice of it has the same items at the same addresses."""
    rows = dataset.tensors[0] if type(dataset) is TensorDataset else dataset
    if type(rows) is Tensor and rows.stride(0) and rows.numel():
        return rows.data_ptr() + indices * rows.stride(0) * rows.element_size()
    if isinstance(rows, np.ndarray) and rows.strides[0] and rows.size:
        return rows.ctypes.data + indices * rows.strides[0]
    if type(rows) in (list, tuple):
        # Equal numbers and strings may be one object by chance.
        return np.array([id(rows[i]) for i in indices if not isinstance(rows[i], int | float | str | bytes)], np.int64)
    return np.empty(0, np.int64)


def _content(value: Any) -> Any:
    """An item as a hashable value. An object of an unknown kind equals nothing."""
    if isinstance(value, Tensor):
        return _content(value.detach().to_dense().cpu().to(torch.promote_types(value.dtype, torch.float32)).numpy())
    if isinstance(value, np.ndarray | np.generic):
        return hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, int | float | str | bytes | None):
        return value
    if isinstance(value, Mapping):
        return tuple(map(_content, value.items()))
    return tuple(map(_content, value)) if isinstance(value, Sequence) else object()
