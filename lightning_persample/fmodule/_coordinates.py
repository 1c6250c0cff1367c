"""Reading a model as named tensors, and building its like from new ones."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_persample import _torch

Model = TypeVar("Model", bound=nn.Module)


def get_module_from_model(model: nn.Module) -> list[nn.Module]:
    """The modules that have parameters and no children, depth first, each once."""
    return [module for module in model.modules() if not list(module.children()) and list(module.parameters())]


def in_graph(*models: nn.Module) -> bool:
    return any(getattr(model, "ingraph", False) for model in models)


def is_coordinate(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, then persistent buffers. The other buffers are constants, such as masks and rotary tables."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module; got {type(model).__name__}.")
    modules, buffers = dict(model.named_modules()), {}
    for name, buffer in model.named_buffers():
        path, _, leaf = name.rpartition(".")
        if _torch.is_persistent(modules[path], leaf):
            buffers[name] = buffer
    return {**dict(model.named_parameters()), **buffers}


def coordinates(model: nn.Module, graph: bool) -> dict[str, Tensor]:
    """The tensors that arithmetic acts on, not copied, and cut from autograd unless ``graph``."""
    return {name: t if graph else t.detach() for name, t in saved_tensors(model).items() if is_coordinate(t)}


def check_alike(first: nn.Module, other: nn.Module, called: str = "the second model") -> None:
    """Raise, naming the key, unless both models save tensors of the same names, shapes and kinds."""
    ours, theirs = saved_tensors(first), saved_tensors(other)
    for name in {**ours, **theirs}:
        here, there = _describe(ours.get(name)), _describe(theirs.get(name))
        if here != there:
            raise ValueError(
                f"The models differ at {name!r}: it is {here} in the first model and {there} in {called}. "
                "Arithmetic needs one architecture, with the same tied weights."
            )


def _describe(tensor: Tensor | None) -> str:
    if tensor is None:
        return "missing (or tied to an earlier key)"
    kind = "complex" if tensor.is_complex() else "floating" if tensor.is_floating_point() else "integer"
    return f"{kind} of shape {tuple(tensor.shape)}"


def rebuild(like: Model, value_of: Callable[[str], Tensor], graph: bool) -> Model:
    """A copy of ``like`` whose coordinates are ``value_of(name)``, which must return tensors that nothing else holds.

    The constructor is not called and the old coordinates are never copied. Dtypes, devices, modes, frozen flags
    and ties are those of ``like``.
    """
    parameters = dict(like.named_parameters())
    replacements: dict[int, Any] = {}
    for name, old in saved_tensors(like).items():
        if not is_coordinate(old):
            continue
        new = value_of(name).to(old)
        if not (graph and new.requires_grad):
            new = nn.Parameter(new.detach(), old.requires_grad) if name in parameters else new.detach()
        replacements[id(old)] = new
    with _CopyActivations():
        result = copy.deepcopy(like, dict(replacements))
    # A module that copies itself, as a scripted one does, ignores deepcopy's memo.
    copies = dict(result.named_modules(remove_duplicate=False))
    for name, old in (*like.named_parameters(remove_duplicate=False), *like.named_buffers(remove_duplicate=False)):
        path, _, leaf = name.rpartition(".")
        owner = copies[path]
        if id(old) in replacements and getattr(owner, leaf) is not replacements[id(old)]:
            setattr(owner, leaf, replacements[id(old)])
    if in_graph(result) != graph:
        vars(result)["ingraph"] = graph
    return result


class _CopyActivations(TorchFunctionMode):
    """Lets deepcopy pass tensors that a forward pass left on the model, which torch refuses to copy."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))
