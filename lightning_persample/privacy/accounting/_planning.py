"""The noise or the epsilon of a fit, before there is a model."""

import math
from dataclasses import dataclass

from lightning_persample.privacy._settings import MOST_COUNT, PrivacySettings, check_count, check_positive
from lightning_persample.privacy.accounting._budget import Budget


@dataclass(frozen=True, kw_only=True)
class PrivacyPlan:
    """A fit's `noise_multiplier` and `sample_rate`, and the `epsilon` that it will have spent after all its `steps`."""

    epsilon: float
    noise_multiplier: float
    sample_rate: float
    steps: int


def plan_privacy(
    *,
    dataset_size: int,
    expected_batch_size: float,
    delta: float,
    epochs: int | None = None,
    steps: int | None = None,
    target_epsilon: float | None = None,
    noise_multiplier: float | None = None,
    bands: int = 1,
) -> PrivacyPlan:
    """Find the noise that a target epsilon needs, or the epsilon that a noise multiplier gives.

    A fit with the same settings uses the same numbers, to the last digit.

    Args:
        dataset_size: The number of items in the training data.
        expected_batch_size: The mean size of a draw, over all ranks and accumulated batches.
        delta: The delta of the guarantee, usually well below one over the dataset's size.
        epochs: The length, in epochs of ``ceil(dataset_size / expected_batch_size)`` steps. Give this or ``steps``.
        steps: The length, in optimizer steps. Use it if the loader drops its last batch, which shortens an epoch.
        target_epsilon: The most that the fit may spend. Give this or ``noise_multiplier``.
        noise_multiplier: The noise of a step over its sensitivity.
        bands: The bands of correlated noise. It must be a number, as ``"auto"`` depends on the model's size.
    """
    dataset_size = check_count("dataset_size", dataset_size)
    expected_batch_size = check_positive("expected_batch_size", expected_batch_size)
    if dataset_size / expected_batch_size > MOST_COUNT:
        raise ValueError(f"expected_batch_size={expected_batch_size:g} is too small: no item would ever be drawn.")
    if (epochs is None) == (steps is None):
        raise ValueError(f"Give exactly one of epochs and steps, got epochs={epochs!r} and steps={steps!r}.")
    if steps is None:
        steps = check_count("epochs", epochs) * math.ceil(dataset_size / expected_batch_size)
    steps, bands = check_count("steps", steps), check_count("bands", bands)
    # The bound scales the sum and its noise alike, so any value gives the same plan.
    budget = Budget(
        PrivacySettings(delta=delta, max_grad_norm=1, target_epsilon=target_epsilon, noise_multiplier=noise_multiplier)
    )
    plan = budget.replan(
        dataset_size=dataset_size, expected_batch_size=expected_batch_size, steps_left=steps, bands=bands
    )
    budget.ledger.add(plan.entry(steps))
    return PrivacyPlan(
        epsilon=budget.epsilon, noise_multiplier=plan.noise_multiplier, sample_rate=plan.sample_rate, steps=steps
    )
