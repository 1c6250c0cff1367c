"""Manual optimization under privacy, and schedules of the bound and the noise."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_persample import Draw, PrivacyError
from tests.plugin.parts import Counter, Net, by_hand, loader, noiseless, private, rows, trainer, weights


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, draw, batch_idx):
        draw.backward(self.loss)
        self.optimizers().step()


class Adversarial(Net):
    """Only the head sees the data. The body is trained beside it, on a loss that needs none."""

    def __init__(self, toggle=True):
        super().__init__()
        self.automatic_optimization, self.toggle = False, toggle

    def training_step(self, draw, batch_idx):
        for_head, for_body = self.optimizers()
        if self.toggle:
            self.toggle_optimizer(for_head)
            draw.backward(self.loss)
            self.untoggle_optimizer(for_head)
        else:
            draw.backward(self.loss, parameters=self.head.parameters())
        for_head.step()
        for_body.zero_grad()
        self.manual_backward(self.public_loss())
        for_body.step()

    def public_loss(self):
        return self(torch.full((1, 4), 1.0 + self.global_rank)).square().mean()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=1.0) for part in (self.head, self.body)]


@pytest.mark.filterwarnings("ignore:seed=")
def test_it_equals_automatic_optimization():
    manual, automatic = Manual(), Net()
    automatic.load_state_dict(manual.state_dict())
    reports = []
    for model in manual, automatic:
        trainer(dp := private(target_epsilon=3.0, seed=1), max_epochs=2).fit(model, loader())
        reports.append(dp.report())
    assert torch.equal(weights(manual), weights(automatic)) and reports[0] == reports[1]


@pytest.mark.parametrize("toggle", [True, False])
def test_two_optimizers(toggle):
    model = Adversarial(toggle)
    twin = copy.deepcopy(model)
    for _ in range(2):
        twin.body.requires_grad_(False)
        nn.utils.vector_to_parameters(by_hand(twin, rows(), 0.5), twin.parameters())
        twin.requires_grad_().zero_grad()
        twin.public_loss().backward()
        torch.optim.SGD(twin.body.parameters(), lr=1.0).step()
    trainer(dp := noiseless(rows()), max_epochs=2).fit(model, loader())
    torch.testing.assert_close(weights(model), weights(twin))
    assert dp.steps == 2


@pytest.mark.parametrize(
    ("length", "options"), [({"max_epochs": 2}, {}), ({"max_steps": 12}, {}), ({"max_steps": 12}, {"total_steps": 6})]
)
def test_a_target_is_met_with_two_optimizers(length, options):
    trainer(dp := private(target_epsilon=3.0, **options), **length).fit(Adversarial(), loader())
    assert dp.steps == 6 and 2.95 < dp.epsilon <= 3 and len(dp.report().entries) == 1


class Paced(Adversarial):
    """``pattern(batch number)`` gives whether that batch uses its draw, and whether it steps the other optimizer."""

    def __init__(self, pattern):
        super().__init__()
        self.pattern, self.batches = pattern, 0

    def training_step(self, draw):
        (for_head, for_body), (draws, other) = self.optimizers(), self.pattern(self.batches)
        self.batches += 1
        if draws:
            draw.backward(self.loss, parameters=self.head.parameters())
            for_head.step()
        if other:
            for_body.step()


PATTERNS = {
    "in turn": lambda batch: (batch % 2 == 0, batch % 2 == 1),
    "the other every third": lambda batch: (True, batch % 3 == 0),
    "the other never": lambda batch: (True, False),
    "a draw every third": lambda batch: (batch % 3 == 2, True),
}


@pytest.mark.slow
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_target_is_spent_at_any_steady_pace_of_the_optimizers(pattern):
    (fit := trainer(dp := private(target_epsilon=3.0), max_steps=48)).fit(Paced(PATTERNS[pattern]), loader())
    assert fit.global_step == 48 and 2.85 < dp.epsilon <= 3


@pytest.mark.slow
def test_a_fit_whose_pace_falls_at_the_very_end_stops_within_its_target():
    model = Paced(lambda batch: (True, batch < 5))
    with pytest.warns(UserWarning, match="spent after 11 of max_steps=12"):
        trainer(dp := private(target_epsilon=3.0), max_steps=12).fit(model, loader())
    assert 2.95 < dp.epsilon <= 3


def test_a_draw_that_is_left_unused_costs_nothing():
    class Sometimes(Manual):
        def training_step(self, draw, batch_idx):
            if batch_idx % 2:
                super().training_step(draw, batch_idx)

    trainer(dp := private(), max_epochs=2).fit(Sometimes(), loader(rows(20)))
    assert dp.steps == 4


def test_only_the_loss_sees_samples_and_the_step_runs_on_empty_draws():
    class Watching(Manual):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] * 2, batch[1]

        def on_train_batch_start(self, batch, batch_idx):
            shown.append(batch[0])

        def training_step(self, draw, batch_idx):
            kinds.append(type(draw))
            super().training_step(draw, batch_idx)

        def loss(self, batch):
            self.log("mean", batch[0].mean(), on_step=False, on_epoch=True)
            return super().loss(batch)

    shown, kinds = [], []
    with pytest.warns(UserWarning, match="expected_batch_size"):
        trainer(dp := private(expected_batch_size=0.1), max_steps=10).fit(Watching(), loader())
    assert kinds == [Draw] * 10 and dp.steps == 10
    (fit := trainer(noiseless(rows()), max_epochs=1)).fit(Watching(), loader())
    torch.testing.assert_close(fit.callback_metrics["mean"], 2 * rows().tensors[0].mean())
    assert (
        all(torch.equal(batch, shown[0]) for batch in shown) and not torch.isin(shown[0] / 2, rows().tensors[0]).any()
    )


def test_a_draw_serves_once():
    class Twice(Manual):
        def training_step(self, draw, batch_idx):
            draw.backward(self.loss)
            draw.backward(self.loss)

    with pytest.raises(PrivacyError, match="used already"):
        trainer(dp := private()).fit(Twice(), loader())
    assert dp.steps == 1


def test_the_bound_can_follow_a_schedule():
    def halve(*_):
        dp.max_grad_norm /= 2

    model, data = Counter(4), list(range(4))
    dp = noiseless(data)
    trainer(dp, LambdaCallback(on_train_batch_end=halve), max_steps=3).fit(model, loader(data))
    assert model.weight.tolist() == pytest.approx([(0.5 + 0.25 + 0.125) / 4] * 4)
    assert [phase.max_grad_norm for phase in dp.report().phases] == [0.5, 0.25, 0.125]


def test_the_noise_can_follow_a_schedule_which_starts_with_the_next_whole_step():
    def double(*_):
        dp.noise_multiplier *= 2

    model, dp, deviations = Net(), private(statistics="off"), []
    model.unused = nn.Parameter(torch.zeros(20_000))
    model.on_before_optimizer_step = lambda _: deviations.append(model.unused.grad.std().item())
    schedule = LambdaCallback(on_train_batch_end=double)
    trainer(dp, schedule, max_steps=2, accumulate_grad_batches=2).fit(model, loader(rows(16)))
    # The share of the noisy logs makes the noise 1% larger.
    assert deviations == pytest.approx([1.01 * 0.5 / 8, 1.01 * 4 * 0.5 / 8], rel=0.03)
    assert dp.report().entries == ((0.5, 1.0, 1), (0.5, 4.0, 1))


def test_values_that_cannot_be_set():
    with pytest.raises(PrivacyError, match="target_epsilon"):
        private(target_epsilon=1.0).noise_multiplier = 2.0
    for name, value in [
        ("max_grad_norm", 0),
        ("max_grad_norm", torch.nan),
        ("noise_multiplier", -1),
        ("noise_multiplier", 1e300),
    ]:
        with pytest.raises(ValueError, match=name):
            setattr(private(), name, value)
    with pytest.raises(ValueError, match=r"noise_multiplier=1e\+300"):
        private(noise_multiplier=1e300)
