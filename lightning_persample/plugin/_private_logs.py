"""What a private step logs and returns. Each value keeps its key, and becomes a noisy mean that epsilon covers."""

import math
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric

from lightning_persample import _torch
from lightning_persample._patch import patch_attributes
from lightning_persample.gradients._objective import LOSS, report
from lightning_persample.gradients.recording._proxies import Opaque
from lightning_persample.plugin import _lightning, _patches
from lightning_persample.plugin._calls import StepCalls
from lightning_persample.plugin._logger_calls import SENT, LoggerCalls
from lightning_persample.plugin._logs import OPTIONS, reduction_of
from lightning_persample.privacy._curves import eager_gap
from lightning_persample.privacy._errors import some
from lightning_persample.privacy._metric_means import is_empty, states_by_metric, value_of
from lightning_persample.privacy._step import Step
from lightning_persample.tracking._keys import NOT_PRIVATE

_LOGGED, _RETURNED = "logged", LOSS[0]
_REFRESH_EVERY = 4  # Reading the means waits for the device, so between the loggers' rows it is done this seldom,
_EARLY_STEPS = 12  # except in the first steps, while a mean is still missing.


class Logged:
    """One call of ``self.log`` apart from its value. It is reported beside that, so only the fixed call's is kept."""

    def __init__(self, options: dict[str, Any], metric: Metric | None = None, *, as_object: bool = False) -> None:
        self.options, self.metric, self.as_object = options, metric, as_object


class PrivateLogs:
    """Give the engine :meth:`loss`, run it within :meth:`held_back`, and call :meth:`flush` after each release."""

    def __init__(self, trainer: Trainer, calls: StepCalls, step: Step) -> None:
        self._trainer, self._module, self._calls, self._step = trainer, trainer.lightning_module, calls, step
        self._means: dict[Hashable, Tensor] = {}
        self._exact: dict[Hashable, Tensor] = {}
        self._complete = False  # whether each key has a mean
        self._flushes = 0

    def loss(self, batch: Any, step: Callable[[Any], Any] | None = None) -> Tensor | None:
        """``training_step``, or ``step(batch)`` in its place, with what it logs and returns reported to the engine."""
        with _patches.take_over_log(self._module, self._log):
            loss, extras = self._calls.call(batch, step)
        for key, value in extras.items():
            if _is_scalar(value) and (not isinstance(value, Tensor) or not value.ndim):
                report((_RETURNED, key), value)
            else:
                report((_RETURNED, key, "empty"), Logged({"value": _emptied(value)}))
        return loss

    def held_back(self) -> AbstractContextManager[None]:
        """A block in which nothing reaches a logger."""
        return self._logger_calls.held_back()

    @cached_property
    def _logger_calls(self) -> LoggerCalls:
        return LoggerCalls(self._trainer, self._report_from_one_rank)

    def _log(self, log: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        options = dict(zip(OPTIONS, args, strict=False)) | kwargs
        called = (metric for metric in self._step.source.metrics if _lightning.step_value(metric) is value)
        metric = value if isinstance(value, Metric) else None if value is None else next(called, None)
        if metric is None and type(value) is not Opaque and not _is_scalar(value):
            log(name, value, *args, **kwargs)  # Lightning has the message for a value that cannot be logged.
        summed = metric is not None and (metric is value or _torch.summed_states(metric) is not None)
        report((_LOGGED, name, "call"), Logged(options, metric if summed else None, as_object=metric is value))
        if not summed:
            (self._report_from_one_rank if options.get("rank_zero_only") else report)((_LOGGED, name), value)

    def _report_from_one_rank(self, key: Hashable, value: Any) -> None:
        """A noisy mean needs all ranks to report its key, so of a call that others may skip only constants count."""
        if _is_scalar(value) and (self._trainer.world_size == 1 or type(value) in (int, float)):
            report(key, value)

    def flush(self) -> None:
        """Log each name once."""
        step, trainer = self._step, self._trainer
        effects, every = step.source.effects, vars(trainer)["log_every_n_steps"]
        written = trainer.loggers and every and (_lightning.logging_step(trainer) + 1) % every == 0
        self._flushes += 1
        due = not self._flushes % eager_gap(trainer.strategy.root_device)
        early = due and not self._complete and self._flushes <= _EARLY_STEPS
        if written or early or step.is_noiseless or not self._flushes % _REFRESH_EVERY:
            self._means, self._exact = step.means(), step.means(exact=True) if step.curves.exact else {}
        self._complete = self._means.keys() >= effects.layout.keys()
        withheld: list[str] = []
        for key, call in effects.notes.items():
            if key[0] == SENT:
                withheld += call.make(self._scalar, lambda key: key in effects.public or key in effects.layout)
            elif key[0] == _LOGGED and not self._log_means(key[1], call):
                withheld.append(key[1])
        if withheld:
            step.source.runner.remarks.say(
                f"withheld {withheld}",
                f"The step logs {some(withheld)}, which cannot be given as a noisy mean over samples, and so is "
                "withheld. Use self.log on all ranks, with a tensor that each sample has a value of, or a metric whose "
                "states are sums. Log what follows from the weights alone in on_train_batch_end.",
            )

    def _scalar(self, key: Hashable) -> Any:
        effects = self._step.source.effects
        return (
            effects.public.get(key) if key not in effects.layout or key not in self._means else float(self._means[key])
        )

    def _log_means(self, name: str, call: Logged) -> bool:
        """Returns False if this name can have no value."""
        source, size, key = self._step.source, self._step.loader.sampler.expected_size, (_LOGGED, name)
        as_given: dict[str, Any] = call.options | {"batch_size": 1}
        # The value is the same on all ranks already. The last option is how Lightning is told not to sync it.
        options: dict[str, Any] = dict(as_given, sync_dist=False, metric_attribute=None, rank_zero_only=True)
        if key in source.effects.public:
            self._module.log(name, source.effects.public[key], **options)
            return True
        states, reduction = self._states_of(call), reduction_of(options)
        if not states and (key not in source.effects.layout or reduction not in ("mean", "sum")):
            return False
        for prefix, means in ("", self._means), (NOT_PRIVATE, self._exact):
            if call.metric is not None:
                value = value_of(call.metric, states, means, size)
            else:
                value = float(means[key]) * (size if reduction == "sum" else 1) if key in means else None
            if value is not None and call.metric is not None and call.as_object and not prefix:
                _lightning.set_step_value(call.metric, value)
                self._module.log(name, call.metric, **as_given)
            elif value is not None:
                self._module.log(prefix + name, value, **options)
        return True

    def _states_of(self, call: Logged) -> list[Any]:
        source = self._step.source
        groups = states_by_metric(source.effects.layout) if call.metric is not None else {}
        return next((keys for number, keys in groups.items() if source.metrics[number] is call.metric), [])

    def windows(self) -> dict[str, int]:
        """For each logged name, how many of the latest steps its mean is taken over."""
        calls = {key[1]: call for key, call in self._step.source.effects.notes.items() if key[0] == _LOGGED}
        keys = {name: (*self._states_of(call), (_LOGGED, name))[0] for name, call in calls.items()}
        lengths = self._step.window_lengths() if keys else {}
        return {name: lengths[key] for name, key in keys.items() if key in lengths}

    def output(self) -> tuple[Tensor, dict[str, Any]]:
        """What hooks get for the step: the latest noisy means, NaN while there is none, and empty rows."""
        effects, device = self._step.source.effects, self._module.device
        extras = {key[1]: note.options["value"] for key, note in effects.notes.items() if key[0] == _RETURNED}
        extras |= {key[1]: value for key, value in effects.public.items() if key[0] == _RETURNED}
        for key in {LOSS, *(key for key in effects.layout if key[0] == _RETURNED)}:
            extras[key[1]] = torch.full((), float(self._means.get(key, math.nan)), device=device)
        return extras.pop("loss"), extras

    @contextmanager
    def attached(self) -> Iterator[None]:
        """For the rest of the fit, once the model is whole."""
        with ExitStack() as stack:
            stack.enter_context(_patches.take_over_training_logs(self._trainer, self._store_unless_unknown))
            for metric in self._module.modules():
                if isinstance(metric, Metric) and metric.metric_state and _torch.summed_states(metric) is None:
                    compute = partial(self._compute_unless_empty, metric, metric.compute)
                    stack.enter_context(patch_attributes(metric, compute=compute))
            yield

    def _store_unless_unknown(self, store: Any, hook: str, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """A hook that logs the NaN which stands for a mean not known yet would spoil the whole epoch's mean."""
        if self._complete or not isinstance(value, Tensor) or not value.isnan():
            store(hook, name, value, *args, **kwargs)

    def _compute_unless_empty(self, metric: Metric, compute: Callable[[], Any]) -> Any:
        """A metric that keeps lists, such as AUROC, gets nothing from the step, and would fail at the epoch's end."""
        if not (self._trainer.training and self._step.checked and is_empty(metric)):
            return compute()
        name = type(metric).__name__
        self._step.source.runner.remarks.say(
            f"empty {name}",
            f"{name} has states that are not sums over samples, so training samples cannot update it privately, and "
            "it computes NaN. For AUROC and its kin, pass thresholds=, or compute the metric on validation data.",
        )
        return torch.full((), math.nan, device=metric.device)


def _is_scalar(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Number)


def _emptied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _emptied(item) for key, item in value.items()}
    if isinstance(value, Tensor):
        return torch.empty(0, *value.shape[1:], dtype=value.dtype, device=value.device)
    return [] if type(value) is list else None
