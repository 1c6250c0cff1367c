"""Where a job stands: its folder and, in a sweep, its number."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from lightning.pytorch.utilities import rank_zero_only
from omegaconf import OmegaConf

from ._errors import ConfigError

CHECKPOINTS = "checkpoints"


def keeps_the_records() -> bool:
    """Whether this is the first rank. Several ranks run the command under torchrun or srun, or on several nodes."""
    return vars(rank_zero_only)["rank"] == 0 and os.environ.get("NODE_RANK", "0") == "0"


def check_path(key: str, path: Path) -> None:
    if "::" in str(path):
        raise ConfigError(f"{key}: Lightning reads the '::' in {path} as a chain of URLs. Choose a path without it.")


@dataclass(frozen=True)
class Place:
    folder: Path
    start: Path  # the directory in which the command was given
    overrides: tuple[str, ...]
    sweep: Path | None
    job: int | None

    @classmethod
    def current(cls) -> Place:
        hydra = HydraConfig.get()
        swept, start = hydra.mode == RunMode.MULTIRUN, Path(hydra.runtime.cwd)
        return cls(
            folder=Path(hydra.runtime.output_dir),
            start=start,
            # Unresolved, so that what an override reads from the environment is not saved.
            overrides=tuple(map(str, OmegaConf.to_container(hydra.overrides.task, resolve=False) or ())),
            sweep=start / hydra.sweep.dir if swept else None,
            job=int(hydra.job.num) if swept else None,
        )
