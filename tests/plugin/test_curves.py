"""What a private fit logs, returns and stores: noisy means under the same keys, and never a raw or made-up value."""

import math
import warnings

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch.nn import functional as F
from torchmetrics import AUROC, CatMetric, MaxMetric, MeanMetric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassPrecision, MulticlassRecall

from lightning_persample.tracking._history import HistoryLogger, read_history
from tests.plugin.parts import Net, loader, noiseless, private, rows, trainer
from tests.privacy.test_training import exact, train

pytestmark = pytest.mark.filterwarnings("ignore:seed=")
both_methods = pytest.mark.parametrize("method", ["graph", "loop"])


class Still(Net):
    """Its weights stay as they are, so each true mean is the same at every step. ``also`` runs in the step."""

    def __init__(self, also=lambda *_: None, **metrics):
        super().__init__()
        self.also = also
        for name, metric in metrics.items():
            self.add_module(name, metric)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(logits := self(x), y)
        self.also(self, x, y, logits, loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


def truth(model, data):
    x, y = data.tensors
    logits = model(x).detach()
    return x, y, logits, F.cross_entropy(logits, y).item()


def logged(fit):
    return {name: value.item() for name, value in fit.callback_metrics.items() if not name.startswith("privacy/")}


@both_methods
def test_without_noise_logs_metrics_and_outputs_are_means_over_the_draw(method):
    class Logging(Still):
        def training_step(self, batch, batch_idx):
            x, y = batch
            self.log("value", self.accuracy(self(x), y))
            self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
            self.log("mean", x[:, 0].mean(), True, on_step=True, on_epoch=True, batch_size=4)
            self.log_dict({"sum": x.sum().item()}, reduce_fx="sum")
            self.log("most", x.max(), reduce_fx=torch.max)
            self.log("rate", 0.25)
            return {"loss": self.loss(batch), "labels": y, "second": x[:, 1].mean()}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.outputs = outputs

    model, data = Logging(accuracy=MulticlassAccuracy(3, average="micro")), rows(11)
    x, y, logits, loss = truth(model, data)
    fit = trainer(noiseless(data, method=method, micro_batch_size=3), max_epochs=2)
    with pytest.warns(UserWarning, match="logs 'most', which cannot be given as a noisy mean"):
        fit.fit(model, loader(data))
    expected = dict.fromkeys(
        ["value", "accuracy", "accuracy_step", "accuracy_epoch"], (logits.argmax(1) == y).sum() / 11
    )
    expected |= dict.fromkeys(["mean", "mean_step", "mean_epoch"], x[:, 0].mean()) | {"sum": x.sum(), "rate": 0.25}
    assert logged(fit) == pytest.approx({name: float(value) for name, value in expected.items()}, abs=1e-5)
    outputs = {"labels": y[:0], "loss": torch.tensor(loss), "second": x[:, 1].mean()}
    torch.testing.assert_close(model.outputs, outputs, check_device=False)


@both_methods
def test_an_outlier_shows_only_under_not_private(method):
    def log(self, x, y, logits, loss):
        self.log("loss", loss)
        self.log("first", 1 + x[:, 0].abs().mean(), on_epoch=True)

    model, data = Still(log), rows(200 if method == "graph" else 40)
    usual = 1 + data.tensors[0][:, 0].abs().mean().item()
    data.tensors[0][7, 0] = 1e6
    dp = private(noise_multiplier=0.2, expected_batch_size=len(data), statistics="exact", method=method, seed=0)
    trainer(dp, max_steps=12, logger=HistoryLogger("."), log_every_n_steps=1).fit(model, loader(data, batch_size=200))
    history = read_history(".")
    for key in "first_step", "first_epoch":
        assert len(history[key]) >= 8 and max(history[key].values()) < 100 * usual
        assert list(history[key].values())[-1] == pytest.approx(usual, rel=0.25)
        assert list(history["not_private/" + key].values())[-1] == pytest.approx(usual + 1e6 / len(data), rel=1e-3)
    loss = truth(model, data)[3]
    assert history["not_private/loss"][11] == pytest.approx(loss, rel=1e-5) != history["loss"][11]
    assert history["loss"][11] == pytest.approx(loss, rel=0.15) and 1 <= history["privacy/window/loss"][11] <= 12


def collection():
    """On one sample two accuracies may well have equal states, which the collection must not take for equal metrics."""
    accuracies = {f"top {k}": MulticlassAccuracy(3, top_k=k, average="micro") for k in (1, 2, 3)}
    return MetricCollection(accuracies | {"precision": MulticlassPrecision(3), "recall": MulticlassRecall(3)})


USES = {
    "called": lambda self, x, y, logits, loss: self.log_dict(self.metrics(logits, y)),
    "called, logged as objects": lambda self, x, y, logits, loss: (
        self.metrics(logits, y),
        self.log_dict(self.metrics),
    ),
    "updated": lambda self, x, y, logits, loss: (
        self.metrics.update(logits, y),
        self.log_dict(self.metrics, on_step=False, on_epoch=True),
    ),
}


@both_methods
@pytest.mark.parametrize("use", USES)
def test_a_collection_of_metrics(use, method):
    model, data = Still(USES[use], metrics=collection()), rows(24)
    _, y, logits, _ = truth(model, data)
    (fit := trainer(noiseless(data, method=method), max_epochs=2)).fit(model, loader(data))
    assert logged(fit) == pytest.approx({name: value.item() for name, value in collection()(logits, y).items()})


@pytest.mark.parametrize("plain", [False, True])
def test_a_summed_metric_that_is_only_updated_can_be_computed_later(plain):
    model, data = Still(lambda self, x, y, logits, loss: self.mean.update(loss), mean=MeanMetric()), rows()
    if plain:
        optimizer = model.configure_optimizers()
        train(exact(model, loader(data)), model, 2, lambda batch: model.training_step(batch, 0), optimizer)
    else:
        trainer(noiseless(data), max_steps=2).fit(model, loader(data))
    assert (model.mean.compute().item(), model.mean.weight.item()) == pytest.approx((truth(model, data)[3], 24))


@pytest.mark.parametrize("method", ["auto", "loop"])
def test_metrics_that_are_not_sums_show_nothing_and_still_serve_validation(method):
    class Collecting(Still):
        def training_step(self, batch, batch_idx):
            x, y = batch
            self.log("called", self.auroc(self(x).softmax(1), y))
            self.log("object", self.auroc, on_epoch=True)
            self.labels.update(y), self.most.update(x.max())
            return self.loss(batch)

        def validation_step(self, batch):
            self.auroc.update(self(batch[0]).softmax(1), batch[1])
            self.log("validated", self.auroc)

        def on_train_epoch_end(self):
            self.seen = [metric.compute() for metric in (self.auroc, self.labels, self.most)]

    model = Collecting(auroc=AUROC("multiclass", num_classes=3), labels=CatMetric(), most=MaxMetric())
    _, y, logits, _ = truth(model, held_out := rows(seed=1))
    fit = trainer(noiseless(rows(), method=method), max_epochs=2, num_sanity_val_steps=0)
    with pytest.warns(UserWarning, match="MulticlassAUROC has states that are not sums"):
        fit.fit(model, loader(), loader(held_out))
    assert logged(fit) == pytest.approx({"validated": AUROC("multiclass", num_classes=3)(logits.softmax(1), y).item()})
    assert all(value.isnan() for value in model.seen) and fit.callbacks[0].report().method == method.replace(
        "auto", "graph"
    )


@both_methods
def test_stored_scalars_become_means_and_other_stored_values_are_withheld(method):
    def store(self, x, y, logits, loss):
        self.losses.append(loss.item())
        self.outputs.append({"loss": loss.detach(), "first": x[:, 0].mean()})
        self.rows.append(x)

    model, data = Still(store), rows()
    model.losses, model.outputs, model.rows = [], [], []
    with pytest.warns(UserWarning, match="writes to 'Still.rows'"):
        trainer(noiseless(data, method=method), max_steps=2).fit(model, loader(data))
    x, _, _, loss = truth(model, data)
    assert model.losses == pytest.approx([loss] * 2) and not model.rows
    expected = [{"loss": torch.tensor(loss), "first": x[:, 0].mean()}] * 2
    torch.testing.assert_close(model.outputs, expected, check_device=False)


@both_methods
def test_calls_straight_to_a_logger_are_made_once_a_step_with_means(method):
    def send(self, x, y, logits, loss):
        board = self.loggers[1].experiment
        self.logger.log_metrics({"loss": loss, "first": x[:, 0].mean().item(), "row": x[0]}, step=self.global_step)
        board.add_scalar("board", loss, global_step=self.global_step)
        board.add_histogram("inputs", x, self.global_step)

    model, data = Still(send), rows()
    loggers = [HistoryLogger("."), TensorBoardLogger(".", "", "")]
    with pytest.warns(UserWarning, match="logs 'row', 'add_histogram inputs', which cannot"):
        trainer(noiseless(data, method=method, statistics="off"), max_steps=2, logger=loggers).fit(model, loader(data))
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    x, _, _, loss = truth(model, data)
    history, board = read_history("."), EventAccumulator(".").Reload()
    assert history["loss"] == pytest.approx({0: loss, 1: loss}) and "row" not in history
    assert history["first"] == pytest.approx(dict.fromkeys([0, 1], x[:, 0].mean().item()))
    with open("history.jsonl") as file:
        assert file.read().count('"first"') == 2
    assert [event.value for event in board.Scalars("board")] == pytest.approx([loss] * 2)
    assert not board.Tags()["histograms"]


def test_a_hook_can_log_the_returned_loss_from_the_first_step_on():
    model, data = Still(), rows(400)
    model.on_train_batch_end = lambda outputs, *_: model.log("loss", outputs["loss"], on_step=False, on_epoch=True)
    (fit := trainer(private(noise_multiplier=0.3, seed=0), max_epochs=1)).fit(model, loader(data, batch_size=50))
    assert logged(fit) == pytest.approx({"loss": truth(model, data)[3]}, rel=0.2)


def test_monitors_and_schedulers_follow_the_noisy_means():
    class Plateau(Still):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=1e-6)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "loss"}

    model = Plateau(lambda self, x, y, logits, loss: self.log("loss", loss, on_step=False, on_epoch=True))
    stop, best = EarlyStopping("loss", min_delta=5.0, patience=2), ModelCheckpoint(monitor="loss")
    fit = trainer(private(noise_multiplier=0.3, seed=0), stop, best, max_epochs=9, enable_checkpointing=True)
    fit.fit(model, loader(data := rows(400), batch_size=50))
    assert fit.current_epoch == 3 and fit.optimizers[0].param_groups[0]["lr"] < 1e-6
    assert best.best_model_score.item() == pytest.approx(truth(model, data)[3], rel=0.2)


@pytest.mark.parametrize("fault", ["none", "nan", None])
def test_a_run_in_which_no_sample_counts_says_so(fault):
    class Faulty(Still):
        def training_step(self, batch, batch_idx):
            return None if fault == "none" else self.loss(batch) * (math.nan if fault else 1)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(private(seed=0), max_steps=48).fit(Faulty(), loader(rows(400), batch_size=100))
    said = [str(warning.message) for warning in caught if "Hardly any sample" in str(warning.message)]
    assert len(said) == (fault is not None) and all(("returns None" in each) == (fault == "none") for each in said)
