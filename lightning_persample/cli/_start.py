"""What the command does before Hydra writes to a folder, and after its last job."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from ._errors import blaming, exiting_on_mistakes
from ._folder import check_run_folder, check_sweep_folder, locked
from ._pages import write_pages
from ._sweep import FILE_NAME, report_sweep

# Hydra builds the callback, so this is how the command reaches it.
_at_the_end = ExitStack()


@contextmanager
def command_scope() -> Iterator[None]:
    """Reports a sweep and unlocks the folder, however the command ends. Hydra skips its last hooks after a stop."""
    with _at_the_end:
        yield


class ClaimFolder(Callback):
    """Takes the command's folder, or exits. Hydra would turn an error of any other kind into a warning."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        key = "hydra.run.dir"
        with exiting_on_mistakes(), blaming(key):
            HydraConfig.instance().set_config(config)  # the folder's name may use ${hydra:...}
            folder = Path(os.path.abspath(str(config.hydra.run.dir)))
            _at_the_end.enter_context(locked(key, folder))
            check_run_folder(key, folder, config, Path.cwd())

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        key = "hydra.sweep.dir"
        with exiting_on_mistakes(), blaming(key):
            folder = Path(os.path.abspath(str(config.hydra.sweep.dir)))
            _at_the_end.enter_context(locked(key, folder))
            check_sweep_folder(folder, config)

        @_at_the_end.push
        def report(stop: type[BaseException] | None, *_: Any) -> None:
            with exiting_on_mistakes():
                finished = report_sweep(folder)
                if (folder / FILE_NAME).exists():
                    write_pages(folder)
                if not finished and stop is None:
                    sys.exit(1)
