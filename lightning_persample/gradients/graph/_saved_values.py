"""Reading what autograd nodes saved, also inside checkpointed blocks."""

from typing import Any

import torch

from lightning_persample.gradients.graph._classified import ParameterUse
from lightning_persample.gradients.graph._walk import Node

_TENSOR_NAMES: dict[type, list[str]] = {}


def _tensor_names(node: Node) -> list[str]:
    if type(node) not in _TENSOR_NAMES:
        raw = [name for name in dir(node) if name.startswith("_raw_saved_")]
        _TENSOR_NAMES[type(node)] = [name.removeprefix("_raw_saved_") for name in raw]
    return _TENSOR_NAMES[type(node)]


def _unpacker(node: Node, name: str) -> Any:
    raw = getattr(node, "_raw_saved_" + name)
    raw = raw[0] if isinstance(raw, tuple) and raw else raw
    # Older versions of torch do not tell, and then each node counts as a block of its own.
    return getattr(raw, "unpack_hook", node) if raw else None


class SavedValues:
    """Reads saved values for the rules, during a backward pass or after it.

    A checkpointed block is recomputed once for each backward pass that reads from it, and hands each tensor over
    only once a pass. So what all its uses saved is read together, in a small pass of its own.
    """

    def __init__(self, uses: list[ParameterUse]) -> None:
        self._uses = uses
        self._blocks: dict[Any, list[tuple[Node, str]]] | None = None
        self._read: dict[Node, dict[str, Any]] = {}

    def get(self, node: Node, name: str) -> Any:
        """`node._saved_<name>`, or `None` if the node has no such value."""
        raw = getattr(node, "_raw_saved_" + name, None)
        if raw is not None and getattr(raw, "unpack_hook", node) is not None:
            if (unpacker := _unpacker(node, name)) is not None and unpacker in self._by_block():
                self._read_block(self._by_block().pop(unpacker))
            if name in self._read.get(node, ()):
                return self._read[node][name]
        return getattr(node, "_saved_" + name, None)

    def release(self, node: Node) -> None:
        self._read.pop(node, None)

    def _by_block(self) -> dict[Any, list[tuple[Node, str]]]:
        if self._blocks is None:
            self._blocks = {}
            for node in dict.fromkeys(use.node for use in self._uses):
                for name in _tensor_names(node):
                    try:
                        self._blocks.setdefault(_unpacker(node, name), []).append((node, name))
                    except RuntimeError:  # Backward has been through this node and freed it.
                        break
        return self._blocks

    def _read_block(self, wanted: list[tuple[Node, str]]) -> None:
        def read(_: Any) -> None:
            for node, name in wanted:
                if _unpacker(node, name) is not None:
                    self._read.setdefault(node, {})[name] = getattr(node, "_saved_" + name)

        trigger = torch.zeros((), requires_grad=True)
        trigger.register_hook(read)
        trigger.backward()
