"""What a private step logs and returns. Each value keeps its key, and becomes a noisy mean that epsilon covers."""

import math
import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from lightning_persample import _torch
from lightning_persample.gradients._objective import LOSS, report
from lightning_persample.gradients.recording._proxies import Opaque
from lightning_persample.plugin import _lightning, _patches
from lightning_persample.plugin._calls import StepCalls
from lightning_persample.plugin._logs import OPTIONS
from lightning_persample.plugin._refusals import NOT_PRIVATE
from lightning_persample.privacy._errors import some
from lightning_persample.privacy._metric_means import add_to_metrics, states_by_metric, value_of
from lightning_persample.privacy._step import Step

_LOGGED, _RETURNED = "logged", LOSS[0]
_REFRESH_EVERY = (
    4  # Reading the means takes time and waits for the device, so where nothing is logged it is done this seldom.
)


class Logged:
    """One call of ``self.log`` apart from its value. It is reported beside that, so only the fixed call's is kept."""

    def __init__(self, options: dict[str, Any], metric: Metric | None = None, *, as_object: bool = False) -> None:
        self.options, self.metric, self.as_object = options, metric, as_object


class PrivateLogs:
    def __init__(self, module: LightningModule, calls: StepCalls, step: Step) -> None:
        self._module, self._calls, self._step = module, calls, step
        self._means: dict[Hashable, Tensor] = {}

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

    def _log(self, log: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        options = dict(zip(OPTIONS, args, strict=False)) | kwargs
        metrics = self._step.source.metrics
        metric = (
            value
            if isinstance(value, Metric)
            else next((m for m in metrics if _lightning.step_value(m) is value), None)
        )
        if metric is None and type(value) is not Opaque and not _is_scalar(value):
            log(name, value, *args, **kwargs)  # Lightning has the message for a value that cannot be logged.
        summed = metric is not None and (metric is value or _torch.summed_states(metric) is not None)
        report((_LOGGED, name, "call"), Logged(options, metric if summed else None, as_object=metric is value))
        if not summed:
            report((_LOGGED, name), value)

    def flush(self) -> None:
        """After a step's release: update the metrics, and log each name once."""
        step = self._step
        effects, metrics, size = step.source.effects, step.source.metrics, step.loader.sampler.expected_size
        calls = {key[1]: call for key, call in effects.notes.items() if key[0] == _LOGGED}
        groups = states_by_metric(effects.layout)
        if calls or groups or LOSS not in self._means or not step.steps % _REFRESH_EVERY or step.is_noiseless:
            self._means = step.means(groups.values())
        exact = step.means(groups.values(), exact=True) if step.curves.exact else {}
        add_to_metrics(metrics, groups, self._means, size / self._calls.ranks.world_size)
        withheld = []
        for name, call in calls.items():
            # The value is the same on all ranks already. This option is how Lightning is told not to sync it.
            options = call.options | {"batch_size": 1, "sync_dist": False, "rank_zero_only": True}
            number = next((number for number in groups if metrics[number] is call.metric), None)
            if (_LOGGED, name) in effects.public:
                self._module.log(name, effects.public[_LOGGED, name], **options)
                continue
            reduction = options.get("reduce_fx", "mean")
            reduction = getattr(reduction, "__name__", reduction).lower()
            if number is None and ((_LOGGED, name) not in effects.layout or reduction not in ("mean", "sum")):
                withheld.append(name)
                continue
            for prefix, means in ("", self._means), (NOT_PRIVATE, exact):
                if number is not None:
                    value = value_of(metrics[number], groups[number], means, size)
                else:
                    value = means.get((_LOGGED, name))
                    value = None if value is None else float(value) * (size if reduction == "sum" else 1)
                if value is not None and call.as_object and not prefix:
                    _lightning.set_step_value(call.metric, value)
                    self._module.log(name, call.metric, **call.options | {"batch_size": 1})
                elif value is not None:
                    self._module.log(prefix + name, value, **options | {"metric_attribute": None})
        if withheld:
            step.source.runner.remarks.say(
                f"withheld {withheld}",
                f"The step logs {some(withheld)}, which cannot be given as a noisy mean over samples, and so is "
                "withheld. Log a tensor that each sample has a value of, or a metric whose states are sums.",
            )

    def output(self) -> tuple[Tensor, dict[str, Any]]:
        """What hooks get for the step: the latest noisy means, NaN while there is none, and empty rows."""
        effects, device = self._step.source.effects, self._module.device
        extras = {key[1]: note.options["value"] for key, note in effects.notes.items() if key[0] == _RETURNED}
        extras |= {key[1]: value for key, value in effects.public.items() if key[0] == _RETURNED}
        for key in {LOSS, *(key for key in effects.layout if key[0] == _RETURNED)}:
            extras[key[1]] = torch.full((), float(self._means.get(key, math.nan)), device=device)
        return extras.pop("loss"), extras


def _is_scalar(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Number)


def _emptied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _emptied(item) for key, item in value.items()}
    if isinstance(value, Tensor):
        return torch.empty(0, *value.shape[1:], dtype=value.dtype, device=value.device)
    return [] if type(value) is list else None
