"""Groups of rows, such as a patient's, that are drawn, run and clipped as one."""

import hashlib
import math
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

_ITEMS_AT_A_TIME = 64
_INVISIBLE = "\ufeff\u200b"  # A byte order mark, as at the start of a file, and a space with no width.
_WANTED = "one id for each row of the dataset, as a list, array, tensor or pandas column, or a function of an item"


@dataclass(frozen=True, eq=False)
class Groups:
    """Dataset indices by group: those of group `g` are `rows[starts[g] : starts[g + 1]]`."""

    rows: np.ndarray
    starts: np.ndarray
    ids: frozenset[Hashable] = field(default=frozenset(), repr=False)
    """Those that a function in `group_by` gave. They last as long as the loader, to be compared with validation's."""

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

    @property
    def is_function(self) -> bool:
        return callable(self._ids)

    def groups(self, loader: DataLoader, indices: Sequence[int]) -> Groups:
        """The groups of the loader's items at these indices. A `ValueError` says why they cannot be told."""
        dataset: Any = loader.dataset
        rows = np.arange(len(indices)) if isinstance(indices, range) else np.asarray(indices)
        ids = []
        if callable(self._ids):
            ids = read_items(loader, dataset, indices, partial(_id_of, self._ids))
            numbers = _numbered(ids, "The function in group_by gives")
        else:
            _check_alignment(self._ids, dataset)
            numbers = self._ids[rows]
        sizes = np.bincount(numbers)
        starts = np.concatenate([[0], sizes[sizes > 0].cumsum()])
        return Groups(rows[np.argsort(numbers, kind="stable")], starts, frozenset(ids))

    def count_rows_in(self, groups: Groups, training: DataLoader, other: DataLoader, indices: Sequence[int]) -> int:
        """How many of the rows of `other` at these indices belong to the `groups` of `training`, where ids show it."""
        if not callable(self._ids):
            dataset: Any = other.dataset
            rows = np.asarray(indices)
            while dataset is not training.dataset and isinstance(dataset, Subset):
                dataset, rows = dataset.dataset, np.asarray(dataset.indices, np.int64)[rows]
            return int(np.isin(self._ids[rows], self._ids[groups.rows]).sum()) if dataset is training.dataset else 0
        try:
            ids = read_items(other, other.dataset, indices, partial(_id_of, self._ids))
        except ValueError:  # Items of public data need no id.
            return 0
        numeric = any(map(_has_number, groups.ids | {*ids}))
        known = {_spelling(each, numeric) for each in groups.ids}
        return sum(each is not None and _spelling(each, numeric) in known for each in ids)


def read_items(loader: DataLoader, dataset: Any, indices: Any, read: Callable[[Any], Any]) -> list[Any]:
    """`read(item)` for the items of `dataset` at these indices, with the loader's workers."""
    options = {name: getattr(loader, name) for name in ("num_workers", "worker_init_fn", "multiprocessing_context")}
    batches = DataLoader(
        dataset,
        _ITEMS_AT_A_TIME,
        sampler=indices if isinstance(indices, range) else np.asarray(indices).tolist(),
        collate_fn=partial(_each, read),
        generator=torch.Generator(),
        **options,
    )
    return [each for batch in batches for each in batch]


def _each(read: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    return [read(item) for item in items]


def _id_of(id_of: Callable[[Any], Any], item: Any) -> Hashable:
    try:
        return _plain(id_of(item))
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
    spellings: dict[Hashable, int] = {}
    numeric = any(map(_has_number, known))
    for value, number in known.items():
        if (other := spellings.setdefault(_spelling(value, numeric), number)) != number:
            first, second = (int((numbers == each).argmax()) for each in (other, number))
            raise ValueError(
                f"{source} ids at positions {first} and {second} that differ only in type, outer spaces or Unicode "
                'form, as 17 and "17" do. Rows of one person would then be protected apart. Spell each id one way: '
                "with pandas, read the column with dtype=str, and apply .str.strip().str.normalize('NFKC')."
            )
    return numbers


def _has_number(value: Hashable) -> bool:
    return any(map(_has_number, value)) if isinstance(value, tuple) else isinstance(value, Number)


def _spelling(value: Hashable, numeric: bool) -> Hashable:
    """What all spellings of an id share. Among `numeric` ids, "017" and "17.0" are spellings of 17 too."""
    if isinstance(value, tuple):
        return tuple(_spelling(part, numeric) for part in value)
    text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
    text = unicodedata.normalize("NFKC", text).strip().strip(_INVISIBLE).strip()
    with suppress(InvalidOperation):
        if numeric and (number := Decimal(text)).is_finite():
            return number
    return text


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


def _check_alignment(numbers: np.ndarray, dataset: Any) -> None:
    count, select = len(numbers), "[ids[i] for i in subset.indices]"
    if count != len(dataset):
        raise ValueError(
            f"group_by has the wrong length: {count} ids, but the loader's {type(dataset).__name__} has {len(dataset)} "
            f"rows. ids[i] must belong to loader.dataset[i]. For a Subset, as from random_split, pass {select}."
        )
    places = None
    while isinstance(dataset, Subset):
        own = np.asarray(dataset.indices, np.int64)
        places, dataset = own if places is None else own[places], dataset.dataset
    if places is None or len(dataset) != count:
        return
    if (_numbered(numbers[places], "") != numbers).any():  # The two readings give different groups.
        raise ValueError(
            "The loader's dataset is a Subset that holds all rows in another order, so the ids in group_by are "
            "ambiguous: they may be in its order, or in that of the dataset behind it. Give the loader that dataset "
            "and its ids, as Poisson draws need no shuffling, or make group_by a function of an item."
        )
