"""Ordinary training code in which one item could move the others, by each way in, and code that only looks so."""

import math
import re
from collections import deque

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import default_collate

from lightning_persample import PrivacyError
from tests.isolation.steps import BOUND, CLASSES, WIDTH, by_hand, fit, moved, rows
from tests.plugin.parts import private

ROWS, HUGE = rows(count=31), (999 * torch.eye(WIDTH)[0], 0)
TARGETS, HUGE_TARGET = [(x, 2 + x[0]) for x, _ in ROWS], (torch.ones(WIDTH), torch.tensor(999.0))
SEQUENCES = [(x.repeat(2 + i % 5, 1).cumsum(0), y) for i, (x, y) in enumerate(ROWS)]
HERE = rf"{re.escape(__file__)}:\d+"


def classify(m, x, y):
    return F.cross_entropy(m(x), y)


def squared_error(m, x, y):
    return F.mse_loss(m(x)[:, 0], y)


def padding(model):
    def collate(samples):
        xs, ys = zip(*samples, strict=True)
        mask = pad_sequence([torch.ones(len(x)) for x in xs], batch_first=True)
        return pad_sequence(xs, batch_first=True), mask, torch.tensor(ys)

    return collate


def assert_each_has_its_own_gradient(step, items, isolation, **options):
    found = fit(step, items, **options)
    parts = {name: options[name] for name in ("body", "collate", "transfer") if name in options}
    assert found.report.isolation == isolation, found.warned
    assert (found.total - by_hand(step, items, **parts)).norm() <= 1e-3 * BOUND
    return found


# Losses that are a function of sums over the batch


def weighted_mean(m, x, y):
    weights = torch.tensor([1.0, 1.0, 200.0], device=x.device)[y]
    return (weights * F.cross_entropy(m(x), y, reduction="none")).sum() / weights.sum()


def dice(m, x, y):
    p, t = m(x).sigmoid(), F.one_hot(y, CLASSES)
    return 1 - (2 * (p * t).sum() + 1) / (p.sum() + t.sum() + 1)


def added_up_in_place(m, x, y):
    loss = torch.zeros((), device=x.device)
    loss += classify(m, x, y).sqrt()
    loss *= 3
    return loss


def learned_weight(m, x, y):
    return classify(m, x, y) * (-m.head.bias[0]).exp() + m.head.bias[0]


@pytest.mark.parametrize(
    ("step", "items"),
    [
        (lambda m, x, y: squared_error(m, x, y).clamp(max=100), [*TARGETS, HUGE_TARGET]),
        (lambda m, x, y: squared_error(m, x, y).sqrt(), TARGETS),
        (lambda m, x, y: (m(x)[:, 0] - y).abs().max(), TARGETS),
        (weighted_mean, [*ROWS, (torch.ones(WIDTH), 2)]),
        (dice, ROWS),
        (added_up_in_place, ROWS),
        (learned_weight, ROWS),
    ],
)
def test_a_function_of_sums_gives_each_sample_its_own_value_on_the_graph(step, items):
    assert_each_has_its_own_gradient(step, items, "traced", steps=2, batch_size=12)


def tokens(m, x, mask, y):
    return m(x), y[:, None].expand_as(mask), mask.bool()


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y, real: (F.cross_entropy(z.mT, y, reduction="none") * real).sum() / real.sum(),
        lambda z, y, real: F.cross_entropy(z.flatten(0, 1), y.where(real, -100).flatten(), label_smoothing=0.1),
        lambda z, y, real: F.cross_entropy(z.mT, y, reduction="none")[real].mean(),
        lambda z, y, real: F.cross_entropy(z[real], y[real]),
        lambda z, y, real: (z.transpose(0, 1).square().sum(-1) * real.T).sum() / real.sum(),
    ],
)
def test_a_mean_over_tokens_runs_on_the_graph(loss):
    assert_each_has_its_own_gradient(lambda *given: loss(*tokens(*given)), SEQUENCES, "traced", collate=padding)


def test_it_warns_only_where_own_values_change_what_is_learned():
    assert re.search(rf"function of sums.*sqrt.* at {HERE}", fit(lambda *b: squared_error(*b).sqrt(), TARGETS).warned)
    assert not fit(lambda *batch: squared_error(*batch).clamp(max=1e6), TARGETS).warned


# Tensor operations


class Normalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.abs().max().clamp(min=1)


def hooked(m, x, y):
    scores = m(x)
    scores.register_hook(lambda grad: grad / grad.abs().max().clamp(min=1))
    return F.mse_loss(scores[:, 0], y, reduction="sum") / 100


def filled_with_the_mean(m, x, y):
    return classify(m, torch.where(x > 100, x.mean(0), x), y)


@pytest.mark.parametrize(
    ("step", "items"),
    [
        (filled_with_the_mean, [*ROWS, HUGE]),
        (lambda m, x, y: F.mse_loss(Normalised.apply(m(x))[:, 0], y) / 100, [*TARGETS, HUGE_TARGET]),
        (hooked, [*TARGETS, HUGE_TARGET]),
    ],
)
def test_what_only_a_rare_item_would_set_off_meets_that_item_alone(step, items):
    assert_each_has_its_own_gradient(step, items, "traced")


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda m, x, y: classify(m, x / max(100, x.max().item()), y), "a float that was read"),
        (lambda m, x, y: classify(m, x / max(100, float(x.max())), y), "a float that Python reads"),
        (lambda m, x, y: classify(m, x * (1 + (x.cpu().numpy() > 100).any()), y), "numpy"),
    ],
)
def test_a_value_that_only_a_rare_item_brings_into_the_loss_takes_the_loop_and_names_its_line(step, cause):
    found = fit(step, [*ROWS, HUGE])
    assert (found.total - by_hand(step, [*ROWS, HUGE])).norm() <= 1e-3 * BOUND
    assert re.search(rf"slower loop.*{cause}.* at {HERE}", found.warned), found.warned
    with pytest.raises(PrivacyError, match='method="graph" cannot be used'):
        fit(step, [*ROWS, HUGE], method="graph")


def triplets(m, x, y):
    h = m.body(x)
    return F.cross_entropy(m.head(h), y) + (3 - torch.cdist(h, h)).relu().mean()


@pytest.mark.parametrize(
    ("step", "operation"),
    [
        (triplets, "cdist"),
        (lambda m, x, y: classify(m, 0.7 * x + 0.3 * x.roll(1, 0), y), "tanh"),
        (lambda m, x, y: classify(m, x - x.mean(0) / 2, y), "tanh"),
    ],
)
def test_an_interaction_that_is_part_of_the_model_is_refused_with_its_line(step, operation):
    with pytest.raises(PrivacyError, match=rf'affect each other \(.*{operation}.* at .*\.py:\d+.*method="loop"'):
        fit(step, ROWS)


def test_the_hardest_samples_of_a_batch_become_each_samples_own_loss_with_a_warning():
    def step(m, x, y):
        return F.cross_entropy(m(x), y, reduction="none").topk(min(2, len(y))).values.mean()

    assert "function of sums" in assert_each_has_its_own_gradient(step, ROWS, "traced").warned


def test_indices_from_the_data_stay_within_their_sample():
    def step(m, x, y):  # Each row reads itself, but for the one whose first value says otherwise.
        own = torch.arange(len(x), device=x.device)
        return classify(m, x + x[torch.where(x[:, 0] > 100, own.roll(1), own)], y)

    assert_each_has_its_own_gradient(step, [*ROWS[:20], HUGE, *ROWS[20:]], "traced", batch_size=8)


# Values read into Python


def skips_by_a_number(m, x, y):
    loss = squared_error(m, x, y)
    value = loss.item()
    if value > 50:
        return None
    return loss


def chooses_by_a_number(m, x, y):
    loss = squared_error(m, x, y)
    small, value = 0.01 * loss, loss.item()
    chosen = [loss, small][value > 50]
    return chosen


@pytest.mark.parametrize("step", [skips_by_a_number, chooses_by_a_number])
@pytest.mark.parametrize("at", [0, 5, 30])
def test_a_late_read_steers_its_own_sample_alone(step, at):
    found = fit(step, [*TARGETS[:at], HUGE_TARGET, *TARGETS[at:]], batch_size=8)
    others = by_hand(step, TARGETS if step is skips_by_a_number else [*TARGETS, HUGE_TARGET])
    assert found.report.isolation == "traced" and (found.total - others).norm() <= 1e-3 * BOUND


def test_a_read_that_starts_to_steer_at_a_later_step():
    def step(m, x, y):
        return skips_by_a_number(m, x, y + 100 * (m.global_step == 2))

    assert not fit(step, TARGETS, steps=3).total.any()
    assert (fit(step, TARGETS, steps=4).total - by_hand(squared_error, TARGETS)).norm() <= 1e-3 * BOUND


def logs_before_and_after(m, x, y):
    assert x.abs().max().item() < 1e6 and (y >= 0).all()
    scores = m(x)
    m.accuracy(scores, y)
    loss = F.cross_entropy(scores, y)
    m.log("cross entropy", loss.item())
    loss = loss + 0.01 * m.global_step * scores.square().mean()
    m.seen.append(float(loss))
    if loss < 0:
        print("impossible")
    return loss


def test_metrics_logs_asserts_and_public_schedules_stay_on_the_graph():
    parts = dict(accuracy=lambda: torchmetrics.Accuracy("multiclass", num_classes=CLASSES), seen=list)
    found = fit(logs_before_and_after, [*ROWS, HUGE], steps=4, batch_size=8, **parts)
    assert (found.report.isolation, found.report.graph_steps, found.report.raw_logs) == ("traced", 4, ())
    assert "loop" not in found.warned


def test_a_rare_branch_has_a_program_of_its_own():
    def step(m, x, y):
        return classify(m, x / x.max() if x.max() > 100 else x, y)

    assert not assert_each_has_its_own_gradient(step, [*ROWS, HUGE], "traced", batch_size=8, steps=2).warned


@pytest.mark.slow
@pytest.mark.parametrize("bad", [torch.isnan, lambda loss: not math.isfinite(loss.item())])
def test_skipping_a_loss_that_is_not_finite_leaves_the_others_as_they_were(bad):
    def step(m, x, y):
        loss = squared_error(m, x, y)
        return None if loss.isnan() else loss

    def by_a_number(m, x, y):
        loss = squared_error(m, x, y)
        skip = bad(loss)
        return [loss, None][bool(skip)]

    for each in step, by_a_number:
        assert moved(each, TARGETS, (torch.ones(WIDTH), torch.tensor(math.nan)), at=9) < 1e-4


@pytest.mark.slow
def test_one_bad_item_among_thousands_moves_nothing_in_half_precision():
    items = [(x, 2 + x[0]) for x, _ in rows(count=2000)]
    bad = torch.ones(WIDTH), torch.tensor(math.nan)
    assert moved(squared_error, items, bad, at=777, batch_size=4096, precision="bf16-mixed") <= 1


def test_python_data_that_reaches_the_loss_takes_the_loop():
    def step(m, x, y, site):
        return classify(m, x * (2 if "rare" in site else 1), y)

    items = [(x, y, "usual") for x, y in ROWS]
    assert fit(lambda m, x, y, site: classify(m, x, y), items).report.isolation == "traced"
    assert re.search(rf"slower loop.*a str of the batch, at {HERE}", fit(step, items).warned)
    assert moved(step, items, (torch.ones(WIDTH), 0, "rare"), at=5) <= 1.001


# The collate function


@pytest.mark.parametrize(
    "collate",
    [
        lambda samples: default_collate([(x, y * all(other < 2 for _, other in samples)) for x, y in samples]),
        lambda samples: (
            torch.from_numpy((x := np.stack([x.numpy() for x, _ in samples])) / max(100, x.max())),
            torch.tensor([y for _, y in samples]),
        ),
    ],
)
def test_a_collate_function_in_python_or_numpy_gets_one_sample_at_a_time(collate):
    items = [*ROWS[:20], (HUGE[0], 2), *ROWS[20:]]
    assert_each_has_its_own_gradient(classify, items, "traced", collate=lambda _: collate, batch_size=8)


def test_a_collate_function_that_augments_at_random_stays_on_the_graph():
    def collate(samples):
        x, mask, y = padding(None)(samples)
        return x + 0.01 * torch.randn_like(x) * mask[..., None], mask, y

    def step(m, x, mask, y):
        return F.cross_entropy((m(x) * mask[..., None]).sum(1), y)

    found = fit(step, SEQUENCES, collate=lambda _: collate, steps=3)
    assert found.report.isolation == "traced", found.warned
    assert (found.total - by_hand(step, SEQUENCES, collate=padding)).norm() < 0.5 * BOUND


# State


class Meter:
    total, count = 0.0, 0

    def add(self, value):
        self.total, self.count = self.total + value, self.count + 1
        return self.total / self.count


def over_its_running_mean(m, x, y):
    loss = squared_error(m, x, y)
    return loss / m.meter.add(loss.item())


def with_a_queue(m, x, y):
    z = m.body(x)
    loss = squared_error(m, x, y) + (z @ torch.stack(list(m.queue)).T).mean() if m.queue else squared_error(m, x, y)
    m.queue.extend(z.detach())
    return loss


def with_a_rare_flag_for_one_class(m, x, y):
    for target in y.tolist():
        m.flags[target > 3] = m.flags.get(target > 3) or target > 100
    return squared_error(m, -x if m.flags.get(y.tolist()[0] > 3) else x, y)


@pytest.mark.parametrize(
    ("step", "state"),
    [
        (over_its_running_mean, dict(meter=Meter)),
        (with_a_queue, dict(queue=lambda: deque(maxlen=2))),
    ],
)
def test_state_is_refused_on_the_loop_too(step, state):
    with pytest.raises(PrivacyError, match=r"depends on the samples before it, through '(Meter|Model)\."):
        fit(step, [*TARGETS[:3], HUGE_TARGET, *TARGETS[3:]], method="loop", **state)


def test_state_that_no_made_up_sample_feels_is_put_back_all_the_same():
    assert moved(with_a_rare_flag_for_one_class, TARGETS, HUGE_TARGET, at=3, method="loop", flags=dict) <= 1.001


def test_a_count_of_calls_that_the_loss_uses_advances_once_a_step():
    def step(m, x, y):
        m.calls += 1
        return classify(m, x, y) * m.calls / 1000

    first, third = (fit(step, ROWS, steps=steps, batch_size=4, calls=int).total for steps in (1, 3))
    torch.testing.assert_close(third, 3 * first)


def test_a_meter_that_is_only_logged_is_put_back_and_named():
    def step(m, x, y):
        loss = squared_error(m, x, y)
        m.log("mean", m.meter.add(loss.item()))
        return loss

    meter = Meter()
    found = fit(step, TARGETS[:24], steps=2, batch_size=8, meter=lambda: meter)
    assert found.report.isolation == "traced" and found.warned.count("'Meter.total' from its samples") == 1
    assert (meter.count, meter.total) == (2, 0)


# The batch's size, a row's place, and padding


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, y: classify(m, x * (1 if len(x) < 32 else -1), y),
        lambda m, x, y: classify(m, x.flip(1) if len(x) == 32 else x, y),
        lambda m, x, y: classify(m, x[:20], y[:20]),
        lambda m, x, y: classify(m, x * (torch.arange(len(x), device=x.device) < 20)[:, None], y),
    ],
)
def test_a_rule_for_larger_batches_never_applies(step):
    assert_each_has_its_own_gradient(step, [*ROWS, HUGE], "traced")


def test_a_mean_written_as_a_sum_over_the_size_stays_on_the_graph():
    def step(m, x, y):
        return F.cross_entropy(m(x), y, reduction="sum") / len(x)

    found = fit(step, ROWS, steps=30, dp=private(expected_batch_size=8))
    assert found.report.method == "graph" and not found.warned


def test_a_model_that_sees_padding_is_trained_without_it():
    def step(m, x, mask, y):
        return F.cross_entropy(m(x)[:, -1], y)

    found = assert_each_has_its_own_gradient(step, SEQUENCES, "traced", collate=padding, steps=2)
    assert "Validation and prediction are still padded" in found.warned


def test_padding_that_matters_only_at_a_new_length_is_compared():
    def step(m, x, mask, y):
        return F.cross_entropy((m(x[:, -7:]) * mask[:, -7:, None]).sum(1), y)

    items = [*SEQUENCES[:20], (torch.ones(8, WIDTH), 0), *SEQUENCES[20:]]
    found = fit(step, items, collate=padding, steps=1, batch_size=8)
    assert (found.total - by_hand(step, items, collate=padding)).norm() <= 1e-3 * BOUND


@pytest.mark.slow
@pytest.mark.parametrize("lengths_in", [torch.tensor, list])
def test_packing_and_masks_from_lengths(lengths_in):
    def collate(samples):
        x, _, y = padding(None)(samples)
        return x, lengths_in([len(each) for each, _ in samples]), y

    def packed(m, x, lengths, y):
        lengths = torch.as_tensor(lengths).cpu()
        return F.cross_entropy(m.head(m.body(pack_padded_sequence(x, lengths, True, False))[1][0]), y)

    def masked(m, x, lengths, y):
        lengths = torch.as_tensor(lengths, device=x.device)
        mask = torch.arange(lengths.max(), device=x.device) < lengths[:, None]
        return F.cross_entropy((m(x) * mask[..., None]).sum(1), y)

    options = dict(collate=lambda _: collate, batch_size=12)
    isolation = "traced" if lengths_in is list else "loop"  # A Python integer is a guard.
    assert_each_has_its_own_gradient(packed, SEQUENCES, isolation, body=lambda: nn.GRU(WIDTH, 16), **options)
    if lengths_in is not list:
        assert_each_has_its_own_gradient(masked, SEQUENCES, "traced", **options)


# Inputs and modules that hide their operations


class Tagged(torch.Tensor):
    """Adds a step of its own to every operation, as MONAI's MetaTensor does."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Tagged):
            result.tag = "image"
        return result


def test_tensor_subclasses_as_inputs_stay_on_the_graph():
    items = [(x.as_subclass(Tagged), y) for x, y in ROWS]
    found = fit(classify, items, steps=3)
    assert found.report.isolation == "traced", found.warned
    assert (found.total - by_hand(classify, ROWS)).norm() <= 1e-3 * BOUND


class Centring(nn.Module):
    def forward(self, x):
        return x - x.mean(0) if bool(x.max() > 100) else x


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has dropped TorchScript")
def test_torchscript_is_recorded_too():
    def body(*first):
        return lambda: torch.jit.script(nn.Sequential(*first, nn.Linear(WIDTH, 16), nn.Tanh()))

    assert_each_has_its_own_gradient(classify, ROWS, "traced", body=body(), steps=4)
    distance = moved(classify, ROWS, HUGE, at=20, body=body(Centring()), batch_size=8)
    assert distance is None or distance <= 1.001
