"""Opening a checkpoint without running code from it, whatever classes its hyperparameters hold."""

import pickle
import zlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from zipfile import BadZipFile, ZipFile, is_zipfile

import torch

from lightning_persample.privacy._errors import PrivacyError

# Where a checkpoint that is a folder of shards keeps all but its tensors.
SHARDED_METADATA = "meta.pt"
# What torch's file format names for a tensor. Storage types and dtypes aside, nothing else is imported.
_NEEDED = {
    ("collections", "OrderedDict"),
    ("torch._utils", "_rebuild_parameter"),
    ("torch._utils", "_rebuild_tensor_v2"),
    ("torch._utils", "_rebuild_tensor_v3"),
    ("torch.storage", "UntypedStorage"),
}


class _Unread:
    """Stands for any other class, function or object, and takes whatever the file would do to it."""

    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        pass

    __init__ = __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _NEEDED or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        return type("Unread", (_Unread,), {})


def check_intact(path: Path, *, weights: bool = True) -> None:
    """Compare a checkpoint with the CRCs in it, which `torch.load` ignores. Without `weights`, skip its tensors."""
    if not is_zipfile(path):
        return
    try:
        with ZipFile(path) as archive:
            for member in archive.infolist():
                # torch can be told to write 0 in place of a CRC.
                if member.CRC and (weights or member.filename.endswith(".pkl")):
                    with archive.open(member) as file:
                        while file.read(1 << 20):
                            pass
    except (BadZipFile, zlib.error, NotImplementedError, EOFError) as error:
        raise PrivacyError(f"{path} is damaged: {error}. What was spent is unknown, so use an intact copy.") from error


def read_checkpoint(path: Path) -> Any:
    """Its plain values and tensors. `weights_only=True` would refuse the whole file for one unknown class."""
    check_intact(path)
    reader = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler)
    try:
        with ZipFile(path) as archive:
            # torch.load hands such a file to torch.jit.load, which runs its code.
            if any(name.lower().endswith("/constants.pkl") for name in archive.namelist()):
                raise ValueError("it is a TorchScript program.")
        return torch.load(path, map_location="cpu", pickle_module=reader, weights_only=False, mmap=True)
    except OSError:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise PrivacyError(f"{path} is damaged, or is not a checkpoint: {reason}") from error
