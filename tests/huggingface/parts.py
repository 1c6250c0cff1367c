"""Tiny models, data and trainers, and the private step by hand."""

import copy
import random

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    DataCollatorForLanguageModeling,
    DistilBertConfig,
    DistilBertForSequenceClassification,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

WORDS = ["<pad>", "<eos>", *"abcdefghijklmnopqrstuv"]
ARGUMENTS = dict(
    output_dir="out",
    use_cpu=True,
    bf16=False,
    report_to=[],
    disable_tqdm=True,
    save_strategy="no",
    optim="sgd",
    learning_rate=1.0,
    lr_scheduler_type="constant",
    per_device_train_batch_size=6,
    max_steps=1,
    logging_steps=1,
)


def tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def language_model(lora=False, seed=0):
    torch.manual_seed(seed)
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    config = LlamaConfig(vocab_size=len(WORDS), initializer_range=0.3, pad_token_id=0, eos_token_id=1, **sizes)
    model = LlamaForCausalLM(config)
    adapters = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return get_peft_model(model, adapters) if lora else model


def notes(count=6):
    """Texts of different lengths, two for each person."""
    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS[2:], k=3 + row % 7)) + " " for row in range(count)]
    return Dataset.from_dict({"text": texts, "person": [f"p{row % (count // 2)}" for row in range(count)]})


def pairs(count=6):
    texts = list(notes(3 * count)["text"])
    return Dataset.from_dict({"prompt": texts[::3], "chosen": texts[1::3], "rejected": texts[2::3]})


def plain(model=None, count=6, kind=Trainer, extra=None, **arguments):
    words = tokenizer()
    rows = Dataset.from_list([{"input_ids": words(row["text"])["input_ids"], **row} for row in notes(count)])
    collator = DataCollatorForLanguageModeling(words, mlm=False)
    args = TrainingArguments(**ARGUMENTS | arguments)
    return kind(model or language_model(), args, collator, train_dataset=rows, **extra or {})


def classifier(**arguments):
    """On a plain list of rows."""
    torch.manual_seed(0)
    words, sizes = tokenizer(), dict(dim=8, hidden_dim=8, n_layers=1, n_heads=2, initializer_range=0.3)
    config = DistilBertConfig(
        vocab_size=len(WORDS), dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0, **sizes
    )
    rows = [{"input_ids": words(row["text"])["input_ids"], "labels": n % 2, **row} for n, row in enumerate(notes())]
    args = TrainingArguments(**ARGUMENTS | arguments)
    return Trainer(DistilBertForSequenceClassification(config), args, train_dataset=rows, processing_class=words)


def sft(model=None, rows=None, **arguments):
    args = SFTConfig(**ARGUMENTS | arguments)
    return SFTTrainer(model or language_model(), args, train_dataset=rows or notes(), processing_class=tokenizer())


def dpo(model, reference=None, adapters=None, **arguments):
    args = DPOConfig(**ARGUMENTS | arguments)
    return DPOTrainer(model, reference, args, train_dataset=pairs(), processing_class=tokenizer(), peft_config=adapters)


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])


def by_hand(trainer, units=None):
    """A bound that clips some of the units, and the weights after a step on all. `trainer` is not private."""
    model, rows = trainer.model.train(), trainer.train_dataset
    names = {"input_ids", "labels", "seq_lengths", "prompt_ids", "chosen_ids", "rejected_ids"}
    gradients = []
    for unit in units or [[row] for row in range(len(rows))]:
        batch = trainer.data_collator([{name: rows[row][name] for name in names & {*rows[row]}} for row in unit])
        loss = trainer.compute_loss(model, copy.copy(batch))
        each = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
        gradients.append(torch.cat([gradient.flatten() for gradient in each]))
    stack = torch.stack(gradients)
    norms = stack.norm(dim=1, keepdim=True)
    bound = float(norms.median())
    return bound, weights(model) - (stack * (bound / norms).clamp(max=1)).mean(0)
