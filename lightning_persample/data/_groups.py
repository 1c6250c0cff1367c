"""Groups of rows, such as a patient's, that are drawn, run and clipped as one."""

import hashlib
import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

_ITEMS_AT_A_TIME = 64
_WANTED = "one id for each row of the dataset, as a list, array, tensor or pandas column, or a function of an item"


@dataclass(frozen=True, eq=False)
class Groups:
    """Dataset indices by group: those of group `g` are `rows[starts[g] : starts[g + 1]]`."""

    rows: np.ndarray
    starts: np.ndarray

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, group: int) -> list[int]:
        return self.rows[self.starts[group] : self.starts[group + 1]].tolist()

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.rows.tobytes() + self.starts.tobytes()).hexdigest()[:16]

    def means(self, by_row: np.ndarray) -> np.ndarray:
        """Each group's mean of values that are given for each index of the dataset."""
        return np.add.reduceat(by_row[self.rows], self.starts[:-1]) / self.sizes


class GroupBy:
    """The argument `group_by`. Ids are replaced by numbers at once, so nothing that is saved or shown can hold one."""

    def __init__(self, ids: Any) -> None:
        self._ids: Callable[[Any], Any] | np.ndarray = ids if callable(ids) else _numbered(_column(ids), "group_by has")

    def groups(self, loader: DataLoader, indices: Sequence[int]) -> Groups:
        """The groups of the loader's items at these indices. A `ValueError` says why they cannot be told."""
        dataset: Any = loader.dataset
        rows = np.arange(len(indices)) if isinstance(indices, range) else np.asarray(indices)
        if callable(self._ids):
            numbers = _numbered(_read_ids(self._ids, loader, indices), "The function in group_by gives")
        else:
            _check_alignment(len(self._ids), dataset)
            numbers = self._ids[rows]
        sizes = np.bincount(numbers)
        return Groups(rows[np.argsort(numbers, kind="stable")], np.concatenate([[0], sizes[sizes > 0].cumsum()]))


def _read_ids(id_of: Callable[[Any], Any], loader: DataLoader, indices: Sequence[int]) -> list[Any]:
    """One pass over the dataset, with the loader's workers."""
    options = {name: getattr(loader, name) for name in ("num_workers", "worker_init_fn", "multiprocessing_context")}
    batches = DataLoader(
        loader.dataset,
        _ITEMS_AT_A_TIME,
        sampler=indices if isinstance(indices, range) else np.asarray(indices).tolist(),
        collate_fn=partial(_ids_of, id_of),
        generator=torch.Generator(),
        **options,
    )
    return [each for batch in batches for each in batch]


def _ids_of(id_of: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    try:
        return [_plain(id_of(item)) for item in items]
    except Exception as error:
        raise ValueError(
            f"The function in group_by failed with {type(error).__name__}: {error}\n"
            "It gets one item of the dataset, and must return that item's id: a number or a string."
        ) from error


def _column(ids: Any) -> Any:
    """The ids by position, as an array or a list. A pandas column's own index plays no part."""
    if isinstance(ids, Tensor):
        ids = ids.detach().cpu()
        ids = (ids.double() if ids.is_floating_point() else ids).numpy()
    elif np.ma.isMaskedArray(ids):
        ids = ids.tolist()
    elif hasattr(ids, "__array__"):
        ids = np.asarray(ids)
    elif isinstance(ids, Sequence) and not isinstance(ids, (str, bytes)):
        ids = list(ids)
    else:
        raise TypeError(f"group_by must be {_WANTED}, found {type(ids).__name__}.")
    if isinstance(ids, np.ndarray):
        if ids.ndim == 0 or ids.size != len(ids):
            raise ValueError(f"group_by must be {_WANTED}, found the shape {list(ids.shape)}.")
        ids = ids.reshape(-1)
    return ids


def _numbered(ids: Any, source: str) -> np.ndarray:
    """For each row, its group's number. Groups are numbered as they first appear, which is alike on all ranks."""
    if isinstance(ids, np.ndarray) and ids.dtype.kind in "iub":
        _, firsts, numbers = np.unique(ids, return_index=True, return_inverse=True)
        return firsts.argsort().argsort()[numbers]
    known: dict[Hashable, int] = {}
    values: Iterable[Any] = ids.tolist() if isinstance(ids, np.ndarray) else ids
    numbers = np.array([known.setdefault(_plain(value), len(known)) for value in values], np.int64)
    if None in known:
        missing = np.flatnonzero(numbers == known[None])
        raise ValueError(
            f"{source} a missing id (None, NaN or empty) for {len(missing)} of {len(numbers)} rows, first at position "
            f"{missing[0]}. Rows of one person would then be protected apart. Give each row an id, or drop those rows."
        )
    return numbers


def _plain(value: Any) -> Hashable:
    """An id as a Python value that equals the same id of another row, or None if it is missing."""
    if type(value) is int:
        return value
    if isinstance(value, (Tensor, np.ndarray, np.generic)) and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, (str, bytes)):
        return value if value.strip() else None
    if isinstance(value, tuple):
        parts = tuple(map(_plain, value))
        return None if None in parts else parts
    # Anything that is equal only to itself, as a tensor is for a dict, would put every row in a group of its own.
    if value is not None and type(value).__hash__ in (None, object.__hash__, Tensor.__hash__):
        raise TypeError(f"An id in group_by must be a number or a string, found {type(value).__name__}.")
    # NaN, and the missing values of pandas, do not equal themselves.
    return value if (value == value) is True else None


def _check_alignment(count: int, dataset: Any) -> None:
    select = "[ids[i] for i in subset.indices]"
    if count != len(dataset):
        raise ValueError(
            f"group_by has the wrong length: {count} ids, but the loader's {type(dataset).__name__} has {len(dataset)} "
            f"rows. ids[i] must belong to loader.dataset[i]. For a Subset, as from random_split, pass {select}."
        )
    places = None
    while isinstance(dataset, Subset):
        own = np.asarray(dataset.indices, np.int64)
        places, dataset = own if places is None else own[places], dataset.dataset
    if places is not None and len(dataset) == count and (places != np.arange(count)).any():
        warnings.warn(
            "The loader's dataset is a Subset that holds all rows in another order, so the ids in group_by are "
            "ambiguous. They are read in the Subset's order: ids[i] belongs to loader.dataset[i]. If they are in the "
            f"order of the dataset behind it, no one is protected as a whole: pass {select}, or a function of an item.",
            stacklevel=2,
        )
