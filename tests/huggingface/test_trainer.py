"""The Trainer around the private step: its length, its logs, its checkpoints, and what is refused."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import Trainer, TrainerCallback
from trl import RewardTrainer

from lightning_persample import DifferentialPrivacy, PrivacyBudget, PrivacyError, PrivacyReport
from lightning_persample.cli import main
from lightning_persample.huggingface import make_private
from tests import warm
from tests.huggingface.parts import by_hand, dpo, language_model, notes, plain, sft, weights
from tests.huggingface.test_step import packed_by_person

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The loss is a function", "ignore:seed=")]
NOISY = dict(noise_multiplier=1.0, max_grad_norm=1.0, delta=1e-5)


class Killed(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            raise KeyboardInterrupt


def test_the_noise_and_the_schedule_are_spread_over_the_steps_that_run():
    trainer = sft(rows=notes(24), max_steps=-1, num_train_epochs=1.5, lr_scheduler_type="linear")
    settings = dict(target_epsilon=3, delta=1e-3, max_grad_norm=1, expected_batch_size=3)
    private = make_private(trainer, group_by=lambda row: row["person"], unit="patient", **settings)
    trainer.train()
    report = private.report()
    assert (report.steps, trainer.state.global_step, report.sample_rate, report.unit) == (6, 6, 0.25, "patient")
    assert 2.9 < private.epsilon <= 3
    assert not any(trainer.lr_scheduler.get_last_lr()) and trainer.state.log_history[-1]["epsilon"] == private.epsilon
    with pytest.raises(PrivacyError, match="target_epsilon"):
        trainer.train()


def test_a_run_takes_its_share_of_a_budget():
    budget = PrivacyBudget("study.json", epsilon=3, delta=1e-3)
    trainer = plain(max_steps=2)
    make_private(trainer, budget=budget, share=0.75, max_grad_norm=1)
    trainer.args.eval_strategy = "steps"
    with pytest.raises(PrivacyError, match="evaluation is exact"):
        trainer.train()
    trainer.args.eval_strategy = "no"
    trainer.train()
    assert budget.remaining == pytest.approx(0.25)


class WithAnOutlier(Trainer):
    """The row that starts with the tokens `rare` has a million times the usual loss."""

    def compute_loss(self, model, inputs, **kwargs):
        is_rare = (inputs["input_ids"][0, :3] == self.rare).all()
        loss = super().compute_loss(model, inputs, **kwargs) * (1 + 1e6 * is_rare)
        self.log({"own": loss.item()})
        return loss


def test_an_outlier_moves_neither_the_weights_nor_the_logs_far():
    trainer = plain(kind=WithAnOutlier, count=200, per_device_train_batch_size=200, max_steps=6, learning_rate=0.01)
    trainer.rare, before = torch.tensor(trainer.train_dataset[0]["input_ids"]), weights(trainer.model)
    make_private(trainer, noise_multiplier=0.5, max_grad_norm=1, delta=1e-5, seed=0)
    output = trainer.train()
    assert (weights(trainer.model) - before).norm() <= 0.07
    logs = [line for line in trainer.state.log_history if "own" in line]
    assert logs and all(1 < line["own"] == line["loss"] < 20 and line["grad_norm"] < 1.1 for line in logs)
    assert output.training_loss == output.metrics["train_loss"] == logs[-1]["loss"]


def test_logs_are_means_over_the_real_rows():
    losses = []
    public = sft(language_model(lora=True))
    for row in public.train_dataset:
        losses.append(public.compute_loss(public.model.train(), public.data_collator([row])).item())
    trainer = sft(language_model(lora=True), max_steps=5, learning_rate=0.0)
    make_private(trainer, noise_multiplier=0, max_grad_norm=1, delta=1e-5)
    trainer.train()
    *_, last, summary = trainer.state.log_history
    entropies = public._metrics["train"]["entropy"]
    assert last["loss"] == pytest.approx(sum(losses) / 6, rel=0.02)
    assert last["entropy"] == pytest.approx(sum(entropies) / 6, rel=0.02)
    assert not {"num_tokens", "total_flos"} & {*last, *summary}


def test_no_value_from_the_data_is_logged_before_it_has_a_noisy_mean():
    trainer = dpo(language_model(lora=True), max_steps=2)
    make_private(trainer, statistics="off", **NOISY)
    assert math.isnan(trainer.train().training_loss)
    names = {name for line in trainer.state.log_history for name in line if not name.endswith(("_second", "_runtime"))}
    assert names == {"epoch", "step", "learning_rate", "grad_norm", "epsilon"}


def test_evaluation_during_training_is_the_trainers_own():
    trainer = sft(max_steps=2, eval_steps=2)
    trainer.args.eval_strategy, trainer.eval_dataset = "steps", trainer.train_dataset.select(range(2))
    make_private(trainer, **NOISY)
    trainer.train()
    (during,) = [line for line in trainer.state.log_history if "eval_loss" in line]
    assert during["eval_loss"] == trainer.evaluate()["eval_loss"] and "eval_entropy" in during


def resumable(**arguments):
    sizes = dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=5, learning_rate=0.1)
    trainer = sft(language_model(lora=True), notes(12), save_strategy="steps", save_steps=2, **sizes, **arguments)
    return trainer, make_private(trainer, target_epsilon=5, delta=1e-3, max_grad_norm=1, seed=1, group_by="person")


def test_a_resumed_run_equals_an_unbroken_one_and_every_folder_has_its_ledger(monkeypatch, capsys):
    whole, unbroken = resumable(output_dir="whole")
    whole.train()
    killed, _ = resumable()
    killed.add_callback(Killed(3))
    with pytest.raises(KeyboardInterrupt):
        killed.train()
    assert PrivacyReport.load("out/checkpoint-2").steps == 2
    trainer, private = resumable()
    trainer.train(resume_from_checkpoint=True)
    torch.testing.assert_close(weights(trainer.model), weights(whole.model))
    report = private.report()
    assert report.epsilon == unbroken.epsilon and sum(entry[2] for entry in report.discarded_entries) == 1

    trainer.save_model("adapter")
    assert PrivacyReport.load("adapter") == PrivacyReport.load("adapter/adapter_model.safetensors") == report
    monkeypatch.setattr(sys, "argv", ["lightning-persample", "report", "adapter"])
    capsys.readouterr()
    main()
    assert PrivacyReport.load("adapter").markdown().strip() in capsys.readouterr().out
    assert "p0" not in Path("adapter/privacy.json").read_text()
    assert make_private(sft(), group_by="person", continues="adapter", **NOISY).steps == 5

    shutil.copy("out/checkpoint-2/adapter_model.safetensors", "adapter")
    with pytest.raises(PrivacyError, match=r"was not saved with adapter_model\.safetensors"):
        PrivacyReport.load("adapter")


def test_the_best_checkpoint_answers_for_the_steps_that_it_was_chosen_from():
    best = dict(save_strategy="steps", save_steps=1, metric_for_best_model="eval_early", greater_is_better=True)
    trainer = plain(max_steps=3, eval_steps=1, **best)
    trainer.args.eval_strategy, trainer.eval_dataset = "steps", trainer.train_dataset
    trainer.compute_metrics = lambda _: {"early": -trainer.state.global_step}
    trainer.args.load_best_model_at_end = True
    make_private(trainer, **NOISY)
    trainer.train()
    trainer.save_model("best")
    assert PrivacyReport.load("best").steps == 3
    reports = [PrivacyReport.load(f"out/checkpoint-{step}") for step in (1, 2)]
    assert [(report.steps, report.weights_step) for report in reports] == [(3, 1), (2, None)]


def test_folders_without_a_sound_ledger_are_refused():
    plain(save_strategy="steps").train()
    trainer = plain(max_steps=2)
    make_private(trainer, **NOISY)
    for use in PrivacyReport.load, lambda path: PrivacyReport.load(f"{path}/model.safetensors"), trainer.train:
        with pytest.raises(PrivacyError, match="has no privacy ledger"):
            use("out/checkpoint-1")
    trainer.save_model("model")
    record = Path("model/privacy.json")
    for text in "{", "[]", json.dumps(json.loads(record.read_text()) | {"version": 99}):
        record.write_text(text)
        with pytest.raises(PrivacyError):
            PrivacyReport.load("model")


class OwnStep(Trainer):
    def training_step(self, *args, **kwargs):
        return super().training_step(*args, **kwargs)


def streamed():
    trainer = plain()
    trainer.train_dataset = trainer.train_dataset.to_iterable_dataset()
    return trainer


def of_another_kind():
    trainer = sft()
    trainer.__class__ = RewardTrainer
    return trainer


REFUSED = {
    "packing=True joins": (lambda: sft(packing=True), None),
    "rows of train_dataset are packed": (lambda: sft(rows=packed_by_person()), None),
    "shuffle_dataset=True": (lambda: sft(shuffle_dataset=True), [0, 1, 2] * 2),
    "overrides training_step": (lambda: plain(kind=OwnStep), None),
    "without streaming": (streamed, None),
    "RewardTrainer is not covered": (of_another_kind, None),
    "auto_find_batch_size": (lambda: plain(auto_find_batch_size=True), None),
    "include_num_input_tokens_seen": (lambda: plain(include_num_input_tokens_seen="all"), None),
    "group_by_length": (lambda: plain(train_sampling_strategy="group_by_length"), None),
    "underflow_overflow": (lambda: plain(debug="underflow_overflow"), None),
    "'aot' losses": (lambda: dpo(language_model(lora=True), loss_type="aot"), None),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_covered_is_refused_at_the_start(message):
    make, group_by = REFUSED[message]
    with pytest.raises(PrivacyError, match=message):
        make_private(make(), group_by=group_by, **NOISY)


def test_bad_arguments_say_what_to_do():
    with pytest.raises(TypeError, match=r"must be a transformers\.Trainer"):
        make_private(language_model(), **NOISY)
    trainer = plain()
    with pytest.raises(ValueError, match="'patient' is no column"):
        make_private(trainer, group_by="patient", **NOISY)
    make_private(trainer, group_by="person", **NOISY)
    with pytest.raises(ValueError, match="private already"):
        make_private(trainer, **NOISY)
    trainer.train_dataset = trainer.train_dataset.shuffle()
    with pytest.raises(PrivacyError, match="has been replaced"):
        trainer.train()


def test_the_lightning_callback_says_what_to_call():
    with pytest.raises(PrivacyError, match=r"huggingface\.make_private"):
        plain(extra={"callbacks": [DifferentialPrivacy(**NOISY)]})
    trainer = sft()
    trainer.add_callback(DifferentialPrivacy(**NOISY))
    with pytest.raises(PrivacyError, match=r"huggingface\.make_private"):
        trainer.train()


def test_two_ranks_take_the_step_of_one(monkeypatch):
    bound, expected = by_hand(sft(language_model(lora=True)), [[0, 3], [1, 4], [2, 5]])
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    torchrun = [warm.python(), "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    place = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, *place, "-m", "tests.huggingface.ranks", repr(bound)], check=True, timeout=900)
    first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first["noiseless"], expected)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["steps"] == PrivacyReport.load("out/checkpoint-3").steps == 3
