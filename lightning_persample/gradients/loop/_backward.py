"""One ordinary backward pass, which leaves no `.grad` changed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import has_torch_function

from lightning_persample import _torch
from lightning_persample.gradients._autograd import has_custom_function, leaf_of, nodes_behind
from lightning_persample.gradients._errors import MethodError
from lightning_persample.model._stand_in import StandIn

T = TypeVar("T")


def gradient_of(
    loss: Tensor | None, parameters: dict[str, nn.Parameter], scale: float = 1.0, *, keep: bool = True
) -> dict[str, Tensor]:
    """`scale` times the gradient of a loss, for the parameters that it uses.

    `keep` keeps the graph, a part of which may be older than this call, and so serve every sample.
    """
    if loss is None:
        return {}
    found: Any
    graph, ends = nodes_behind(loss), (loss, *parameters.values())
    with _with_sound_norm_kernels(loss, graph):
        if has_custom_function(graph):
            # A custom Function may run a backward pass of its own, as reentrant checkpointing does, and the
            # parameters inside it are then reached only through `.grad`.
            with _grads_put_aside(parameters, graph):
                torch.autograd.backward(loss, _seed(loss, scale), retain_graph=keep)
                found = [parameter.grad for parameter in parameters.values()]
        elif has_torch_function(ends) or not keep:  # Edges in place of tensors keep a TorchFunctionMode on.
            edges: list[Any] = list(map(get_gradient_edge, ends))
            found = torch.autograd.grad(edges[0], edges[1:], _seed(loss, scale), retain_graph=keep, allow_unused=True)
        else:
            found = _torch.gradients_of(loss, _seed(loss, scale), ends[1:])
    return {
        name: grad.to_dense() if grad.is_sparse else grad
        for name, grad in zip(parameters, found, strict=True)
        if grad is not None
    }


def map_gradient(
    loss: Tensor | None,
    parameters: dict[str, nn.Parameter],
    function: Callable[[str, Tensor], T],
    scale: float = 1.0,
    *,
    keep: bool = True,
) -> dict[str, T]:
    """`function(name, gradient)` for each parameter that the loss uses. A sharded model's are never held together."""
    if loss is None or not streams(parameters):
        gradients = gradient_of(loss, parameters, scale, keep=keep)
        return {name: function(name, gradients.pop(name)) for name in list(gradients)}
    results: dict[str, T] = {}

    def take(name: str, parameter: Any) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        if name in results:
            raise MethodError(
                f"The gradient of the sharded parameter '{name}' comes in parts, as when reentrant activation "
                "checkpointing covers one of several uses, so it cannot be clipped. Pass use_reentrant=False."
            )
        results[name] = function(name, gradient.to_dense())

    graph = nodes_behind(loss)
    with ExitStack() as stack:
        stack.enter_context(_with_sound_norm_kernels(loss, graph))
        stack.enter_context(_grads_put_aside(parameters, graph))
        for name, parameter in parameters.items():
            stack.enter_context(parameter.register_post_accumulate_grad_hook(partial(take, name)))
        torch.autograd.backward(loss, _seed(loss, scale), retain_graph=keep)
    return results


def streams(parameters: dict[str, nn.Parameter]) -> bool:
    """Whether some of these are sharded, so that their gradients must not be held together."""
    return any(isinstance(parameter, StandIn) for parameter in parameters.values())


def _seed(loss: Tensor, scale: float) -> Tensor:
    return torch.full((), scale, dtype=loss.dtype, device=loss.device)


@contextmanager
def _grads_put_aside(parameters: dict[str, nn.Parameter], graph: list[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for leaf in {*parameters.values(), *(leaf for leaf in map(leaf_of, graph) if leaf is not None)}:
            stack.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        yield


def _with_sound_norm_kernels(loss: Tensor, graph: list[Any]) -> ExitStack:
    stack = ExitStack()
    if loss.is_cpu and (kinds := {kind for kind in set(map(type, graph)) if "Norm" in kind.__name__}):
        for node in graph:
            if type(node) in kinds:
                stack.enter_context(node.register_prehook(_with_plain_strides))
    return stack


def _with_plain_strides(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """With a batch of one, strides can fit two memory formats, and the CPU's norm kernels then read the wrong one."""
    return tuple(
        grad.clone(memory_format=torch.contiguous_format) if grad is not None and _is_ambiguous(grad) else grad
        for grad in grads
    )


def _is_ambiguous(grad: Tensor) -> bool:
    plain = tuple(grad.shape[axis + 1 :].numel() for axis in range(grad.ndim))
    return grad.ndim > 2 and len(grad) == 1 and grad.stride() != plain
