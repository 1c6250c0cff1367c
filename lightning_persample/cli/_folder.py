"""Claiming a run's folder, so that no run writes over another's checkpoint or record of spending."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from lightning.pytorch.plugins.environments import SLURMEnvironment
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from . import _summary, _sweep
from ._checkpoints import find_checkpoint
from ._errors import ConfigError
from ._place import CHECKPOINTS, Place, check_path, keeps_the_records

LOCK_NAME = ".lock"


@contextmanager
def locked(key: str, folder: Path) -> Iterator[None]:
    """Creates ``folder``, which the config names at ``key``, and keeps other commands out of it.

    The operating system holds the lock, so it ends with a killed process.
    """
    check_path(key, folder)
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if keeps_the_records():
                stack.enter_context(FileLock(folder / LOCK_NAME, timeout=0, is_singleton=True))
        except Timeout as error:
            raise ConfigError(
                f"{folder} is in use by another command. Wait for it to end, or choose another {key}."
            ) from error
        except OSError as error:
            fault = "a file has that name" if isinstance(error, FileExistsError) else error.strerror
            raise ConfigError(f"{key}: cannot use {folder} as a folder: {fault}.") from error
        yield


def check_run_folder(key: str, folder: Path, config: DictConfig, start: Path) -> None:
    """Refuses a folder in which a run has trained, unless this run resumes that one."""
    if not keeps_the_records() or not (_summary.has_trained(folder) or any(folder.glob(f"{CHECKPOINTS}/*.ckpt"))):
        return
    if (sweep := _sweep.sweep_around(folder.resolve())) is not None and _sweep.read_selection(sweep) is not None:
        raise ConfigError(f"{folder} holds the winner of a private search, whose cost is final. Choose another {key}.")
    checkpoint = find_checkpoint(config.get("resume"), start)
    if checkpoint is None:
        # When SLURM requeues a job, Lightning resumes it by itself.
        resumed = SLURMEnvironment.detect() and any(folder.glob("hpc_ckpt_*"))
    else:
        own = [folder]
        with suppress(OmegaConfBaseException):  # the default is inside the folder, and has no value until a job starts
            own.append(start / str(OmegaConf.select(config, "callbacks.checkpoint.dirpath", default=folder)))
        resumed = any(checkpoint.resolve().is_relative_to(place.resolve()) for place in own)
    if not resumed:
        raise ConfigError(
            f"{folder} holds an earlier run, whose checkpoint and record of spending this one would replace. "
            f"Choose another {key}, or go on with that run by adding resume={_summary.shown(folder)}."
        )


def check_job_is_new(place: Place) -> None:
    """Refuses the folder of a job that has been deleted, as the sweep's file is then its only record."""
    if place.sweep is None or _summary.has_trained(place.folder):
        return
    for name, job in _sweep.reported_jobs(place.sweep).items():
        if (place.sweep / name).resolve() == place.folder.resolve() and _summary.all_steps(job).steps:
            raise ConfigError(
                f"{place.folder} was the folder of an earlier job, whose record of spending this one would replace. "
                "Choose another hydra.sweep.dir or hydra.sweep.subdir."
            )


def check_sweep_folder(folder: Path, config: DictConfig) -> None:
    """Refuses a second sweep whose jobs would be numbered from 0 again. Others are checked job by job."""
    if _sweep.read_selection(folder) is not None:
        raise ConfigError(f"{folder} holds the record of a private search. Choose another hydra.sweep.dir.")
    names = OmegaConf.to_container(config.hydra.sweep, resolve=False)
    numbered = isinstance(names, dict) and names["subdir"] == "${hydra.job.num}"
    overrides = OmegaConf.to_container(config.hydra.overrides.task, resolve=False) or ()
    resumes = any(_sweep.override_key(str(item)) == "resume" for item in overrides)
    if numbered and not resumes and any(_summary.all_steps(job).steps for job in _sweep.recorded_jobs(folder)):
        raise ConfigError(
            f"{folder} holds an earlier sweep, whose checkpoints and record of spending this one would replace. "
            "Choose another hydra.sweep.dir, or give the new jobs other folders with hydra.sweep.subdir."
        )
