"""The budget that a job draws on."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from lightning_persample import PrivacyBudget
from lightning_persample.privacy.study._file import BudgetSpent

from ._errors import ConfigError, blaming
from ._place import Place

_FROM_THE_BUDGET = ("target_epsilon", "delta")


def budget_of(config: DictConfig, start: Path) -> PrivacyBudget | None:
    """The budget in `privacy.budget`: the path of its file, or a `_target_` that makes it."""
    from hydra.utils import instantiate

    with blaming("privacy.budget"):
        node = config.get("privacy")
        given = node.get("budget") if isinstance(node, DictConfig) else None
        if given is None:
            return None
        if not isinstance(given, DictConfig):
            return PrivacyBudget.open(start / Path(str(given)).expanduser())
        if not isinstance(made := instantiate(given, _convert_="all"), PrivacyBudget):
            raise ConfigError(f"privacy.budget must be the path of a budget's file, got {given}.")
        return made


def budget_arguments(config: DictConfig, place: Place) -> dict[str, Any]:
    """A share takes the place of the target and the delta that the config has by default."""
    if (budget := budget_of(config, place.start)) is None:
        return {}
    typed = {override.partition("=")[0].lstrip("+") for override in place.overrides}
    return {"budget": budget} | {name: None for name in _FROM_THE_BUDGET if f"privacy.{name}" not in typed}


def stop_if_spent(config: DictConfig, place: Place) -> None:
    """Ends a sweep before the first job that does not fit. A resumed job has its share already."""
    if place.sweep is None or config.get("resume") is not None or (budget := budget_of(config, place.start)) is None:
        return
    with blaming("privacy"):
        shares = [config.privacy.get(name) for name in ("share", "validation_share")]
    needed = sum(share for share in shares if isinstance(share, int | float))
    if budget.remaining < round(needed, 12):
        raise BudgetSpent(
            f"The sweep stops here: job {place.job} needs a share of {needed:.4g}, but only {budget.remaining:.4g} of "
            f"the budget in {budget.path} is left."
        )
