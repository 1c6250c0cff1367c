"""What the recorder needs to know of each operator, from its schema and tags."""

from collections.abc import Callable
from typing import Any

import torch

from lightning_persample import _torch
from lightning_persample.gradients.recording._fixed_shapes import FIXED_SHAPES
from lightning_persample.gradients.recording._kernels import range_rule

aten = torch.ops.aten


class Traits:
    def __init__(self, op: Any) -> None:
        name, tags = _torch.operation_name(op), op.tags
        self.op = op
        self.resizes = name in ("resize", "resize_as") and _torch.schema_of(op).is_mutable
        self.reshapes_in_place = self.resizes or torch.Tag.inplace_view in tags
        self.normalizes = op in (aten.native_batch_norm.default, aten.cudnn_batch_norm.default)
        """Its schema does not say that it updates the running statistics."""
        self.writes = self.normalizes or (_torch.schema_of(op).is_mutable and not self.reshapes_in_place)
        self.random = torch.Tag.nondeterministic_seeded in tags
        self.with_fixed_shapes: Callable[..., Any] | None = FIXED_SHAPES.get(op)
        self.dynamic = torch.Tag.dynamic_output_shape in tags and self.with_fixed_shapes is None
        self.in_range = range_rule(op)
        self.reads_values = not (op.is_view or self.reshapes_in_place or name[:4] == "new_" or name[-5:] == "_like")
        self.leaves_blank = "empty" in name
        self.gives_values = torch.Tag.data_dependent_output in tags or op.namespace not in ("aten", "prim")
        self.shows_values = self.dynamic or self.gives_values or self.with_fixed_shapes is not None
        self.indexes = "index" in name
        self.only_measures = op.namespace == "profiler"
        self.from_outside = op.namespace not in ("aten", "prim") and not _torch.schema_of(op).is_mutable
        self.plain = not (self.reshapes_in_place or self.writes or self.random or self.dynamic or self.gives_values)


TRAITS: dict[int, Traits] = {}
"""By the operator's id, as hashing an operator is slow. Each entry keeps its operator alive."""
