"""A model's parameters and buffers at one moment, kept so that writes to them can be seen and undone."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

Place = tuple[nn.Module, str]
Changes = dict[Place, Tensor | None]


class _Held:
    """One tensor and a copy of it.

    Version counters miss writes through `.data`, and a real copy of every weight at every step would double the model.
    So the copy is copy-on-write: it takes no memory, and for as long as it is shared nothing has been written.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.requires_grad = tensor.requires_grad
        self.memory = tensor.detach()
        self.plain = type(self.memory) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
        self.lazy = self.plain and _owns_memory(tensor)
        self.copy = torch._lazy_clone(self.memory) if self.lazy else self.memory.clone()

    def untouched(self, now: Tensor | None) -> bool:
        return self.lazy and now is self.tensor and now.is_set_to(self.memory) and torch._C._is_cow_tensor(now)

    def put_back(self) -> None:
        if not same(self.memory, self.copy):
            self.memory.copy_(self.copy)
        if self.plain:
            self.tensor.data = self.memory


def _owns_memory(tensor: Tensor) -> bool:
    """False where NumPy, a file or another process also sees the memory, which a copy on write would move."""
    storage = tensor.untyped_storage()
    return storage.resizable() and storage.nbytes() > 0 and not (tensor.is_cpu and storage.is_shared())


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
        self._tables = [(module, table, dict(table)) for module, table in tables]
        self._held = {
            (module, name): _Held(tensor)
            for module, _, entries in self._tables
            for name, tensor in entries.items()
            if tensor is not None and not is_lazy(tensor)
        }

    def written(self) -> bool:
        """Whether anything was written to, even with the value it had, as by a clamp that does not bind yet."""
        # The fused recurrent kernels ask for writable weights, and only read them.
        return any(
            held.lazy and not held.untouched(held.tensor) and not isinstance(module, nn.RNNBase)
            for (module, _), held in self._held.items()
        )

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
