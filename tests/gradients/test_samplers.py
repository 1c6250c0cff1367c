"""Users' own rules, through register_grad_sampler."""

import pytest
import torch
from torch import nn

from lightning_persample import register_grad_sampler
from tests.gradients.cases import Net, classifier, head, labelled, parameter
from tests.gradients.oracle import assert_matches, engine_for, truth

pytestmark = pytest.mark.usefixtures("float64")


def linear_rule(module, activations, backprops):
    return {module.weight: torch.einsum("n...o,n...i->noi", backprops, activations[0])}


def test_a_class_token_with_a_rule_equals_a_bare_one():
    class Token(nn.Module):
        def __init__(self, token):
            super().__init__()
            self.token = token

        def forward(self, x):
            return torch.cat([self.token.expand(len(x), -1, -1), x], 1)

    @register_grad_sampler(Token)
    def token_rule(module, activations, backprops):
        return {module.token: backprops[:, None, :1]}

    token, patches, top = parameter(1, 1, 8), nn.Conv2d(3, 8, 4, 4), head(8)
    encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)

    def vision_transformer(add_token, **holder):
        def forward(m, x):
            return m.top(m.encoder(add_token(m, m.patches(x).flatten(2).mT))[:, 0])

        return classifier(Net(forward, **holder, patches=patches, encoder=encoder, top=top), samples)

    samples = labelled(3, 8, 8)
    ruled = vision_transformer(lambda m, x: m.prepend(x), prepend=Token(token))
    bare = vision_transformer(lambda m, x: torch.cat([m.token.expand(len(x), -1, -1), x], 1), token=token)
    engine = engine_for(ruled, method="graph")
    grads = engine(samples)
    assert "grad sampler registered for Token" in engine.explain()
    assert_matches(grads, truth(ruled))
    torch.testing.assert_close(grads.materialize()["prepend.token"], engine_for(bare)(samples).materialize()["token"])


def test_a_rule_covers_only_its_own_parameters_within_its_own_calls():
    class Ruled(nn.Linear):
        pass

    class Subclass(Ruled):
        pass

    register_grad_sampler([Ruled])(linear_rule)

    def forward(m, x):
        twice = m.ruled(m.ruled(x).relu_().transpose(0, 1)).transpose(0, 1)
        return m.head(m.other(twice @ m.ruled.weight) + m.ruled(x.flatten(0, 1)).view(x.shape))

    case = classifier(Net(forward, ruled=Ruled(5, 5), other=Subclass(5, 5), head=head(20)), labelled(4, 5))
    engine = engine_for(case, method="graph")
    assert_matches(engine(case.samples), truth(case))
    assert [line.split()[0] for line in engine.explain().splitlines() if "grad sampler" in line] == ["ruled.weight"]


@pytest.mark.parametrize("factor", [2, 0])
@pytest.mark.parametrize("step", [1e-3, 1])
def test_a_wrong_rule_on_a_lora_matrix_is_caught_once_it_has_a_gradient(factor, step):
    class Down(nn.Linear):
        pass

    register_grad_sampler(Down)(lambda *given: {key: factor * value for key, value in linear_rule(*given).items()})
    parts = dict(
        base=nn.Linear(5, 3).requires_grad_(False), down=Down(5, 2, bias=False), up=nn.Linear(2, 3, bias=False)
    )
    case = classifier(Net(lambda m, x: m.base(x) + m.up(m.down(x)), **parts), labelled(5))
    nn.init.zeros_(case.model.up.weight)
    engine = engine_for(case)
    assert engine(case.samples).method == "graph"
    nn.init.normal_(case.model.up.weight, std=step)
    with pytest.warns(UserWarning, match=r"'down.weight' differs .* registered for Down"):
        assert_matches(engine(case.samples), truth(case))


def test_a_rule_of_the_wrong_shape_is_reported():
    class Summing(nn.Linear):
        pass

    register_grad_sampler(Summing)(lambda module, activations, backprops: {module.bias: backprops.sum(0)})
    case = classifier(Summing(5, 3), labelled(5))
    with pytest.raises(RuntimeError, match=r"registered for Summing returned shape \[3\]"):
        engine_for(case, method="graph")(case.samples)


def test_only_module_classes_can_be_registered():
    with pytest.raises(TypeError, match="found Linear"):
        register_grad_sampler(nn.Linear(1, 1))
