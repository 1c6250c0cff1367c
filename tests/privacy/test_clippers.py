"""What every clipping mode must keep to, and that a new one needs only its class."""

import math

import pytest
import torch

from lightning_persample.privacy._clipping import CLIPPERS, Clipper, PerLayer
from tests.plugin.parts import Counter, loader, noiseless, trainer


@pytest.mark.parametrize("bound", [1e-3, 1.0, 50.0])
@pytest.mark.parametrize("name", CLIPPERS)
def test_a_weight_bounds_its_sample_and_depends_on_no_other(name, bound):
    clipper, squared = CLIPPERS[name](bound), 10 ** (torch.rand(200, 1) * 24 - 12 + torch.randn(200, 5))
    squared[0], squared[1, 2], squared[2, 0], squared[3, 4] = 0, 0, torch.inf, torch.nan
    squared[4] = (0.99 * bound) ** 2 / 5
    weights = clipper.weights(squared).reshape(200, -1)
    assert weights.isfinite().all() and not weights[2:4].any()
    lengths = (weights.double().square() * squared.nan_to_num(0, 0)).sum(1).sqrt()
    assert 0.9 * bound < lengths.max() <= bound * (1 + 1e-6)
    alone = torch.cat([clipper.weights(row[None]).reshape(1, -1) for row in squared])
    torch.testing.assert_close(weights, alone)


def test_a_new_mode_is_one_class(request):
    class Smooth(Clipper, name="trial"):
        description = "shrunk smoothly to an L2 norm under {:g}"

        def scale(self, squared_norms):
            return self.bound / (squared_norms.sum(1) + self.bound**2).sqrt()

    request.addfinalizer(lambda: CLIPPERS.pop("trial"))
    model, data = Counter(4), list(range(4))
    trainer(dp := noiseless(data, clipping="trial")).fit(model, loader(data))
    assert model.weight.tolist() == pytest.approx([0.5 / 1.25**0.5 / 4] * 4)
    (resumed := noiseless(data, clipping="trial")).load_state_dict(dp.state_dict())
    assert "shrunk smoothly to an L2 norm under 0.5" in str(resumed.report())


def test_each_layer_is_clipped_to_its_own_bound():
    names = ["body.0.weight", "body.0.bias", "body.1.weight", "body.10.weight", "head.weight"]
    bounds = {"body": 2.0, "body.1": 0.5, "body.0.bias": 0.1, "": 3.0}
    squared = 10 ** (torch.rand(300, 5, dtype=torch.float64) * 8 - 4)
    squared[0], squared[1, 3] = 0, torch.nan
    clipper = PerLayer(math.hypot(*bounds.values()), tuple(bounds.items()))
    assert clipper.problems(names, names) == []
    weights = clipper.over(names).weights(squared)
    assert not weights[1].any() and weights.isfinite().all()
    for columns, bound in zip([[0, 3], [2], [1], [4]], bounds.values(), strict=True):
        norms, clipped = (each[2:, columns].sum(1).sqrt() for each in (squared, weights.square() * squared))
        torch.testing.assert_close(clipped, norms.clamp(max=bound))
