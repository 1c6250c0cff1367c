"""Finding the checkpoint to resume, and saving one without risking the one before."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_persample._files import replacing

from ._errors import ConfigError
from ._place import CHECKPOINTS, check_path


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a local checkpoint beside its place, then renames it.

    Lightning drafts it in the temporary folder. From another file system that is a copy, which first empties the old
    checkpoint.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        # Through memory, as torch.save turns a full disk or a Ctrl-C into an error about positions in its archive.
        content = io.BytesIO()
        torch.save(checkpoint, content)
        with replacing(Path(path).expanduser()) as file:
            file.write(content.getbuffer())


def find_checkpoint(resume: Any, start: Path) -> Path | None:
    """The file that ``resume`` names, for a command given in the directory ``start``."""
    if resume is None:
        return None
    path = start / Path(str(resume)).expanduser()
    check_path("resume", path)
    if path.is_dir():
        path = path / CHECKPOINTS / "last.ckpt"
    if not path.is_file():
        raise ConfigError(f"resume={resume}: there is no checkpoint at {path}.")
    if not zipfile.is_zipfile(path):
        raise ConfigError(f"resume={resume}: {path} is not a checkpoint, or was cut short.")
    return path


def run_folder_of(checkpoint: Path | None) -> Path | None:
    return checkpoint.parent.parent if checkpoint is not None and checkpoint.parent.name == CHECKPOINTS else None
