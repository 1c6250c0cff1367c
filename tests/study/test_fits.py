"""Fits that take a share."""

import copy
import json
import math

import pytest
import torch
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, SelfComposedDpEvent
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning_persample import DifferentialPrivacy, PrivacyError, PrivacyReport, PrivateTraining, plan_privacy
from tests.plugin.parts import Counter, Net, loader, private, rows, trainer, weights
from tests.study.oracles import epsilon_of, multiplier_of
from tests.tracking.offline import read_run


def sharing(budget, share=0.5, **options):
    return DifferentialPrivacy(budget=budget, share=share, max_grad_norm=1, **options)


def own_loop(budget, data=None, share=0.5, epochs=2, **options):
    model = nn.Linear(4, 1)
    return model, PrivateTraining(
        model, data or loader(), budget=budget, share=share, epochs=epochs, max_grad_norm=1, **options
    )


def train(model, training, steps=math.inf):
    for draw in training:
        if not steps:
            break
        draw.backward(lambda batch: model(batch[0]).mean())
        steps -= 1


def with_the_rest(budget, entries):
    """The epsilon of these steps and of a Gaussian release that takes what is left of the budget."""
    events = []
    for rate, noise, steps, *bands in entries:
        (bands,) = bands or [1]
        events.append(
            SelfComposedDpEvent(PoissonSampledDpEvent(bands * rate, GaussianDpEvent(noise)), -(-steps // bands))
        )
    return epsilon_of([*events, GaussianDpEvent(multiplier_of(budget.remaining, budget))], budget)


def test_a_fit_spends_its_share_and_is_on_the_page(new_budget):
    budget = new_budget()
    trainer(dp := sharing(budget, 0.7), max_epochs=3).fit(Net(), loader())
    (release,) = budget.report().releases
    assert budget.remaining == 0.3 and release.details["entries"] == [list(entry) for entry in dp.report().entries]
    assert with_the_rest(budget, dp.report().entries) == pytest.approx(3, abs=1e-4) and dp.steps == 9
    assert "9 steps at sample rate 0.3333" in budget.report().markdown() and "study" in dp.report().markdown()


@pytest.mark.parametrize("options", [{}, {"bands": 2}, {"bands": "auto"}, {"noise_schedule": [2, 1]}], ids=str)
def test_a_loop_of_ones_own_spends_its_share(new_budget, options):
    budget = new_budget()
    model, training = own_loop(budget, epochs=3, **options)
    assert budget.remaining == 1
    for _ in range(3):
        train(model, training)
    assert with_the_rest(budget, training.report().entries) == pytest.approx(3, abs=1e-4)
    assert budget.report().releases[0].details["entries"] == [list(entry) for entry in training.report().entries]
    with pytest.raises(PrivacyError, match="used up"):
        train(model, training)


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "planned"), [(0.005, False), (0.05, False), (0.2, False), (0.002, True)])
def test_twenty_epochs_need_at_most_a_tenth_more_noise_than_alone(new_budget, rate, planned):
    plan = plan_privacy(dataset_size=1000, expected_batch_size=1000 * rate, epochs=20, target_epsilon=3, delta=1e-5)
    budget = new_budget(plan=plan if planned else None)
    _, training = own_loop(budget, loader(rows(1000), batch_size=int(1000 * rate)), share=1, epochs=20)
    assert 1 < training.noise_multiplier / plan.noise_multiplier <= 1.1


def test_a_fit_that_is_refused_spends_nothing(new_budget):
    budget = new_budget()
    budget.record("earlier", epsilon=1)
    left, model = budget.remaining, Net()
    before = weights(model)
    with pytest.raises(PrivacyError, match=f"only {left:.4g} of the budget"):
        trainer(sharing(budget, 0.9)).fit(model, loader())
    with pytest.raises(PrivacyError, match="BatchNorm"):
        trainer(sharing(budget, 0.1)).fit(Net(nn.BatchNorm1d(6)), loader())
    assert budget.remaining == left and torch.equal(weights(model), before)


def fail_at(step):
    return LambdaCallback(on_train_batch_start=lambda trainer, *_: 1 / (trainer.global_step - step))


def test_a_resume_pays_for_the_steps_that_it_lost_and_cannot_be_repeated(new_budget):
    budget, saver = new_budget(), ModelCheckpoint(".", "last")
    with pytest.raises(ZeroDivisionError):
        trainer(first := sharing(budget), saver, fail_at(5), max_epochs=3, enable_checkpointing=True).fit(
            Net(), loader()
        )
    with pytest.warns(UserWarning, match="noise multiplier of the rest rises"):
        trainer(second := sharing(budget), max_epochs=3).fit(Net(), loader(), ckpt_path="last.ckpt")
    (release,) = budget.report().releases
    assert [entry[2] for entry in release.details["entries"]] == [
        5,
        6,
    ] and second.noise_multiplier > first.noise_multiplier
    assert with_the_rest(budget, release.details["entries"]) == pytest.approx(3, abs=1e-4)
    with pytest.raises(PrivacyError, match="used up"):
        trainer(sharing(budget), max_epochs=3).fit(Net(), loader(), ckpt_path="last.ckpt")
    assert "study" in PrivacyReport.load("last.ckpt").markdown()


def test_a_resume_that_lost_nothing_keeps_its_noise(new_budget):
    budget = new_budget()
    model, first = own_loop(budget)
    train(model, first)
    model, second = own_loop(budget)
    second.load_state_dict(first.state_dict())
    train(model, second)
    assert len(second.report().entries) == 1 and second.steps == 6 and budget.remaining == 0.5


def test_copies_that_run_side_by_side_cannot_use_a_share_twice(new_budget):
    budget = new_budget()
    original = own_loop(budget, epochs=1)
    models, trainings = zip(original, copy.deepcopy(original), strict=True)
    with pytest.raises(PrivacyError, match="used up"):
        for draws in zip(*trainings, strict=True):
            for model, draw in zip(models, draws, strict=True):
                draw.backward(lambda batch, model=model: model(batch[0]).mean())
    assert sum(training.steps for training in trainings) == 3 and budget.remaining == 0.5


def test_steps_that_the_file_does_not_hold_are_refused(new_budget):
    budget = new_budget()
    empty, (model, first) = budget.path.read_text(), own_loop(budget)
    train(model, first)
    trainer(alone := private()).fit(Net(), loader())
    for state in alone.state_dict(), first.state_dict():
        with pytest.raises(PrivacyError, match="did not draw on the budget"):
            own_loop(new_budget())[1].load_state_dict(state)
    model, other = own_loop(budget, share=0.4)
    other.load_state_dict(first.state_dict())
    with pytest.raises(PrivacyError, match=r"began with share=0\.5"):
        train(model, other)
    budget.path.write_text(empty)
    with pytest.raises(PrivacyError, match="older than"):
        train(model, first)


def test_a_new_callback_in_the_same_trainer_cannot_escape_or_repeat_the_share(new_budget):
    budget, fitter = new_budget(), trainer()
    fitter.callbacks.append(sharing(budget, total_steps=2))
    fitter.fit(Net(), loader())
    fitter.callbacks[-1], fitter.fit_loop.epoch_loop.max_steps = sharing(budget, total_steps=2), 2
    fitter.fit(Net(), loader())
    assert [release.details["entries"][0][2] for release in budget.report().releases] == [2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_epsilon": 1}, "take the place of"),
        ({"delta": 1e-6}, "take the place of"),
        ({"noise_multiplier": 1}, "take the place of"),
        ({"share": None}, "share must be"),
        ({"budget": None, "target_epsilon": 1, "delta": 1e-5}, "needs budget="),
        ({"budget": "study.json"}, "must be a PrivacyBudget"),
        ({"group_by": [0, 1]}, "cannot have group_by"),
        ({"unit": "patient"}, "unit='item'"),
        ({"continues": "last.ckpt"}, "budget.record"),
        ({"validation_share": 2}, "validation_share"),
        ({"validation_bounds": {"loss": (0, 1)}}, "need a number"),
    ],
    ids=str,
)
def test_settings_that_do_not_go_with_a_budget(new_budget, options, message):
    with pytest.raises((PrivacyError, TypeError, ValueError), match=message):
        DifferentialPrivacy(**{"budget": new_budget(), "share": 0.5, "max_grad_norm": 1, **options})


def test_a_budget_of_patients_needs_group_by_and_names_the_unit(new_budget):
    budget = new_budget(unit="patient")
    with pytest.raises(PrivacyError, match="needs group_by"):
        sharing(budget)
    assert own_loop(budget, group_by=[0, 1, 2] * 4)[1].report().unit == "patient"


@pytest.mark.parametrize("grouped", [False, True])
def test_the_rate_of_a_weighted_sampler_does_not_show_the_number_of_positives(new_budget, grouped):
    def stored(positives):
        sampler = WeightedRandomSampler([9.0, 9.0] * positives + [1.0, 1.0] * (100 - positives), 200)
        budget = new_budget(unit="person" if grouped else "item")
        ids = torch.arange(200) // 2 if grouped else None
        trainer(dp := sharing(budget, group_by=ids)).fit(Net(), loader(rows(200), batch_size=10, sampler=sampler))
        return dp.state_dict()["plan"], budget.report().releases[0].details

    assert stored(10) == stored(11)


def test_weighted_items_are_drawn_at_no_more_than_the_accounted_rate(new_budget):
    budget, model = new_budget(epsilon=1e6), Counter(400)
    data = DataLoader(range(400), 20, sampler=WeightedRandomSampler([9.0] * 40 + [1.0] * 360, 400))
    trainer(dp := sharing(budget), max_steps=60).fit(model, data)
    rates = model.weight.detach() * 20 / 60
    assert dp.report().sample_rate == pytest.approx(0.25)
    assert rates[:40].mean() == pytest.approx(0.25, abs=0.04) and rates[40:].mean() == pytest.approx(
        0.25 / 9, abs=0.006
    )


def test_a_weight_that_one_item_has_is_refused(new_budget):
    with pytest.raises(PrivacyError, match="one weight for each class"):
        own_loop(new_budget(), loader(sampler=WeightedRandomSampler([5.0] + [1.0] * 11, 12)))


@pytest.mark.slow
def test_wandb_gets_the_page_and_a_bar_and_later_releases(new_budget):
    import wandb

    budget = new_budget()
    trainer(sharing(budget), logger=WandbLogger(offline=True)).fit(Net(), loader())
    budget.record("=1+1 <b>", epsilon=0.1)
    page = budget.report().markdown()
    wandb.finish()
    budget.record("after the run", epsilon=0.1)
    run = read_run()
    assert (
        run.summary["study/report"] == page and run.summary["study/spent"] > 0.5 and run.config["privacy/share"] == 0.5
    )
    assert [row["release"] for row in run.table("study/shares_table")] == ["1. training", "2. =1+1 <b>", "not spent"]
    assert "wandb/bar" in json.dumps(run.config) and str(budget.path.parent) not in json.dumps(run.config)
