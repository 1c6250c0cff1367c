"""Samples that have the shapes and types of real ones, and none of their values."""

from enum import Enum
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_persample.data._samples import rebuilt
from lightning_persample.data._signature import Field, Signature, Unreadable

_WORDS = ("the", "a", "of", "it", "in", "to", "is")
_PERIOD = 4099  # A prime, so that the rows of a tensor differ.


class Fill(Enum):
    """Ways to make up values. Integers are 0 or 1, which suits labels, masks and token ids alike."""

    USUAL = 0
    """Ones, and real numbers between 0 and 1."""
    ZEROS = 1
    """Zeros, and real numbers between 0 and 1."""
    VARIED = 2
    OTHER = 3
    NEGATIVE = 4
    TWIN = 6
    """The first integer is 0, so that even a single label differs from the usual one."""
    HUGE = 5
    """Real numbers in the thousands, of both signs, and zeros or ones."""


@lru_cache(64)
def _pattern(fill: Fill, seed: int) -> np.ndarray:
    values = np.random.default_rng([fill.value, seed]).uniform(0.05, 0.95, _PERIOD)
    return -4 * values if fill is Fill.NEGATIVE else values


def made_up_array(shape: tuple[int, ...], real: bool, fill: Fill, seed: int) -> np.ndarray:
    """The same values for the same arguments. They come from no global generator."""
    size = int(np.prod(shape))
    if not real and fill in (Fill.USUAL, Fill.ZEROS):
        return np.full(shape, fill is Fill.USUAL)
    pattern = _pattern(fill, seed)
    values = pattern[:size] if size <= _PERIOD else np.resize(pattern, size)
    if not real:
        return ((np.abs(values) * 100 % 1 > 0.4) & (np.arange(size) >= (fill is Fill.TWIN))).reshape(shape)
    return (2e4 * (values + 0.1) * (-1) ** np.arange(size) if fill is Fill.HUGE else values.copy()).reshape(shape)


def made_up_tensor(like: Field | Tensor, shape: tuple[int, ...], fill: Fill, seed: int) -> Tensor:
    real = like.dtype.is_floating_point or like.dtype.is_complex
    return torch.from_numpy(made_up_array(shape, real, fill, seed)).to(like.device, like.dtype)


def made_up_text(words: int, seed: int) -> str:
    return " ".join(_WORDS[(seed + 3 * place) % len(_WORDS)] for place in range(words))


def made_up_value(what: Unreadable, rows: int, fill: Fill) -> Any:
    """Text, an array or a list. Of any other object nothing is known, so it becomes None."""
    if issubclass(what.kind, np.ndarray):
        shape, dtype = what.detail
        return made_up_array(shape, dtype.kind in "fc", fill, 0).astype(dtype)
    if what.kind in (list, tuple):
        return what.kind(made_up_value(Unreadable(what.detail), 1, fill) for _ in range(rows))
    if issubclass(what.kind, (str, bytes)):
        text = made_up_text(3, fill.value)
        return text if issubclass(what.kind, str) else text.encode()
    return what.kind(1) if issubclass(what.kind, (int, float, np.number, np.bool_)) else None


def made_up_batch(signature: Signature, fill: Fill = Fill.USUAL) -> Any:
    """A collated unit of this signature."""
    seeds = iter(range(len(signature.shapes)))
    return signature.build(
        lambda field, shape: as_given(field, made_up_tensor(field, shape, fill, next(seeds))),
        lambda what: made_up_value(what, signature.rows, fill),
    )


def as_given(field: Field, tensor: Tensor) -> Any:
    """The tensor as the kind of value that the batch had in this field."""
    if field.kind in (int, float):
        return tensor.item()
    tensor = tensor if field.kind in (Tensor, torch.nn.Parameter) else tensor.as_subclass(field.kind)
    return tensor.requires_grad_() if field.requires_grad else tensor


def made_up_sample(sample: Any, fill: Fill, seed: int = 0) -> Any:
    """An uncollated sample with the containers, shapes and numbers of words of `sample`."""
    seeds = iter(range(100 * seed, 2**62))

    def change(leaf: Any) -> Any:
        own = next(seeds)
        if isinstance(leaf, Tensor):
            return made_up_tensor(leaf, tuple(leaf.shape), fill, own)
        if isinstance(leaf, (str, bytes)):
            text = made_up_text(max(len(leaf.split()), 1), own + fill.value)
            return text if isinstance(leaf, str) else text.encode()
        if leaf is None:
            return None
        like = np.asarray(leaf)
        values = made_up_array(like.shape, like.dtype.kind in "fc", fill, own).astype(like.dtype)
        return (
            values if isinstance(leaf, np.ndarray) else values[()] if isinstance(leaf, np.generic) else values.tolist()
        )

    return rebuilt(sample, change)
