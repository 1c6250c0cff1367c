import math

import lightning as L
import pytest
import torch

from lightning_persample import PrivacyError
from tests.privacy.training import MODES, Idle, Module, clipped_mean, fit, flat, mlp, own_gradients, private, regression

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


@pytest.mark.parametrize("method", ["graph", "loop"])
@pytest.mark.parametrize("scale", [1, 0.5])
def test_a_bound_for_each_layer_equals_clipping_by_hand(method, scale):
    items, module = regression(12), Module(mlp())
    items[3] = (1e4 * items[3][0], 1e4 * items[3][1])
    expected = 0
    for weight, bias, *rest in own_gradients(module.net, items):
        layers = zip([flat([weight]), flat([bias]), flat(rest)], [0.3, 0.4, 1.2], strict=True)
        expected += torch.cat([each * (scale * bound / each.norm()).clamp(max=1) for each, bound in layers]) / 12
    bounds = {"net": 1.2, "net.0.weight": 0.3, "net.0": 0.4}
    dp = private(noise_multiplier=0, max_grad_norm=bounds, clipping="per_layer", method=method)
    dp.max_grad_norm *= scale
    fit(module, items, dp, 1)
    torch.testing.assert_close(module.gradients[0], expected, rtol=0, atol=1e-6)
    assert dp.report().max_grad_norm == pytest.approx(1.3 * scale)


def test_the_noise_follows_the_norm_of_the_layers_bounds():
    module, bounds = Module(Idle(10_000)), {"net.unused": 3.0, "": 4.0}
    fit(module, regression(4), private(max_grad_norm=bounds, clipping="per_layer", statistics="off"), 1)
    assert module.gradients[0].std() == pytest.approx(5 / 4, rel=0.04)


def test_bounds_that_do_not_fit_the_model_are_refused():
    with pytest.raises(
        PrivacyError, match=r"(?s)bound for '0', which applies to no.*no bound for the trainable 'net.2"
    ):
        fit(Module(mlp()), regression(4), private(max_grad_norm={"net.0": 1, "0": 1}, clipping="per_layer"), 1)

    module = Module(mlp())
    module.net[0].requires_grad_(False)
    thaw = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda *_: module.requires_grad_())
    with pytest.raises(PrivacyError, match=r"no bound for the trainable 'net\.0\.weight'"):
        fit(module, regression(4), private(max_grad_norm={"net.2": 1}, clipping="per_layer"), 2, callbacks=[thaw])
    assert len(module.gradients) == 1


@pytest.mark.parametrize(
    ("bounds", "clipping", "message"),
    [
        ({"a": 1}, "flat", "needs clipping="),
        ({}, "per_layer", "must map"),
        ({0: 1}, "per_layer", "must map"),
        ({"a": math.nan}, "per_layer", r"max_grad_norm\['a'\] must be"),
    ],
)
def test_bad_bounds_for_layers(bounds, clipping, message):
    with pytest.raises(ValueError, match=message):
        private(max_grad_norm=bounds, clipping=clipping)
