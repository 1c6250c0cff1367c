"""What a trace can find, and where in the user's code."""

import sys
from dataclasses import dataclass
from enum import Enum, auto
from types import FrameType

# Frames of these packages are plumbing between the user's code and an operation.
_PLUMBING = ("torch", "lightning", "lightning_utilities", "pytorch_lightning", "numpy", "contextlib", "functools")
_OURS = __name__.partition(".")[0]


class Kind(Enum):
    """From harmless to worst."""

    SUM = auto()  # A plain sum or mean over the batch.
    PADDING = auto()  # A branch on which positions are padding.
    RARE_BRANCH = auto()  # A test of the whole batch, with the outcome that says nothing about each sample.
    FUNCTION_OF_SUMS = auto()
    UNDECIDED = auto()
    SHARED_DRAW = auto()
    STATISTIC = auto()  # Something computed from several samples comes back to each.
    MIX = auto()  # Samples meet directly.


@dataclass(frozen=True)
class Finding:
    """Something that happened to the samples' data on its way to the loss."""

    kind: Kind
    operation: str
    place: str
    with_gradient: bool = False

    def __str__(self) -> str:
        return f"{self.operation} at {self.place}"


def package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def calling_frames() -> list[FrameType]:
    """The frames outside torch, Lightning and this package, innermost first, as far out as the call of the loss."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not (package_of(frame) == _OURS and frame.f_code.co_name in ("evaluate", "collate")):
        recipe = frame.f_globals.get("__name__", "").startswith(f"{_OURS}.recipes")
        if recipe or package_of(frame) not in (*_PLUMBING, _OURS):
            frames.append(frame)
        frame = frame.f_back
    return frames


def calling_place() -> str:
    """The file and line that is running. Inside an installed library, the user's own line that led there too."""
    frames = calling_frames()
    own = next((frame for frame in frames if "-packages" not in frame.f_code.co_filename), None)
    places = [f"{frame.f_code.co_filename}:{frame.f_lineno}" for frame in (*frames[:1], own) if frame is not None]
    return ", called from ".join(dict.fromkeys(places)) or "a call from torch itself"
