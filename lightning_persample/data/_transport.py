"""Sending any number of tensors from a loader worker at the cost of one file descriptor."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 64
# In a worker, default_collate stacks into shared memory, and each such tensor holds a descriptor while it lives.
_MAX_SHARED = 64


@dataclass
class Packed:
    """Pickled objects whose tensors lie in one buffer."""

    pickles: list[bytes]
    buffer: Tensor
    layouts: list[tuple[int, torch.dtype, tuple[int, ...], tuple[int, ...]]]
    """Each tensor's offset in bytes, dtype, shape and strides."""

    def tensors(self) -> list[Tensor]:
        # Views would share a storage and a version counter, which torch.save and autograd both object to.
        memory = self.buffer.numpy()
        return [
            torch.frombuffer(memory, dtype=dtype, count=torch.Size(shape).numel(), offset=offset).as_strided(
                shape, strides
            )
            for offset, dtype, shape, strides in self.layouts
        ]

    def unpack(self) -> list[Any]:
        """The objects, in the order they were added."""
        tensors = self.tensors()
        return [_Unpickler(data, tensors).load() for data in self.pickles]


class Packer:
    """Collects objects one at a time, so that the caller can drop each before making the next."""

    def __init__(self) -> None:
        self._pickles: list[bytes] = []
        self._tensors: list[Tensor] = []
        self._places: dict[int, tuple[int, Tensor]] = {}
        self._shared: set[int] = set()

    def add(self, value: Any) -> None:
        stream = io.BytesIO()
        _Pickler(stream, self).dump(value)
        self._pickles.append(stream.getvalue())

    def place(self, tensor: Tensor) -> int:
        """Where the tensor will stand among the packed ones."""
        if id(tensor) in self._places:
            return self._places[id(tensor)][0]
        place, plain = len(self._tensors), tensor.as_subclass(Tensor)
        address = plain.untyped_storage().data_ptr()
        if plain.is_shared() and address not in self._shared and len(self._shared) >= _MAX_SHARED:
            plain = plain.clone()
        else:
            self._places[id(tensor)] = place, tensor
            if plain.is_shared():
                self._shared.add(address)
        self._tensors.append(plain)
        return place

    def pack(self) -> Packed:
        layouts, size = [], 0
        for tensor in self._tensors:
            strides = torch.empty_like(tensor, device="meta").stride()
            layouts.append((size, tensor.dtype, tuple(tensor.shape), strides))
            size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        packed = Packed(self._pickles, torch.empty(size, dtype=torch.uint8).share_memory_(), layouts)
        for target, tensor in zip(packed.tensors(), self._tensors, strict=True):
            target.copy_(tensor)
        return packed


def _is_dense(value: Tensor) -> bool:
    special = value.is_nested or value.is_quantized or value.requires_grad
    wraps = type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return value.layout == torch.strided and value.device.type == "cpu" and not (special or wraps) and value.numel() > 0


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, packer: Packer) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._packer = packer

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor) and _is_dense(value):
            return self._packer.place(value), type(value), vars(value)
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def persistent_load(self, key: Any) -> Tensor:
        place, kind, attributes = key
        tensor = self._tensors[place] if kind is Tensor else self._tensors[place].as_subclass(kind)
        vars(tensor).update(attributes)
        return tensor
