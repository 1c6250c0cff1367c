"""Published architectures with tiny random weights, and further uses of torch.nn, as they come."""

import peft
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.nn.utils import parametrizations

from tests.gradients.cases import (
    B,
    Case,
    Net,
    classifier,
    head,
    labelled,
    language_model,
    listed,
    mlp,
    padded,
    parameter,
    sentences,
    sequences,
    tiny_gpt2,
)

ARCHITECTURES = {}

SIZE = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
TEXT = dict(SIZE, vocab_size=20, pad_token_id=0, bos_token_id=1, eos_token_id=2)
SEQ2SEQ = dict(d_model=16, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=24, decoder_ffn_dim=24, vocab_size=20)
SEQ2SEQ |= dict(encoder_attention_heads=2, decoder_attention_heads=2, pad_token_id=0, decoder_start_token_id=1)
SEQ2SEQ |= dict(bos_token_id=1, eos_token_id=2)


def architecture(build):
    ARCHITECTURES[build.__name__] = build
    return build


def built(auto, model_type, **config):
    return auto.from_config(hf.AutoConfig.for_model(model_type, **config)).eval()


def text_classifier(model):
    return Case(model, lambda b: model(input_ids=b[0], attention_mask=b[1], labels=b[2]).loss, sentences(), padded)


def labelled_input(model, *shape):
    return Case(model, lambda b: model(b[0], labels=b[1]).loss, labelled(*shape))


def family(name, case, auto, model_type, *shape, **config):
    ARCHITECTURES[name] = lambda: case(built(auto, model_type, **config), *shape)


# transformers

for name, extra in {
    "roberta": {},
    "albert": dict(embedding_size=8),
    "electra": dict(embedding_size=8),
    "distilbert": dict(hidden_dim=24),
    "deberta-v2": dict(relative_attention=True, pos_att_type=["c2p", "p2c"], position_buckets=4, pooler_hidden_size=16),
    "mpnet": {},
    "modernbert": dict(cls_token_id=1, sep_token_id=2),
}.items():
    family(name, text_classifier, hf.AutoModelForSequenceClassification, name, **TEXT, **extra, num_labels=3)

EXPERTS = dict(num_key_value_heads=1, num_experts_per_tok=2)
for name, (model_type, extra) in {
    "opt": ("opt", dict(ffn_dim=24, word_embed_proj_dim=8)),
    "gpt_neox": ("gpt_neox", {}),
    "bloom": ("bloom", {}),
    "falcon": ("falcon", {}),
    "qwen3": ("qwen3", dict(num_key_value_heads=1, head_dim=8)),
    "gemma2": ("gemma2", dict(num_key_value_heads=1, head_dim=8)),
    "mamba": ("mamba", dict(state_size=4)),
    "mixtral": ("mixtral", dict(EXPERTS, num_local_experts=4, experts_implementation="eager")),
    "qwen2_moe": (
        "qwen2_moe",
        dict(EXPERTS, num_experts=4, moe_intermediate_size=8, shared_expert_intermediate_size=8)
        | dict(experts_implementation="batched_mm"),
    ),
}.items():
    family(name, language_model, hf.AutoModelForCausalLM, model_type, **TEXT, **extra)

T5 = dict(vocab_size=20, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2, decoder_start_token_id=0)
family("t5", language_model, hf.AutoModelForSeq2SeqLM, "t5", **T5)
family("bart", language_model, hf.AutoModelForSeq2SeqLM, "bart", **SEQ2SEQ)

PATCHES = dict(SIZE, image_size=8, patch_size=4)
for name, config in {
    "vit": PATCHES,
    "dinov2": PATCHES,
    "beit": dict(PATCHES, use_relative_position_bias=True),
    "swin": dict(image_size=8, patch_size=1, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=2),
    "convnext": dict(patch_size=2, num_stages=2, hidden_sizes=[4, 8], depths=[1, 1], layer_scale_init_value=0.5),
    "resnet": dict(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1]),
}.items():
    family(name, labelled_input, hf.AutoModelForImageClassification, name, 3, 8, 8, **config, num_labels=3)

WAVES = dict(SIZE, conv_dim=[8, 8], conv_stride=[4, 2], conv_kernel=[4, 3], num_conv_pos_embeddings=4)
WAVES |= dict(num_conv_pos_embedding_groups=2, classifier_proj_size=8, num_labels=3)
family("wav2vec2", labelled_input, hf.AutoModelForAudioClassification, "wav2vec2", 64, **WAVES)
SPECTROGRAM = dict(SIZE, patch_size=4, frequency_stride=4, time_stride=4, max_length=8, num_mel_bins=8, num_labels=3)
family("ast", labelled_input, hf.AutoModelForAudioClassification, "audio-spectrogram-transformer", 8, 8, **SPECTROGRAM)


@architecture
def whisper():
    model = built(hf.AutoModelForSpeechSeq2Seq, "whisper", **SEQ2SEQ, num_mel_bins=4, max_source_positions=5)
    samples = [
        (torch.randn(4, 10), torch.randint(3, 20, (5,)).index_fill(0, torch.arange(2 + i % 3, 5), -100))
        for i in range(B)
    ]
    return Case(model, lambda b: model(b[0], labels=b[1]).loss, samples)


@architecture
def bert_with_checkpointing():
    quiet = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    model = built(hf.AutoModelForSequenceClassification, "bert", **TEXT, **quiet, num_labels=3).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return text_classifier(model)


# peft

ATTENTION = dict(target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
for name, config in {
    "dora": peft.LoraConfig(r=2, use_dora=True, init_lora_weights=False, **ATTENTION),
    "ia3": peft.IA3Config(feedforward_modules=[], **ATTENTION),
    "lora_on_embeddings": peft.LoraConfig(r=2, target_modules=["wpe"], init_lora_weights=False),
    "loha": peft.LoHaConfig(r=2, target_modules=["lm_head"], init_weights=False),
    "prompt_tuning": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prefix_tuning": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}.items():
    ARCHITECTURES[name] = lambda config=config: language_model(peft.get_peft_model(tiny_gpt2(), config))


# torch.nn


@architecture
def transformer_with_cross_attention():
    def forward(m, x):
        x = x.transpose(0, 1)
        return m.head(m.body(x, x[:3].flip(-1)).mean(0))

    return classifier(Net(forward, body=nn.Transformer(8, 2, 1, 1, 16, dropout=0.0), head=head(8)), labelled(5, 8))


@architecture
def learned_queries():
    def forward(m, x):
        return m.head(m.attention(m.queries.repeat(len(x), 1, 1), x, x)[0])

    attention = nn.MultiheadAttention(4, 2, kdim=5, vdim=5, add_bias_kv=True, batch_first=True)
    return classifier(Net(forward, queries=parameter(1, 2, 4), attention=attention, head=head(8)), labelled(3, 5))


@architecture
def recurrent_cells_with_a_learned_state():
    def forward(m, x):
        state = m.start.expand(len(x), -1)
        for step in x.unbind(1):
            state = m.cell(step, state)
        return m.head(state + m.rnn(x.transpose(0, 1))[0][-1])

    parts = dict(start=parameter(4), cell=nn.GRUCell(5, 4), rnn=nn.LSTM(5, 6, proj_size=4), head=head(4))
    return classifier(Net(forward, **parts), labelled(6, 5))


@architecture
def bilinear_and_einsum():
    def forward(m, x):
        mixed = torch.einsum("btd,tdk->btk", x, m.by_step)
        return m.head(m.pair(mixed[:, 0], mixed[:, 1])) * (x @ m.vector).sum(1, keepdim=True) / m.temperature

    parts = dict(by_step=parameter(2, 5, 4), pair=nn.Bilinear(4, 4, 6), vector=parameter(5), temperature=parameter())
    return classifier(Net(forward, **parts, head=head(6)), labelled(2, 5))


@architecture
def reparametrised_weights():
    spectral = parametrizations.spectral_norm(nn.Linear(5, 6)).eval()
    return classifier(nn.Sequential(spectral, parametrizations.orthogonal(nn.Linear(6, 6)), head(6)), labelled(5))


@architecture
def two_views_in_one_pass():
    def forward(m, x):
        one, other = m.body(torch.cat([x, x.flip(-1)])).mean(1).chunk(2)
        return one * other

    return classifier(Net(forward, body=mlp()), labelled(4, 5))


@architecture
def frames_through_one_convolution():
    def forward(m, x):
        return m.head(m.norm(m.conv(x.flatten(0, 1))).view(len(x), -1))

    parts = dict(conv=nn.Conv2d(2, 32, 3, stride=2), norm=nn.GroupNorm(2, 32), head=head(3 * 32))
    return classifier(Net(forward, **parts), labelled(3, 2, 4, 4))


@architecture
def parameters_written_into_the_input():
    def forward(m, x):
        x = torch.where(x[..., :1] > 1, m.mask_token, x)
        x[:, 0] = m.token
        return m.head(torch.addcmul(m.shift, x, m.gain) - m.centre[:4] + m.table[(x[..., 1] > 0).long()])

    parts = {name: parameter(5) for name in ("mask_token", "token", "shift", "gain")}
    return classifier(
        Net(forward, **parts, centre=parameter(9, 5), table=parameter(9, 5), head=head(20)), labelled(4, 5)
    )


@architecture
def routed_experts():
    def forward(m, x):
        tokens = x.flatten(0, 1)
        gates, chosen = m.router(tokens).softmax(-1).max(-1)
        out = torch.zeros_like(tokens)
        for i, expert in enumerate(m.experts):
            out[chosen == i] = expert(tokens[chosen == i]) * gates[chosen == i, None]
        return m.head(out.view(len(x), -1))

    experts = nn.ModuleList(nn.Linear(5, 5) for _ in range(3))
    return classifier(Net(forward, router=nn.Linear(5, 3), experts=experts, head=head(20)), labelled(4, 5))


@architecture
def message_passing_over_concatenated_graphs():
    def forward(m, graphs):
        nodes = m.first(torch.cat(graphs)).tanh()
        adjacency = torch.block_diag(*[torch.ones(len(g), len(g)) / len(g) for g in graphs])
        return torch.stack([part.mean(0) for part in m.second(adjacency @ nodes).split([len(g) for g in graphs])])

    return classifier(Net(forward, first=nn.Linear(5, 8), second=nn.Linear(8, 3)), sequences(5), listed)


@architecture
def bags_of_words_with_offsets():
    def forward(m, texts):
        offsets = torch.tensor([0, *map(len, texts[:-1])]).cumsum(0)
        return m.head(m.bag(torch.cat(texts), offsets))

    return classifier(Net(forward, bag=nn.EmbeddingBag(20, 5, padding_idx=3), head=head(5)), sentences(), listed)


@architecture
def convolutions_in_every_form():
    layers = nn.Conv2d(2, 16, 3, padding=1), nn.Conv2d(16, 16, 3, 2), nn.Conv2d(16, 32, 3, 2, groups=2), nn.Tanh()
    return classifier(
        nn.Sequential(*layers, nn.ConvTranspose2d(32, 8, 3, 2, dilation=2), head(392)), labelled(2, 12, 12)
    )


@architecture
def gradient_penalty():
    model = mlp()

    def loss_fn(batch):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    return Case(model, loss_fn, labelled(5))


@architecture
def segmentation_with_ignored_pixels():
    model = nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.GELU(), nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, groups=2))
    return classifier(model, [(torch.randn(2, 4, 4), torch.randint(4, (4, 4))) for _ in range(B)], ignore_index=3)


@architecture
def one_loss_a_sample_with_a_penalty():
    model = mlp()

    def loss_fn(batch):
        penalty = sum(p.square().sum() for p in model.parameters())
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none") + 0.01 * (1 + batch[1]) * penalty

    return Case(model, loss_fn, labelled(5))


@architecture
def embedding_tied_to_a_wide_head():
    model = Net(lambda m, ids: m.table(ids).tanh().mean(1) @ m.table.weight.T, table=nn.Embedding(200, 16))
    return classifier(model, [(torch.randint(5, (4,)), i % 3) for i in range(B)])
