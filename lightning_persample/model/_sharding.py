"""Telling whether a model is sharded, and whether that is in the one way that private training takes."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from lightning_persample import _torch

USE_FSDP2 = (
    "Shard with FSDP2 alone: call torch.distributed.fsdp.fully_shard on each block and then on the model, over all "
    "ranks. With a Trainer, do that in configure_model, with mesh=self.device_mesh['data_parallel'], and pass "
    "strategy=ModelParallelStrategy(data_parallel_size=<all ranks>, tensor_parallel_size=1)."
)
_WRAPPERS = {"FullyShardedDataParallel": "FSDP1 (FullyShardedDataParallel)", "DeepSpeedEngine": "DeepSpeed"}


def is_distributed(tensor: Tensor) -> bool:
    """Whether it is a `DTensor`, which is slow to import."""
    return hasattr(type(tensor), "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds."""
    return tensor.detach().to_local() if is_distributed(tensor) else tensor  # type: ignore[attr-defined]


def fsdp_modules(model: nn.Module) -> list[Any]:
    """Those that `fully_shard` was called on."""
    return [module for module in model.modules() if _torch.is_fully_sharded(module)]


def reshard(modules: Iterable[Any]) -> None:
    """Make these FSDP modules hold their shards again, and not whole weights."""
    for module in modules:
        module.reshard()


def refuse_sharded(model: nn.Module, who: str) -> None:
    if fsdp_modules(model) or any(map(is_distributed, model.parameters())) or any(_other_wrappers(model)):
        raise NotImplementedError(
            f"{who} does not take a sharded model, and {type(model).__name__} is sharded, as by fully_shard: each "
            "sample's gradient would be as large as the whole model. Use a copy that is not sharded. To train a "
            'sharded model, use DifferentialPrivacy or PrivateTraining, whose statistics="exact" gives gradient norms.'
        )


def sharding_problems(model: nn.Module, world_size: int) -> list[str]:
    """What keeps a model that is spread over `world_size` ranks from being trained privately."""
    causes = [f"{name} reduces gradients by itself, before they can be clipped." for name in _other_wrappers(model)]
    groups = [group for module in fsdp_modules(model) for group in _torch.fsdp_groups(module)]
    managed = {parameter for group in groups for parameter in group.parameters}
    names: dict[Tensor, str] = {parameter: f"'{name}'" for name, parameter in model.named_parameters()}
    faults: dict[str, Tensor] = {}
    parameter: Tensor
    for group in groups:
        for parameter in group.parameters:
            fault = "is under CPU offload (CPUOffloadPolicy)" if group.offloaded else _fault(parameter, world_size)
            if fault:
                faults.setdefault(fault, parameter)
    for parameter in filter(is_distributed, names):
        if parameter not in managed:
            faults.setdefault(
                "is a DTensor that no fully_shard within the model made, as under tensor parallelism", parameter
            )
    causes += [f"{names.get(p, 'A parameter')} {fault}, which is not supported." for fault, p in faults.items()]
    problems = [f"{cause} {USE_FSDP2}" for cause in causes]
    if any(parameter.is_meta for parameter in managed):
        problems.append(
            "The sharded model is still on the meta device. Call to_empty(device=...) on it, and then set its weights."
        )
    return problems


def _other_wrappers(model: nn.Module) -> Iterator[str]:
    kinds = {kind.__name__ for own in set(map(type, model.modules())) for kind in own.__mro__}
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):  # DeepSpeed's mark, from stage 3.
        kinds.add("DeepSpeedEngine")
    return (name for kind, name in _WRAPPERS.items() if kind in kinds)


def _fault(parameter: Any, world_size: int) -> str | None:
    mesh, placements = parameter.device_mesh, parameter.placements
    if mesh.ndim > 1:
        return f"lies on a mesh of shape {list(mesh.shape)}, as under tensor parallelism or hybrid sharding (HSDP)"
    if (ranks := mesh.mesh.tolist()) != list(range(world_size)):
        return f"lies on a data mesh of the ranks {ranks} that does not span all {world_size} ranks in order"
    if not placements[0].is_shard(0):
        return f"is placed as {placements[0]!r} and not sharded along its first axis, as by shard_placement_fn"
    if type(held := local(parameter)) is not Tensor:
        return f"is stored as a {type(held).__name__}, as quantized weights are"
    return None
