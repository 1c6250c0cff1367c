import math

import lightning as L
import pytest
import torch

from tests.privacy.training import MODES, Module, clipped_mean, fit, flat, mlp, own_gradients, private, regression

pytestmark = pytest.mark.filterwarnings("ignore:seed=")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("method", "micro_batch_size"), [("graph", 1), ("graph", 5), ("graph", None), ("loop", 5)])
def test_a_noiseless_step_equals_clipping_by_hand(mode, method, micro_batch_size):
    items, module = regression(12), Module(mlp())
    norms = [flat(gradient).norm() for gradient in own_gradients(module.net, items)]
    assert min(norms) < 2 < max(norms)
    expected = flat(module.parameters()) - module.lr * clipped_mean(module.net, items, mode, 2.0)
    dp = private(noise_multiplier=0, max_grad_norm=2, clipping=mode, method=method, micro_batch_size=micro_batch_size)
    fit(module, items, dp, 1)
    torch.testing.assert_close(flat(module.parameters()), expected, rtol=0, atol=1e-6)
    assert dp.epsilon == math.inf


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
def test_a_sample_with_no_finite_norm_adds_nothing(mode, bad):
    items, module = regression(6), Module(mlp())
    expected = clipped_mean(module.net, items, mode, 1.0) * 6 / 7
    fit(module, [*items, (torch.ones(5), torch.full((2,), bad))], private(noise_multiplier=0, clipping=mode), 1)
    torch.testing.assert_close(module.gradients[0], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("start", [0.01, 100.0])
@pytest.mark.parametrize(("quantile", "statistics"), [(0.5, "off"), (0.8, "private")])
def test_the_adaptive_bound_finds_its_quantile(start, quantile, statistics):
    items, module = regression(400), Module(mlp(), lr=0.0)
    dp = private(clipping="adaptive", clipping_quantile=quantile, max_grad_norm=start, statistics=statistics, seed=0)
    fit(module, items, dp, 20)
    norms = torch.stack([flat(gradient).norm() for gradient in own_gradients(module.net, items)])
    assert (norms < dp.report().max_grad_norm).double().mean() == pytest.approx(quantile, abs=0.12)


def test_the_adaptive_bound_of_a_step_comes_from_earlier_steps():
    items, module, bounds = regression(12), Module(mlp(), lr=0.0), [0.05]
    dp = private(noise_multiplier=0, clipping="adaptive", max_grad_norm=bounds[0])
    note = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda *_: bounds.append(dp.report().max_grad_norm))
    fit(module, items, dp, 3, callbacks=[note])
    assert bounds == pytest.approx([0.05, 0.1, 0.2, 0.4])
    for gradient, bound in zip(module.gradients, bounds, strict=False):
        torch.testing.assert_close(gradient, clipped_mean(module.net, items, "flat", bound), rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_a_seeded_resume_equals_an_unbroken_run(mode):
    def run(steps, resume=None):
        module = Module(torch.nn.Sequential(mlp(), torch.nn.Dropout(0.3)))
        dp = private(target_epsilon=4, total_steps=12, clipping=mode, seed=5)
        fit(module, regression(40), dp, steps, batch_size=8, resume=resume).save_checkpoint(f"{steps}.ckpt")
        return flat(module.parameters()), dp.report()

    whole, whole_report = run(12)
    run(7)
    resumed, report = run(12, "7.ckpt")
    assert torch.equal(resumed, whole)
    assert report == whole_report
    assert (report.max_grad_norm != 1.0) == (mode == "adaptive")
