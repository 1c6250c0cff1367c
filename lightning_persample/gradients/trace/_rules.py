"""Flow rules: which elements of its inputs each element of an operation's result depends on.

A rule may name too many, which costs speed, and never too few. An operation with no rule depends on everything.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_persample.gradients.trace._labels import (
    OWNER,
    THIS_PASS,
    Labels,
    Words,
    along,
    join,
    joined,
    sample_axis,
    several,
)


class Meeting(Enum):
    """What it means if an element of the result comes from several samples."""

    SUM = auto()  # Their terms were added, each with a weight that does not depend on the data.
    POOL = auto()  # They were reduced in another way, as to a maximum.
    MIX = auto()
    UNSURE = auto()  # The rule is too coarse to tell.


@dataclass
class Operation:
    """One call of an operator, after it has run. A rule may set `meeting`."""

    function: Any
    name: str
    arguments: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]
    labels: Labels
    count: int
    meeting: Meeting = Meeting.MIX

    def of(self, value: Any) -> Words:
        """The labels of an argument, which may be given by its name."""
        value = self.arguments.get(value) if isinstance(value, str) else value
        return self.labels.read(value) if isinstance(value, Tensor) else np.zeros((), np.int64)

    def all_of(self, tensors: Sequence[Tensor]) -> Words:
        """The label of something computed from all of these tensors."""
        return np.asarray(reduce(int.__or__, (joined(self.of(tensor)) for tensor in tensors), 0))

    def reduces(self, terms: Words, linear: bool) -> Words:
        """Say that elements with these labels are reduced, and get the labels to go on with."""
        self.meeting = Meeting.MIX if several(terms).any() else Meeting.SUM if linear else Meeting.POOL
        # If only one sample was selected on this pass, the reduction is still over the batch.
        selected = self.meeting is Meeting.POOL and self.outputs[0].numel() == 1 and joined(terms) & THIS_PASS
        return terms | OWNER if selected else terms


Rule = Callable[[Operation], Words | list[Words]]
"""Gives one array for all the outputs, or one for each. Axes that a reduction has removed may be left in."""

RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for the operators with these names, as in `torch.ops.aten`."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def rule_for(operation: Operation) -> Rule:
    function = operation.function
    if function.namespace != "aten":
        return everything
    if operation.name in RULES:
        return RULES[operation.name]
    functional = getattr(getattr(torch.ops.aten, operation.name, None), function.__name__.partition(".")[2], function)
    return elementwise if torch.Tag.pointwise in (*function.tags, *functional.tags) else everything


def everything(op: Operation) -> Words:
    op.meeting = Meeting.UNSURE
    return op.all_of(op.inputs)


def union(*words: Words) -> Words:
    return np.asarray(reduce(np.bitwise_or, words))


@rule("empty empty_strided zeros_like ones_like full_like new_zeros new_ones new_full new_empty new_empty_strided zero")
def no_data(op: Operation) -> Words:
    return np.zeros((), np.int64)


@rule("empty_like rand_like randn_like randint_like")
def same_owners(op: Operation) -> Words:
    """What is drawn in the shape of some data is for the samples that own that data."""
    return op.of("self") & OWNER


@rule("copy fill")
def overwritten(op: Operation) -> Words:
    return union(op.of("src"), op.of("value"))


@rule(
    "_to_copy clone lift_fresh_copy masked_fill rsub floor_divide hardswish _prelu_kernel log_sigmoid_forward complex "
    "polar native_dropout rrelu_with_noise bernoulli uniform normal exponential log_normal cauchy geometric poisson "
    "random binomial _standard_gamma leaky_relu_backward elu_backward hardtanh_backward hardswish_backward "
    "softplus_backward mish_backward silu_backward hardsigmoid_backward native_dropout_backward tril triu"
)
def elementwise(op: Operation) -> Words:
    if op.name in ("add", "sub") and op.outputs[0].numel() == 1:  # A total, as in a Python loop over the samples.
        op.meeting = Meeting.SUM
    return union(*map(op.of, op.inputs))


@rule("isin bucketize searchsorted")
def compared_with_a_table(op: Operation) -> Words:
    values = op.arguments.get("self", op.arguments.get("elements"))
    table = [tensor for tensor in op.inputs if tensor is not values]
    if op.name == "searchsorted" and table[0].ndim > 1:
        return union(op.of(values), *(join(op.of(tensor), [-1]) for tensor in table))
    return op.of(values) | op.all_of(table or op.inputs)


# Reductions


def _axes(op: Operation) -> list[int] | None:
    dim = op.arguments.get("dim")
    return [dim] if isinstance(dim, int) else list(dim) if dim else None


def equally_many(op: Operation, terms: Words) -> bool:
    """Whether a mean over these terms has a divisor to which each sample adds the same."""
    owners, counts = np.unique(terms & OWNER, return_counts=True)
    return not owners.any() or ((owners != 0).sum() == op.count and len(set(counts[owners != 0])) == 1)


@rule(
    "sum nansum mean prod max min amax amin aminmax argmax argmin any all _is_all_true _is_any_true var std var_mean "
    "std_mean logsumexp linalg_vector_norm norm median nanmedian mode kthvalue count_nonzero trace dist dot vdot"
)
def reduction(op: Operation) -> Words:
    if "other" in op.arguments and op.name in ("max", "min"):
        return elementwise(op)
    terms = union(*map(op.of, op.inputs))
    linear = op.name in ("sum", "nansum", "dot") or (op.name == "mean" and equally_many(op, terms))
    return join(op.reduces(terms, linear), _axes(op))


@rule(
    "_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data cumsum cumprod cummax "
    "cummin logcumsumexp sort topk glu linalg_cross _fft_r2c _fft_c2r _fft_c2c"
)
def within_an_axis(op: Operation) -> Words:
    return union(*(join(op.of(tensor), _axes(op)) for tensor in op.inputs))


@rule("mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits")
def elementwise_loss(op: Operation) -> Words:
    return _reduced_loss(op, elementwise(op))


@rule("nll_loss_forward nll_loss2d_forward multi_margin_loss")
def class_loss(op: Operation) -> list[Words]:
    scores = op.of("self")
    axis = min(1, scores.ndim - 1)
    terms = join(scores, [axis]).squeeze(axis) | op.of("target") | joined(op.of("weight"))
    loss = _reduced_loss(op, terms)
    # The graph method gives each sample its own count of targets as the divisor, where their rows lie evenly.
    if op.meeting is Meeting.SUM and op.arguments["reduction"] == 1 and not sample_axis(terms, op.count):
        op.meeting = Meeting.POOL
    return [loss, np.asarray(joined(terms) if op.arguments["reduction"] else 0)]


def _reduced_loss(op: Operation, terms: Words) -> Words:
    if not op.arguments["reduction"]:
        return terms
    return join(op.reduces(terms, op.arguments["reduction"] == 2 or equally_many(op, terms)))


@rule("_ctc_loss _cudnn_ctc_loss")
def ctc_loss(op: Operation) -> list[Words]:
    targets = op.of("targets")
    if targets.ndim == 1 and op.arguments["targets"].numel():  # Concatenated, and cut up by their lengths.
        lengths = np.asarray(torch.as_tensor(op.arguments["target_lengths"]).cpu())
        flat = np.broadcast_to(targets, op.arguments["targets"].shape)
        targets = np.array([joined(part) for part in np.split(flat, lengths.cumsum())[:-1]])[:, None]
    rows = join(op.of("log_probs"), [0, 2]).reshape(-1) | join(targets, [-1]).reshape(-1)
    return [rows | op.of("input_lengths") | op.of("target_lengths"), np.asarray(joined(rows))]


# Products


@rule("mm bmm addmm baddbmm mv addmv _addmm_activation")
def matrix_product(op: Operation) -> Words:
    *added, left, right = op.inputs
    rows, columns = op.of(left), op.of(right)
    if right.ndim == 1:
        right, columns = right[:, None], columns[:, None]
    words = join(rows, [-1]) | join(columns, [-2])
    if several(words).any() and (rows.shape[-1] > 1 or columns.shape[-2] > 1):
        op.reduces(join(rows, [-2]).swapaxes(-1, -2) | join(columns, [-1]), linear=True)
        has_zeros = _fixed_zeros(left, rows).any() or _fixed_zeros(right, columns).any()
        if has_zeros and left.isfinite().all() and right.isfinite().all():  # A zero does not stop a NaN.
            words = _product_of_nonzeros(left, rows, right, columns) | THIS_PASS
    words = words[..., 0] if op.name.endswith("mv") else words
    return union(words, *map(op.of, added))


def _fixed_zeros(tensor: Tensor, words: Words) -> Any:
    """The zeros that no sample and no training put there, such as those between the blocks of an adjacency matrix."""
    return np.zeros((), bool) if tensor.requires_grad else (tensor == 0).cpu().numpy() & (words == 0)


def _product_of_nonzeros(left: Tensor, rows: Words, right: Tensor, columns: Words) -> Words:
    live = [
        np.broadcast_to(~_fixed_zeros(tensor, words), tensor.shape).astype(np.float32)
        for tensor, words in ((left, rows), (right, columns))
    ]
    result = np.zeros((), np.int64)
    for bit in bits(joined(rows) | joined(columns)):
        reached = (live[0] * (rows & bit != 0)) @ live[1] + live[0] @ (live[1] * (columns & bit != 0))
        result = result | (reached > 0) * bit
    return result


def bits(word: int) -> list[int]:
    return [1 << place for place in range(word.bit_length()) if word >> place & 1]


@rule("_cdist_forward _euclidean_dist")
def distances(op: Operation) -> Words:
    return join(op.of("x1"), [-1]) | join(op.of("x2"), [-1]).swapaxes(-1, -2)


@rule("_trilinear")
def bilinear(op: Operation) -> Words:
    if [list(op.arguments[name]) for name in ("expand1", "expand3", "sumdim")] != [[1, 3], [1, 2], [2, 3]]:
        return everything(op)
    return join(op.of("i1"), [1]) | join(op.of("i3"), [1]) | joined(op.of("i2"))


# Layers that keep the entries along their first axis apart

_BY_ROW = {"self", "input", "grad_output", "grad_out", "grid", "indices", "mean", "rstd"}
_BY_ROW |= {"query", "key", "value", "attn_mask", "attn_bias", "input_gates", "hidden_gates", "hx", "cx"}


@rule(
    "convolution _convolution native_group_norm max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d "
    "_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d max_unpool2d max_unpool3d "
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d "
    "_upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d "
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa reflection_pad1d reflection_pad2d reflection_pad3d "
    "replication_pad1d replication_pad2d replication_pad3d grid_sampler_2d grid_sampler_3d cudnn_grid_sampler "
    "pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im _thnn_fused_lstm_cell _thnn_fused_gru_cell "
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention convolution_backward "
    "avg_pool2d_backward _adaptive_avg_pool2d_backward max_pool2d_with_indices_backward native_group_norm_backward "
    "upsample_nearest2d_backward upsample_bilinear2d_backward"
)
def by_row(op: Operation) -> list[Words]:
    op.meeting = Meeting.UNSURE
    given = {name: value for name, value in op.arguments.items() if isinstance(value, Tensor)}
    length, rows = len(op.inputs[0]), np.zeros(1, np.int64)
    for name, tensor in given.items():
        aligned = name in _BY_ROW and tensor.shape[:1] == (length,)
        aligned &= "attn" not in name or tensor.ndim == op.inputs[0].ndim
        rows = rows | (join(op.of(tensor), range(1, tensor.ndim)).reshape(-1) if aligned else joined(op.of(tensor)))
    # A backward operator's further results are the weights' gradients.
    alike = op.outputs[:1] if op.name.endswith("backward") else op.outputs
    return [
        along(rows, 0, out.ndim) if out.shape[:1] == (length,) and any(out is one for one in alike) else join(rows)
        for out in op.outputs
    ]


@rule("native_layer_norm _fused_rms_norm native_layer_norm_backward")
def layer_norm(op: Operation) -> list[Words]:
    axes, rank = range(-len(op.arguments["normalized_shape"]), 0), op.arguments["input"].ndim
    words = union(*(join(op.of(tensor), axes if tensor.ndim == rank else None) for tensor in op.inputs))
    return [words if out.ndim == rank else np.asarray(joined(words)) for out in op.outputs]


@rule("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training cudnn_batch_norm")
def batch_norm(op: Operation) -> list[Words]:
    """Instance norm runs as this too, with the samples among the channels."""
    words = op.of("input")
    if op.arguments.get("training"):
        words = join(words, [axis for axis in range(words.ndim) if axis != 1])
    words = union(words, *(along(op.of(tensor), 1, words.ndim) for tensor in op.inputs[1:]))
    return [words, *[np.asarray(joined(words))] * (len(op.outputs) - 1)]


@rule(
    "linalg_inv_ex linalg_cholesky_ex _linalg_det _linalg_slogdet _linalg_eigh _linalg_svd linalg_qr "
    "linalg_matrix_exp linalg_solve_triangular _linalg_solve_ex cholesky_solve"
)
def by_matrix(op: Operation) -> list[Words]:
    op.meeting = Meeting.UNSURE
    rank = op.inputs[0].ndim
    if any(tensor.ndim != rank for tensor in op.inputs):
        return [everything(op)] * len(op.outputs)
    words = union(*(join(op.of(tensor), [-2, -1]) for tensor in op.inputs))[..., 0, 0]
    return [words.reshape(words.shape + (1,) * (out.ndim - words.ndim)) for out in op.outputs]
