"""Labels: for each element of each tensor, the sample that it was computed from.

A label is one 64-bit word, and the label of a result is the bitwise or of its inputs' labels. Arrays of labels have
their tensor's rank, with length one along each axis on which they do not vary, so they are far smaller than the tensor.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lightning_persample import _torch

Words = Any  # A NumPy array of int64.

# The low half holds a sample's number and its complement, so two different samples leave some bit set in both.
MOST_SAMPLES = 1 << 16
OWNER = (1 << 32) - 1
POOLED = 1 << 32  # Reduced over several samples, and so with no owner.
THIS_PASS = 1 << 33  # Where it went was decided by values, so another pass of the same code may differ.
REAL_VALUED = 1 << 34  # From floating-point data, and not just from ids, masks or lengths.
OWN_DRAW = 1 << 35  # A random draw that is taken to be its owner's, and has not met the owner's data yet.
LOOSE_DRAW = 1 << 36  # A random draw that is no sample's.
FIRST_FINDING = 37  # Each higher bit stands for one thing that happened on the way.
FINDINGS = (1 << 63) - (1 << FIRST_FINDING)


def owner_words(samples: Any) -> Words:
    """The labels of elements that belong to the samples with these numbers."""
    samples = np.asarray(samples, np.int64)
    return samples | (samples ^ (MOST_SAMPLES - 1)) << 16


def owner_numbers(words: Words) -> Words:
    """The inverse of `owner_words`, with -1 for an element that has no owner."""
    return np.where(words & OWNER, words & (MOST_SAMPLES - 1), -1)


def several(words: Words) -> Words:
    """Whether each element comes from more than one sample."""
    return words & (words >> 16) & (MOST_SAMPLES - 1) != 0


def join(words: Words, axes: Any = None) -> Words:
    """The labels after a reduction over `axes`, or over all of them, which stay with length one."""
    chosen = range(words.ndim) if axes is None else {axis % words.ndim for axis in axes} if words.ndim else ()
    return np.asarray(np.bitwise_or.reduce(words, axis=tuple(chosen), keepdims=True))


def joined(words: Words) -> int:
    """The label of something computed from all these elements."""
    return int(np.bitwise_or.reduce(words, axis=None))


def compact(words: Words) -> Words:
    """The same labels, with length one along each axis on which they do not vary."""
    if not words.size:
        return np.zeros((1,) * words.ndim, np.int64)
    for axis in reversed(range(words.ndim)):
        if words.shape[axis] > 1:
            first = words[(slice(None),) * axis + (slice(1),)]
            if (words == first).all():
                words = first
    return words


def along(words: Words, axis: int, rank: int) -> Words:
    """Labels `[n]`, laid along one axis of a tensor of this rank."""
    return words.reshape([-1 if each == axis else 1 for each in range(rank)])


def sample_axis(words: Words, count: int) -> tuple[int, bool] | None:
    """The axis along which `count` samples have equally many rows, and whether each sample's rows are adjacent."""
    owners = compact(owner_numbers(words))
    axes = [axis for axis, length in enumerate(owners.shape) if length > 1]
    if len(axes) != 1 or owners.size % count:
        return None
    rows = np.arange(owners.size)
    for adjacent, expected in (True, rows // (owners.size // count)), (False, rows % count):
        if (owners.reshape(-1) == expected).all():
            return axes[0], adjacent
    return None


@dataclass
class _Table:
    """The labels of one block of memory: byte `b` has `words[b // run % len(words)]`."""

    words: Words
    run: int
    reserved: object


class Labels:
    """Keeps labels by memory and not by tensor, so views and changes in place need no rule."""

    def __init__(self) -> None:
        self._tables: dict[int | None, _Table] = {}

    def read(self, tensor: Tensor) -> Words:
        table = self._tables.get(_torch.storage_id(tensor))
        if table is None or not tensor.numel():
            return np.zeros((1,) * tensor.ndim, np.int64)
        if len(table.words) == 1:
            return table.words.reshape((1,) * tensor.ndim)
        size, period = tensor.element_size(), table.run * len(table.words)
        start = tensor.storage_offset() * size
        moving = [axis for axis in _axes(tensor) if axis[2] % period]
        # Leave out as many of the innermost axes as stay within one run of equal labels.
        for inner in reversed(range(len(moving) + 1)):
            grain = math.gcd(table.run, *(stride for _, _, stride in moving[inner:]))
            if start % grain + sum((length - 1) * stride for _, length, stride in moving[:inner]) + size <= grain:
                places = np.full((1,) * tensor.ndim, start)
                for axis, length, stride in moving[inner:]:
                    places = places + along(np.arange(length) * stride, axis, tensor.ndim)
                return compact(np.asarray(table.words[places // table.run % len(table.words)]))
        return np.full((1,) * tensor.ndim, joined(table.words))

    def write(self, tensor: Tensor, words: Words) -> None:
        """Give a tensor's elements these labels, in place of those that they had."""
        key = _torch.storage_id(tensor)
        if key is None:
            if words.any():
                raise NotImplementedError(f"a tensor of layout {tensor.layout}")
            return
        if not tensor.numel() or not (key in self._tables or words.any()):
            return
        words = compact(words)
        axes, block = _axes(tensor), tensor.element_size()
        while axes and axes[0][2] == block and words.shape[axes[0][0]] == 1:
            block *= axes.pop(0)[1]
        extent = block
        for _, length, stride in axes:
            extent *= length * (stride == extent)
        if extent == tensor.untyped_storage().nbytes():
            while axes and words.shape[axes[-1][0]] == 1:
                axes.pop()
            flat = _in_order(words, axes).reshape(-1)
            self._tables[key] = _Table(flat, block, _torch.reserve_storage_id(tensor))
        else:
            self._write_part(key, tensor, _in_order(words, axes), axes, block)

    def _write_part(self, key: int, tensor: Tensor, words: Words, axes: list[tuple[int, int, int]], block: int) -> None:
        total, start = tensor.untyped_storage().nbytes(), tensor.storage_offset() * tensor.element_size()
        old = self._tables.get(key) or _Table(np.zeros(1, np.int64), total, _torch.reserve_storage_id(tensor))
        grain = math.gcd(old.run, block, start, *(stride for _, _, stride in axes))
        flat = old.words[np.arange(0, total, grain) // old.run % len(old.words)]
        shape = [*words.shape, block // grain]
        strides = [*(stride // grain * flat.itemsize for _, _, stride in reversed(axes)), flat.itemsize]
        np.lib.stride_tricks.as_strided(flat[start // grain :], shape, strides)[...] = words[..., None]
        self._tables[key] = _Table(flat, grain, old.reserved)


def _axes(tensor: Tensor) -> list[tuple[int, int, int]]:
    """The axes that step through memory, innermost first, each with its length and its stride in bytes."""
    size = tensor.element_size()
    each = enumerate(zip(tensor.shape, tensor.stride(), strict=True))
    found = [(axis, length, stride * size) for axis, (length, stride) in each if length > 1 and stride]
    return sorted(found, key=lambda axis: axis[2])


def _in_order(words: Words, axes: list[tuple[int, int, int]]) -> Words:
    """The labels at full length along just these axes, outermost first."""
    order = [axis for axis, _, _ in reversed(axes)]
    others = [axis for axis in range(words.ndim) if axis not in order]
    kept = join(words, others).transpose(*order, *others).reshape([words.shape[axis] for axis in order])
    return np.broadcast_to(kept, [length for _, length, _ in reversed(axes)])
