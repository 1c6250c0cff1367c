"""Joining what a step returned for each micro-batch into what it would have returned for the whole batch."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def join(outputs: Sequence[Any], counts: Sequence[int], *, average: bool = True) -> Any:
    """Join ``outputs``, where ``outputs[k]`` is for the next ``counts[k]`` samples.

    Containers are joined entry by entry. Values with a row for each sample are concatenated, or listed by sample if
    their shapes differ. Scalars are averaged over the samples, unless ``average`` is false. Anything else is listed
    by micro-batch.
    """
    first, kind = outputs[0], type(outputs[0])
    if len(outputs) == 1 or all(output is None for output in outputs):
        return first
    if any(type(output) is not type(first) for output in outputs):
        return list(outputs)

    def entry(values: Sequence[Any]) -> Any:
        return join(values, counts, average=average)

    if isinstance(first, (Tensor, np.ndarray, numbers.Number)):
        return _join_arrays(outputs, counts, average)
    if isinstance(first, Mapping) and all(output.keys() == first.keys() for output in outputs):
        joined = {key: entry([output[key] for output in outputs]) for key in first}
        return type(first)(**joined) if dataclasses.is_dataclass(first) else joined
    if dataclasses.is_dataclass(first):
        names = [field.name for field in dataclasses.fields(first) if field.init]
        return kind(**{name: entry([getattr(output, name) for output in outputs]) for name in names})
    if isinstance(first, (list, tuple)):
        if _lists_samples(outputs, counts):
            return type(first)(item for output in outputs for item in output)
        if all(len(output) == len(first) for output in outputs):
            columns = [entry(column) for column in zip(*outputs, strict=True)]
            return type(first)(*columns) if hasattr(first, "_fields") else type(first)(columns)
    return list(outputs)


def emptied(output: Any, count: int) -> Any:
    """``output``, which is for ``count`` samples, as it would be for none."""
    if isinstance(output, Mapping):
        return {key: emptied(value, count) for key, value in output.items()}
    if isinstance(output, Tensor):
        return output.new_zeros((0, *output.shape[1:]) if output.shape[:1] == (count,) else output.shape)
    return type(output)() if isinstance(output, (list, int, float)) else None


def _lists_samples(outputs: Sequence[Any], counts: Sequence[int]) -> bool:
    """Whether these sequences hold an item for each sample, and not a fixed number of columns."""
    if hasattr(outputs[0], "_fields") or [len(output) for output in outputs] != list(counts):
        return False
    columns = all(isinstance(item, Tensor) and item.shape[:1] == (counts[0],) for item in outputs[0])
    return len(set(counts)) > 1 or not columns


def _join_arrays(outputs: Sequence[Any], counts: Sequence[int], average: bool) -> Any:
    if average and all(np.ndim(output) == 0 for output in outputs):
        return sum(output * count for output, count in zip(outputs, counts, strict=True)) / sum(counts)
    if isinstance(outputs[0], numbers.Number):
        return list(outputs)
    # A step that squeezes its output loses the sample axis of a batch of one.
    rank = max((output.ndim for output, count in zip(outputs, counts, strict=True) if count > 1), default=1)
    rows = [out[None] if n == 1 and out.ndim == rank - 1 else out for out, n in zip(outputs, counts, strict=True)]
    if any(row.shape[:1] != (count,) for row, count in zip(rows, counts, strict=True)):
        return list(outputs)
    if len({row.shape[1:] for row in rows}) > 1:
        return [sample for row in rows for sample in row]
    return torch.cat(rows) if isinstance(rows[0], Tensor) else np.concatenate(rows)
