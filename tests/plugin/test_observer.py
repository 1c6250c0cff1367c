"""PerSampleGradients through a real Trainer: what it reports, and that training does not notice it."""

import copy
import pickle
import warnings
from queue import SimpleQueue

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchmetrics import SumMetric

from lightning_persample import PerSampleEngine, PerSampleGradients, PerSampleStrategy
from lightning_persample.tracking._history import HistoryLogger, read_history
from tests.plugin.parts import drained
from tests.tracking.fits import Classifier, private, quiet_trainer


def dataset(size=24):
    inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(1))
    return TensorDataset(inputs + 1, (inputs[:, 0] > -1).long())


class Augmented(TensorDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + 0.1 * torch.randn(4), label


def own_gradients(model, items):
    """`[B, P]`, one backward an item."""
    model = copy.deepcopy(model).double()
    losses = [cross_entropy(model.net(inputs[None].double()), label[None]) for inputs, label in items]
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]
    return torch.stack([torch.cat([part.flatten() for part in gradient]) for gradient in gradients]).float()


def noise_scale(gradients):
    spread = gradients.var(0).sum()
    return spread / (gradients.mean(0).square().sum() - spread / len(gradients))


class Stateful(Classifier):
    """Dropout, a metric, a counter and logged values: all that an extra pass could disturb."""

    def __init__(self, middle=None):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), middle or nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 2))
        self.seen, self.calls, self.losses = SumMetric(), 0, []

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.seen(len(batch[0]))
        self.calls += 1
        self.losses.append(loss.item())
        self.log("loss", loss, on_epoch=True, batch_size=len(batch[0]))
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)}]


class Manual(Stateful):
    def __init__(self, style="usual"):
        super().__init__()
        self.automatic_optimization, self.style = False, style

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()

        def closure():
            loss = Stateful.training_step(self, batch, batch_idx)
            loss.backward() if self.style == "plain backward" else self.manual_backward(loss)
            return loss

        if self.style == "step first":
            optimizer.step()
            self.lr_schedulers().step()
            optimizer.zero_grad()
            closure()
        elif self.style == "closure":
            optimizer.zero_grad()
            optimizer.step(closure=closure)
        else:
            closure()
            if batch_idx % 2:
                self.clip_gradients(optimizer, 0.5, "norm")
                optimizer.step()
                optimizer.zero_grad()
                self.lr_schedulers().step()


class Alternating(Stateful):
    """Two optimizers in turn, as in a GAN."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[layer].parameters(), lr=0.1) for layer in (0, 3)]


class SecondOrder(Stateful):
    def configure_optimizers(self):
        # With dropout and no line search, a higher rate can overshoot to where every gradient is exactly zero.
        return torch.optim.LBFGS(self.parameters(), lr=0.01, max_iter=3)


class MovingAverage(Stateful):
    """Moves a frozen copy of a layer inside the step, as self-supervised methods move their teacher."""

    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(4, 8).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        self.teacher.weight.data.lerp_(self.net[0].weight.data, 0.1)
        return super().training_step(batch, batch_idx)


class Skipping(Stateful):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return None if batch_idx == 1 else loss


class Thawing(Stateful):
    def on_train_batch_start(self, batch, batch_idx):
        self.net[0].requires_grad_(self.global_step >= 3)


class Gathering(Stateful):
    def training_step(self, batch, batch_idx):
        self.log("labels", self.all_gather(batch[1]).float().mean(), sync_dist=True)
        return super().training_step(batch, batch_idx)


class Consuming(Stateful):
    """Changes its batch in place, and needs a value that its own hook sets."""

    def on_train_batch_start(self, batch, batch_idx):
        self.gain = 1 + torch.rand(())

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + torch.randn_like(batch[0]), batch[1]]

    def training_step(self, batch, batch_idx):
        return super().training_step([batch.pop(0).mul_(self.gain), batch.pop(0)], batch_idx)


def scaled_half():
    return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))}


SET_UPS = {
    "dropout": (Stateful, dict),
    "accumulation": (Stateful, lambda: {"accumulate_grad_batches": 2}),
    "bf16-mixed": (Stateful, lambda: {"precision": "bf16-mixed"}),
    "bf16-true": (Stateful, lambda: {"precision": "bf16-true"}),
    "64-true": (Stateful, lambda: {"precision": "64-true"}),
    "gradient scaler": (Stateful, scaled_half),
    "batch norm": (lambda: Stateful(nn.BatchNorm1d(8)), dict),
    "manual": (Manual, dict),
    "manual, plain backward": (lambda: Manual("plain backward"), dict),
    "manual, step first": (lambda: Manual("step first"), dict),
    "manual, closure": (lambda: Manual("closure"), dict),
    "manual, two optimizers": (Alternating, dict),
    "lbfgs": (SecondOrder, dict),
    "moving average": (MovingAverage, dict),
    "skipped batch": (Skipping, dict),
    "skipped batch with batch norm": (lambda: Skipping(nn.BatchNorm1d(8)), dict),
    "lazy layer": (lambda: Stateful(nn.LazyLinear(8)), dict),
    "spectral norm": (lambda: Stateful(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))), dict),
    "thawed layer": (Thawing, lambda: {"reload_dataloaders_every_n_epochs": 1}),
    "changed batch": (Consuming, dict),
}


def outcome(make_model, callbacks, workers=0, **arguments):
    L.seed_everything(0, workers=True, verbose=False)
    model = make_model()
    loader = DataLoader(Augmented(*dataset(23).tensors), batch_size=5, shuffle=True, num_workers=workers)
    trainer = quiet_trainer(*callbacks, **arguments)
    trainer.fit(model, loader)
    return {
        "state": model.state_dict(),
        "trainable": [parameter.requires_grad for parameter in model.parameters()],
        "counts": [model.calls, model.seen.compute(), trainer.global_step],
        "losses": model.losses,
        "logged": dict(trainer.callback_metrics),
        "random": torch.get_rng_state(),
    }


@pytest.mark.parametrize("name", SET_UPS)
def test_training_comes_out_bit_for_bit_as_without_it(name):
    make_model, arguments = SET_UPS[name]
    observer = PerSampleGradients(every_n_steps=1)
    observed = outcome(make_model, [observer], **arguments())
    torch.testing.assert_close(observed, outcome(make_model, [], **arguments()), rtol=0, atol=0)
    assert (observer.latest.norms() > 0).any()
    assert observer.item_norms.isfinite().sum() >= 18


@pytest.mark.slow
def test_loader_workers_draw_the_same_with_it():
    observer = PerSampleGradients(every_n_steps=2)
    torch.testing.assert_close(outcome(Stateful, [observer], 1), outcome(Stateful, [], 1), rtol=0, atol=0)
    assert len(observer.latest.norms()) == 3


@pytest.mark.parametrize("name", ["dropout", "batch norm", "manual, closure", "gradient scaler", "changed batch"])
def test_grad_sample_averages_to_the_gradient_of_that_very_step(name):
    make_model, arguments = SET_UPS[name]
    sizes = []

    def compare(trainer, module, optimizer):
        for parameter in module.parameters():
            tolerance = 5e-3 if name == "gradient scaler" else 1e-5
            torch.testing.assert_close(parameter.grad_sample.mean(0), parameter.grad, rtol=0, atol=tolerance)
        sizes.append(len(parameter.grad_sample))

    def is_gone(trainer, module, *_):
        assert not any(hasattr(parameter, "grad_sample") for parameter in module.parameters())

    checks = LambdaCallback(on_before_optimizer_step=compare, on_train_batch_start=is_gone, on_train_end=is_gone)
    outcome(make_model, [checks, PerSampleGradients(grad_sample=True)], **arguments())
    assert sizes == [5, 5, 5, 5, 3] * 2


def test_latest_holds_each_samples_own_gradient_at_the_weights_before_the_step():
    model, observer = Classifier(), PerSampleGradients(every_n_steps=1)
    expected = own_gradients(model, dataset())
    quiet_trainer(observer, max_epochs=1).fit(model, DataLoader(dataset(), batch_size=24))
    found = torch.cat([gradient.flatten(1) for gradient in observer.latest.materialize().values()], 1)
    torch.testing.assert_close(found, expected)
    assert observer.latest.method == "graph"
    assert "net.0.weight" in observer.explain()


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        dict,
        lambda: {"accumulate_grad_batches": 3},
        lambda: {"devices": 2, "strategy": "ddp_spawn", "accumulate_grad_batches": 2},
        lambda: {"devices": 2, "strategy": PerSampleStrategy(start_method="fork", micro_batch_size=5)},
    ],
    ids=["one batch", "accumulated", "stock ddp", "per-sample strategy"],
)
def test_a_steps_statistics_cover_all_of_its_batches_and_ranks(tmp_path, arguments):
    arguments = arguments()
    model, observer = Classifier(), PerSampleGradients(every_n_steps=1)
    gradients, before = own_gradients(model, dataset()), nn.utils.parameters_to_vector(model.parameters())
    batch_size = 24 // arguments.get("devices", 1) // arguments.get("accumulate_grad_batches", 1)
    trainer = quiet_trainer(observer, max_epochs=1, logger=HistoryLogger(tmp_path), **arguments)
    trainer.fit(model, DataLoader(dataset(), batch_size=batch_size, shuffle=True))

    row = {key: values[0] for key, values in read_history(tmp_path).items()}
    norms = gradients.norm(dim=1)
    torch.testing.assert_close(observer.item_norms, norms)
    assert sum(row["grad_norm/histogram"]["counts"]) == 24
    assert row["grad_norm/p25"] == pytest.approx(norms.quantile(0.25).item(), rel=0.006)
    assert row["grad_norm/layer/net.0"] == pytest.approx(gradients[:, :40].norm(dim=1).mean().item(), rel=1e-5)
    assert row["grad_noise_scale"] == pytest.approx(noise_scale(gradients).item(), rel=1e-4)
    torch.testing.assert_close(nn.utils.parameters_to_vector(model.parameters()), before - 0.1 * gradients.mean(0))
    assert "net.0.weight" in observer.explain()


@pytest.mark.slow
def test_stock_ddp_trains_the_same_with_it():
    def weights(*callbacks):
        torch.manual_seed(0)
        model = Gathering(nn.BatchNorm1d(8))
        trainer = quiet_trainer(Seed(), *callbacks, devices=2, strategy="ddp_fork", accumulate_grad_batches=2)
        trainer.fit(model, DataLoader(dataset(), batch_size=4, shuffle=True))
        return model.state_dict()

    torch.testing.assert_close(weights(PerSampleGradients(every_n_steps=1)), weights(), rtol=0, atol=0)


class Seed(L.Callback):
    def setup(self, trainer, module, stage):
        torch.manual_seed(trainer.global_rank)


@pytest.mark.parametrize(
    ("observer", "accumulate", "batches", "rows"),
    [
        ({}, 1, [3, 7, 11], [3, 7, 11]),
        ({"every_n_steps": 5}, 1, [4, 9], [4, 9]),
        ({"every_n_steps": 3}, 2, [4, 5, 10, 11], [2, 5]),
        ({"grad_sample": True}, 1, list(range(12)), [3, 7, 11]),
    ],
)
def test_only_observed_steps_run_anything_extra(tmp_path, observer, accumulate, batches, rows):
    queue = SimpleQueue()

    class Counting(Classifier):
        def training_step(self, batch, batch_idx):
            queue.put(batch_idx)
            return super().training_step(batch, batch_idx)

    arguments = {"log_every_n_steps": 4, "accumulate_grad_batches": accumulate, "logger": HistoryLogger(tmp_path)}
    quiet_trainer(PerSampleGradients(**observer), max_epochs=1, **arguments).fit(Counting(), DataLoader(dataset(), 2))
    calls = drained(queue)
    assert [batch for batch in range(12) if calls.count(batch) > 1] == batches
    assert list(read_history(tmp_path)["grad_norm/histogram"]) == rows


@pytest.mark.parametrize(("name", "words"), [("batch norm", "share"), ("manual, two optimizers", "first backward")])
def test_it_says_once_when_the_figures_mean_something_else(name, words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outcome(SET_UPS[name][0], [PerSampleGradients(every_n_steps=1)])
    assert sum(words in str(warning.message) for warning in caught) == 1


class Pooling(Classifier):
    def training_step(self, batch, batch_idx):
        return self.net(batch).mean(1).square().sum(1).mean()


def bag_norms(model, bags):
    alone = [torch.autograd.grad(model.training_step(bag[None], 0), list(model.parameters())) for bag in bags]
    return torch.stack([nn.utils.get_total_norm(gradients) for gradients in alone])


def padded(bags):
    return pad_sequence(bags, batch_first=True)


def test_a_model_that_sees_padding_is_observed_on_unpadded_samples():
    model, observer = Pooling(lr=0), PerSampleGradients(every_n_steps=1)
    bags = [torch.randn(rows, 4) for rows in (3, 9, 1, 5)]
    with pytest.warns(UserWarning, match="padd"):
        quiet_trainer(observer).fit(model, DataLoader(bags, batch_size=4, collate_fn=padded))
    torch.testing.assert_close(observer.item_norms, bag_norms(model, bags))


@pytest.mark.slow
def test_ragged_samples_on_two_ranks_of_which_one_runs_out():
    model, observer = Pooling(lr=0), PerSampleGradients(grad_sample=True)
    bags = [torch.randn(rows, 4) for rows in (3, 9, 1, 5, 3)]
    trainer = quiet_trainer(observer, devices=2, strategy=PerSampleStrategy(start_method="fork"))
    trainer.fit(model, DataLoader(bags, batch_size=2))
    torch.testing.assert_close(observer.item_norms, bag_norms(model, bags))


@pytest.mark.parametrize("method", ["auto", "loop"])
def test_a_skipped_batch_is_not_taken_for_zero_gradients(method):
    observer = PerSampleGradients(every_n_steps=1, method=method)
    quiet_trainer(observer, max_epochs=1).fit(Skipping(), DataLoader(dataset(), batch_size=12))
    assert observer.item_norms.isnan().tolist() == [False] * 12 + [True] * 12
    assert observer.latest is None


def test_an_item_with_a_non_finite_gradient_ranks_first():
    items, observer = dataset(), PerSampleGradients(every_n_steps=1)
    items.tensors[0][20] = torch.nan
    quiet_trainer(observer, max_epochs=1, logger=HistoryLogger(".")).fit(Classifier(), DataLoader(items, batch_size=24))
    assert observer.item_norms.isfinite().sum() == 23
    assert observer.item_norms[20] == torch.inf
    assert read_history(".")["grad_norm/histogram"][0]["counts"][-1] == 1


def test_the_hardest_items_are_among_those_observed():
    model, observer = Classifier(lr=0), PerSampleGradients(every_n_steps=2)
    with pytest.raises(RuntimeError, match="No item has been observed"):
        observer.hardest(3)
    quiet_trainer(observer, max_epochs=1).fit(model, DataLoader(dataset(), batch_size=12))
    expected = own_gradients(model, dataset()).norm(dim=1)[12:].topk(3)
    torch.testing.assert_close(tuple(observer.hardest(3)), (expected.indices + 12, expected.values))
    assert sorted(observer.hardest(100).indices.tolist()) == list(range(12, 24))
    with pytest.raises(ValueError, match=r"k .* 0"):
        observer.hardest(0)


@pytest.mark.parametrize("method", ["graph", "loop"])
@pytest.mark.parametrize("count", [2, 30])
def test_inner_products_with_other_gradients(count, method):
    model, observer, others = Classifier(lr=0), PerSampleGradients(every_n_steps=1), list(dataset(60))[-count:]
    quiet_trainer(observer, max_epochs=1).fit(model, DataLoader(dataset(), batch_size=24))
    engine = PerSampleEngine(model, lambda batch: model.training_step(batch, 0), method=method)
    expected = own_gradients(model, dataset()) @ own_gradients(model, others).T
    torch.testing.assert_close(observer.latest.gram(engine(others)), expected)
    torch.testing.assert_close(observer.latest.gram(observer.latest), observer.latest.gram())
    model.net[0].bias.requires_grad_(False)
    with pytest.raises(ValueError, match=r"'net\.0\.bias'"):
        observer.latest.gram(engine(others))
    with pytest.raises(TypeError, match="found Tensor"):
        observer.latest.gram(expected)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(dataset())


@pytest.mark.parametrize("loader", [DataLoader(Stream(), batch_size=24), DataLoader(dataset(), batch_size=1)])
def test_streams_and_single_samples_are_observed(loader):
    model, observer = Classifier(lr=0), PerSampleGradients(every_n_steps=1)
    quiet_trainer(observer, max_epochs=1).fit(model, loader)
    expected = own_gradients(model, dataset()).norm(dim=1)
    torch.testing.assert_close(observer.latest.norms(), expected[-loader.batch_size :])
    assert (observer.item_norms is None) == isinstance(loader.dataset, Stream)


@pytest.mark.slow
def test_item_norms_go_on_after_a_resume():
    def run(epochs, **arguments):
        torch.manual_seed(0)
        observer = PerSampleGradients(every_n_steps=1)
        trainer = quiet_trainer(observer, max_epochs=epochs)
        trainer.fit(Classifier(), DataLoader(dataset(), batch_size=8), **arguments)
        trainer.save_checkpoint("last.ckpt")
        return observer.item_norms

    unbroken, first = run(3), run(1)
    checkpoint = torch.load("last.ckpt", weights_only=True)
    assert not torch.allclose(first, unbroken)
    torch.testing.assert_close(run(3, ckpt_path="last.ckpt"), unbroken)

    checkpoint["callbacks"]["PerSampleGradients"]["version"] = 2
    torch.save(checkpoint, "newer.ckpt")
    with pytest.raises(ValueError, match="version 2"):
        run(3, ckpt_path="newer.ckpt")


def test_it_can_be_used_again_after_an_error_a_search_or_pickling():
    def fail(*_):
        raise KeyError("the user's own")

    model, observer, loader = Classifier(), PerSampleGradients(grad_sample=True), DataLoader(dataset(), batch_size=8)
    with pytest.raises(KeyError):
        quiet_trainer(observer, LambdaCallback(on_after_backward=fail)).fit(model, loader)
    assert not any(hasattr(parameter, "grad_sample") for parameter in model.parameters())

    observer = pickle.loads(pickle.dumps(observer))
    trainer = quiet_trainer(observer)
    Tuner(trainer).lr_find(model, loader, num_training=3, update_attr=False)
    trainer.fit(model, DataLoader(dataset(10), batch_size=8))
    assert observer.item_norms.isfinite().tolist() == [True] * 10
    assert pickle.loads(pickle.dumps(observer)).item_norms.equal(observer.item_norms)


@pytest.mark.parametrize("order", [1, -1])
def test_it_is_refused_beside_privacy(order):
    trainer = quiet_trainer(*[PerSampleGradients(), private()][::order])
    with pytest.raises(RuntimeError, match='statistics="exact"'):
        trainer.fit(Classifier(), DataLoader(dataset(), batch_size=8))
    assert trainer.global_step == 0


def test_a_loader_without_samples_is_refused_at_the_first_batch():
    trainer = quiet_trainer(PerSampleGradients(every_n_steps=50))
    with pytest.raises(RuntimeError, match="batch_size=None"):
        trainer.fit(Classifier(), DataLoader([dataset().tensors], batch_size=None))


@pytest.mark.parametrize(
    "arguments", [{"every_n_steps": value} for value in (0, -1, 2.5, "5", True)] + [{"method": "fast"}]
)
def test_a_wrong_argument_is_named(arguments):
    ((name, value),) = arguments.items()
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        PerSampleGradients(**arguments)
