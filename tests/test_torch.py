"""Torch's private names still do what `_torch.py` takes them for."""

from contextlib import nullcontext
from multiprocessing import active_children

import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils.data import DataLoader

from lightning_persample import _torch


def test_the_tables_of_a_module():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.InstanceNorm1d(2))
    for each in model, torch.jit.script(model):
        first, _ = dict(_torch.submodules_of(each).items()).values()
        assert [name for name, _ in _torch.parameters_of(first).items()] == ["weight", "bias"]
        assert "running_mean" in dict(_torch.buffers_of(first).items())
        assert not _torch.is_compiled(each)
    assert isinstance(model[0], _torch.BatchNorm) and isinstance(model[1], _torch.InstanceNorm)
    assert _torch.is_compiled(torch.compile(model, backend="eager"))
    model.compile(backend="eager")
    assert _torch.is_compiled(model)


def test_storage_ids():
    tensor = torch.ones(4)
    number, reserved = _torch.storage_id(tensor), _torch.reserve_storage_id(tensor)
    assert number == _torch.storage_id(tensor[1:]) and _torch.storage_id(tensor.to_sparse()) is None
    del tensor
    assert reserved.expired() and number not in {_torch.storage_id(torch.ones(4)) for _ in range(100)}


def test_copies_on_write():
    tensor = torch.zeros(4)
    address, copy = tensor[1:].data_ptr(), _torch.copy_on_write(tensor)
    assert _torch.address_for_reading(tensor[1:]) == address and _torch.still_shares(tensor, copy)
    tensor.data.add_(1)
    later = _torch.copy_on_write(tensor)
    assert _torch.still_shares(tensor, later) and not _torch.still_shares(tensor, copy) and not copy.any()
    assert _torch.version_of(tensor) + 1 == _torch.version_of(tensor.add_(1))


def test_operations():
    seen = []

    class Noting(_torch.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            named, written = _torch.named_arguments(func, args, kwargs), _torch.written_tensors(func, args, kwargs)
            seen.append((_torch.operation_name(func), list(named), named["alpha"], [*map(id, written)]))
            return func(*args, **kwargs)

    one, other = torch.ones(2), torch.ones(2)
    with Noting():
        one.add_(other)
    assert seen == [("add", ["self", "other", "alpha"], 1, [id(one)])]


def test_function_modes():
    with BaseTorchFunctionMode() as mode:
        assert _torch.innermost_function_mode() is mode
        with _torch.without_function_modes():
            assert not torch.overrides.has_torch_function((torch.ones(()),))


def test_node_numbers():
    before = _torch.next_node_number()
    node = (torch.ones(1, requires_grad=True) * 2).grad_fn
    assert _torch.node_number(node) == before == _torch.next_node_number() - 1


def test_nodes():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)

    node = Twice.apply(torch.ones(3, dtype=torch.half, requires_grad=True)).grad_fn
    (output,) = _torch.outputs_of(node)
    assert _torch.function_of(node) is Twice and (tuple(output.shape), output.dtype) == ((3,), torch.half)


def test_lists_of_tensors():
    tensors = [torch.zeros(4), torch.ones(1)]
    _torch.add_each(tensors, [torch.ones(4), torch.full((1,), 2.0)])
    assert list(_torch.norm_each(tensors)) == [2, 3] and _torch.pinned({"name": "a"}) == {"name": "a"}


def test_views_and_persistent_buffers():
    module = nn.BatchNorm1d(2)
    module.register_buffer("cache", torch.ones(2), persistent=False)
    assert _torch.is_persistent(module, "running_mean") and not _torch.is_persistent(module, "cache")
    assert _torch.is_view(module.cache[1:]) and not _torch.is_view(module.cache)


def test_kernels():
    assert _torch.schema_of(torch.ops.aten.add_.Tensor).is_mutable
    assert _torch.has_cuda_kernel("aten::bmm") or not torch.cuda.is_available()
    assert _torch.cpu_has_amx() <= _torch.cpu_has_avx512_bf16() <= 1


def test_gradient_hooks():
    layer = nn.Linear(1, 1)
    for owner, register in [
        (layer, layer.register_full_backward_hook),
        (layer, layer.register_full_backward_pre_hook),
        (layer.bias, layer.bias.register_hook),
        (layer.bias, layer.bias.register_post_accumulate_grad_hook),
    ]:
        with register(print):
            assert _torch.has_gradient_hooks(owner)
        assert not _torch.has_gradient_hooks(owner)


def test_around_backward():
    weight, seen, imported_earlier = torch.ones((), requires_grad=True), [], torch.autograd.backward
    with _torch.around_backward(lambda: nullcontext(seen.append(weight.grad is None))):
        torch.autograd.grad(2 * weight, weight)
        (2 * weight).backward()
        imported_earlier(2 * weight)
    (2 * weight).backward()
    assert seen == [True, False] and weight.grad == 6


def test_schedulers_inside():
    schedulers, optimizer = torch.optim.lr_scheduler, torch.optim.SGD(nn.Linear(1, 1).parameters())
    a, b = schedulers.LinearLR(optimizer), schedulers.ConstantLR(optimizer)
    assert _torch.schedulers_inside(schedulers.SequentialLR(optimizer, [a, b], [3])) == [(0, a), (3, b)]
    assert _torch.schedulers_inside(schedulers.ChainedScheduler([a, b])) == [(0, a), (0, b)]


def test_end_workers():
    loader, before = DataLoader(range(2), num_workers=1, persistent_workers=True), set(active_children())
    _torch.end_workers(loader)
    batches = iter(loader)
    (worker,) = set(active_children()) - before
    _torch.end_workers(loader)
    assert batches is not None and not worker.is_alive() and len(list(loader)) == 2
    _torch.end_workers(loader)


def test_a_hollow_tensor():
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.ones(())

    hollow = _torch.hollow_tensor(Hollow, torch.empty(3, 4, device="meta")[1:].T, torch.device("cpu"))
    assert (hollow.shape, hollow.stride(), hollow.storage_offset(), hollow.is_cpu) == ((4, 2), (1, 4), 4, True)
    assert hollow.sum() == 1


def test_the_groups_and_hooks_of_fsdp(tmp_path):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = nn.Sequential(nn.Linear(2, 2))
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        layer = fully_shard(model[0], mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, None, torch.float64))
        assert _torch.is_fully_sharded(layer) and not _torch.is_fully_sharded(model)
        (group,) = _torch.fsdp_groups(layer)
        assert set(group.parameters) == set(layer.parameters()) and group[1:] == (torch.bfloat16, False)
        seen = []
        layer.forward = lambda x: seen.append((x.dtype, type(layer.weight))) or x
        with _torch.fsdp_only_casting(layer):
            assert layer(torch.ones(2, device="cpu")).dtype == torch.float64
        layer(torch.ones(2, device="cpu"))
        assert seen == [(torch.bfloat16, type(group.parameters[0])), (torch.bfloat16, nn.Parameter)]
    finally:
        torch.distributed.destroy_process_group()
