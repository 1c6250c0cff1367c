"""State in places that are easy to miss, and sound code that only looks as if it kept state."""

import itertools
import queue
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, default_collate

from lightning_persample import PrivacyError
from tests.isolation.steps import WIDTH, Model, by_hand, fit, moved, rows
from tests.plugin.parts import private, trainer

ROWS = rows(count=12)


def classify(m, x, y):
    return F.cross_entropy(m(x), y)


def write_to_frame(m, site, value):
    m.tops.loc[site, "top"] = value


def write_through_numpy(m, site, value):
    m.tops.values.numpy()["AB".index(site)] = value


PLACES = {
    "a data frame": (
        lambda: pd.DataFrame({"top": [10.0, 10.0]}, index=["A", "B"]),
        lambda m, site: float(m.tops.loc[site, "top"]),
        write_to_frame,
    ),
    "a large dict": (
        lambda: {site: {"top": 10.0} for site in [*range(2000), "B"]},
        lambda m, site: m.tops[site]["top"],
        lambda m, site, value: m.tops[site].update(top=value),
    ),
    "a tensor's array, in a large model": (
        lambda: SimpleNamespace(values=torch.full((2,), 10.0, device="cpu"), ballast=torch.zeros(2**21 + 1)),
        lambda m, site: float(m.tops.values["AB".index(site)]),
        write_through_numpy,
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_running_maximum_that_only_a_real_name_reaches(place):
    build, read, write = PLACES[place]

    def step(m, x, y, sites):
        write(m, sites[0], max(read(m, sites[0]), abs(y.tolist()[0])))
        return F.mse_loss(m(x)[:, 0] + 1, 10 * y / read(m, sites[0]))

    items = [(0.1 * x, torch.tensor(5.0), "B") for x, _ in ROWS[:6]]
    assert moved(step, items, (torch.ones(WIDTH), torch.tensor(999.0), "B"), at=0, tops=build) <= 1.001


def test_no_sample_stays_in_a_replay_buffer():
    class Buffer(Dataset):
        items: list

    def step(m, x, y):
        buffer.items.append((x.tolist(), x.clone()))
        return classify(m, x, y)

    buffer = Buffer()
    buffer.items = []
    assert "'Buffer.items'" in fit(step, ROWS).warned and not buffer.items


@pytest.mark.parametrize("make", [itertools.count, lambda: itertools.cycle([0, 1]), lambda: (n for n in range(10**6))])
def test_an_iterator_is_refused_in_the_step_and_in_the_collate_function(make):
    def collate(model):
        return lambda samples: default_collate([(x + next(model.numbers), y) for x, y in samples])

    with pytest.raises(PrivacyError, match="next item of an iterator"):
        fit(lambda m, x, y: classify(m, x + next(m.numbers), y), ROWS, numbers=make)
    with pytest.raises(PrivacyError, match="next item of an iterator"):
        fit(classify, ROWS, collate=collate, numbers=make)


def test_a_seed_that_one_item_sets_does_not_decide_the_draws_of_the_others():
    def step(m, x, y, names):
        if names[0] == "seeds":
            torch.manual_seed(0)
            return None
        return F.mse_loss(m(x), 100 * torch.randn(1, 5).to(x))

    items = [(*ROWS[0], "seeds"), *((x, y, "plain") for x, y in ROWS)]
    assert not torch.allclose(fit(step, items).total, fit(step, items).total, atol=1e-3)


def test_an_item_on_which_the_replay_fails_takes_the_loop_alone_and_is_not_quoted():
    def step(m, x, y):
        with_graph = torch.utils._python_dispatch.is_in_torch_dispatch_mode()
        try:
            return classify(m, x, y) * (1 if with_graph else -1)
        except IndexError:
            return None

    found = fit(step, [*ROWS, (ROWS[0][0], 77)])
    torch.testing.assert_close(found.total, by_hand(classify, ROWS).cpu(), atol=1e-4, rtol=0)
    assert "IndexError" in found.warned and "77" not in found.warned


def stored_on_the_model(m, x, y):
    m.features = m.body(x)
    return F.cross_entropy(m.head(m.features), y)


def stored_by_a_hook(m, x, y):
    if not hasattr(m, "seen"):
        m.seen = {}
    with m.body.register_forward_hook(lambda _, inputs, output: m.seen.update(features=output)):
        return classify(m, x, y) + m.seen["features"].square().mean()


@pytest.mark.parametrize("step", [stored_on_the_model, stored_by_a_hook])
def test_what_a_call_stores_and_reads_itself_is_no_state(step):
    found = fit(step, ROWS, steps=2)
    assert found.report.method == "graph"
    torch.testing.assert_close(found.total, by_hand(step, ROWS).cpu(), atol=1e-4, rtol=0)


def padded_ids(model):
    return lambda samples: (
        pad_sequence([ids for ids, _ in samples], batch_first=True),
        torch.tensor([label for _, label in samples]),
    )


def embedding():
    return nn.Embedding(30, 16, padding_idx=0)


def masked_mean(m, features, ids, y):
    mask = (ids != 0)[..., None]
    return F.cross_entropy(m.head((features * mask).sum(1) / mask.sum(1).clamp(min=1)), y)


def with_a_table_that_grows(m, ids, y):
    if len(getattr(m, "table", ())) < ids.shape[1]:
        m.table = torch.arange(ids.shape[1], device=ids.device).sin()[:, None]
    return masked_mean(m, m.body(ids) + m.table[: ids.shape[1]], ids, y)


def on_the_last_tokens(m, ids, y):
    return masked_mean(m, m.body(ids[:, -24:]), ids[:, -24:], y)


def unmasked_for_some_labels(m, ids, y):
    return F.cross_entropy(m.head(m.body(ids).mean(1)), y) if y[0] >= 3 else masked_mean(m, m.body(ids), ids, y)


def unmasked_if_a_token_is_there(m, ids, y):
    there = (ids == 17).any()
    return F.cross_entropy(m.head(m.body(ids).mean(1)), y) if there else masked_mean(m, m.body(ids), ids, y)


def masked_on_both_branches(m, ids, y):
    return masked_mean(m, m.body(ids).sin() if y[0] >= 3 else m.body(ids), ids, y)


@pytest.mark.parametrize(
    ("step", "warned"),
    [
        (with_a_table_that_grows, False),
        (on_the_last_tokens, True),
        (unmasked_for_some_labels, True),
        (unmasked_if_a_token_is_there, True),
        (masked_on_both_branches, False),
    ],
)
def test_ragged_text_that_padding_could_spoil(step, warned):
    texts = [(torch.arange(length) % 29 + 1, length % 5) for length in (3, 5, 9, 18, 20, 22, 24, 26, 19, 35)]
    found = fit(step, texts, collate=padded_ids, body=embedding)
    expected = by_hand(step, texts, padded_ids, body=embedding).cpu()
    torch.testing.assert_close(found.total, expected, atol=1e-4, rtol=0)
    assert ("padding changes" in found.warned) == warned and "writes to" not in found.warned


@pytest.mark.slow
def test_earlier_draws_do_not_decide_whether_a_unit_is_padded():
    def step(m, ids, y):  # Padding matters from the second step on, as behind a weight that starts at zero.
        gate = torch.tensor(float(m.global_step), device=ids.device)
        return masked_mean(m, m.body(ids) * (1 + gate * ids.shape[1]), ids, y)

    texts = [*((torch.ones(n % 3 + 2).long(), 0) for n in range(5)), (torch.full((20,), 29), 1)]
    settings = dict(noise_multiplier=0, max_grad_norm=1e6, expected_batch_size=3)
    fits = (
        fit(step, texts, collate=padded_ids, body=embedding, steps=2, dp=private(seed=n, **settings)) for n in range(9)
    )
    own = [row for row in (each.total[29 * 16 : 30 * 16] for each in fits) if row.any()]
    assert len(own) > 3
    torch.testing.assert_close(torch.stack(own), own[0].expand(len(own), -1), rtol=1e-3, atol=0)


@pytest.mark.parametrize(("batch_size", "on_the_loop"), [(16, True), (256, False)])
def test_in_a_large_batch_a_rare_length_that_cannot_be_padded_gets_a_program(batch_size, on_the_loop):
    def step(m, ids, y):
        seen.put(None if torch.utils._python_dispatch.is_in_torch_dispatch_mode() else ids.sum())
        return F.cross_entropy(m.head(m.body(ids).mean(1)), y)

    seen = queue.SimpleQueue()
    texts = [(torch.full((length,), 29), length % 5) for length in (3, 3, 5, 9, 9)]
    found = fit(step, texts, collate=padded_ids, body=embedding, batch_size=batch_size)
    sums = [seen.get() for _ in range(seen.qsize())]
    assert any(type(each) is torch.Tensor and each == 5 * 29 for each in sums) == on_the_loop
    torch.testing.assert_close(found.total, by_hand(step, texts, padded_ids, body=embedding).cpu(), atol=1e-4, rtol=0)


def test_a_number_that_a_branch_chose_for_the_made_up_sample_is_not_kept():
    def step(m, x, y):
        m.hits += 2 if y[0] == 1 else 0
        return classify(m, x, y)

    model = Model(step, hits=int)
    with pytest.warns(UserWarning, match="writes to 'Model.hits'"):
        trainer(private(expected_batch_size=4), max_steps=2).fit(model, DataLoader([(x, 0) for x, _ in ROWS], 4))
    assert model.hits == 0


def test_no_hook_sees_the_keys_of_a_real_item():
    def collate(samples):
        return *default_collate([sample[:2] for sample in samples]), [sample[2] for sample in samples]

    model, seen = Model(lambda m, x, y, codes: classify(m, x, y)), []
    model.on_train_batch_start = lambda batch, index: seen.extend(batch[2][0])
    items = [(x, y, {"age": 1.0, f"diagnosis {at}": 1.0}) for at, (x, y) in enumerate(ROWS)]
    trainer(private(expected_batch_size=4), max_steps=1).fit(model, DataLoader(items, 4, collate_fn=collate))
    assert seen == ["age"]


def test_state_that_only_a_special_method_names():
    class Buffer(Dataset):
        def __setitem__(self, key, value):
            self.kept.append(value)

    def step(m, x, y):
        buffer[0] = x.tolist(), x
        return classify(m, x, y)

    buffer = Buffer()
    buffer.kept = []
    fit(step, ROWS)
    assert not buffer.kept
