"""Running an evaluation step on one unit at a time, and keeping what it logs and what it gives to its metrics."""

import inspect
import math
import numbers
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, Metric, MetricCollection

from lightning_persample._twins import twin_for
from lightning_persample.gradients.loop._state import State
from lightning_persample.plugin import _patches
from lightning_persample.privacy._errors import PrivacyError, some
from lightning_persample.privacy.study import _metrics

_OPTIONS = list(inspect.signature(LightningModule.log).parameters)[3:]
_KEPT_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx")

Source = tuple[str, str]
"""Where a value comes from: `("metric", its path in the module)`, or `("number", the name that it is logged by)`."""
Inputs = dict[Source, list[tuple[int, list[Tensor]]]]
"""For each source, the unit and the inputs of every call."""


class UnitSteps:
    """Nothing that a step logs, returns, or gives to a metric goes any further than this object."""

    def __init__(self, trainer: Trainer, loader: DataLoader) -> None:
        self._trainer, self._module, self._loader = trainer, trainer.lightning_module, loader
        self._paths = {part: path for path, part in self._module.named_modules() if isinstance(part, Metric)}
        self.inputs: Inputs = defaultdict(list)
        self.logs: dict[str, tuple[Source, dict[str, Any]]] = {}
        """For each logged name, its source and the options of its call."""
        self._unit = 0
        self._results: dict[Tensor, Metric] = {}

    def metric(self, source: Source) -> Any:
        return MeanMetric() if source[0] == "number" else self._module.get_submodule(source[1])

    @contextmanager
    def running(self) -> Iterator[Callable[[int, Callable[[], Any]], list[str]]]:
        """Yields `run(unit, step)`, which puts back all that the step has changed, and returns its names."""
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")  # They would tell of single units.
            stack.enter_context(_patches.without_loggers(self._trainer))
            stack.enter_context(_patches.without_collectives(self._trainer, PrivacyError))
            stack.enter_context(_patches.take_over_log(self._module, self._log))
            for part in self._module.modules():
                if isinstance(part, Metric):
                    update, forward = partial(self._update, part), partial(self._forward, part)
                    stack.enter_context(_patches.take_over_metric(part, update=update, forward=forward))
                elif isinstance(part, MetricCollection):
                    stack.enter_context(_patches.take_over_metric(part, update=partial(_update_each, part)))
            roots = [self._module, vars(self._trainer)["datamodule"], self._loader.collate_fn]
            state = State(roots, [self._loader.dataset], secret=True)

            def run(unit: int, step: Callable[[], Any]) -> list[str]:
                self._unit, self._results = unit, {}
                with state.call(real=True) as changes:
                    step()
                return [*map(state.name, changes)]

            yield run

    def try_out(self, step: Callable[[], Any], stage: str) -> None:
        """Run the step on a made-up batch, and refuse it if what it computes cannot be released."""
        with self.running() as run:
            kept = [name for name in run(0, step) if not name.startswith(MetricCollection.__name__)]
        base, hooks = twin_for(self._module, LightningModule), (f"on_{stage}_epoch_end", f"on_{stage}_end")
        if kept and any(is_overridden(hook, self._module, base) for hook in hooks):
            raise PrivacyError(
                f"The step keeps values in {some(kept)}, which would reach {hooks[0]} without noise. Under "
                "validation_share, give them to a torchmetrics metric of the module, or to self.log."
            )

    def _update(self, metric: Metric, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(type(metric).update).bind(metric, *args, **kwargs).args[1:]
        self.inputs["metric", self._paths[metric]].append((self._unit, _metrics.as_rows(metric, given)))

    def _forward(self, metric: Metric, *args: Any, **kwargs: Any) -> Tensor:
        """The value on one unit means little, so the result only stands for the metric, should it be logged."""
        self._update(metric, *args, **kwargs)
        result = torch.full((), math.nan, device=self._module.device)
        self._results[result] = metric
        return result

    def _log(self, original: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        options = dict(zip(_OPTIONS, args, strict=False)) | kwargs
        value = self._results.get(value, value) if isinstance(value, Tensor) else value
        if isinstance(value, Metric) and value in self._paths:
            source = "metric", self._paths[value]
        else:
            source, reduction = ("number", name), options.get("reduce_fx", "mean")
            scalar = isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)
            if not scalar or getattr(reduction, "__name__", reduction) != "mean":
                raise PrivacyError(f"{name!r} must be one number, averaged over the data, or a metric of the module.")
            if self._results and name not in self.logs and math.isnan(value):
                raise PrivacyError(f"{name!r} is computed from a metric's value on a batch. Log the metric itself.")
            self.inputs[source].append((self._unit, [torch.as_tensor(value).detach().reshape(1).clone()]))
        self.logs.setdefault(name, (source, {key: options[key] for key in _KEPT_OPTIONS if key in options}))


def _update_each(collection: MetricCollection, *args: Any, **kwargs: Any) -> None:
    """A collection would update only one of the metrics whose states look alike."""
    for metric in collection.children():
        metric.update(*args, **kwargs)  # type: ignore[operator]
