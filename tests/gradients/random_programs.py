"""Random programs of torch operators, with views and writes in place, against the float64 loop.

`python -m tests.gradients.random_programs FIRST LAST` tries the seeds in that range.
"""

import random
import sys
import warnings

import torch
import torch.nn.functional as F
from torch import nn

from tests.gradients.cases import Case, Net
from tests.gradients.oracle import assert_matches, engine_for, truth

SIDE = 4  # Every value is a square matrix, so any operator fits any values.

VIEWS = [
    lambda a: a.T,
    lambda a: a[:],
    lambda a: a.unsqueeze(0).permute(2, 0, 1)[:, 0],
    lambda a: a.view(2, 2, SIDE).flatten(0, 1) if a.is_contiguous() else a.mT,
    lambda a: a.reshape(-1).view(SIDE, SIDE),
    lambda a: a.detach(),
]
READS = [
    lambda a, b: (a @ b).tanh(),
    lambda a, b: torch.addmm(a[0], a, b).sin(),
    lambda a, b: F.linear(a, b, b[1]).tanh(),
    lambda a, b: torch.einsum("ij,kj->ik", a, b).cos(),
    lambda a, b: a * b.sigmoid(),
    lambda a, b: a + b[:1].expand(SIDE, SIDE),
    lambda a, b: a - 0.5 * b.sum(1, keepdim=True),
    lambda a, b: torch.cat([a[:, :1], b[:, 1:]], 1),
    lambda a, b: torch.stack([*a.unbind()[:2], *b.chunk(2)[1]]),
    lambda a, b: a.softmax(0) + b.cumsum(1),
    lambda a, b: torch.where(a > 0.1, a, b),
    lambda a, b: a[(b > 0.1).sum(1) % SIDE],
    lambda a, b: a.gather(1, (b > 0.1).long().cumsum(1) % SIDE),
    lambda a, b: F.embedding((b[0] > 0.1).long().cumsum(0) % SIDE, a),
    lambda a, b: a * b[a > 0.1].sum().cos(),
    lambda a, b: F.layer_norm(a, (SIDE,), b[0], b[1], eps=0.1),
    lambda a, b: F.group_norm(a[None], 2, b[0], b[1], eps=0.1)[0],
    lambda a, b: F.conv1d(a[None], b[..., None].repeat(1, 1, 3), b[0], padding=1)[0].tanh(),
    lambda a, b: F.scaled_dot_product_attention(a[None, None], b[None, None], a[None, None])[0, 0],
    lambda a, b: F.pad(a, (1, 1)).as_strided((SIDE, SIDE), (SIDE + 1, 1), 2) + b.roll(1, 0),
    lambda a, b: a.diagonal().outer(b.flip(0)[0]).tanh(),
    lambda a, b: a.new_zeros(SIDE, SIDE),
    lambda a, b: torch.ones(SIDE, SIDE),
    lambda a, b: a.clone(),
    lambda a, b: a if b.sum() > 0.3 else -a,
]
WRITES = [
    lambda a, b: a.add_(b),
    lambda a, b: a.mul_(0.5),
    lambda a, b: a[1].copy_(b[:, 2]),
    lambda a, b: a[:, 1:3].sub_(b[:, :2], alpha=2),
    lambda a, b: a.diagonal().zero_(),
    lambda a, b: a.masked_fill_(b > 0.1, 0.25),
    lambda a, b: a.__setitem__(b > 0.1, b[b > 0.1]),
    lambda a, b: a.index_add_(0, (b[0] > 0.1).long(), b),
    lambda a, b: a.scatter_(1, (b[:, :1] > 0.1).long(), b[:, :1]),
    lambda a, b: a.relu_(),
    lambda a, b: a.t_(),
]


def make(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    steps = [(rng.choice([VIEWS, READS, READS, WRITES]), rng.random(), rng.random(), rng.random()) for _ in range(14)]
    weights = nn.ParameterList(torch.randn(SIDE, SIDE) for _ in range(3))
    weights[2].requires_grad_(rng.random() < 0.5)
    model = Net(None, weights=weights)

    def loss_fn(batch):
        # Only the program's own values, and the sample, may be written to.
        values = [(batch[0], True), *((weight, False) for weight in model.weights)]
        for kind, *picks in steps:
            (a, writable), (b, _) = (values[int(pick * len(values))] for pick in picks[1:])
            operator = kind[int(picks[0] * len(kind))]
            if kind is WRITES and writable:
                operator(a, b.clone())
            elif kind is not WRITES:
                # What a backward pass needs is a copy, which a later write does not spoil.
                result = operator(a) if kind is VIEWS else operator(a.clone(), b.clone()).clone()
                values.append((result, writable or kind is READS))
                values += (
                    [(operator(a, b), False)]
                    if kind is READS and not writable and b.is_leaf and b.requires_grad
                    else []
                )
        return sum((value * (1 + place)).sin().sum() for place, (value, _) in enumerate(values))

    return Case(model, loss_fn, list(torch.randn(4, SIDE, SIDE)))


def outcome(seed):
    """The method that ran. It fails unless the gradients are those of the loop."""
    case = make(seed)
    try:
        expected = truth(case)
    except RuntimeError:  # Autograd forbids some writes, as to a view that was made without gradients.
        return "invalid"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        engine = engine_for(case)
        found, _, from_a_listing = (engine(case.samples) for _ in range(3))
    assert_matches(found, expected, 1e-8)
    assert_matches(from_a_listing, expected, 1e-8)
    return found.method


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    tally = {}
    for seed in range(*map(int, sys.argv[1:])):
        try:
            result = outcome(seed)
        except Exception as error:
            result = "failed"
            print(seed, type(error).__name__, error, flush=True)
        tally[result] = tally.get(result, 0) + 1
    print(tally)
