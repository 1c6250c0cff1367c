"""The gradients of several parameters of one shape, held in one form so that one operation serves them all."""

from dataclasses import dataclass

from torch import Tensor

from lightning_persample.gradients.forms._basic import Dense, Form
from lightning_persample.gradients.forms._combined import Combined, ParameterView


@dataclass(eq=False)
class Stack:
    """`K` parameters' gradients for `count` samples, as a form of `K * count` gradients, one parameter after another.

    The form's elements are in the parameters' own order, though its shape may differ from theirs.
    """

    form: Form
    count: int
    shape: tuple[int, ...]  # Each parameter's.


@dataclass(eq=False)
class Stacked(Form):
    """The gradients of parameter number `index` of a stack."""

    stack: Stack
    index: int

    @property
    def label(self) -> str:  # type: ignore[override]
        return self.stack.form.label

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape

    def __len__(self) -> int:
        return self.stack.count

    def alone(self) -> Form:
        start = self.index * len(self)
        own = self.stack.form.select(slice(start, start + len(self)))
        if isinstance(own, Dense):
            return Dense(own.values.reshape(len(self), *self.shape))
        return Combined([(ParameterView.whole(own.shape), own)], self.shape)

    def select(self, samples: slice) -> Form:
        return self.alone().select(samples)

    def dense(self) -> Tensor:
        return self.alone().dense()

    def dot(self, other: Tensor) -> Tensor:
        return self.alone().dot(other)
