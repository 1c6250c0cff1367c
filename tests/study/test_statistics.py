import math

import numpy as np
import pandas as pd
import pytest
import torch

from tests.study.oracles import distance, multiplier_of

RANDOM = np.random.default_rng(0)
RELEASES = {
    "mean": lambda budget, x, **options: budget.mean(x, bounds=(-2, 6), **options),
    "std": lambda budget, x, **options: budget.std(x, bounds=(-2, 6), **options),
    "median": lambda budget, x, **options: budget.quantiles(x, 0.5, bounds=(-2, 6), **options),
    "quantiles": lambda budget, x, **options: budget.quantiles(x, [0.9, 0.1, 0.5], bounds=(-2, 6), **options),
    "counts": lambda budget, x, **options: budget.counts(np.sign(x), categories=[-1, 1], **options),
    "common counts": lambda budget, x, **options: budget.counts(np.sign(x), **options),
}


@pytest.mark.parametrize("kind", RELEASES)
@pytest.mark.parametrize("outlier", ["huge", "infinite", "mixed", "one row"])
def test_a_planted_person_moves_a_release_no_further_than_its_share_allows(new_budget, kind, outlier):
    x, ids = RANDOM.normal(size=(300, 3)), np.arange(300) // 3
    planted = np.full((1 if outlier == "one row" else 500, 3), -math.inf if outlier == "infinite" else 1e300)
    if outlier == "mixed":
        planted = RANDOM.choice([-1e9, 0.5, 1e9, math.nan], planted.shape)
    budget = new_budget(unit="person")
    moved, _ = distance(
        lambda: RELEASES[kind](budget, x, group_by=ids, share=0.1),
        lambda: RELEASES[kind](budget, np.vstack([x, planted]), group_by=[*ids] + [-1] * len(planted), share=0.1),
    )
    most = 1 / multiplier_of(0.1, budget)
    # Reaching the bound shows that no noise is wasted, and that the test would see a fault.
    assert (0.3 if outlier == "mixed" else 0.999) * most < moved <= most * (1 + 1e-6)


def test_the_noise_has_the_deviation_of_the_closed_form(new_budget):
    budget, columns, rows = new_budget(epsilon=8), 2000, 1000
    multiplier = multiplier_of(0.5, budget)
    means = budget.mean(np.zeros((rows, columns)), bounds=(-1, 1), share=0.5)
    assert means.std() == pytest.approx(multiplier * math.sqrt(2 * columns) / rows, rel=0.1)
    counts = budget.counts(np.arange(50 * columns) % columns, categories=range(columns), share=0.5)
    errors = np.array([*counts.values()]) - 50
    assert errors.std() == pytest.approx(multiplier, rel=0.08) and abs(errors.mean()) < 0.12 * multiplier


def test_the_noise_does_not_follow_the_global_seed(new_budget):
    budget, found = new_budget(), []
    for _ in range(2):
        torch.manual_seed(0)
        np.random.seed(0)
        found.append(budget.mean(np.zeros((500, 8)), bounds=(-1, 1), share=0.1).tolist())
    assert found[0] != found[1]


def test_twenty_columns_of_twenty_thousand_people_are_within_two_percent(new_budget):
    x = np.hstack([RANDOM.uniform(0, 100, (20_000, 10)), RANDOM.gamma(2, 8, (20_000, 10)).clip(max=100)])
    budget, options = new_budget(), dict(bounds=(0, 100), share=0.02)
    assert abs(budget.mean(x, **options) - x.mean(0)).max() < 2
    assert abs(budget.quantiles(x, 0.5, **options) - np.median(x, 0)).max() < 2
    assert abs(budget.std(x, **options) - x.std(0)).max() < 2.5


def test_each_person_weighs_one_and_missing_values_are_skipped(new_budget):
    ids = np.repeat(np.arange(4000), [1, 1, 1, 9] * 1000)
    frame = pd.DataFrame({"a": np.where(ids % 4 == 3, 8.0, 0.0), "b": pd.array([5, None] * 6000, dtype="Int64")})
    budget, options = new_budget(epsilon=50, unit="person"), dict(group_by=ids, share=0.2)
    bounds = {"b": (0, 20), "a": (0, 10)}
    assert budget.mean(frame, bounds=bounds, **options).to_dict() == pytest.approx({"a": 2, "b": 5}, abs=0.05)
    assert budget.std(frame, bounds=bounds, **options)["a"] == pytest.approx(math.sqrt(12), abs=0.05)
    found = budget.quantiles(frame, [0.9, 0.5], bounds=bounds, **options)
    assert found.loc[[0.5, 0.9]].to_numpy() == pytest.approx(np.array([[0, 5], [8, 5]]), abs=0.02)
    counts = budget.counts(frame, **options)
    assert counts["a"] == pytest.approx({0: 3000, 8: 1000}, abs=6) and list(counts["b"]) == [5]


def test_results_come_back_in_the_kind_of_the_data(new_budget):
    budget, options = new_budget(), dict(bounds=(0, 1), share=0.01)
    images = budget.quantiles(torch.rand(9, 2, 3, dtype=torch.float64), [0.2, 0.8], **options)
    assert images.shape == (2, 2, 3) and images.dtype == torch.float64
    assert budget.mean(torch.ones(9, dtype=torch.int64), **options).shape == ()
    assert type(budget.mean(pd.Series([0.5, None]), **options)) is float
    assert budget.quantiles(pd.Series([0.5]), [0.1, 0.2], **options).index.tolist() == [0.1, 0.2]
    assert budget.quantiles(pd.DataFrame({"a": [1], "b": [0]}), 0.5, **options).index.tolist() == ["a", "b"]
    assert budget.std([[1, None], [0, 1]], bounds=([0, 0], [1, 9]), share=0.01).shape == (2,)


@pytest.mark.parametrize("kind", RELEASES)
@pytest.mark.parametrize("x", [np.zeros((0, 2)), np.full((5, 2), math.nan)], ids=["no rows", "no values"])
def test_an_empty_column_is_not_told_from_a_small_one(new_budget, kind, x):
    found = RELEASES[kind](new_budget(unit="person"), x, group_by=range(len(x)), share=0.1)
    assert np.isfinite([[*column.values()] for column in found.values()] if "counts" in kind else found).all()


def test_a_constant_column_has_a_deviation_to_divide_by(new_budget):
    assert new_budget().std(np.ones((5000, 40)), bounds=(0, 2), share=0.5).min() > 0


def test_a_category_that_one_person_holds_is_never_named(new_budget):
    labels = ["rare"] * 5000 + ["flu"] * 300 + ["cold"] * 900 + [None] * 500
    ids = [0] * 5000 + [*range(1, 1701)]
    for epsilon in 3, 1000:
        assert list(new_budget(epsilon=epsilon, unit="person").counts(labels, group_by=ids, share=0.5)) == [
            "cold",
            "flu",
        ]


def test_a_label_that_a_person_brings_up_to_two_passes_at_most_as_often_as_delta_allows(new_budget):
    budget = new_budget(delta=0.5)
    named = budget.counts(np.arange(40_000) // 2, share=1)
    # A person can bring up 16 labels.
    assert 0.5 < 16 * len(named) / 20_000 / budget.report().releases[0].delta < 1.6


def test_a_key_does_not_show_whose_row_came_first(new_budget):
    assert repr([*new_budget().counts([True] + [1.0] * 500, share=0.5)]) == "[1]"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.mean(pd.DataFrame({"a": ["Alice"]}), bounds=(0, 1), share=1, group_by=[0]), "must hold numbers"),
        (lambda b: b.mean(pd.DataFrame({"a": [1]}), bounds={"b": (0, 1)}, share=1, group_by=[0]), "lacks a column"),
        (lambda b: b.mean([1], bounds=(0, math.inf), share=1, group_by=[0]), "bounds must be"),
        (lambda b: b.mean([[1, 2]], bounds=(0, [1, 2, 3]), share=1, group_by=[0]), "bounds must be"),
        (lambda b: b.mean([1, 2], bounds=(0, 1), share=1, group_by=[0]), "1 ids, but the data has 2"),
        (lambda b: b.mean([1, 2], bounds=(0, 1), share=1, group_by=[0, None]), "missing id"),
        (lambda b: b.mean([1, 2], bounds=(0, 1), share=1, group_by="id"), "one id for each row"),
        (lambda b: b.mean(pd.Series([1, 2]), bounds=(0, 1), share=1, group_by=pd.Series([0, 1])[::-1]), "indexes"),
        (lambda b: b.quantiles([1], 50, bounds=(0, 1), share=1, group_by=[0]), "q must be"),
        (lambda b: b.counts([1], categories=[1, 1.0], share=1, group_by=[0]), "different labels"),
        (lambda b: b.counts([object()], share=1, group_by=[0]), "number or a string"),
    ],
)
def test_bad_input_is_named_and_spends_nothing(new_budget, call, message):
    budget = new_budget(unit="person")
    with pytest.raises((TypeError, ValueError), match=message) as error:
        call(budget)
    assert budget.remaining == 1 and "Alice" not in str(error.value)
