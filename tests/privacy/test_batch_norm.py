"""Pretrained CNNs: BatchNorm is swapped for GroupNorm or frozen, in subclasses with a forward of their own too."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_persample import PrivacyError, replace_batch_norm
from tests.privacy.training import Module, clipped_mean, fit, private, regression


class WithChildren(nn.BatchNorm1d):
    """Like timm's BatchNormAct2d, it calls the function itself, and then its children."""

    def __init__(self, channels):
        super().__init__(channels)
        self.drop, self.act = nn.Dropout(0.0), nn.PReLU()

    def forward(self, x):
        if self.training and self.track_running_stats:
            self.num_batches_tracked.add_(1)
        x = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training, 0.1, self.eps)
        return self.act(self.drop(x))


class ThroughSuper(nn.BatchNorm1d):
    def forward(self, x, gain=2.0):
        return gain * super().forward(x.flip(1)).tanh()


class Synced(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).relu()


class Native(nn.BatchNorm1d):
    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return -torch.batch_norm(x, self.weight, self.bias, *statistics, self.training, 0.1, self.eps, False)


class ByHand(nn.BatchNorm1d):
    def forward(self, x):
        return x - (x.mean(0) if self.training else self.running_mean)


AROUND = {
    nn.BatchNorm1d: lambda norm, x: norm(x),
    WithChildren: lambda norm, x: F.leaky_relu(norm(x), 0.25),
    ThroughSuper: lambda norm, x: 2 * norm(x.flip(1)).tanh(),
    Synced: lambda norm, x: norm(x).relu(),
    Native: lambda norm, x: -norm(x),
}
COPIES = [lambda net: net, copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))]


def pretrained(kind):
    layer = kind(8)
    for tensor in layer.weight, layer.bias, layer.running_mean, layer.running_var:
        nn.init.uniform_(tensor, 0.5, 2)
    return layer


@pytest.mark.parametrize("kind", AROUND)
def test_a_swap_keeps_the_rest_of_the_forward(kind):
    net, x = nn.Sequential(old := pretrained(kind)), torch.randn(3, 8, 5)
    parameters = dict(net.named_parameters())
    expected = AROUND[kind](lambda x: F.group_norm(x, 2, old.weight, old.bias), x)
    replace_batch_norm(net)
    assert isinstance(net[0], nn.GroupNorm) and net.state_dict().keys() == parameters.keys()
    assert all(parameter is parameters[name] for name, parameter in net.named_parameters())
    for copied in COPIES:
        for mode in True, False:
            torch.testing.assert_close(copied(net).train(mode)(x), expected)
    torch.testing.assert_close(net.double()(x.double()), expected.double(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", [*AROUND, ByHand])
@pytest.mark.parametrize("copied", COPIES, ids=["itself", "deepcopy", "pickle"])
def test_frozen_statistics_survive_train(kind, copied):
    net, x = nn.Sequential(pretrained(kind)), torch.randn(3, 8)
    state, expected = copy.deepcopy(net.state_dict()), copy.deepcopy(net).eval()(x)
    net = copied(replace_batch_norm(replace_batch_norm(net, freeze=True), freeze=True)).train()
    net[0].training = True
    torch.testing.assert_close(net(x), expected)
    torch.testing.assert_close(net.state_dict(), state, atol=0, rtol=0)
    assert isinstance(net[0], kind) and net[0].weight.requires_grad
    assert all(child.training for child in net[0].children())


def test_a_frozen_layer_can_still_be_swapped():
    net = replace_batch_norm(replace_batch_norm(nn.Sequential(pretrained(Native)), freeze=True))
    assert isinstance(pickle.loads(pickle.dumps(net))[0], nn.GroupNorm)


@pytest.mark.parametrize("freeze", [False, True])
def test_either_way_a_private_step_is_right(freeze):
    net = nn.Sequential(nn.Linear(5, 8), pretrained(WithChildren), pretrained(ThroughSuper), nn.Linear(8, 2))
    module, items, dp = (
        Module(replace_batch_norm(net, freeze=freeze)).train(),
        regression(8),
        private(noise_multiplier=0),
    )
    expected = clipped_mean(copy.deepcopy(net), items, "flat", 1.0)
    fit(module, items, dp, 1)
    torch.testing.assert_close(module.gradients[0], expected, rtol=0, atol=1e-5)
    assert dp.report().method == "graph"


@pytest.mark.parametrize(
    ("odd", "freeze", "fix"),
    [
        (ByHand(8), False, "freeze=True"),
        (nn.BatchNorm1d(8, track_running_stats=False), True, "no running statistics"),
        (nn.LazyBatchNorm1d(), True, "one forward pass"),
    ],
)
def test_nothing_changes_if_one_layer_cannot(odd, freeze, fix):
    net = nn.Sequential(nn.BatchNorm1d(8), odd)
    with pytest.raises(ValueError, match=f"'1' \\({type(odd).__name__}\\).*{fix}"):
        replace_batch_norm(net, freeze=freeze)
    assert type(net[0]) is nn.BatchNorm1d and net[0].training


def test_the_refusal_names_each_layer_once_and_offers_both_ways_once():
    net = nn.Sequential(nn.BatchNorm1d(8), WithChildren(8), nn.BatchNorm1d(8), nn.BatchNorm1d(8).eval())
    with pytest.raises(PrivacyError) as refusal:
        fit(Module(net.insert(0, nn.Linear(5, 8))), regression(8), private(), 1)
    problem = str(refusal.value)
    assert "'net.1', 'net.3' (BatchNorm1d) and 'net.2' (WithChildren):" in problem and "net.4" not in problem
    assert problem.count("replace_batch_norm(model)") == problem.count("freeze=True") == 1
