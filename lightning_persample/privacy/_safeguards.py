"""What a private step must find out about the model and the data, other than that its samples are isolated."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_persample._torch import has_gradient_hooks, parameters_of
from lightning_persample.data._logical_batch import placeholder
from lightning_persample.data._micro_batches import collate
from lightning_persample.data._samples import copied
from lightning_persample.distributed._item_summaries import comparable, first_that_differs, summarize
from lightning_persample.distributed._placement import Placement
from lightning_persample.distributed._ranks import Ranks
from lightning_persample.gradients._objective import Objective, dry_run
from lightning_persample.model._held import HeldState
from lightning_persample.model._index import ModelIndex
from lightning_persample.model._sharding import is_distributed
from lightning_persample.model._snapshot import untouched
from lightning_persample.privacy._errors import PrivacyError, refuse, some
from lightning_persample.privacy._large_groups import group_size_problems
from lightning_persample.privacy._optimizers import optimizers_unchanged, warn_of_unheld
from lightning_persample.privacy._padding import padding_rows
from lightning_persample.privacy._poisson_loader import PoissonLoader
from lightning_persample.privacy.isolation._gradients import IsolatedGradients
from lightning_persample.privacy.isolation._state_guard import state_problems

_FETCHES = 4

NOT_EXPLAINED = "No step has run yet, so no parameter has been seen."
THAWED = (
    "is frozen or thawed in the middle of a step, after the step's noise was drawn. "
    "Set requires_grad between optimizer steps, as in on_train_epoch_start, and not in training_step."
)
_SHARDED_LATE = (
    "Parameters have been sharded, or sharded ones replaced or cast, after the first private step. Do that before "
    "training begins, or make a new PrivateTraining and load this one's state_dict into it."
)
UNSOUND = (
    "A check has found that the graph method did not give each sample its own gradient, so the guarantee may not hold "
    "for the steps since the last good check. The report counts them as unverified_steps. Go back to a checkpoint "
    'from before them, and pass method="loop".'
)


@dataclass(frozen=True)
class ModelParameters:
    """A model's parameters as they are now, from one look at its modules."""

    every: list[nn.Parameter]
    trainable: dict[str, nn.Parameter]
    sharded: list[nn.Parameter]
    problems: list[str]
    """Hooks that would be handed gradients before clipping and noise."""

    @classmethod
    def of(cls, model: nn.Module) -> "ModelParameters":
        names: dict[nn.Parameter, str] = {}
        hooked = []
        for path, module in ModelIndex.of(model).modules.items():
            if has_gradient_hooks(module):
                hooked.append(path or type(module).__name__)
            for name, parameter in parameters_of(module).items():
                if parameter is not None:
                    names.setdefault(parameter, f"{path}.{name}" if path else name)
        trainable = {name: p for p, name in names.items() if p.requires_grad and not is_lazy(p)}
        hooked += [name for name, parameter in trainable.items() if has_gradient_hooks(parameter)]
        sharded = [p for p in names if type(p) is not nn.Parameter and is_distributed(p)]
        problems = []
        if hooked:
            problems.append(
                f"There are gradient hooks on {some(hooked)}, as from WandbLogger.watch, which would see raw "
                "gradients. Remove them: just before the optimizer's step, as in on_before_optimizer_step, p.grad is "
                "private and can be logged or changed."
            )
        return cls(list(names), trainable, sharded, problems)


class Safeguards:
    """Runs the loss only in ways that keep the data from reaching anything but each sample's own gradient.

    Attributes:
        gradients: The source of per-sample gradients, from the first `check` on.
        placement: Where the model's weights live. Set it before each `check`.
        padding_rows: By parameter name, the row that is zeroed in each released gradient.
    """

    gradients: IsolatedGradients

    def __init__(
        self, model: nn.Module, ranks: Ranks, method: str, by_parameter: bool, find_optimizers: Callable[[], list[Any]]
    ) -> None:
        self._model, self._ranks, self._method, self._by_parameter = model, ranks, method, by_parameter
        self._find_optimizers = find_optimizers
        self._optimizers: list[Any] = []
        self._trained: set[tuple[str, ...]] = set()
        self._max_count: int | None = None
        self.placement = Placement(ranks)
        self.padding_rows: dict[str, int] = {}

    def explain(self) -> str:
        return NOT_EXPLAINED if self._max_count is None else self.gradients.explain()

    def check(self, loader: PoissonLoader, objective: Objective, problems: list[str]) -> list[str]:
        """Try the loss on fixed items of a new loader. Returns `problems` and all others that can be found."""
        parameters = ModelParameters.of(self._model)
        problems = problems + parameters.problems + state_problems(self._model)
        samples, self._optimizers = loader.check_samples(), self._find_optimizers()
        if self._max_count != loader.max_count:
            # Code that has only ever had batches of one may not be able to take two.
            method = "loop" if loader.singly and self._method == "auto" else self._method
            self.gradients = IsolatedGradients(
                objective,
                method=method,
                by_parameter=self._by_parameter,
                max_count=loader.max_count,
                grouped=loader.groups is not None,
            )
            self._max_count = loader.max_count
        try:
            with self.around_the_loss(parameters):
                if problems:  # The loss still runs, so that what it logs can be listed with them.
                    few = [samples[position] for position in loader.split(samples)[0]]
                    _try_loss(objective, partial(collate, loader.collate_fn, few), len(few))
                else:
                    self.gradients.check(objective, samples)
                    blank = partial(placeholder, loader.collate_fn, samples[0], ones=True)
                    self.padding_rows = padding_rows(self._model, partial(_try_loss, objective, blank, 1))
                    problems += self._group_problems(loader, objective, samples[0])
        except PrivacyError as error:
            problems.append(str(error).removeprefix("Cannot train privately:\n- "))
        return problems

    def _group_problems(self, loader: PoissonLoader, objective: Objective, row: Any) -> list[str]:
        largest = 0 if loader.groups is None or loader.singly else int(loader.groups.sizes.max())
        if largest <= loader.max_count:
            return []

        def run_on(count: int) -> None:
            _try_loss(objective, lambda: collate(loader.collate_fn, [copied(row) for _ in range(count)]), count)

        return group_size_problems(largest, self._ranks.device, run_on)

    def note_trainable(self, trainable: dict[str, nn.Parameter]) -> None:
        """A set of parameters that has not been trained before may have come with an optimizer of its own."""
        if tuple(trainable) not in self._trained:
            if self._trained:
                self._optimizers = self._find_optimizers()
            self._trained.add(tuple(trainable))
            warn_of_unheld(trainable, self._optimizers)

    @contextmanager
    def around_the_loss(self, parameters: ModelParameters) -> Iterator[None]:
        refuse([] if self.placement.knows(parameters.sharded) else [_SHARDED_LATE])
        with (
            self._ranks.without_collectives(PrivacyError),
            optimizers_unchanged(self._optimizers, parameters.every),
            self.placement.readable(),
        ):
            yield


def _try_loss(objective: Objective, make_batch: Callable[[], Any], count: int) -> Tensor | None:
    """The loss of `make_batch()` in a dry run that leaves the model as it was, or None if that fails."""
    held = HeldState(objective.model)
    try:
        with suppress(Exception), dry_run(), untouched(objective.model), torch.enable_grad():
            return objective.evaluate(make_batch(), count)
        return None
    finally:
        held.undo()


def refuse_unequal_items(loader: PoissonLoader, ranks: Ranks) -> None:
    """An item that stands at different indices on two ranks could be drawn by both."""
    if ranks.world_size == 1:
        return
    dataset = loader.loader.dataset
    summaries = ranks.run(lambda: summarize(dataset, loader.comparable_samples(_FETCHES)))
    name = type(dataset).__name__
    if (rank := first_that_differs(summaries)) is not None:
        refuse(
            [
                f"The ranks differ in their data: {name} has other items on rank {rank} than on rank 0, at the same "
                "indices. Give every rank the whole dataset in one order: sort any list of files, and seed whatever "
                "splits or shuffles it."
            ]
        )
    if not comparable(summaries):
        warnings.warn(
            f"The items of {name} cannot be compared between the ranks, as they differ from one fetch to the next "
            "under the same seed. If the ranks hold them in different orders, an item can be drawn twice in a step, "
            "and the guarantee does not hold. Sort any list of files. To have the order checked, augment from the "
            "global generators of torch, NumPy or random.",
            stacklevel=2,
        )
