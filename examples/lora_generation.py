"""Tunes distilgpt2 with LoRA on short clinical notes at epsilon 3, and then generates from it.

The notes are made up from a template.

python examples/lora_generation.py [--quick] [--no-privacy]
"""

import argparse
import random

import lightning as L
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from lightning_persample import DifferentialPrivacy

MODEL = "distilbert/distilgpt2"
PLANS = {"a cough": "rest", "a high fever": "fluids and rest", "back pain": "exercise", "a rash": "a cream"}


class LanguageModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        adapters = LoraConfig(r=4, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
        self.model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), adapters)

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=5e-3)


def note():
    complaint, plan = random.choice(list(PLANS.items()))
    return f"Patient, {random.randint(18, 90)}, has {complaint}. Plan: {plan}."


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="2 steps of 4 notes, not 20 of 32")
parser.add_argument("--no-privacy", action="store_true")
arguments = parser.parse_args()
steps, batch_size = (2, 4) if arguments.quick else (20, 32)
L.seed_everything(0)

tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
train, test = ([tokenizer(note()) for _ in range(count)] for count in (4000, batch_size))

module = LanguageModel()
with torch.no_grad():
    before = module.training_step(collate(test)).exp()

dp = DifferentialPrivacy(target_epsilon=3.0, delta=1e-5, max_grad_norm=1.0)
callbacks = [] if arguments.no_privacy else [dp]
trainer = L.Trainer(max_steps=steps, callbacks=callbacks, devices=1, enable_checkpointing=False)
trainer.fit(module, DataLoader(train, batch_size, shuffle=True, collate_fn=collate))

with torch.no_grad():
    after = module.eval().training_step(collate(test)).exp()
generated = module.model.generate(**tokenizer("Patient,", return_tensors="pt"), max_new_tokens=12, do_sample=False)
print(tokenizer.decode(generated[0]))
print(f"perplexity {after:.1f}, from {before:.1f}")
