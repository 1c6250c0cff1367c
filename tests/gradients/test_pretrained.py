"""Real weights in float32, with padded batches and dropout as shipped."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from tests.gradients.cases import Case, language_model, padded
from tests.gradients.oracle import engine_for, with_own_draws

pytestmark = pytest.mark.hub

TEXTS = [
    "No fever.",
    "The patient reports a mild headache since Monday.",
    "Sent home the same day.",
    "Stable, to be seen again",
]


def download(loader, name, **options):
    try:
        return loader.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"the model hub cannot be reached: {error}")


def tokenized(name):
    tokenizer = download(hf.AutoTokenizer, name)
    return [(torch.tensor(tokenizer(text).input_ids), i % 2) for i, text in enumerate(TEXTS)]


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = download(hf.AutoModelForSequenceClassification, name)
    return Case(model, lambda b: model(b[0], attention_mask=b[1], labels=b[2]).loss, tokenized(name), padded)


def distilgpt2(adapt=lambda model: model):
    case = language_model(adapt(download(hf.AutoModelForCausalLM, "distilbert/distilgpt2")))
    case.samples = tokenized("distilbert/distilgpt2")
    return case


def distilgpt2_with_lora():
    config = peft.LoraConfig(
        r=4, lora_dropout=0.1, fan_in_fan_out=True, target_modules=["c_attn"], init_lora_weights=False
    )
    return distilgpt2(lambda model: peft.get_peft_model(model, config))


def dinov2():
    model = download(hf.AutoModelForImageClassification, "facebook/dinov2-small")
    images = [(F.interpolate(torch.randn(1, 3, 7, 7), 56, mode="bilinear")[0], i % 2) for i in range(3)]
    return Case(model, lambda b: model(b[0], labels=b[1]).loss, images)


@pytest.mark.parametrize("build", [minilm, distilgpt2, distilgpt2_with_lora, dinov2])
def test_agrees_with_the_loop(build):
    case = build()
    case.model.train()
    assert engine_for(case, method="graph")(case.samples).method == "graph"
    case = with_own_draws(case)
    graph, loop = (engine_for(case, method=method)(case.samples) for method in ("graph", "loop"))
    assert graph.method == "graph"
    torch.testing.assert_close(graph.norms(), loop.norms(), rtol=1e-4, atol=0)
    for weights, norm in zip(torch.eye(len(loop)), loop.norms(), strict=True):
        found, expected = graph.weighted_sum(weights), loop.weighted_sum(weights)
        assert torch.stack([(found[name] - expected[name]).norm() for name in found]).norm() < 1e-4 * norm
