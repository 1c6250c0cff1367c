"""Convolutions of any geometry, wide enough to be held in factored form, match batches of one."""

import random

import pytest
import torch
from torch import nn

from tests.gradients.cases import Case, Net
from tests.gradients.oracle import assert_matches, engine_for, truth

pytestmark = pytest.mark.usefixtures("float64")


def random_convolution(rng):
    axes, groups, images = rng.randint(1, 3), rng.randint(1, 2), rng.randint(1, 2)
    transposed, widest = rng.random() < 0.3, 5 - axes
    kernel, stride, dilation = ([rng.randint(*span) for _ in range(axes)] for span in ((2, widest), (1, 2), (1, 2)))
    padding = [rng.randint(0, k) for k in kernel]
    reach = [d * (k - 1) + 1 - 2 * p for k, p, d in zip(kernel, padding, dilation, strict=True)]
    size = [max(1, 2 - each if transposed else each) + rng.randint(0, 2 * widest - 3) for each in reach]
    layer = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")(
        48 * groups, 40 * groups, kernel, stride, padding, groups=groups, dilation=dilation
    )
    model = Net(lambda m, x: m.layer(x.flatten(0, 1)).sin().reshape(len(x), -1).sum(1), layer=layer)
    return Case(model, model, list(torch.randn(4, images, 48 * groups, *size)))


@pytest.mark.slow
def test_any_geometry():
    factored = 0
    for seed in range(40):
        case = random_convolution(random.Random(seed))
        engine = engine_for(case, method="graph")
        assert_matches(engine(case.samples), truth(case))
        factored += "factored" in engine.explain()
    assert factored >= 20
