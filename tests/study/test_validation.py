"""Validation that is paid for by a share."""

import math
from operator import itemgetter

import pytest
import torch
import torchmetrics as tm
from dp_accounting import GaussianDpEvent
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from lightning_persample import DifferentialPrivacy, PrivacyError
from lightning_persample.privacy.study import _fit
from tests.plugin.parts import Net, bags, loader, rows, trainer
from tests.study.oracles import distance, epsilon_of, multiplier_of


def validating(budget, validation_share=0.4, **options):
    return DifferentialPrivacy(budget=budget, share=0.1, validation_share=validation_share, max_grad_norm=1, **options)


class Validated(Net):
    def validation_step(self, batch):
        self.log("loss", self.loss(batch[:2]))

    test_step = validation_step


class EveryForm(Net):
    def __init__(self):
        super().__init__()
        self.accuracy, self.auroc = tm.Accuracy("multiclass", num_classes=3), tm.AUROC("multiclass", num_classes=3)
        self.more = tm.MetricCollection({f"f1 {t}": tm.F1Score("binary", threshold=t / 10) for t in (2, 3)})
        self.error, self.mean = tm.MeanAbsoluteError(), tm.MeanMetric()

    def validation_step(self, batch):
        logits, labels = self(batch[0]), batch[1]
        self.log("accuracy", self.accuracy(logits, labels), prog_bar=True)
        self.auroc.update(preds=logits, target=labels)
        self.more.update(logits.softmax(1)[:, 0], labels == 0)
        self.error(logits[:, 0], labels.float())
        self.mean(-logits[:, 1].abs())
        self.log_dict({"loss": F.cross_entropy(logits, labels), "error": self.error, "mean": self.mean})
        return logits

    def on_validation_epoch_end(self):
        self.log_dict({"auroc": self.auroc.compute(), **self.more.compute()})


def test_with_little_noise_every_form_of_logging_gives_its_usual_value(new_budget):
    model, data, seen = EveryForm(), loader(rows(200), batch_size=200), []
    (exact,) = trainer().validate(model, data, verbose=False)
    watcher = LambdaCallback(on_validation_batch_end=lambda _, __, output, batch, *___: seen.append((output, batch)))
    (noisy,) = trainer(validating(new_budget(epsilon=1e4)), watcher).validate(model, data, verbose=False)
    assert noisy == pytest.approx(exact, abs=0.02) and all(noisy[key] != exact[key] for key in exact)
    ((output, (made_up, _)),) = seen
    assert output is None and not any(torch.equal(made_up[0], item[0]) for item in data.dataset)


@pytest.mark.parametrize("value", [1e6, math.inf])
def test_a_planted_person_moves_a_validation_no_further_than_its_share_allows(new_budget, value):
    x, y = rows(120).tensors
    ids, budget, model = torch.arange(120) // 2, new_budget(epsilon=300, unit="person"), EveryForm()
    planted = torch.full((50, 4), value), torch.ones(50, dtype=torch.int64), torch.full((50,), -1)

    def validate(*tensors):
        dp = validating(budget, group_by=itemgetter(2))
        trainer(dp).validate(model, loader(TensorDataset(*tensors)), verbose=False)

    more = [torch.cat(pair) for pair in zip(planted, (x, y, ids), strict=True)]
    moved, _ = distance(lambda: validate(x, y, ids), lambda: validate(*more))
    assert 0.6 * (value < math.inf) <= moved * multiplier_of(0.4, budget) <= 1 + 1e-6


def test_early_stopping_and_checkpoints_follow_the_noisy_value(new_budget):
    budget, seen = new_budget(epsilon=100), []
    best, stop = ModelCheckpoint(".", monitor="loss"), EarlyStopping("loss", patience=2, min_delta=100)
    watcher = LambdaCallback(on_validation_end=lambda trainer, _: seen.append(trainer.callback_metrics["loss"]))
    fitter = trainer(validating(budget), best, stop, watcher, max_epochs=8, enable_checkpointing=True)
    fitter.fit(Validated(), loader(), loader(rows(60, seed=1)))
    _, validation = budget.report().releases
    assert len(seen) == 4 and seen[0].isnan() and best.best_model_score == min(seen[1:])  # after the sanity check
    assert validation.details == {"validations": 3} and validation.used == pytest.approx(0.4 * 3 / 8)
    assert budget.remaining == 0.5 and "3 validations" in budget.report().markdown()


@pytest.mark.parametrize(
    "length",
    [
        dict(max_epochs=2),
        dict(max_epochs=4, check_val_every_n_epoch=2, val_check_interval=1),
        dict(max_epochs=3, accumulate_grad_batches=2),
        dict(max_steps=8, check_val_every_n_epoch=None, val_check_interval=2),
    ],
    ids=str,
)
@pytest.mark.parametrize("loaders", [1, 2])
def test_the_validations_divide_the_share_equally(new_budget, monkeypatch, length, loaders):
    class Several(Net):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("loss", self.loss(batch))

    budget, multipliers, noise = new_budget(), [], _fit.Noise
    monkeypatch.setattr(_fit, "Noise", lambda multiplier: multipliers.append(multiplier) or noise(multiplier))
    dp = validating(budget, validation_bounds={"loss": (0, 5)})
    trainer(dp, **length).fit(Several(), loader(), [loader(rows(2, seed=1))] * loaders)
    assert multipliers == pytest.approx([multipliers[0]] * len(multipliers))
    events = map(GaussianDpEvent, [*multipliers, multiplier_of(0.6, budget)])
    assert epsilon_of(events, budget) == pytest.approx(3)


@pytest.mark.parametrize("stage", ["fit", "validate", "test"])
def test_evaluation_with_no_share_is_refused_unless_its_data_is_public(new_budget, stage):
    budget, data = new_budget(), [loader()] * (stage == "fit") + [loader(rows(seed=1))]
    with pytest.raises(PrivacyError, match='validation_share="public"'):
        getattr(trainer(validating(budget, None)), stage)(Validated(), *data)
    assert budget.remaining == 1
    getattr(fitter := trainer(validating(budget, "public"), max_epochs=1), stage)(model := Validated(), *data)
    assert fitter.callback_metrics["loss"].item() == pytest.approx(model.loss(rows(seed=1).tensors).item())


def test_a_test_has_a_share_of_its_own_and_ragged_people_are_one_unit(new_budget):
    budget, model = new_budget(epsilon=1e5, unit="person"), Validated()
    data = [(x, y, number // 4) for number, (x, y) in enumerate(bags((1, 2, 3, 4) * 10))]
    (found,) = trainer(validating(budget, group_by=itemgetter(2))).test(model, loader(data), verbose=False)
    exact = sum(model.loss((x[None], torch.tensor([y]))).item() for x, y, _ in data) / 40
    assert found["loss"] == pytest.approx(exact, abs=0.05)
    assert [(release.name, release.share) for release in budget.report().releases] == [("test", 0.4)]


def test_what_the_step_keeps_for_one_unit_does_not_reach_the_next_or_the_model(new_budget):
    class Remembering(Net):
        scale = 1.0

        def validation_step(self, batch):
            self.log("scale", self.scale)
            if batch[0].max() > 100:
                self.scale = 2.0
                self.head.bias.data.fill_(7)
                self.log("only for an outlier", 1.0)

    x, y = rows(40).tensors
    x[1], model = 1000, Remembering()
    (found,) = trainer(validating(new_budget(epsilon=1e4))).validate(model, loader(TensorDataset(x, y)), verbose=False)
    assert found == pytest.approx({"scale": 1}, abs=0.05) and model.scale == 1 and model.head.bias.max() < 7


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda self, logits, labels: self.outputs.append(logits), "keeps values in '.*outputs'"),
        (lambda self, logits, labels: self.log("most", logits.max(), reduce_fx="max"), "averaged over the data"),
        (lambda self, logits, labels: self.r2.update(logits[:, 0], labels), "R2Score cannot be released"),
        (lambda self, logits, labels: self.log("percent", 100 * self.mean(logits)), "Log the metric itself"),
    ],
)
def test_a_step_that_cannot_be_made_private_is_refused_before_anything_is_spent(new_budget, step, message):
    class Other(Net):
        def validation_step(self, batch):
            step(self, self(batch[0]), batch[1])

        def on_validation_epoch_end(self):
            self.outputs.clear()

    budget, model = new_budget(), Other()
    model.outputs, model.r2, model.mean = [], tm.R2Score(), tm.MeanMetric()
    with pytest.raises(PrivacyError, match=message):
        trainer(validating(budget), num_sanity_val_steps=0).fit(model, loader(), loader(rows(seed=1)))
    assert budget.remaining == 1


def test_the_training_ids_are_never_taken_for_the_validation_rows(new_budget):
    budget, ids, data = new_budget(epsilon=1000, unit="person"), [0, 1, 2] * 4, (loader(), loader(rows(seed=1)))
    with pytest.raises(PrivacyError, match="validation_group_by"):
        trainer(validating(budget, group_by=ids)).fit(Validated(), *data)
    trainer(validating(budget, group_by=ids, validation_group_by=range(12)), max_epochs=1).fit(Validated(), *data)
    assert budget.remaining == 0.5


class Agreeing(Validated):
    def on_validation_epoch_end(self):
        first, second = self.all_gather(self.trainer.callback_metrics["loss"])
        assert first == second or self.trainer.sanity_checking


@pytest.mark.slow
def test_two_ranks_spend_once_and_see_all_the_data(new_budget):
    budget, model, held_out = new_budget(epsilon=1e4), Agreeing(), rows(101, seed=1)
    fitter = trainer(dp := validating(budget), max_epochs=2, devices=2, strategy="ddp_fork")
    fitter.fit(model, loader(), loader(held_out))
    fit, validation = budget.report().releases
    assert fit.details["entries"][0][2] == dp.steps == 4 and validation.details == {"validations": 2}
    assert fitter.callback_metrics["loss"].item() == pytest.approx(model.loss(held_out.tensors).item(), abs=0.03)
