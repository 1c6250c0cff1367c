"""graph_parameters and count_parameters."""

import pytest
import torch
from torch import nn

from lightning_persample import count_parameters, graph_parameters


def test_counts_what_the_output_was_computed_from():
    left, right, top = nn.Linear(7, 5), nn.Linear(9, 5), nn.Linear(10, 5)
    x = torch.randn(2, 7, requires_grad=True)
    assert count_parameters(top(torch.cat([left(x), right(torch.randn(2, 9))], 1))) == 145
    assert set(graph_parameters(left(x))) == {left.weight, left.bias}
    assert graph_parameters(left.bias) == [left.bias]
    assert count_parameters(left(x).detach()) == 0


def test_plain_leaves_count_only_when_asked_for():
    output = torch.randn(3, 5, requires_grad=True) @ torch.randn(5) + torch.randn(3, requires_grad=True)
    assert (count_parameters(output), count_parameters(output, include_leaves=True)) == (0, 18)


def test_tied_weights_count_once_and_frozen_ones_not_at_all():
    conv = nn.Conv2d(2, 2, 3, padding=1)
    conv.bias.requires_grad_(False)
    model = nn.Sequential(conv, conv)
    assert count_parameters(model) == count_parameters(model(torch.randn(1, 2, 4, 4))) == 36


@pytest.mark.slow
def test_a_deep_graph_with_exponentially_many_paths():
    weight = nn.Parameter(torch.ones(3))
    output = weight
    for _ in range(100_000):
        output = torch.maximum(output, output)
    assert count_parameters(output) == 3


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match="found tuple"):
        count_parameters((torch.ones(1),))
