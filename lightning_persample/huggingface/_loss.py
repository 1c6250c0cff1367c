"""A Trainer's own `compute_loss`, as the loss of one unit."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from lightning_persample._patch import patch_attributes
from lightning_persample.gradients._objective import Objective, report
from lightning_persample.huggingface._token_scores import without_fused_head

LOGGED = "logged"
# TRL's running count of tokens, and the means that `_token_scores` leaves out.
_WITHHELD = ("num_tokens", "logits/chosen", "logits/rejected")


@contextmanager
def objective(trainer: Any, collate_fn: Callable[[list[Any]], Any]) -> Iterator[Objective]:
    """Within this block the Trainer acts as if it ran on one process, and what it logs is given noisy means."""
    with ExitStack() as stack:
        stack.enter_context(patch_attributes(trainer, log=_log))
        stack.enter_context(patch_attributes(trainer.args, average_tokens_across_devices=False))
        stack.enter_context(patch_attributes(trainer.accelerator, gather=_own, gather_for_metrics=_own, reduce=_own))
        if is_from_trl(trainer):
            for model in filter(None, [trainer.model, getattr(trainer, "ref_model", None)]):
                stack.enter_context(without_fused_head(model))
        yield Objective(trainer.model, collate_fn, partial(_trl_loss if is_from_trl(trainer) else _loss, trainer))


def is_from_trl(trainer: Any) -> bool:
    return any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)


def _loss(trainer: Any, batch: Any) -> Tensor:
    _, tokens = trainer.get_batch_samples(iter([batch]), 1, trainer.args.device)
    inputs = trainer._prepare_inputs(batch)
    with trainer.compute_loss_context_manager():
        return trainer.compute_loss(trainer.model, inputs, num_items_in_batch=tokens)


def _trl_loss(trainer: Any, batch: Any) -> Tensor:
    metrics: dict[str, list[Any]] = defaultdict(list)
    with patch_attributes(trainer, _metrics={"train": metrics}, _total_train_tokens=0):
        loss = _loss(trainer, batch)
    _log({name: values[-1] for name, values in metrics.items() if name not in _WITHHELD})
    return loss


def _log(logs: Mapping[str, Any], start_time: float | None = None) -> None:
    for name, value in logs.items():
        if not isinstance(value, Tensor) or value.numel() == 1:
            report((LOGGED, name), value)


def _own(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value
