"""Flow rules for the operations that move elements, which are run on the labels themselves."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_persample.gradients.trace._labels import (
    THIS_PASS,
    Words,
    along,
    compact,
    join,
    joined,
    several,
)
from lightning_persample.gradients.trace._rules import Meeting, Operation, bits, rule, union


def _stretched(words: Words, tensor: Tensor, axes: Any = None) -> Words:
    """The labels at the tensor's full length along these axes, or along all."""
    chosen = range(tensor.ndim) if axes is None else {axis % tensor.ndim for axis in axes}
    return np.broadcast_to(words, [tensor.shape[a] if a in chosen else n for a, n in enumerate(words.shape)])


def _numbers(tensor: Tensor) -> Any:
    return tensor.detach().cpu().numpy()


def _on_labels(op: Operation, axes: Any = None) -> list[Words]:
    """Call the operator again, with each tensor replaced by its labels."""

    def replaced(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [replaced(item) for item in value]
        return torch.from_numpy(_stretched(op.of(value), value, axes).copy()) if isinstance(value, Tensor) else value

    result = op.function(**{name: replaced(value) for name, value in op.arguments.items()})
    return [each.numpy() for each in (result if isinstance(result, (list, tuple)) else [result])]


@rule("block_diag diag_embed diagonal_copy slice_scatter select_scatter _pad_circular")
def moved(op: Operation) -> list[Words]:
    return _on_labels(op)


@rule("flip roll")
def moved_along_axes(op: Operation) -> list[Words]:
    return _on_labels(op, op.arguments["dims"] or None)


@rule("cat stack")
def concatenated(op: Operation) -> Words:
    rank = op.outputs[0].ndim
    axis = op.arguments["dim"] % rank
    if op.name == "stack":
        parts = [np.expand_dims(op.of(tensor), axis) for tensor in op.inputs]
    else:
        parts = [_stretched(op.of(tensor), tensor, [axis]) for tensor in op.inputs if tensor.ndim == rank]
    shape = [max(part.shape[each] for part in parts) for each in range(rank)]
    whole = [np.broadcast_to(part, [*shape[:axis], part.shape[axis], *shape[axis + 1 :]]) for part in parts]
    return np.concatenate(whole, axis)


@rule("repeat")
def repeated(op: Operation) -> Words:
    repeats, words = op.arguments["repeats"], op.of("self")
    words = words.reshape((1,) * (len(repeats) - words.ndim) + words.shape)
    return np.tile(words, [times if length > 1 else 1 for times, length in zip(repeats, words.shape, strict=True)])


@rule("constant_pad_nd")
def padded(op: Operation) -> Words:
    words, widths = op.of("self"), op.arguments["pad"]
    varying = [width if words.shape[-1 - place // 2] > 1 else 0 for place, width in enumerate(widths)]
    return torch.constant_pad_nd(torch.from_numpy(words.copy()), varying).numpy()


@rule("select_backward slice_backward")
def spread(op: Operation) -> Words:
    words, axis = op.of("grad_output"), op.arguments["dim"] % op.outputs[0].ndim
    return np.expand_dims(words, axis) if op.name == "select_backward" else join(words, [axis])


@rule("nonzero")
def coordinates(op: Operation) -> Words:
    tensor = op.inputs[0]
    return _stretched(op.of(tensor), tensor)[_numbers(tensor != 0)].reshape(-1, 1) | THIS_PASS


@rule("masked_select")
def selected(op: Operation) -> Words:
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in op.inputs))
    chosen = np.broadcast_to(_numbers(op.arguments["mask"]), shape)
    return np.broadcast_to(op.of("self") | op.of("mask"), shape)[chosen] | THIS_PASS


@rule("repeat_interleave")
def repeated_rows(op: Operation) -> Words:
    repeats = op.arguments["repeats"]
    return _stretched(op.of(repeats), repeats)[_numbers(op.outputs[0])] | THIS_PASS


@rule("_pack_padded_sequence")
def packed(op: Operation) -> list[Words]:
    inputs = op.arguments["input"]
    words = _stretched(op.of(inputs), inputs, [0, 1])
    words = words.swapaxes(0, 1) if op.arguments["batch_first"] else words
    words = words | along(op.of("lengths"), 1, words.ndim)
    sizes = op.outputs[1].tolist()
    # How many sequences are left at each step only tells torch's recurrent layers where the rows lie.
    return [np.concatenate([words[step, :size] for step, size in enumerate(sizes)]), np.zeros((), np.int64)]


# Lookups


def _across_samples(source: Words, axes: list[int], places: list[Any], chosen: Words) -> int:
    """`THIS_PASS` if indices pick among samples, unless they come from no data and take each in turn."""
    for axis, place in zip(axes, places, strict=True):
        if several(join(source, [axis])).any():
            in_turn = compact(np.asarray(place)).reshape(-1)
            if chosen.any() or not np.array_equal(in_turn, np.arange(source.shape[axis])):
                return THIS_PASS
    return 0


def _index(op: Operation, tensor: Tensor, indices: list[Tensor | None]) -> tuple[Words, tuple[Any, ...], Words]:
    """For `tensor[indices]`: the tensor's labels, a NumPy index into them, and the labels that the choice adds."""
    index: list[Any] = []
    chosen = np.zeros((), np.int64)
    for each in indices:
        if each is None:
            index.append(slice(None))
        elif each.dtype in (torch.bool, torch.uint8):
            mask = _numbers(each).astype(bool)
            index += mask.nonzero()
            chosen = chosen | _stretched(op.of(each), each)[mask] | (THIS_PASS if op.of(each).any() else 0)
        else:
            index.append(_numbers(each))
            chosen = chosen | op.of(each)
    axes = [axis for axis, each in enumerate(index) if not isinstance(each, slice)]
    source = op.of(tensor)
    chosen = chosen | _across_samples(source, axes, [index[axis] for axis in axes], chosen)
    # As in torch, the indices' axes stand where the indexed ones did if those are adjacent, and otherwise first.
    rank = max(index[axis].ndim for axis in axes)
    before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    after = tensor.ndim - len(axes) - before
    chosen = np.asarray(chosen).reshape((1,) * (before + rank - np.ndim(chosen)) + np.shape(chosen) + (1,) * after)
    return _stretched(source, tensor, axes), tuple(index), chosen


@rule("index _unsafe_index")
def indexed(op: Operation) -> Words:
    source, index, chosen = _index(op, op.arguments["self"], op.arguments["indices"])
    return source[index] | chosen


@rule("index_select")
def selected_rows(op: Operation) -> Words:
    tensor = op.arguments["self"]
    source, index, chosen = _index(op, tensor, [*[None] * (op.arguments["dim"] % tensor.ndim), _as_row(op, "index")])
    return source[index] | chosen


def _as_row(op: Operation, name: str) -> Tensor:
    return op.arguments[name].view(-1) if not op.arguments[name].ndim else op.arguments[name]


@rule("embedding")
def embedding(op: Operation) -> Words:
    source, index, chosen = _index(op, op.arguments["weight"], [op.arguments["indices"]])
    return source[index] | chosen


@rule("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(op: Operation) -> list[Words]:
    indices, bags = op.arguments["indices"], len(op.outputs[0])
    terms = _stretched(op.of(indices) | op.of("per_sample_weights"), indices)
    parts = np.split(terms, _numbers(op.arguments["offsets"])[1:bags])
    offsets = _stretched(op.of("offsets"), op.arguments["offsets"])[:bags]
    # Offsets that were added up from the lengths of earlier samples say where a bag lies, and not what it holds.
    rows = np.array([joined(part) for part in parts]) | np.where(offsets, THIS_PASS, 0) | joined(op.of("weight"))
    return [rows[:, None], *[np.asarray(joined(rows))] * 3]


@rule("gather")
def gathered(op: Operation) -> Words:
    tensor, index, axis = op.arguments["self"], op.arguments["index"], op.arguments["dim"]
    source = op.of(tensor)[tuple(slice(None if a == axis % index.ndim else n) for a, n in enumerate(index.shape))]
    if not several(join(source, [axis])).any():
        return join(source, [axis]) | op.of(index)
    shape = [tensor.shape[a] if a == axis % index.ndim else n for a, n in enumerate(index.shape)]
    return np.take_along_axis(np.broadcast_to(source, shape), _numbers(index), axis) | op.of(index) | THIS_PASS


# Writes


def _written(op: Operation, tensor: Tensor, indices: list[Tensor | None], values: Words, adds: bool) -> Words:
    """The labels after `tensor[indices] = values`, or after adding the values there."""
    old, index, chosen = _index(op, tensor, indices)
    values = values | chosen
    words = (_stretched(old, tensor) if _vary_beside(values, chosen) else old).copy()
    if several(np.asarray(joined(values))):  # Other indices could bring two samples to one place.
        values = values | THIS_PASS
    op.meeting = Meeting.SUM if adds else Meeting.MIX
    if not adds:
        words[index] = 0
    np.bitwise_or.at(words, index, values)
    return words | (joined(chosen) & THIS_PASS)


def _vary_beside(values: Words, chosen: Words) -> bool:
    """Whether the values' labels may vary along an axis that is not indexed."""
    return any(length > 1 == other for length, other in zip(values.shape, chosen.shape, strict=True))


@rule("index_put _index_put_impl _unsafe_index_put")
def put(op: Operation) -> Words:
    tensor, indices, values = (op.arguments[name] for name in ("self", "indices", "values"))
    if len(indices) == 1 and indices[0].dtype == torch.bool and values.numel() == 1:  # The same as a masked fill.
        mask = op.of(indices[0])
        return op.of(tensor) | mask.reshape(mask.shape + (1,) * (tensor.ndim - mask.ndim)) | joined(op.of(values))
    return _written(op, tensor, indices, op.of(values), op.arguments["accumulate"])


@rule("index_add index_copy index_fill index_reduce")
def put_rows(op: Operation) -> Words:
    tensor = op.arguments["self"]
    indices = [*[None] * (op.arguments["dim"] % tensor.ndim), _as_row(op, "index")]
    keeps = op.name in ("index_add", "index_reduce")
    words = _written(op, tensor, indices, op.of("source") | op.of("value"), keeps)
    op.meeting = Meeting.POOL if op.name == "index_reduce" else op.meeting
    return words


@rule("scatter scatter_add scatter_reduce")
def scattered(op: Operation) -> Words:
    tensor, index, axis = op.arguments["self"], op.arguments["index"], op.arguments["dim"]
    values = op.of("src")
    values = (values[tuple(map(slice, index.shape))] if values.ndim else values) | op.of(index)
    others = [each for each in range(tensor.ndim) if each != axis % tensor.ndim]
    aligned = all(index.shape[each] == tensor.shape[each] for each in others)
    if aligned and not several(within := union(join(values, [axis]), join(op.of(tensor), [axis]))).any():
        return within
    op.meeting = Meeting.SUM if op.name == "scatter_add" else Meeting.POOL
    words, places = op.of(tensor), index.cpu()
    for bit in bits(joined(values)):
        marked = torch.from_numpy(np.broadcast_to(values & bit != 0, index.shape).astype(np.float32))
        words = words | (torch.zeros(tensor.shape).float().scatter_add_(axis, places, marked) > 0).numpy() * bit
    return words | THIS_PASS
