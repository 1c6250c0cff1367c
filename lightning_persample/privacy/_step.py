"""One step of DP-SGD, on one page.

draw     each item with probability q                       (`poisson_draw`, which the loader runs ahead)
clip     each sample's gradient to a norm of at most C, and count its norm in one bin
noise    N(0, (s_g C)²) on the sum and N(0, s_h²) on the counts, an equal share on each rank
account  one Gaussian mechanism at rate q, with multiplier (s_g⁻² + s_h⁻²)^-½
divide   by the expected size of the draw, never the drawn one
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_persample.gradients._runner import Runner
from lightning_persample.gradients.forms._micro_batch import MicroBatchGradients
from lightning_persample.privacy._buffer import SumBuffer
from lightning_persample.privacy._clipping import clipping_weights
from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy._histogram import count_norms, split_noise
from lightning_persample.privacy._noise import fill_normal
from lightning_persample.privacy._random import Randomness
from lightning_persample.privacy.accounting._budget import Budget
from lightning_persample.privacy.isolation._state_guard import StateGuard


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that train. `reduce` sums a tensor over all of them, in place."""

    randomness: Randomness
    world_size: int
    reduce: Callable[[Tensor], object] | None


class Step:
    """The noisy mean gradient of one draw. Call `add` for the samples, if there are any, and then `release`."""

    def __init__(
        self,
        budget: Budget,
        bound: float,
        sums: SumBuffer,
        runner: Runner,
        guard: StateGuard,
        ranks: Ranks,
        on_release: Callable[["Step"], None],
    ) -> None:
        self.plan = budget.next_step()
        self.sums, self.runner = sums, runner
        self._budget, self._bound, self._guard, self._ranks, self._on_release = budget, bound, guard, ranks, on_release
        self._settings = settings = budget.settings

        gradient_noise, self.count_noise = self.plan.noise_multiplier, 0.0
        if settings.noisy_counts:
            gradient_noise, self.count_noise = split_noise(self.plan.noise_multiplier)

        # The noise goes in first, so the buffer never holds a sum without it, and needs no zeroing.
        stream = ranks.randomness.stream("noise", budget.steps)
        share = 1 / math.sqrt(ranks.world_size)
        for flat in sums.gradients:
            deviation = share * gradient_noise * bound / self.plan.expected_batch_size
            fill_normal(flat, deviation, stream, secure=settings.secure_noise)
        fill_normal(sums.noisy_counts, share * self.count_noise, stream, secure=settings.secure_noise)
        sums.exact_counts.zero_()
        self._open = True

    def add(self, parts: Iterable[MicroBatchGradients]) -> None:
        """Clip and add the samples of `parts`, a lazy iterator whose forward passes run under the state guard."""
        self._close()
        norms = []
        with self._guard.holding() as held:
            for part in parts:
                self._add(part)
                norms.append(part.squared_norms.sum(1, keepdim=True))
                del part  # frees its activations before the next is made
                self._guard.verify(held)
        if norms:
            self._count(torch.cat(norms))
        self._open = True

    @torch.no_grad()
    def _add(self, part: MicroBatchGradients) -> None:
        self._guard.verify_trainable(part.names, self.sums.parameters)
        weights = clipping_weights(part.squared_norms, self._settings.clipping, self._bound)
        part.add_to(self.sums.totals, weights / self.plan.expected_batch_size)

    def _count(self, squared_norms: Tensor) -> None:
        if self._settings.noisy_counts:
            count_norms(self.sums.noisy_counts, squared_norms, self.sums.center)
        if self._settings.statistics == "exact":
            count_norms(self.sums.exact_counts, squared_norms, self.sums.center)

    def release(self) -> dict[nn.Parameter, Tensor]:
        """Sum over the ranks and account. Returns each trainable parameter's gradient, valid until the next step."""
        self._close()
        self._guard.end_step()
        self.sums.flags[0], self.sums.flags[1] = self.runner.method == "graph", self.runner.mismatched
        if self._ranks.reduce is not None:
            for flat in self.sums.flats:
                self._ranks.reduce(flat)
        self._budget.spend(self.plan)
        self._on_release(self)
        return self.sums.by_parameter()

    def _close(self) -> None:
        """A step that has failed or been released stays closed, so its noise cannot serve twice."""
        if not self._open:
            raise PrivacyError("This private step has already been released, or has failed. Open a new one.")
        self._open = False
