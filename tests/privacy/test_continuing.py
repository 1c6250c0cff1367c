"""What goes on from one run to the next: the unit, schedules, a copy, and another library's accountant."""

import copy
import gc
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from lightning_persample import PrivacyError, PrivacyReport, PrivateTraining, plan_privacy
from tests.plugin.parts import Net, loader, private, rows, trainer

PAIRS = [row // 2 for row in range(12)]


def training(model=None, data=None, **options):
    noise = {} if "target_epsilon" in options else {"noise_multiplier": 1.0}
    return PrivateTraining(model or Net(), data or loader(), **{"delta": 1e-5, "max_grad_norm": 1, **noise, **options})


def epoch(**options):
    for draw in (run := training(model := Net(), **options)):
        draw.backward(model.loss)
    return run


@pytest.mark.parametrize(
    "now",
    [
        {"group_by": [row // 4 for row in range(12)]},
        {"group_by": [row % 6 for row in range(12)], "unit": "visit"},
        {"group_by": PAIRS, "unit": "patient"},
        {"group_by": PAIRS[:8], "data": loader(rows(8))},
    ],
)
def test_another_grouping_is_refused_by_every_way_of_going_on(now):
    first = trainer(dp := private(group_by=PAIRS, unit="visit"), max_steps=2)
    first.fit(Net(), loader())
    first.save_checkpoint("visits.ckpt")
    options, data = {name: now[name] for name in now.keys() - {"data"}}, now.get("data", loader())
    loop = training(**now)
    ways = [
        lambda: loop.load_state_dict(dp.state_dict()),
        lambda: training(**now, continues=dp.report()),
        lambda: trainer(private(**options), max_steps=3).fit(Net(), data, ckpt_path="visits.ckpt"),
        lambda: trainer(private(**options, continues="visits.ckpt")).fit(Net(), data),
    ]
    for way in ways:
        with pytest.raises(PrivacyError, match="earlier steps"):
            way()
    assert loop.steps == 0


def test_the_same_groups_go_on_under_other_ids_and_new_data_under_the_same_unit():
    first = epoch(group_by=[f"secret-{pair}" for pair in PAIRS], unit="visit")
    assert "secret" not in repr(first.state_dict())
    assert epoch(group_by=[-pair for pair in PAIRS], continues=first.report()).steps == 6
    assert epoch(group_by=PAIRS[:8], data=loader(rows(8)), unit="visit", continues=first.report()).steps == 5


@pytest.mark.parametrize(
    "pair",
    [(17, "17"), (17.0, "017"), ("17", " 17\n"), ("caf\u00e9", "cafe\u0301"), (b"a", "a"), (("x", 17), ("x", "17"))],
    ids=ascii,
)
def test_two_spellings_of_an_id_are_refused_by_their_rows(pair):
    ids = [*"bcdefghijk", *pair]
    for group_by in ids, ids.__getitem__:
        with pytest.raises((ValueError, PrivacyError), match="positions 10 and 11 that differ only"):
            training(data=loader(range(12)), group_by=group_by)


def test_ids_that_only_look_alike_stay_apart():
    assert training(group_by=["17", "017", "a", "A", "a b", "ab"] * 2).report().dataset_size == 6


def test_a_shuffled_subset_is_refused_unless_both_orders_give_the_same_groups():
    with pytest.raises(PrivacyError, match="ambiguous"):
        training(data=loader(Subset(rows(), [*range(1, 12), 0])), group_by=PAIRS)
    assert training(data=loader(Subset(rows(), range(11, -1, -1))), group_by=PAIRS).report().dataset_size == 6


def test_a_resume_restores_a_scheduled_multiplier_and_bound_unless_it_is_set_up_with_others():
    first = trainer(dp := private(), max_steps=1)
    first.fit(Net(), loader())
    dp.noise_multiplier, dp.max_grad_norm = 4.0, 0.125
    first.save_checkpoint("one.ckpt")
    for options, expected in ({}, (4, 0.125)), ({"noise_multiplier": 2}, (2, 0.125)), ({"max_grad_norm": 3}, (4, 3)):
        trainer(again := private(**options), max_steps=2).fit(Net(), loader(), ckpt_path="one.ckpt")
        last = again.report().phases[-1]
        assert (last.noise_multiplier, last.max_grad_norm) == expected


@pytest.mark.slow
@pytest.mark.parametrize("bands", [1, 2])
def test_a_noise_schedule_ends_at_the_target_and_survives_a_resume(bands):
    options = {"target_epsilon": 4.0, "noise_schedule": np.array([3, 2, 1]), "total_steps": 8, "bands": bands}
    trainer(whole := private(**options), max_steps=8).fit(Net(), loader())
    (half := trainer(private(**options), max_steps=4)).fit(Net(), loader())
    half.save_checkpoint("half.ckpt")
    trainer(resumed := private(**options), max_steps=8).fit(Net(), loader(), ckpt_path="half.ckpt")
    _, noises, steps, *_ = zip(*whole.report().entries, strict=True)
    assert steps == (3, 3, 2) and [noise / noises[-1] for noise in noises] == pytest.approx([3, 2, 1])
    assert 3.96 <= whole.epsilon <= 4 and 3.96 <= resumed.epsilon <= 4
    assert bands > 1 or resumed.report().entries == whole.report().entries


def test_a_scheduled_stage_adds_the_noise_that_the_ledger_says():
    model = torch.nn.Linear(4, 2000)
    run = training(model, target_epsilon=8, noise_schedule=[4, 1, 2], epochs=1, statistics="off")
    seen = []
    for draw in run:
        draw.backward(lambda batch: 0 * model(batch[0]).mean())
        seen.append(4 * model.weight.grad.std().item())
    assert seen == pytest.approx([noise for _, noise, _ in run.report().entries], rel=0.05)


@pytest.mark.parametrize("schedule", [[], [1, 0], "12", 2, [1] * 33])
def test_a_bad_noise_schedule(schedule):
    with pytest.raises(ValueError, match="noise_schedule"):
        private(target_epsilon=1, noise_schedule=schedule)


def test_an_opacus_accountant_is_continued():
    state = {"history": [(1.0, 1 / 3, 5)], "mechanism": "prv"}
    torch.save({"module_state_dict": {}, "privacy_accountant_state_dict": state}, "opacus.pt")
    expected = plan_privacy(dataset_size=12, expected_batch_size=4, delta=1e-5, steps=8, noise_multiplier=1).epsilon
    for earlier in state, "opacus.pt":
        run = epoch(continues=earlier)
        torch.save(run.state_dict(), "run.pt")
        assert run.epsilon == expected and "first 5 steps were taken with Opacus" in str(PrivacyReport.load("run.pt"))
    with pytest.raises(PrivacyError, match="damaged"):
        private(continues=state | {"history": [(1.0, 5, 0.1)]})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_keeps_the_ledger_outlives_its_original_and_has_other_noise(duplicate):
    model = Net()
    next(iter(run := training(model, group_by=PAIRS))).backward(model.loss)
    copies, report = [duplicate((model, run)) for _ in range(2)], run.report()
    del run
    gc.collect()
    for twin, run in copies:
        assert run.report() == report
        next(iter(run)).backward(twin.loss)
        assert run.steps == 2
    assert not torch.equal(*(twin.head.weight.grad for twin, _ in copies))


@pytest.mark.parametrize(
    ("options", "batch_size"),
    [
        ({}, 4),
        ({"use_seedable_sampler": True}, 4),
        ({"num_processes": 2}, 4),
        ({"num_processes": 2, "split_batches": True}, 2),
    ],
)
def test_a_loader_prepared_by_accelerate_draws_from_the_whole_dataset(options, batch_size):
    accelerate = pytest.importorskip("accelerate")
    accelerate.PartialState(cpu=True)
    prepared = accelerate.data_loader.prepare_data_loader(loader(shuffle=True), process_index=0, **options)
    report = epoch(data=prepared).report()
    assert (report.dataset_size, report.sample_rate, report.steps) == (12, batch_size / 12, 12 / batch_size)
