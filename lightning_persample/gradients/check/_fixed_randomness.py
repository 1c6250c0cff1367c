"""Holding random operations still, so that a batch and its samples alone see the same draws.

Every draw becomes the same quantile, the *level*, of its distribution. A check that meets a draw which can steer a
branch runs at several levels, so that both sides are seen, and a permutation always moves every item. So mixing is
not hidden.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_persample import _torch

USUAL_LEVEL = 0.55  # Keeps what hand-written dropout and stochastic depth would usually keep.
EXTREME_LEVELS = (0.01, 0.99)
OTHER_LEVELS = (0.15, 0.3, 0.45, 0.7, 0.85, 0.97)

_WORDS = 624  # The length of a Mersenne Twister's state.
_FEW_DRAWS = 64

Arguments = dict[str, Any]


def _uniform(out: Tensor, given: Arguments, level: float) -> None:
    low, high = given.get("from", 0.0), given.get("to", 1.0)
    out.fill_(low + (high - low) * level)
    if out.ndim == 1 and len(out) <= _FEW_DRAWS:
        # A fall at the level of rounding, so that sorting these draws reverses and does not keep the order.
        out.sub_(torch.arange(len(out), device=out.device), alpha=torch.finfo(out.dtype).eps)


def _normal(out: Tensor, given: Arguments, level: float) -> None:
    out.fill_(level).mul_(given.get("std", 1.0)).add_(given.get("mean", 0.0))


def _bernoulli(out: Tensor, given: Arguments, level: float) -> None:
    # Dropout keeps everything at every level, or no gradient would be left to compare.
    chance = given.get("p", given["self"])
    out.copy_(torch.as_tensor(chance) > (0.5 if level > USUAL_LEVEL else 0.0))


def _integer(out: Tensor, given: Arguments, level: float) -> None:
    low: Any = given.get("low", given.get("from", 0))
    high = given.get("high", given.get("to"))
    out.fill_(0 if high is None else low + torch.as_tensor((high - low) * level).long())


def _choice(out: Tensor, given: Arguments, level: float) -> None:
    likeliest = given["self"].argsort(dim=-1, descending=True, stable=True)
    out.copy_(likeliest[..., :1] if given["replacement"] else likeliest[..., : out.shape[-1]].roll(1, -1))


def _dropout(out: tuple[Tensor, Tensor], given: Arguments, level: float) -> None:
    if given["train"] is not False and given["p"] < 1:
        out[0].copy_(given["input"] / (1 - given["p"]))
        out[1].fill_(True)


def _leaky(out: Tensor, given: Arguments, level: float) -> None:
    slope = (given["lower"] + given["upper"]) / 2
    out.div_(given["noise"])
    given["noise"].masked_fill_(out <= 0, slope)
    out.mul_(given["noise"])


_HELD: dict[str, Callable[[Any, Arguments, float], object]] = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), _uniform),
    **dict.fromkeys(("randn", "randn_like", "normal"), _normal),
    **dict.fromkeys(("randint", "randint_like", "random"), _integer),
    **dict.fromkeys(("cauchy", "log_normal", "geometric"), lambda out, given, level: out.fill_(1)),
    "bernoulli": _bernoulli,
    "multinomial": _choice,
    "native_dropout": _dropout,
    "rrelu_with_noise": _leaky,
    "randperm": lambda out, given, level: out.copy_(torch.arange(len(out)).roll(1)),
    "exponential": lambda out, given, level: out.fill_(-math.log1p(-level) / given["lambd"]),
    "poisson": lambda out, given, level: out.copy_(given["self"].round()),
    "binomial": lambda out, given, level: out.copy_((given["count"] * given["prob"]).round()),
    "_standard_gamma": lambda out, given, level: out.copy_(given["self"]),
    "_sample_dirichlet": lambda out, given, level: out.copy_(given["self"] / given["self"].sum(-1, keepdim=True)),
}


def _untempered(output: int) -> int:
    """The state word from which a Mersenne Twister emits `output`."""
    word = output
    for shift, mask in (-18, 0xFFFFFFFF), (15, 0xEFC60000), (7, 0x9D2C5680), (-11, 0xFFFFFFFF):
        target = word
        for _ in range(5):
            word = target ^ ((word << shift if shift > 0 else word >> -shift) & mask)
    return word


class _EvenRandom(random.Random):
    """Spends the same words on each draw, so that equal words give equal draws."""

    gauss_next = property(lambda self: None, lambda self, value: None)

    def _randbelow(self, n: int) -> int:
        level = self.random()
        # Always the last item would leave a shuffled list as it was.
        return n - 2 if level > OTHER_LEVELS[-1] and n > 2 else int(level * n)


class FixedRandomness(_torch.DispatchMode):
    """Holds the draws of torch, NumPy and `random` at one level.

    It overwrites the global generators, so use it inside a snapshot. `branching` tells whether a draw was seen that
    could steer the code: one from Python or NumPy, or at most one for each sample. `exhausted` tells whether
    Python or NumPy drew more than could be held.
    """

    def __init__(self, level: float) -> None:
        super().__init__()
        self.level = level
        self.branching = False
        self.exhausted = False
        self.saw_half_precision = False
        self.draws: Counter[str] = Counter()  # How much the last pass drew, by source.
        self._count = 1

    @contextmanager
    def python_and_numpy(self, count: int, *, afresh: bool = False) -> Iterator[None]:
        """Make their next few hundred draws equal the level, for a pass over `count` samples.

        `afresh` starts a new count of the draws.
        """
        self._count = count
        if afresh:
            self.draws.clear()
        words = [_untempered(int(self.level * 2**32) & 0xFFFF0000)] * _WORDS  # Zero low bits make a shuffle rotate.
        random.setstate((3, (*words, 0), None))
        twister = np.random.get_state(legacy=False)["bit_generator"] == "MT19937"
        if twister:
            np.random.set_state(("MT19937", np.array(words, dtype=np.uint32), 0, 0, 0.0))
        python: Any = vars(random)["_inst"]  # Behind the functions of the module, however they were imported.
        python.__class__ = _EvenRandom
        try:
            yield
        finally:
            python.__class__ = random.Random
        states = {"python": (random.getstate()[1][0], random.getstate()[1][-1])}
        if twister:
            state: Any = np.random.get_state()
            states["numpy"] = state[1][0], state[2]
        self.draws.update({source: position for source, (_, position) in states.items()})
        self.exhausted |= any(first != words[0] for first, _ in states.values())
        self.branching |= self.exhausted or any(position for _, position in states.values())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _torch.operation_name(func)
        self.saw_half_precision |= bool(args) and getattr(args[0], "dtype", None) in (torch.float16, torch.bfloat16)
        if name not in _HELD and "attention" not in name:
            return func(*args, **kwargs)
        given = _torch.named_arguments(func, args, kwargs)
        # The user's own generators must not advance. Fused attention draws its dropout mask inside the kernel.
        given |= {key: value for key, value in (("generator", None), ("dropout_p", 0.0)) if key in given}
        out = func(*list(given.values())[: len(args)], **{key: given[key] for key in kwargs})
        if name in _HELD:
            _HELD[name](out, given, self.level)
            drawn = (out if isinstance(out, Tensor) else out[0]).numel()
            self.branching |= drawn <= self._count
            self.draws["bernoulli" if name == "native_dropout" else name] += drawn
        return out
