"""A schedule whose known length is not the private fit's is stretched if it came from the loader, or reported."""

import warnings
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim import lr_scheduler as schedulers

from tests.plugin.parts import Net, loader, private, rows, trainer


def hugging_face_decay(step, *, num_training_steps):
    return max(0, 1 - step / num_training_steps)


def warm_up_then_cosine(optimizer, steps):
    parts = [schedulers.LinearLR(optimizer, total_iters=1), schedulers.CosineAnnealingLR(optimizer, steps - 1)]
    return schedulers.SequentialLR(optimizer, parts, [1])


SCHEDULES = {
    "OneCycleLR": lambda optimizer, steps: schedulers.OneCycleLR(optimizer, 0.1, steps),
    "CosineAnnealingLR": schedulers.CosineAnnealingLR,
    "PolynomialLR": schedulers.PolynomialLR,
    "LinearLR": lambda optimizer, steps: schedulers.LinearLR(optimizer, 1, 0.1, steps),
    "LambdaLR": lambda optimizer, n: schedulers.LambdaLR(optimizer, partial(hugging_face_decay, num_training_steps=n)),
    "SequentialLR": warm_up_then_cosine,
    "ChainedScheduler": lambda optimizer, n: schedulers.ChainedScheduler([schedulers.PolynomialLR(optimizer, n)]),
}


class Scheduled(Net):
    def __init__(self, schedule, steps, interval="step"):
        super().__init__()
        self.schedule, self.steps, self.interval = schedule, steps, interval
        self.rates = []

    def on_train_batch_start(self, batch, batch_idx):
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        scheduler = self.schedule(optimizer, self.steps or self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": self.interval}]


def warned(model, epochs=2, resume=None):
    """Fits epochs of 3 steps, on a loader of 6 batches."""
    fitted = trainer(private(expected_batch_size=8), max_epochs=epochs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitted.fit(model, loader(rows(24)), ckpt_path=resume)
    return [str(warning.message) for warning in caught if "is set for" in str(warning.message)]


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_from_the_loaders_length_is_spread_over_the_fit(name):
    ordinary, stretched, own = (Scheduled(SCHEDULES[name], steps) for steps in (12, 12, None))
    trainer(max_epochs=2).fit(ordinary, loader(rows(24)))
    assert not warned(stretched) and not warned(own)
    assert stretched.rates == pytest.approx(ordinary.rates[::2]) and len(own.rates) == 6


def test_a_schedule_is_slowed_for_smaller_batches_and_survives_a_resume():
    ordinary, first, second = (Scheduled(SCHEDULES["OneCycleLR"], 6) for _ in range(3))
    trainer(max_epochs=2).fit(ordinary, loader())
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=5, save_top_k=-1)
    trainer(private(expected_batch_size=2), saver, max_epochs=2, enable_checkpointing=True).fit(first, loader())
    trainer(private(expected_batch_size=2), max_epochs=2).fit(second, loader(), ckpt_path="step=5.ckpt")
    assert first.rates == pytest.approx([rate for rate in ordinary.rates for _ in range(2)])
    assert second.rates == first.rates[5:]


def test_a_schedule_of_any_other_length_is_reported():
    (message,) = warned(Scheduled(SCHEDULES["OneCycleLR"], 20))
    assert message.startswith("OneCycleLR is set for 20 steps, but this private fit ends at its step 6")


@pytest.mark.slow
def test_a_decay_that_ends_early_is_reported_and_a_warm_up_is_not():
    assert "run out early" in warned(Scheduled(SCHEDULES["LinearLR"], 2))[0]
    assert not warned(Scheduled(lambda optimizer, steps: schedulers.LinearLR(optimizer, total_iters=steps), 2))


def test_a_schedule_by_epochs_is_left_alone():
    assert not warned(Scheduled(schedulers.CosineAnnealingLR, 2, "epoch"))


@pytest.mark.parametrize("name", ["OneCycleLR", "ChainedScheduler"])
def test_a_resumed_schedule_counts_the_steps_behind_it(name):
    model = Scheduled(SCHEDULES[name], 9)
    assert warned(model, epochs=1)
    model.trainer.save_checkpoint("half.ckpt")
    assert not warned(Scheduled(SCHEDULES[name], 9), epochs=3, resume="half.ckpt")
