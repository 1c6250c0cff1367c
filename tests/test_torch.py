"""Torch's private names still do what `_torch.py` takes them for."""

import ast
import gc
import weakref
from contextlib import nullcontext
from multiprocessing import active_children
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MaxMetric, MeanSquaredError

from lightning_persample import _torch


def test_every_name_is_tested_here():
    statements = ast.parse(Path(_torch.__file__).read_bytes()).body
    names = {each.name for each in statements if isinstance(each, (ast.FunctionDef, ast.ClassDef))}
    names |= {each.targets[0].id for each in statements if isinstance(each, ast.Assign)}
    names |= {each.target.id for each in statements if isinstance(each, ast.AnnAssign)}
    nodes = ast.walk(ast.parse(Path(__file__).read_bytes()))
    tested = {each.attr for each in nodes if isinstance(each, ast.Attribute) and ast.unparse(each.value) == "_torch"}
    assert {name for name in names if name[0] != "_"} <= tested


def test_the_tables_of_a_module():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.InstanceNorm1d(2))
    for each in model, *([torch.jit.script(model)] if hasattr(torch.jit, "script") else []):
        first, _ = each.children()
        assert [name for name, _ in _torch.parameters_of(first).items()] == ["weight", "bias"]
        assert "running_mean" in dict(_torch.buffers_of(first).items())
        assert not _torch.is_compiled(each)
    assert isinstance(model[0], _torch.BatchNorm) and isinstance(model[1], _torch.InstanceNorm)
    assert _torch.is_compiled(torch.compile(model, backend="eager"))
    model.compile(backend="eager")
    assert _torch.is_compiled(model)


def test_storage_ids():
    tensor = torch.ones(4)
    number, reserved = _torch.storage_id(tensor), _torch.reserve_storage_id(tensor.untyped_storage())
    assert number == reserved == _torch.storage_id(tensor[1:]) == _torch.id_of_storage(tensor.untyped_storage())
    assert _torch.storage_id(tensor.to_sparse()) is None
    storage = weakref.ref(tensor.untyped_storage())
    del tensor
    assert storage() is None and number not in {_torch.storage_id(torch.ones(4)) for _ in range(100)}
    _torch.release_storage_id(reserved)


def test_versions():
    tensor = torch.zeros(4)
    assert _torch.version_of(tensor) + 1 == _torch.version_of(tensor.add_(1))
    with torch.inference_mode():
        assert _torch.version_of(torch.zeros(4).add_(1)) == 0


def test_dispatch_modes():
    seen = []

    class Noting(_torch.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append((_torch.operation_name(func), [*map(id, _torch.written_tensors(func, args, kwargs))]))
            return func(*args, **kwargs)

    one, other = torch.ones(2), torch.ones(2)
    with Noting():
        one.add_(other)
        torch.mul(one, one, out=other)
        _torch.add_each([one, other], 1)
        with _torch.without_dispatch_modes():
            one.neg()
    assert seen == [("add", [id(one)]), ("mul", [id(other)]), ("_foreach_add", [id(one), id(other)])]
    assert not hasattr(Noting.__torch_dispatch__, "__wrapped__")


def test_function_modes():
    with BaseTorchFunctionMode():
        assert torch.overrides.has_torch_function((torch.ones(()),))
        with _torch.without_function_modes():
            assert not torch.overrides.has_torch_function((torch.ones(()),))


def test_batching():
    stack = torch.arange(6.0).view(3, 2)
    with _torch.vmap_level(3) as level:
        row = _torch.as_batched(stack, 0, level)
        assert row.shape == (2,) and _torch.is_batched(row) and not _torch.is_batched(stack)
        sums, axis = _torch.stack_behind(row.sum(), level)
        own, _ = _torch.stack_behind(torch.rand(()), level)
        assert _torch.stack_behind(stack, level)[1] is None
        with _torch.outside_vmap():
            assert not _torch.is_batched(torch.rand(()))
    assert (sums.tolist(), axis, len(own.unique())) == ([1, 5, 9], 0, 3)
    assert _torch.has_batching_rule(torch.ops.aten.mm.default)
    assert not _torch.has_batching_rule(torch.ops.aten.histc.default)


def test_summed_states():
    assert _torch.summed_states(MeanSquaredError()).keys() == {"sum_squared_error", "total"}
    assert _torch.summed_states(MaxMetric()) is None and _torch.summed_states(CatMetric()) is None


def test_the_result_and_the_keywords_of_a_metric():
    metric = MeanSquaredError()
    metric.update(**_torch.keywords_for(metric, {"preds": torch.ones(1), "target": torch.zeros(1), "other": 1}))
    assert metric.compute() == 1
    metric.total = metric.total * 2
    assert metric.compute() == 1
    _torch.forget_result(metric)
    assert metric.compute() == 0.5


def test_lists_of_tensors():
    tensors = [torch.zeros(4), torch.ones(1)]
    _torch.add_each(tensors, [torch.ones(4), torch.full((1,), 2.0)])
    assert list(_torch.norm_each(tensors)) == [2, 3] and _torch.pinned({"name": "a"}) == {"name": "a"}
    _torch.copy_each(tensors, [torch.zeros(4), torch.ones(1)])
    assert list(_torch.norm_each(tensors)) == [0, 1]


def test_persistent_buffers():
    module = nn.BatchNorm1d(2)
    module.register_buffer("cache", torch.ones(2), persistent=False)
    assert _torch.is_persistent(module, "running_mean") and not _torch.is_persistent(module, "cache")


def test_kernels():
    assert _torch.schema_of(torch.ops.aten.add_.Tensor).is_mutable
    assert _torch.kernel_of(torch.ops.aten.add.Tensor)(torch.ones(()), torch.ones(()), alpha=2) == 3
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


def test_onednn_linear():
    rows, weight = torch.randn(5, 3).T, torch.randn(5, 4).T
    if not torch.backends.mkldnn.is_available():
        pytest.skip("This build of torch has no oneDNN.")
    torch.testing.assert_close(_torch.onednn_linear(rows, weight), rows @ weight.T)


def test_workers_in_a_reference_cycle_stop_without_being_killed(monkeypatch):
    before, killed = set(active_children()), []
    cycle = [_torch.batches_of(DataLoader(range(9), num_workers=1))]
    cycle.append(cycle)
    (worker,) = set(active_children()) - before
    monkeypatch.setattr(worker, "terminate", lambda: killed.append(worker.kill()))
    assert next(cycle[0]) == 0
    del cycle
    gc.collect()
    assert not killed and worker.exitcode == 0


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
    assert hollow.sum() == 1 and _torch.has_own_dispatch(hollow) and not _torch.has_own_dispatch(nn.Parameter())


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
        assert isinstance(group, _torch.FsdpGroup)
        seen = []
        layer.forward = lambda x: seen.append((x.dtype, type(layer.weight))) or x
        with _torch.fsdp_only_casting(layer):
            assert layer(torch.ones(2, device="cpu")).dtype == torch.float64
        layer(torch.ones(2, device="cpu"))
        assert seen == [(torch.bfloat16, type(group.parameters[0])), (torch.bfloat16, nn.Parameter)]
    finally:
        torch.distributed.destroy_process_group()


def test_the_kernel_behind_packed_sequences():
    assert _torch.pack_sequence(torch.ones(2, 1), torch.tensor([2]), False)[1].tolist() == [1, 1]


def test_generic_kernels():
    with torch.library._scoped_library("pinned", "DEF") as library:
        library.define("both(Tensor x) -> Tensor")
        library.impl("both", torch.neg, "CPU")
        operator = torch.ops.pinned.both.default
        assert _torch.generic_kernel(operator) is None
        library.impl("both", torch.exp, "CompositeExplicitAutograd")
        assert _torch.generic_kernel(operator)(torch.zeros(())) == 1
        assert _torch.has_own_kernel(operator, torch.device("cpu"))
        assert not _torch.has_own_kernel(operator, torch.device("cuda"))
    torch.library.custom_op("pinned::opaque", lambda x: -x, mutates_args=(), schema="(Tensor x) -> Tensor")
    assert _torch.generic_kernel(torch.ops.pinned.opaque.default) is None


def test_a_backward_pass_without_checks():
    used, unused = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    loss = used.square().sum()
    for _ in range(2):
        found = _torch.gradients_of(loss, torch.tensor(3.0), (used, unused))
        assert found[0].tolist() == [6, 6] and found[1] is None and used.grad is None


def test_a_block_that_no_mode_or_transform_sees():
    class Fails(_torch.DispatchMode):
        def __torch_dispatch__(self, *_):
            raise AssertionError

    def draw(_):
        with Fails(), torch.device("meta"), _torch.unobserved():
            return torch.rand(())

    assert len(torch.vmap(draw)(torch.ones(2)).unique()) == 1
