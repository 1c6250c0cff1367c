"""What the user chooses about privacy, checked once."""

import math
import reprlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from lightning_persample.data._groups import GroupBy
from lightning_persample.privacy._clipping import CLIPPERS, Clipper, PerLayer

STATISTICS_MODES = ("private", "exact", "off")

# A deviation whose tails still fit float32, for the gradient and for the counts.
_MOST_DEVIATION = 1e36
# Up to here a float holds every whole number.
MOST_COUNT = 1e15
# The accountant takes this many kinds of step without rounding them.
_MOST_STAGES = 32


def check_number(name: str, value: Any, allowed: Callable[[float], bool], expected: str) -> float:
    """`value` as a plain float, or a `ValueError` unless it is a finite number that is `allowed`."""
    finite = isinstance(value, Real) and not isinstance(value, bool) and _fits_a_float(value)
    if not (finite and allowed(float(value))):
        raise ValueError(f"{name} must be {expected}, got {reprlib.repr(value)}.")
    return float(value)


def _fits_a_float(value: Real) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:
        return False


def check_positive(name: str, value: Any) -> float:
    return check_number(name, value, lambda x: x > 0, "a finite number above 0")


def check_fraction(name: str, value: Any) -> float:
    return check_number(name, value, lambda x: 0 < x < 1, "a number strictly between 0 and 1")


def check_non_negative(name: str, value: Any) -> float:
    return check_number(name, value, lambda x: x >= 0, "a finite number, 0 or more")


def check_share(name: str, value: Any) -> float:
    return check_number(name, value, lambda x: 1e-9 <= x <= 1, "a share of the budget, above 0 and at most 1")


def check_count(name: str, value: Any, least: int = 1) -> int:
    count = check_number(name, value, lambda x: x >= least and x.is_integer(), f"a whole number, {least} or more")
    return int(check_number(name, count, lambda x: x <= MOST_COUNT, f"at most {MOST_COUNT:g}"))


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> Any:
    """The member of `choices` that equals `value`, or a `ValueError`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return choices[choices.index(value)]


def check_noise_fits(noise_multiplier: float, max_grad_norm: float) -> None:
    if noise_multiplier * max(max_grad_norm, 1.0) > _MOST_DEVIATION:
        raise ValueError(
            f"noise_multiplier={noise_multiplier:g} with max_grad_norm={max_grad_norm:g} gives noise too large for "
            f"float32. Keep the multiplier, and its product with the bound, below {_MOST_DEVIATION:g}."
        )


@dataclass(frozen=True, kw_only=True)
class PrivacySettings:
    """The arguments of `DifferentialPrivacy` and `PrivateTraining` that the guarantee depends on, in plain types."""

    max_grad_norm: float
    delta: float = None  # type: ignore[assignment]  # only until a budget has given it
    target_epsilon: float | None = None
    noise_multiplier: float | None = None
    noise_schedule: tuple[float, ...] | None = None
    clipping: str = "flat"
    clipping_quantile: float = 0.5
    expected_batch_size: float | None = None
    total_steps: int | None = None
    bands: int | str = 1
    statistics: str = "private"
    secure_noise: bool = True
    group_by: GroupBy | None = field(default=None, repr=False)
    unit: str | None = None
    seed: int | None = field(default=None, repr=False)
    budget: Any = field(default=None, repr=False)
    """A study's `PrivacyBudget`. `target_epsilon` and `delta` are then its cap, and `share` decides the noise."""
    share: float | None = None
    layer_bounds: dict[str, float] | None = field(default=None, init=False)
    """A mapping that was given as `max_grad_norm`, which then holds the norm of its bounds."""

    def __post_init__(self) -> None:
        if self.budget is not None:
            self._take_terms()
        elif self.share is not None:
            raise ValueError("share is a part of a study's budget, so it needs budget= too.")
        if (self.target_epsilon is None) == (self.noise_multiplier is None):
            raise ValueError(
                "Give exactly one of target_epsilon and noise_multiplier, got "
                f"target_epsilon={self.target_epsilon!r} and noise_multiplier={self.noise_multiplier!r}."
            )
        if self.noise_schedule is not None and self.target_epsilon is None:
            raise ValueError("noise_schedule needs target_epsilon. Without one, set noise_multiplier between steps.")
        self._normalize("delta", check_fraction)
        if isinstance(self.max_grad_norm, Mapping):
            bounds = _check_layer_bounds(self.max_grad_norm, self.clipping)
            object.__setattr__(self, "layer_bounds", bounds)
            object.__setattr__(self, "max_grad_norm", math.hypot(*bounds.values()))
        self._normalize("max_grad_norm", check_positive)
        self._normalize("clipping", check_choice, tuple(CLIPPERS))
        self._normalize("clipping_quantile", check_fraction)
        self._normalize("bands", _check_bands)
        self._normalize("statistics", check_choice, STATISTICS_MODES)
        self._normalize("secure_noise", check_choice, (False, True))
        optional = {
            "target_epsilon": check_positive,
            "noise_multiplier": check_non_negative,
            "noise_schedule": _check_schedule,
            "expected_batch_size": check_positive,
            "total_steps": check_count,
            "group_by": lambda _, ids: ids if isinstance(ids, GroupBy) else GroupBy(ids),
            "unit": _check_name,
            "seed": _check_seed,
        }
        for name, check in optional.items():
            if getattr(self, name) is not None:
                self._normalize(name, check)
        check_noise_fits(self.noise_multiplier or 0.0, self.max_grad_norm)
        if self.seed is not None:
            warnings.warn(
                "seed= makes the draws and the noise repeatable, so the privacy guarantee lasts only while the seed is "
                "secret and too long to guess. Leave it out when the model will be released.",
                stacklevel=4,
            )

    def _take_terms(self) -> None:
        if (terms := getattr(getattr(self.budget, "file", None), "terms", None)) is None:
            raise TypeError(f"budget must be a PrivacyBudget, found {type(self.budget).__name__}.")
        given = [name for name in ("target_epsilon", "noise_multiplier") if vars(self)[name] is not None]
        if given := given + ["delta"] * (self.delta not in (None, terms.delta)):
            raise ValueError(f"budget and share take the place of {' and '.join(given)}. Leave that out.")
        if self.unit not in (None, terms.unit):
            raise ValueError(f"The budget has unit={terms.unit!r}, but this fit has unit={self.unit!r}.")
        self._normalize("share", check_share)
        vars(self).update(target_epsilon=terms.epsilon, delta=terms.delta, unit=terms.unit)

    def _normalize(self, name: str, check: Callable[..., Any], *arguments: Any) -> None:
        # A NumPy scalar that reached a checkpoint would stop it loading with weights_only=True.
        object.__setattr__(self, name, check(name, getattr(self, name), *arguments))

    def clipper(self) -> Clipper:
        if self.layer_bounds is None:
            return CLIPPERS[self.clipping](self.max_grad_norm)
        return PerLayer(self.max_grad_norm, tuple(self.layer_bounds.items()))

    @property
    def noisy_counts(self) -> bool:
        """Whether each step releases the noisy histogram of norms, which adaptive clipping always needs."""
        return self.statistics == "private" or CLIPPERS[self.clipping].adapts

    @property
    def goal(self) -> str:
        """The argument from which the noise follows, for a message."""
        return f"target_epsilon={self.target_epsilon or 0:g}" if self.share is None else f"share={self.share:g}"

    @property
    def grouped(self) -> bool:
        return self.group_by is not None

    def public(self) -> dict[str, Any]:
        """The settings that may be logged: `seeded` stands in for the seed, and `grouped` for the groups."""
        values = dict(vars(self))
        values["grouped"] = values.pop("group_by") is not None
        if values.pop("budget") is not None:
            values["target_epsilon"] = None
        values["seeded"] = values.pop("seed") is not None
        values["max_grad_norm"] = values.pop("layer_bounds", None) or self.max_grad_norm
        return values


def _check_name(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f'{name} must be a word for the report, such as "patient", found {type(value).__name__}.')
    return str(value)


def _check_schedule(name: str, value: Any) -> tuple[float, ...]:
    stages = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(stages, Sequence) or not 1 <= len(stages) <= _MOST_STAGES:
        raise ValueError(
            f"{name} must be a list of 1 to {_MOST_STAGES} numbers, the relative noise of equally long stages of the "
            f"run, such as [2, 1.5, 1], got {reprlib.repr(value)}."
        )
    factors = [check_positive(f"Each value of {name}", factor) for factor in stages]
    return tuple(factor / min(factors) for factor in factors)


def _check_layer_bounds(bounds: Mapping[Any, Any], clipping: str) -> dict[str, float]:
    if clipping != "per_layer":
        raise ValueError(f'A max_grad_norm for each layer needs clipping="per_layer", got clipping={clipping!r}.')
    if not bounds or not all(isinstance(path, str) for path in bounds):
        raise ValueError(
            'max_grad_norm must map the paths of parameters or modules to bounds, such as {"0.weight": 0.1}, got '
            f"{reprlib.repr(bounds)}."
        )
    return {str(path): check_positive(f"max_grad_norm[{path!r}]", bound) for path, bound in bounds.items()}


def _check_bands(name: str, value: Any) -> int | str:
    if isinstance(value, str) and value == "auto":
        return "auto"
    return int(check_number(name, value, lambda x: x >= 1 and x.is_integer(), 'a whole number, 1 or more, or "auto"'))


def _check_seed(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be an integer, got {value!r}.")
    return int(value)
