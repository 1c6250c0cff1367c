"""The Hydra app: one job, or a sweep of them. ``plan``, ``budget`` and ``report`` go elsewhere."""

import math
import os
import sys
from typing import Any


def main() -> None:
    """Run the command on ``sys.argv``. Exits with a status other than 0 if any job failed or was stopped."""
    import hydra

    from . import _privacy_commands
    from ._errors import exiting_on_mistakes
    from ._search import register_sweeper
    from ._signals import INTERRUPTED, exiting_on_sigterm
    from ._start import command_scope

    # As under `python -m`, so that a `_target_` can name a module in the current directory.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        if sys.argv[1:] and sys.argv[1] in _privacy_commands.COMMANDS:
            with exiting_on_mistakes():
                return _privacy_commands.run(sys.argv[1], sys.argv[2:])
        register_sweeper()
        with exiting_on_sigterm(), command_scope():
            hydra.main("pkg://lightning_persample.conf", "config", version_base="1.3")(_task)()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _task(config: Any) -> float:
    """Returns the job's metric for a sweeper. A failure is not raised, since that would end the sweep."""
    from hydra.core.hydra_config import HydraConfig

    from ._errors import exiting_on_mistakes
    from ._job import run_job
    from ._place import Place
    from ._study import stop_if_spent

    place, sweeper = Place.current(), HydraConfig.get().sweeper
    with exiting_on_mistakes():
        stop_if_spent(config, place)
        summary = run_job(config, place)
    if summary["status"] != "finished" and place.sweep is None:
        sys.exit(1)
    if summary["status"] == "finished" and (value := summary.get(summary["metric"])) is not None:
        return value
    if place.sweep is not None and "optuna" in sweeper._target_:  # which stops at NaN, so it gets the worst score
        return -math.inf if "maximize" in str(sweeper.direction) else math.inf
    return math.nan
