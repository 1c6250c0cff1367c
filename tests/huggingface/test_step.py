"""A noiseless step of each trainer equals clipping by hand, with the trainer's own loss."""

import pytest
import torch
from datasets import concatenate_datasets
from peft import LoraConfig
from trl import pack_dataset

from lightning_persample.huggingface import make_private
from tests.huggingface.parts import by_hand, classifier, dpo, language_model, plain, sft, weights

PEOPLE = [[0, 3], [1, 4], [2, 5]]
LOOP_OR_WRITES = pytest.mark.filterwarnings("error:Using the slower loop", "error:The step writes to")
pytestmark = [pytest.mark.slow, LOOP_OR_WRITES]


def packed_by_person():
    rows = sft().train_dataset
    packs = [pack_dataset(rows.select(own).select_columns(["input_ids", "labels"]), 32) for own in PEOPLE]
    return concatenate_datasets([pack.add_column("person", [name] * len(pack)) for name, pack in enumerate(packs)])


CASES = {
    "Trainer": (plain, None),
    "accumulation": (lambda: plain(per_device_train_batch_size=2, gradient_accumulation_steps=3), None),
    "a classifier, by person, with a worker": (lambda: classifier(dataloader_num_workers=1), PEOPLE),
    "SFT": (lambda: sft(activation_checkpointing=False), None),
    "SFT, LoRA, checkpointing, by person": (lambda: sft(language_model(lora=True)), PEOPLE),
    "SFT without padding": (lambda: sft(language_model(lora=True), padding_free=True, max_length=None), PEOPLE),
    "SFT packed by person": (lambda: sft(language_model(lora=True), packed_by_person()), [[0], [1], [2]]),
    "DPO, LoRA": (lambda: dpo(language_model(lora=True)), None),
    "DPO, new adapters": (lambda: dpo(language_model(), adapters=LoraConfig(r=2, task_type="CAUSAL_LM")), None),
    "DPO, weighted, with a reference model": (
        lambda: dpo(language_model(), language_model(seed=1), use_weighting=True, loss_type="ipo"),
        None,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_noiseless_step_equals_clipping_by_hand(case):
    make, units = CASES[case]
    bound, expected = by_hand(make(), units)
    trainer = make()
    before = weights(trainer.model)
    private = make_private(trainer, noise_multiplier=0, max_grad_norm=bound, delta=1e-5, group_by=units and "person")
    trainer.train()
    torch.testing.assert_close(weights(trainer.model) - before, expected - before, rtol=1e-3, atol=1e-4 * bound)
    assert (private.steps, private.report().method) == (1, "graph")
    assert private.report().dataset_size == len(units or range(6))
    assert "loop" not in private.explain()


def test_bfloat16_is_close_to_float32():
    bound, expected = by_hand(sft(language_model(lora=True)))
    trainer = sft(language_model(lora=True), bf16=True)
    before = weights(trainer.model)
    private = make_private(trainer, noise_multiplier=0, max_grad_norm=bound, delta=1e-5)
    trainer.train()
    assert 1e-4 < (weights(trainer.model) - expected).norm() / (expected - before).norm() < 0.1
    assert private.report().method == "graph"
