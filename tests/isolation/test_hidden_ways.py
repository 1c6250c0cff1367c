"""Ways from one item to the others that leave no mark on the tensors: choices, counts, kept reads, NaN and rounding."""

import math

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from lightning_persample import PrivacyError
from tests.isolation.steps import WIDTH, fit, moved, rows
from tests.plugin.parts import private

# The rare item comes late, where no first comparison meets it, and has no zeros, which would bring one on.
ROWS = rows(count=127)
X, LATE = ROWS[0][0].flip(0), dict(at=100, batch_size=16)
TARGETS, HUGE_TARGET = [(x, 2 + 0.1 * x[0]) for x, _ in ROWS], (X, torch.tensor(999.0))
PAIRS = [(x, torch.tensor([3.0, -1.0]) + 0.1 * x[:2]) for x, _ in ROWS]
KEPT = "depends on the samples before it"


def classify(m, x, y):
    return F.cross_entropy(m(x), y)


def squared_error(m, x, y):
    return F.mse_loss(m(x)[:, 0], y)


def padding(model):
    def collate(samples):
        xs, ys = zip(*samples, strict=True)
        mask = pad_sequence([torch.ones(len(x)) for x in xs], batch_first=True)
        return pad_sequence(xs, batch_first=True), mask, pad_sequence(ys, batch_first=True)

    return collate


def pooled(m, x, mask):
    return (m(x) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


# Choices that Python makes for the whole batch


def worst_task(m, x, y):
    scores = m(x)
    losses = [F.mse_loss(scores[:, task], y[:, task]) for task in range(2)]
    return max(losses)


def worst_head(m, x, y):
    features = m.body(x)
    losses = [F.mse_loss(head(features)[:, 0], own) for head, own in zip((m.head, m.other), y.T, strict=True)]
    values = [loss.item() for loss in losses]
    return losses[values.index(max(values))]


@pytest.mark.parametrize(("step", "parts"), [(worst_task, {}), (worst_head, dict(other=lambda: nn.Linear(16, 5)))])
def test_a_choice_among_losses_that_are_computed_alike(step, parts):
    assert (moved(step, PAIRS, (X, torch.tensor([0.1, 99.0])), **LATE, **parts) or 0) <= 1.001


def test_an_index_from_the_first_sample_s_name():
    def step(m, x, y, names):
        return F.mse_loss(m(x)[:, "ab".index(names[0][0])], y)

    items = [(x, y, f"a/{number}") for number, (x, y) in enumerate(TARGETS)]
    assert moved(step, items, (X, torch.tensor(2.0), "b/0"), at=96, batch_size=16) <= 1.001


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, y: F.cross_entropy(m(x)[:, : max(2, len(y.unique()))], y % 2),
        lambda m, x, y: classify(m, x * (1 - 2 * x[y == 2].shape[0]), y),
        lambda m, x, y: classify(m, x * (1 - 2 * torch.where(y == 2)[0].numel()), y),
    ],
)
def test_a_count_from_the_shape_of_a_selection(step):
    assert moved(step, ROWS, (X, 2), **LATE) <= 1.001


def test_a_number_that_follows_the_batch_s_size_is_not_taken_for_state():
    def step(m, x, y):
        loss = F.cross_entropy(m(x), y, reduction="sum") / len(x)
        m.seen.append(loss.item())
        return loss

    assert (
        fit(step, ROWS, steps=12, batch_size=6, dp=private(expected_batch_size=9), seen=list).report.method == "graph"
    )


# State


def over_a_running_mean(m, x, y):
    loss = squared_error(m, x, y)
    m.kept = 0.9 * m.kept + 0.1 * loss.detach()
    return loss / m.kept.item()


def after_a_spike(m, x, y):
    loss = squared_error(m, x, y)
    if m.kept is not None and m.kept > 50:
        loss = 0 * loss
    m.kept = loss.detach()
    return loss


def by_a_metric(m, x, y):
    loss = squared_error(m, x, y)
    m.kept.update(loss.detach())
    return loss * (0.01 if m.kept.compute() > 50 else 1.0)


def by_a_gradient_hook(m, x, y):
    def collect(grad):
        m.kept = 0.9 * m.kept + 0.1 * grad.abs().sum()

    scores = m(x)[:, 0]
    if scores.requires_grad:
        scores.register_hook(collect)
    return F.mse_loss(scores, y) / m.kept


def by_a_count_of_rare_items(m, x, y):
    m.kept += len(y[y > 100])
    return squared_error(m, x, y) / (1 + 100 * m.kept)


@pytest.mark.parametrize("method", ["auto", "loop"])
@pytest.mark.parametrize(
    ("step", "kept"),
    [
        (over_a_running_mean, lambda: torch.tensor(1.0)),
        (after_a_spike, lambda: None),
        (by_a_metric, torchmetrics.MeanMetric),
        (by_a_gradient_hook, lambda: torch.tensor(1.0)),
        (by_a_count_of_rare_items, int),
    ],
)
def test_state_that_no_tensor_carries_to_the_loss(step, kept, method):
    with pytest.raises(PrivacyError, match=KEPT):
        fit(step, [*TARGETS[:3], HUGE_TARGET, *TARGETS[3:30]], method=method, batch_size=8, kept=kept)


def test_an_index_that_a_rare_item_changes_for_good():
    def step(m, x, y, sites):
        m.column = m.column or int("rare" in sites)
        return F.mse_loss(m(x)[:, m.column], y)

    items = [(x, y, "rare" if number == 3 else "usual") for number, (x, y) in enumerate(TARGETS[:30])]
    with pytest.raises(PrivacyError, match=KEPT):
        fit(step, items, method="loop", column=int)


@pytest.mark.parametrize("method", ["auto", "loop"])
def test_the_greatest_length_so_far(method):
    def step(m, x, mask, y):
        m.longest = max(m.longest, x.shape[1])
        places = torch.arange(x.shape[1], device=x.device) / m.longest
        return F.mse_loss(pooled(m, x + places[:, None], mask)[:, :2], y)

    items = [(x.repeat(80 if number == 3 else 2 + number % 5, 1), y) for number, (x, y) in enumerate(PAIRS[:30])]
    with pytest.raises(PrivacyError, match=KEPT):
        fit(step, items, collate=padding, method=method, longest=lambda: 8)


@pytest.mark.parametrize(
    "read",
    [lambda trainer: trainer.callback_metrics.get("loss", 1), lambda trainer: trainer.logged_metrics.get("loss", 1)],
)
def test_a_logged_value_may_be_read_back_as_it_is_noisy(read):
    def step(m, x, y):
        loss = squared_error(m, x, y)
        m.log("loss", loss)
        return loss / read(m.trainer)

    assert fit(step, TARGETS[:30], steps=3).report.graph_steps == 3


def test_another_logged_value_may_be_read():
    def step(m, x, y):
        loss = squared_error(m, x, y)
        m.log("loss", loss)
        return loss * m.trainer.callback_metrics.get("validation loss", 1)

    assert fit(step, TARGETS[:30], steps=2).report.isolation == "traced"


def centred_over_a_peak(state, x, y):
    state.peak = max(getattr(state, "peak", 10), float(x.abs().max()))
    return (x - x.mean(1, keepdim=True)) / state.peak, y


def above_a_floor(state, x, y):
    state.floor = min(getattr(state, "floor", -10), float(x.min()))
    return x.clamp(min=state.floor / 100), y


def over_the_peak_of_a_class(state, x, y):
    peaks = vars(state).setdefault("peaks", torch.full((5,), 10.0, device=x.device))
    return x / peaks.scatter_reduce_(0, y, x.abs().amax(1), "amax")[y, None], y


@pytest.mark.parametrize(
    ("change", "place"),
    [
        *((change, place) for change in (centred_over_a_peak, above_a_floor) for place in ("collate", "transfer")),
        (over_the_peak_of_a_class, "collate"),
    ],
)
def test_state_before_the_step_that_a_constant_item_would_not_feel(change, place):
    parts = {
        "collate": lambda m: lambda samples: change(m, *default_collate(samples)),
        "transfer": lambda m, batch: change(m, *batch),
    }
    items = [(-999 * X.abs() if number == 3 else x, 2) for number, (x, _) in enumerate(ROWS[:30])]
    with pytest.raises(PrivacyError, match=KEPT):
        fit(classify, items, **{place: parts[place]})


# NaN, padding and rounding


@pytest.mark.parametrize("target", [math.nan, 1e30])
def test_a_bad_item_that_sends_others_to_decide_for_themselves(target):
    def step(m, x, y):
        loss = squared_error(m, x, y)
        value = loss.item()
        if not value < 50:
            return None
        return loss

    items = [(x, y + 8 * (number in (98, 99, 102))) for number, (x, y) in enumerate(TARGETS)]
    assert (moved(step, items, (X, torch.tensor(target)), **LATE) or 0) <= 1.001


def test_a_nan_that_hides_the_maximum():
    def step(m, x, y):
        if x.max() > 10:
            x = x / 255
        return classify(m, x.nan_to_num(), y)

    items = [(100 * x.abs() + 11 if 96 <= number < 111 else x, y) for number, (x, y) in enumerate(ROWS)]
    assert moved(step, items, (torch.full((WIDTH,), math.nan), 0), **LATE) <= 1.001


def test_a_nan_that_passes_through_the_zeros_of_a_matrix():
    def step(m, x, y):
        return classify(m, (torch.eye(len(x), device=x.device) @ x).nan_to_num(), y)

    assert moved(step, ROWS, (torch.full((WIDTH,), math.nan), 0), **LATE) <= 1.001


@pytest.mark.slow
def test_padding_in_a_second_field():
    def step(m, x, mask, y):
        return F.mse_loss(pooled(m, x, mask)[:, 0], y[:, -1])

    items = [(x.repeat(2 + number % 9, 1), y) for number, (x, y) in enumerate(PAIRS)]
    assert moved(step, items, (X.repeat(4, 1), torch.ones(3)), collate=padding, **LATE) <= 1.001


def test_a_collate_function_on_tiny_values():
    def collate(samples):
        x, y = default_collate(samples)
        return x * (1e-11 / x.abs().max()).clamp(max=1), y

    def step(m, x, y):
        return classify(m, x * 1e12, y)

    items = [(x * 1e-12, y) for x, y in ROWS]
    assert moved(step, items, (X * 1e-9, 0), collate=lambda _: collate, **LATE) <= 1.001
