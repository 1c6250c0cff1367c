"""The Hydra app: one job, or a sweep of them."""

import math
import os
import sys
from typing import Any


def main() -> None:
    """Run the command on ``sys.argv``. Exits with status 1 if any job failed."""
    import hydra

    from ._sweep import SweepStart, report_sweep

    # As under `python -m`, so that a `_target_` can name a module in the current directory.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    SweepStart.folder = None
    try:
        hydra.main("pkg://lightning_persample.conf", "config", version_base="1.3")(_task)()
    finally:
        # Hydra's own end-of-sweep hook is skipped after an interrupt, and the jobs so far have still spent privacy.
        succeeded = SweepStart.folder is None or report_sweep(SweepStart.folder)
    if not succeeded:
        sys.exit(1)


def _task(config: Any) -> float:
    """Returns the job's metric for a sweeper. NaN stands for a failure, since an exception would end the sweep."""
    from ._job import run_job
    from ._place import Place

    place = Place.current()
    summary = run_job(config, place)
    if summary["status"] != "finished" and place.sweep is None:
        sys.exit(1)
    value = summary.get(summary["metric"])
    return math.nan if value is None else value
