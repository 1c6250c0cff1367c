import math

import numpy as np
import pytest
import torch
import torchmetrics as tm
from torchmetrics.classification import BinaryAccuracy

from lightning_persample import PrivacyError
from tests.study.oracles import distance, multiplier_of


def data(task, rows, logits=False):
    generator = torch.Generator().manual_seed(rows)
    shape = (rows,) if task in ("binary", "regression") else (rows, 3)
    scores = torch.randn(shape, generator=generator)
    if task == "regression":
        return scores.clamp(-2, 2), torch.rand(shape, generator=generator)
    if task == "multiclass":
        targets = torch.randint(3, (rows,), generator=generator)
        scores += torch.nn.functional.one_hot(targets) * torch.tensor([0.5, 1, 2])
        return scores if logits else scores.softmax(1), targets
    targets = (torch.rand(shape, generator=generator) < 0.3).long()
    scores += 1.5 * targets - 1
    return scores if logits else scores.sigmoid(), targets


SIZES = {"binary": {}, "multiclass": {"num_classes": 3}, "multilabel": {"num_labels": 3}}
KINDS = tm.Accuracy, tm.F1Score, tm.Specificity, tm.ConfusionMatrix, tm.MatthewsCorrCoef, tm.AUROC, tm.AveragePrecision
METRICS = [(task, kind(task=task, **size)) for task, size in SIZES.items() for kind in KINDS]
METRICS += [
    ("multiclass", tm.F1Score("multiclass", num_classes=3, average="none")),
    ("multiclass", tm.Specificity("multiclass", num_classes=3, average="macro")),
    ("multiclass", tm.Accuracy("multiclass", num_classes=3, top_k=2)),
    ("multiclass", tm.Recall("multiclass", num_classes=3, average="macro", ignore_index=1)),
    ("multilabel", tm.AUROC("multilabel", num_labels=3, average="none", thresholds=11)),
    ("binary", tm.Precision("binary", threshold=0.7)),
    ("regression", tm.MeanAbsoluteError()),
    ("regression", tm.MeanSquaredError(squared=False)),
]
each_metric = pytest.mark.parametrize(("task", "metric"), METRICS, ids=[type(metric).__name__ for _, metric in METRICS])


@each_metric
@pytest.mark.parametrize("logits", [False, True])
def test_with_little_noise_it_is_the_metrics_own_value(new_budget, task, metric, logits):
    inputs, exact = data(task, 3000, logits), metric.clone()
    exact.update(*inputs)
    found = new_budget(epsilon=1000).evaluate(metric, *inputs, share=1, bounds=(-2, 2))
    torch.testing.assert_close(found, exact.compute().float(), atol=0.5 if found.ndim > 1 else 0.012, rtol=0)
    assert not metric.update_called


@each_metric
def test_a_planted_person_moves_it_no_further_than_its_share_allows(new_budget, task, metric):
    (scores, targets), budget = data(task, 2000), new_budget(unit="person")
    ids, most = torch.arange(2000) // 2, 1 / multiplier_of(0.1, budget)

    def release(*inputs, ids):
        assert budget.evaluate(metric, *inputs, group_by=ids, share=0.1, bounds=(-2, 2)).isfinite().all()

    for value, least in (1.01, 0.6), (-math.inf, 0.6), (math.nan, 0):
        planted = torch.full_like(scores[:300], value), torch.full_like(targets[:300], 2 if task == "multiclass" else 1)
        inputs = torch.cat([planted[0], scores]), torch.cat([planted[1], targets])
        more = torch.cat([torch.full((300,), -1), ids])
        moved, _ = distance(lambda: release(scores, targets, ids=ids), lambda: release(*inputs, ids=more))  # noqa: B023
        assert least * most <= moved <= most * (1 + 1e-6)


@pytest.mark.parametrize(
    "spread",
    [
        torch.sigmoid,
        lambda z: z,
        lambda z: (z - 7).sigmoid(),
        lambda z: (z / 50).sigmoid(),
        lambda z: (3 * z).sigmoid(),
    ],
    ids=["probabilities", "logits", "near 0", "near a half", "confident"],
)
def test_auroc_of_twenty_thousand_people_is_within_three_hundredths(new_budget, spread):
    labels = (torch.arange(20_000) % 10 == 0).long()
    scores = spread(torch.randn(20_000) + 1.3 * labels - 1)
    found = new_budget().evaluate(tm.AUROC("binary"), scores, labels, share=0.05)
    assert abs(found - tm.functional.auroc(scores, labels, "binary")) < 0.03


def test_the_noise_of_a_confusion_matrix_is_that_of_the_closed_form(new_budget):
    budget, cells = new_budget(), np.arange(40 * 1600) % 1600
    found = budget.evaluate(tm.ConfusionMatrix("multiclass", num_classes=40), cells // 40, cells % 40, share=0.5)
    assert (found - 40).square().mean().sqrt() == pytest.approx(multiplier_of(0.5, budget), rel=0.09)


def test_a_collection_divides_its_share_and_a_mean_is_cut_to_its_bounds(new_budget):
    budget, inputs = new_budget(), data("binary", 2000)
    both = tm.MetricCollection({"a": BinaryAccuracy(), "b": tm.F1Score("binary")}, prefix="test/")
    assert budget.evaluate(both, *inputs, share=0.2).keys() == {"test/a", "test/b"}
    more = [torch.cat([each, torch.full((1,), value)]) for each, value in zip(inputs, (2, 1), strict=True)]
    moved, _ = distance(*(lambda given=given: budget.evaluate(both, *given, share=0.2) for given in (inputs, more)))
    assert moved == pytest.approx(1 / multiplier_of(0.2, budget))
    values = torch.tensor([1.0, 1e9]).repeat(2000, 2)
    assert budget.evaluate(tm.MeanMetric(), values, bounds=(0, 3), share=0.4) == pytest.approx(2, abs=0.05)


def test_each_image_weighs_one_however_many_pixels_it_has(new_budget):
    scores, targets = torch.randn(50, 3, 4, 4), torch.randint(3, (50, 4, 4))
    metric = tm.ConfusionMatrix("multiclass", num_classes=3)
    found = new_budget(epsilon=1000).evaluate(metric, scores, targets, share=1)
    torch.testing.assert_close(found, metric(scores, targets) / 16, atol=0.25, rtol=0)


class Doubling(BinaryAccuracy):
    def update(self, scores, targets):
        super().update(2 * scores, targets)


@pytest.mark.parametrize(
    ("metric", "inputs", "message"),
    [
        (tm.MeanSquaredError(), ([1.0], [1.0]), "needs bounds"),
        (tm.R2Score(), ([1.0], [1.0]), "cannot be released"),
        (Doubling(), ([1.0], [1]), "cannot be released"),
        (BinaryAccuracy(multidim_average="samplewise"), ([[1.0]], [[1]]), "cannot be released"),
        (len, ([1.0], [1]), "cannot be released"),
        (BinaryAccuracy(), ([1.0], [2]), "from 0 to 1"),
        (BinaryAccuracy(), ([1.0], [0.5]), "from 0 to 1"),
        (BinaryAccuracy(), ([1.0, 0.0], [1]), "one row for each"),
        (BinaryAccuracy(), ([[1.0, 0.0]], [1]), "one target for each"),
        (tm.Accuracy("multiclass", num_classes=3), ([[1.0, 0.0]], [1]), "num_classes=3"),
        (tm.Accuracy("multiclass", num_classes=3), ([3], [1]), "predicted class"),
        (tm.AUROC("multiclass", num_classes=3), ([1], [1]), "a score for each class"),
    ],
)
def test_what_cannot_be_released_is_named_and_spends_nothing(new_budget, metric, inputs, message):
    budget = new_budget()
    with pytest.raises((PrivacyError, ValueError), match=message):
        budget.evaluate(metric, *inputs, share=0.5)
    assert budget.remaining == 1
