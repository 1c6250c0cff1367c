"""Accumulated batches: one added item must not change where, or with what randomness, the others are run."""

import pytest
import torch
from scipy import stats
from torch.utils.data import Dataset, default_collate

from lightning_persample import PrivacyError
from tests.plugin.parts import Counter, loader, private, trainer

CHANCE = 1e-6


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:seed=")
def test_each_item_takes_its_batch_independently():
    class Placing(Counter):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch) * (1 + batch_idx)

        def on_before_optimizer_step(self, optimizer):
            places.append((-3 * self.weight.grad).round().long() - 1)

    def run(seed, steps):
        places.clear()
        dp = private(noise_multiplier=0.0, max_grad_norm=3.0, expected_batch_size=3, seed=seed)
        trainer(dp, max_steps=steps, accumulate_grad_batches=2).fit(Placing(3), loader(range(3)))
        return torch.stack(places) @ torch.tensor([1, 2, 4])

    places = []
    assert stats.chisquare(run(None, 160).bincount(minlength=8)).pvalue > CHANCE
    assert torch.equal(run(7, 10), run(7, 10))


@pytest.mark.parametrize("method", ["auto", "loop"])
def test_a_number_kept_from_one_batch_for_the_next_is_refused(method):
    class Keeping(Counter):
        def training_step(self, batch, batch_idx):
            largest[batch_idx] = max(largest.get(batch_idx, 0), batch.max().item())
            return super().training_step(batch) * (1 + (max(largest.values()) == 17))

    largest, dp = {}, private(expected_batch_size=40, method=method)
    with pytest.raises(PrivacyError, match=r"depends on the samples before it|reads the data"):
        items = [*range(10)] * 2 + [17] + [*range(10)] * 2
        trainer(dp, max_steps=3, accumulate_grad_batches=4).fit(Keeping(18), loader(items))


class Seeding(Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        torch.manual_seed(0)
        return index


def noting_collate(samples):
    return default_collate(samples), torch.rand((), dtype=torch.float64).item()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_seed_in_a_hook_or_the_dataset_fixes_no_later_randomness(workers):
    class Drawing(Counter):
        def on_train_batch_start(self, batch, batch_idx):
            drawn["collate"].append(batch[1])
            torch.manual_seed(0)

        def training_step(self, batch):
            return {"loss": super().training_step(batch[0]), "drawn": torch.rand(1, dtype=torch.float64).sum()}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            drawn["step"].append(float(outputs["drawn"]))

    drawn = {"collate": [], "step": []}
    data = loader(Seeding(), batch_size=60, collate_fn=noting_collate, num_workers=workers)
    for _ in range(2):
        dp = private(expected_batch_size=60, method="loop")
        trainer(dp, max_steps=2, accumulate_grad_batches=2).fit(Drawing(60), data)
    assert [len(set(values)) for values in drawn.values()] == [8, 8]
    # With a known state, a batch's mean would be that of the seed's first values.
    known = torch.rand(60, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).cumsum(0)
    means = known / torch.arange(1, 61)
    assert (means[:, None] - torch.tensor(drawn["step"], dtype=torch.float64)).abs().min() > 1e-12
