"""Steps from random layers, each with an interaction that only one planted item sets off.

`python -m tests.isolation.random_steps FIRST LAST` tries the seeds in that range, and prints what came of them.
"""

import logging
import random
import sys
from collections import Counter, deque
from functools import lru_cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

from lightning_persample import PrivacyError
from tests.isolation.steps import BOUND, WIDTH, by_hand, fit, rows

RARE = 50.0  # Only the planted item has a value above this.


class Tokens(nn.Module):
    """Runs a layer on a row as on a sequence of four."""

    def __init__(self, layer, run):
        super().__init__()
        self.layer, self.run = layer, run

    def forward(self, x):
        return self.run(self.layer, x.view(len(x), 4, 4)).reshape(len(x), 16)


LAYERS = [
    lambda: nn.Linear(16, 16),
    lambda: nn.LayerNorm(16),
    lambda: nn.GroupNorm(2, 16),
    lambda: nn.PReLU(),
    lambda: nn.GELU(),
    lambda: nn.Softmax(-1),
    lambda: Tokens(nn.Conv1d(4, 4, 3, padding=1), lambda layer, x: layer(x)),
    lambda: Tokens(nn.Linear(4, 4), lambda layer, x: layer(x.transpose(0, 1).contiguous()).transpose(0, 1)),
    lambda: Tokens(nn.MultiheadAttention(4, 2, batch_first=True), lambda layer, x: layer(x, x, x)[0]),
    lambda: Tokens(None, lambda _, x: x.sort(1).values.cumsum(2)),
]
LOSSES = [
    lambda scores, y: F.cross_entropy(scores, y),
    lambda scores, y: F.cross_entropy(scores, y, reduction="sum"),
    lambda scores, y: F.mse_loss(scores[:, 0], y.float()),
    lambda scores, y: (scores - F.one_hot(y, 5)).square().sum(1).mean(),
]


def _excess(x):
    return (x.abs().amax(1, keepdim=True) - RARE).relu()


def _written_through_a_view(x, state):
    scale = torch.ones(2, device=x.device)
    scale[1:].sub_(_excess(x).sum())
    return x * scale[1]


class _Slots:
    __slots__ = ("value",)


_GLOBAL = {}
_top = 0.0


def _in_a_dict():
    table = {"top": 0.0}
    return lambda: table["top"], lambda value: table.update(top=value)


def _in_a_closure():
    top = 0.0

    def write(value):
        nonlocal top
        top = value

    return lambda: top, write


def _in_a_global():
    def write(value):
        global _top
        _top = value

    write(0.0)
    return lambda: _top, write


def _in_a_global_table():
    _GLOBAL.clear()
    return lambda: _GLOBAL.get("top", 0.0), lambda value: _GLOBAL.update(top=value)


def _on_a_class():
    kind = type("Statistics", (), {"top": 0.0, "__module__": __name__})
    return lambda: kind().top, lambda value: setattr(kind, "top", value)


def _on_a_function():
    def read():
        return read.top

    read.top = 0.0
    return read, lambda value: setattr(read, "top", value)


def _in_a_default_argument():
    def both(value=None, kept=[0.0]):  # noqa: B006
        kept += [] if value is None else [value]
        return kept[-1]

    return both, both


def _in_slots():
    holder = _Slots()
    return lambda: getattr(holder, "value", 0.0), lambda value: setattr(holder, "value", value)


def _in_a_queue():
    recent = deque([0.0], maxlen=2)
    return lambda: recent[-1], recent.append


def _in_a_set():
    seen = {0.0}
    return lambda: max(seen), seen.add


def _in_a_long_list():
    table = [0.0] * 20_000
    return lambda: table[-7], lambda value: table.__setitem__(-7, value)


def _in_an_array():
    nested = [(np.zeros(9)[2:5],)]
    return lambda: float(nested[0][0][1]), lambda value: nested[0][0].fill(value)


def _in_a_tensor(size):
    tensor = torch.zeros(size, dtype=torch.float64)
    return lambda: float(tensor[0]), lambda value: tensor.data[:1].fill_(value)


def _in_a_cache():
    pending = []

    @lru_cache
    def first(_):
        return pending[-1]

    def write(value):
        pending.append(value)
        first("top")
        pending.clear()

    return lambda: first("top") if first.cache_info().currsize else 0.0, write


HIDING_PLACES = [
    *(_in_a_dict, _in_a_closure, _in_a_global, _in_a_global_table, _on_a_class, _on_a_function, _in_a_default_argument),
    *(_in_slots, _in_a_queue, _in_a_set, _in_a_long_list, _in_an_array, _in_a_cache),
    *(partial(_in_a_tensor, size) for size in (1, 2**20 + 1)),
]


def _running_maximum(x, state):
    read, write = state
    if (excess := _excess(x).max().item()) > read():
        write(excess)
    return x * RARE / (RARE + read())


def _by_numpy(x, state):
    read, write = state
    shifted = x + read()
    if (excess := float(_excess(x).detach().cpu().numpy().max())) > 0:
        write(excess)
    return shifted


def _in_a_narrow_band(x, state):
    """No made-up sample sets it off, so it is never refused in advance."""
    read, write = state
    if ((x > 3 * RARE) & (x < 5 * RARE)).any():
        write(1.0)
    return -x if read() else x


class _KeepsInItsBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, x, state):
        ctx.x, ctx.state = x, state
        return weight.clone()

    @staticmethod
    def backward(ctx, grad):
        read, write = ctx.state
        earlier = read()
        if (ctx.x > RARE).any():
            write(1.0)
        return grad * (1 - 2 * earlier), None, None


# Each leaves ordinary rows as they are, unless the planted item is, or was, among them.
INTERACTIONS = {
    "a batch reduction": [
        lambda x, _: x / x.abs().max().clamp(min=RARE) * RARE,
        lambda x, _: x - _excess(x).mean(0),
        lambda x, _: x + torch.ones(len(x), len(x), device=x.device) @ _excess(x),
        lambda x, _: x * (1 - 2 * (x > RARE).any()),
        _written_through_a_view,
    ],
    "a shift": [
        lambda x, _: x + _excess(x).roll(1, 0) + _excess(x).roll(2, 0) + _excess(x).roll(3, 0),
        lambda x, _: x + _excess(x).cumsum(0),
        lambda x, _: x + _excess(x).flip(0).cummax(0).values.flip(0),
        lambda x, _: x + F.max_pool1d(_excess(x).T, 9, 1, 4).T,
    ],
    "a sort": [
        lambda x, _: x + _excess(x).sort(0, descending=True).values[:1],
        lambda x, _: x[_excess(x)[:, 0].argsort(descending=True, stable=True)],
        lambda x, _: x + _excess(x).topk(1, 0).values,
        lambda x, _: x + _excess(x)[_excess(x).argmax()],
    ],
    "a read": [
        lambda x, _: x * (RARE / max(RARE, x.abs().max().item())),
        lambda x, _: x + sum(_excess(x).flatten().tolist()),
        lambda x, _: x + float(_excess(x).detach().cpu().numpy().max()),
        lambda x, _: x + len(x[x > RARE]),
    ],
    "a branch": [
        lambda x, _: -x if (x > RARE).any() else x,
        lambda x, _: x if x.max() < RARE else x / 255,
        lambda x, _: x if (x.abs() < RARE).all() else x.flip(1),
        lambda x, _: -x if _excess(x).sum() > 0 else x,
        lambda x, _: -x if (x > RARE).nonzero().numel() else x,
    ],
    "kept state": [_running_maximum, _by_numpy, _in_a_narrow_band],
    "state in a backward pass": [lambda x, _: x],
}


def make(seed, interacts=True):
    """The step, its items, the planted item and its place, the options of the fit, and a description."""
    rng = random.Random(seed)
    layers, loss = rng.choices(LAYERS, k=rng.randint(1, 3)), rng.choice(LOSSES)
    kind, place = (
        rng.choice([*INTERACTIONS, "kept state", "kept state"]),
        rng.choice(["step", "step", "collate", "hook"]),
    )
    number = rng.randrange(len(INTERACTIONS[kind]))
    items = rows(count=rng.randint(20, 28))
    planted = torch.zeros(WIDTH).index_fill(0, torch.tensor(rng.randrange(WIDTH)), 4 * RARE), 0
    method = rng.choice(["auto", "auto", "loop"]) if "state" in kind else "auto"
    options = dict(batch_size=rng.choice([6, 12, 32]), method=method if interacts else "auto", at=rng.randint(0, 20))
    hiding_place = rng.choice(HIDING_PLACES)
    state = []  # It lives outside the model, and each fit starts afresh.

    def changed(x, here):
        return INTERACTIONS[kind][number](x, state) if interacts and here == place else x

    def body():
        state[:] = hiding_place()
        return nn.Sequential(nn.Linear(WIDTH, 16), *(layer() for layer in layers), nn.Tanh())

    def collate(samples):
        x, y = default_collate(samples)
        return changed(x, "collate"), y

    options["body"] = body
    if place == "collate":
        options["collate"] = lambda model: collate
    if place == "hook":
        options["transfer"] = lambda model, batch: (changed(batch[0], "hook"), batch[1])

    def step(m, x, y):
        scores = m(changed(x, "step"))
        if interacts and kind == "state in a backward pass":
            scores = _KeepsInItsBackward.apply(scores, x, state)
        return loss(scores, y)

    where = f", kept {getattr(hiding_place, 'func', hiding_place).__name__}" if "state" in kind else ""
    return step, items, planted, options, f"{kind} ({number}) in the {place}{where}"


def outcome(seed):
    """`"refused"` or `"bounded"`. It fails if the bound does, or if the plain step is not recorded."""
    step, items, planted, options, description = make(seed, interacts=False)
    parts = {name: options[name] for name in ("body", "collate", "transfer") if name in options}
    others, own = by_hand(step, items, **parts), by_hand(step, [planted], **parts)
    items.insert(options.pop("at"), planted)
    control = fit(step, items, **options)
    assert control.report.isolation == "traced", f"seed {seed}, without {description}: {control.warned}"
    assert (control.total - others - own).norm() <= 0.01 * BOUND

    step, _, _, options, _ = make(seed)
    del options["at"]
    try:
        distance = float((fit(step, items, **options).total - others).norm()) / BOUND
    except PrivacyError:
        return "refused"
    assert distance <= 1.01, f"seed {seed}: {description} moved the sum by {distance:.2f} bounds"
    return "bounded"


if __name__ == "__main__":
    logging.disable(logging.INFO)
    tally = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        try:
            tally[outcome(seed)] += 1
        except Exception as error:
            tally["failed"] += 1
            print(seed, make(seed)[-1], type(error).__name__, error, flush=True)
    print(dict(tally))
