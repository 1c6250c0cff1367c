"""A model's parameters and buffers at one moment, kept so that writes to them can be seen and undone."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_persample import _torch
from lightning_persample.model._index import ModelIndex
from lightning_persample.model._sharding import local
from lightning_persample.model._stand_in import StandIn

Place = tuple[nn.Module, str]
Changes = dict[Place, Tensor | None]

_WORTH_MOVING = 1 << 18  # bytes


class HeldTensor:
    """One tensor and a copy of it.

    Version counters miss writes through `.data`, and a real copy of every weight at every step would double the model.
    So the copy is copy-on-write: it takes no memory, and for as long as it is shared nothing has been written.
    Torch cannot resize memory that is shared in this way, so `share` is only for tensors that keep their size.
    """

    def __init__(self, tensor: Tensor, *, share: bool) -> None:
        self.tensor = tensor
        self.requires_grad = tensor.requires_grad
        self.memory = tensor.detach()
        self.plain = _is_plain(self.memory)
        self.shared = share and self.plain and _can_share(tensor)
        self.read_only = isinstance(tensor, StandIn)
        if self.shared:
            self.copy = _torch.copy_on_write(self.memory)
        else:
            self.copy = self.memory if self.read_only else self.memory.clone()

    def untouched(self, now: Tensor | None) -> bool:
        """True if nothing can have been written. It never waits for the device."""
        if self.read_only:
            return now is self.tensor
        return self.shared and now is self.tensor and now.is_set_to(self.memory) and _torch.still_shares(now, self.copy)

    def moved(self) -> bool:
        return self.plain and self.tensor.numel() + self.memory.numel() > 0 and not self.tensor.is_set_to(self.memory)

    def put_back(self) -> None:
        # Through `.data`, so that a live graph which saved this tensor stays valid.
        if not (self.read_only or same(self.memory, self.copy)):
            with torch.inference_mode(self.memory.is_inference()):
                (self.memory.data if self.plain else self.memory).copy_(self.copy)
        if self.moved():
            self.tensor.data = self.memory


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_quantized


def _can_share(tensor: Tensor) -> bool:
    # Kernels for other devices, such as Apple's, write through shared memory without ending the sharing.
    return (tensor.is_cpu or tensor.is_cuda) and _owns_memory(tensor)


def _owns_memory(tensor: Tensor) -> bool:
    """False where NumPy, a file or another process also sees the memory, which a copy on write would move."""
    storage = tensor.untyped_storage()
    return storage.resizable() and storage.nbytes() > 0 and not (tensor.is_cpu and storage.is_shared())


def take_ownership(model: nn.Module) -> None:
    """Move large weights out of memory that they do not own, such as the mapped file of a pretrained model.

    They would otherwise be copied and compared at every step. Tensors that shared a storage still do.
    """
    moves: dict[int | None, torch.UntypedStorage] = {}
    for tensor in filter(_is_plain, [*model.parameters(), *model.buffers()]):
        storage, key = tensor.untyped_storage(), _torch.storage_id(tensor)
        if not _owns_memory(tensor) and storage.nbytes() >= _WORTH_MOVING:
            if key not in moves:
                moves[key] = storage.clone()
            view = tensor.storage_offset(), tensor.shape, tensor.stride()
            tensor.data = tensor.new_empty(0).set_(moves[key], *view)


class WriteWatch(_torch.DispatchMode):
    """Notes whether an operation writes to held memory, even the values that it had, as a slack clamp does."""

    def __init__(self, held: "HeldState") -> None:
        super().__init__()
        self._storages = held.storages()
        self.written = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = _torch.written_tensors(func, args, kwargs)
        self.written |= any(_torch.storage_id(tensor) in self._storages for tensor in written)
        return func(*args, **kwargs)


def same(left: Tensor | None, right: Tensor | None) -> bool:
    """Whether the values are equal, counting NaN as equal to itself."""
    return _all_same([(left, right)])[0]


def _all_same(pairs: Sequence[tuple[Tensor | None, Tensor | None]]) -> list[bool]:
    """`same` for each pair, with one wait for the device."""
    found = [_compared(*pair) for pair in pairs]
    pending = [each for each in found if isinstance(each, Tensor)]
    read = iter(torch.stack([each.to(pending[0].device) for each in pending]).tolist() if pending else ())
    return [next(read) if isinstance(each, Tensor) else each for each in found]


def _compared(left: Tensor | None, right: Tensor | None) -> Tensor | bool:
    if left is None or right is None:
        return left is right
    left, right = local(left), local(right)
    if (left.shape, left.dtype, left.device, left.layout) != (right.shape, right.dtype, right.device, right.layout):
        return False
    if left.layout != torch.strided:
        left, right = left.to_sparse().coalesce(), right.to_sparse().coalesce()
        return same(left.indices(), right.indices()) and same(left.values(), right.values())
    if left.is_meta or (left.is_cpu and torch.equal(left, right)):
        return True
    return not left.is_quantized and ((left == right) | (left.isnan() & right.isnan())).all()


class HeldState:
    """Modules in `stateful` get their plain attributes back too, as those may describe a buffer: a cache's length."""

    def __init__(self, model: nn.Module, stateful: Iterable[nn.Module] = (), *, share_buffers: bool = False) -> None:
        self._attributes = {module: dict(vars(module)) for module in stateful}
        self._tables: list[tuple[nn.Module, Any, dict[str, Tensor | None]]] = [
            (module, table, dict(table.items()))
            for module in ModelIndex.of(model).modules.values()
            for table in (_torch.parameters_of(module), _torch.buffers_of(module))
        ]
        self._held = {
            (module, name): HeldTensor(tensor, share=share_buffers or isinstance(tensor, nn.Parameter))
            for module, _, entries in self._tables
            for name, tensor in entries.items()
            if tensor is not None and not is_lazy(tensor)
        }

    def moved(self) -> bool:
        """Whether any tensor was replaced or given other memory, even with the values that it had."""
        return any(getattr(*place, None) is not held.tensor or held.moved() for place, held in self._held.items())

    def storages(self) -> set[int | None]:
        return {_torch.storage_id(held.memory) for held in self._held.values() if held.plain}

    def undo(self) -> tuple[Changes, list[Place]]:
        """Put everything back. Returns the values that had changed, and the places that were frozen or thawed."""
        changes: Changes = {}
        toggled: list[Place] = []
        suspects: list[tuple[Place, HeldTensor, Tensor | None]] = []
        for module, table, entries in self._tables:
            if not (entries or len(table)):
                continue
            replaced = len(table) != len(entries)
            for name, now in table.items():
                replaced |= name not in entries or now is not entries[name]
                held = self._held.get((module, name))
                if held is None:
                    if now is not entries.get(name):
                        changes[module, name] = _copied(now)
                    continue
                if held.tensor.requires_grad != held.requires_grad and isinstance(held.tensor, nn.Parameter):
                    toggled.append((module, name))
                    held.tensor.requires_grad_(held.requires_grad)
                if not held.untouched(now):
                    suspects.append(((module, name), held, now))
            if replaced:
                changes.update({(module, name): None for name in entries if name not in table})
                _refill(table, entries)
        unchanged = _all_same([(now, held.copy) for _, held, now in suspects])
        changes.update(
            {place: _copied(now) for (place, _, now), kept in zip(suspects, unchanged, strict=True) if not kept}
        )
        for module in self._attributes.keys() & {module for module, _ in changes}:
            vars(module).update(self._attributes[module])
        # Only now, because two places can share one tensor.
        for (_, held, now), kept in zip(suspects, unchanged, strict=True):
            if not kept or now is not held.tensor:
                held.put_back()
        return changes, toggled


def _copied(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().clone()


def _refill(table: Any, entries: dict[str, Tensor | None]) -> None:
    if isinstance(table, dict):  # A TorchScript module's names are fixed.
        table.clear()
    for name, tensor in entries.items():
        table[name] = tensor
