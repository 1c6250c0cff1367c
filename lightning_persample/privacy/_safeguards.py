"""What a private step must find out about the model's parameters, and about the data on each rank."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from lightning_persample._torch import has_gradient_hooks, parameters_of
from lightning_persample.distributed._item_summaries import comparable, first_that_differs, summarize
from lightning_persample.distributed._ranks import Ranks
from lightning_persample.model._index import ModelIndex
from lightning_persample.model._sharding import is_distributed
from lightning_persample.privacy._errors import refuse, some
from lightning_persample.privacy._poisson_loader import PoissonLoader

_FETCHES = 4

NOT_EXPLAINED = "No step has run yet, so no parameter has been seen."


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


def packing_problems(samples: list[Any], *, grouped: bool) -> list[str]:
    """TRL's `pack_dataset` joins the texts of any rows, and notes their lengths in `seq_lengths`."""
    if grouped or not any(isinstance(sample, Mapping) and "seq_lengths" in sample for sample in samples):
        return []
    return [
        "The rows are packed (they have seq_lengths), so each may hold several people's texts, and one text moves the "
        "others between rows. Call pack_dataset on each person's rows, and give group_by the id of each packed row."
    ]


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
        refuse(
            [
                f"The items of {name} cannot be compared between the ranks, as they differ from one fetch to the next "
                "under the same seed. If the ranks held them in different orders, an item could be drawn twice in a "
                "step. Augment from the global generators of torch, NumPy or random, or from one that the dataset "
                "keeps, and not from one that is made anew without a seed."
            ]
        )
