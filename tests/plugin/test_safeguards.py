"""Ways from the data to the weights that go round the loss, and what the noise must leave alone."""

import copy
import warnings

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional as F

from lightning_persample import PrivacyError
from tests.plugin.parts import Net, by_hand, loader, noiseless, private, rows, trainer, weights
from tests.privacy.test_training import exact, train, training


class Scheduled(Net):
    """From step ``start`` on, its loss calls ``change``."""

    def __init__(self, change, start, steps):
        super().__init__()
        self.change, self.start, self.steps = change, start, steps

    def loss(self, batch):
        if self.steps() >= self.start:
            self.change(self.optimizer, self.scheduler)
        return super().loss(batch)

    def configure_optimizers(self):
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        return [self.optimizer], [{"scheduler": self.scheduler, "frequency": 100}]


CHANGES = {
    "scheduler": lambda optimizer, scheduler: scheduler.step(),
    "rate": lambda optimizer, scheduler: optimizer.param_groups[0].update(lr=0.05),
    "step": lambda optimizer, scheduler: optimizer.step(),
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("method", ["graph", "loop"])
@pytest.mark.parametrize(("change", "rate"), [("scheduler", 0.1 * 0.9**3), ("rate", 0.05)])
def test_a_schedule_that_the_loss_steps_moves_once_a_step_whatever_is_drawn(change, rate, method):
    model = Scheduled(CHANGES[change], 1, lambda: dp.steps)
    trainer(dp := private(expected_batch_size=2, method=method), max_steps=4).fit(model, loader())
    assert model.optimizer.param_groups[0]["lr"] == pytest.approx(rate)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("start", [0, 2])
def test_an_optimizer_that_the_loss_steps_is_refused(start, plain):
    model = Scheduled(CHANGES["step"], start, lambda: dp.steps)
    dp = exact(model, loader()) if plain else noiseless(rows())
    with pytest.raises(PrivacyError, match=r"SGD is stepped inside .* between steps"):
        if plain:
            train(dp, model, 4, optimizer=model.configure_optimizers()[0][0])
        else:
            trainer(dp, max_steps=4).fit(model, loader())
    assert dp.steps == start and len(model.optimizer.state) == (4 if start else 0)


@pytest.mark.parametrize("method", ["auto", "loop"])
@pytest.mark.parametrize("target", ["rate", "moments"])
def test_a_sample_cannot_write_to_the_optimizer(target, method):
    class Writing(Scheduled):
        def loss(self, batch):
            for state in self.optimizer.state.values() if target == "moments" else ():
                state["momentum_buffer"].add_(batch[0].max().detach())
            if target == "rate":
                self.optimizer.param_groups[0]["lr"] = 0.1 * batch[0].abs().max().item()
            return Net.loss(self, batch)

    model, twin = Writing(None, 9, int), Scheduled(None, 9, int)
    twin.load_state_dict(model.state_dict())
    with pytest.warns(UserWarning, match="put back"):
        trainer(noiseless(rows(), method=method), max_steps=3).fit(model, loader())
    trainer(noiseless(rows()), max_steps=3).fit(twin, loader())
    torch.testing.assert_close(weights(model), weights(twin))


class Stashing(Net):
    def on_train_batch_start(self, batch, batch_idx):
        self.batch = batch

    def raw_backward(self, *_):
        self.loss(self.batch).backward()


@pytest.mark.parametrize(
    "hook",
    ["on_before_backward", "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping", "backward"],
)
def test_a_second_backward_is_refused_before_the_update(hook):
    def second(self, *arguments, **keywords):
        if hook == "backward":
            (arguments[0] + self.loss(self.batch)).backward()
        else:
            self.raw_backward()

    model = type("Hooked", (Stashing,), {hook: second})()
    before = weights(model)
    with pytest.raises(PrivacyError, match=r"backward\(\) of your own"):
        trainer(private()).fit(model, loader())
    assert torch.equal(weights(model), before)


@pytest.mark.parametrize("closure", [False, True])
def test_a_hook_cannot_step_on_raw_gradients(closure):
    class Stepping(Stashing):
        def on_train_batch_end(self, *_):
            self.trainer.optimizers[0].step(self.raw_backward if closure else self.raw_backward())

    model = Stepping()
    expected = by_hand(model, rows(), 0.5)
    with pytest.raises(PrivacyError, match=r"backward\(\) of your own"):
        trainer(noiseless(rows())).fit(model, loader())
    torch.testing.assert_close(weights(model), expected)


def test_hooks_may_look_at_gradients_and_change_the_private_one():
    class Halving(Stashing):
        def backward(self, loss):
            (loss * 1).backward()

        def on_after_backward(self):
            torch.autograd.grad(self.loss(self.batch), self.head.bias)
            nn.Linear(1, 1)(torch.ones(1)).backward()
            for parameter in self.parameters():
                parameter.grad /= 2

        on_train_batch_end = Stashing.raw_backward

    model = Halving()
    expected = (weights(model) + by_hand(model, rows(), 0.5)) / 2
    trainer(noiseless(rows())).fit(model, loader())
    torch.testing.assert_close(weights(model), expected)


def test_a_batch_hook_that_writes_behind_torchs_back_does_not_reach_the_step():
    def mix(fit, module, batch, batch_idx):
        batch[0].numpy()[:] = batch[0].mean(0).numpy()

    model = Net()
    expected = by_hand(model, rows(), 0.5)
    trainer(noiseless(rows()), LambdaCallback(on_train_batch_start=mix)).fit(model, loader())
    torch.testing.assert_close(weights(model), expected)


class Tiny(Net):
    """Its gradients are near float16's smallest number, but for an item whose first feature is huge."""

    def loss(self, batch):
        x, y = batch
        losses = F.cross_entropy(self(x.clamp(-5, 5)), y, reduction="none")
        return (losses * torch.where(x[:, 0] > 100, 1e6, 1e-6)).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e6)


@pytest.mark.parametrize("method", ["auto", "loop"])
@pytest.mark.parametrize("plain", [False, True])
def test_float16_keeps_small_gradients_and_a_sample_that_overflows_runs_again(method, plain):
    model, data = Tiny(), rows()
    before, wide = weights(model), copy.deepcopy(model)
    data.tensors[0][0, 0] = 1000
    trainer(noiseless(data, max_grad_norm=5e-6)).fit(wide, loader(data))
    if plain:
        ours = exact(model, loader(data), method=method, max_grad_norm=5e-6)
        with torch.autocast("cpu", torch.float16):
            train(ours, model, 1, optimizer=model.configure_optimizers())
    else:
        plugin = MixedPrecision("16-mixed", "cpu", scaler=(scaler := torch.amp.GradScaler("cpu")))
        trainer(noiseless(data, method=method, max_grad_norm=5e-6), plugins=[plugin]).fit(model, loader(data))
        assert plugin.scaler is scaler
    expected = weights(wide) - before
    assert (weights(model) - before - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("plain", [False, True])
def test_trainable_parameters_that_no_optimizer_holds_are_named(plain):
    def run():
        if plain:
            train(training(model), model, 2, optimizer=model.configure_optimizers())
        else:
            trainer(private(), max_steps=2).fit(model, loader())

    model = Net()
    model.configure_optimizers = lambda: torch.optim.SGD(model.head.parameters(), lr=0.1)
    with pytest.warns(UserWarning, match=r"No optimizer holds the trainable 'body.0.weight', 'body.0.bias'\."):
        run()
    model.body.requires_grad_(False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "No optimizer")
        run()


def test_weight_averaging_keeps_frozen_batch_norm():
    model, seen = Net(nn.BatchNorm1d(6).eval()), []
    model.body[1].running_mean.fill_(0.3)
    note = LambdaCallback(on_train_epoch_start=lambda *_: seen.append(weights(model)))
    trainer(dp := private(target_epsilon=3.0), note, StochasticWeightAveraging(0.01, 2), max_epochs=3).fit(
        model, loader()
    )
    assert (model.body[1].running_mean == 0.3).all() and dp.steps == 9 and 2.95 < dp.epsilon <= 3
    torch.testing.assert_close(weights(model), (seen[1] + seen[2]) / 2)


class Text(Net):
    def __init__(self, use):
        super().__init__()
        kind = nn.EmbeddingBag if use == "bag" else nn.Embedding
        self.table, self.use = kind(3, 4, padding_idx=-1), use
        if use == "tied":
            self.output = nn.Linear(4, 3, bias=False)
            self.output.weight = self.table.weight

    def loss(self, batch):
        x = batch[0] + self.table(batch[1][:, None]).flatten(1)
        further = self.output(x) if self.use == "tied" else x @ self.table.weight.T if self.use == "product" else 0
        return F.cross_entropy(self(x) + further, batch[1])


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(("use", "kept"), [("lookup", True), ("bag", True), ("tied", False), ("product", False)])
def test_the_padding_row_gets_no_noise_unless_its_table_has_another_use(use, kept, plain):
    model = Text(use)
    before = model.table.weight.detach().fill_(0.25).clone()
    if plain:
        train(training(model), model, 2)
    else:
        trainer(private(), max_steps=2).fit(model, loader())
    assert (model.table.weight == before).all(1).tolist() == [False, False, kept]
