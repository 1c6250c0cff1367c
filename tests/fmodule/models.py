import torch
from torch import nn

from lightning_persample.fmodule import FModule


class Awkward(FModule):
    """Constructor arguments, a tie, a parameter on a non-leaf module, a frozen one, and every kind of buffer."""

    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(width))
        self.encode = nn.Linear(width, width)
        self.decode = nn.Linear(width, width)
        self.decode.weight = self.encode.weight
        self.decode.bias.requires_grad_(False)
        self.register_buffer("shift", torch.randn(width))
        self.register_buffer("calls", torch.randint(1, 10**6, ()))
        self.register_buffer("table", torch.arange(float(width)), persistent=False)

    def forward(self, x):
        return self.decode(torch.tanh(self.encode(x + self.table) * self.gain)) + self.shift


def flat(model):
    """An Awkward's coordinates, listed by hand."""
    tensors = [model.gain, model.encode.weight, model.encode.bias, model.decode.bias, model.shift]
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


class Stack(FModule, nn.Sequential):
    pass
