"""Which number of bands gives a run the least error."""

import math
from functools import partial

from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy.accounting._budget import Budget
from lightning_persample.privacy.accounting._calibration import rough_noise
from lightning_persample.privacy.accounting._entry import Entry, most_bands, refuse_too_many_bands
from lightning_persample.privacy.accounting._ledger import Ledger
from lightning_persample.privacy.bands._coefficients import running_error

# What bands="auto" may spend on earlier noise, in each process.
AUTO_BYTES = 1 << 30
# The memory and the time that more bands take are not worth less than this share of the error.
_LEAST_GAIN = 0.01


def choose_bands(budget: Budget, rate: float, steps_left: int | None, noise_bytes: int) -> int:
    """The number of bands for the steps to come, where one step's noise takes `noise_bytes`.

    For `"auto"` it is the one with the least error at equal epsilon: the target, or else what one band would spend.
    """
    settings = budget.settings
    if isinstance(settings.bands, int):
        refuse_too_many_bands(settings.bands, rate)
        return settings.bands
    steps = steps_left if settings.total_steps is None else settings.total_steps - budget.steps
    if steps is None:
        raise PrivacyError(
            'bands="auto" needs a set length of training. Give max_epochs or max_steps (epochs, in a plain loop), '
            "total_steps, or a number of bands."
        )
    if steps <= 1:
        return 1
    spent, rest = Ledger(budget.ledger.entries), Entry(rate, budget.noise_multiplier or 0.0, steps)
    target = budget.target or spent.bound(settings.delta, then=rest).epsilon
    errors = errors_by_bands(spent, target, settings.delta, rate, steps, most=1 + AUTO_BYTES // max(noise_bytes, 1))
    return next((bands for bands, error in errors.items() if error * (1 - _LEAST_GAIN) <= min(errors.values())), 1)


def errors_by_bands(
    spent: Ledger, target: float, delta: float, rate: float, steps: int, *, most: float = math.inf
) -> dict[int, float]:
    """The mean variance of the noise's running sum, if `steps` more steps end at the epsilon `target`.

    It changes slowly with the bands, so only powers of two are tried, and the most that are possible. It is empty if
    there is nothing to compare.
    """
    most = int(min(most, most_bands(rate), steps))
    if most == 1 or not spent.epsilon(delta) < target < math.inf:
        return {}

    def epsilon(bands: int, noise: float, points: int) -> float:
        return spent.bound(delta, then=Entry(rate, noise, steps, bands), points=points).epsilon

    return {
        bands: (rough_noise(partial(epsilon, bands), target) or math.inf) ** 2 * running_error(bands, steps)
        for bands in (*(1 << power for power in range((most - 1).bit_length())), most)
    }
