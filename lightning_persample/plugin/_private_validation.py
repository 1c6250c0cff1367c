"""Validation and testing under a study's budget: what they log is noisy, and paid for by ``validation_share``.

Lightning's loop and its hooks get one made-up batch for each loader. In that batch's step, the real data is run one
unit at a time, and the noisy values are logged under their usual names.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import DataLoader

from lightning_persample._twins import twins
from lightning_persample.data._dataset_indices import read_indices
from lightning_persample.data._groups import GroupBy
from lightning_persample.data._logical_batch import placeholder
from lightning_persample.data._micro_batches import collate
from lightning_persample.data._ordered_splits import in_order
from lightning_persample.model._sharding import fsdp_modules
from lightning_persample.plugin import _lightning, _patches
from lightning_persample.plugin._feed import takes_iterator
from lightning_persample.plugin._ranks import ranks_of
from lightning_persample.plugin._unit_steps import Inputs, Source, UnitSteps
from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy._random import Randomness, UserGenerators
from lightning_persample.privacy._settings import PrivacySettings, check_share
from lightning_persample.privacy.study._file import Release
from lightning_persample.privacy.study._fit import FitShare
from lightning_persample.privacy.study._once import on_rank_zero
from lightning_persample.privacy.study._sums import Noise
from lightning_persample.privacy.study._tables import numbers, read_bounds
from lightning_persample.privacy.study._validation import NoisyValues, Observed

PUBLIC = "public"
_HOOKS = {"fit": "validation_step", "validate": "validation_step", "test": "test_step"}


@dataclass(frozen=True)
class ValidationSettings:
    """The callback's arguments ``validation_share``, ``validation_group_by`` and ``validation_bounds``."""

    share: float | str | None
    group_by: GroupBy | None = field(repr=False)
    bounds: Mapping[str, Any]

    @classmethod
    def checked(cls, privacy: PrivacySettings, share: Any, group_by: Any, bounds: Any) -> "ValidationSettings":
        if share not in (None, PUBLIC):
            if privacy.budget is None:
                raise ValueError("validation_share is a share of a study's budget, so it needs budget= too.")
            share = check_share(f'validation_share, unless it is "{PUBLIC}",', share)
        elif group_by is not None or bounds is not None:
            raise ValueError("validation_group_by and validation_bounds need a number as validation_share.")
        if group_by is not None and not privacy.grouped:
            raise ValueError("validation_group_by needs group_by, as one budget is about one unit.")
        if not isinstance(bounds, Mapping | None):
            raise TypeError(f"validation_bounds must map logged names to (low, high), found {type(bounds).__name__}.")
        pairs = {name: np.concatenate(read_bounds(pair)) for name, pair in (bounds or {}).items()}
        return cls(share, None if group_by is None else GroupBy(group_by), pairs)

    def is_private_in(self, trainer: Trainer, stage: str) -> bool:
        """Whether this stage of a run under a budget evaluates on private data. It must then have a share."""
        if self.share == PUBLIC or stage not in _HOOKS or (stage == "fit" and not trainer.enable_validation):
            return False
        if self.share is None:
            raise PrivacyError(
                f"Under a budget, {_HOOKS[stage]} would release exact values that the budget does not cover. Give "
                f'validation_share=0.05 to make them noisy, or validation_share="{PUBLIC}" if that data is public.'
            )
        return True


class _Data:
    """One of the user's loaders. To Lightning it is a loader of one made-up batch."""

    def __init__(self, loader: Any, group_by: GroupBy | None, world_size: int, begin: Callable[["_Data"], None]):
        items, problems = read_indices(loader, world_size)
        if items is None or items.weights is not None:
            found = f" {problems[0]}" if problems else ""
            raise PrivacyError(f"Private validation needs a plain DataLoader that visits each item once.{found}")
        try:
            groups = None if group_by is None else group_by.groups(loader, items.indices)
        except ValueError as error:
            raise PrivacyError(f"The validation data cannot be grouped. {error}") from error
        self._units = [[int(i)] for i in items.indices] if groups is None else [groups[n] for n in range(len(groups))]
        self.loader, self._begin = loader, begin
        self.made_up = partial(placeholder, loader.collate_fn, next(iter(self._fetched([self._units[0][:1]])))[0])

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Any]:
        self._begin(self)
        yield self.made_up()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()  # A Trainer keeps its loaders after a run, and must stay picklable.

    def batches(self, rank: int, world_size: int) -> Iterator[tuple[int, Callable[[], Any]]]:
        """This rank's units, and what collates each. Rows that cannot be collated together come apart."""
        collate_fn, own = self.loader.collate_fn, range(rank, len(self._units), world_size)
        for unit, rows in zip(own, self._fetched([self._units[number] for number in own]), strict=True):
            for run in in_order(rows, collate_fn, None):
                yield unit, partial(collate, collate_fn, [rows[position] for position in run])

    def _fetched(self, units: list[list[int]]) -> DataLoader:
        names = ("num_workers", "worker_init_fn", "multiprocessing_context")
        options = {name: getattr(self.loader, name) for name in names}
        return DataLoader(self.loader.dataset, batch_sampler=units, collate_fn=list, **options)


class PrivateValidation:
    """One fit's validations, which divide its ``validation_share``, or one call of ``validate`` or ``test``.

    That takes such a share of its own, except that ``validate`` uses what a fit has left over.
    """

    def __init__(self, trainer: Trainer, stage: str, budget: FitShare, settings: ValidationSettings) -> None:
        self._trainer, self._stage, self._budget, self._settings = trainer, stage, budget, settings
        self._hook, share = _HOOKS[stage], float(settings.share or 0)
        name = "test" if stage == "test" else "validation"
        self._alone = None if stage == "fit" else Release(name=name, kind="validation", share=share)
        self._data: list[_Data] = []
        self._values: list[NoisyValues] = []
        self._number = 0
        self._computed = ExitStack()

    @contextmanager
    def attached(self) -> Iterator[None]:
        trainer = self._trainer
        if takes_iterator(trainer, self._hook):
            raise PrivacyError(f"Under validation_share, {self._hook} must take a batch, and not dataloader_iter.")
        with (
            self._computed,
            # So that a step which cannot be made private is refused before the fit spends anything.
            _patches.with_sanity_check(trainer),
            _patches.intercept_loaders(trainer, self._stage, self._load),
            _patches.take_over_step(trainer, self._hook, self._step),
        ):
            yield

    def end(self) -> None:
        """Once training goes on, the metrics compute their own values again."""
        self._computed.close()

    def _load(self, request: Callable[[], Any]) -> Any:
        given, training = request(), self._budget.settings.group_by
        combined = given if isinstance(given, twins(CombinedLoader)) else CombinedLoader(given, "sequential")
        group_by = self._settings.group_by or training
        # Ids belong to one dataset, where a function can tell those of any.
        other_data = group_by is training or self._stage == "test" or len(combined.flattened) > 1
        if group_by is not None and other_data and not group_by.is_function:
            raise PrivacyError(
                "Private validation must know whose each row is. Give validation_group_by the ids of the one "
                "validation loader's rows, or else a function from an item to its id, which serves any loader."
            )
        self._data = [_Data(loader, group_by, self._trainer.world_size, self._begin) for loader in combined.flattened]
        self._values += [NoisyValues(self._settings.bounds) for _ in self._data[len(self._values) :]]
        return self._data if len(self._data) > 1 else self._data[0]

    def _begin(self, data: _Data) -> None:
        self._number = self._data.index(data)

    def _step(self, step: Callable[..., Any], batch: Any, *args: Any) -> None:
        trainer, data, ranks = self._trainer, self._data[self._number], ranks_of(self._trainer)
        if fsdp_modules(trainer.lightning_module):
            raise PrivacyError("validation_share does not support a sharded model. Use budget.evaluate after the fit.")

        def on(collated: Callable[[], Any]) -> Any:
            return step(_lightning.to_device(trainer, collated(), self._number), *args)

        # The made-up batch alone decides which values there are.
        tried = UnitSteps(trainer, data.loader)
        tried.try_out(partial(on, data.made_up), self._hook.removesuffix("_step"))
        names = {source: _name(source, tried) for source in tried.inputs}
        self._check_bounds(names)
        if not names:
            return
        if trainer.sanity_checking:
            # The release of no data has the values' shapes, which the hooks may need.
            blank = NoisyValues(dict.fromkeys(names.values(), (0, 1)))
            values = blank.release(_observed(tried, names, [_rows(tried, {})]), Noise(1.0))
            values = apply_to_collection(values, torch.Tensor, partial(torch.full_like, fill_value=torch.nan))
        else:
            parts = len(self._data) * self._validations_left() - self._number
            noise, noisy = on_rank_zero(ranks, partial(self._pay, parts)), self._values[self._number]
            gathered = ranks.run(lambda: _rows(tried, self._run(data, on, tried)))
            values = on_rank_zero(ranks, lambda: noisy.release(_observed(tried, names, gathered), noise))
        self._publish(tried, names, values)

    def _pay(self, parts: int) -> Noise:
        if self._stage == "validate" and not self._number:
            self._alone = self._budget.unused_validation() or self._alone
        return self._budget.validation_noise(parts, self._alone)

    def _run(self, data: _Data, on: Callable[[Any], Any], tried: UnitSteps) -> Inputs:
        """What this rank's units give to the metrics. It has no noise."""
        trainer, device = self._trainer, self._trainer.strategy.root_device
        steps = UnitSteps(trainer, data.loader)
        steps.logs = dict(tried.logs)
        with UserGenerators(device).aside(), steps.running() as run:
            # With known random numbers, one more unit would shift the augmentations of all later ones in a known way.
            Randomness(None, trainer.global_rank).reseed_secretly("validation", 0, device)
            for unit, batch in data.batches(trainer.global_rank, trainer.world_size):
                run(unit, partial(on, batch))
        return steps.inputs

    def _publish(self, tried: UnitSteps, names: dict[Source, str], values: dict[str, Any]) -> None:
        for name, (source, options) in tried.logs.items():
            if source in names:
                value = values[names[source]]
                self._trainer.lightning_module.log(name, value, batch_size=1, sync_dist=True, **options)
        for source, name in names.items():
            if source[0] == "metric":  # for hooks at the epoch's end
                compute = partial(values.get, name)
                self._computed.enter_context(_patches.take_over_metric(tried.metric(source), compute=compute))

    def _check_bounds(self, names: dict[Source, str]) -> None:
        unknown = self._settings.bounds.keys() - names.values()
        if unknown and self._stage == "fit" and len(self._data) == 1:
            raise PrivacyError(f"validation_bounds has {sorted(unknown)}, but the step gives {sorted(names.values())}.")

    def _validations_left(self) -> int:
        """This one, those that the fit's length has yet to bring, and one more if the fit ends between two."""
        trainer: Any = self._trainer
        if self._stage != "fit":
            return 1
        every, length, epochs = trainer.val_check_batch, trainer.num_training_batches, trainer.check_val_every_n_epoch
        if every is None:
            raise PrivacyError("validation_share is divided by the validations' count, so they cannot go by the clock.")
        accumulation, begun = trainer.accumulate_grad_batches, _lightning.batches_begun(trainer)
        coming = (
            trainer.current_epoch * length + begun + np.arange(((self._budget.steps_allowed or 0) + 1) * accumulation)
        )
        epoch, batch = np.divmod(coming, length)
        steps = ((batch + 1) % accumulation == 0) | (batch + 1 == length)
        within = steps.cumsum() - steps < (self._budget.steps_allowed or 0)
        due = (coming + 1) % every == 0 if epochs is None else ((epoch + 1) % epochs == 0) & ((batch + 1) % every == 0)
        return 1 + int(due[within].sum()) + int(within.any() and not due[within][-1])


def _name(source: Source, tried: UnitSteps) -> str:
    """What the user calls a value: its logged name, or else its metric's path."""
    return next((name for name, (logged, _) in tried.logs.items() if logged == source), f"self.{source[1]}")


def _rows(tried: UnitSteps, given: Inputs) -> dict[Source, list[np.ndarray]]:
    """For each source of the made-up batch, the unit of each row in `given`, and then the rows of each input."""
    found = {}
    for source, made_up in tried.inputs.items():
        calls = [(0, [each[:0] for each in made_up[0][1]]), *given.get(source, ())]
        units = np.repeat([unit for unit, _ in calls], [len(inputs[0]) for _, inputs in calls])
        columns = zip(*(inputs for _, inputs in calls), strict=True)
        found[source] = [units, *(numbers("A metric's input", torch.cat(column)) for column in columns)]
    return found


def _observed(tried: UnitSteps, names: dict[Source, str], by_rank: list[dict[Source, Any]]) -> dict[str, Observed]:
    observed = {}
    for source, name in names.items():
        units, *inputs = map(np.concatenate, zip(*(rows[source] for rows in by_rank), strict=True))
        observed[name] = Observed(tried.metric(source), inputs, units)
    return observed
