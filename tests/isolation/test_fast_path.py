"""Under privacy the suite's models stay on the graph method and are right."""

import pytest
from torch.utils.data import DataLoader

from tests.gradients.architectures import ARCHITECTURES
from tests.gradients.cases import CASES
from tests.gradients.oracle import flat, truth
from tests.gradients.test_models import ON_THE_LOOP
from tests.plugin.parts import private, trainer
from tests.privacy.training import Module

ALL = CASES | ARCHITECTURES
REFUSED = {"samples_mixed_by_a_batch_mean"}


@pytest.mark.usefixtures("float64")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in CASES)) for n in ALL if n not in REFUSED]
)
def test_a_model_is_recorded_and_right(name):
    case = ALL[name]()
    expected = flat(truth(case)).cpu()
    module = Module(case.model, lambda _, batch: case.loss_fn(batch), lr=0.0)
    dp = private(noise_multiplier=0, max_grad_norm=1e-3)
    loader = DataLoader(case.samples, batch_size=len(case.samples), collate_fn=case.collate_fn)
    trainer(dp, max_steps=2, precision="64-true").fit(module, loader)
    assert dp.report().isolation == ("loop" if name in ON_THE_LOOP else "traced"), dp.explain()
    clipped = (expected * (1e-3 / expected.norm(dim=1, keepdim=True)).clamp(max=1)).mean(0)
    for gradient in module.gradients:
        assert (gradient.cpu() - clipped).norm() <= 1e-5 * clipped.norm()
