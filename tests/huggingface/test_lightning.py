"""TRL's collate functions and losses in a LightningModule."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from trl.trainer.dpo_trainer import DataCollatorForPreference
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling
from trl.trainer.utils import selective_log_softmax

from lightning_persample import DifferentialPrivacy, PrivacyError, PrivateTraining
from tests.huggingface.parts import WORDS, language_model, weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error:Using the slower loop", "error:Per-sample gradients are taken with no padding"),
]


def tokens(count):
    return torch.randint(2, len(WORDS), (count,)).tolist()


def sft_loss(model, batch):
    return model(**batch, use_cache=False).loss


def dpo_loss(model, batch):
    def log_probs():
        logits = model(batch["input_ids"], batch["attention_mask"], use_cache=False).logits[:, :-1]
        return (selective_log_softmax(logits, batch["input_ids"][:, 1:]) * batch["completion_mask"][:, 1:]).sum(1)

    with torch.no_grad(), model.disable_adapter():
        reference = log_probs()
    chosen, rejected = (log_probs() - reference).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


class Tuned(L.LightningModule):
    def __init__(self, loss):
        super().__init__()
        self.model, self.loss = language_model(lora=True), loss

    def training_step(self, batch):
        return self.loss(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=1.0)


def pairs(more):
    return [{"prompt_ids": tokens(n), "chosen_ids": tokens(n + more), "rejected_ids": tokens(n)} for n in range(2, 8)]


CASES = {
    "SFT": (sft_loss, DataCollatorForLanguageModeling(0), lambda: [{"input_ids": tokens(n)} for n in range(3, 9)]),
    "DPO": (dpo_loss, DataCollatorForPreference(0), lambda: pairs(2)),
    "DPO with answers of one length": (dpo_loss, DataCollatorForPreference(0), lambda: pairs(0)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_step_is_replayed_and_equals_clipping_by_hand(case):
    loss, collate, make = CASES[case]
    rows, module = make(), Tuned(loss)
    trained, before = [p for p in module.parameters() if p.requires_grad], weights(module)
    each = [torch.autograd.grad(loss(module.model, collate([row])), trained) for row in rows]
    stack = torch.stack([torch.cat([gradient.flatten() for gradient in own]) for own in each])
    norms = stack.norm(dim=1, keepdim=True)
    bound = float(norms.median())

    dp = DifferentialPrivacy(noise_multiplier=0, max_grad_norm=bound, delta=1e-5)
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    L.Trainer(max_steps=1, callbacks=[dp], accelerator="cpu", **quiet).fit(
        module, DataLoader(rows, 6, collate_fn=collate)
    )
    expected = (stack * (bound / norms).clamp(max=1)).mean(0)
    torch.testing.assert_close(before - weights(module), expected, rtol=1e-3, atol=1e-3 * bound)
    assert dp.report().method == "graph" and "loop" not in dp.explain()


@pytest.mark.filterwarnings("ignore:Using the slower loop")
def test_packed_rows_need_the_id_of_their_person():
    rows = [{"input_ids": tokens(n + 3), "seq_lengths": [n, 3]} for n in range(2, 6)]
    model, loader = language_model(lora=True), DataLoader(rows, 4, collate_fn=DataCollatorForLanguageModeling(0, True))
    settings = dict(noise_multiplier=0, max_grad_norm=1e3, delta=1e-5)
    with pytest.raises(PrivacyError, match="The rows are packed"):
        next(iter(PrivateTraining(model, loader, **settings))).backward(lambda batch: sft_loss(model, batch))

    trained = [p for p in model.parameters() if p.requires_grad]
    expected = torch.autograd.grad(sum(sft_loss(model, loader.collate_fn([row])) for row in rows) / 4, trained)
    private = PrivateTraining(model, loader, group_by=range(4), **settings)
    next(iter(private)).backward(lambda batch: sft_loss(model, batch))
    torch.testing.assert_close([p.grad for p in trained], list(expected))
