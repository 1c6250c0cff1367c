"""Tunes distilgpt2 on patients' notes with LoRA and TRL's SFTTrainer, generates from it, and audits what it memorised.

The notes are made up from a template. Some further patients, the canaries, have rare words in their notes. Each is
trained on or not by the toss of a coin, and the audit tries to tell which from the tuned model. Run it both ways:

python examples/sft_by_person.py [--quick] [--no-privacy]
"""

import argparse
import os
import random
import tempfile

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import SFTConfig, SFTTrainer

from lightning_persample import MembershipAudit, PrivacyReport
from lightning_persample.huggingface import make_private

MODEL = "distilbert/distilgpt2"
PLANS = {"a cough": "rest", "a high fever": "fluids", "back pain": "exercise", "a rash": "a cream"}


def note():
    complaint, plan = random.choice(list(PLANS.items()))
    return f"Patient has {complaint}. Plan: {plan}."


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="2 small steps, and 30 canaries")
parser.add_argument("--no-privacy", action="store_true")
arguments = parser.parse_args()
steps, batch_size, canary_count = (2, 4, 30) if arguments.quick else (30, 32, 100)
set_seed(0)

tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
notes = [{"patient": f"p{person}", "text": note()} for person in range(150) for _ in range(1 + person % 2)]
secrets = [tokenizer.decode(random.sample(range(10_000, 50_000), 6)) for _ in range(canary_count)]
audit = MembershipAudit([{"patient": f"c{n}", "text": f"Patient has{words}"} for n, words in enumerate(secrets)])
dataset = Dataset.from_list(notes)
for _ in range(4):  # A canary has four notes, as a name recurs in a real record.
    dataset = audit.mix_into(dataset)

folder = tempfile.TemporaryDirectory()
trainer = SFTTrainer(
    AutoModelForCausalLM.from_pretrained(MODEL),
    SFTConfig(
        folder.name,
        max_steps=steps,
        per_device_train_batch_size=batch_size,
        learning_rate=3e-3,
        lr_scheduler_type="constant",
        bf16=False,
        activation_checkpointing=False,
        report_to=[],
    ),
    train_dataset=dataset,
    processing_class=tokenizer,
    peft_config=LoraConfig(
        r=16, lora_alpha=32, target_modules="all-linear", fan_in_fan_out=True, task_type="CAUSAL_LM"
    ),
)
if not arguments.no_privacy:
    make_private(trainer, target_epsilon=3, delta=1e-5, max_grad_norm=1, group_by="patient", unit="patient")
trainer.train()
trainer.save_model()
if not arguments.no_privacy:
    print(PrivacyReport.load(folder.name))

model = trainer.model.eval()
prompt = tokenizer("Patient has", return_tensors="pt").to(model.device)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0]))

new = tokenizer([note() for _ in range(16)], padding=True, return_tensors="pt").to(model.device)
labels = new["input_ids"].masked_fill(new["attention_mask"] == 0, -100)
with model.disable_adapter():
    untuned = model(**new, labels=labels).loss.exp()
print(f"perplexity {model(**new, labels=labels).loss.exp():.2f}, from {untuned:.2f}")


def collate(rows):
    return tokenizer([row["text"] for row in rows], return_tensors="pt")


def change_in_loss(batch):
    """Some texts are likelier than others to begin with, so the attack compares with the model before tuning."""
    with model.disable_adapter():
        before = model(**batch, labels=batch["input_ids"]).loss
    return model(**batch, labels=batch["input_ids"]).loss - before


result = audit.run(model, change_in_loss, delta=1e-5, collate_fn=collate)
print(f"audit: AUROC {result.auroc:.2f}, epsilon at least {result.epsilon_lower_bound:.2f}")
