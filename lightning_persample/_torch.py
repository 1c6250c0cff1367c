"""Every private name of torch that the package uses. `tests/test_torch.py` pins each one.

The operators under `torch.ops` are named where they are needed, and the tests of the engine pin those.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import zip_longest
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch._functorch.vmap import vmap_increment_nesting
from torch._library.custom_ops import _maybe_get_opdef
from torch.distributed.utils import _apply_to_tensors
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.data._utils.pin_memory import pin_memory
from torchmetrics.utilities.data import dim_zero_sum

from lightning_persample._patch import patch_attributes

BatchNorm = _BatchNorm
InstanceNorm = _InstanceNorm

add_each = torch._foreach_add_
"""Adds each tensor of one list to that of another, in one launch."""
copy_each = torch._foreach_copy_
"""Copies each tensor of one list into that of another, in one launch."""
norm_each = torch._foreach_norm
"""The norm of each tensor of a list, in one launch."""
pack_sequence = torch._pack_padded_sequence
"""The kernel behind `pack_padded_sequence`."""
pinned = pin_memory
"""A batch in pinned memory, as a DataLoader makes it."""


class DispatchMode(TorchDispatchMode):
    """Nothing is compiled while ours are on, so they need no costly wrapper to hide them from the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def without_dispatch_modes() -> Any:
    """A context in which no `DispatchMode` sees a call."""
    return _disable_current_modes()


# Modules


def parameters_of(module: nn.Module) -> Any:
    """The module's own table of parameters by name, `None`s included."""
    return module._parameters


def buffers_of(module: nn.Module) -> Any:
    """The module's own table of buffers by name, `None`s included."""
    return module._buffers


def is_persistent(module: nn.Module, name: str) -> bool:
    """Whether the module's own buffer of this name goes into its `state_dict`."""
    return name not in module._non_persistent_buffers_set


def is_compiled(module: nn.Module) -> bool:
    """Whether this module itself is under `torch.compile`, by torch's hand or by Lightning's."""
    own = vars(module)
    return bool(own.get("_compiled_call_impl") or own.get("_compiler_ctx")) or "_orig_mod" in module._modules


# Schedulers


def schedulers_inside(scheduler: Any) -> list[tuple[int, Any]]:
    """The parts of a `SequentialLR` or a `ChainedScheduler`, each with the step at which it starts."""
    return list(zip_longest([0, *getattr(scheduler, "_milestones", ())], scheduler._schedulers, fillvalue=0))


# Memory


def storage_id(tensor: Tensor) -> int | None:
    """The same number for tensors that share memory, while that lives. `None` for a tensor with no plain memory."""
    try:
        return tensor.untyped_storage()._cdata
    except (NotImplementedError, RuntimeError):
        return None


reserve_storage_id: Any = torch.UntypedStorage._weak_ref
"""A storage's id, which no other storage gets until it is released. The memory itself can still be freed."""
release_storage_id = torch.UntypedStorage._free_weak_ref
id_of_storage = attrgetter("_cdata")


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether it is a wrapper whose class runs the operators, as a `DTensor` is."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def version_of(tensor: Tensor) -> int:
    """Grows with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


# Operations, as a dispatch mode gets them


schema_of = attrgetter("_schema")
kernel_of = attrgetter("_op")
"""What a call of an operator calls, one frame further in."""


def operation_name(operation: Any) -> str:
    """Such as `add`, for each overload and for the one that works in place."""
    name = operation._opname
    return name if name.endswith("__") else name.removesuffix("_")


def written_tensors(operation: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The arguments that a call changes in place."""
    for position, argument in enumerate(operation._schema.arguments if operation._schema.is_mutable else ()):
        if argument.alias_info is not None and argument.alias_info.is_write:
            given = args[position] if position < len(args) else kwargs.get(argument.name)
            yield from (item for item in (given if isinstance(given, (list, tuple)) else [given]) if item is not None)


# Function modes


def without_function_modes() -> Any:
    """A context in which no `TorchFunctionMode` sees a call."""
    return torch._C.DisableTorchFunction()


# Kernels


def has_cuda_kernel(operator: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator, "CUDA")


def generic_kernel(operator: Any) -> Callable[..., Any] | None:
    """The kernel that an operator has for all kinds of device, unless `custom_op` has declared it opaque."""
    if not operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeExplicitAutograd):
        return None
    if _maybe_get_opdef(operator) is not None:
        return None
    key = torch._C.DispatchKey.Lazy  # Only a device's kernel can be asked for, and this one has none of its own.
    return partial(torch.library.get_kernel(operator, key).call_boxed, torch._C.DispatchKeySet(key))


def has_own_kernel(operator: Any, device: torch.device) -> bool:
    return operator.has_kernel_for_dispatch_key(torch._C._dispatch_key_for_device(device.type))


def cpu_has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def cpu_has_avx512_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


# Batching under vmap

_functorch: Any = torch._C._functorch
is_batched = _functorch.is_batchedtensor
"""Whether a tensor stands for one row of a stack."""
as_batched = _functorch._add_batch_dim
"""`(stack, axis, level)`: the tensor that stands for each row of `stack`."""
stack_behind = _functorch._unwrap_batched
"""`(tensor, level)`: the stack behind a tensor, and the axis of its rows, or the tensor itself and None."""


def vmap_level(size: int) -> AbstractContextManager[int]:
    """A block that runs as the body of `torch.vmap(..., randomness="different")` does."""
    return vmap_increment_nesting(size, "different")


def outside_vmap() -> AbstractContextManager[Any]:
    return temporarily_pop_interpreter_stack()


def has_batching_rule(operation: Any) -> bool:
    keys = "FuncTorchBatched", "FuncTorchBatchedDecomposition", "FuncTorchVmapMode"
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), key) for key in keys)


# Backward passes


def has_gradient_hooks(owner: nn.Module | Tensor) -> bool:
    """Whether a backward pass would hand this module's or this tensor's gradients to a hook."""
    if isinstance(owner, Tensor):
        return bool(owner._backward_hooks or owner._post_accumulate_grad_hooks)
    return bool(owner._backward_hooks or owner._backward_pre_hooks)


def around_backward(context: Callable[[], AbstractContextManager[Any]]) -> AbstractContextManager[None]:
    """Run each backward pass that can write a `.grad` within `context()`, however it was started."""
    run = torch.autograd._engine_run_backward

    def run_within(*args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("accumulate_grad"):
            return run(*args, **kwargs)
        with context():
            return run(*args, **kwargs)

    return patch_attributes(torch.autograd, _engine_run_backward=run_within)


def onednn_linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T` on a CPU, by oneDNN."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")


_QUEUES: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def batches_of(loader: Any) -> Iterator[Any]:
    """`iter(loader)`, whose workers end at once even if it is dropped in a reference cycle, as after an error.

    The garbage collector would close their queues first, and then wait seconds for each to get the word to stop.
    """
    batches = iter(loader)
    if loader.num_workers:
        _QUEUES[batches] = batches._index_queues
    return batches


def end_workers(loader: Any) -> None:
    """Stop a DataLoader's persistent workers now. Left to the garbage collector, each can hold it up for seconds."""
    if loader._iterator is not None:
        loader._iterator._shutdown_workers()
        loader._iterator = None


# Sharding


def hollow_tensor(kind: Any, like: Tensor, device: torch.device) -> Any:
    """An instance of a subclass of `Tensor` that is laid out as `like` is, and has no memory."""
    return Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


class FsdpGroup(NamedTuple):
    """Sharded parameters that FSDP2 gathers together, in `dtype` if that is set."""

    parameters: tuple[nn.Parameter, ...]
    dtype: torch.dtype | None
    offloaded: bool


def is_fully_sharded(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on this very module. It imports nothing."""
    return hasattr(type(module), "_get_fsdp_state")


def fsdp_groups(module: Any) -> list[FsdpGroup]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]  # Older versions have only one.
    return [
        FsdpGroup(
            tuple(each.sharded_param for each in group.fsdp_params),
            state._mp_policy.param_dtype,
            any(each.offload_to_cpu for each in group.fsdp_params),
        )
        for group in groups
        if group is not None
    ]


@contextmanager
def fsdp_only_casting(module: Any) -> Iterator[None]:
    """In this block, FSDP2's hooks on a module do nothing but cast its inputs and outputs."""
    state = module._get_fsdp_state()
    policy = state._mp_policy

    def cast(values: Any, dtype: torch.dtype | None) -> Any:
        if dtype is None:
            return values
        return _apply_to_tensors(lambda each: each.to(dtype) if each.is_floating_point() else each, values)

    def before(_: nn.Module, args: Any, kwargs: Any) -> Any:
        return cast((args, kwargs), policy.param_dtype if policy.cast_forward_inputs else None)

    def after(_: nn.Module, args: Any, output: Any) -> Any:
        return cast(output, policy.output_dtype)

    handles = state._pre_forward_hook_handle, state._post_forward_hook_handle
    ours = {each.id for handle in handles for each in getattr(handle, "handles", [handle])}
    with ExitStack() as stack:
        # These two serve the methods of `register_fsdp_forward_method`.
        stack.enter_context(patch_attributes(state, _pre_forward=before, _post_forward=after))
        for hooks, hook in (module._forward_pre_hooks, before), (module._forward_hooks, after):
            for key in ours & hooks.keys():
                stack.callback(hooks.__setitem__, key, hooks[key])
                hooks[key] = hook
        yield


# TorchMetrics


def forget_result(metric: Any) -> None:
    """Make the metric's next `compute` start from its states."""
    metric._computed = None


def summed_states(metric: Any) -> dict[str, Tensor] | None:
    """The first value of each of a metric's states, if all are tensors that add up over samples."""
    sums = all(each is dim_zero_sum for each in metric._reductions.values())
    tensors = all(isinstance(each, Tensor) for each in metric._defaults.values())
    return metric._defaults if metric._defaults and sums and tensors else None


def keywords_for(metric: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Those of the keywords that the metric's `update` takes."""
    return metric._filter_kwargs(**keywords)


@contextmanager
def unobserved() -> Iterator[None]:
    """A block whose calls no dispatch mode, function mode or transform of `torch.func` sees."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        yield


def gradients_of(output: Tensor, seed: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
    """`autograd.grad` with `retain_graph` and `allow_unused`, without its checks, which slow a small pass down."""
    engine: Any = torch.autograd.Variable._execution_engine
    return engine.run_backward((output,), (seed,), True, False, inputs, allow_unreachable=True, accumulate_grad=False)
