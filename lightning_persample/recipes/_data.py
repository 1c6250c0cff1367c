"""scikit-learn's handwritten digits, one at a time or in bags. Nothing is downloaded."""

import math
from typing import Any

import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from lightning_persample.privacy._settings import check_count


class _HeldOut(LightningDataModule):
    train_set: Any
    val_set: Any

    def __init__(self, batch_size: int, num_workers: int) -> None:
        super().__init__()
        self.batch_size = check_count("batch_size", batch_size)
        self.num_workers = num_workers and check_count("num_workers", num_workers)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_set, self.batch_size, shuffle=True, num_workers=self.num_workers)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val_set, self.batch_size, num_workers=self.num_workers)


class Digits(_HeldOut):
    """Items ``(image [1, 8, 8], digit)``: 1,437 to train on, and a held-out fifth of 360."""

    def __init__(self, batch_size: int = 256, split_seed: int = 0, num_workers: int = 0) -> None:
        super().__init__(batch_size, num_workers)
        self.split_seed = split_seed

    def setup(self, stage: str) -> None:
        self.train_set, self.val_set = _split_digits(torch.Generator().manual_seed(self.split_seed))


class DigitBags(_HeldOut):
    """Items ``(images [n, 1, 8, 8], 1 if any of them shows `digit`, else 0)``, with n from `min_size` to `max_size`.

    Every other bag holds the digit, in about a tenth of its images. Validation bags are filled from the held-out
    fifth. Images recur across bags, so the unit that a private run protects is one bag.
    """

    def __init__(
        self,
        batch_size: int = 64,
        digit: int = 9,
        train_bags: int = 2048,
        val_bags: int = 256,
        min_size: int = 4,
        max_size: int = 16,
        split_seed: int = 0,
        num_workers: int = 0,
    ) -> None:
        super().__init__(batch_size, num_workers)
        if digit not in range(10):
            raise ValueError(f"digit must be from 0 to 9; got {digit!r}.")
        if check_count("min_size", min_size) > check_count("max_size", max_size):
            raise ValueError(f"min_size={min_size} is above max_size={max_size}.")
        self.counts = check_count("train_bags", train_bags), check_count("val_bags", val_bags)
        self.digit, self.min_size, self.max_size, self.split_seed = digit, min_size, max_size, split_seed

    def setup(self, stage: str) -> None:
        generator = torch.Generator().manual_seed(self.split_seed)
        pools = zip(_split_digits(generator), self.counts, strict=True)
        self.train_set, self.val_set = (self._bags(pool, count, generator) for pool, count in pools)

    def _bags(self, pool: TensorDataset, count: int, generator: torch.Generator) -> list[tuple[Tensor, int]]:
        def pick(images: Tensor, size: int) -> Tensor:
            return images[torch.randint(len(images), (size,), generator=generator)]

        images, digits = pool.tensors
        wanted, others = images[digits == self.digit], images[digits != self.digit]
        bags = []
        for index, size in enumerate(torch.randint(self.min_size, self.max_size + 1, (count,), generator=generator)):
            label = index % 2
            hits = label * math.ceil(int(size) / 10)
            bag = torch.cat([pick(wanted, hits), pick(others, int(size) - hits)])
            bags.append((bag[torch.randperm(len(bag), generator=generator)], label))
        return bags


def _split_digits(generator: torch.Generator) -> tuple[TensorDataset, TensorDataset]:
    from sklearn.datasets import load_digits

    pixels, digits = (torch.as_tensor(array) for array in load_digits(return_X_y=True))
    images = pixels.float().view(-1, 1, 8, 8)
    # Each image is standardised by itself: a mean over the training set would be an unaccounted release.
    images = torch.nn.functional.layer_norm(images, (1, 8, 8))
    train, held_out = torch.randperm(len(images), generator=generator).tensor_split([len(images) * 4 // 5])
    return TensorDataset(images[train], digits[train]), TensorDataset(images[held_out], digits[held_out])
