"""Fine-tunes all of distilgpt2 on short clinical notes at epsilon 3, sharded over two processes with FSDP2.

Each process holds half of the weights, of their gradients and of Adam's state. The notes are made up from a template.

python examples/sharded_lm.py [--quick] [--no-privacy]
"""

import argparse
import random

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from lightning_persample import DifferentialPrivacy

MODEL, PROCESSES = "distilbert/distilgpt2", 2
PLANS = {"a cough": "rest", "a high fever": "fluids and rest", "back pain": "exercise", "a rash": "a cream"}


class LanguageModel(L.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False)
        self.perplexities = []

    def configure_model(self):
        for module in *self.model.transformer.h, self.model:
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.perplexities.append(float(self.model(**batch).loss.exp()))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.rate)


def note():
    complaint, plan = random.choice(list(PLANS.items()))
    return f"Patient, {random.randint(18, 90)}, has {complaint}. Plan: {plan}."


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="2 steps of 8 notes, not 20 of 64")
parser.add_argument("--no-privacy", action="store_true")
arguments = parser.parse_args()
steps, batch_size = (2, 4) if arguments.quick else (20, 32)
L.seed_everything(0)  # Every process makes the same notes.

tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
train, test = (
    DataLoader([tokenizer(note()) for _ in range(count)], batch_size, collate_fn=collate)
    for count in (4000, PROCESSES * batch_size)
)

# Each micro-batch gathers all the weights, so leave room for a draw that is larger than usual.
dp = DifferentialPrivacy(target_epsilon=3.0, delta=1e-5, max_grad_norm=1.0, micro_batch_size=batch_size * 3 // 2)
trainer = L.Trainer(
    strategy=ModelParallelStrategy(data_parallel_size=PROCESSES, tensor_parallel_size=1),
    devices=PROCESSES,
    accelerator="cuda" if torch.cuda.device_count() >= PROCESSES else "cpu",
    callbacks=[] if arguments.no_privacy else [dp],
    max_steps=steps,
    val_check_interval=steps,
    enable_checkpointing=False,
)
module = LanguageModel(2e-4 if arguments.no_privacy else 1e-3)
trainer.fit(module, train, test)
module.model.reshard()  # FSDP2 leaves the outermost module's weights gathered after a validation.

if trainer.is_global_zero:
    held = sum(parameter.to_local().numel() for parameter in module.parameters())
    print(f"this process holds {held / sum(parameter.numel() for parameter in module.parameters()):.2f} of the weights")
    print(f"perplexity {module.perplexities[-1]:.1f}, from {module.perplexities[0]:.1f}")
