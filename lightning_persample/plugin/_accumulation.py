"""Whether the batches that share a draw can be told apart. If not, one call of the step serves them all."""

import operator
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from lightning.pytorch import Trainer

_BETWEEN_BATCHES = ("on_train_batch_start", "on_train_batch_end", "on_before_backward", "on_after_backward")
_KNOWN_PACKAGES = ("lightning", "pytorch_lightning", "lightning_persample")


class _Used(BaseException):
    """Not an Exception, so that the step's own handlers let it through."""


def _use(index: Any, *_: Any) -> NoReturn:
    object.__getattribute__(index, "on_use")()
    raise _Used


_OPERATORS = [name.strip("_") for name in dir(operator) if name.endswith("__") and callable(getattr(int, name, None))]
_USES = (*_OPERATORS, "divmod", "int", "float", "bool", "hash", "round", "repr", "str", "format", "getattribute")
_Untouchable = type("int", (), {f"__{side}{name}__": _use for name in _USES for side in ("", "r")})


class Accumulation:
    """Batches differ only if ``training_step`` uses its ``batch_idx``, or a hook of the user's runs between them."""

    def __init__(self, trainer: Trainer, *, takes_index: bool) -> None:
        self._takes_index = takes_index
        owners = trainer.lightning_module, *vars(trainer)["callbacks"]
        hooks = (getattr(owner, name) for owner in owners for name in _BETWEEN_BATCHES)
        self.alike = all(str(getattr(hook, "__module__", "")).partition(".")[0] in _KNOWN_PACKAGES for hook in hooks)
        self.index: Any = None
        """What stands in for ``batch_idx``, while it is being watched."""

    def watch(self, call: Callable[[], bool]) -> bool:
        """Make a call on a made-up sample, and return whether the batches are still alike.

        The call says whether all samples take its path. If not, another might use an index that it leaves alone.
        """
        if not self._takes_index:
            call()
            return True
        self.index, self.alike = _Untouchable(), False
        kept, uses = weakref.ref(self.index), list[None]()
        self.index.on_use = partial(uses.append, None)
        try:
            with suppress(_Used):
                one_path = call()
                self.index = None
                self.alike = one_path and not uses and kept() is None
        finally:
            self.index = None
        if not self.alike:
            call()
        return self.alike
