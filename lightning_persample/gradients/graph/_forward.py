"""Running the user's forward pass so that the graph method can read it."""

import sys
import threading
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from lightning_persample import _torch
from lightning_persample.gradients._objective import Objective
from lightning_persample.gradients.graph._grad_samplers import SAMPLERS, Call
from lightning_persample.model._index import ModelIndex


def uncompiled() -> AbstractContextManager[Any]:
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def plain_operations(index: ModelIndex) -> Iterator[None]:
    """No compiled regions and no fused recurrent kernels: both hide the operations that rules are for."""
    with ExitStack() as stack:
        stack.enter_context(uncompiled())
        fused = stack.enter_context(ExitStack())

        def unfuse(*_: Any) -> None:
            backends: tuple[Any, ...] = (torch.backends.mkldnn, torch.backends.cudnn)
            for backend in backends:
                fused.callback(setattr, backend, "enabled", backend.enabled)
                backend.enabled = False

        for module in index.recurrent:
            stack.enter_context(module.register_forward_pre_hook(unfuse))
            stack.enter_context(module.register_forward_hook(lambda *_: fused.close()))
        yield


@dataclass
class Forward:
    """A forward pass over `count` samples."""

    loss: Tensor | None
    count: int
    parameters: dict[str, nn.Parameter]
    index: ModelIndex
    calls: list[Call]
    features: set[Hashable]  # What tells this kind of pass from others, apart from its graph.


class _Preparation(TorchFunctionMode):
    """Notes the torch functions that run before anything trainable does.

    Mixing the inputs leaves no mark on the graph, so this is how a branch that mixes only some batches gets noticed.
    It steps aside at the first trainable module, and so costs the model's own operations nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self.names: set[Hashable] = set()
        self._noting = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._noting and isinstance(result, Tensor):
            self._noting = not result.requires_grad
            self.names.add(("function", getattr(func, "__name__", "")))
        return result

    @contextmanager
    def until_the_model(self) -> Iterator[None]:
        thread = threading.get_ident()
        with ExitStack() as stack:

            def step_aside(module: nn.Module, _: Any) -> None:
                trainable = any(p is not None and p.requires_grad for p in _torch.parameters_of(module).values())
                on_top = threading.get_ident() == thread and _torch.innermost_function_mode() is self
                if trainable and on_top:
                    stack.close()

            stack.enter_context(self)
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(step_aside))
            yield


@contextmanager
def _recording(index: ModelIndex, calls: list[Call]) -> Iterator[None]:
    starts: list[int] = []

    def after(path: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        start = starts.pop()
        if not isinstance(output, Tensor) or output.grad_fn is None:
            return output
        # A later in-place change to a view would take its node out of the graph.
        output = output.clone() if _torch.is_view(output) else output
        edge = get_gradient_edge(output)
        nodes = range(start, _torch.next_node_number())
        calls.append(Call(path, module, list(inputs), (edge.node, edge.output_nr), nodes))
        return output

    with ExitStack() as stack:
        for path, module in index.modules.items() if SAMPLERS else ():
            if type(module) not in SAMPLERS:
                continue
            stack.enter_context(module.register_forward_pre_hook(lambda *_: starts.append(_torch.next_node_number())))
            stack.enter_context(module.register_forward_hook(partial(after, path)))
        yield


def run_forward(objective: Objective, index: ModelIndex, batch: Any, count: int, *, watched: bool = False) -> Forward:
    """`watched` says that the caller notices new operations by itself."""
    calls: list[Call] = []
    preparation = _Preparation()
    noting = nullcontext() if watched else preparation.until_the_model()
    with torch.enable_grad(), plain_operations(index), _recording(index, calls), noting:
        loss = objective.evaluate(batch, count)
    features = {*preparation.names, ("modes", tuple(index.modes)), ("loss", None if loss is None else loss.ndim)}
    return Forward(loss, count, objective.trainable(), index, calls, features)
