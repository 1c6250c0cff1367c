"""What the optimizer learns from Lightning's closure in a private step: the gradient, and not the loss."""

from collections.abc import Callable
from typing import Any, NoReturn

from lightning_persample.privacy._errors import PrivacyError


def step_without_loss(
    step: Callable[..., Any], optimizer: Any, closure: Callable[[], Any], *args: Any, **kw: Any
) -> Any:
    """Call a strategy's ``optimizer_step`` with a closure whose result can be passed on, but not used."""

    def blind() -> _Withheld:
        closure()
        return _Withheld(type(optimizer).__name__)

    return step(optimizer, blind, *args, **kw)


class _Withheld:
    def __init__(self, optimizer: str) -> None:
        self._optimizer = optimizer

    def _refuse(self, *args: Any) -> NoReturn:
        raise PrivacyError(
            f"The optimizer {self._optimizer} uses the value of the loss, which has no noise. "
            "Use an optimizer that needs only gradients, such as SGD or Adam."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        found = [value for value in args if isinstance(value, cls)]
        (found[0] if found else cls("in use"))._refuse()

    __float__ = __bool__ = __neg__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = __pow__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
