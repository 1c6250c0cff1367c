"""Batches of samples of different sizes, on one device: with the strategy, the callback, or both."""

import os
import weakref
from collections import namedtuple
from queue import SimpleQueue

import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional as F
from torch.utils import data as D
from torchmetrics.classification import MulticlassAccuracy

from lightning_persample import PerSampleStrategy
from lightning_persample.data._logical_batch import LogicalBatch
from tests.plugin.parts import Counter, Net, bags, by_hand, drained, loader, noiseless, pad, rows, trainer, weights

Pair = namedtuple("Pair", "x y")


class AnyForm(Net):
    def loss(self, batch):
        if isinstance(batch, torch.Tensor):
            return self(batch).square().mean()
        return super().loss((batch["x"], batch["y"]) if isinstance(batch, dict) else batch)


def stacking(samples):
    return torch.stack([x for x, _ in samples]), torch.tensor([y for _, y in samples])


FORMS = {
    "tensors": ([x for x, _ in bags()], D.default_collate),
    "tuples": (bags(), D.default_collate),
    "named tuples": ([Pair(*bag) for bag in bags()], D.default_collate),
    "dicts": ([{"x": x.numpy(), "y": y} for x, y in bags()], D.default_collate),
    "padded": (bags(), pad),
    "stacked": (bags(), stacking),
    "stacked, no two alike": (bags((3, 1, 4)), stacking),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("strategy", "privacy", "workers"), [(True, False, 0), (True, False, 1), (True, True, 0), (False, True, 1)]
)
def test_a_step_is_the_mean_of_the_samples_own_gradients(form, strategy, privacy, workers):
    model, (data, collate) = AnyForm(), FORMS[form]
    expected = by_hand(model, data, 0.5 if privacy else None, steps=2, collate=collate)
    fit = trainer(*[noiseless(data)] * privacy, strategy="per_sample" if strategy else "auto", max_steps=2)
    fit.fit(model, loader(data, batch_size=len(data), collate_fn=collate, num_workers=workers))
    torch.testing.assert_close(weights(model), expected)


class Stream(D.IterableDataset):
    def __iter__(self):
        return iter(bags())


@pytest.mark.parametrize("data", [bags(), Stream()])
def test_accumulated_batches_of_unequal_sizes_give_the_mean_over_their_samples(data):
    model = Net()
    expected = by_hand(model, bags(), steps=2)
    strategy = PerSampleStrategy(micro_batch_size=2)
    trainer(strategy=strategy, accumulate_grad_batches=3, max_epochs=2).fit(model, loader(data))
    torch.testing.assert_close(weights(model), expected)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {},
        lambda: {"shuffle": True, "drop_last": True, "generator": torch.Generator().manual_seed(0)},
        lambda: {"sampler": D.WeightedRandomSampler(range(10), 9, generator=torch.Generator().manual_seed(0))},
        lambda: {"batch_size": 1, "batch_sampler": [[7, 7, 1], [0], [3, 4]]},
    ],
)
def test_the_loaders_sampler_is_honoured(options):
    def steps(strategy):
        model, gradients = Counter(10), []
        model.on_before_optimizer_step = lambda _: gradients.append(model.weight.grad.clone())
        trainer(strategy=strategy, max_epochs=2).fit(model, loader(range(10), **options()))
        return gradients

    torch.testing.assert_close(steps("per_sample"), steps("auto"))


class Stacked(D.Dataset):
    def __len__(self):
        return 12

    def __getitems__(self, indices):
        return rows()[indices]


@pytest.mark.parametrize(
    "data",
    [
        loader(),
        loader(list(loader()), batch_size=None),
        loader(Stacked(), collate_fn=tuple),
        list(loader()).__iter__,
    ],
)
@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.LBFGS])
def test_ordinary_batches_train_as_without_the_strategy(data, optimizer):
    results = []
    for strategy in "auto", "per_sample":
        torch.manual_seed(0)
        model = Net()
        model.configure_optimizers = lambda model=model: optimizer(model.parameters(), lr=0.01)
        trainer(strategy=strategy, max_steps=2).fit(model, data() if callable(data) else data)
        results.append(weights(model))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_batch_norm_trains_as_without_the_strategy():
    states = []
    for strategy in "auto", "per_sample":
        torch.manual_seed(0)
        model = Net(nn.BatchNorm1d(6))
        trainer(strategy=strategy, max_steps=3).fit(model, loader())
        states.append(model.state_dict())
    torch.testing.assert_close(*states)


def test_a_gradient_scaler_without_privacy():
    model, data = Net(), bags()
    expected = by_hand(model, data)
    plugin = MixedPrecision("16-mixed", "cpu", scaler=torch.amp.GradScaler("cpu", init_scale=256))
    trainer(strategy="per_sample", plugins=[plugin]).fit(model, loader(data, batch_size=len(data)))
    torch.testing.assert_close(weights(model), expected, atol=0.01, rtol=0)


class Evaluated(Net):
    def __init__(self):
        super().__init__()
        self.accuracy = MulticlassAccuracy(3, average="micro")
        self.order, self.batches = [], 0

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.order += batch[0][:, 0, 0].tolist()
        self.accuracy(self(batch[0]), batch[1])
        self.log("loss", self.loss(batch))
        self.log("accuracy", self.accuracy)

    test_step = validation_step

    def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx=0):
        self.batches += 1

    def predict_step(self, batch):
        x = batch[0]
        return {
            "logits": self(x),
            "rows": self.body(x),
            "top": self(x).max(1).values.squeeze(),
            "n": [len(x[0])] * len(x),
        }


LENGTHS = (3, 3, 1, 7, 7, 2, 5, 3, 9, 1, 4)


@pytest.mark.parametrize("stage", ["fit", "validate", "test"])
@pytest.mark.parametrize(
    ("by_callback", "options"),
    [
        (False, {}),
        (True, {}),
        (False, {"num_workers": 1}),
        (False, {"collate_fn": pad}),
        (True, {"collate_fn": stacking}),
    ],
)
def test_evaluation_takes_ragged_batches_in_order(stage, by_callback, options):
    model, data = Evaluated(), bags(LENGTHS)
    strategy = "auto" if by_callback else PerSampleStrategy(micro_batch_size=3)
    run = trainer(*[noiseless(data)] * by_callback, strategy=strategy, num_sanity_val_steps=0, max_epochs=1)
    others = [loader([(-x, y) for x, y in data], **options)] if stage == "fit" else []
    getattr(run, stage)(model, *others, loader(data, **options))
    logits, labels = torch.cat([model(x[None]) for x, _ in data]).detach(), torch.tensor([y for _, y in data])
    assert model.order == [x[0, 0].item() for x, _ in data] and model.batches == (0 if stage == "test" else 3)
    torch.testing.assert_close(run.callback_metrics["loss"], F.cross_entropy(logits, labels))
    torch.testing.assert_close(run.callback_metrics["accuracy"], (logits.argmax(1) == labels).float().mean())


def test_several_evaluation_loaders():
    model = Evaluated()
    results = trainer(strategy="per_sample").validate(model, [loader(Stream()), loader(bags((2, 5)))], verbose=False)
    for index, data in enumerate([bags(), bags((2, 5))]):
        expected = torch.stack([model.loss(pad([bag])) for bag in data]).mean().item()
        assert results[index][f"loss/dataloader_idx_{index}"] == pytest.approx(expected)


@pytest.mark.parametrize("workers", [0, 1])
def test_predictions_come_in_the_original_order(workers):
    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            self.indices = batch_indices

    model, data, writer = Evaluated(), bags(LENGTHS), Writer("epoch")
    batches = trainer(writer, strategy="per_sample").predict(model, loader(data, num_workers=workers))
    torch.save(batches, "predictions.pt")
    logits = torch.cat([model(x[None]) for x, _ in data]).detach()
    torch.testing.assert_close(torch.cat([batch["logits"] for batch in batches]), logits)
    torch.testing.assert_close(torch.cat([batch["top"] for batch in batches]), logits.max(1).values)
    torch.testing.assert_close([row for batch in batches for row in batch["rows"]], [model.body(x) for x, _ in data])
    assert tuple(n for batch in batches for n in batch["n"]) == LENGTHS
    assert writer.indices == [[[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]]


@pytest.mark.parametrize("privacy", [False, True])
def test_only_one_micro_batch_is_alive_at_a_time(privacy):
    alive, most = SimpleQueue(), SimpleQueue()

    class Watching(Net):
        def training_step(self, batch, batch_idx):
            earlier = [reference for reference in drained(alive) if reference() is not None]
            most.put(len(earlier))
            for reference in *earlier, weakref.ref(batch[0]):
                alive.put(reference)
            return self.loss(batch)

    data = bags(range(1, 41))
    trainer(*[noiseless(data)] * privacy, strategy="per_sample").fit(Watching(), loader(data, batch_size=40))
    # Lightning holds the first micro-batch for its hooks.
    counts = drained(most)
    assert len(counts) >= 40 and max(counts[-39:]) <= 2


def test_one_device_leaves_no_process_group_or_rank_behind():
    environment = dict(os.environ)
    trainer(strategy=PerSampleStrategy(start_method="spawn")).fit(Net(), loader())
    assert not torch.distributed.is_initialized() and "LOCAL_RANK" not in os.environ.keys() - environment.keys()


def test_what_the_strategy_does_not_take():
    with pytest.raises(TypeError, match="find_unused_parameters"):
        PerSampleStrategy(find_unused_parameters=True)
    with pytest.raises(ValueError, match="spwan"):
        PerSampleStrategy(start_method="spwan")
    model = Net()
    model.automatic_optimization = False
    with pytest.raises(ValueError, match="manual optimization"):
        trainer(strategy="per_sample").fit(model, loader())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("privacy", [False, True])
def test_cuda_with_pinned_batches_from_workers(privacy, monkeypatch):
    model, data, pinned, pin = Net(), bags(), [], LogicalBatch.pin_memory

    def note(batch):
        pinned.extend(micro.batch[0].is_pinned() for micro in pin(batch).micros)
        return batch

    monkeypatch.setattr(LogicalBatch, "pin_memory", note)
    expected = by_hand(model, data, 0.5 if privacy else None)
    run = trainer(*[noiseless(data)] * privacy, strategy="per_sample", accelerator="cuda", devices=1)
    run.fit(model, loader(data, batch_size=len(data), num_workers=1, pin_memory=True))
    torch.testing.assert_close(weights(model), expected, atol=1e-4, rtol=0)
    assert pinned and all(pinned)
