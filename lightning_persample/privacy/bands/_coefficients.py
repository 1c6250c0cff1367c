"""The first column of the banded matrix, chosen so that the noise in the weights is least."""

from functools import lru_cache

import numpy as np

# Runs longer than this many times the bands have nearly the same best coefficients, and take longer to find them.
_LONGEST_ROUNDS = 1024
_LONGEST = 1 << 15
_SETTLED = 1 << 18
_ROUNDS_IF_UNKNOWN = 64
# A schedule of the noise plans again at each step, and finds the coefficients cached if lengths are rounded.
_LENGTH_DIGITS = 4
# Room for rounding the coefficients to float32.
_NORM = 1 - 1e-6


def coefficients(bands: int, steps: int | None) -> tuple[float, ...]:
    """`bands` numbers with a norm of at most 1, that minimise `running_error` over about `steps` steps.

    They are positive and falling, which keeps the noise's variance bounded however long the run turns out to be
    (the Eneström-Kakeya theorem). The objective is that of McKenna, arXiv 2405.15913.
    """
    length = min(max(steps or _ROUNDS_IF_UNKNOWN * bands, bands), _LONGEST_ROUNDS * bands, _LONGEST)
    return _optimized(bands, length + -length % (1 << max(length.bit_length() - _LENGTH_DIGITS, 0)))


def running_error(bands: int, steps: int) -> float:
    """The variance of the running sum of unit noise, as a mean over `steps` steps. One band has `(steps + 1) / 2`."""
    from scipy.signal import lfilter

    head = min(steps, _SETTLED)
    response = lfilter([1], coefficients(bands, steps), np.ones(head))
    # By then the response has settled at its limit, so the rest of the sum has a closed form.
    rest = float(steps - head)
    return float(
        (response**2 @ (steps - np.arange(head, dtype=float)) + response[-1] ** 2 * rest * (rest + 1) / 2) / steps
    )


@lru_cache(maxsize=128)
def _optimized(bands: int, steps: int) -> tuple[float, ...]:
    from scipy.optimize import minimize

    if bands == 1:
        return (1.0,)

    def log_error(ratios: np.ndarray) -> tuple[float, np.ndarray]:
        column = np.cumprod([1, *ratios])
        error, gradient = _error_and_gradient(column, steps)
        by_log = column * (gradient / error + 2 * column / (column @ column))
        return np.log(error * (column @ column)), np.cumsum(by_log[::-1])[-2::-1] / ratios

    # Each coefficient is a ratio times the one before. The start is the square root of the matrix of running sums.
    start = 1 - 0.5 / np.arange(1, bands)
    found = minimize(log_error, start, jac=True, method="L-BFGS-B", bounds=[(1e-3, 1 - 1e-4)] * len(start))
    column = np.cumprod([1, *found.x])
    return tuple((column * _NORM / np.linalg.norm(column)).tolist())


def _error_and_gradient(column: np.ndarray, steps: int) -> tuple[float, np.ndarray]:
    from scipy.signal import lfilter

    # What one step's independent noise adds to each later running sum, and the share of all sums that are so late.
    response = lfilter([1], column, np.ones(steps))
    weighted = response * np.arange(steps, 0, -1) / steps
    error = float(weighted @ response)
    backwards = lfilter([1], column, weighted[::-1])[::-1]
    return error, -2 * np.correlate(np.pad(backwards, (0, len(column) - 1)), response, "valid")
