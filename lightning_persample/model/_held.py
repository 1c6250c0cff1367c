"""A model's parameters and buffers at one moment, kept so that writes to them can be seen and undone."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Place = tuple[nn.Module, str]
Changes = dict[Place, Tensor | None]

_WORTH_MOVING = 1 << 18  # bytes


class _Held:
    """One tensor and a copy of it.

    Version counters miss writes through `.data`, and a real copy of every weight at every step would double the model.
    So the copy is copy-on-write: it takes no memory, and for as long as it is shared nothing has been written.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.requires_grad = tensor.requires_grad
        self.memory = tensor.detach()
        self.plain = _is_plain(self.memory)
        self.lazy = self.plain and _owns_memory(tensor)
        self.copy = torch._lazy_clone(self.memory) if self.lazy else self.memory.clone()

    def untouched(self, now: Tensor | None) -> bool:
        in_place = self.lazy and now is self.tensor and now.is_set_to(self.memory)
        return in_place and torch._C._is_cow_tensor(now)  # type: ignore[attr-defined]

    def put_back(self) -> None:
        if not same(self.memory, self.copy):
            self.memory.copy_(self.copy)
        if self.plain:
            self.tensor.data = self.memory


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_quantized


def _owns_memory(tensor: Tensor) -> bool:
    """False where NumPy, a file or another process also sees the memory, which a copy on write would move."""
    storage = tensor.untyped_storage()
    return storage.resizable() and storage.nbytes() > 0 and not (tensor.is_cpu and storage.is_shared())


def take_ownership(model: nn.Module) -> None:
    """Move large weights out of memory that they do not own, such as the mapped file of a pretrained model.

    They would otherwise be copied and compared at every step. Tensors that shared a storage still do.
    """
    moves: dict[int, torch.UntypedStorage] = {}
    for tensor in filter(_is_plain, [*model.parameters(), *model.buffers()]):
        storage = tensor.untyped_storage()
        if not _owns_memory(tensor) and storage.nbytes() >= _WORTH_MOVING:
            if storage._cdata not in moves:
                moves[storage._cdata] = storage.clone()
            view = tensor.storage_offset(), tensor.shape, tensor.stride()
            tensor.data = tensor.new_empty(0).set_(moves[storage._cdata], *view)


class WriteWatch(TorchDispatchMode):
    """Notes whether an operation writes to held memory, even the values that it had, as a slack clamp does."""

    def __init__(self, held: "HeldState") -> None:
        super().__init__()
        self._storages = held.storages()
        self.written = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            for position, argument in enumerate(func._schema.arguments):
                if argument.alias_info is not None and argument.alias_info.is_write:
                    given = tree_leaves(args[position] if position < len(args) else kwargs.get(argument.name))
                    self.written |= any(_is_plain(t) and t.untyped_storage()._cdata in self._storages for t in given)
        return func(*args, **kwargs)


def same(left: Tensor | None, right: Tensor | None) -> bool:
    """Whether the values are equal, counting NaN as equal to itself."""
    if left is None or right is None:
        return left is right
    if (left.shape, left.dtype, left.device, left.layout) != (right.shape, right.dtype, right.device, right.layout):
        return False
    if left.layout != torch.strided:
        left, right = left.to_sparse().coalesce(), right.to_sparse().coalesce()
        return same(left.indices(), right.indices()) and same(left.values(), right.values())
    return torch.equal(left, right) or bool(((left == right) | (left.isnan() & right.isnan())).all())


class HeldState:
    """Modules in `stateful` get their plain attributes back too, as those may describe a buffer: a cache's length."""

    def __init__(self, model: nn.Module, stateful: Iterable[nn.Module] = ()) -> None:
        self._attributes = {module: dict(vars(module)) for module in stateful}
        tables = ((module, table) for module in model.modules() for table in (module._parameters, module._buffers))
        self._tables: list[tuple[nn.Module, dict, dict]] = [(module, table, dict(table)) for module, table in tables]
        self._held = {
            (module, name): _Held(tensor)
            for module, _, entries in self._tables
            for name, tensor in entries.items()
            if tensor is not None and not is_lazy(tensor)
        }

    def moved(self) -> bool:
        """Whether any tensor was replaced or given other memory, even with the values that it had."""
        return any(
            getattr(module, name, None) is not held.tensor or (held.plain and not held.tensor.is_set_to(held.memory))
            for (module, name), held in self._held.items()
        )

    def storages(self) -> set[int]:
        return {held.memory.untyped_storage()._cdata for held in self._held.values() if held.plain}

    def undo(self) -> tuple[Changes, list[Place]]:
        """Put everything back. Returns the values that had changed, and the places that were frozen or thawed."""
        changes: Changes = {}
        toggled: list[Place] = []
        moved = []
        for module, table, entries in self._tables:
            for name, now in table.items():
                held = self._held.get((module, name))
                if held is None:
                    if now is not entries.get(name):
                        changes[module, name] = None if now is None else now.detach().clone()
                    continue
                if held.tensor.requires_grad != held.requires_grad and isinstance(held.tensor, nn.Parameter):
                    toggled.append((module, name))
                    held.tensor.requires_grad_(held.requires_grad)
                if not held.untouched(now):
                    if not same(now, held.copy):
                        changes[module, name] = None if now is None else now.detach().clone()
                        moved.append(held)
                    elif now is not held.tensor:
                        moved.append(held)
            if table or entries:
                changes.update({(module, name): None for name in entries.keys() - table.keys()})
                table.clear()
                table.update(entries)
        for module in self._attributes.keys() & {module for module, _ in changes}:
            vars(module).update(self._attributes[module])
        # Only now, because two places can share one tensor.
        for held in moved:
            held.put_back()
        return changes, toggled
