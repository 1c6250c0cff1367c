"""A schedule whose known length is not the private fit's gets a warning before the first step."""

import warnings
from functools import partial

import pytest
import torch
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
def test_a_schedule_from_the_loaders_length_is_reported_and_the_advice_works(name):
    (message,) = warned(Scheduled(SCHEDULES[name], 12))
    assert message.startswith(f"{name} is set for 12 steps, but this private fit ends at its step 6")
    assert not warned(Scheduled(SCHEDULES[name], None))


@pytest.mark.slow
def test_a_decay_that_ends_early_is_reported_and_a_warm_up_is_not():
    assert "run out early" in warned(Scheduled(SCHEDULES["LinearLR"], 2))[0]
    assert not warned(Scheduled(lambda optimizer, steps: schedulers.LinearLR(optimizer, total_iters=steps), 2))


def test_a_schedule_by_epochs_is_left_alone():
    assert not warned(Scheduled(schedulers.CosineAnnealingLR, 2, "epoch"))


@pytest.mark.parametrize("name", ["OneCycleLR", "ChainedScheduler"])
def test_a_resumed_schedule_counts_the_steps_behind_it(name):
    model = Scheduled(SCHEDULES[name], 6)
    assert warned(model, epochs=1)
    model.trainer.save_checkpoint("half.ckpt")
    assert not warned(Scheduled(SCHEDULES[name], 6), resume="half.ckpt")
