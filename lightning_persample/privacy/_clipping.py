"""The ways to hold each sample's gradient to the bound. A new mode is one more subclass of `Clipper`, in this file."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from lightning_persample.privacy._histogram import Window
    from lightning_persample.privacy._settings import PrivacySettings

CLIPPERS: dict[str, type["Clipper"]] = {}
"""Each mode by the name that `clipping=` takes."""


@dataclass(frozen=True)
class Clipper:
    """Weighs each sample's gradient so that its L2 norm is at most `bound`, which is then the sum's sensitivity."""

    bound: float

    description: ClassVar[str]
    """Completes the report's "Each sample's gradient was ...", with a field for the bound."""
    by_parameter: ClassVar[bool] = False
    """Whether each parameter's norm must be exact on its own, and not only their total."""
    adapts: ClassVar[bool] = False
    """Whether `after` moves the bound. The noisy counts of norms are then released at every step."""

    def __init_subclass__(cls, *, name: str) -> None:
        CLIPPERS[name] = cls

    def scale(self, squared_norms: Tensor) -> Tensor:
        """From squared norms `[B, parameters]` to factors `[B]` or `[B, parameters]`, each from its own row alone."""
        raise NotImplementedError

    def after(self, window: "Window", settings: "PrivacySettings") -> "Clipper":
        """The next step's clipper, given the noisy counts of norms so far."""
        return self

    def weights(self, squared_norms: Tensor) -> Tensor:
        """The factors of `scale`, with zero throughout for a sample whose norm is not finite."""
        factors, finite = self.scale(squared_norms), squared_norms.sum(1) < math.inf
        return torch.where(finite if factors.ndim == 1 else finite[:, None], factors, 0)


class Flat(Clipper, name="flat"):
    """Shortens a gradient that is longer than the bound (Abadi et al., arXiv 1607.00133).

    >>> Flat(bound=1.0).weights(torch.tensor([[9.0, 16.0], [0.25, 0.0]]))
    tensor([0.2000, 1.0000])
    """

    description = "clipped to an L2 norm of {:g}"

    def scale(self, squared_norms: Tensor) -> Tensor:
        return (self.bound / squared_norms.sum(1).sqrt()).clamp_(max=1)


class PerLayer(Clipper, name="per_layer"):
    """Clips each parameter's gradient to an equal share of `bound²` (McMahan et al., arXiv 1710.06963)."""

    description = "clipped per layer, to a total L2 norm of {:g}"
    by_parameter = True

    def scale(self, squared_norms: Tensor) -> Tensor:
        return (self.bound / math.sqrt(squared_norms.shape[1]) / squared_norms.sqrt()).clamp_(max=1)


class Automatic(Clipper, name="automatic"):
    """Brings every gradient to nearly the bound, a short one too (Bu et al., arXiv 2206.07136)."""

    description = "rescaled by automatic clipping to an L2 norm under {:g}"
    stability = 0.01

    def scale(self, squared_norms: Tensor) -> Tensor:
        return self.bound / (squared_norms.sum(1).sqrt() + self.stability * self.bound)


class Adaptive(Flat, name="adaptive"):
    """Flat clipping whose bound follows a quantile of earlier norms (after Andrew et al., arXiv 1905.03871)."""

    description = "clipped to an adaptive L2 bound that followed earlier noisy counts and ended at {:.3g}"
    adapts = True

    def after(self, window: "Window", settings: "PrivacySettings") -> Clipper:
        quantile = window.statistics(self.bound).quantile(settings.clipping_quantile)
        most = 2 ** window.trust()
        return replace(self, bound=min(max(quantile, self.bound / most), self.bound * most))
