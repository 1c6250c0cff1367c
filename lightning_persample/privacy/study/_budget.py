"""The PrivacyBudget: one cap, and one account, for everything that a study releases."""

import os
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torchmetrics import MetricCollection

from lightning_persample.privacy._errors import PrivacyError
from lightning_persample.privacy._settings import check_fraction, check_number, check_positive, check_share
from lightning_persample.privacy.accounting._entry import Entry
from lightning_persample.privacy.accounting._planning import PrivacyPlan
from lightning_persample.privacy.study import _categories, _metrics, _statistics, _tables
from lightning_persample.privacy.study._file import BudgetFile, BudgetSpent, Release
from lightning_persample.privacy.study._filter import Terms
from lightning_persample.privacy.study._once import once
from lightning_persample.privacy.study._report import StudyReport
from lightning_persample.privacy.study._sums import Noise

_Prepare = Callable[[np.ndarray], Callable[[Noise], Any]]
"""From each row's unit to the function that makes the release. Bad input raises here, before anything is spent."""


class PrivacyBudget:
    """A file that caps what a whole study reveals: its statistics, fits, validation, metrics and tuning.

    Each release asks for a `share` of the budget, and one that does not fit raises `PrivacyError`. All releases
    together are (`epsilon`, `delta`)-private for adding or removing one unit, even if each is chosen after seeing the
    earlier ones.

    Every release takes `share`, a `name` for the report, and `group_by`: one id for each row. Each unit then weighs
    1, spread evenly over its rows, so a mean is the mean of the patients' means. Missing values are skipped. With
    several ranks, all make the same call on the whole data, and get the same answer for one share.

    A share is written to the file before its release is made, so one that fails or is killed stays spent. Bad arguments
    spend nothing. Processes take turns under a file lock, which a network drive must support. An edited or damaged file
    is refused, but a copy of the file, or an old version that is put back, cannot be noticed.

    Args:
        path: The file. It is made if it does not exist, and otherwise must have the same terms.
        epsilon: The cap on all releases together.
        delta: The delta of that cap.
        unit: What is protected. With any other word than `"item"`, such as `"patient"`, every release needs `group_by`.
        plan: The study's main fit, from `plan_privacy`. A new budget is then set up to give that fit the least noise,
            which matters for a fit of few epochs or small batches. Statistics and metrics then get more.

    Examples:
        >>> budget = PrivacyBudget("study.json", epsilon=3, delta=1e-5)
        >>> ages = torch.linspace(20, 80, 50_000)
        >>> round(float(budget.mean(ages, bounds=(0, 100), share=0.02, name="mean age")))
        50
        >>> budget.remaining
        0.98
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        epsilon: float,
        delta: float,
        unit: str = "item",
        plan: PrivacyPlan | None = None,
    ) -> None:
        if not isinstance(plan, PrivacyPlan | None):
            raise TypeError(f"plan must be what plan_privacy returns, found {type(plan).__name__}.")
        planned = None if plan is None else Entry(plan.sample_rate, plan.noise_multiplier, plan.steps)
        terms = Terms.best(
            check_positive("epsilon", epsilon), check_fraction("delta", delta), _text("unit", unit), planned
        )
        self._attach(BudgetFile.open(path, terms))
        for name in ("epsilon", "delta", "unit", "order")[: 4 if plan else 3]:
            if (stored := getattr(self.file.terms, name)) != (given := getattr(terms, name)):
                asked = "this plan needs" if name == "order" else "got"
                raise PrivacyError(
                    f"{self.path} is a budget with {name}={stored!r}, but {asked} {name}={given!r}. A budget's terms "
                    "never change: open it with PrivacyBudget.open(path)."
                )

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "PrivacyBudget":
        """The budget in an existing file, whatever its terms are."""
        budget = cls.__new__(cls)
        budget._attach(BudgetFile.open(path))
        return budget

    def _attach(self, file: BudgetFile) -> None:
        self.file = file
        self._watchers: dict[str, Callable[[StudyReport], None]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _of_file, (self.file,)

    def __repr__(self) -> str:
        return f"PrivacyBudget({self.path.name!r}, epsilon={self.epsilon:g}, delta={self.delta:g}, unit={self.unit!r})"

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def epsilon(self) -> float:
        return self.file.terms.epsilon

    @property
    def delta(self) -> float:
        return self.file.terms.delta

    @property
    def unit(self) -> str:
        return self.file.terms.unit

    @property
    def remaining(self) -> float:
        """The share that is left, from 1 down to 0, as the file has it now."""
        return self.file.read().remaining

    def report(self) -> StudyReport:
        """Every release so far, and the total. `markdown()` makes it a page to sign."""
        return StudyReport.of(self.file.read())

    def watch(self, key: str, watcher: Callable[[StudyReport], None]) -> None:
        """Call `watcher(report)` now, and after each later release through this object. A `key` has one watcher."""
        self._watchers[key] = watcher
        watcher(self.report())

    def mean(self, x: Any, *, bounds: Any, share: float, group_by: Any = None, name: str | None = None) -> Any:
        """The noisy mean of each column of `x`, a tensor, array or data frame with one row for each record.

        `bounds` is `(low, high)`, each one number or one for each column, or for a data frame a dict of such pairs.
        Values are cut to them, and the noise grows with their width. They must not be taken from the data.
        """
        return self._statistic("mean", _statistics.mean, x, bounds, share, group_by, name)

    def std(self, x: Any, *, bounds: Any, share: float, group_by: Any = None, name: str | None = None) -> Any:
        """The noisy standard deviation of each column, as for `mean`. It is never 0, so it is safe to divide by."""
        return self._statistic("std", _statistics.std, x, bounds, share, group_by, name)

    def quantiles(
        self, x: Any, q: Any, *, bounds: Any, share: float, group_by: Any = None, name: str | None = None
    ) -> Any:
        """Noisy quantiles of each column, as for `mean`. With a list as `q`, the result has a row for each.

        They come from twelve rounds of bisection on noisy histograms. The error grows with the root of their number.
        """
        levels = _tables.numbers("q", q)
        if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"q must be a number strictly between 0 and 1, or a list of them, got {q!r}.")
        find = partial(_statistics.quantiles, q=levels.ravel())
        return self._statistic("quantiles", find, x, bounds, share, group_by, name, levels)

    def counts(
        self, labels: Any, *, share: float, categories: Any = None, group_by: Any = None, name: str | None = None
    ) -> dict[Any, Any]:
        """The noisy number of units with each label, as a dict. For a table, a dict of those by column.

        `categories` lists the labels to count, or for a table may be a dict of such lists. Without it, only labels that
        many units hold are named, and never one that a single unit holds. That takes about 65 units at a share of
        0.02 of epsilon 3.
        """
        release = self._request("counts", share, group_by, name, threshold=categories is None)
        columns = _tables.label_columns(labels)
        known = {} if categories is None else {key: _listed(categories, key) for key in columns}
        release.details["columns"] = len(columns)

        def count(units: np.ndarray, noise: Noise) -> dict[Any, Any]:
            noise, delta = noise.part(1 / len(columns)), release.delta / len(columns)
            found = {
                key: _categories.known_counts(column, units, known[key], noise)
                if known
                else _categories.common_counts(column, units, delta, noise)
                for key, column in columns.items()
            }
            return found.get(None, found)

        return self._gaussian(release, labels, group_by, lambda units: partial(count, units))

    def evaluate(
        self, metric: Any, *inputs: Any, share: float, bounds: Any = None, group_by: Any = None, name: str | None = None
    ) -> Any:
        """The noisy value of a torchmetrics `metric` on `inputs`, such as scores and labels. It is left unchanged.

        Accuracy, F1 and their kin, confusion matrices, AUROC and average precision need nothing more. An error, or a
        `MeanMetric`, needs the `bounds` of the values. The members of a `MetricCollection` divide the share equally.

        Curves come from a histogram of scores, whose bins are placed privately unless the metric has `thresholds`.
        Scores are taken for logits if, by a noisy count, those of a fifth of the units lie outside 0 to 1. The noise
        falls with the number of units in the rarer class, so a macro average is noisy if a class is rare or absent.
        """
        release = self._request("metric", share, group_by, type(metric).__name__ if name is None else name)
        several = isinstance(metric, MetricCollection)
        members = dict(metric.items()) if several else {"": metric}
        if not inputs or not members:
            raise ValueError(
                "evaluate needs a metric and its inputs, as in evaluate(metric, scores, labels, share=...)."
            )
        _tables.check_same_index(*inputs)
        release.details["metrics"] = [type(member).__name__ for member in members.values()]

        def prepare(units: np.ndarray) -> Callable[[Noise], Any]:
            ready = {key: _metrics.prepare(member, inputs, units, bounds) for key, member in members.items()}
            if not several:
                return ready[""]
            return lambda noise: {key: value(noise.part(1 / len(ready))) for key, value in ready.items()}

        return self._gaussian(release, inputs[0], group_by, prepare)

    def record(self, name: str, *, epsilon: float, delta: float = 0) -> None:
        """Count a release that another tool makes with this guarantee for the budget's unit. Call it beforehand.

        That costs more than a release of the budget's own: an epsilon of 0.5 takes 0.27 of a budget of 3.
        """
        epsilon = check_positive("epsilon", epsilon)
        delta = check_number("delta", delta, lambda x: 0 <= x < 1, "0 or more, and below 1")
        share = self.file.terms.share_of_epsilon(epsilon)
        release = Release(
            name=_text("name", name), kind="outside", share=share, delta=delta, details={"epsilon": epsilon}
        )
        self._spend(release, "", lambda: None)

    def _statistic(
        self, kind: str, find: Any, x: Any, bounds: Any, share: float, group_by: Any, name: str | None, q: Any = None
    ) -> Any:
        release = self._request(kind, share, group_by, name)
        table = _tables.Table(x)
        ends = table.bounds(bounds)
        release.details["columns"] = table.values.shape[1]
        return table.like_x(
            self._gaussian(release, x, group_by, lambda units: partial(find, table.values, units, ends)), q
        )

    def _request(self, kind: str, share: float, group_by: Any, name: str | None, threshold: bool = False) -> Release:
        """A release that is in order as far as can be told without its data."""
        release = Release(
            name=kind if name is None else _text("name", name), kind=kind, share=check_share("share", share)
        )
        self.file.terms.check_grouping(group_by is not None)
        # On rank zero alone, as another rank may find this very release in the file.
        release.delta = once(f"room for {release.name!r}", partial(self._delta_if_it_fits, release, threshold))
        return release

    def _delta_if_it_fits(self, release: Release, threshold: bool) -> float:
        account = self.file.read()
        account.add(release)  # to a copy, which is not stored
        if threshold and not account.remaining_delta:
            raise BudgetSpent("The delta that is reserved for unknown categories is spent. Give categories=.")
        return threshold * release.share * account.remaining_delta

    def _gaussian(self, release: Release, data: Any, group_by: Any, prepare: _Prepare) -> Any:
        make = prepare(_tables.unit_numbers(group_by, len(data), data))
        release.details["noise_multiplier"] = multiplier = self.file.terms.gaussian_noise(release.share)
        return self._spend(release, f" of {len(data)} rows", lambda: make(Noise(multiplier)))

    def _spend(self, release: Release, data: str, make: Callable[[], Any]) -> Any:
        def spend_then_make() -> Any:
            with self.file.changing() as account:
                account.add(release)
            for watcher in self._watchers.values():
                watcher(StudyReport.of(account))
            return make()

        return once(f"{release.name!r}{data} at a share of {release.share:g}", spend_then_make)


def _of_file(file: BudgetFile) -> PrivacyBudget:
    budget = PrivacyBudget.__new__(PrivacyBudget)
    budget._attach(file)
    return budget


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{name} must be some words for the report, got {value!r}.")
    return str(value)


def _listed(categories: Any, column: Hashable) -> list[Hashable]:
    if isinstance(categories, Mapping) and column is not None:
        categories = categories.get(column, ())
    given = (
        [] if isinstance(categories, str) else categories.tolist() if hasattr(categories, "tolist") else [*categories]
    )
    plain = [_tables.plain_label(category) for category in given]
    if not plain or None in plain or len(set(plain)) < len(plain):
        where = "" if column is None else f" for the column {column!r}"
        raise ValueError(f"categories must list different labels{where}, none of them missing, got {categories!r}.")
    return plain
