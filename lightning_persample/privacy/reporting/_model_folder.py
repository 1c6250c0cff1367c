"""The ledger in a Hugging Face folder of weights. It names their files by hash, so it vouches for no others."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning_persample._files import write_text
from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy.accounting._ledger import check_version, reading_ledger

RECORD = "privacy.json"
_VERSION = 1
_WEIGHTS = ("*.safetensors", "*model*.bin")


def weight_files(folder: Path) -> dict[Path, int]:
    """Each with the time at which it was last written."""
    return {path: path.stat().st_mtime_ns for pattern in _WEIGHTS for path in sorted(folder.glob(pattern))}


def digests(paths: Iterable[Path]) -> dict[str, str]:
    found = {}
    for path in paths:
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        found[path.name] = digest.hexdigest()
    return found


def write_record(folder: Path, record: dict[str, Any]) -> None:
    write_text(folder / RECORD, json.dumps({"version": _VERSION, **record}) + "\n")


def read_record(folder: Path) -> dict[str, Any]:
    """It has the state under `privacy`, the hashes under `files`, and for a checkpoint the name of its journal."""
    path = folder / RECORD
    if not path.exists():
        raise PrivacyError(
            f"{folder} has no privacy ledger ({RECORD}), so what its training spent is unknown. A private Trainer "
            "writes one in each checkpoint and in trainer.save_model(folder). If the weights come from public data, "
            "load them with from_pretrained, and train without resume_from_checkpoint."
        )
    with reading_ledger(path):
        record = json.loads(path.read_text(encoding="utf-8"))
        check_version(record, _VERSION)
        files, _ = dict(record["files"]), record["privacy"]
    if others := [name for name, digest in digests(weight_files(folder)).items() if files.get(name) != digest]:
        raise PrivacyError(
            f"The ledger in {folder} was not saved with {', '.join(others)}, so what the training of those weights "
            "spent is unknown. They are damaged, or come from another run. Save each model in a folder of its own."
        )
    return record
