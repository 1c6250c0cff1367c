"""Small models of the kinds that break per-sample gradient tools.

Each case returns a model, a loss over a collated batch, samples and a collate
function.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from lightning.fabric.utilities import move_data_to_device
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint

from tests.devices import DEVICE

B = 6
LENGTHS = (3, 9, 1, 6, 6, 4)


@dataclass
class Case:
    model: nn.Module
    loss_fn: Callable
    samples: list
    collate_fn: Callable | None = None

    def __post_init__(self):
        if DEVICE != "cpu":
            self.model.to(DEVICE)
            self.loss_fn = partial(_on_the_device, self.loss_fn)


def _on_the_device(loss_fn, batch):
    with torch.device(DEVICE):  # For the tensors that the case makes, and not for the engine's.
        return loss_fn(move_data_to_device(batch, DEVICE))


CASES: dict[str, Callable[[], Case]] = {}


def case(build):
    CASES[build.__name__] = build
    return build


class Net(nn.Module):
    """Named parts and a forward function of (self, inputs)."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def parameter(*shape):
    return nn.Parameter(torch.randn(shape))


def labelled(*shape):
    return [(torch.randn(shape), i % 3) for i in range(B)]


def sequences(width):
    return [(torch.randn(n, width), i % 3) for i, n in enumerate(LENGTHS)]


def sentences(vocabulary=20):
    return [(torch.randint(1, vocabulary, (n + 1,)), i % 3) for i, n in enumerate(LENGTHS)]


def padded(samples):
    inputs, labels = zip(*samples, strict=True)
    mask = pad_sequence([torch.ones(len(x), dtype=torch.long) for x in inputs], batch_first=True)
    return pad_sequence(inputs, batch_first=True), mask, torch.tensor(labels)


def listed(samples):
    inputs, labels = zip(*samples, strict=True)
    return list(inputs), torch.tensor(labels)


def classifier(model, samples, collate_fn=None, **loss_options):
    def loss_fn(batch):
        return F.cross_entropy(model(*batch[:-1]), batch[-1], **loss_options)

    return Case(model, loss_fn, samples, collate_fn)


def head(features):
    return nn.Sequential(nn.Tanh(), nn.Flatten(), nn.Linear(features, 3))


def mlp():
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))


# Where parameters live


@case
def class_token():
    def forward(m, x):
        x = torch.cat([m.token.expand(len(x), -1, -1), x], 1) + m.positions
        return m.head(m.norm(x * m.scale))

    parts = dict(token=parameter(1, 1, 5), positions=parameter(1, 5, 5), scale=parameter(5))
    return classifier(Net(forward, **parts, norm=nn.LayerNorm(5), head=head(25)), labelled(4, 5))


@case
def layer_called_twice():
    model = Net(lambda m, x: m.head(m.twin(x[:, 0]) * m.twin(x[:, 1])), twin=nn.Linear(5, 8), head=head(8))
    return classifier(model, labelled(2, 5))


@case
def weight_used_outside_its_layer():
    model = Net(lambda m, x: m.head(m.code(x).tanh() @ m.code.weight), code=nn.Linear(5, 8), head=head(5))
    return classifier(model, labelled(5))


@case
def unused_head_and_frozen_weight():
    model = Net(lambda m, x: m.body(x), body=mlp(), spare=nn.Linear(2, 2))
    model.body[0].weight.requires_grad_(False)
    return classifier(model, labelled(5))


@case
def weight_norm():
    return classifier(nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(5, 8)), head(8)), labelled(5))


@case
def custom_autograd_function():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return grad * weight, (grad * x).sum(0)

    return classifier(Net(lambda m, x: m.body(Scale.apply(x, m.gain)), gain=parameter(5), body=mlp()), labelled(5))


# Where the samples lie in a tensor


@case
def sequence_first_as_long_as_the_batch():
    model = Net(lambda m, x: m.head(m.step(x.transpose(0, 1)).tanh().sum(0)), step=nn.Linear(5, 8), head=head(8))
    return classifier(model, labelled(B, 5))


@case
def tokens_flattened_into_the_batch():
    model = Net(lambda m, x: m.body(x.flatten(0, 1)).view(len(x), -1, 3).mean(1), body=mlp())
    return classifier(model, labelled(4, 5))


@case
def positions_without_a_batch_axis():
    def forward(m, x):
        return m.head(x + m.positions(torch.arange(x.shape[1])))

    return classifier(Net(forward, positions=nn.Embedding(12, 5), head=head(B * 5)), labelled(B, 5))


@case
def graphs_concatenated():
    def forward(m, graphs):
        owner = torch.cat([torch.full((len(g),), i) for i, g in enumerate(graphs)])
        return torch.zeros(len(graphs), 3).index_add(0, owner, m.body(torch.cat(graphs)))

    return classifier(Net(forward, body=mlp()), sequences(5), listed)


# Stock layers


@case
def transformer_encoder_with_padding():
    def forward(m, x, mask):
        return m.head(m.encoder(x, src_key_padding_mask=mask == 0)[:, 0])

    encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return classifier(Net(forward, encoder=encoder, head=head(8)), sequences(8), padded)


@case
def bidirectional_lstm():
    rnn = nn.LSTM(5, 4, num_layers=2, bidirectional=True, batch_first=True)
    return classifier(Net(lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=rnn, head=head(8)), labelled(7, 5))


@case
def packed_gru():
    def forward(m, x):
        with torch.device("cpu"):  # For the lengths.
            packed = pack_sequence(x, enforce_sorted=False)
        return m.head(m.rnn(packed)[1][0])

    model = Net(forward, rnn=nn.GRU(5, 4), head=head(4))
    return classifier(model, sequences(5), listed)


@case
def embedding_with_padding_and_repeats():
    model = Net(lambda m, ids, _: m.head(m.table(ids).sum(1)), table=nn.Embedding(4, 5, padding_idx=0), head=head(5))
    return classifier(model, sentences(4), padded)


@case
def embedding_bag_with_repeats():
    model = nn.Sequential(nn.EmbeddingBag(4, 5), head(5))
    return classifier(model, [(torch.randint(4, (7,)), i % 3) for i in range(B)])


@case
def convolutions_channels_last():
    body = nn.Sequential(
        nn.Conv2d(4, 4, 3, padding="same", dilation=2),
        nn.GroupNorm(2, 4),
        nn.Conv2d(4, 8, 3, padding=1, groups=4, padding_mode="circular"),
        nn.InstanceNorm2d(8, affine=True),
        nn.PReLU(8),
        nn.Conv2d(8, 2, 3, stride=2),
        nn.ConvTranspose2d(2, 2, 2, stride=2),
        head(32),
    )
    return classifier(Net(lambda m, x: m.body(x.permute(0, 3, 1, 2)), body=body), labelled(6, 6, 4))


@case
def convolutions_1d_and_3d():
    body = nn.Sequential(
        nn.Conv3d(2, 3, 2, stride=(1, 2, 1)), nn.Flatten(2), nn.Conv1d(3, 2, 3), nn.RMSNorm(10), head(20)
    )
    return classifier(body, labelled(2, 3, 4, 4))


@case
def in_place_residual_with_eval_batch_norm():
    def forward(m, x):
        y = m.norm(m.conv(x))
        y += x
        return m.head(y.relu_())

    model = Net(forward, conv=nn.Conv2d(2, 2, 3, padding=1), norm=nn.BatchNorm2d(2).eval(), head=head(32))
    return classifier(model, labelled(2, 4, 4))


@case
def activation_checkpointing():
    model = Net(lambda m, x: checkpoint(m.body, m.first(x), use_reentrant=False), first=nn.Linear(5, 5), body=mlp())
    return classifier(model, labelled(5))


@case
def reentrant_activation_checkpointing():
    model = Net(lambda m, x: checkpoint(m.body, m.first(x), use_reentrant=True), first=nn.Linear(5, 5), body=mlp())
    return classifier(model, labelled(5))


# How the loss treats the batch


@case
def summed_loss():
    return classifier(mlp(), labelled(5), reduction="sum")


@case
def class_weighted_loss():
    return classifier(mlp(), labelled(5), weight=torch.tensor([1.0, 5.0, 0.2], device=DEVICE))


@case
def weight_penalty_in_the_loss():
    plain = classifier(mlp(), labelled(5))
    return Case(
        plain.model, lambda batch: plain.loss_fn(batch) + 0.1 * plain.model[0].weight.square().sum(), plain.samples
    )


@case
def hand_written_mean_over_all_tokens():
    model = mlp()

    def loss_fn(batch):
        x, mask, _ = batch
        return (model(x).square().sum(-1) * mask).sum() / mask.sum()

    return Case(model, loss_fn, sequences(5), padded)


@case
def pooling_that_sees_the_padding():
    return classifier(Net(lambda m, x, _: m.body(x).mean(1), body=mlp()), sequences(5), padded)


@case
def samples_mixed_by_a_batch_mean():
    model = Net(lambda m, x: m.body(x - 0.5 * x.mean(0)), body=mlp())
    return classifier(model, labelled(5))


@case
def ragged_bags_without_a_collate_function():
    def forward(m, x):
        hidden = m.embed(x).relu()
        return m.head((m.score(hidden).softmax(1) * hidden).sum(1))

    return classifier(Net(forward, embed=nn.Linear(5, 8), score=nn.Linear(8, 1), head=head(8)), sequences(5))


# Hugging Face models, as they come

TINY = dict(vocab_size=20, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)


def language_model(model):
    def loss_fn(batch):
        ids, mask, _ = batch
        return model(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100), use_cache=False).loss

    return Case(model, loss_fn, sentences(), padded)


def tiny_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    quiet = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=16, n_layer=2, n_head=2, **quiet))


@case
def gpt2_tied_and_padded():
    return language_model(tiny_gpt2())


@case
def gpt2_with_lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    return language_model(get_peft_model(tiny_gpt2(), config))


@case
def llama_tied_and_padded():
    from transformers import LlamaConfig, LlamaForCausalLM

    return language_model(LlamaForCausalLM(LlamaConfig(**TINY, tie_word_embeddings=True)))


@case
def bert_padded():
    from transformers import BertConfig, BertForSequenceClassification

    quiet = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    model = BertForSequenceClassification(BertConfig(**TINY, **quiet, num_labels=3))
    return Case(model, lambda b: model(b[0], attention_mask=b[1], labels=b[2]).loss, sentences(), padded)
