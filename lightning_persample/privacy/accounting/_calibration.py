"""Finding the least noise that keeps epsilon within a target."""

import math
from collections.abc import Callable

from tqdm import tqdm

from lightning_persample.privacy.accounting._accountant import FINE, LEAST_NOISE, MOST_NOISE

# On a large dataset one epsilon takes a second on the fine grid, so the search runs on coarser ones first.
_ROUGH, _MIDDLE = FINE // 16, FINE // 4
_CLOSE, _AIM = 0.998, 0.9998
_MOST_CORRECTIONS = 6
_QUIET_SECONDS = 3.0


def least_noise(spent: Callable[[float, int], float], target: float) -> float | None:
    """Nearly the least multiplier for which `spent(multiplier, grid_points)` is within `target`, if there is one.

    Only a value that was seen to be within it on the fine grid is returned. A long search shows its progress.
    """
    layout = f"Calibrating the noise for epsilon {target:g}: {{n}} tried in {{elapsed}}{{postfix}}"
    with tqdm(bar_format=layout, delay=_QUIET_SECONDS, leave=False) as bar:

        def on_grid(points: int) -> Callable[[float], float]:
            def share_of_target(noise: float) -> float:
                epsilon = spent(noise, points)
                bar.set_postfix_str(f"multiplier {noise:.4g} gives {epsilon:.4g}", refresh=False)
                bar.update()
                return epsilon / target

            return share_of_target

        rough, fine = on_grid(_ROUGH), on_grid(FINE)
        noise = _search(rough)
        if noise is not None:
            slope = (_log(rough(noise)) - _log(rough(noise * 1.05))) / math.log(1.05)
            for share in on_grid(_MIDDLE), fine:
                noise, slope = _correct(share, noise, slope)
            if _CLOSE <= fine(noise) <= 1:
                return noise
        return _search(fine)


def rough_noise(spent: Callable[[float, int], float], target: float) -> float | None:
    """`least_noise` on the coarsest grid alone, which is enough to compare plans."""
    return _search(lambda noise: spent(noise, _ROUGH) / target)


def _log(share: float) -> float:
    return math.log(min(max(share, 1e-9), 1e9))


def _search(share: Callable[[float], float]) -> float | None:
    """Bracket the multiplier at which `share` is 1, and close in on it."""
    from scipy.optimize import brentq

    within = []

    def excess(log_noise: float) -> float:
        noise = math.exp(log_noise)
        found = share(noise)
        if found <= 1:
            within.append(noise)
        return _log(found)

    # Small multipliers are the slow ones to account, so approach them in short strides.
    point, too_little = 0.0, excess(0.0) > 0
    while True:
        previous, point = point, point + (1.0 if too_little else -0.35)
        if not LEAST_NOISE <= math.exp(point) <= MOST_NOISE:
            break
        if (excess(point) > 0) != too_little:
            brentq(excess, previous, point, xtol=1e-4)
            break
    return min(within, default=None)


def _correct(share: Callable[[float], float], noise: float, slope: float) -> tuple[float, float]:
    """The secant method from a multiplier that is nearly right. Near it, `share` goes as `noise ** -slope`."""
    for _ in range(_MOST_CORRECTIONS):
        found = share(noise)
        if _CLOSE <= found <= 1 or slope <= 0:
            break
        stride = min(max(_log(found / _AIM) / slope, -0.35), 0.35)
        noise *= math.exp(stride)
        slope = (_log(found) - _log(share(noise))) / stride
    return noise, slope
