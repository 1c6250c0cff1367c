"""What runs on every rank. `SCENARIOS[ranks]` holds them by name, and those of three ranks resume those of two."""

import copy
import math
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader, WeightedRandomSampler

from benchmarks.memory import start_counting
from lightning_persample import (
    DifferentialPrivacy,
    PerSampleEngine,
    PerSampleGradients,
    PrivacyError,
    PrivacyReport,
    PrivateTraining,
)
from tests import heap
from tests.distributed.parts import (
    BOUND,
    Block,
    Net,
    Task,
    assert_as_by_hand,
    assert_near,
    clipped_mean,
    flat,
    gradient,
    next_token,
    noiseless,
    shard,
    sharded_trainer,
    texts,
    trainable,
    training,
    whole,
    with_lora,
)

SCENARIOS = {2: {}, 3: {}, 4: {}}
METHODS = ("auto", "loop")
EVEN = texts([4] * 8)


def on(*sizes, **choices):
    """Register a scenario for these numbers of ranks, once for each combination of the choices."""

    def register(function):
        cases = [{}]
        for name, values in choices.items():
            cases = [case | {name: value} for case in cases for value in values]
        for size in sizes:
            for case in cases:
                SCENARIOS[size]["-".join([function.__name__, *map(str, case.values())])] = partial(function, **case)
        return function

    return register


# Clipping by hand


@on(2, 3, 4, method=METHODS, clipping=["flat", "per_layer", "automatic", "adaptive"])
def modes(method, clipping):
    """The samples are ragged, so the ranks run different numbers of micro-batches."""
    assert_as_by_hand(Net(depth=2), method=method, clipping=clipping)


@on(3, method=METHODS)
def an_empty_rank(method):
    """The last rank's items have no chance to be drawn, and all others are certain."""
    net, items = Net(), texts([4] * 6)
    drawn = items[:2] + items[3:5]
    expected = clipped_mean(net, drawn)
    loader = DataLoader(items, 4, sampler=WeightedRandomSampler([1, 1, 0] * 2, 6))
    private = PrivateTraining(shard(net), loader, method=method, **noiseless(drawn))
    assert_near(gradient(private, net), expected)
    assert private.report().isolation == ("loop" if method == "loop" else "traced")


@on(2, method=METHODS, reentrant=[None, False])
def lora(method, reentrant):
    assert_as_by_hand(with_lora(reentrant=reentrant), method=method)


@on(2, method=METHODS)
def activation_checkpointing(method):
    assert_as_by_hand(Net(reentrant=False), method=method)


@on(2, method=METHODS)
def reentrant_checkpointing(method):
    assert_as_by_hand(Net(reentrant=True, reuse=False), method=method)
    net = shard(Net(reentrant=True))
    with pytest.raises(PrivacyError, match="use_reentrant=False"):
        gradient(training(net, texts(), method=method), net)


@on(2, method=METHODS)
def mixed_precision(method):
    dtypes = set()
    net = Net()
    net.blocks[1].down.register_forward_hook(lambda module, *_: dtypes.add((type(module.weight), module.weight.dtype)))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    assert_as_by_hand(net, shard=partial(shard, mp_policy=policy), tolerance=0.05, method=method)
    assert torch.bfloat16 in {dtype for _, dtype in dtypes} and net.token.grad.dtype == torch.float32


@on(2)
def built_on_the_meta_device():
    reference = Net()
    with torch.device("meta"):
        net = shard(Net())
    with pytest.raises(PrivacyError, match="meta device"):
        training(net, texts())
    net.to_empty(device="cpu")
    for parameter in net.parameters():
        nn.init.normal_(parameter, std=0.3)
    reference.load_state_dict({name: whole(value) for name, value in net.state_dict().items()})
    assert_near(gradient(training(net, texts()), net), clipped_mean(reference, texts()))


class Unusual(Block):
    """No rule covers the slope, `mix` is computed from weights, and the gain is read through a cast."""

    def __init__(self, width):
        super().__init__(width)
        self.slope, self.recurrent = nn.Parameter(torch.rand(width)), nn.GRU(width, width, batch_first=True)
        nn.utils.parametrizations.weight_norm(self.mix)

    def forward(self, x):
        with torch.inference_mode():
            gain = self.norm.weight[None].double() * 2
        return super().forward(self.recurrent(torch.atan2(x, self.slope) * gain.float())[0])


@on(2, method=METHODS)
def weights_that_are_read_after_the_backward_pass(method):
    assert_as_by_hand(Net(block=Unusual, reuse=False), EVEN, method=method, tolerance=1e-4)


@on(3, method=METHODS)
def large_weights_and_some_that_are_not_sharded(method):
    def some(net):
        fully_shard(net.blocks[0])
        fully_shard([net.blocks[1].up, net.blocks[1].down])

    assert_as_by_hand(Net(width=364, depth=2), texts([4] * 6), shard=some, method=method, tolerance=1e-4)


@on(2, method=METHODS)
def a_penalty_over_the_parameters(method):
    def loss(net, tokens):
        return next_token(net, tokens) + 0.1 * sum(parameter.square().sum() for parameter in net.parameters())

    assert_as_by_hand(Net(), loss=loss, method=method)


@on(2)
def ranks_that_run_different_blocks():
    def loss(net, tokens):
        return net.blocks[tokens.shape[1] % 2](net.table(tokens)).square().mean()

    assert_as_by_hand(Net(), texts([4, 3] * 3), loss)


@on(2)
def some_parameters_at_a_time():
    net = Net()
    reference = copy.deepcopy(net).requires_grad_(False)
    private = training(shard(net), texts())
    for index in 0, 2:
        next(iter(private)).backward(partial(next_token, net), parameters=net.blocks[index].parameters())
        reference.requires_grad_(False).blocks[index].requires_grad_()
        assert_near(flat(p.grad for p in net.blocks[index].parameters()), clipped_mean(reference, texts()))


@on(2, method=METHODS)
def groups_of_rows(method):
    """The last group's rows cannot be stacked."""
    net, rows, ids = Net(depth=2), texts([4] * 7 + [3]), [0, 0, 1, 1, 1, 2, 3, 3]

    def of_group(net, batch):
        return torch.stack(
            [next_token(net, row[None]) for row, own in zip(rows, ids, strict=True) if own == batch]
        ).mean()

    expected = clipped_mean(net, range(4), of_group)
    private = training(shard(net), rows, group_by=ids, expected_batch_size=4, method=method)
    assert_near(gradient(private, net), expected)


# Noise, sensitivity and isolation


@on(2, 4)
def noise():
    net = nn.Sequential(nn.Embedding(203, 200, padding_idx=150), nn.Linear(200, 200, False), nn.Linear(200, 200, False))
    fully_shard(net[0]), fully_shard(net[1])
    private = training(net, EVEN, noise_multiplier=2.0, statistics="off")
    gradient(private, net, lambda net, tokens: 0 * net(tokens).sum())
    table, sharded, replicated = (whole(parameter.grad) / (2.0 * BOUND / len(EVEN)) for parameter in net.parameters())
    assert (table == 0).all(1).nonzero().tolist() == [[150]]
    pieces = torch.stack(
        [each.flatten() for grad in (sharded, replicated) for each in grad.chunk(dist.get_world_size())]
    )
    error = 5 / math.sqrt(pieces.shape[1])
    assert (pieces.std(1) - 1).abs().max() < error and pieces.mean(1).abs().max() < error
    assert (pieces.corrcoef() - torch.eye(len(pieces))).abs().max() < error
    assert all(len(grad.unique()) < 5000 for grad in (table, sharded, replicated))  # on the grid
    copies = [None] * dist.get_world_size()
    dist.all_gather_object(copies, replicated)
    assert all(torch.equal(each, replicated) for each in copies)


@on(2)
def banded_noise():
    net = fully_shard(nn.Embedding(200, 100))
    private = training(net, EVEN, noise_multiplier=1.0, expected_batch_size=2, statistics="off", bands=2, epochs=2)
    rows = torch.stack([gradient(private, net, lambda net, x: 0 * net(x).sum()) for _ in range(6)]) / (BOUND / 2)
    for shard_of_one_rank in rows.chunk(2, dim=1):
        precision = shard_of_one_rank.cov().inverse()  # MᵀM, for a matrix M with two bands and columns of norm 1
        assert precision.triu(2).abs().max() < 0.06 and precision.diagonal(1).min() > 0.2
        assert precision.diagonal().max() == pytest.approx(1, abs=0.06)


def weighted(net, batch):
    tokens, weights = batch
    return (net(tokens).float().square().mean((1, 2)) * weights).mean()


def moved_by(extra, loss, policy=None, **settings):
    """How far one more item moves the noiseless sum, in bounds."""
    items, sums = [(tokens, torch.tensor(1.0)) for tokens in EVEN[:7]], []
    for each in items, [*items[:2], (EVEN[7], torch.tensor(extra)), *items[2:]]:
        torch.manual_seed(0)
        net = shard(Net(depth=2), mp_policy=MixedPrecisionPolicy(policy))
        sums.append(gradient(training(net, each, **settings), net, loss) * len(each))
    return float((sums[1] - sums[0]).norm()) / BOUND


@on(2, method=METHODS, extra=[1e7, 1e30, math.nan])
def sensitivity(method, extra):
    assert moved_by(extra, weighted, method=method) == pytest.approx(float(extra == 1e7), abs=1e-4)


@on(2, method=METHODS)
def sensitivity_in_bfloat16(method):
    assert moved_by(1e7, weighted, torch.bfloat16, method=method) == pytest.approx(1, abs=0.03)


def _clamped(net, batch):
    return weighted(net, batch).clamp(max=1e4)


def _rare_branch(net, batch):
    return weighted(net, batch) * (-1 if (batch[1] > 100).any() else 1)


def _rare_maximum(net, batch):
    return weighted(net, (batch[0], 100 - batch[1].max().clamp(min=99)))


@on(2, loss=["_clamped", "_rare_branch", "_rare_maximum"])
def isolation(loss):
    """Only the outlier sets these off, so only its rank leaves the usual path."""
    assert moved_by(1e7, globals()[loss]) <= 1 + 1e-4


class Noisy(torch.autograd.Function):
    """Each backward pass gives a larger gradient than the one before."""

    @staticmethod
    def forward(ctx, x):
        ctx.factor = 1
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.factor *= 100
        return grad * ctx.factor


@on(2)
def a_backward_pass_that_does_not_repeat_itself():
    assert moved_by(1e3, lambda net, batch: Noisy.apply(weighted(net, batch)), method="loop") <= 1 + 1e-4


@on(2)
def samples_that_mix():
    net = shard(Net())
    with pytest.raises(PrivacyError, match="affect each other"):
        gradient(training(net, EVEN), net, lambda net, tokens: (net(tokens) * net(tokens).flip(0)).mean())


# Memory


@on(4, method=METHODS)
def no_rank_holds_the_whole_model(method):
    """Resident memory holds it all: the sum, the first check, gathered weights and the buffers of collectives."""
    assert_as_by_hand(Net(depth=1), EVEN, method=method)  # It imports what a step does.
    heap.return_freed_memory(1 << 16)
    net = Net(width=384, depth=16)
    size = 4 * sum(parameter.numel() for parameter in net.parameters())
    private = training(shard(net), texts([2] * 8), method=method)
    heap.return_freed_memory(1 << 16)
    peak = start_counting(cuda=False)
    next(iter(private)).backward(partial(next_token, net))
    assert 0.2 < peak() / size < 0.8, peak() / size  # The rank's own part of the sum is a quarter.


# Errors and refusals


@on(2, 3, where=["forward", "backward"], sample=["real", "made-up"])
def an_error_on_one_rank(where, sample):
    """The other ranks have most of a long draw left. A step that has met a real sample is spent."""
    net, calls, items = shard(Net()), SimpleQueue(), texts([4] * 60)
    private = training(net, items, micro_batch_size=1, method="loop" if sample == "real" else "auto")

    def fail(*_):
        raise ValueError("a bad sample")

    def loss(net, tokens):
        calls.put(private.steps)
        if private.steps and dist.get_rank() == 1 and (sample == "made-up" or torch.equal(tokens[0], items[1])):
            handle = net.blocks[1].register_forward_hook(
                fail if where == "forward" else lambda _, __, output: output.register_hook(fail) and None
            )
            with handle:
                return next_token(net, tokens)
        return next_token(net, tokens)

    first = gradient(private, net, loss)
    with pytest.raises((ValueError, RuntimeError), match="a bad sample"):
        gradient(private, net, loss)
    assert sum(calls.get() for _ in range(calls.qsize())) < 20 and private.steps in (1 + (sample == "real"), 2)
    assert_near(gradient(private, net), first)


def _refused(match, net, loss=next_token):
    with pytest.raises(PrivacyError, match=match):
        gradient(training(net, texts()), net, loss)


@on(2)
def what_the_loss_must_not_do():
    net = shard(Net())
    kept = list(net.parameters())
    for use in torch.square, lambda p: p.to_local(), lambda p: p.full_tensor():
        _refused("DTensor.*would be lost", net, lambda net, x, use=use: next_token(net, x) + use(kept[1]).sum())
    for write in lambda p: p.data.clamp_(-9, 9), lambda p: p.detach().double()[0].zero_():
        _refused("'token' .* in place", net, lambda net, x, write=write: next_token(net, x) + write(net.token).sum())
    teacher = shard(Net())
    _refused("all_gather|DTensor", net, lambda net, x: next_token(net, x) * next_token(teacher, x).detach())
    assert all(one is other for one, other in zip(net.parameters(), kept, strict=True))


@on(2)
def ranks_that_train_different_parameters():
    net = shard(Net())
    net.token.requires_grad_(dist.get_rank() == 0)
    _refused("differ in which parameters are trainable", net)


@on(2)
def sharding_too_late():
    net = Net()
    gradient(private := training(net, texts()), net)
    with pytest.raises(PrivacyError, match=r"sharded.* after the first private step"):
        gradient(private, shard(net))


@on(4)
def other_ways_to_shard():
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    _refused("hybrid sharding.*fully_shard", shard(Net(), mesh=square))
    _refused("does not span all 4 ranks.*fully_shard", shard(Net(), mesh=square["inner"]))
    _refused("CPU offload.*fully_shard", shard(Net(), offload_policy=CPUOffloadPolicy(pin_memory=False)))
    _refused("shard_placement_fn", fully_shard(nn.Linear(8, 8, False), shard_placement_fn=lambda _: Shard(1)))
    net = Net()
    parallelize_module(net.blocks[0], DeviceMesh("cpu", range(4)), {"mix": ColwiseParallel()})
    _refused("'blocks.0.mix.weight' .* tensor parallelism.*fully_shard", net)


@on(2)
def the_default_mesh_of_the_strategy():
    dp = DifferentialPrivacy(**noiseless(EVEN))
    with pytest.raises(PrivacyError, match=r"spans only 1 of the 2 ranks. Tensor parallelism.*tensor_parallel_size=1"):
        sharded_trainer(dp, strategy=ModelParallelStrategy()).fit(Task(), DataLoader(EVEN))


@on(2)
def the_engine_and_the_observer():
    net = Net()
    engine = PerSampleEngine(net, partial(next_token, net))
    shard(net)
    for call in partial(engine, EVEN), partial(PerSampleEngine, net, partial(next_token, net)):
        with pytest.raises(NotImplementedError, match="PerSampleEngine does not take a sharded model"):
            call()
    with pytest.raises(NotImplementedError, match="PerSampleGradients does not take a sharded model"):
        sharded_trainer(PerSampleGradients()).fit(Task(), DataLoader(EVEN))


# The Trainer


class WithTransferHook(Task):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch


@on(2, precision=["32-true", "bf16-mixed", "bf16-true"])
@on(3, precision=["32-true"])
def a_trainer(precision):
    """Validation comes before each step, and leaves FSDP's outermost unit gathered."""
    task, items = WithTransferHook(), texts()
    reference, start = copy.deepcopy(task.net), flat(task.parameters())
    task.optimizer = lambda parameters, lr: torch.optim.SGD(parameters, lr=0.2)
    for _ in range(2):
        weights = flat(reference.parameters()) - 0.2 * clipped_mean(reference, items)
        nn.utils.vector_to_parameters(weights.float(), reference.parameters())
    dp = DifferentialPrivacy(**noiseless(items))
    sharded_trainer(dp, max_steps=2, precision=precision).fit(task, DataLoader(items, 4), DataLoader(EVEN, 4))
    found = flat(task.net.state_dict()[name] for name, _ in reference.named_parameters())
    assert_near(found - start, weights - start, 1e-4 if precision == "32-true" else 0.15)
    assert dp.report().isolation == "traced"


class Manual(Task):
    automatic_optimization = False

    def training_step(self, draw):
        draw.backward(partial(next_token, self.net))
        self.found = flat(parameter.grad for parameter in self.parameters())
        self.optimizers().step()


@on(2)
def manual_optimization():
    task = Manual()
    task.automatic_optimization, expected = False, clipped_mean(task.net, texts())
    sharded_trainer(DifferentialPrivacy(**noiseless(texts()))).fit(task, DataLoader(texts(), 4))
    assert_near(task.found, expected)


def _fit(steps, path=None, single_file=False, **settings):
    torch.manual_seed(0)
    task = Task(Net(depth=1), torch.optim.Adam)
    dp = DifferentialPrivacy(**noiseless(EVEN) | {"noise_multiplier": 1.0, "expected_batch_size": 4} | settings)
    trainer = sharded_trainer(dp, max_steps=steps, single_file=single_file, accumulate_grad_batches=2)
    trainer.fit(task, DataLoader(EVEN, 2), ckpt_path=path)
    return trainer, dp, flat(task.parameters())


@on(2, single_file=[False, True])
def saving_and_resuming(single_file):
    path = Path(f"{single_file}.ckpt")
    trainer, dp, weights = _fit(2, single_file=single_file, seed=1)
    trainer.save_checkpoint(path)
    torch.save(weights, f"{single_file}-{dist.get_rank()}.pt")
    report = PrivacyReport.load(path)
    assert path.is_file() == single_file and (report.steps, report.epsilon) == (2, dp.epsilon)
    (_, resumed, found), (_, unbroken, expected) = _fit(4, path, single_file, seed=1), _fit(4, seed=1)
    assert torch.equal(found, expected) and resumed.epsilon == unbroken.epsilon > dp.epsilon


@on(3, single_file=[False, True])
def resuming_on_another_number_of_ranks(single_file):
    path = f"{single_file}.ckpt"
    trainer, dp, weights = _fit(2, path, single_file, seed=1)
    assert torch.equal(weights, torch.load(f"{single_file}-0.pt")) and dp.epsilon == PrivacyReport.load(path).epsilon
    assert {int(state["step"]) for state in trainer.optimizers[0].state.values()} == {2}
    _, dp, _ = _fit(4, path, single_file)
    assert dp.steps == 4 and dp.epsilon == _fit(4)[1].epsilon


@on(2, 3)
def zero_redundancy_optimizer():
    """It gives the weights that Adam does, and each rank keeps the moments of only some."""
    found = []
    for optimizer in torch.optim.Adam, partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam):
        torch.manual_seed(0)
        task = Task(Net(depth=1), optimizer)
        task.configure_model = lambda: None
        dp = DifferentialPrivacy(noise_multiplier=1.0, max_grad_norm=1.0, delta=1e-5, seed=1)
        trainer = sharded_trainer(dp, strategy="ddp", max_steps=3)
        trainer.fit(task, DataLoader(EVEN, 2))
        found.append(flat(task.parameters()))
    assert torch.equal(*found) and 0 < len(trainer.optimizers[0].optim.state) < len(trainable(task))
