"""What TRL's fused language-model head returns, computed from the model's logits with torch's own operators.

The fused head is a Triton kernel that takes as many rows as there are labels, so it cannot be recorded and replayed.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from lightning_persample._patch import patch_attributes

_IGNORED = -100


def without_fused_head(model: Any) -> AbstractContextManager[None]:
    """In this block, `model(..., fused_lm_head=True)` returns `TokenScores`."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    original: Callable[..., Any] = model.forward

    @wraps(original)
    def forward(*args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        if not fused_lm_head:
            return original(*args, **kwargs)
        labels, shifted = kwargs.pop("labels", None), kwargs.pop("shift_labels", None)
        output = original(*args, **kwargs)
        logits, labels = (output.logits[:, :-1], labels[:, 1:]) if shifted is None else (output.logits, shifted)
        return TokenScores(logits, labels, getattr(output, "aux_loss", None))

    return patch_attributes(model, forward=forward)


class TokenScores:
    """For `logits` of shape `[B, T, V]`, each score has the shape `[B, T]`, and is zero where there is no label."""

    def __init__(self, logits: Tensor, labels: Tensor, aux_loss: Tensor | None) -> None:
        self._all = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
        self._labels, self.label_mask, self.aux_loss = labels, labels != _IGNORED, aux_loss
        self.log_probs = self._masked(self._all.gather(-1, labels.clamp(min=0)[..., None])[..., 0])
        self.mean_logits = _LeftOut()

    @property
    def loss(self) -> Tensor:
        return -self.log_probs.sum() / self.label_mask.sum().clamp(min=1)

    @property
    def entropy(self) -> Tensor:
        return self._masked(-(self._all.exp() * self._all).sum(-1))

    @property
    def is_top1(self) -> Tensor:
        return self._all.argmax(-1) == self._labels

    @property
    def log_sum_sq_probs(self) -> Tensor:
        return self._masked((2 * self._all.detach()).logsumexp(-1))

    def _masked(self, scores: Tensor) -> Tensor:
        return scores.masked_fill(~self.label_mask, 0)


class _LeftOut:
    """For a score that TRL only logs, after `scores[mask]`, which would take a program for each number of tokens."""

    def __getitem__(self, index: Any) -> "_LeftOut":
        return self

    def chunk(self, chunks: int, dim: int = 0) -> list["_LeftOut"]:
        return [self] * chunks

    def sum(self) -> Tensor:
        return torch.tensor(torch.nan)
