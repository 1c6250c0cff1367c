"""What the engine raises, and how it points to the user's code."""

import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

_NOT_THE_USERS = tuple(str(Path(file).parent) for file in (torch.__file__, Path(__file__).parent))
_PYTHON = sysconfig.get_path("stdlib")


class SamplesMixError(RuntimeError):
    """The samples of a batch affect each other, so the batch does not hold their own gradients."""


class MethodError(RuntimeError):
    """The method that was asked for cannot give these gradients."""


class Obstacle(NamedTuple):
    """Why a step cannot be replayed, and what would change that."""

    cause: str
    remedy: str


OUR_LIMIT = "Your code is not at fault: this is a limit of lightning-persample, and worth reporting."


def users_line(error: BaseException | None = None) -> str:
    """For a message: the innermost line outside torch and this package, of the error or else of the present call."""
    frames: Iterable[traceback.FrameSummary]
    frames = traceback.extract_tb(error.__traceback__) if error else traceback.extract_stack()
    for frame in reversed(list(frames)):
        library = frame.filename.startswith(_PYTHON) and "site-packages" not in frame.filename
        if not (library or frame.filename.startswith(_NOT_THE_USERS) or "/numpy/" in frame.filename):
            return f"{frame.filename}:{frame.lineno}"
    return "an unknown line"
