"""A function of tensors, written out as the plain list of kernels that it launched.

Most of a small model's replay is spent between kernels: in the interpreter, in `vmap`, and in views of views. With
all shapes fixed, none of that need be done twice. A listing launches the same kernels on the same layouts.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_persample import _torch
from lightning_persample.gradients.forms._precision import precision_switches
from lightning_persample.gradients.recording._recorder import flat_results

Function = Callable[..., Sequence[Tensor]]
_Layout = tuple[tuple[int, ...], tuple[int, ...], int]


def listed(function: Function, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Function | None, int]:
    """Call `function(*inputs)`. Returns its results, its listing if it can have one, and that listing's length.

    The listing keeps no tensor, and raises `RuntimeError` if one is not laid out as it was.
    """
    lister = _Lister(inputs)
    try:
        names = [lister.define(tensor) for tensor in inputs]
        with lister:
            results = function(*inputs)
        lister.write("return [{}]".format("".join(f"{lister.text(tensor)}, " for tensor in results)))
    finally:
        for storage in lister.reserved:
            _torch.release_storage_id(storage)
    return results, lister.function(names) if lister.sound else None, len(lister.lines)


class _Lister(_torch.DispatchMode):
    """Each memory is one variable. A view costs nothing until a kernel reads it, and is then taken from that."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.sound, self._switches = True, precision_switches()
        self.reserved: list[int] = []
        self.lines: list[tuple[str, list[str]]] = []
        self._variables: dict[int | None, tuple[str, _Layout, torch.dtype]] = {}
        given = [(tensor.shape, tensor.dtype) for tensor in inputs]
        self._constants: dict[str, Any] = {"view": Tensor.as_strided, "moved": _moved, "given": given}
        self._used: list[str] = []
        self._checks: dict[str, str] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or not self.sound:
            result = op(*args, **kwargs)
            self.sound &= all(
                _torch.storage_id(each) in self._variables or each.is_meta for each in flat_results(result)
            )
            return result
        written = [(tensor, _layout(tensor)) for tensor in _torch.written_tensors(op, args, kwargs)]
        given = [*map(self.text, args), *(f"**{{{name!r}: {self.text(value)}}}" for name, value in kwargs.items())]
        result = op(*args, **kwargs)
        results = [] if result is None else flat_results(result)
        tensors = [each for each in results if isinstance(each, Tensor)]
        known = [_torch.storage_id(each) in self._variables or each.is_meta for each in tensors]
        self.sound &= all(each is None or isinstance(each, Tensor) for each in results)  # Python has read no value.
        self.sound &= all(_layout(tensor) == before for tensor, before in written)
        self.sound &= not ("mm" in op.name() or "conv" in op.name()) or precision_switches() == self._switches
        if written or not known or not all(known):
            self.sound &= bool(written) or not any(known)
            call = f"{self._constant(_torch.kernel_of(op))}({', '.join(given)})"
            self.write(call if all(known) else f"{self._target(result)} = {call}")
        return result

    def define(self, tensor: Tensor) -> str:
        name, storage = f"t{len(self.reserved)}", _torch.storage_id(tensor)
        self.sound &= storage is not None and storage not in self._variables and not _torch.has_own_dispatch(tensor)
        if self.sound:
            self.reserved.append(_torch.reserve_storage_id(tensor.untyped_storage()))
            self._variables[storage] = name, _layout(tensor), tensor.dtype
            self._used.append(name)
        return name

    def _target(self, result: Any) -> str:
        if isinstance(result, (tuple, list)):
            return "[{}]".format(", ".join(map(self._target, result)))
        return self.define(result) if isinstance(result, Tensor) else "_"

    def text(self, value: Any) -> str:
        if isinstance(value, (tuple, list)) and any(isinstance(each, Tensor) for each in value):
            return "[{}]".format(", ".join(map(self.text, value)))
        if not isinstance(value, Tensor):
            return repr(value) if value is None or type(value) in (int, bool) else self._constant(value)
        name, layout, dtype = self._variables.get(_torch.storage_id(value), ("", None, None))
        self.sound &= dtype == value.dtype and not (value.is_conj() or value.is_neg())
        self._used.append(name)
        if layout is None or (own := _layout(value)) == layout:
            return name
        self._checks[name] = f"if {name}.stride() != {layout[1]} or {name}.storage_offset() != {layout[2]}: moved()"
        return f"view({name}, {own[0]}, {own[1]}, {own[2]})"

    def _constant(self, value: Any) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def write(self, line: str) -> None:
        self.lines.append((line, self._used))
        self._used = []

    def function(self, inputs: list[str]) -> Function:
        """Each variable is checked before its first use as a view, and deleted after its last use."""
        last = {name: place for place, (_, used) in enumerate(self.lines) for name in used}
        body, made = [f"def listing({', '.join(inputs)}):"], set(inputs)
        body += [self._checks[name] for name in inputs if name in self._checks]
        body.append(f"if [(t.shape, t.dtype) for t in [{', '.join(inputs)}]] != given: moved()")
        for place, (line, used) in enumerate(self.lines):
            body += [line, *(self._checks[name] for name in self._checks.keys() & set(used) - made)]
            body += [f"del {name}" for name in dict.fromkeys(used) if last[name] == place]
            made.update(used)
        exec("\n ".join(body), self._constants)  # The text holds only names and integers that were made above.
        return self._constants.pop("listing")


def _layout(tensor: Tensor) -> _Layout:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _moved() -> None:
    raise RuntimeError("A tensor is not laid out as it was when its kernels were listed.")
