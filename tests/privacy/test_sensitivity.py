"""Adding one sample moves the noiseless sum by at most the bound, and the histogram by one count."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.privacy.training import MODES, Module, fit, private

pytestmark = pytest.mark.filterwarnings("ignore")

WIDTH, LENGTH, OTHERS = 16, 4, 3
# Allowed above the bound, as a share of it. In bfloat16 the sum is rounded for the optimizer, and the other samples'
# own gradients are rounded differently in a batch of another size.
ROUNDING = {"64-true": 1e-9, "32-true": 1e-4, "bf16-mixed": 0.03, "bf16-true": 0.03}
KINDS = ["ordinary", "huge", "overflowing", "tiny", "nan", "infinite", "cancelling"]


class Convolution(nn.Conv1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


class Twice(nn.Linear):
    def forward(self, x):
        return super().forward(super().forward(x).tanh())


LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.GELU()),
    lambda: Twice(WIDTH, WIDTH),
    lambda: Convolution(WIDTH, WIDTH, 1, groups=2),
    lambda: Attention(WIDTH, 2, batch_first=True),
]
LOSSES = [
    lambda scores, labels: F.cross_entropy(scores, labels),
    lambda scores, labels: F.cross_entropy(scores, labels, reduction="sum"),
    lambda scores, labels: (scores - labels[:, None]).square().mean(),
    lambda scores, labels: scores[:, 0].sum(),
]


class Net(nn.Module):
    """Each item brings its own dropout mask, and a signed weight for each position."""

    def __init__(self, chooser):
        super().__init__()
        self.tokens = nn.Embedding(5, WIDTH)
        self.layers = nn.Sequential(*(make() for make in chooser.choices(LAYERS, k=chooser.randint(1, 3))))

    def forward(self, x, tokens, mask, weights):
        return (self.layers(x + self.tokens(tokens)) * mask * weights[..., None]).sum(1)


def item(kind="ordinary"):
    x, tokens, weights = torch.randn(LENGTH, WIDTH), torch.randint(5, (LENGTH,)), torch.ones(LENGTH)
    mask = F.dropout(torch.ones(WIDTH), 0.2).index_fill(0, torch.tensor(0), 1).expand(LENGTH, -1)
    if kind == "cancelling":  # nearly equal positions with large opposite weights: the norm is a small difference
        x, tokens = x[0] + 1e-4 * x, tokens[0].expand(LENGTH)
        weights = 1e5 * torch.tensor([1.0, -1.0, 1.0, -1.0])
    x[0, 0] *= {"nan": math.nan, "infinite": math.inf}.get(kind, 1)
    weights *= {"huge": 1e7, "overflowing": 1e25, "tiny": 1e-25}.get(kind, 1)
    return x, tokens, mask, weights, torch.randint(WIDTH, ())


def noiseless_step(net, loss, items, precision, **settings):
    module = Module(copy.deepcopy(net), lambda net, batch: loss(net(*batch[:-1]), batch[-1]))
    dp = private(noise_multiplier=0, **settings)
    fit(module, items, dp, 1, precision=precision)
    return module.gradients[0] * len(items), torch.tensor(dp._state.statistics().counts)


# Every kind of sample meets every precision and every mode.
CASES = [
    (kind, precision, MODES[(row + column) % len(MODES)])
    for row, kind in enumerate(KINDS)
    for column, precision in enumerate(ROUNDING)
]


@pytest.mark.parametrize(("kind", "precision", "mode"), CASES)
def test_one_more_sample(kind, precision, mode):
    chooser = random.Random(kind + precision + mode)
    torch.manual_seed(chooser.getrandbits(32))
    net, loss, bound = Net(chooser), chooser.choice(LOSSES), chooser.choice([0.01, 1.0, 5.0])
    settings = {"clipping": mode, "max_grad_norm": bound, "micro_batch_size": chooser.choice([1, 2, 3, None])}
    settings["method"] = chooser.choice(["auto", "auto", "auto", "loop"])
    items = [item() for _ in range(OTHERS)]
    total, counts = noiseless_step(net, loss, items, precision, **settings)
    items.insert(chooser.randint(0, OTHERS), item(kind))
    new_total, new_counts = noiseless_step(net, loss, items, precision, **settings)

    moved, added = (new_total - total).norm() / bound, new_counts - counts
    assert moved <= 1 + ROUNDING[precision]
    assert added.sum() == added.abs().sum() == 1
    if kind in ("nan", "infinite", "tiny"):
        assert moved <= ROUNDING[precision]
        assert added[0 if kind == "tiny" else -1] == 1
    if kind == "huge" and mode != "per_layer":
        assert moved >= 1 - max(ROUNDING[precision], 1e-4)
