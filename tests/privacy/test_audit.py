import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_persample import MembershipAudit, PrivateTraining
from lightning_persample.privacy._audit import lower_bound

script = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "audit.py"))
FAULTS, audit = script["FAULTS"], script["audit"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_audit_exceeds_the_reported_epsilon_only_under_a_fault(fault):
    result = audit(epsilon=1.0, delta=1e-9, canaries=3000, steps=16, confidence=0.99999, fault=fault)
    assert (result.lower_bound > result.reported) == (fault != "none"), result


@pytest.mark.slow
def test_a_clamped_loss_shows_nothing():
    result = audit(epsilon=1.0, delta=1e-9, canaries=48, steps=48, confidence=0.9999, fault="a clamped loss")
    assert result.lower_bound <= result.reported, result


@pytest.mark.slow
@pytest.mark.parametrize("fault", script["LOW_BITS_FAULTS"])
def test_the_grid_is_what_stops_the_attack_on_low_bits(fault):
    result = audit(epsilon=1.0, delta=1e-9, canaries=150, steps=1, confidence=0.9999, fault=fault)
    assert (result.lower_bound > result.reported) == ("no grid" in fault), result


def test_the_lower_bound_where_it_can_be_worked_by_hand():
    # With every guess right and no delta, the chance is p ** guesses, where p / (1 - p) = exp(epsilon).
    p = 0.05 ** (1 / 100)
    assert lower_bound(100, 100, 100, 0, 0.05) == pytest.approx(math.log(p / (1 - p)))
    assert lower_bound(100, 100, 100, 1e-4, 0.05) < lower_bound(100, 100, 100, 0, 0.05)
    assert lower_bound(100, 100, 55, 0, 0.05) == 0


def planted(count, **options):
    """An audit, and its coins as its dataset shows them."""
    membership = MembershipAudit(range(count), **options)
    return membership, np.isin(np.arange(count), list(membership.mix_into([])))


@pytest.mark.parametrize("epsilon", [0.0, 1.0])
def test_under_the_null_the_bound_exceeds_the_true_epsilon_no_more_often_than_its_confidence_allows(epsilon):
    """Randomized response is the mechanism that gives an attack the most right guesses."""
    random, bounds = np.random.default_rng(0), []
    for seed in range(150):
        membership, present = planted(400, seed=seed)
        told = present ^ (random.random(400) < 1 / (1 + math.exp(epsilon)))
        bounds.append(membership.evaluate(told + random.random(400) / 2, delta=0, confidence=0.8).epsilon_lower_bound)
    assert 0 < np.mean(np.array(bounds) > epsilon) <= 0.2
    assert np.median(bounds) >= 0.7 * epsilon


def test_auroc_and_true_positive_rates_agree_with_scikit_learn_even_with_ties():
    membership, present = planted(300)
    scores = (present + np.random.default_rng(0).normal(size=300)).round(1)
    result = membership.evaluate(scores, delta=1e-5)
    fprs, tprs, _ = metrics.roc_curve(present, scores, drop_intermediate=False)
    assert result.auroc == pytest.approx(metrics.roc_auc_score(present, scores))
    for fpr in 0, 0.01, 0.1, 0.5, 1:
        assert result.tpr_at(fpr) == pytest.approx(tprs[fprs <= fpr].max())
    blind = membership.evaluate(np.zeros(300), delta=1e-5, confidence=0.999999)
    assert (blind.auroc, blind.tpr_at(0.1), blind.epsilon_lower_bound) == (0.5, 0, 0)


def test_the_coins_are_secret_fair_and_fixed():
    torch.manual_seed(0), np.random.seed(0)
    membership, first = planted(2000)
    torch.manual_seed(0), np.random.seed(0)
    assert 0.43 < np.mean(first == planted(2000)[1]) < 0.57 and 0.43 < first.mean() < 0.57
    assert list(membership.mix_into([-1])) == [-1, *np.flatnonzero(first)]
    assert (planted(100, seed=5)[1] == planted(100, seed=5)[1]).all()


@pytest.mark.parametrize("privately", [False, True])
def test_it_tells_a_model_that_memorised_from_a_private_one(privately):
    data = list(TensorDataset(torch.randn(300, 200), torch.randint(10, (300,))))
    model, membership = nn.Sequential(nn.Linear(200, 10), nn.Dropout(0.1)), MembershipAudit(data[:200])
    loader = DataLoader(membership.mix_into(data[200:]), 300)
    optimizer = torch.optim.SGD(model.parameters(), lr=2.0)

    def loss(batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    if privately:
        loader = PrivateTraining(model, loader, target_epsilon=0.5, delta=1e-6, max_grad_norm=1.0, epochs=20)
    for _ in range(20):
        for batch in loader:
            optimizer.zero_grad()
            batch.backward(loss) if privately else loss(batch).backward()
            optimizer.step()
    model[0].eval()
    result, again = (membership.run(model, loss, delta=1e-8, confidence=0.9999) for _ in "ab")
    if privately:
        assert result.epsilon_lower_bound < 0.5 and result.auroc < 0.75
    else:
        assert result.epsilon_lower_bound > 1.2 and result.auroc > 0.95 and result.tpr_at(0.1) > 0.7
    assert (result.scores == again.scores).all() and [module.training for module in model] == [False, True]


@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_hugging_face_dataset_stays_one_and_keeps_its_format(as_dataset):
    datasets = pytest.importorskip("datasets")
    notes = datasets.Dataset.from_dict({"text": ["a", "bb"], "person": [0, 1]})
    canaries = [{"person": 2 + i, "text": "c" * (3 + i)} for i in range(40)]
    membership = MembershipAudit(datasets.Dataset.from_list(canaries) if as_dataset else canaries, seed=1)
    mixed = membership.mix_into(notes)
    assert list(mixed) == [*notes, *(canaries[i] for i in np.flatnonzero(planted(40, seed=1)[1]))]
    lengths = membership.mix_into(notes.with_transform(lambda rows: {"size": [len(text) for text in rows["text"]]}))
    assert [row["size"] for row in lengths] == [len(text) for text in mixed["text"]]
    with pytest.raises(ValueError, match=r"Canary 0 .* text, person"):
        MembershipAudit(["a", "b"]).mix_into(notes)


def test_bad_input():
    model, membership = nn.Linear(1, 1), MembershipAudit(torch.ones(50, 1))
    with pytest.raises(RuntimeError, match="mix_into"):
        membership.run(model, model, delta=0)
    with pytest.raises(TypeError, match=r"dataset must be .* DataLoader"):
        membership.mix_into(DataLoader([1]))
    membership.mix_into([])
    for error, message, call in [
        (TypeError, "canaries must be", lambda: MembershipAudit("secret")),
        (ValueError, "at least 2", lambda: MembershipAudit([])),
        (ValueError, "delta must be", lambda: membership.run(model, model, delta=math.nan)),
        (ValueError, "confidence must be", lambda: membership.run(model, model, delta=0, confidence=95)),
        (TypeError, r"one loss .* shape \(1, 2\)", lambda: membership.run(model, lambda x: x.repeat(1, 2), delta=0)),
        (ValueError, "canary 0 is NaN", lambda: membership.run(model, lambda x: x * math.nan, delta=0)),
        (ValueError, "each of the 50", lambda: membership.evaluate([1.0], delta=0)),
        (ValueError, "fpr must be", lambda: membership.run(model, model, delta=0).tpr_at(5)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert model.training
