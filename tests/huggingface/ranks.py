"""Run by torchrun: a noiseless step, and a noisy run that is resumed."""

import sys

import torch

from lightning_persample.huggingface import make_private
from tests.huggingface.parts import dpo, language_model, sft, weights

trainer = sft(language_model(lora=True), per_device_train_batch_size=3, ddp_backend="gloo")
assert trainer.accelerator.num_processes == 2
make_private(trainer, noise_multiplier=0, max_grad_norm=float(sys.argv[1]), delta=1e-5, group_by="person")
trainer.train()
found = {"noiseless": weights(trainer.model)}

for steps in 2, 3:
    sizes = dict(per_device_train_batch_size=1, gradient_accumulation_steps=2, max_steps=steps)
    trainer = dpo(language_model(lora=True), ddp_backend="gloo", save_strategy="steps", **sizes)
    private = make_private(trainer, noise_multiplier=1, max_grad_norm=0.1, delta=1e-5)
    trainer.train(resume_from_checkpoint=steps == 3)
    trainer.accelerator.wait_for_everyone()
torch.save(found | {"noisy": weights(trainer.model), "steps": private.steps}, f"rank{trainer.args.process_index}.pt")
torch.distributed.destroy_process_group()
