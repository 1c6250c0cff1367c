"""Validation metrics have no noise, so validation on the training data is refused."""

import copy

import pytest
from torch.utils.data import ConcatDataset, Subset, TensorDataset, random_split

from lightning_persample import PrivacyError
from tests.plugin.parts import Net, loader, private, rows, trainer


class Validated(Net):
    def loss(self, batch):
        return super().loss(batch[:2])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", self.loss(batch))


ROWS, OTHER = rows(16), rows(16, seed=1)
LISTED, PATIENTS = list(ROWS), [row // 2 for row in range(16)]
WITH_IDS = [(*row, patient) for row, patient in zip(ROWS, PATIENTS, strict=True)]
BY_ITEM = {"group_by": lambda item: item[2]}


def part(start, stop):
    return loader(Subset(ROWS, range(start, stop)))


def sliced(start, stop):
    return loader(TensorDataset(*(tensor[start:stop] for tensor in ROWS.tensors)))


def sampled(start, stop):
    return loader(ROWS, sampler=list(range(start, stop)))


SHARED = {
    "the same dataset": (loader(ROWS), loader(ROWS), {}),
    "one item of subsets": (part(0, 9), part(8, 16), {}),
    "one item of slices": (sliced(0, 9), sliced(8, 16), {}),
    "one item of a list": (loader(LISTED[:9]), loader(LISTED[8:]), {}),
    "a copy": (loader(ROWS), loader(copy.deepcopy(ROWS)), {}),
    "a second loader": (part(0, 8), [loader(OTHER), loader(ConcatDataset([OTHER, ROWS]))], {}),
    "a patient, by ids": (sampled(0, 9), part(9, 16), {"group_by": PATIENTS}),
    "a patient, by items": (loader(WITH_IDS[:9]), loader([(x, y, str(p)) for x, y, p in WITH_IDS[9:]]), BY_ITEM),
}
APART = {
    "a split": (*map(loader, random_split(ROWS, [8, 8])), {}),
    "slices": (sliced(0, 8), sliced(8, 16), {}),
    "samplers": (sampled(0, 8), sampled(8, 16), {"group_by": PATIENTS}),
    "as many other items": (loader(ROWS), loader(OTHER), {}),
    "other patients": (loader(WITH_IDS[:8]), loader(WITH_IDS[8:]), BY_ITEM),
    "items without ids": (loader(WITH_IDS), loader(OTHER), BY_ITEM),
}


@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize("every", [1, 2])
def test_shared_data_is_refused_before_a_metric_is_logged(name, every):
    training, validation, options = SHARED[name]
    fitted = trainer(dp := private(**options), max_epochs=2, check_val_every_n_epoch=every, num_sanity_val_steps=0)
    with pytest.raises(PrivacyError, match="is not held out"):
        fitted.fit(Validated(), training, validation)
    assert not any("loss" in key for key in fitted.callback_metrics) and (dp.steps == 0 or every == 2)


@pytest.mark.parametrize("name", APART)
def test_held_out_data_is_validated_on(name):
    training, validation, options = APART[name]
    (fitted := trainer(private(**options), max_epochs=1)).fit(Validated(), training, validation)
    assert fitted.callback_metrics["loss"] > 0
