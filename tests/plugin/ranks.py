"""A script that each rank runs: ``python -m tests.plugin.ranks SCENARIO,... DEVICES NODES ACCELERATOR``.

Starting a process costs seconds, so one run holds many scenarios. Each rank writes the names of those that passed.
"""

import math
import multiprocessing
import os
import random
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy
from scipy.stats import binom
from torch import nn
from torch.nn import functional as F
from torch.utils import data as D
from torchmetrics import AUROC, CatMetric, MeanMetric
from torchmetrics.retrieval import RetrievalMRR

from lightning_persample import PerSampleStrategy, PrivacyError
from lightning_persample.distributed import _sum
from tests.plugin import parts
from tests.plugin.parts import Counter, Net, bags, by_hand, loader, noiseless, private, rows, weights
from tests.plugin.test_curves import Still
from tests.plugin.test_manual import Adversarial
from tests.privacy.test_training import exact, train, training

PLACE = {}
WITH_NOISY_LOGS = 1.01  # Their share of the budget makes the noise so much larger.


def trainer(*callbacks, **options):
    return parts.trainer(*callbacks, **{"strategy": "per_sample", **PLACE, **options})


def rank():
    return next((int(os.environ[name]) for name in ("SLURM_PROCID", "RANK", "LOCAL_RANK") if name in os.environ), 0)


def world():
    return PLACE["devices"] * PLACE["num_nodes"]


def built(kind=Net, *arguments, seed=0):
    torch.manual_seed(seed)
    return kind(*arguments)


def assert_same_on_all_ranks(value):
    values = [None] * world()
    dist.all_gather_object(values, value)
    assert all(other == value for other in values)


def updates():
    """Ranks begin with different weights, and with one or two bags some have no work at all."""
    for data in bags(), bags((4,)), bags((2, 5)):
        for privacy, strategy in (False, "per_sample"), (True, "per_sample"), (True, "auto"):
            model = built(seed=rank())
            model.register_buffer("constant", torch.tensor(float(rank())))
            expected = by_hand(built(), data, 0.5 if privacy else None, steps=2)
            fit = trainer(*[noiseless(data)] * privacy, strategy=strategy, max_epochs=2, accumulate_grad_batches=3)
            with (
                mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
                mock.patch.object(_sum, "reduce_scatter", wraps=_sum.reduce_scatter) as reduce_scatter,
            ):
                fit.fit(model, loader(data, batch_size=2))
            torch.testing.assert_close(weights(model), expected)
            assert_same_on_all_ranks((weights(model).tolist(), model.constant.item()))
            assert sum(call.args[0].numel() > 1 for call in all_reduce.call_args_list) + reduce_scatter.call_count == 2


def compiled():
    model, data, real = built(), rows(), torch.compile
    expected = by_hand(model, data, 0.5, steps=3)
    with mock.patch.object(torch, "compile", side_effect=lambda graph, **_: real(graph, backend="aot_eager")) as spy:
        trainer(noiseless(data, compile=True), max_steps=3).fit(model, loader(data))
    torch.testing.assert_close(weights(model), expected)
    assert spy.call_count == 1


def order():
    model, steps = Counter(4 * world() + 1), []
    model.on_before_optimizer_step = lambda _: steps.append(model.weight.grad.nonzero().flatten().tolist())
    trainer(max_epochs=1).fit(model, loader(range(4 * world() + 1), batch_size=2))
    assert steps == [list(range(2 * world())), list(range(2 * world(), 4 * world())), [4 * world()]]


def clipping_modes():
    for mode in "per_layer", "automatic", "adaptive":
        alone, model, data = built(), built(), rows()
        trainer(dp := noiseless(data, clipping=mode), max_steps=3).fit(model, loader(data))
        assert_same_on_all_ranks((weights(model).tolist(), dp.state_dict()))
        with mock.patch.object(dist, "is_initialized", return_value=False):
            parts.trainer(noiseless(data, clipping=mode), max_steps=3, devices=1).fit(alone, loader(data))
        torch.testing.assert_close(weights(model), weights(alone))


def noise():
    L.seed_everything(0)
    model = built()
    model.unused = nn.Parameter(torch.zeros(40_000))
    dp = private(noise_multiplier=3.0, statistics="off")
    trainer(dp, max_steps=4).fit(model, loader(rows(60), batch_size=2))
    # The standard error is 0.35%.
    assert model.unused.std().item() == pytest.approx(WITH_NOISY_LOGS * 2 * 3.0 * 0.5 / (2 * world()), rel=0.02)
    assert_same_on_all_ranks((weights(model).tolist(), dp.epsilon))


def draws():
    model, dp, steps = Counter(25), private(noise_multiplier=0.0, max_grad_norm=2.0), 100
    fit = trainer(dp, max_steps=steps)
    fit.fit(model, loader(range(25), batch_size=3, shuffle=True))
    rate, counts = 3 * world() / 25, (model.weight.detach() * 3 * world()).round()
    assert dp.report().sample_rate == rate and fit.num_training_batches == -(-25 // (3 * world()))
    for found, trials in (counts, steps), (counts.sum(), 25 * steps):
        low, high = binom.interval(1 - 1e-7, trials, rate)
        assert low <= found.min() and found.max() <= high


class Logging(Net):
    def __init__(self):
        super().__init__()
        self.lengths, self.eager, self.checked = MeanMetric(), MeanMetric(dist_sync_on_step=True), MeanMetric()

    def training_step(self, batch, batch_idx):
        lengths = (batch[0] != 0).any(2).sum(1).float()
        self.log("length", lengths.mean(), on_step=True, on_epoch=True, sync_dist=True)
        self.log("rows", lengths.sum(), reduce_fx="sum", sync_dist=True)
        self.lengths(lengths)
        self.lengths.compute()
        self.eager(lengths)
        self.log("metric", self.lengths, on_step=False, on_epoch=True)
        self.log("eager", self.eager, on_step=True, on_epoch=False)
        return self.loss(batch)

    def validation_step(self, batch):
        self.checked(torch.full((len(batch[0]),), float(batch[0].shape[1]), device=self.device))
        self.log("checked", self.checked)
        self.log("seen", float(len(batch[0])), reduce_fx="sum", sync_dist=True, on_step=True)


def logs():
    for lengths in (3, 1, 3, 7, 3, 2, 3), (5,):
        for privacy in False, True:
            data, mean = bags(lengths), sum(lengths) / len(lengths)
            fit = trainer(*[noiseless(data)] * privacy, max_epochs=2)
            fit.fit(Logging(), loader(data, batch_size=8), loader(bags((1, 2, 1, 4, 1, 9))))
            expected = dict.fromkeys(["length_step", "length_epoch", "metric", "eager"], mean)
            expected |= {"rows": sum(lengths), "checked": 3, "seen_epoch": 6}
            assert {name: fit.callback_metrics[name].item() for name in expected} == pytest.approx(expected)


class Collecting(Net):
    """Its metrics keep lists: joined or not, of rows or of scalars, and logged or only updated."""

    def __init__(self):
        super().__init__()
        self.auroc, self.labels, self.ranking = AUROC("multiclass", num_classes=3), CatMetric(), RetrievalMRR()
        self.seen = []

    def training_step(self, batch, batch_idx):
        _, y = batch
        self.auroc.update(F.one_hot(y, 3).float(), y)
        self.log("auroc", self.auroc, on_step=False, on_epoch=True)
        for label in y:
            self.labels.update(label)
        self.ranking.update(y + 1.0, y >= 0, torch.zeros_like(y))
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.seen.append((sorted(self.labels.compute().flatten().tolist()), self.ranking.compute().item()))
        self.labels.reset()
        self.ranking.reset()


def list_metrics():
    """With one bag a rank has no sample at all, and with more the ranks run different numbers of micro-batches."""
    for lengths in (5,), (3, 1, 2):
        data, model = bags(lengths), Collecting()
        (fit := trainer(max_epochs=2)).fit(model, loader(data, batch_size=8))
        assert model.seen == [([y for _, y in data], 1)] * 2
        assert fit.callback_metrics["auroc"] == (len(data) == 3)
        (fit := trainer(noiseless(data), max_epochs=2)).fit(model := Collecting(), loader(data, batch_size=8))
        assert "auroc" not in fit.callback_metrics and str(model.seen) == str([([math.nan], math.nan)] * 2)


def curves():
    """The noisy means cover all ranks' samples, and agree. What one rank alone logs of its samples is withheld."""

    def log(self, x, y, logits, loss):
        self.log("rank", x[:, 0].mean(), on_step=False, on_epoch=True)
        if self.global_rank == 0:
            self.log("alone", loss, rank_zero_only=True)
            self.log("rate", 0.25, rank_zero_only=True)

    data = rows(60 * world())
    data.tensors[0][:, 0] = 1 + torch.arange(len(data)) % world()
    dp = private(noise_multiplier=0.2, expected_batch_size=len(data))
    (fit := trainer(dp, max_epochs=12)).fit(built(Still, log), loader(data, batch_size=60))
    assert fit.callback_metrics["rank"].item() == pytest.approx((1 + world()) / 2, rel=0.15)
    assert_same_on_all_ranks(fit.callback_metrics["rank"].item())
    assert "alone" not in fit.callback_metrics and fit.callback_metrics.get("rate") == (None if rank() else 0.25)


def groups_and_weights():
    """A group is whole on one rank, although its rows' indices belong to all."""
    model, ids = Counter(8), ["a", "a", "b", "c", "b", "b", "d", "a"]
    dp = private(noise_multiplier=0.0, expected_batch_size=4, max_grad_norm=0.25, group_by=ids)
    trainer(dp).fit(model, loader(range(8), batch_size=8))
    torch.testing.assert_close(model.weight.detach(), torch.tensor([0.25 / 4 / ids.count(i) ** 0.5 for i in ids]))

    model, dp = Counter(6), private(noise_multiplier=0.0, max_grad_norm=1.0)
    sampler = D.WeightedRandomSampler([1, 1, 0, 1, 0, 0], 8 * world())
    trainer(dp, max_epochs=1).fit(model, loader(range(6), sampler=sampler))
    torch.testing.assert_close(model.weight.detach(), sampler.weights.float() * 2 / 3)
    assert dp.report().entries == ((1, 0, 2),)


class Splitting(Net):
    def setup(self, stage):
        torch.manual_seed(rank())
        self.part, _ = D.random_split(rows(40), [30, 10])

    def train_dataloader(self):
        return loader(self.part)


class Gathering(Net):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.all_gather(self(batch[0]), sync_grads=True).mean(0), batch[1])


def refusals():
    last = rank() == world() - 1
    hooked = Net()
    if last:
        hooked.head.bias.register_hook(print)
    for words, model, data, dp in [
        ("differ in max_grad_norm", Net(), loader(), private(max_grad_norm=1.0 + last)),
        ("differ in dataset length", Net(), loader(rows(12 + last)), private()),
        ("differ in subset indices", Splitting(), None, private()),
        ("differ in subset indices", Net(), loader(sampler=D.SubsetRandomSampler([0, 1, 2 + last])), private()),
        (
            "differ in the groups",
            Net(),
            loader(),
            private(group_by=[row // 2 for row in range(12)] if last else [0, 1, 2, 3, 4, 5] * 2),
        ),
        (
            "differ in subset indices or sampler weights",
            Net(),
            loader(sampler=D.WeightedRandomSampler([1] * 12, 12) if last else None),
            private(),
        ),
        ("differ in their data", Net(), loader(rows(seed=int(last))), private()),
        ("head.bias", hooked, loader(), private()),
        ("all_gather", Gathering(), loader(), private()),
    ]:
        with pytest.raises(PrivacyError, match=words):
            trainer(dp).fit(model, data)


class Failing(Net):
    def training_step(self, batch, batch_idx):
        if self.global_step == 2 and self.global_rank == 1:
            raise KeyError("the cause")
        return self.loss(batch)


def shared_errors():
    for callbacks in [], [noiseless(rows())]:
        with pytest.raises((KeyError, RuntimeError), match="the cause"):
            trainer(*callbacks, max_steps=5).fit(Failing(), loader())


class Resetting(Net):
    def on_train_epoch_start(self):
        self.head.reset_parameters()


class Thawing(Net):
    """From ``epoch`` on, each rank trains one of two layers of the same shape."""

    def __init__(self, epoch):
        super().__init__(nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)))
        self.epoch = epoch

    def on_train_epoch_start(self):
        self.body[1][self.global_rank % 2].requires_grad_(self.current_epoch < self.epoch)


def unequal_layers():
    for epoch in 0, 1:
        with pytest.raises(PrivacyError, match="which parameters are trainable"):
            trainer(dp := noiseless(rows()), max_epochs=2).fit(Thawing(epoch), loader())
        assert dp.steps == epoch


class MixingLate(Net):
    def training_step(self, batch, batch_idx):
        x, y = batch
        if self.global_step == 3 and self.global_rank == 1:
            # A new use of a parameter sets off a check.
            return F.cross_entropy(self(x - x.mean(0)) * self.head.bias, y)
        return self.loss(batch)


def late_mixing():
    with pytest.raises(RuntimeError, match='method="loop"'):
        trainer(dp := noiseless(rows()), max_steps=5).fit(MixingLate(), loader())
    assert dp.steps == 3


class Augmented(D.Dataset):
    """Flips at random, from a generator of its own, and holds a path that differs from rank to rank."""

    def __init__(self):
        self.random = random.Random()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        x, y = rows()[index]
        return x + (self.random.random() < 0.5), y, f"node-{rank()}/{index}"


def augmentation():
    model, dp = built(), private()
    model.loss = lambda batch: Net.loss(model, batch[:2])
    trainer(dp).fit(model, loader(Augmented()))
    assert dp.steps == 1


class Files(D.Dataset):
    """Every part of an item is augmented. The last rank may list two of its files the other way round."""

    def __init__(self, generator, swapped, listed=True):
        self.generator, names = generator, [f"node-{rank()}/{index}.png" for index in range(12)]
        if swapped and rank() == world() - 1:
            names[3], names[7] = names[7], names[3]
        self.files = names if listed else dict(enumerate(names))

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return rows()[int(Path(self.files[index]).stem)][0] + self.generator.random(), 0


def augmented_files():
    for generator, listed in (random, False), (random.Random(), True):
        with pytest.raises(PrivacyError, match="differ in their data"):
            trainer(private()).fit(Net(), loader(Files(generator, True, listed)))
        trainer(private()).fit(Net(), loader(Files(generator, False, listed)))


def steady_steps_send_no_objects():
    sent = []
    with mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as gather:
        note = LambdaCallback(on_train_batch_end=lambda *_: sent.append(gather.call_count))
        trainer(noiseless(bags(), clipping="adaptive"), note, max_steps=5).fit(Logging(), loader(bags()))
    assert sent[1] == sent[-1] > 0


def unequal_schedules():
    def change(*_):
        dp.max_grad_norm += rank()

    with pytest.raises(PrivacyError, match="differ in max_grad_norm"):
        trainer(dp := private(), LambdaCallback(on_train_batch_end=change), max_steps=3).fit(Net(), loader())
    assert dp.steps == 1


def manual_optimization():
    """The public loss differs between the ranks, and its gradient is their mean."""
    model, twin = built(Adversarial, seed=rank()), built(Adversarial)
    twin.body.requires_grad_(False)
    nn.utils.vector_to_parameters(by_hand(twin, rows(), 0.5), twin.parameters())
    twin.requires_grad_()(1.0 + torch.arange(world())[:, None].expand(-1, 4)).square().mean().backward()
    torch.optim.SGD(twin.body.parameters(), lr=1.0).step()
    trainer(noiseless(rows()), max_epochs=1).fit(model, loader())
    torch.testing.assert_close(weights(model), weights(twin))


def plain_loop():
    """Bare, and in the wrapper that would broadcast a buffer at each of the ranks' uneven numbers of calls."""
    for data in bags(), bags((4,)):
        for wrap in lambda net: net, nn.parallel.DistributedDataParallel:
            net = built(seed=rank())
            net.register_buffer("constant", torch.tensor(float(rank())))
            model = wrap(net)
            ours = exact(model, loader(data, batch_size=2))
            train(ours, model, 2, lambda batch, model=model: F.cross_entropy(model(batch[0]), batch[1]))
            torch.testing.assert_close(weights(net), by_hand(built(), data, 0.5, steps=2))
            assert_same_on_all_ranks((weights(net).tolist(), net.constant.item(), ours.state_dict()))


def plain_noise():
    model = built()
    model.unused = nn.Parameter(torch.zeros(40_000))
    ours = training(model, loader(rows(60), batch_size=2), noise_multiplier=3.0, statistics="off")
    train(ours, model, 4)
    assert len(ours) == 30 // world()
    assert model.unused.std().item() == pytest.approx(WITH_NOISY_LOGS * 2 * 3.0 * 0.5 / (2 * world()), rel=0.02)


def plain_refusals():
    def failing(batch):
        if ours.steps == 1 and rank() == 1:
            raise KeyError("the cause")
        return model.loss(batch)

    model = built()
    with pytest.raises((KeyError, RuntimeError), match="the cause"):
        train(ours := exact(model, loader()), model, 3, failing)
    with pytest.raises(PrivacyError, match="differ in max_grad_norm"):
        training(model, max_grad_norm=1.0 + rank())
    with pytest.raises(PrivacyError, match="all_reduce"):
        train(training(model), model, 1, lambda batch: dist.all_reduce(batch[0]) or model.loss(batch))
    with pytest.raises(PrivacyError, match="which parameters are trainable"):
        next(iter(training(model))).backward(model.loss, parameters=(model.head if rank() else model).parameters())


class Flaky(D.Dataset):
    """Item 1, which is rank 1's, cannot be read while a file says so."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == 1 and Path(f"unreadable-{rank()}").exists():
            raise OSError("the cause")
        return rows()[index]


def plain_fetch_errors():
    """All ranks raise, and go on with a new iteration. The failed step is spent."""
    model, flag = built(), Path(f"unreadable-{rank()}")
    train(ours := exact(model, loader(Flaky())), model, 1)
    flag.touch()
    with pytest.raises((OSError, RuntimeError), match="the cause"):
        next(iter(ours)).backward(model.loss)
    flag.unlink()
    train(ours, model, 1)
    torch.testing.assert_close(weights(model), by_hand(built(), rows(), 0.5, steps=2))
    assert ours.steps == 3


def fabric():
    fabric, net = L.Fabric(strategy="ddp", **PLACE), built()
    fabric.launch()
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=1.0))
    ours = exact(model, fabric.setup_dataloaders(loader()))
    train(ours, model, 2, lambda batch: F.cross_entropy(model(batch[0]), batch[1]), optimizer)
    torch.testing.assert_close(weights(net), by_hand(built(), rows(), 0.5, steps=2))


def random_hooks():
    model = built(Resetting)
    trainer(private(), max_epochs=2).fit(model, loader(sampler=D.DistributedSampler(rows(), world(), rank())))
    assert_same_on_all_ranks(weights(model).tolist())


def checkpoint():
    fit = trainer(private(expected_batch_size=4), max_steps=10)
    fit.fit(built(), loader(rows(28)))
    fit.save_checkpoint("ten.ckpt")
    trainer(dp := private(expected_batch_size=4), max_steps=12).fit(built(), loader(rows(28)), ckpt_path="ten.ckpt")
    assert dp.steps == 12


class Dying(Net):
    def on_train_batch_start(self, batch, batch_idx):
        how, victim = os.environ["DEATH"].split()
        if self.global_step == 2 and self.global_rank == int(victim):
            Path("died").touch()
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyError("the cause")


def death():
    trainer(private(), max_steps=10**6).fit(Dying(), loader())


def parent():
    """Runs only in the process that starts the others."""
    data = rows()
    for strategy in PerSampleStrategy(start_method="fork"), "ddp_notebook", "ddp_spawn":
        model, dp = built(), noiseless(data)
        expected = by_hand(model, data, 0.5, steps=2)
        trainer(dp, strategy=strategy, max_steps=2).fit(model, loader(data))
        torch.testing.assert_close(weights(model), expected)
        assert dp.steps == 2 and dp.epsilon == float("inf") and "head.weight" in dp.explain()
    dp = private(target_epsilon=3.0, total_steps=6, clipping="adaptive")
    for strategy, steps in ("ddp_fork", 3), (PerSampleStrategy(start_method="spawn"), 6):
        trainer(dp, strategy=strategy, max_steps=3).fit(built(), loader(data))
        assert dp.steps == dp.report().steps == steps and dp.report().method == "graph"
    assert 2.95 < dp.epsilon == dp.report().epsilon <= 3


def shared_memory():
    # Its ranks then start without importing anything.
    multiprocessing.set_forkserver_preload(["tests.plugin.ranks"])
    data = rows()
    for privacy, strategy in [
        (True, DDPStrategy(start_method="forkserver")),
        (True, "ddp_fork"),
        (False, PerSampleStrategy(start_method="fork")),
    ]:
        # An earlier spawn leaves a model in shared memory.
        model, expected = built().share_memory(), by_hand(built(), data, 0.5 if privacy else None, steps=2)
        trainer(*[noiseless(data)] * privacy, strategy=strategy, max_steps=2).fit(model, loader(data, batch_size=6))
        torch.testing.assert_close(weights(model), expected)


def fail(*_, **__):
    raise KeyError("the cause")


class Interrupting(Net):
    """Interrupts the parent alone, as a notebook may, and notes how far the ranks go."""

    def on_train_batch_end(self, *_):
        if self.global_rank == 0:
            Path(f"step-{self.global_step}").touch()
            if self.global_step == 2:
                os.kill(os.getppid(), signal.SIGINT)


def failed_children():
    for strategy, model, words, steps in [
        (DDPStrategy(start_method="forkserver"), Failing(), "the cause", 2),
        (PerSampleStrategy(start_method="fork"), MixingLate(), 'method="loop"', 3),
    ]:
        dp = private(expected_batch_size=12, clipping="adaptive")
        with pytest.raises(Exception, match=words):
            trainer(dp, strategy=strategy, max_steps=5).fit(model, loader())
        assert dp.steps == steps and dp.epsilon > 0

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(SystemExit):
        trainer(dp := private(), strategy="ddp_fork", max_steps=10**6).fit(Interrupting(), loader())
    signal.signal(signal.SIGINT, handler)
    assert 0 <= dp.steps - len(list(Path().glob("step-*"))) <= 1
    assert not list(Path(tempfile.gettempdir()).glob(f"lightning-persample-*-{os.getpid()}-*"))

    with pytest.raises(Exception, match="the cause"):
        trainer(LambdaCallback(setup=fail), strategy=PerSampleStrategy(start_method="fork")).fit(Net(), loader())
    model = Net()
    model.configure_callbacks = private
    with pytest.raises(Exception, match="configure_callbacks makes DifferentialPrivacy inside"):
        trainer(strategy="ddp_fork").fit(model, loader())


SCENARIOS = {
    "all": [
        updates,
        compiled,
        order,
        clipping_modes,
        noise,
        draws,
        logs,
        list_metrics,
        curves,
        groups_and_weights,
        refusals,
        augmentation,
        augmented_files,
        steady_steps_send_no_objects,
        unequal_schedules,
        manual_optimization,
        shared_errors,
        random_hooks,
        unequal_layers,
        late_mixing,
        checkpoint,
    ],
    "updates": [updates, noise, logs],
    "plain": [plain_loop, plain_noise, plain_refusals, plain_fetch_errors, fabric],
    "parent": [parent, shared_memory, failed_children],
}

if __name__ == "__main__":
    names, devices, nodes, accelerator = sys.argv[1:]
    PLACE.update(devices=int(devices), num_nodes=int(nodes), accelerator=accelerator)
    for name in names.split(","):
        if globals()[name] in SCENARIOS["plain"] and not dist.is_initialized():
            dist.init_process_group("gloo")
        globals()[name]()
        with open(f"passed-{rank()}", "a") as file:
            print(name, file=file)
