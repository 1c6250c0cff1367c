import copy
import queue

import pytest
import torch
from torch import nn

from lightning_persample import PrivacyError, replace_batch_norm
from tests.privacy.training import Module, clipped_mean, fit, flat, mlp, private, regression, taken


class Writer(nn.Module):
    """A linear layer whose forward pass also calls `write(self, x)`."""

    def __init__(self, write):
        super().__init__()
        self.linear, self.write = nn.Linear(5, 2), write
        self.codebook = nn.Parameter(torch.zeros(5), requires_grad=False)
        self.register_buffer("seen", torch.zeros(5))
        self.register_buffer("later", None)
        self.register_buffer("from_numpy", torch.from_numpy(torch.zeros(5).numpy()))

    def forward(self, x):
        with torch.no_grad():
            self.write(self, x)
        return self.linear(x)


def state(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


WRITES = [
    ("seen", lambda self, x: self.seen.add_(x.mean(0))),
    ("seen", lambda self, x: setattr(self, "seen", x.mean(0))),
    ("seen", lambda self, x: self.seen.data.copy_(x[0])),
    ("from_numpy", lambda self, x: self.from_numpy.add_(x[0])),
    ("later", lambda self, x: setattr(self, "later", x.clone())),
    ("codebook", lambda self, x: self.codebook.data.lerp_(x[0], 0.1)),
    ("codebook", lambda self, x: setattr(self.codebook, "data", x[0].clone())),
    ("linear.bias", lambda self, x: self.linear.bias.data.copy_(x[0, :2])),
]


@pytest.mark.parametrize("method", ["auto", "loop"])
@pytest.mark.parametrize(("name", "write"), WRITES)
def test_state_written_from_the_data_is_put_back_and_refused(name, write, method):
    module = Module(nn.Sequential(Writer(write)))
    before = state(module)
    with pytest.raises(PrivacyError, match=rf"'net\.0\.{name}'"):
        fit(module, regression(8), private(method=method), 2)
    torch.testing.assert_close(state(module), before, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["auto", "loop"])
def test_a_count_of_samples_never_reaches_the_state(method):
    module = Module(Writer(lambda self, x: self.seen.add_(len(x))))
    with pytest.raises(PrivacyError, match=r"'net\.seen'"):
        fit(module, regression(8), private(method=method), 3)
    assert not module.net.seen.any()


@pytest.mark.parametrize("method", ["auto", "loop"])
def test_a_buffer_that_is_registered_from_the_data_is_withheld_and_named(method):
    module = Module(Writer(lambda self, x: self.register_buffer("fresh", x[0].clone())))
    with pytest.warns(UserWarning, match="writes to .*from its samples"):
        fit(module, regression(8), private(method=method), 2)
    assert "net.fresh" not in module.state_dict() and not hasattr(module.net, "fresh")


@pytest.mark.parametrize("name", ["seen", "codebook"])
def test_a_write_that_one_item_sets_off_late_is_refused_before_its_update(name):
    def write(self, x):
        if len(module.gradients) == 2 and (x == 99).any():
            getattr(self, name).data.add_(1)

    module, items, dp = Module(Writer(write)), regression(40), private()
    items[17][0][0] = 99
    with pytest.raises(PrivacyError, match=rf"'net\.{name}'"):
        fit(module, items, dp, 5)
    assert dp.steps == 2
    assert not getattr(module.net, name).any()
    assert all(parameter.grad is None for parameter in module.parameters())


@pytest.mark.parametrize("method", ["auto", "loop"])
@pytest.mark.parametrize("remembered", ["data", "calls"])
def test_a_plain_attribute_that_carries_data_to_later_samples_is_refused(method, remembered):
    class Centering(Module):
        center = 0.0

        def training_step(self, batch, index):
            x, y = batch
            loss = super().training_step((nn.functional.dropout(x - self.center, 0.1), y), index)
            self.center = 0.99 * self.center + 0.01 * (x.mean().item() if remembered == "data" else 1)
            return loss

    module, dp = Centering(mlp()), private(method=method)
    if remembered == "data":
        with pytest.raises(PrivacyError, match=r"depends on the samples before it, through 'Centering\.center'"):
            fit(module, regression(8), dp, 2)
        assert (dp.steps, module.center) == (0, 0)
    else:
        fit(module, regression(8), dp, 2)
        assert dp.steps == 2


@pytest.mark.parametrize("step", [0, 2])
def test_the_forward_pass_may_not_freeze_a_layer(step):
    module = Module(Writer(lambda self, x: self.linear.bias.requires_grad_(len(module.gradients) < step)))
    with pytest.raises(PrivacyError, match=r"'net\.linear\.bias'.*frozen"):
        fit(module, regression(8), private(), 3)
    assert [len(gradient) for gradient in module.gradients] == [12] * step and module.net.linear.bias.requires_grad


def test_a_cache_in_a_buffer_stays_in_step_with_the_attribute_that_describes_it():
    def write(self, x):
        if self.width != x.shape[1]:
            self.width, self.later = x.shape[1], torch.arange(x.shape[1])
        assert len(self.later) == x.shape[1]

    module = Module(Writer(write))
    module.net.width = None
    fit(module, regression(8), private(micro_batch_size=3), 2)
    assert module.net.later.tolist() == [0, 1, 2, 3, 4]


def test_layers_known_by_type_are_listed_together():
    net = nn.ModuleDict({"frozen": nn.BatchNorm1d(5).requires_grad_(False), "words": nn.Embedding(3, 5, max_norm=1)})
    net["image"] = nn.InstanceNorm1d(5, track_running_stats=True)
    net["batch"] = nn.BatchNorm1d(5, track_running_stats=False).eval()
    with pytest.raises(PrivacyError) as refusal:
        fit(Module(net, lambda net, batch: net.batch(net.frozen(batch[0])).sum()), regression(8), private(), 1)
    assert all(f"'net.{name}' ({type(layer).__name__})" in str(refusal.value) for name, layer in net.items())
    assert "replace_batch_norm" in str(refusal.value)


def test_batch_norm_trains_in_eval_mode_and_is_refused_once_it_leaves_it():
    class Thawing(Module):
        def on_train_epoch_start(self):
            self.net[0].train(self.current_epoch == 2)

    module, dp = Thawing(nn.Sequential(nn.BatchNorm1d(5).eval(), mlp())), private()
    with pytest.raises(PrivacyError, match=r"'net\.0' \(BatchNorm1d\)"):
        fit(module, regression(8), dp, 4)
    assert dp.steps == 2
    assert not module.net[0].running_mean.any()


@pytest.mark.parametrize("spectral_norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
@pytest.mark.parametrize("settings", [{"micro_batch_size": 3}, {"method": "loop"}, {"expected_batch_size": 0.3}])
def test_spectral_norm_advances_once_a_step_whatever_is_drawn(spectral_norm, settings):
    def build():
        torch.manual_seed(3)
        net = nn.Sequential(spectral_norm(nn.Linear(5, 7)), nn.Linear(7, 2))
        for vector in net.buffers():  # far from converged, so that each iteration shows
            vector.copy_(nn.functional.normalize(torch.randn_like(vector), dim=0))
        return net

    module, reference = Module(build(), lr=0.0), build()
    fit(module, regression(8), private(**settings), 3)
    for _ in range(3):
        before = flat(reference.buffers())
        reference(torch.zeros(1, 5))
    assert (flat(reference.buffers()) - before).abs().max() > 1e-3
    torch.testing.assert_close(flat(module.net.buffers()), flat(reference.buffers()), rtol=0, atol=1e-6)


def test_a_clamp_on_the_weights_that_binds_only_later_is_applied_at_every_step():
    class Watching(Module):
        def on_before_optimizer_step(self, optimizer):
            self.gradients.append(self.net.linear.weight.abs().max().item())

    module = Watching(Writer(lambda self, x: self.linear.weight.data.clamp_(-0.5, 0.5)), lr=1.0)
    fit(module, regression(8), private(expected_batch_size=0.5), 8)
    assert module.gradients[0] < 0.5
    assert module.gradients[2:] == [0.5] * 6


@pytest.mark.parametrize("method", ["auto", "loop"])
def test_a_clamp_that_starts_late_is_applied_from_then_on(method):
    net = Writer(lambda self, x: module.current_epoch >= 1 and self.linear.weight.data.clamp_(-0.1, 0.1))
    module, largest = Module(net, lr=0.0), []
    module.on_train_epoch_end = lambda: largest.append(net.linear.weight.abs().max().item())
    fit(module, regression(8), private(method=method), 3)
    assert largest[0] > 0.2 and largest[1:] == pytest.approx([0.1, 0.1])


@pytest.mark.parametrize("layer", ["weight_norm", "lstm"])
def test_kernels_that_only_ask_for_writable_weights_cost_one_call_in_an_empty_step(layer):
    def loss(net, batch):
        calls.put(len(module.gradients))
        return net(batch[0][:, None])[0].sum() if layer == "lstm" else net(batch[0]).sum()

    net = nn.LSTM(5, 2, batch_first=True) if layer == "lstm" else nn.utils.parametrizations.weight_norm(nn.Linear(5, 2))
    module, calls = Module(net, loss), queue.SimpleQueue()
    fit(module, regression(8), private(expected_batch_size=1e-9), 3)
    assert [step for step in taken(calls) if step] == [1, 2]


def test_weights_mapped_from_a_file_train_and_keep_their_shared_memory():
    table = torch.randn(100_000)
    torch.save({"weight": table[7:17].view(2, 5), "bias": table[20:22], "alias": table[20:22]}, "weights.pt")
    net = nn.Linear(5, 2)
    net.register_buffer("alias", torch.zeros(2))
    net.load_state_dict(torch.load("weights.pt", mmap=True), assign=True)
    expected = flat(net.parameters()) - 0.1 * clipped_mean(net, regression(8), "flat", 1.0)
    fit(Module(net), regression(8), private(noise_multiplier=0), 1)
    torch.testing.assert_close(flat(net.parameters()), expected, rtol=0, atol=1e-6)
    assert torch.equal(net.alias, net.bias)


def test_buffers_that_are_only_read_raise_no_alarm():
    net = mlp()
    expected = clipped_mean(net, regression(8), "flat", 1.0)
    net.register_buffer("unknown", torch.tensor([torch.nan]).share_memory_())
    net.register_buffer("sparse", torch.eye(3).to_sparse())
    net.register_buffer("empty", torch.zeros(0))
    net.register_buffer("expanded", torch.arange(3).expand(2, 3))
    module, view = Module(net), net[0].weight.detach().numpy()
    fit(module, regression(8), private(noise_multiplier=0), 2)
    torch.testing.assert_close(module.gradients[0], expected, rtol=0, atol=1e-6)
    assert (view == net[0].weight.detach().numpy()).all()


def test_replace_batch_norm_makes_a_model_trainable():
    shared = nn.BatchNorm1d(12)
    net = nn.Sequential(nn.Linear(5, 12), shared, nn.Sequential(nn.Tanh(), shared), nn.Linear(12, 2))
    net.insert(0, nn.SyncBatchNorm(5, affine=False))
    parameters, items = list(net.parameters()), regression(8)
    assert replace_batch_norm(net) is net
    assert [(layer.num_groups, layer.affine) for layer in (net[0], net[2])] == [(1, False), (3, True)]
    assert net[2] is net[3][1]
    assert all(new is old for new, old in zip(net.parameters(), parameters, strict=True))
    expected, module = clipped_mean(copy.deepcopy(net), items, "flat", 1.0), Module(net)
    fit(module, items, private(noise_multiplier=0), 1)
    torch.testing.assert_close(module.gradients[0], expected, rtol=0, atol=1e-5)


def test_replace_batch_norm_changes_nothing_if_one_layer_cannot_be_replaced():
    net = nn.Sequential(nn.BatchNorm2d(4), nn.LazyBatchNorm2d())
    with pytest.raises(ValueError, match=r"'1' \(LazyBatchNorm2d\)"):
        replace_batch_norm(net)
    assert isinstance(net[0], nn.BatchNorm2d)
    with pytest.raises(ValueError, match="Pass the module that holds it"):
        replace_batch_norm(nn.BatchNorm1d(4))
