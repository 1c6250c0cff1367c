"""Reading the columns of a tensor, an array or a pandas object, and giving results back in the same kind."""

import math
import sys
from collections.abc import Hashable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_persample.data._groups import GroupBy


def is_pandas(value: Any, *kinds: str) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, tuple(getattr(pandas, kind) for kind in kinds))


def numbers(name: str, value: Any) -> np.ndarray:
    """`value` in float64, with NaN for whatever is missing."""
    try:
        if isinstance(value, Tensor):
            return value.detach().cpu().double().numpy()
        if is_pandas(value, "DataFrame", "Series"):
            return value.astype(object).where(value.notna(), math.nan).to_numpy(np.float64)
        return np.ma.filled(np.ma.asarray(value, np.float64), math.nan)
    except (TypeError, ValueError):
        # The original message would quote a private value.
        raise TypeError(
            f"{name} must hold numbers, in rows of equal length, but this {type(value).__name__} does not. Select the "
            "numeric columns, and use counts for labels."
        ) from None


class Table:
    """The argument `x` as `values`, `[rows, columns]`. All dimensions after the first are columns."""

    def __init__(self, x: Any) -> None:
        array = numbers("x", x)
        if not array.ndim or 0 in array.shape[1:]:
            raise ValueError(f"x must have one row for each record, and a column. Found the shape {list(array.shape)}.")
        self._x, self._shape = x, array.shape[1:]
        self.values = array.reshape(len(array), math.prod(self._shape))

    def bounds(self, bounds: Any) -> tuple[np.ndarray, np.ndarray]:
        """For a data frame, the bounds may be given by column name: as a dict of pairs, or a pair of Series."""
        if is_pandas(self._x, "DataFrame"):
            names = self._x.columns
            try:
                if isinstance(bounds, Mapping):
                    bounds = tuple(zip(*(bounds[name] for name in names), strict=True))
                elif isinstance(bounds, (tuple, list)):
                    bounds = [end.loc[names] if is_pandas(end, "Series") else end for end in bounds]
            except KeyError as error:
                raise ValueError(f"bounds lacks a column of x: {error}.") from None
        return read_bounds(bounds, self._shape)

    def like_x(self, result: np.ndarray, q: np.ndarray | None = None) -> Any:
        """`result` has a value for each column, and with `q`, a row of them for each quantile."""
        x, leading = self._x, () if q is None else q.shape
        result = result.reshape((*leading, *self._shape))
        if isinstance(x, Tensor):
            dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
            return torch.tensor(result, dtype=dtype, device=x.device)
        if result.ndim and is_pandas(x, "DataFrame", "Series"):
            pandas = sys.modules["pandas"]
            if result.ndim == 2:
                return pandas.DataFrame(result, index=q, columns=x.columns)
            return pandas.Series(result, index=q if leading else x.columns)
        return result if result.ndim else float(result)


def read_bounds(bounds: Any, shape: tuple[int, ...] = ()) -> tuple[np.ndarray, np.ndarray]:
    """The low and the high end for each column of a row that has this `shape`."""
    try:
        low, high = (np.broadcast_to(numbers("bounds", end), shape).ravel() for end in bounds)
        if np.isfinite([low, high]).all() and (low < high).all() and np.isfinite(high - low).all():
            return low, high
    except (TypeError, ValueError):
        pass
    each = f" Each may be one number, or one for each column, in the shape {list(shape)}." if shape else ""
    raise ValueError(
        f"bounds must be (low, high), finite and with low below high, got {bounds!r}.{each} Take them from what is "
        "known in public, and never from the data's own minimum and maximum."
    )


def label_columns(labels: Any) -> dict[Hashable, list[Hashable]]:
    """The labels of each column, by its name or number. A single column has the key `None`."""
    if is_pandas(labels, "DataFrame"):
        if not labels.columns.is_unique:
            raise ValueError("Two columns of labels have the same name. Rename one of them.")
        return {name: label_columns(labels[name])[None] for name in labels.columns}
    if is_pandas(labels, "Series"):
        labels = labels.astype(object).where(labels.notna(), None)
    array = np.array(labels.tolist() if hasattr(labels, "tolist") else labels, dtype=object)
    array = array if array.size else array.reshape(getattr(labels, "shape", array.shape))
    if array.ndim not in (1, 2):
        raise ValueError(f"labels must be one column or a table of them, found the shape {list(array.shape)}.")
    columns: Any = enumerate(array.T) if array.ndim == 2 else [(None, array)]
    return {name: [plain_label(label) for label in column] for name, column in columns}


def plain_label(label: Any) -> Hashable:
    """One form for labels that are equal, such as 1 and 1.0, so that a key does not show whose row came first."""
    if isinstance(label, (Tensor, np.generic)):
        label = label.item()
    if isinstance(label, Real):
        return None if label != label else int(label) if label % 1 == 0 else float(label)  # type: ignore[call-overload]
    if label is None or isinstance(label, (str, bytes)):
        return label
    raise TypeError(f"A label must be a number or a string, found {type(label).__name__}.")


def unit_numbers(group_by: Any, rows: int, data: Any) -> np.ndarray:
    """For each of the `rows` of `data`, the number of its unit."""
    if group_by is None:
        return np.arange(rows)
    if callable(group_by) or isinstance(group_by, str) or not hasattr(group_by, "__len__"):
        raise TypeError(f"group_by must hold one id for each row, found {type(group_by).__name__}.")
    if len(group_by) != rows:
        raise ValueError(f"group_by has {len(group_by)} ids, but the data has {rows} rows. Give one id for each row.")
    check_same_index(group_by, data)
    units = np.zeros(rows, np.int64)
    if rows:
        groups = GroupBy(group_by).groups(DataLoader(range(rows)), range(rows))  # type: ignore[arg-type]
        units[groups.rows] = np.repeat(np.arange(len(groups)), groups.sizes)
    return units


def check_same_index(*columns: Any) -> None:
    indexes = [column.index for column in columns if is_pandas(column, "DataFrame", "Series")]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise ValueError(
            "The data and the ids have different pandas indexes, so their rows may not match. Take them from the same "
            "frame, or pass .to_numpy() to match them by position."
        )
