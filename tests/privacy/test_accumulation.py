"""Accumulated batches: one added item must not change where, or with what randomness, the others are run."""

import queue

import pytest
import torch
from scipy import stats
from torch.utils.data import Dataset, default_collate

from tests.plugin.parts import Counter, loader, private, trainer
from tests.privacy.training import taken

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
def test_a_number_kept_from_one_batch_for_the_next_reaches_no_other_item(method):
    class Keeping(Counter):
        def training_step(self, batch, batch_idx):
            largest[batch_idx] = max(largest.get(batch_idx, 0), batch.max().item())
            return super().training_step(batch) * (1 + (max(largest.values()) == 17))

    largest, model, items = {}, Keeping(18), [*range(5)] * 4 + [17] + [*range(5)] * 4
    dp = private(noise_multiplier=0.0, max_grad_norm=10.0, expected_batch_size=41, method=method)
    trainer(dp, max_steps=3, accumulate_grad_batches=4).fit(model, loader(items))
    torch.testing.assert_close(model.weight.detach() * 41 / 3, torch.tensor([8.0] * 5 + [0] * 12 + [2]))
    assert 17 not in largest.values()


class Seeding(Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        torch.manual_seed(0)
        return index


def noting_collate(samples):
    return default_collate(samples), torch.rand(len(samples), dtype=torch.float64)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_seed_in_a_hook_or_the_dataset_fixes_no_later_randomness(workers):
    class Drawing(Counter):
        def on_train_batch_start(self, batch, batch_idx):
            torch.manual_seed(0)

        def training_step(self, batch):
            calls.put((batch[1][0].item(), torch.rand((), dtype=torch.float64).item()))
            return super().training_step(batch[0])

        def on_train_batch_end(self, *_):
            real = taken(calls)[1:]  # The fixed call comes first, and the first epoch has the checks too.
            drawn.extend(real if self.current_epoch else ())

    calls, drawn = queue.SimpleQueue(), []
    data = loader(Seeding(), batch_size=30, collate_fn=noting_collate, num_workers=workers)
    for _ in range(2):
        dp = private(expected_batch_size=60, method="loop")
        trainer(dp, max_steps=3, accumulate_grad_batches=2).fit(Drawing(60), data)
    known = torch.rand(200, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).tolist()
    values = {value for pair in drawn for value in pair}
    assert len(values) == 2 * len(drawn) == 2 * 2 * 2 * 60 and values.isdisjoint(known)
