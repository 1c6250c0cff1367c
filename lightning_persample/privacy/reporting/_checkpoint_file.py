"""Opening a checkpoint without running code from it, whatever classes its hyperparameters hold."""

import pickle
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from zipfile import ZipFile

import torch

from lightning_persample.privacy._errors import PrivacyError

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


def read_checkpoint(path: Path) -> Any:
    """Its plain values and tensors. `weights_only=True` would refuse the whole file for one unknown class."""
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
