"""A Trainer's training data: its loader, and whose each row is."""

import dataclasses
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from lightning_persample.distributed._wrappers import unwrapped_loader
from lightning_persample.privacy._errors import refuse

_IGNORED = -100


def ids_of(trainer: Any, group_by: Any) -> Any:
    """An id for each row. They are read here, as the Trainer's loader drops the columns that the model ignores."""
    dataset = trainer.train_dataset
    if isinstance(group_by, str):
        if group_by not in (columns := list(dataset[0])):
            raise ValueError(f"group_by={group_by!r} is no column of the train_dataset, which has {columns}.")
        if hasattr(dataset, "column_names"):
            return list(dataset[group_by])
        return [dataset[row][group_by] for row in range(len(dataset))]
    if callable(group_by):
        return [group_by(dataset[row]) for row in range(len(dataset))]
    if group_by is not None and getattr(trainer.args, "shuffle_dataset", False):
        refuse(
            [
                "shuffle_dataset=True has put the rows in another order than the ids in group_by. Keep the ids in a "
                "column of the dataset, and pass that column's name."
            ]
        )
    return group_by


def is_packed(dataset: Any) -> bool:
    """Whether the rows are sequences that TRL's `pack_dataset` has joined."""
    return "seq_lengths" in (getattr(dataset, "column_names", None) or ())


def loader_of(trainer: Any) -> Any:
    """The Trainer's own loader, over the whole dataset, and with batches whose shapes padding can make alike."""
    loader = unwrapped_loader(trainer.get_train_dataloader())
    collator = trainer.data_collator
    if type(loader) is not DataLoader or not type(collator).__module__.startswith("trl.trainer.sft"):
        return loader
    if is_packed(loader.dataset):
        vars(loader)["dataset"] = _WithPositions(loader.dataset)
        loader.collate_fn = partial(_pad_packed, collator.pad_token_id)
    elif getattr(collator, "padding_free", False):  # Its sequences do not see each other, so the loss is the same.
        loader.collate_fn = dataclasses.replace(collator, padding_free=False)
    return loader


class _WithPositions(Dataset):
    """Packed rows whose positions start again with each sequence, from which transformers keeps the sequences apart."""

    def __init__(self, packed: Any) -> None:
        self._packed = packed

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        row = self._packed[index]
        positions = torch.cat([torch.arange(length) for length in row["seq_lengths"]])
        labels = torch.as_tensor(row.get("labels", row["input_ids"])).masked_fill(positions == 0, _IGNORED)
        return {"input_ids": torch.as_tensor(row["input_ids"]), "labels": labels, "position_ids": positions}


def _pad_packed(pad_token_id: int, rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    fills = {"input_ids": pad_token_id, "labels": _IGNORED, "position_ids": 0}
    return {name: pad_sequence([row[name] for row in rows], True, fill) for name, fill in fills.items()}
