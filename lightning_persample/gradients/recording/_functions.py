"""The function mode beside the recorder: reads that never reach the dispatcher, and functions that record badly."""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_persample import _torch
from lightning_persample.gradients.recording._proxies import KEEP_AS_TENSOR, WITHHELD, Number, with_values
from lightning_persample.gradients.recording._recorder import Recorder, flat_results
from lightning_persample.gradients.recording._tape import batch_mean

_READS: dict[Any, Callable[[Recorder, Tensor], Any]] = {
    Tensor.__bool__: lambda recorder, x: recorder.read(x if x.dtype == torch.bool else x != 0),
    Tensor.__int__: lambda recorder, x: recorder.read(x.long()),
    Tensor.__index__: lambda recorder, x: operator.index(recorder.read(x)),
    Tensor.__float__: lambda recorder, x: float(recorder.read(x)),
}
_TEXTS = (Tensor.__repr__, Tensor.__format__)
_BY_ADDRESS = (
    *(Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.untyped_storage, Tensor.__dlpack__),
    *(Tensor.apply_, Tensor.map_, Tensor.__cuda_array_interface__.__get__),
)
_ESCAPES = {*_BY_ADDRESS, Tensor.tolist, Tensor.__reduce_ex__}
_BY_LENGTHS = {_torch.pack_sequence, torch.ctc_loss, F.ctc_loss, torch.tensor_split, Tensor.tensor_split}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_HOOKS = {Tensor.register_hook, Tensor.grad_fn.__get__, Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined, union-attr]
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}


class Functions(TorchFunctionMode):
    """With `numbers`, `.item()` gives a `Number`. With `shares`, BatchNorm takes its statistics over all samples."""

    def __init__(self, recorder: Recorder, *, numbers: bool, shares: bool) -> None:
        super().__init__()
        self._recorder, self._numbers, self._shares = recorder, numbers, shares
        recorder.function_mode = partial(Functions, recorder, numbers=numbers, shares=shares)
        self._handlers: dict[Any, Callable[..., Any]] = {
            **dict.fromkeys([*_READS, *_TEXTS, Tensor.item], self._read),
            **dict.fromkeys(_ESCAPES, self._escape),
            **dict.fromkeys(_BY_LENGTHS, self._by_lengths),
            **dict.fromkeys(_FROM_DATA, self._from_data),
            **dict.fromkeys(_HOOKS, self._hook),
            **dict.fromkeys(_RECURRENT, _unfused),
            Tensor.data.__set__: self._rebind,  # type: ignore[attr-defined]
            F.one_hot: _one_hot,
            F.embedding: lambda function, *args, **named: function(*args, **named | {"sparse": False}),
            F.embedding_bag: _embedding_bag,
            F.batch_norm: self._batch_norm,
        }

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (handler := self._handlers.get(function)) is not None:
            return handler(function, *args, **kwargs or {})
        return function(*args, **kwargs or {})

    def _read(self, function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        if not recorder.is_own(tensor) or (tensor.numel() != 1 and function not in _TEXTS):
            recorder.shared_reads += 1
            return function(tensor, *args, **kwargs)
        if function in _TEXTS:
            return WITHHELD if tensor.ndim or tensor.is_floating_point() else format(recorder.read(tensor), *args)
        if function in _READS:
            return _READS[function](recorder, tensor)
        if tensor.dtype == torch.bool or tensor.is_complex() or not self._numbers:
            return recorder.read(tensor)
        return Number(recorder, tensor.detach().reshape(()).clone())

    def _escape(self, function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._recorder.shared_reads += 1
        if self._recorder.is_own(tensor):
            name = getattr(function, "__name__", "")
            self._recorder.give_up(f"the values of a sample's tensor leave torch, through {name}()", _IN_TORCH)
        elif function in _BY_ADDRESS:
            if function in (Tensor.numpy, Tensor.__array__):
                self._recorder.lend(tensor)
            self._recorder.forget(tensor)
        return function(tensor, *args, **kwargs)

    def _by_lengths(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        lengths = [*(args[2:4] if function in (torch.ctc_loss, F.ctc_loss) else args[1:2]), *kwargs.values()]
        self._recorder.shared_reads += 1
        if any(map(self._recorder.is_own, lengths)):
            self._recorder.give_up(f"{function.__name__} reads the sample's lengths", "Use a mask in their place.")
        return function(*args, **kwargs)

    def _from_data(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        listed = [item for value in args if type(value) in (list, tuple) for item in flat_results(value)]
        self._recorder.shared_reads += any(isinstance(each, Tensor) for each in listed)
        if any(map(self._recorder.is_own, listed)):
            self._recorder.give_up(f"{function.__name__}() reads a list of a sample's tensors", "Use torch.stack.")
        return function(*with_values(args), **kwargs)

    def _hook(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        self._recorder.python_in_backward = True
        return function(*args, **kwargs)

    def _rebind(self, function: Any, *args: Any) -> None:
        self._recorder.rebound()
        function(*args)

    def _batch_norm(self, function: Any, x: Tensor, mean: Any, variance: Any, **named: Any) -> Tensor:
        recorder = self._recorder
        if not named["training"] or not (recorder.is_data(x) or recorder.escaped):
            return function(x, mean, variance, **named)
        recorder.normalized.append(named["weight"] if mean is None else mean)
        if not self._shares and x.numel() == x.shape[1]:  # Torch would raise. Go on, to find the other such layers.
            cause = "BatchNorm in training mode has one value for each channel"
            recorder.give_up(cause, "Use replace_batch_norm.", escaped=False)
            return x
        if not self._shares:
            return function(x, mean, variance, **named)
        axes, shape = [0, *range(2, x.ndim)], [-1, *[1] * (x.ndim - 2)]
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        centred = wide - _BatchMean.apply(wide.mean(axes, keepdim=True), recorder)
        out = centred * (_BatchMean.apply(centred.square().mean(axes, keepdim=True), recorder) + named["eps"]).rsqrt()
        out = out if named["weight"] is None else out * named["weight"].view(shape)
        return (out if named["bias"] is None else out + named["bias"].view(shape)).to(x.dtype)


_IN_TORCH = f"Use torch's own operators, or move that work into the dataset. {KEEP_AS_TENSOR}"


class _BatchMean(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, recorder: Recorder) -> Tensor:
        context.recorder = recorder
        return recorder.note(batch_mean, value)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.recorder.note(batch_mean, gradients[0]), None


@contextmanager
def without_fused_recurrence() -> Iterator[None]:
    with ExitStack() as stack:
        backend: Any
        for backend in torch.backends.mkldnn, torch.backends.cudnn:
            stack.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        yield


def _unfused(function: Any, *args: Any) -> Any:
    """A fused recurrent kernel gives only the sum of the samples' weight gradients."""
    with without_fused_recurrence():
        return function(*args)


def _one_hot(function: Any, tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's own reads the least and the greatest label, which would take a program for each class."""
    if num_classes < 0 or tensor.dtype != torch.long:
        return function(tensor, num_classes)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter(-1, tensor[..., None], 1)


def _embedding_bag(function: Any, ids: Tensor, weight: Tensor, **named: Any) -> Tensor:
    """As a lookup and a sum, whose gradient stays a few rows of the table."""
    if named["mode"] == "max" or named["max_norm"] is not None or named["scale_grad_by_freq"] or not ids.numel():
        return function(ids, weight, **named | {"sparse": False})
    padding, offsets, scales = named["padding_idx"], named["offsets"], named["per_sample_weights"]
    kept = torch.ones_like(ids) if padding is None else ids != padding % len(weight)
    kept = kept.to(weight.dtype)[..., None]
    rows = F.embedding(ids, weight, padding) * (kept if scales is None else kept * scales[..., None])
    if ids.ndim == 2:
        sums, counts = rows.sum(1), kept.sum(1)
    else:
        bags = (torch.arange(len(ids), device=ids.device)[:, None] >= offsets[1:]).sum(1)
        count = len(offsets) - named["include_last_offset"]
        sums, counts = (x.new_zeros(len(offsets), x.shape[1]).index_add(0, bags, x)[:count] for x in (rows, kept))
    return sums if named["mode"] == "sum" else sums / counts.clamp(min=1)
