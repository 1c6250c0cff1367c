"""Users' own rules for modules, in Opacus's convention. A rule is recorded on one sample like any other code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor, nn

from lightning_persample import _torch
from lightning_persample.model._index import ModelIndex

if TYPE_CHECKING:
    from lightning_persample.gradients.recording._recorder import Recorder

Sampler = Callable[[Any, list[Any], Tensor], dict[nn.Parameter, Tensor]]
SAMPLERS: dict[type, Sampler] = {}

_Sampler = TypeVar("_Sampler", bound=Sampler)
_REMEDY = "Correct the rule or remove it: no module needs one."


def register_grad_sampler(classes: type[nn.Module] | Sequence[type[nn.Module]]) -> Callable[[_Sampler], _Sampler]:
    """Decorate a function that computes per-sample gradients for modules of exactly these classes.

    It gets `(module, activations, backprops)`: the list of the module's positional inputs, and the gradient of each
    sample's own loss at its output, both batch first. It returns `{parameter: tensor of [B, *shape]}`. No model
    needs one. It is for rules that were written for Opacus 1.3 or later.

    The rule replaces the engine's handling of those parameters inside the module's calls. It is compared with autograd
    on a made-up sample. One that differs by more than 5% is reported, and the step takes the loop.
    """
    chosen = list(classes) if isinstance(classes, (list, tuple)) else [classes]
    for cls in chosen:
        if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
            raise TypeError(f"register_grad_sampler takes a subclass of nn.Module or a list of them, found {cls!r}.")

    def register(sampler: _Sampler) -> _Sampler:
        SAMPLERS.update(dict.fromkeys(chosen, sampler))  # type: ignore[arg-type]
        return sampler

    return register


@contextmanager
def with_samplers(model: nn.Module, recorder: "Recorder", used: dict[Tensor, str]) -> Iterator[None]:
    """Let the rules give their parameters' gradients in this block. `used` gets the rule of each such parameter."""
    with ExitStack() as stack:
        for path, module in ModelIndex.of(model).modules.items() if SAMPLERS else ():
            if type(module) in SAMPLERS:
                calls = _Calls(path, recorder, used)
                stack.enter_context(module.register_forward_pre_hook(calls.before))
                stack.enter_context(module.register_forward_hook(calls.after))
        yield


class _Calls:
    """Within each call the module has views of its parameters, whose gradients the rule's then replace."""

    def __init__(self, path: str, recorder: "Recorder", used: dict[Tensor, str]) -> None:
        self._path, self._recorder, self._used = path, recorder, used
        self._open: list[tuple[ExitStack, dict[Any, Tensor]]] = []

    def before(self, module: nn.Module, inputs: Any) -> None:
        stack, found = ExitStack(), dict[Any, Tensor]()
        self._open.append((stack, found))
        for path, part in module.named_modules(prefix=self._path):
            table = _torch.parameters_of(part)
            for name, parameter in list(table.items()):
                if parameter is not None and (view := parameter.view_as(parameter)).grad_fn is not None:
                    view.register_hook(partial(self._replace, module, f"{path}.{name}".lstrip("."), parameter, found))
                    stack.callback(table.__setitem__, name, parameter)
                    table[name] = view

    def after(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        stack, found = self._open.pop()
        stack.close()
        if not (isinstance(output, Tensor) and output.requires_grad):
            return output
        inputs = [each.detach() if isinstance(each, Tensor) else each for each in inputs]
        output.register_hook(lambda gradient: found.update(SAMPLERS[type(module)](module, inputs, gradient)))
        return output.clone()  # A hook on a tensor that is changed in place may be lost.

    def _replace(self, module: nn.Module, name: str, parameter: Tensor, found: dict[Any, Tensor], usual: Tensor) -> Any:
        if (rows := found.get(parameter)) is None:
            return None
        rule = f"the grad sampler registered for {type(module).__name__}"
        if rows.shape[1:] != parameter.shape:
            cause = f"{rule} returned shape {list(rows.shape)} for '{name}', and not one gradient for each row"
            self._recorder.give_up(cause, _REMEDY, escaped=False, line=False)
            return None
        gradient = rows.sum(0).to(usual.dtype)
        with _torch.without_dispatch_modes(), _torch.without_function_modes():
            differs = bool((gradient - usual).float().norm() > 0.05 * usual.float().norm() + 1e-12)
        if differs:
            self._recorder.give_up(f"the gradient of '{name}' differs under {rule}", _REMEDY, escaped=False, line=False)
        self._used[parameter] = rule
        return gradient
