"""A study's account in a W&B run."""

from contextlib import suppress
from functools import partial
from typing import Any

from lightning_persample.tracking._keys import STUDY


def log_budget(budget: Any, run: Any) -> None:
    """Put a `PrivacyBudget`'s page and total into a W&B run's summary, with a bar chart of what was spent on what.

    Later releases through `budget` are added for as long as the run is open. A fit under a budget calls this itself.

    Args:
        run: What `wandb.init()` returns, or a `WandbLogger`.
    """
    budget.watch("wandb", partial(_write, getattr(run, "experiment", run)))


def _write(run: Any, report: Any) -> None:
    import wandb

    figures = {name: getattr(report, name) for name in ("epsilon", "delta", "unit", "spent", "remaining")}
    rows = [[f"{number}. {release.name}", release.share] for number, release in enumerate(report.releases, 1)]
    with suppress(wandb.errors.UsageError):  # The run has finished.
        table = wandb.Table(columns=["release", "share"], data=[*rows, ["not spent", report.remaining]])
        run.log({STUDY + "shares": wandb.plot.bar(table, "release", "share", title="Shares of the privacy budget")})
        run.summary.update({STUDY + name: value for name, value in (figures | {"report": report.markdown()}).items()})
