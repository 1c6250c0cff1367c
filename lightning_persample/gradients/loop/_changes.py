"""One change that a call has made to its state. It has been put back, and can be made again."""

import array
from collections import OrderedDict
from dataclasses import dataclass
from types import CellType
from typing import Any

import numpy as np
from torch import Tensor

from lightning_persample.gradients.loop._lookups import refill
from lightning_persample.gradients.loop._reach import MISSING

CONTENTS: Any = ("contents",)
"""In place of a key: the items of a list, set or deque, or the elements of a tensor or an array."""


@dataclass(eq=False)
class Change:
    holder: Any
    key: Any
    before: Any
    after: Any

    def undo(self) -> None:
        self.write(self.before)

    def redo(self) -> None:
        self.write(self.after)

    @property
    def appended(self) -> list[Any] | None:
        """The new items, if some were added at the end of a sequence and nothing else was done to it."""
        if self.key is not CONTENTS or not isinstance(self.after, list):
            return None
        kept = len(self.before) < len(self.after) and all(a is b for a, b in zip(self.before, self.after, strict=False))
        return self.after[len(self.before) :] if kept else None

    def write(self, value: Any) -> None:
        holder, key = self.holder, self.key
        if key is CONTENTS:
            _overwrite(holder, value)
        elif isinstance(holder, dict):
            base: Any = OrderedDict if isinstance(holder, OrderedDict) else dict  # A subclass may check its writes.
            base.pop(holder, key, None) if value is MISSING else base.__setitem__(holder, key, value)
        elif value is MISSING:
            delattr(holder, key)
        elif isinstance(holder, (type, CellType, Tensor)):
            setattr(holder, key, value)
        else:
            object.__setattr__(holder, key, value)


def _overwrite(holder: Any, value: Any) -> None:
    if isinstance(holder, Tensor):
        # Through `.data`, so that a live graph which has saved this tensor stays valid.
        if (holder.shape, holder.dtype, holder.device) == (value.shape, value.dtype, value.device):
            holder.data.copy_(value)
        else:
            holder.data = value.clone()
    elif isinstance(holder, np.ndarray):
        holder[...] = value
    elif isinstance(holder, (array.array, bytearray)):
        holder[:] = array.array(getattr(holder, "typecode", "B"), value)
    else:
        refill(holder, value)
