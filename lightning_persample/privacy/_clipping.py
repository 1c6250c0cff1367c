"""The ways to hold each sample's gradient to the bound. A new mode is one more subclass of `Clipper`, in this file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from lightning_persample.privacy._errors import refuse, some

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

    def over(self, names: Sequence[str]) -> "Clipper":
        """The clipper for squared norms whose columns are the parameters of these names."""
        return self

    def problems(self, names: Sequence[str], trainable: Sequence[str]) -> list[str]:
        """Why it does not fit a model with parameters of these `names`."""
        return []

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


@dataclass(frozen=True)
class PerLayer(Clipper, name="per_layer"):
    """Clips each layer's gradient to its share of `bound²` (McMahan et al., arXiv 1710.06963).

    `layers` pairs the path of a parameter or module with its relative bound. A parameter belongs to the longest path
    that holds it, and a path's parameters are clipped together. Without `layers`, each parameter has an equal share.

    >>> clipper = PerLayer(5.0, layers=(("body", 3.0), ("head.bias", 4.0)))
    >>> clipper.over(["body.weight", "body.bias", "head.bias"]).weights(torch.tensor([[11.0, 25.0, 9.0]]))
    tensor([[0.5000, 0.5000, 1.0000]])
    """

    layers: tuple[tuple[str, float], ...] = ()
    names: tuple[str, ...] = ()

    description = "clipped per layer, to a total L2 norm of {:g}"
    by_parameter = True

    def over(self, names: Sequence[str]) -> Clipper:
        return replace(self, names=tuple(names)) if self.layers else self

    def problems(self, names: Sequence[str], trainable: Sequence[str]) -> list[str]:
        paths = [path for path, _ in self.layers]
        used = {_path_of(name, paths) for name in names}
        unused = [path for path in paths if path not in used]
        unbounded = [name for name in trainable if _path_of(name, paths) is None] if paths else []
        found = {
            f"max_grad_norm has a bound for {some(unused)}, which applies to no parameter. Use names from "
            f"named_parameters(), such as {some(names)}, or the paths of their modules.": unused,
            f"max_grad_norm has no bound for the trainable {some(unbounded)}. Add one for each, or for a module that "
            "holds them. The path '' holds all that no other path does.": unbounded,
        }
        return [problem for problem, cases in found.items() if cases]

    def scale(self, squared_norms: Tensor) -> Tensor:
        if not self.layers:
            return (self.bound / math.sqrt(squared_norms.shape[1]) / squared_norms.sqrt()).clamp_(max=1)
        layer_of, shares = _columns(self.layers, self.names, squared_norms.device, squared_norms.dtype)
        norms = squared_norms.new_zeros(len(squared_norms), len(shares)).index_add_(1, layer_of, squared_norms).sqrt_()
        return (self.bound * shares / norms).clamp_(max=1)[:, layer_of]


def _path_of(name: str, paths: Sequence[str]) -> str | None:
    return max((path for path in paths if not path or f"{name}.".startswith(f"{path}.")), key=len, default=None)


@lru_cache(maxsize=8)
def _columns(
    layers: tuple[tuple[str, float], ...], names: tuple[str, ...], device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The layer of each named parameter, and each layer's share of the bound."""
    paths, bounds = zip(*layers, strict=True)
    found = [_path_of(name, paths) for name in names]
    if None in found:  # It was thawed after the model was checked.
        refuse(PerLayer(1.0, layers).problems([*names, *paths], names))
    shares = [bound / math.hypot(*bounds) for bound in bounds]
    return torch.tensor([paths.index(path) for path in found], device=device), torch.tensor(
        shares, device=device, dtype=dtype
    )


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
