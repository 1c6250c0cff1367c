import pytest
import torch
from torch import nn

from lightning_persample import fmodule
from tests.fmodule.models import Awkward, flat

EXPRESSIONS = {
    "linear": lambda a, b, s: fmodule.to_vector(sum([s * a, -b]) - a / s),
    "forward": lambda a, b, s: (a - s * b)(torch.ones(2)),
    "norms": lambda a, b, s: a.norm() + b**3,
    "products": lambda a, b, s: a.dot(b) + fmodule.cos_sim(a, b),
    "element-wise": lambda a, b, s: fmodule.to_vector(fmodule.log(fmodule.exp(a) + fmodule.exp(b))),
    "normalize": lambda a, b, s: fmodule.to_vector(fmodule.normalize(a)),
    "average": lambda a, b, s: fmodule.to_vector(fmodule.average([a, b], [s, 1])),
}


@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_gradcheck(expression, float64):
    a, b, s = Awkward(2), Awkward(2), torch.tensor(0.7, requires_grad=True)
    for model in (a, b):
        model.op_with_graph()
        model.enable_grad()
    # gradcheck nudges its inputs in place, so the models see each nudge.
    assert torch.autograd.gradcheck(lambda *_: expression(a, b, s), (*a.parameters(), *b.parameters(), s))


def test_from_vector_is_differentiable_in_graph_mode_only(float64):
    like, vector = Awkward(2), torch.randn(12, requires_grad=True)
    assert fmodule.from_vector(vector, like).gain.is_leaf
    like.op_with_graph()
    assert torch.autograd.gradcheck(lambda v: fmodule.from_vector(v, like)(torch.ones(2)), vector)


def test_either_operand_turns_the_graph_on_and_neither_is_changed():
    a, b = Awkward(2), Awkward(2)
    assert not a.norm().requires_grad and (a + b).gain.is_leaf
    b.op_with_graph()
    before = flat(b)
    result = fmodule.exp(a + b)
    assert result.ingraph and not a.ingraph and result.decode.weight is result.encode.weight
    result.norm().backward()
    assert a.gain.grad.all() and b.gain.grad.all() and torch.equal(flat(b), before)


@pytest.mark.parametrize("change", [lambda m: m.normalize(), lambda m: m.zero_dict(), lambda m: m.load(Awkward(2))])
def test_a_change_in_place_leaves_graph_mode_and_spares_the_graph(change):
    a = Awkward(2)
    a.op_with_graph()
    result = fmodule.exp(a)
    total = result.gain.sum()
    change(result)
    assert not result.ingraph and result.decode.weight is result.encode.weight
    assert all(isinstance(p, nn.Parameter) for p in result.parameters())
    total.backward()
    torch.testing.assert_close(a.gain.grad, a.gain.exp())
